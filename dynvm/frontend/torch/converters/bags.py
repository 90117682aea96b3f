"""The converter for `embedding_bag`."""

import math

import torch

from dynvm.frontend.torch.arguments import only_first_result
from dynvm.frontend.torch.registry import converts
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.builder import Tensor, only_element, require, scalar
from dynvm.ops.creation import full, positions
from dynvm.ops.operands import bounded, shaped
from dynvm.ops.running import CumSum, running_total

_SUM, _MEAN, _MAX = range(3)


def _bag_of_each(offsets: Tensor, count: Size) -> Tensor:
    """For each of `count` indices, the last bag that starts at or before it."""
    limits = views.concat([ew.cast(offsets, int64), views.flat(scalar(count))], 0)
    first = only_element(views.pick(limits, 0, 0))
    require(sizes.equal(first, 0), "the first bag must start at 0, not at ", first)
    starts = views.narrow(limits, 0, 0, offsets.size)
    bounded(ew.subtract(views.narrow(limits, 0, 1, offsets.size), starts), "the size of the bags", count)
    marks = indexing.scatter_along(full([count + 1], 0, int64), starts, full(starts.shape, 1, int64), 0, "add")
    return ew.subtract(views.narrow(running_total(CumSum, marks, 0), 0, 0, count), 1)


@converts("embedding_bag", "embedding_bag.padding_idx", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
    *,
    node: torch.fx.Node,
) -> list[Tensor]:
    """An empty bag gives zeros. Indices that do not count go to a spare bag after the last, which is then dropped."""
    only_first_result(node)
    indices = views.flat(indices)
    count = indices.size
    bags = sizes.maximum(offsets.size - 1, 0) if include_last_offset else offsets.size
    owners = _bag_of_each(offsets, count)
    if padding_idx is not None:
        # Only the public operator lets it count from the end. For the others, a negative one is none.
        counts_from_end = padding_idx < 0 and node.target._opname == "embedding_bag"
        skipped = padding_idx + weight.shape[0] if counts_from_end else padding_idx
        owners = ew.where(ew.equal(ew.cast(indices, int64), scalar(skipped)), scalar(bags), owners)

    def by_bag(values: Tensor, combine: str, start: float) -> Tensor:
        totals = full((bags + 1, *values.shape[1:]), start, values.dtype)
        return indexing.scatter_nd(totals, views.unsqueeze(owners, [1]), values, combine)

    rows = ew.cast(indexing.take(weight, ew.non_negative(indices), 0), weight.dtype.wide)
    if per_sample_weights is not None:
        factors = shaped(views.flat(per_sample_weights), "per_sample_weights", count)
        rows = ew.multiply(rows, ew.cast(views.unsqueeze(factors, [1]), rows.dtype))
    filled = by_bag(full([count, 1], 1, int64), "add", 0)
    if mode == _MAX:
        # PyTorch starts from a bag's first row and takes whatever is greater, so a NaN in any later row is ignored.
        place = positions([count, 1], 0)
        is_later = ew.less(indexing.take(by_bag(place, "min", sizes.MAX_DIM), owners, 0), place)
        rows = ew.where(ew.bit_and(is_later, ew.is_nan(rows)), -math.inf, rows)
        y = ew.where(ew.equal(filled, 0), 0, by_bag(rows, "max", -math.inf))
    else:
        y = by_bag(rows, "add", 0)
        y = ew.divide(y, ew.cast(ew.maximum(filled, 1), y.dtype)) if mode == _MEAN else y
    return [ew.cast(views.narrow(y, 0, 0, bags), weight.dtype)]
