"""Linear quantisation: a *level* is an integer that stands for `(level - zero) * scale`.

Scales divide exactly, and halves round to even. The common types have operators of their own, by which the compiler
finds the products that can be taken in integers. The other types are composed of elementwise operators.
"""

from typing import NamedTuple

import attrs
import numpy as np

from dynvm.errors import ModelError, UnsupportedError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, float32, float64, int8, int32, int64, uint8
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.block_weights import BlockFormat, BlockWeights, packed_weights
from dynvm.ops.builder import Tensor, apply, constant, current, require, scalar
from dynvm.ops.composite import CompositeOp
from dynvm.ops.conditions import same_shape
from dynvm.ops.indexing import take
from dynvm.ops.narrow import Conversion
from dynvm.ops.operands import positive, shaped
from dynvm.ops.packing import bit_fields
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, axis_of, common_dtype, operator
from dynvm.ops.reductions import reduce
from dynvm.ops.resampling import Magnify
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.common import broadcast_shapes, with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to

BYTES = (int8, uint8)

_round = ew.MATH["round"]
# Near this float32 the spacing is 1, so adding it rounds a small number, and leaves that in the lowest bits of the sum.
_ROUNDER = 1.5 * 2**23


class Quantised(NamedTuple):
    """The numbers `(levels - zero) * scale`."""

    levels: Tensor
    scale: Tensor
    zero: Tensor


class _Scaling(FormulaOp):
    """An operator on a tensor, a float32 scale and a zero point, which broadcast."""

    @script
    def shape(self, x: Operand, scale: Operand, zero: Operand) -> Shape:
        return broadcast_shapes(x.shape, scale.shape, zero.shape)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return self


