"""Converters for the operators of `ai.onnx.ml` that prepare features and encode categories."""

from collections.abc import Sequence

import numpy as np

from dynvm.frontend.onnx.ml_attributes import floats, integers, only_given, texts
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir.dtypes import string
from dynvm.ir.graph import Array
from dynvm.ops.builder import Tensor
from dynvm.ops.classic import categories, features

_UNUSED = "_Unused"  # ONNX's default for a string that has no key


@converts("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (), scale: Sequence[float] = ()) -> Tensor:
    return features.scale(x, floats(offset or [0]), floats(scale or [1]))


@converts("ai.onnx.ml.Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype.is_float:
        return features.impute(x, replaced_value_float, floats(imputed_value_floats))
    return features.impute(x, replaced_value_int64, integers(imputed_value_int64s))


@converts("ai.onnx.ml.Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    return features.normalise_rows(x, one_of(norm, "norm", "MAX", "L1", "L2").lower())


@converts("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0) -> Tensor:
    return features.binarise(x, threshold)


converts("ai.onnx.ml.ArrayFeatureExtractor")(features.select_features)


@converts("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    return features.join_features(inputs, inputdimensions)


@converts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Tensor:
    known = only_given("the categories", integers(cats_int64s), texts(cats_strings))
    return categories.encode_one_hot(x, known, allows_unknown=bool(zeros))


@converts("ai.onnx.ml.CategoryMapper")
def category_mapper(
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Tensor:
    """It maps in the direction that the input's dtype implies. The last of equal keys counts, so they are reversed."""
    numbers, names = integers(cats_int64s)[::-1], texts(cats_strings)[::-1]
    if x.dtype is string:
        return categories.map_values(x, names, numbers, integers([default_int64]))
    return categories.map_values(x, numbers, names, texts([default_string]))


@converts("ai.onnx.ml.LabelEncoder")
def label_encoder(
    x: Tensor,
    *,
    classes_strings: Sequence[str] | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = _UNUSED,
    default_tensor: Array | None = None,
) -> Tensor:
    if classes_strings is not None:  # Version 1 maps between strings and their places.
        return category_mapper(
            x,
            cats_int64s=range(len(classes_strings)),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
        )
    keys = _in_any_dtype("the keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _in_any_dtype("the values", values_floats, values_int64s, values_strings, values_tensor)
    if default_tensor is not None:
        default = default_tensor.data
    elif values.dtype == string.numpy:
        default = texts([default_string])
    else:
        default = np.array(default_float if values.dtype.kind == "f" else default_int64).astype(values.dtype)
    return categories.map_values(x, keys, values, default)


def _in_any_dtype(
    what: str, reals: Sequence[float], whole: Sequence[int], names: Sequence[str], tensor: Array | None
) -> np.ndarray:
    if tensor is not None:
        return tensor.data.ravel()
    return only_given(what, floats(reals), integers(whole), texts(names))
