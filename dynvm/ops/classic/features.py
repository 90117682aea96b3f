"""Operators that prepare numeric features. A parameter has one entry, or one for each feature on the last axis."""

from collections.abc import Sequence

import numpy as np

from dynvm.errors import ModelError, ShapeError
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, float64
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.creation import full
from dynvm.ops.indexing import take
from dynvm.ops.operands import ranked, shaped
from dynvm.ops.reductions import reduce


def as_samples(x: Tensor, features: int | None = None) -> Tensor:
    """`x` as a matrix with a row for each sample, checked to have so many `features`. A vector is one sample."""
    ranked(x, "the input", 1, 2)
    return shaped(views.unsqueeze(x, [0]) if x.ndim == 1 else x, "the input", None, features)


def _with_entry_for_each(x: Tensor, *parameters: np.ndarray) -> Tensor:
    """`x`, checked to have as many features as each of the parameters that has several entries."""
    for count in {each.size for each in parameters if each.size != 1}:
        x = shaped(x, "the input", *[None] * (x.ndim - 1), count)
    return x


def _parameter(values: np.ndarray, like: Tensor) -> Tensor:
    return constant(values.reshape(()) if values.size == 1 else values, like.dtype)


def scale(x: Tensor, offsets: np.ndarray, factors: np.ndarray) -> Tensor:
    """`(x - offsets) * factors`, as float32."""
    x = ew.cast(_with_entry_for_each(x, offsets, factors), float64 if x.dtype is float64 else float32)
    return ew.cast(ew.multiply(ew.subtract(x, _parameter(offsets, x)), _parameter(factors, x)), float32)


def impute(x: Tensor, missing: float, replacements: np.ndarray) -> Tensor:
    """`x` with its elements that equal `missing`, which may be NaN, replaced."""
    if not replacements.size:
        raise ModelError(f"there are no values to impute in {x.dtype}")
    x = _with_entry_for_each(x, replacements)
    return ew.where(ew.is_nan(x) if np.isnan(missing) else ew.equal(x, missing), _parameter(replacements, x), x)


def normalise_rows(x: Tensor, norm: str) -> Tensor:
    """Each sample as float32, over its norm unless that is 0. The norm is "l1", "l2" or "max", which keeps its sign."""
    ranked(x, "the input", 1, 2)
    x = ew.cast(x, float32)
    if norm == "max":
        divisor = reduce("larger", x, [-1])
    elif norm == "l1":
        divisor = reduce("add", ew.absolute(x), [-1])
    else:
        divisor = ew.sqrt(reduce("add", ew.multiply(x, x), [-1]))
    return ew.divide(x, ew.where(ew.equal(divisor, 0), 1, divisor))


def binarise(x: Tensor, threshold: float) -> Tensor:
    return ew.cast(ew.less(threshold, x if x.dtype.is_float else ew.cast(x, float64)), x.dtype)


def select_features(x: Tensor, indices: Tensor) -> Tensor:
    """The entries of the last axis at `indices`, of any shape. A vector gives a matrix of one row."""
    if not x.ndim:
        raise ShapeError("features cannot be selected from a scalar")
    return take(views.unsqueeze(x, [0]) if x.ndim == 1 else x, views.flat(indices), -1)


def join_features(inputs: Sequence[Tensor], widths: Sequence[int]) -> Tensor:
    """The samples of the inputs side by side as float32, each cut to its width or filled up with zeros."""
    if len(widths) != len(inputs) or min(widths) < 0:
        raise ModelError(f"the widths {list(widths)} do not fit {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, widths):
        rows, *rest = x.shape if x.ndim > 1 else (1, *x.shape)
        samples = ew.cast(views.with_shape(x, (rows, sizes.product(rest))), float32)
        kept = sizes.minimum(samples.shape[1], width)
        parts.append(views.narrow(samples, 1, 0, kept))
        if kept != width:
            parts.append(full((rows, width - kept), 0, float32))
    joined = views.concat(parts, 1)
    return views.with_shape(joined, (joined.shape[0], sum(widths)))