@operator
class Quantise(_Scaling):
    """From float32 to the nearest levels, in the zero point's integer of 8 or 16 bits. NaN gives the lowest."""

    def dtype(self, *inputs: HasDType) -> DType:
        return inputs[2].dtype

    def compute(self, out: TensorType, *inputs: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            x, scale, zero = (broadcast_to(each, out.shape)[index] for each in inputs)
            zero = exprs.cast(zero, int32)
            low = exprs.cast(out.dtype.lowest - zero, float32)
            high = exprs.cast(out.dtype.highest - zero, float32)
            steps = x if isinstance(scale, exprs.Const) and scale.value == 1 else x / scale
            steps = exprs.select(low < steps, steps, low)
            steps = exprs.select(steps < high, steps, high)
            return exprs.cast(exprs.bitcast(steps + _ROUNDER, int32) + zero, out.dtype)

        return element


@operator
class Dequantise(_Scaling):
    """From levels of 8 or 16 bits to float32."""

    def dtype(self, *inputs: HasDType) -> DType:
        return float32

    def compute(self, out: TensorType, *inputs: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            level, scale, zero = (broadcast_to(each, out.shape)[index] for each in inputs)
            return exprs.cast(exprs.cast(level, int32) - exprs.cast(zero, int32), float32) * scale

        return element


@operator
class FlipSign(Conversion):
    """From int8 to uint8 or back, moved by 128 so that the order and the differences stay."""

    def dtype(self, *inputs: HasDType) -> DType:
        return uint8 if inputs[0].dtype is int8 else int8

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: exprs.cast(exprs.cast(x[index], int32) ^ 128, out.dtype)


def with_sign_of(dtype: DType, levels: Tensor) -> Tensor:
    """Levels or zero points of 8 bits, as those of `dtype` that stand for the same numbers."""
    if levels.dtype is dtype:
        return levels
    if isinstance(levels.op, FlipSign):
        return levels.inputs[0]
    if levels.data is not None and levels.ndim == 0:
        return constant(levels.data.item() + dtype.lowest - levels.dtype.lowest, dtype)
    return apply(FlipSign(), levels)


def uniform(given: Tensor) -> Tensor:
    """Scales or zero points, as one number if they are a constant whose elements are all equal."""
    source = given
    while isinstance(source.op, Reshape):
        source = source.inputs[0]
    if source.data is None or not source.data.size or not np.all(source.data == source.data.flat[0]):
        return given
    return constant(source.data.flat[0], given.dtype)


def _is_short(dtype: DType) -> bool:
    """Whether it is an integer of which float32 holds every difference exactly."""
    return dtype.is_integer and dtype.bits <= 16


def quantise(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`round(x / scale) + zero`, saturated in the dtype of `zero`."""
    if x.dtype is scale.dtype is float32 and _is_short(zero.dtype) and not zero.dtype.is_narrow:
        return apply(Quantise(), x, scale, uniform(zero))
    return _nearest(ew.divide(x, scale), zero)


def _nearest(steps: Tensor, zero: Tensor) -> Tensor:
    steps = _round(steps)
    if not _is_short(zero.dtype):
        steps = ew.cast(steps, float64)
    shifted = ew.clip(ew.add(steps, ew.cast(zero, steps.dtype)), zero.dtype.lowest, zero.dtype.highest)
    return ew.cast(ew.cast(shifted, int32) if _is_short(zero.dtype) else shifted, zero.dtype)


def dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """`(x - zero) * scale`, in the dtype of `scale`."""
    if zero is not None and zero.dtype is not x.dtype:
        raise ModelError(f"the levels are {x.dtype}, but their zero point is {zero.dtype}")
    if scale.dtype is float32 and _is_short(x.dtype):
        wide_zero = constant(0, x.dtype.wide) if zero is None else current().widen(uniform(zero))
        return apply(Dequantise(), current().widen(x), scale, wide_zero)
    return _dequantise_in_steps(x, scale, zero)


def _dequantise_in_steps(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    if zero is not None:
        holds_difference = int32 if x.dtype.bits < 32 else int64
        wide = scale.dtype if x.dtype.is_float else holds_difference
        x = ew.subtract(ew.cast(x, wide), ew.cast(zero, wide))
    return ew.multiply(ew.cast(x, scale.dtype), scale)


def requantise(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    """The sums of a quantised product, times `factor` in float32, as quantised numbers with the zero point `zero`."""
    steps = ew.multiply(ew.cast(sums, float32), ew.cast(factor, float32))
    if zero.dtype.is_float:
        return ew.cast(ew.add(steps, ew.cast(zero, float32)), zero.dtype, saturate=True)
    return quantise(steps, constant(1, float32), zero)


def quantised(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Quantised:
    """An absent zero point is 0."""
    return Quantised(levels, scale, constant(0, levels.dtype) if zero is None else zero)


def only_number(given: Tensor, what: str) -> Tensor:
    """A scale or a zero point that must serve a whole tensor, in rank 0."""
    require(sizes.equal(given.size, 1), f"{what} must be one number, but its shape is ", given.shape)
    return uniform(views.with_shape(given, ()))


def per_tensor(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """The floats that bytes with one scale and one zero point stand for."""
    if x.dtype not in BYTES or scale.dtype is not float32:
        raise ModelError(f"expected int8 or uint8 with a float32 scale, not {x.dtype} with {scale.dtype}")
    return dequantise(x, only_number(scale, "a scale"), zero and only_number(zero, "a zero point"))


def quantise_like(levels: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """The inverse of `per_tensor`, into the dtype of `levels`."""
    zero = constant(0, levels.dtype) if zero is None else only_number(zero, "the result's zero point")
    common_dtype("the operator", levels, zero)
    return quantise(x, only_number(scale, "the result's scale"), zero)


@operator
class FitBytes(CompositeOp):
    """The scale and the zero point by which uint8 just covers a tensor and 0. An empty range has scale 1."""

    def dtype(self, *inputs: HasDType) -> tuple[DType, DType]:
        return common_dtype("dynamic quantisation", *inputs, kinds=ew.FLOATS), uint8

    @script
    def shape(self, x: Operand) -> tuple[Shape, Shape]:
        return (), ()

    def decompose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low = ew.minimum(reduce("min", x, range(x.ndim), keep=False), 0)
        high = ew.maximum(reduce("max", x, range(x.ndim), keep=False), 0)
        scale = ew.where(ew.equal(low, high), 1, ew.divide(ew.subtract(high, low), uint8.highest))
        return scale, ew.cast(_round(ew.negative(ew.divide(low, scale))), uint8)


def quantise_dynamically(x: Tensor) -> Quantised:
    """`x` in uint8, over its own range."""
    scale, zero = apply(FitBytes(), x)
    return Quantised(quantise(x, scale, zero), scale, zero)


@attrs.frozen
class Granularity:
    """Which elements share a scale: all, if there is only one; else each slice along `axis`, or each `block` on it."""

    axis: int
    block: int = 0

    def spread(self, given: Tensor, what: str, x: Tensor) -> Tensor:
        """Scales or zero points, made to broadcast against `x`."""
        if self.block < 0:
            raise ModelError(f"block_size is {self.block}, but cannot be negative")
        if given.ndim <= 1 and given.size == 1:
            return uniform(views.with_shape(given, ()))
        if not self.block and given.ndim == 1 and not -x.ndim <= self.axis < x.ndim:
            # The axis does not matter if the vector turns out to hold one number.
            require(sizes.equal(given.size, 1), f"axis {self.axis} is out of range for rank {x.ndim}")
            return views.with_shape(given, ())
        axis = axis_of(self.axis, x.ndim)
        length = x.shape[axis]
        problem = f"the {what} is ", given.shape, ", but an input of ", x.shape, " needs "
        if not self.block:
            fits = sizes.maximum(sizes.equal(given.size, length), sizes.equal(given.size, 1)) if given.ndim == 1 else 0
            require(fits, *problem, f"one number, or one for each entry of axis {axis}")
            return views.with_shape(given, (given.size, *[1] * (x.ndim - 1 - axis)))
        blocks = with_axis(x.shape, axis, sizes.ceildiv(length, self.block))
        require(same_shape(given.shape, blocks), *problem, blocks)
        repeated = apply(Magnify(with_axis((1,) * x.ndim, axis, self.block)), given)
        return views.narrow(repeated, axis, 0, length)


def quantise_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: DType,
    granularity: Granularity,
    precision: DType = float32,
    rounds_quotient: bool = False,
    saturate: bool = True,
) -> Tensor:
    """`x / scale + zero` in `dtype`, which is an integer or a narrow float. Only a float can decline to `saturate`.

    `x` and `scale` are first rounded to `precision`, and so is their quotient if `rounds_quotient`.
    """
    scale = granularity.spread(ew.rounded_to(scale, precision), "scale", x)
    if zero is not None:
        zero = granularity.spread(zero, "zero point", x)
    rounded = ew.rounded_to(x, precision)
    if not dtype.is_float and not (rounds_quotient and precision.is_narrow):
        return views.with_shape(quantise(rounded, scale, zero or constant(0, dtype)), x.shape)
    steps = ew.divide(rounded, scale)
    if rounds_quotient:
        steps = ew.rounded_to(steps, precision)
    if not dtype.is_float:
        return views.with_shape(_nearest(steps, zero or constant(0, dtype)), x.shape)
    if zero is not None:
        steps = ew.add(steps, ew.cast(zero, steps.dtype))
    return views.with_shape(ew.cast(steps, dtype, saturate), x.shape)


def dequantise_linear(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType, granularity: Granularity) -> Tensor:
    """`(x - zero) * scale` in the float `dtype`."""
    if scale.dtype.bits >= 16 and scale.dtype.wide is dtype.wide and _are_block_weights(x, scale, zero, granularity):
        return ew.cast(_dequantise_weights(x, scale, zero, granularity), dtype)
    scale = granularity.spread(ew.cast(scale, dtype.wide), "scale", x)
    if zero is not None:
        zero = granularity.spread(zero, "zero point", x)
    # No integer product takes a scale for each block, so the compiler need not find those.
    floats = _dequantise_in_steps(x, scale, zero) if granularity.block else dequantise(x, scale, zero)
    return views.with_shape(ew.cast(floats, dtype), x.shape)


def _are_block_weights(x: Tensor, scale: Tensor, zero: Tensor | None, granularity: Granularity) -> bool:
    """Whether `x` is a constant matrix of small integers, with a constant scale and zero point for each block."""
    if x.data is None or x.ndim != 2 or not x.data.size or granularity.block < 1:
        return False
    axis = axis_of(granularity.axis, 2)
    blocks = with_axis(x.shape, axis, sizes.ceildiv(x.shape[axis], granularity.block))
    have_blocks = all(part.data is not None and part.shape == blocks for part in (scale, zero or scale))
    return have_blocks and x.dtype.is_integer and x.dtype.bits <= 8


def _dequantise_weights(x: Tensor, scale: Tensor, zero: Tensor | None, granularity: Granularity) -> Tensor:
    """They are packed, and so stay narrow whatever reads them."""
    order = (1, 0) if axis_of(granularity.axis, 2) == 0 else (0, 1)
    zeros = constant(0, x.dtype) if zero is None else uniform(zero)
    levels, scales, zeros = (views.transpose(part, order) if part.ndim else part for part in (x, scale, zeros))
    return views.transpose(packed_weights(levels, scales, zeros, granularity.block, x.dtype).dequantised(), order)


def take_blocks(
    table: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    indices: Tensor,
    axis: int,
    block_axis: int,
    block: int,
    bits: int,
) -> Tensor:
    """The entries along `axis` of a table that has a scale for each `block` along `block_axis`, as floats.

    A table of uint8 packs levels of so many `bits` along its last axis, as do its `zeros`, which by default are the
    middle level. Only what is picked is unpacked.
    """
    axis, block_axis = axis_of(axis, table.ndim), axis_of(block_axis, table.ndim)
    is_packed = table.dtype is uint8
    if not is_packed and not (table.dtype.is_integer and table.dtype.bits == 4):
        raise UnsupportedError(f"a table of blocks must be int4, uint4 or uint8, not {table.dtype}")
    if is_packed and (block_axis != table.ndim - 1 or axis == block_axis):
        raise ModelError("a table of uint8 must have its blocks along the last axis, and be gathered along another")
    common_dtype("a table and its zero points", table, zeros or table)
    common_dtype("the scales", scales, kinds=ew.FLOATS)
    length = table.shape[block_axis] * (8 // bits if is_packed else 1)
    blocks = with_axis(table.shape, block_axis, sizes.ceildiv(length, positive(block, "block_size")))
    scales = shaped(scales, "the scales", *blocks)
    if zeros is not None:
        zeros_shape = (*blocks[:-1], sizes.ceildiv(blocks[-1] * bits, 8)) if is_packed else blocks
        zeros = shaped(zeros, "the zero points", *zeros_shape)

    if is_packed and table.ndim == 2 and isinstance(length, int):
        weights = BlockWeights(BlockFormat(length, block, bits, scales.dtype), table, scales, zeros)
        return ew.cast(take(weights.dequantised(), indices, axis), scales.dtype)
    if not is_packed and _are_block_weights(table, scales, zeros, Granularity(block_axis, block)):
        floats = _dequantise_weights(table, scales, zeros, Granularity(block_axis, block))
        return ew.cast(take(floats, indices, axis), scales.dtype)
    if axis == block_axis:  # Each index picks the parameters of its block.
        places = ew.cast(indices, int64)
        places = ew.floor_divide(ew.where(ew.less(places, 0), ew.add(places, scalar(length)), places), block)
        levels = take(table, indices, axis)
        floats = _dequantise_in_steps(
            levels, ew.cast(take(scales, places, axis), scales.dtype.wide), zeros and take(zeros, places, axis)
        )
        return ew.cast(floats, scales.dtype)

    def picked(part: Tensor, count: Size) -> Tensor:
        """If the part is packed, the first `count` levels of each of its rows."""
        part = take(part, indices, axis)
        if not is_packed:
            return part
        rows = bit_fields(views.with_shape(part, (sizes.product(part.shape[:-1]), part.shape[-1])), bits)
        return views.with_shape(views.narrow(rows, 1, 0, count), (*part.shape[:-1], count))

    levels = picked(table, length)
    zero = zeros and picked(zeros, blocks[-1])
    if zero is None and is_packed:
        zero = constant(2 ** (bits - 1), uint8)
    granularity = Granularity(block_axis if block_axis < axis else block_axis + indices.ndim - 1, block)
    return dequantise_linear(levels, take(scales, indices, axis), zero, scales.dtype, granularity)
