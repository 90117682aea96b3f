"""From a model's raw scores, with a row for each sample, to what it reports: transformed scores, and labels."""

import math

from dynvm.errors import UnsupportedError
from dynvm.ir.dtypes import int32, string
from dynvm.ops import elementwise as ew
from dynvm.ops import strings, views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.creation import positions
from dynvm.ops.indexing import take
from dynvm.ops.reductions import reduce, softmax

_NEGLIGIBLE = 1e-7  # "softmax_zero" takes a score up to this size for zero
_WINITZKI = 0.147  # the constant in Winitzki's approximation of the inverse error function


def transformed(scores: Tensor, transform: str) -> Tensor:
    """`transform` is "none", "logistic", "softmax", "softmax_zero" or "probit". A lone score takes only the last."""
    if transform == "probit":
        return _probit(scores)
    if transform == "none" or scores.shape[1] == 1:
        return scores
    if transform == "logistic":
        return ew.sigmoid(scores)
    return softmax(scores, 1) if transform == "softmax" else _softmax_keeping_zeros(scores)


def _probit(probabilities: Tensor) -> Tensor:
    """The normal distribution's quantile, to about three digits, by the approximation that ONNX Runtime uses."""
    centred = ew.subtract(ew.multiply(probabilities, 2), 1)
    logarithm = ew.log(ew.multiply(ew.subtract(1, centred), ew.add(1, centred)))
    shifted = ew.add(ew.multiply(logarithm, 0.5), 2 / (math.pi * _WINITZKI))
    root = ew.sqrt(ew.subtract(ew.multiply(shifted, shifted), ew.divide(logarithm, _WINITZKI)))
    magnitude = ew.sqrt(ew.multiply(ew.subtract(root, shifted), 2))
    return ew.where(ew.less(centred, 0), ew.negative(magnitude), magnitude)


def _softmax_keeping_zeros(scores: Tensor) -> Tensor:
    powers = ew.exp(ew.subtract(scores, reduce("larger", scores, [1])))
    weights = ew.where(ew.less_equal(ew.absolute(scores), _NEGLIGIBLE), 0, powers)
    return ew.divide(weights, reduce("add", weights, [1]))


def both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """The scores of two classes, from a column with that of the second. Only "logistic" transforms them."""
    if transform == "probit":
        raise UnsupportedError("the probit transform is not supported for a classifier with one score for two classes")
    if transform == "logistic":
        return ew.sigmoid(views.concat([ew.negative(score), score], 1))
    return views.concat([ew.subtract(1, score) if is_probability else ew.negative(score), score], 1)


def best_class(scores: Tensor) -> Tensor:
    """The first place of each row's highest score. A NaN is passed over, and a row of them gives 0."""
    is_best = ew.equal(scores, reduce("larger", scores, [1]))
    classes = scores.shape[1]
    assert isinstance(classes, int)
    place = reduce("min", ew.where(is_best, positions(scores.shape, 1, int32), classes), [1])
    return ew.where(ew.less(place, classes), place, 0)


def best_label(scores: Tensor, labels: Tensor) -> Tensor:
    if scores.shape[1] == 2:
        return binary_label(ew.less(*views.split(scores, 1, (1, 1))), labels)
    return views.flat(take(labels, best_class(scores), 0))


def binary_label(is_second: Tensor, labels: Tensor) -> Tensor:
    """A vector of labels, for a column of conditions."""
    assert labels.data is not None
    first, second = (constant(labels.data[place : place + 1]) for place in (0, 1))
    return views.flat(ew.where(is_second, second, first))


def numerals_like(labels: Tensor) -> Tensor:
    """The labels 0 and 1, in the dtype of `labels`."""
    return strings.constant(["0", "1"]) if labels.dtype is string else constant([0, 1], labels.dtype)
