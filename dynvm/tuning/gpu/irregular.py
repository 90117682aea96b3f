"""The GPU's versions of the operators that have hybrid-script kernels."""

from collections.abc import Callable
from typing import Any

from dynvm.ir.graph import Node
from dynvm.ops.compaction import FillIndices, MarkNonzero
from dynvm.ops.detection import NonMaxSuppression
from dynvm.ops.indexing import ScatterAlong, ScatterND
from dynvm.ops.reductions import CumProd, CumSum
from dynvm.ops.sorting import TopK
from dynvm.ops.unique import OrderRows
from dynvm.tuning.gpu.compaction import tune_fill, tune_mark
from dynvm.tuning.gpu.detection import tune_suppression
from dynvm.tuning.gpu.products import tune_cumprod
from dynvm.tuning.gpu.scan import tune_cumsum
from dynvm.tuning.gpu.scatter import tune_scatter
from dynvm.tuning.gpu.sorting import tune_order_rows, tune_top_k

OVERRIDES: dict[type, Callable[[Node, list[bool], Any], list[Node]]] = {
    MarkNonzero: tune_mark,
    FillIndices: tune_fill,
    CumSum: tune_cumsum,
    CumProd: tune_cumprod,
    TopK: tune_top_k,
    OrderRows: tune_order_rows,
    NonMaxSuppression: tune_suppression,
    ScatterND: tune_scatter,
    ScatterAlong: tune_scatter,
}
