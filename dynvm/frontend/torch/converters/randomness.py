"""Converters that draw random numbers. The distributions are PyTorch's, but the generator is dynvm's own."""

import math
from collections.abc import Sequence

from dynvm.frontend.torch.arguments import promoted
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Operand, as_condition, as_size, as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bfloat16, float16, float64, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import randomness, sorting, views
from dynvm.ops.builder import Tensor, current, random_key, require, scalar
from dynvm.ops.operands import stretched
from dynvm.ops.reductions import reduce
from dynvm.shape_funcs.common import broadcast_shapes

_FRACTIONS = {float16: 2**11, bfloat16: 2**8}  # how many evenly spaced numbers each holds from 0 up to 1


@converts("rand")
def rand(size: Sequence[Size], *, result: DType) -> Tensor:
    drawn = randomness.uniform(random_key(None), size, result.wide)
    if count := _FRACTIONS.get(result):  # Rounding to the nearest could give 1.
        drawn = ew.divide(ew.floor(ew.multiply(drawn, count)), count)
    return ew.cast(drawn, result)


@converts("rand_like")
def rand_like(x: Tensor, *, result: DType) -> Tensor:
    return rand(x.shape, result=result)


@converts("uniform")
def uniform(x: Tensor, low: float, high: float) -> Tensor:
    return ew.cast(randomness.uniform(random_key(None), x.shape, x.dtype.wide, low, high), x.dtype)


@converts("randn")
def randn(size: Sequence[Size], *, result: DType) -> Tensor:
    return ew.cast(randomness.normal(random_key(None), size, result.wide), result)


@converts("randn_like")
def randn_like(x: Tensor, *, result: DType) -> Tensor:
    return randn(x.shape, result=result)


@converts("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", "normal.float_float")
def normal(mean: Operand, std: Operand, size: Sequence[Size] = (), *, result: DType) -> Tensor:
    centre, spread = promoted(mean, std, to=result)
    shape = current().infer(broadcast_shapes, centre.shape, spread.shape, tuple(size))
    return ew.add(ew.multiply(randn(shape, result=result), spread), centre)


@converts("normal_functional")
def normal_like(x: Tensor, mean: float, std: float) -> Tensor:
    return normal(mean, std, x.shape, result=x.dtype)


@converts("exponential")
def exponential(x: Tensor, rate: float = 1) -> Tensor:
    """It is drawn in float64, where 0 is as good as impossible: samplers divide by it."""
    return ew.cast(ew.divide(ew.log(ew.subtract(1, rand(x.shape, result=float64))), -rate), x.dtype)


@converts("randint.low")
def randint(low: Size, high: Size, size: Sequence[Size], *, result: DType) -> Tensor:
    require(sizes.less(low, high), "cannot draw integers from ", low, " up to ", high)
    steps = ew.multiply(rand(size, result=float64), as_tensor(high - low, float64))
    return ew.cast(ew.add(ew.cast(steps, int64), scalar(low)), result)


@converts("randint")
def randint_below(high: Size, size: Sequence[Size], *, result: DType) -> Tensor:
    return randint(0, high, size, result=result)


@converts("randint_like.low_dtype")
def randint_like(x: Tensor, low: Size, high: Size, *, result: DType) -> Tensor:
    return randint(low, high, x.shape, result=result)


@converts("randint_like", "randint_like.Tensor")
def randint_like_below(x: Tensor, high: Operand, *, result: DType) -> Tensor:
    return randint(0, as_size(high), x.shape, result=result)


@converts("randperm")
def randperm(n: Size, *, result: DType) -> Tensor:
    return ew.cast(sorting.sort(rand([n], result=float64))[1], result)


@converts("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Tensor, p: Operand | None = None) -> Tensor:
    chance = stretched(as_tensor(x if p is None else p, float64), x.shape)
    return ew.cast(randomness.bernoulli(random_key(None), chance), x.dtype)


@converts("multinomial")
def multinomial(x: Tensor, samples: Size, replacement: bool) -> Tensor:
    """Without replacement, the classes race: each takes an exponential time, at the rate of its weight."""
    weights = ew.cast(x, float64)
    least, most = (reduce(combine, weights, [-1]) for combine in ("min", "max"))
    is_valid = ew.bit_and(ew.less_equal(0, least), ew.bit_and(ew.less(0, most), ew.less(most, math.inf)))
    problem = "the weights of a multinomial must be finite and not negative, and no row may be all zeros"
    require(as_condition(reduce("min", is_valid, range(x.ndim))), problem)
    if not replacement:
        return sorting.top_k(ew.divide(weights, exponential(weights)), samples)[1]
    logits = ew.log(views.unsqueeze(weights, range(2 - x.ndim)))
    return views.with_shape(randomness.categorical(random_key(None), logits, samples), (*x.shape[:-1], samples))
