"""The losses of classification."""

from dynvm.errors import ShapeError
from dynvm.ir.dtypes import int64
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.builder import Tensor
from dynvm.ops.creation import full
from dynvm.ops.operands import shaped, widened
from dynvm.ops.primitive import common_dtype


def negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None = None, ignored: int | None = None, reduction: str = "mean"
) -> Tensor:
    """Of log-probabilities `x[batch, classes, ...]`, at the classes `target[batch, ...]`, each with its `weight`.

    The class `ignored` counts for nothing. `reduction` is "none", "sum" or "mean", which divides by the weights' sum.
    """
    if x.ndim < 2:
        raise ShapeError(f"the input needs a batch axis and a class axis, but its shape is {list(x.shape)}")
    common_dtype("the target", target, kinds="int")
    scores, weight = widened(x, weight)
    target = ew.cast(shaped(target, "the target", x.shape[0], *x.shape[2:]), int64)

    def unless_ignored(given: Tensor) -> Tensor:
        return given if ignored is None else ew.where(ew.equal(target, ignored), 0, given)

    def total(terms: Tensor) -> Tensor:
        return reductions.reduce("add", terms, range(target.ndim), keep=False)

    classes = unless_ignored(target)
    picked = views.squeeze(indexing.take_along(scores, views.unsqueeze(classes, [1]), 1), [1])
    if weight is None:
        shares = full(target.shape, 1, scores.dtype)
    else:
        shares = indexing.take(shaped(weight, "the weight", x.shape[1]), classes, 0)
    loss = unless_ignored(ew.multiply(ew.negative(picked), shares))
    if reduction != "none":
        loss = total(loss)
    if reduction == "mean":
        loss = ew.divide(loss, total(unless_ignored(shares)))
    return ew.cast(loss, x.dtype)


def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, ignored: int | None = None, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    """`negative_log_likelihood` for logits. The second result is their log-probabilities."""
    scores, weight = widened(x, weight)
    logs = reductions.log_softmax(scores, 1)
    loss = negative_log_likelihood(logs, target, weight, ignored, reduction)
    return ew.cast(loss, x.dtype), ew.cast(logs, x.dtype)
