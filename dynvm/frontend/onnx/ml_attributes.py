"""What the converters of `ai.onnx.ml` share: its lists of numbers and strings as arrays, and its named choices."""

from collections.abc import Sequence

import numpy as np

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import one_of
from dynvm.ir.vocabulary import coded
from dynvm.ops.builder import Tensor, constant

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order that TreeEnsemble numbers them


def floats(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32)


def integers(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64)


def texts(values: Sequence[str]) -> np.ndarray:
    return coded(np.array(values, object))


def only_given(what: str, *choices: np.ndarray) -> np.ndarray:
    """The one that is not empty, of the attributes that give `what` in different dtypes."""
    given = [each for each in choices if each.size]
    if len(given) != 1:
        raise ModelError(f"{what} must be given by one attribute, but are given by {len(given)}")
    return given[0]


def class_labels(numbers: Sequence[int], names: Sequence[str]) -> Tensor:
    return constant(only_given("the class labels", integers(numbers), texts(names)))


def transform_named(name: str) -> str:
    return one_of(name, "post_transform", *TRANSFORMS).lower()
