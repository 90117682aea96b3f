"""T5's bias of attention, which is learnt for buckets of the distance from a query to a key."""

import math

import numpy as np

from dynvm.errors import ModelError
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.creation import positions


def _bucket_of_each_distance(buckets: int, farthest: int) -> Tensor:
    """Half of the buckets hold one distance each. The rest grow geometrically, and the last reaches `farthest`.

    It is a table so that no target's logarithm can put a distance on the other side of a boundary.
    """
    exact = buckets // 2
    if not 0 < exact < farthest:
        raise ModelError(f"{buckets} buckets in a direction cannot span a distance of {farthest}")
    far = np.arange(exact, farthest + 1, dtype=np.float32)
    steps = np.log(far / exact) / math.log(farthest / exact) * (buckets - exact)
    return constant([*range(exact), *np.minimum(exact + steps.astype(np.int64), buckets - 1)], int64)


def bias_by_distance(table: Tensor, queries: Size, keys: Size, farthest: int, bidirectional: bool) -> Tensor:
    """`[heads, queries, keys]`, from `table[heads, buckets]`.

    If `bidirectional`, later keys have the second half of the buckets. Otherwise they count as at distance 0.
    """
    buckets = table.shape[1]
    if not isinstance(buckets, int):
        raise ModelError("the number of buckets must be fixed")
    ahead = ew.subtract(positions((queries, keys), 1), positions((queries, keys), 0))
    if bidirectional:
        buckets //= 2
    distance = ew.absolute(ahead) if bidirectional else ew.maximum(ew.negative(ahead), 0)
    bucket = indexing.take(_bucket_of_each_distance(buckets, farthest), ew.minimum(distance, farthest), 0)
    if bidirectional:
        bucket = ew.where(ew.less(0, ahead), ew.add(bucket, buckets), bucket)
    return indexing.take(table, bucket, 1)
