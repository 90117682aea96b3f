"""Which operators have a tuned version, on each target."""

from collections.abc import Callable
from typing import Any

from dynvm.ir.graph import Node
from dynvm.ops.convolution import Conv
from dynvm.ops.custom.kernels import CustomKernel
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.ops.matmul import MatMul
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import ScanShape
from dynvm.ops.views import Concat
from dynvm.tuning.activations import recognise_gelu
from dynvm.tuning.attention import recognise_attention
from dynvm.tuning.convolution import tune_conv
from dynvm.tuning.gpu import concat, irregular, matmul, phases, reductions, scanning
from dynvm.tuning.integer_matmul import tune_byte_matmul
from dynvm.tuning.matmul import recognise_reshaped_product, tune_matmul
from dynvm.tuning.reductions import tune_reduce

# Each takes a node and which of its inputs are constant, and gives nodes that define the same outputs.
CPU: dict[type, Callable[[Node, list[bool], Any], list[Node]]] = {
    MatMul: tune_matmul,
    ByteMatMul: tune_byte_matmul,
    Conv: tune_conv,
    Reduce: tune_reduce,
}
# Each takes the last of several nodes, and gives what replaces it if it recognises them.
CPU_PATTERNS = (recognise_attention, recognise_gelu, recognise_reshaped_product)
GPU = {
    MatMul: matmul.tune_matmul,
    ByteMatMul: matmul.tune_matmul,
    Conv: matmul.tune_conv,
    Reduce: reductions.tune_reduce,
    Concat: concat.tune_concat,
    ScanShape: scanning.tune_scan_shape,
    CustomKernel: phases.tune_custom,
    **irregular.OVERRIDES,
}
