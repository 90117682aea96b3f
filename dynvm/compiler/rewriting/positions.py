"""Follows an element back through views, to see what a chain of them amounts to, however it is spelled."""

from collections.abc import Sequence

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import size_of
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.indexing import ravel
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.primitive import FormulaOp
from dynvm.te.compute import compute


def position_behind(views: Sequence[Node[FormulaOp]], shape: Shape, index: Shape) -> Size | None:
    """The row-major position, in a tensor of `shape`, of the element that `views`, applied in turn, put at `index`."""
    positions = KernelTensor(shape, int64, lambda *at: ravel(at, shape))
    for view in views:
        kind = TensorType(int64, view.outputs[0].shape)
        positions = compute(kind.shape, int64, view.op.compute(kind, positions))
    return size_of(positions[index])
