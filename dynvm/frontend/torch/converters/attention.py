"""The converter for scaled dot-product attention."""

import math

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Scalar, as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.attention import Scoring, at_most_ahead, attend, hiding
from dynvm.ops.builder import Tensor, current, scalar
from dynvm.ops.operands import stretchable, stretched
from dynvm.shape_funcs.common import broadcast_shapes


def _by_head(x: Tensor, batch: Shape, heads: Size) -> Tensor:
    """`x` broadcast to these leading axes, with those of the `batch` made one."""
    matrix = x.shape[-2:]
    return views.with_shape(stretched(x, (*batch, heads, *matrix)), (sizes.product(batch), heads, *matrix))


def _mask_by_head(mask: Tensor, batch: Shape, rest: Shape) -> Tensor:
    mask = stretchable(mask, "attn_mask", *batch, *rest)
    is_shared = all(size == 1 for size in mask.shape[:-3])
    return mask if len(batch) == 1 else _by_head(mask, mask.shape[:-3] if is_shared else batch, mask.shape[-3])


@converts("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: Scalar | None,
    enable_gqa: bool,
) -> Tensor:
    """A query that sees no key gives zeros. A causal mask starts at the first key, however many there are."""
    if dropout_p:
        raise UnsupportedError("attention has dropout\n  hint: call eval() on the module before exporting it")
    dtype, rank = query.dtype, max(x.ndim for x in (query, key, value))
    q, k, v = (views.unsqueeze(ew.cast(x, dtype.wide), range(3 - x.ndim)) for x in (query, key, value))
    if not isinstance(scale, int | float | None):
        q, scale = ew.multiply(q, as_tensor(scale, q.dtype)), 1.0

    infer = current().infer
    batch = infer(broadcast_shapes, *(x.shape[:-3] for x in (q, k, v)))
    (key_heads,) = infer(broadcast_shapes, k.shape[-3:-2], v.shape[-3:-2])
    (heads,) = q.shape[-3:-2] if enable_gqa else infer(broadcast_shapes, q.shape[-3:-2], (key_heads,))
    q, k, v = _by_head(q, batch, heads), _by_head(k, batch, key_heads), _by_head(v, batch, key_heads)
    shape = (*q.shape[:3], k.shape[2])

    biases = []
    visible = None
    if attn_mask is not None:
        mask = _mask_by_head(attn_mask, batch, shape[1:])
        visible = mask if mask.dtype is bool_ else ew.bit_not(ew.equal(mask, -math.inf))
        biases.append(hiding(mask, q.dtype) if mask.dtype is bool_ else mask)
    if is_causal:
        earlier = at_most_ahead(shape, scalar(0), 0)
        visible = visible and ew.bit_and(visible, earlier)
        biases.append(hiding(earlier, q.dtype))
    y = attend(q, k, v, Scoring(scale, biases=biases), visible)
    return ew.cast(views.with_shape(y, (*batch, *y.shape[1:])[-rank:]), dtype)
