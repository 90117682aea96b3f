"""Converters for operators that draw random numbers."""

from typing import Any

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float32, float64, int32, int64
from dynvm.ops import builder, randomness, reductions, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, condition_of, constant, only_element, require
from dynvm.ops.creation import full
from dynvm.ops.primitive import common_dtype
from dynvm.ops.running import CumSum


@converts("RandomUniform")
def random_uniform(*, shape: Any, dtype: int = 1, low: float = 0, high: float = 1, seed: Any = None) -> Tensor:
    return randomness.uniform(builder.random_key(seed), shape, dtype_for(dtype), low, high)


@converts("RandomUniformLike")
def random_uniform_like(x: Tensor, *, dtype: int = 0, low: float = 0, high: float = 1, seed: Any = None) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype.code, low=low, high=high, seed=seed)


@converts("RandomNormal")
def random_normal(*, shape: Any, dtype: int = 1, mean: float = 0, scale: float = 1, seed: Any = None) -> Tensor:
    return randomness.normal(builder.random_key(seed), shape, dtype_for(dtype), mean, scale)


@converts("RandomNormalLike")
def random_normal_like(x: Tensor, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: Any = None) -> Tensor:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype.code, mean=mean, scale=scale, seed=seed)


@converts("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int = 0, seed: Any = None) -> Tensor:
    return ew.cast(randomness.bernoulli(builder.random_key(seed), x), dtype_for(dtype or x.dtype.code))


@converts("Multinomial")
def multinomial(logits: Tensor, *, dtype: int = int32.code, sample_size: int = 1, seed: Any = None) -> Tensor:
    """Each sample is the number of running totals that a uniform draw reaches."""
    common_dtype("Multinomial", logits, kinds=ew.FLOATS)
    if logits.ndim != 2:
        raise ShapeError(f"Multinomial needs the axes [batch, classes], but the shape is {list(logits.shape)}")
    batch, classes = logits.shape
    require(sizes.less(0, classes), "Multinomial needs at least one class, but the shape is ", logits.shape)
    totals = builder.apply(CumSum(1), ew.cast(reductions.softmax(logits, 1), float64))
    totals = views.with_shape(totals, (batch, 1, classes))
    draws = randomness.uniform(builder.random_key(seed), (batch, sample_size, 1), float64)
    reached = ew.less_equal(totals, ew.multiply(draws, views.narrow(totals, 2, classes - 1, 1)))
    counted = ew.cast(reached, dtype_for(one_of(dtype, "dtype", int32.code, int64.code)))
    return reductions.reduce("add", counted, [2], keep=False)


@converts("Dropout")
def dropout(x: Tensor, ratio: Any = 0.5, training: Any = None, *, opset: int, seed: Any = None) -> list[Tensor]:
    if training is None or (training.holds_sizes and condition_of(training) == 0):
        return [x, full(x.shape, 1, x.dtype if opset < 10 else bool_)]
    ratio = views.reshape(ratio, ()) if isinstance(ratio, Tensor) else constant(ratio or 0.5, float32)
    ratio = ew.where(views.reshape(training, ()), ratio, 0)
    valid = ew.bit_and(ew.less_equal(0, ratio), ew.less(ratio, 1))
    require(sizes.truth(only_element(valid)), "the ratio of Dropout must be at least 0 and below 1")
    kept = ew.less_equal(ratio, randomness.uniform(builder.random_key(seed), x.shape, ratio.dtype))
    return [ew.where(kept, ew.multiply(x, ew.cast(ew.divide(1, ew.subtract(1, ratio)), x.dtype)), 0), kept]
