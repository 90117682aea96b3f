"""What hybrid script adds for a GPU. A kernel that uses these has one shape:

    for block in blocks(count):  # a size, which may be 0
        for thread in threads(256):  # a constant multiple of 32
            ...

Every thread of a block must reach each `barrier`, and every thread of a warp each `shuffle` and `ballot`. Blocks may
run in any order, and must not wait for each other. Scratch, shared or not, has a constant size. A thread whose check
fails carries on, with the checked value as 0, and skips the loads and stores whose addresses depend on it.
"""

from collections.abc import Callable
from typing import Any

from dynvm.errors import UnsupportedError
from dynvm.hybrid.intrinsics import Range, allocate, bind
from dynvm.hybrid.tensors import Index, KernelTensor
from dynvm.ir.dtypes import DTypeLike, bool_, int64
from dynvm.ir.exprs import Expr, ExternCall, Integer, Load, Scalar, as_expr, cast

WARP = 32
CALLS: list[Any] = []


def blocks(count: Integer) -> Range:
    return bind("block", count)


def threads(count: int) -> Range:
    return bind("thread", count)


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Uninitialised scratch that the threads of a block share."""
    return allocate(shape, dtype)


class _Call:
    def __init__(self, lowered: Callable[..., Expr]) -> None:
        self.lowered = lowered
        self.__doc__ = lowered.__doc__
        self.__name__ = lowered.__name__
        CALLS.append(self)

    def __call__(self, *args: Any) -> Any:
        if not self.__name__.startswith("atomic_"):
            hint = 'compile for target="cuda" or "opencl"; device="cuda-emulated" runs that anywhere'
            raise UnsupportedError(f"`{self.__name__}` needs a GPU, and cannot run as plain Python\n  hint: {hint}")
        tensor, index, *operands = args
        old = tensor[index]
        if self is atomic_add:
            tensor[index] += operands[0]
        elif old.tobytes() == old.dtype.type(operands[0]).tobytes():
            tensor[index] = operands[1]
        return old


@_Call
def barrier() -> Expr:
    """Wait for the block's other threads, and see what they have written."""
    return ExternCall("barrier", int64, ())


@_Call
def shuffle(value: Scalar, lane: Integer) -> Expr:
    """The `value` that the thread in `lane` of this warp has."""
    return ExternCall("shuffle", as_expr(value).dtype, (as_expr(value), cast(lane, int64)))


@_Call
def ballot(condition: Scalar) -> Expr:
    """An int64 with a bit for each lane of this warp in which `condition` holds."""
    return ExternCall("ballot", int64, (cast(condition, bool_),))


def _atomic(name: str, tensor: KernelTensor, index: Index, *values: Scalar) -> Expr:
    element = tensor[index]
    if not isinstance(element, Load) or element.dtype.bits < 32:
        raise TypeError("an atomic operation needs an element in memory, of 32 or 64 bits")
    return ExternCall(name, element.dtype, (*element.args, *(cast(value, element.dtype) for value in values)))


@_Call
def atomic_add(tensor: KernelTensor, index: Index, amount: Scalar) -> Expr:
    """Add to `tensor[index]`, and give what was there."""
    return _atomic("atomic_add", tensor, index, amount)


@_Call
def atomic_swap_if(tensor: KernelTensor, index: Index, expected: Scalar, value: Scalar) -> Expr:
    """Store `value` if `tensor[index]` has the bits of `expected`, and give what was there."""
    return _atomic("atomic_swap_if", tensor, index, expected, value)
