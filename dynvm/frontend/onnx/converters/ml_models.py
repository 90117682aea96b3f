"""Converters for the linear models and support vector machines of `ai.onnx.ml`, and for the distances beside them."""

from collections.abc import Sequence

from dynvm.errors import ModelError
from dynvm.frontend.onnx.ml_attributes import class_labels, floats, integers, transform_named
from dynvm.frontend.onnx.registry import converts, converts_extension, one_of
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor
from dynvm.ops.classic import linear, svm
from dynvm.ops.classic.svm import Machine, Similarity


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    weights = linear.as_matrix(floats(coefficients), targets, "coefficients")
    return linear.regress(x, weights, floats(intercepts), transform_named(post_transform))


@converts("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """`multi_class` only records how the model was trained."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    rows = len(intercepts or classlabels_ints or classlabels_strings)
    weights = linear.as_matrix(floats(coefficients), rows, "coefficients")
    return linear.classify(x, weights, floats(intercepts), labels, transform_named(post_transform))


def _similarity(kernel_type: str, kernel_params: Sequence[float]) -> Similarity:
    if len(kernel_params) not in (0, 3):
        raise ModelError(f"kernel_params must have gamma, coef0 and the degree, but has {len(kernel_params)} entries")
    return Similarity(one_of(kernel_type, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID").lower(), *kernel_params)


@converts("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    """ONNX Runtime applies no `post_transform` here, so none is applied."""
    transform_named(post_transform)
    similarity = _similarity(kernel_type, kernel_params)
    machine = Machine(similarity, floats(support_vectors), floats(coefficients), floats(rho))
    return svm.regress(x, machine, n_supports, sign_only=bool(one_class))


@converts("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    similarity = _similarity(kernel_type, kernel_params)
    machine = Machine(similarity, floats(support_vectors), floats(coefficients), floats(rho))
    labels = class_labels(classlabels_ints, classlabels_strings)
    calibration = floats(prob_a), floats(prob_b)
    return svm.classify(x, machine, integers(vectors_per_class), labels, calibration, transform_named(post_transform))


@converts_extension("com.microsoft.CDist")
def pairwise_distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    squares = svm.squared_distances(a, b)
    return ew.sqrt(squares) if one_of(metric, "metric", "sqeuclidean", "euclidean") == "euclidean" else squares
