"""Panel formats: how a product's panels are stored, and how to load a step of one.

Narrow weights stay narrow in the file and in memory, and are widened in registers. A kernel is given the panels as
they are stored, and asks its tile's format for them as the tile multiplies them. That is a formula and not a copy.
"""

from typing import ClassVar

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import encodings, exprs
from dynvm.ir.dtypes import DType, float16, float32, int32
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Operator
from dynvm.ir.indexing import as_index, ravel
from dynvm.ir.sizes import Size
from dynvm.ops.primitive import operator


@operator
class PanelFormat(Operator):
    """Panels that are stored just as they are multiplied. It is an `Operator` only so that IR text can hold it."""

    # Whether unpacking costs enough that a task with many rows does it once for its panel, and not in every tile.
    unpacks_once: ClassVar[bool] = False
    widening: ClassVar[int] = 1  # how many times as large an element is once it is unpacked

    def unpack(self, packed: KernelTensor) -> KernelTensor:
        """The panels `[..., panel, depth, width]`, in the dtype of the tile's accumulators."""
        return packed


AS_STORED = PanelFormat()


@operator
class HalfFloats(PanelFormat):
    """An element is the bits of a float16 or a bfloat16."""

    source: DType
    unpacks_once = True
    widening = 2

    def unpack(self, packed: KernelTensor) -> KernelTensor:
        return KernelTensor(packed.shape, float32, lambda *index: widened(packed[index], self.source))


def widened(bits: Expr, source: DType) -> Expr:
    """A 16-bit float as a float32, in about one instruction."""
    if source is float16:
        return exprs.bitcast(exprs.op("widen_half", exprs.cast(bits, int32)), float32)
    return encodings.decode(bits, source)


@operator
class BytePairs(PanelFormat):
    """An element is two signed bytes, which are widened to the halves of a word."""

    widening = 2

    def unpack(self, packed: KernelTensor) -> KernelTensor:
        def element(*index: Size) -> Expr:
            return exprs.op("spread_bytes", exprs.cast(packed[index], int32))

        return KernelTensor(packed.shape, int32, element)


@operator
class Ragged(PanelFormat):
    """Panels of unequal lengths, end to end in one vector of int32. That opens with the position of each.

    `shape` is the one that the panels would have if each had one step for each element of a row.
    """

    shape: tuple[int, ...]

    def unpack(self, packed: KernelTensor) -> KernelTensor:
        def element(*index: Size) -> Expr:
            start = as_index(packed[ravel(index[:-2], self.shape[:-2])], packed.size)
            return packed[start + ravel(index[-2:], self.shape[-2:])]

        return KernelTensor(self.shape, packed.dtype, element)
