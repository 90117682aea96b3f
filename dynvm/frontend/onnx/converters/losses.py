"""Converters for the losses."""

from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ops import losses
from dynvm.ops.builder import Tensor

_REDUCTIONS = ("none", "sum", "mean")


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Tensor:
    return losses.negative_log_likelihood(x, target, weight, ignore_index, one_of(reduction, "reduction", *_REDUCTIONS))


@converts("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    return losses.cross_entropy(x, target, weight, ignore_index, one_of(reduction, "reduction", *_REDUCTIONS))
