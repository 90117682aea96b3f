"""Converters for the distances between rows."""

import math

from dynvm.frontend.torch.registry import converts
from dynvm.ir import sizes
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, statistics, views
from dynvm.ops.builder import Tensor, constant, current
from dynvm.ops.compaction import argwhere
from dynvm.ops.creation import positions
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import shaped
from dynvm.ops.reductions import reduce

_ALWAYS_BY_PRODUCT, _NEVER_BY_PRODUCT = 1, 2  # values of `compute_mode`
_FEW_ROWS = 25  # Otherwise PyTorch takes the product for more rows than these.


def _norm(difference: Tensor, p: float) -> Tensor:
    """Along the last axis."""
    magnitude = ew.absolute(difference)
    if p == 0:
        return reduce("add", ew.minimum(ew.MATH["ceil"](magnitude), 1), [-1], keep=False)
    if p == 1:
        return reduce("add", magnitude, [-1], keep=False)
    if p == 2:
        return statistics.l2_norm(difference, [-1], keep=False)
    if p == math.inf:
        return ew.maximum(reduce("max", magnitude, [-1], keep=False), 0)
    total = reduce("add", ew.power(magnitude, constant(p, magnitude.dtype.wide)), [-1], keep=False)
    return ew.power(total, constant(1 / p, total.dtype.wide))


@converts("_euclidean_dist")
def distances_by_product(a: Tensor, b: Tensor) -> Tensor:
    """This is quick, but loses digits where two rows are close."""
    columns = views.move_axis(b, -1, -2)
    squares = ew.add(statistics.sum_of_squares(a, [-1]), statistics.sum_of_squares(columns, [-2]))
    return ew.sqrt(ew.maximum(ew.subtract(squares, ew.multiply(matmul(a, columns), 2)), 0))


@converts("cdist", "_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """Where the sizes leave open which way PyTorch would take, this takes the more exact one."""
    b = shaped(b, "the second operand", *b.shape[:-1], a.shape[-1])
    has_many_rows = any(current().truth(sizes.less(_FEW_ROWS, x.shape[-2])) for x in (a, b))
    if p == 2 and compute_mode != _NEVER_BY_PRODUCT and (has_many_rows or compute_mode == _ALWAYS_BY_PRODUCT):
        return distances_by_product(a, b)
    return _norm(ew.subtract(views.unsqueeze(a, [-2]), views.unsqueeze(b, [-3])), p)


@converts("pdist", "_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    """Between each row and every later one."""
    count = x.shape[0]
    pairs = argwhere(ew.less(positions([count, count], 0), positions([count, count], 1)))
    pairs = shaped(pairs, "the pairs of rows", count * sizes.maximum(count - 1, 0) // 2, 2)
    earlier, later = (indexing.take(x, views.pick(pairs, 1, side), 0) for side in (0, 1))
    return _norm(ew.subtract(earlier, later), p)
