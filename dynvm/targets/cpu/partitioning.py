"""One pass of a radix sort, shared among threads.

Each chunk of the input counts its digits. The counts then tell each chunk where its items of each digit go, so all
chunks move theirs at once, and the result is that of a serial pass.
"""

from dynvm.hybrid.intrinsics import allocate, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Integer
from dynvm.ir.sizes import ceildiv

# The items of one task. With this many, the run that it writes for a digit is several cache lines long.
CHUNK = 8192
# Each pass moves the items from one core's cache to another's, and with fewer than this the threads do not repay that.
FEWEST_PARTITIONED = 8 * CHUNK


@script
def partition(
    source: tuple[KernelTensor, KernelTensor],
    target: tuple[KernelTensor, KernelTensor],
    starts: KernelTensor,
    shift: Integer,
    flip: int = 0,
) -> None:
    """Move the keys and items of `source` to `target`, in the order of one digit of `key ^ flip`, and stably.

    The digit's lowest bit is at `shift`, and it has as many values as `starts` has elements, which is a power of two.
    `starts` gets the place of each digit's first item.
    """
    keys, items = source
    moved_keys, moved_items = target
    digits = starts.size
    chunks = ceildiv(keys.size, CHUNK)
    counts = allocate((chunks, digits), int64)
    for chunk in parallel(chunks, cost=2 * CHUNK):
        for digit in vectorize(digits):
            counts[chunk, digit] = 0
        for at in range(chunk * CHUNK, min((chunk + 1) * CHUNK, keys.size)):
            counts[chunk, ((keys[at] ^ flip) >> cast(shift, keys.dtype)) & (digits - 1)] += 1

    # Each count becomes the number of items that have that digit in earlier chunks.
    for digit in vectorize(digits):
        earlier = 0
        for chunk in range(chunks):
            counts[chunk, digit], earlier = earlier, earlier + counts[chunk, digit]
        starts[digit] = earlier
    total = 0
    for digit in range(digits):
        starts[digit], total = total, total + starts[digit]

    for chunk in parallel(chunks, cost=4 * CHUNK):
        places = allocate((digits,), int64)
        for digit in vectorize(digits):
            places[digit] = starts[digit] + counts[chunk, digit]
        for at in range(chunk * CHUNK, min((chunk + 1) * CHUNK, keys.size)):
            key = keys[at]
            own = ((key ^ flip) >> cast(shift, keys.dtype)) & (digits - 1)
            place = places[own]
            places[own] = place + 1
            moved_keys[place], moved_items[place] = key, items[at]
