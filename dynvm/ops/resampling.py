"""Resizing by interpolation, one axis at a time.

Where each output lies in the input, which `stretching` says, and what its neighbours weigh, are small tables
composed of elementwise operators. The operators here only apply the tables.
"""

import functools
from collections.abc import Sequence

from dynvm.errors import UnsupportedError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import float32, float64, int64
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, constant, only_element, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.primitive import ElementAt, FormulaOp, Primitive, operator, reordered
from dynvm.ops.reductions import reduce
from dynvm.ops.stretching import Stretch, as_float
from dynvm.ops.views import with_shape
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te import compute as te

_UNROLLED = 4  # neighbours, up to which a blend needs no loop: all that a cubic has without antialiasing
_TIE = 1e-6  # as in ONNX Runtime, a coordinate this close to a half counts as one
_NOISE = 2**-21  # the relative error that blending with float32 weights can make


@operator
class Magnify(FormulaOp):
    """Each element, `factors[axis]` times in a row along each axis."""

    factors: tuple[int, ...]

    @script
    def shape(self, x: Operand) -> Shape:
        return tuple(size * factor for size, factor in zip(x.shape, self.factors))

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return Magnify(reordered(self.factors, order))

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: x[tuple(at // factor for at, factor in zip(index, self.factors))]


def _clamped(at: Expr, size: Size) -> Expr:
    return exprs.op("min", exprs.op("max", at, 0), size - 1)


@script
def _resampled(shape: Shape, axis: int, count: Size) -> Shape:
    assert shape[axis] > 0 or count == 0, f"cannot resize axis {axis} of {shape} to {count}: it has no elements"
    return with_axis(shape, axis, count)


@operator
class Pick(FormulaOp):
    """Along each of `axes`, the entries that its vector of indices names. One beyond an end means that end."""

    axes: tuple[int, ...]

    @script
    def shape(self, x: Operand, *indices: Operand) -> Shape:
        shape = x.shape
        for axis, picks in zip(self.axes, indices):
            shape = _resampled(shape, axis, picks.size)
        return shape

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return Pick(tuple(map(order.index, self.axes)))

    def compute(self, out: TensorType, x: KernelTensor, *indices: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            moved = {axis: _clamped(picks[index[axis]], x.shape[axis]) for axis, picks in zip(self.axes, indices)}
            return x[tuple(moved.get(axis, at) for axis, at in enumerate(index))]

        return element


@operator
class Blend(FormulaOp):
    """Along `axis`, entry `i` is the sum over `k` of `weights[k, i] * x[starts[i] + k]`, with the ends repeated."""

    axis: int
    has_loops = True

    @script
    def shape(self, x: Operand, starts: Operand, weights: Operand) -> Shape:
        assert weights.shape[1] == starts.size, f"{starts.size} entries cannot have weights of {weights.shape}"
        return _resampled(x.shape, self.axis, starts.size)

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        # The weights have rank 2 as well, and must stay as they are.
        return None if len(order) == 2 else Blend(order.index(self.axis))

    def compute(self, out: TensorType, x: KernelTensor, starts: KernelTensor, weights: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            def term(k: Size) -> Expr:
                at = index[self.axis]
                neighbour = x[with_axis(index, self.axis, _clamped(starts[at] + k, x.shape[self.axis]))]
                # Or else a NaN would spread along an axis whose scale turns out to be 1, such as the batch.
                return exprs.select(weights[k, at] == 0, 0, weights[k, at] * neighbour)

            count = weights.shape[0]
            if isinstance(count, int) and count <= _UNROLLED:
                return functools.reduce(functools.partial(exprs.op, "add"), map(term, range(count)))
            return te.reduce("add", (count,), term)

        return element


def _rounded(places: Tensor, rounding: str, scale: Tensor) -> Tensor:
    below, above = ew.floor(places), ew.MATH["ceil"](places)
    match rounding:
        case "floor" | "ceil":
            return below if rounding == "floor" else above
        case "by_direction":
            return ew.where(ew.less(scale, 1), above, below)
    past_half = ew.subtract(ew.subtract(places, below), 0.5)
    rounds_up = ew.less(_TIE, past_half) if rounding == "round_prefer_floor" else ew.less_equal(-_TIE, past_half)
    return ew.where(rounds_up, above, below)


def resize_nearest(x: Tensor, stretches: Sequence[Stretch], transform: str, rounding: str) -> Tensor:
    """`rounding` is one of ONNX's `nearest_mode`s, or "by_direction": up when shrinking, and otherwise down."""
    factors = {each.axis: each.factor or 1 for each in stretches if each.repeats(transform, rounding)}
    if others := [each for each in stretches if each.axis not in factors]:
        indices = (ew.cast(_rounded(each.coordinates(transform), rounding, each.scale), int64) for each in others)
        x = apply(Pick(tuple(each.axis for each in others)), x, *indices)
    if any(factor > 1 for factor in factors.values()):
        x = apply(Magnify(tuple(factors.get(axis, 1) for axis in range(x.ndim))), x)
    return x


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' kernel, in factors, which makes it exactly 0 at distances of 1 and 2."""
    near = ew.subtract(ew.multiply(ew.subtract(ew.multiply(distance, a + 2), 1), distance), 1)
    rest = ew.minimum(ew.subtract(distance, 2), 0)
    far = ew.multiply(ew.multiply(rest, rest), a)
    return ew.multiply(ew.subtract(distance, 1), ew.where(ew.less(distance, 1), near, far))


def resize_smoothly(
    x: Tensor,
    stretches: Sequence[Stretch],
    transform: str,
    cubic: float | None = None,
    exclude_outside: bool = False,
    antialias: bool = False,
) -> Tensor:
    """Linear, or cubic with the coefficient `cubic`. With `antialias`, the kernel widens as much as an axis shrinks."""
    if x.dtype.kind == "bool":
        raise UnsupportedError("only the nearest mode can resize bool\n  hint: cast it to float32 first")
    if not x.dtype.is_float:
        wide = ew.cast(x, float32 if x.dtype.bits <= 16 else float64)
        smooth = resize_smoothly(wide, stretches, transform, cubic, exclude_outside, antialias)
        nearest = ew.MATH["round"](smooth)
        if cubic is not None or antialias:
            return ew.cast(nearest, x.dtype)
        # ONNX Runtime truncates these. A value that misses a whole number only by rounding is taken to be it.
        is_whole = ew.less_equal(ew.absolute(ew.subtract(smooth, nearest)), ew.multiply(ew.absolute(nearest), _NOISE))
        return ew.cast(ew.where(is_whole, nearest, smooth), x.dtype)
    # The last axis needs gathers, so it goes first, while a growing tensor is smallest.
    for each in sorted(stretches, key=lambda each: -each.axis):
        if each.factor == 1 and not each.region:
            continue
        sharpness = ew.where(ew.equal(scalar(each.count), 0), 1, ew.minimum(each.scale, 1)) if antialias else None
        x = interpolate(x, each.axis, each.coordinates(transform), cubic, sharpness, exclude_outside)
    return x


def interpolate(
    x: Tensor, axis: int, places: Tensor, cubic: float | None, sharpness: Tensor | None, exclude_outside: bool
) -> Tensor:
    """`x` at the vector of `places` along `axis`. To antialias, the kernel is widened by one over `sharpness`."""
    antialias = sharpness is not None
    reach: Size = 1 if cubic is None else 2  # neighbours on each side
    if sharpness is not None:
        widened = only_element(ew.cast(ew.MATH["ceil"](ew.divide(1 if cubic is None else 2, sharpness)), int64))
        require(sizes.less_equal(widened, sizes.MAX_DIM), "the scale is too small for antialiasing")
        reach = sizes.maximum(widened, 1)
    # Each output has its first neighbour in the input, and the weights of its neighbours from that one on.
    starts = ew.subtract(ew.floor(places), ew.cast(as_float(reach - 1), places.dtype))
    neighbours = ew.add(starts, positions([2 * reach, 1], 0, places.dtype))
    distance = ew.absolute(ew.subtract(neighbours, places))
    if sharpness is not None:
        distance = ew.multiply(distance, sharpness)
    weights = ew.maximum(ew.subtract(1, distance), 0) if cubic is None else cubic_weight(distance, cubic)
    # With only two neighbours, repeating an end already gives the same as leaving out what lies beyond it.
    excludes = exclude_outside and (antialias or cubic is not None)
    if excludes:
        weights = ew.where(_is_inside(neighbours, x.shape[axis]), weights, 0)
    if excludes or antialias:
        total = reduce("add", weights, [0])
        weights = ew.divide(weights, ew.where(ew.equal(total, 0), 1, total))
    return apply(Blend(axis), x, ew.cast(starts, int64), ew.cast(weights, x.dtype))


def _is_inside(places: Tensor, size: Size) -> Tensor:
    return ew.bit_and(ew.less_equal(0, places), ew.less_equal(places, ew.cast(as_float(size - 1), places.dtype)))


def extrapolate(resized: Tensor, stretches: Sequence[Stretch], value: float) -> Tensor:
    """`resized`, with `value` wherever a region reaches outside the input."""
    filler = ew.cast(constant(value, float32), resized.dtype)
    for each in stretches:
        inside = _is_inside(each.coordinates("tf_crop_and_resize"), each.size)
        resized = ew.where(with_shape(inside, with_axis((1,) * resized.ndim, each.axis, each.count)), resized, filler)
    return resized
