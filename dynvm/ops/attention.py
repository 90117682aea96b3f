"""Attention."""

from dynvm.errors import ModelError
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, require, scalar
from dynvm.ops.operands import positive, ranked, shaped


def split_heads(x: Tensor, what: str, heads: int) -> Tensor:
    """From `[batch, length, heads * depth]` to `[batch, heads, length, depth]`."""
    batch, length, width = ranked(x, what, 3)
    positive(heads, f"the number of heads of {what}")
    require(sizes.equal(width % heads, 0), f"{what} ", x.shape, f" does not divide into {heads} heads")
    return views.move_axis(views.with_shape(x, (batch, length, heads, width // heads)), 2, 1)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return views.with_shape(views.move_axis(x, 1, 2), (batch, length, heads * depth))


def after_past(k: Tensor, v: Tensor, past_k: Tensor | None, past_v: Tensor | None) -> tuple[Tensor, Tensor]:
    """All the keys and values, by head."""
    v = shaped(v, "the value, by head,", *k.shape[:3], None)
    if past_k is None and past_v is None:
        return k, v
    if past_k is None or past_v is None:
        raise ModelError("past_key and past_value must be given together")
    past_k = shaped(past_k, "past_key", *k.shape[:2], None, k.shape[3])
    past_v = shaped(past_v, "past_value", *past_k.shape[:3], v.shape[3])
    return views.concat([past_k, k], 2), views.concat([past_v, v], 2)


def scaled(x: Tensor, scale: float | None, depth: Size) -> Tensor:
    if scale is not None:
        return ew.multiply(x, scale)
    return ew.multiply(x, ew.divide(1, ew.sqrt(ew.cast(scalar(sizes.maximum(depth, 1)), x.dtype))))
