"""Views by which the integer convolutions read small integers as words, as halves, or less their zero point."""

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.exprs import Expr
from dynvm.ir.sizes import Size
from dynvm.targets.cpu.operands import address_of, at_address


def reinterpreted(stored: KernelTensor, dtype: DType, *shape: Size) -> KernelTensor:
    """The bytes from the start of a contiguous tensor on, read as one of this dtype and shape."""
    start = address_of(stored[(0,) * stored.ndim])
    return at_address(start, dtype, sizes.product(shape)).reshape(*shape)


def centred(levels: KernelTensor, zero: Expr, dtype: DType) -> KernelTensor:
    """`levels - zero` in `dtype`, computed as it is read."""
    return KernelTensor(levels.shape, dtype, lambda *index: exprs.cast(levels[index], dtype) - exprs.cast(zero, dtype))
