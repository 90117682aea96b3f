"""Random tensors. Each element is a hash of a key and its position, so it fuses, and threads do not change it."""

import math
from collections.abc import Sequence

from dynvm.errors import ModelError, ShapeError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, float32, float64, int32, int64, uint64
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import ravel
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import reductions, views
from dynvm.ops.builder import Tensor, apply, constant, require
from dynvm.ops.primitive import ElementAt, FormulaOp, common_dtype, operator
from dynvm.ops.running import CumSum
from dynvm.shape_funcs.symbolic import Operand

_GOLDEN = 0x9E3779B97F4A7C15  # the step of SplitMix64: 2**64 over the golden ratio


def _mix(word: Expr) -> Expr:
    """The finaliser of SplitMix64."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


@operator
class Uniform(FormulaOp):
    """Floats in [0, 1), decided by a key of rank 0. Different `stream`s of one key are independent."""

    extents: Shape
    element: DType
    stream: int = 0

    def dtype(self, *inputs: HasDType) -> DType:
        if not self.element.is_float:
            raise ModelError(f"random numbers must be floats, not {self.element}")
        return self.element

    @script
    def shape(self, key: Operand) -> Shape:
        assert all(size >= 0 for size in self.extents), f"cannot draw {self.extents} numbers: a size is negative"
        return self.extents

    def compute(self, out: TensorType, key: KernelTensor) -> ElementAt:
        # As many bits are kept as the float's significand has, so that no result rounds up to 1.
        digits, whole = (24, int32) if out.dtype is float32 else (53, int64)

        def element(*index: Size) -> Expr:
            # The key is hashed first, or else keys that differ by a step would give shifted copies of one sequence.
            start = _mix(_mix(exprs.cast(key[()], uint64) + _GOLDEN) + self.stream)
            word = _mix(start + exprs.cast(ravel(index, out.shape), uint64) * _GOLDEN)
            return exprs.cast(exprs.cast(word >> 64 - digits, whole), out.dtype) * 2.0**-digits

        return element


def uniform(key: Tensor, shape: Sequence[Size], dtype: DType, low: float = 0, high: float = 1) -> Tensor:
    """In [low, high)."""
    unit = apply(Uniform(tuple(shape), dtype), key)
    if (low, high) == (0, 1):
        return unit
    if not math.isfinite(low) or not math.isfinite(high) or low > high:
        raise ModelError(f"cannot draw numbers from {low} up to {high}")
    # The width may overflow, so it is added in halves. A sum that rounds up to `high` starts again at `low`.
    half = ew.multiply(unit, high / 2 - low / 2)
    drawn = ew.add(ew.add(half, low), half)
    return ew.where(ew.less(drawn, high), drawn, low)


def _cosine_of_turn(turn: Tensor) -> Tensor:
    """Distributed as the cosine of a uniform angle, for `turn` uniform in [0, 1)."""
    angle = ew.multiply(ew.subtract(turn, 0.5), math.pi)
    if turn.dtype is float64:
        return ew.MATH["sin"](angle)
    # The sine's series, which unlike the C library vectorizes. Within a quarter turn it is good to 1e-7.
    square = ew.multiply(angle, angle)
    total = constant(0, turn.dtype)
    for power in range(11, 0, -2):
        total = ew.subtract(1 / math.factorial(power), ew.multiply(total, square))
    return ew.multiply(total, angle)


def normal(key: Tensor, shape: Sequence[Size], dtype: DType, mean: float = 0, deviation: float = 1) -> Tensor:
    """By the Box-Muller transform."""
    level, turn = (apply(Uniform(tuple(shape), dtype, stream), key) for stream in range(2))
    radius = ew.sqrt(ew.multiply(ew.log(ew.subtract(1, level)), -2))
    return ew.add(ew.multiply(ew.multiply(radius, _cosine_of_turn(turn)), deviation), mean)


def bernoulli(key: Tensor, chance: Tensor) -> Tensor:
    """True with the probability `chance`."""
    return ew.less(uniform(key, chance.shape, common_dtype("a probability", chance, kinds=ew.FLOATS)), chance)


def categorical(key: Tensor, logits: Tensor, samples: Size, dtype: DType = int64) -> Tensor:
    """For each row of `logits[batch, classes]`, so many classes, drawn with replacement.

    Each is the number of running totals of the probabilities that a uniform draw reaches.
    """
    common_dtype("sampling", logits, kinds=ew.FLOATS)
    if logits.ndim != 2:
        raise ShapeError(f"sampling needs the axes [batch, classes], but the shape is {list(logits.shape)}")
    batch, classes = logits.shape
    require(sizes.less(0, classes), "sampling needs at least one class, but the shape is ", logits.shape)
    totals = apply(CumSum(1), ew.cast(reductions.softmax(logits, 1), float64))
    totals = views.with_shape(totals, (batch, 1, classes))
    draws = uniform(key, (batch, samples, 1), float64)
    # The last total may miss 1 by rounding, so the draws are scaled to it.
    reached = ew.less_equal(totals, ew.multiply(draws, views.narrow(totals, 2, classes - 1, 1)))
    return reductions.reduce("add", ew.cast(reached, dtype), [2], keep=False)


def dropout(key: Tensor, x: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Zero each element with the probability `ratio`, and scale up the others. The second result marks those kept."""
    kept = ew.less_equal(ratio, uniform(key, x.shape, ratio.dtype))
    scale = ew.cast(ew.divide(1, ew.subtract(1, ratio)), x.dtype)
    return ew.where(kept, ew.multiply(x, scale), 0), kept
