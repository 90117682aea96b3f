"""Writing new keys or values into a cache of fixed size."""

from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.operands import bounded, shaped


def write_to_cache(cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, circular: bool) -> Tensor:
    """`cache` with `update` written along `axis`, from each sequence's entry of `starts`. Axis 0 is the batch."""
    batch, *between = cache.shape[:axis]
    room = cache.shape[axis]
    after = cache.shape[axis + 1 :]
    update = shaped(update, "update", batch, *between, None, *after)
    length = update.shape[axis]
    require(sizes.less_equal(length, room), "the update ", update.shape, " is longer than the cache ", cache.shape)

    heads = sizes.product(between)
    places = positions((batch, heads, length, 1), 2)
    if starts:
        starts = shaped(starts, "write_indices", batch)
        starts = ew.cast(starts, int64) if circular else bounded(starts, "write_indices", room - length)
        places = ew.add(views.unsqueeze(starts, [1, 2, 3]), places)
        if circular:
            places = ew.modulo(places, scalar(sizes.maximum(room, 1)))

    # Seen as a matrix, the cache has `room` rows for each head of each sequence.
    width = sizes.product(after)
    head_numbers = views.with_shape(positions((batch * heads,), 0), (batch, heads, 1, 1))
    row_numbers = ew.add(ew.multiply(head_numbers, scalar(room)), places)
    rows = views.with_shape(cache, (batch * heads * room, width))
    new_rows = views.with_shape(update, (batch, heads, length, width))
    return views.with_shape(apply(indexing.ScatterND(1), rows, row_numbers, new_rows), cache.shape)
