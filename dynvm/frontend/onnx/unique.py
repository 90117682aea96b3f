"""The converter for Unique."""

from dynvm.frontend.onnx.registry import converts
from dynvm.ops.builder import Tensor
from dynvm.ops.unique import Distinct, unique


@converts("Unique")
def unique_(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Distinct:
    return unique(x, axis, bool(sorted))
