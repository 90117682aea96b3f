"""Converters for operators that draw random numbers."""

from collections.abc import Sequence

from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float32, int32, int64
from dynvm.ir.sizes import Size
from dynvm.ops import builder, randomness, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, condition_of, constant, only_element, require
from dynvm.ops.creation import full


@converts("RandomUniform")
def random_uniform(
    *, shape: Sequence[Size], dtype: int = 1, low: float = 0, high: float = 1, seed: float | None = None
) -> Tensor:
    return randomness.uniform(builder.random_key(seed), shape, dtype_for(dtype), low, high)


@converts("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float | None = None
) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype.code, low=low, high=high, seed=seed)


@converts("RandomNormal")
def random_normal(
    *, shape: Sequence[Size], dtype: int = 1, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Tensor:
    return randomness.normal(builder.random_key(seed), shape, dtype_for(dtype), mean, scale)


@converts("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Tensor:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype.code, mean=mean, scale=scale, seed=seed)


@converts("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    return ew.cast(randomness.bernoulli(builder.random_key(seed), x), dtype_for(dtype or x.dtype.code))


@converts("Multinomial")
def multinomial(logits: Tensor, *, dtype: int = int32.code, sample_size: int = 1, seed: float | None = None) -> Tensor:
    counted = dtype_for(one_of(dtype, "dtype", int32.code, int64.code))
    return randomness.categorical(builder.random_key(seed), logits, sample_size, counted)


@converts("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = 0.5,
    training: Tensor | None = None,
    *,
    opset: int,
    seed: float | None = None,
) -> list[Tensor]:
    if training is None or (training.holds_sizes and condition_of(training) == 0):
        return [x, full(x.shape, 1, x.dtype if opset < 10 else bool_)]
    ratio = views.reshape(ratio, ()) if isinstance(ratio, Tensor) else constant(ratio or 0.5, float32)
    ratio = ew.where(views.reshape(training, ()), ratio, 0)
    valid = ew.bit_and(ew.less_equal(0, ratio), ew.less(ratio, 1))
    require(sizes.truth(only_element(valid)), "the ratio of Dropout must be at least 0 and below 1")
    return list(randomness.dropout(builder.random_key(seed), x, ratio))
