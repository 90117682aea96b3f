"""Arithmetic in float64 that carries, for each element, how far from it a right result in its own dtype may lie.

A sum may be off by a small share of the size of its own terms, and by what its operands' slack can move it. So terms
that are all zero leave no slack, and neither does a huge neighbour give any. A slack of infinity means that anything
goes: there is a NaN or an overflow among the terms, or a decision that rounding could tip.
"""

import functools
from collections.abc import Callable

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

STEP = 2.0**-20  # a few roundings of a float32
SUM = 2.0**-12  # of the terms of a sum of any length; one that is taken in blocks stays well within it
FLOOR = 1e-6  # functions such as tanh are approximated to about this, however small the result
_UNDERFLOW = 1e-35


@attrs.frozen(eq=False)
class Estimate:
    """`is_whole` says that the elements are small integers that were computed exactly, whatever their `slack`."""

    value: np.ndarray
    slack: np.ndarray
    dtype: np.dtype
    is_whole: bool = False

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype.name

    @property
    def leeway(self) -> np.ndarray:
        """How far off it may be where it is returned or compared. The `slack` is for arithmetic that is rearranged."""
        return np.broadcast_to(0.0, self.value.shape) if self.is_whole else self.slack

    @property
    def is_sure(self) -> bool:
        return not self.leeway.any()


def given(array: ArrayLike) -> Estimate:
    """An input or a weight."""
    array = np.asarray(array)
    slack = np.broadcast_to(0.0, array.shape)
    if "float" not in array.dtype.name:
        return Estimate(array, slack, array.dtype)
    value = array.astype(np.float64)
    if np.isnan(value).any():
        slack = np.where(np.isnan(value), np.inf, 0)
    return Estimate(
        value, slack, array.dtype, _fits_exactly(value, array.dtype) and bool((value == np.rint(value)).all())
    )


def _fits_exactly(sizes: np.ndarray, dtype: np.dtype) -> bool:
    return bool(np.abs(sizes).max(initial=0) <= 2.0 ** min(ml_dtypes.finfo(dtype).nmant, 23))


def rounded(value: np.ndarray, slack: np.ndarray, dtype: np.dtype, is_whole: bool = False) -> Estimate:
    """A computed result. One of 16 bits may be stored as such on the way, but overflows only where a float32 does."""
    size, limits = np.abs(value) + slack, ml_dtypes.finfo(dtype)
    if dtype.itemsize == 2:
        slack = slack + size * float(limits.eps) + (size > 0) * float(limits.smallest_subnormal)
    most = np.finfo(np.float64 if dtype.itemsize == 8 else np.float32).max
    slack = np.where(size <= most, slack + (size > 0) * _UNDERFLOW, np.inf)
    return Estimate(np.asarray(value), slack, dtype, is_whole)


def stored(x: Estimate, dtype: np.dtype) -> Estimate:
    """`x`, where it has to fit the range of `dtype`."""
    fits = (np.abs(x.value) + x.slack <= float(ml_dtypes.finfo(dtype).max)) | np.isinf(x.value)
    return attrs.evolve(x, slack=np.where(fits, x.slack, np.inf))


def summed(
    function: Callable[..., np.ndarray], *operands: Estimate, share: float = SUM, keeps_whole: bool = True
) -> Estimate:
    """`function` adds up products of its operands' elements, with no negative factor of its own."""
    dtype, sizes = operands[0].dtype, [np.abs(x.value) for x in operands]
    terms = function(*sizes)
    is_firm = not any(x.slack.any() for x in operands)
    most = terms if is_firm else function(*(size + x.slack for size, x in zip(sizes, operands)))
    slack = np.where(most <= np.finfo(np.float32).max, most - terms + share * most, np.inf)
    is_whole = keeps_whole and all(x.is_whole for x in operands) and _fits_exactly(terms, dtype)
    return rounded(function(*(x.value for x in operands)), slack, dtype, is_whole)


def add(*operands: Estimate) -> Estimate:
    """An infinite term, such as a mask's, gives just that infinity."""
    total = summed(lambda *terms: np.asarray(sum(terms)), *operands, share=STEP * len(operands))
    is_infinite = np.isinf(total.value) & np.isfinite(sum(x.slack for x in operands))
    return attrs.evolve(total, slack=np.where(is_infinite, 0, total.slack))


def negate(x: Estimate) -> Estimate:
    return attrs.evolve(x, value=-x.value)


def multiply(a: Estimate, b: Estimate) -> Estimate:
    return summed(np.multiply, a, b, share=STEP)


def mean(x: Estimate, axes: tuple[int, ...]) -> Estimate:
    total = summed(lambda terms: terms.sum(axes, keepdims=True), x)
    return multiply(total, given(np.float64(total.value.size) / x.value.size))


def chosen(function: Callable[..., np.ndarray], *operands: Estimate) -> Estimate:
    """`function` picks among elements, as a maximum does: it never falls when one of them rises."""
    value = function(*(x.value for x in operands))
    low, high = (
        function(*(np.where(np.isinf(x.slack), side * np.inf, x.value + side * x.slack) for x in operands))
        for side in (-1, 1)
    )
    is_whole = all(x.is_whole for x in operands) and bool(np.isfinite(value).all())
    slack = np.maximum(high - value, value - low)
    return Estimate(np.asarray(value), np.where(slack >= 0, slack, np.inf), operands[0].dtype, is_whole)


def mapped(
    function: Callable[[np.ndarray], np.ndarray], x: Estimate, floor: float = 0.0, step: float = STEP
) -> Estimate:
    """`function` of each element. It must be monotonic on each side of zero."""
    reach = x.slack + step * np.abs(x.value)
    value, low, high = function(x.value), x.value - reach, x.value + reach
    moves = (np.abs(function(at) - value) for at in (low, high, np.clip(0, low, high)))
    slack = functools.reduce(np.maximum, moves) + step * np.abs(value) + floor
    return rounded(value, np.where(np.isfinite(reach), slack, np.inf), x.dtype)


def normalised(x: Estimate, axes: tuple[int, ...], epsilon: float, centres: bool = True) -> Estimate:
    centred = add(x, negate(mean(x, axes))) if centres else x
    variance = add(mean(mapped(np.square, centred), axes), given(np.float64(epsilon)))
    return multiply(centred, mapped(lambda v: v**-0.5, variance))


def log_softmax(x: Estimate, axes: tuple[int, ...]) -> Estimate:
    def log_total(scores: np.ndarray) -> np.ndarray:
        peak = scores.max(axes, keepdims=True, initial=-np.inf)
        return peak + np.log(np.exp(scores - peak).sum(axes, keepdims=True))

    reach = x.slack + STEP * np.abs(np.where(np.isinf(x.value), 0, x.value))
    centre, low, high = (log_total(x.value + side * reach) for side in (0, -1, 1))
    slack = reach + np.maximum(high - centre, centre - low) + STEP * np.abs(centre) + SUM
    return Estimate(x.value - centre, np.where(slack >= 0, slack, np.inf), x.dtype)


def softmax(x: Estimate, axes: tuple[int, ...]) -> Estimate:
    logs = log_softmax(x, axes)
    value, low, high = (np.exp(np.minimum(logs.value + side * logs.slack, 0)) for side in (0, -1, 1))
    slack = np.maximum(high - value, value - low) + SUM * value + _UNDERFLOW
    return rounded(value, np.where(np.isfinite(logs.slack), slack, np.inf), x.dtype)
