"""Converters for the losses."""

from typing import Any

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir.dtypes import int64
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.creation import full
from dynvm.ops.operands import shaped, widened
from dynvm.ops.primitive import common_dtype


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Any = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"the input needs a batch axis and a class axis, but its shape is {list(x.shape)}")
    common_dtype("the target", target, kinds="int")
    scores, weight = widened(x, weight)
    target = ew.cast(shaped(target, "the target", x.shape[0], *x.shape[2:]), int64)

    def unless_ignored(given: Tensor) -> Tensor:
        return given if ignore_index is None else ew.where(ew.equal(target, ignore_index), 0, given)

    classes = unless_ignored(target)
    picked = views.squeeze(apply(indexing.TakeAlong(1), scores, views.unsqueeze(classes, [1])), [1])
    shares = (
        indexing.take(shaped(weight, "the weight", x.shape[1]), classes, 0)
        if weight
        else full(target.shape, 1, scores.dtype)
    )
    loss, everything = unless_ignored(ew.multiply(ew.negative(picked), shares)), range(target.ndim)
    if one_of(reduction, "reduction", "none", "sum", "mean") != "none":
        loss = reductions.reduce("add", loss, everything, keep=False)
    if reduction == "mean":
        loss = ew.divide(loss, reductions.reduce("add", unless_ignored(shares), everything, keep=False))
    return ew.cast(loss, x.dtype)


@converts("SoftmaxCrossEntropyLoss", also=["ignore_index", "reduction"])
def softmax_cross_entropy(x: Tensor, target: Tensor, weight: Any = None, **settings: Any) -> list[Tensor]:
    scores, weight = widened(x, weight)
    logs = reductions.log_softmax(scores, 1)
    return [ew.cast(y, x.dtype) for y in (negative_log_likelihood(logs, target, weight, **settings), logs)]
