"""Which operators have a tuned version, on each target."""

from collections.abc import Callable
from typing import Any

from dynvm.ir.graph import Node
from dynvm.ops.compaction import FillIndices, MarkNonzero
from dynvm.ops.convolution import Conv
from dynvm.ops.custom.kernels import CustomKernel
from dynvm.ops.detection import NonMaxSuppression
from dynvm.ops.indexing import ScatterAlong, ScatterND
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.reductions import Reduce
from dynvm.ops.running import CumProd, CumSum
from dynvm.ops.sorting import TopK
from dynvm.ops.sources import ScanShape
from dynvm.ops.unique import OrderRows
from dynvm.ops.views import Concat
from dynvm.tuning.activations import recognise_gelu
from dynvm.tuning.attention import recognise_attention
from dynvm.tuning.convolution import tune_conv
from dynvm.tuning.gpu import compaction, concat, detection, narrow, reductions, scan, scatter, shape_functions, top_k
from dynvm.tuning.gpu.attention import recognising
from dynvm.tuning.gpu.custom import phases
from dynvm.tuning.integer_matmul import tune_byte_matmul
from dynvm.tuning.matmul import recognise_reshaped_product, tune_matmul
from dynvm.tuning.reductions import tune_reduce
from dynvm.tuning.winograd import recognise_winograd

# It takes a node, which of its inputs are constant, and the target, and gives nodes that define the same outputs.
Override = Callable[[Node, list[bool], Any], list[Node]]

CPU: dict[type, Override] = {
    MatMul: tune_matmul,
    ByteMatMul: tune_byte_matmul,
    Conv: tune_conv,
    Reduce: tune_reduce,
}
# Each takes the last of several nodes, and gives what replaces it if it recognises them.
CPU_PATTERNS = (recognise_attention, recognise_gelu, recognise_reshaped_product, recognise_winograd)
GPU_PATTERNS = (recognising.recognise_attention,)
GPU: dict[type, Override] = {
    Decode: narrow.tune_decode,
    Encode: narrow.tune_encode,
    Reduce: reductions.tune_reduce,
    Concat: concat.tune_concat,
    ScanShape: shape_functions.tune_scan_shape,
    CustomKernel: phases.tune_custom,
    MarkNonzero: compaction.tune_mark,
    FillIndices: compaction.tune_fill,
    CumSum: scan.tune_cumsum,
    CumProd: scan.tune_cumprod,
    TopK: top_k.tune_top_k,
    OrderRows: top_k.tune_order_rows,
    NonMaxSuppression: detection.tune_suppression,
    ScatterND: scatter.tune_scatter,
    ScatterAlong: scatter.tune_scatter,
}
