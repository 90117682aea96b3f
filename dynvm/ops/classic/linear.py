"""Linear models, which compute in float32."""

import functools

import numpy as np

from dynvm.errors import ModelError
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.classic.categories import Indicators
from dynvm.ops.classic.features import as_samples
from dynvm.ops.classic.scores import best_label, binary_label, both_classes, numerals_like, transformed
from dynvm.ops.indexing import take
from dynvm.ops.matmul import matmul
from dynvm.ops.sources import Reshape


def as_matrix(values: np.ndarray, rows: int, what: str) -> np.ndarray:
    if rows < 1 or not values.size or values.size % rows:
        raise ModelError(f"{values.size} {what} cannot be shared among {rows} rows")
    return values.reshape(rows, -1)


def affine(x: Tensor, weights: np.ndarray, intercepts: np.ndarray) -> Tensor:
    """`x @ weights.T + intercepts`, for samples `x`.

    One-hot features are never written out: their share of a score is the weight that their category picks.
    """
    if intercepts.size not in (0, len(weights)):
        raise ModelError(f"there are {intercepts.size} intercepts for {len(weights)} scores")
    x = ew.cast(as_samples(x, weights.shape[1]), float32)
    rows = x.shape[0]
    terms, dense_parts = [], []
    is_dense = np.ones(weights.shape[1], bool)
    start = 0
    # A zero times an infinite weight is NaN, which picking weights would not give.
    for part, width in _column_blocks(x, weights.shape[1]) if np.isfinite(weights).all() else ():
        if isinstance(part.op, Indicators) and part.op.count == width:
            with_unknown = np.pad(weights[:, start : start + width].T, ((0, 1), (0, 0)))
            terms.append(take(constant(with_unknown), views.with_shape(part.inputs[0], (rows,)), 0))
            is_dense[start : start + width] = False
        else:
            dense_parts.append(views.with_shape(part, (rows, width)))
        start += width
    if is_dense.any():
        terms.insert(0, matmul(views.concat(dense_parts, 1) if terms else x, constant(weights[:, is_dense].T)))
    if intercepts.size:
        terms.append(constant(intercepts))
    return functools.reduce(ew.add, terms)


def _column_blocks(x: Tensor, width: int) -> list[tuple[Tensor, int]]:
    """The tensors that lie side by side in `x`, which has `width` elements for each sample, and their widths."""
    if isinstance(x.op, Reshape):
        return _column_blocks(x.inputs[0], width)
    if isinstance(x.op, views.Concat) and sizes.product(x.shape[x.op.axis :]) == width:
        widths = [sizes.product(part.shape[x.op.axis :]) for part in x.inputs]
        fixed = [each for each in widths if isinstance(each, int)]
        if len(fixed) == len(widths):
            return [block for part, each in zip(x.inputs, fixed) for block in _column_blocks(part, each)]
    return [(x, width)]


def regress(x: Tensor, weights: np.ndarray, intercepts: np.ndarray, transform: str) -> Tensor:
    return transformed(affine(x, weights, intercepts), transform)


def classify(
    x: Tensor, weights: np.ndarray, intercepts: np.ndarray, labels: Tensor, transform: str
) -> tuple[Tensor, Tensor]:
    """Each sample's label and scores. `weights` has a row for each class, or one row for the second of two."""
    scores = affine(x, weights, intercepts)
    if len(weights) == 1 and labels.size == 2:
        return binary_label(ew.less(0, scores), labels), both_classes(scores, transform, is_probability=True)
    if len(weights) == 1:
        return binary_label(ew.less(0, scores), numerals_like(labels)), transformed(scores, transform)
    if len(weights) != labels.size:
        raise ModelError(f"there are {labels.size} labels for {len(weights)} classes")
    return best_label(scores, labels), transformed(scores, transform)
