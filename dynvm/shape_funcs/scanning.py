"""Compiles a shape function that scans its operands' data, to be run on the host before the operator's kernel."""

from collections.abc import Callable

from dynvm.hybrid.lowering import Lowering
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.ir.dtypes import pointer_to
from dynvm.ir.exprs import Var
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape


@script
def store_shape(function: Callable[..., Shape], operands: tuple[KernelTensor, ...], out: KernelTensor) -> None:
    """A kernel that writes the sizes that `function` gives into `out`."""
    for axis, size in enumerate(function(*operands)):
        assert size >= 0, f"the shape function gives a size of {size} for axis {axis}"
        out[axis] = size


@script
def _measure(function: Callable[..., Shape], operands: tuple[KernelTensor, ...], report: Callable[[int], None]) -> None:
    report(len(function(*operands)))


def scanned_rank(function: Callable[..., Shape], operands: list[TensorType]) -> int:
    """How many sizes `function` gives."""
    ranks: list[int] = []
    tensors = tuple(buffer(Var("operand", pointer_to(kind.dtype)), kind.shape) for kind in operands)
    Lowering().call(_measure, function, tensors, ranks.append)
    return ranks[0]
