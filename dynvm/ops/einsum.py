"""Einstein summation, as matrix products of one pair of operands at a time."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dynvm.errors import ModelError, ShapeError
from dynvm.ir import sizes
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, require
from dynvm.ops.creation import positions
from dynvm.ops.indexing import Lookup
from dynvm.ops.matmul import matmul
from dynvm.ops.reductions import reduce

Label = str | int  # a letter, or an axis of the ellipsis, counted from its end
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    x: Tensor
    labels: list[Label]

    def shape(self, labels: Sequence[Label]) -> list[sizes.Size]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[Label]) -> Tensor:
        return views.transpose(self.x, [self.labels.index(label) for label in labels])

    def summed_to(self, needed: Collection[Label]) -> "_Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Operand(reduce("add", self.x, axes, keep=False), [label for label in self.labels if label in needed])


def _labels(term: str, hidden: int) -> list[Label]:
    """With `hidden` axes in place of an ellipsis."""
    if not (parts := _TERM.fullmatch(term)):
        raise ModelError(f"the term {term!r} of the equation must be letters, with at most one '...'")
    return [*parts[1], *range(-hidden if parts[2] else 0, 0), *parts[3]]


def _operand(x: Tensor, term: str) -> _Operand:
    """`x`, or its diagonal where the term repeats a letter."""
    labels = _labels(term, x.ndim - len(_labels(term, 0)))
    if len(labels) != x.ndim:
        raise ShapeError(f"the term {term!r} of the equation does not fit the shape {list(x.shape)}")
    if len(distinct := list(dict.fromkeys(labels))) == len(labels):
        return _Operand(x, labels)
    for label, size in zip(labels, x.shape):
        require(sizes.equal(size, x.shape[labels.index(label)]), f"the axes {label!r} of ", x.shape, " differ in size")
    shape = _Operand(x, labels).shape(distinct)
    return _Operand(apply(Lookup(), x, *(positions(shape, distinct.index(label)) for label in labels)), distinct)


def _product(a: _Operand, b: _Operand, needed: Collection[Label]) -> _Operand:
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    left, right = a.ordered(batch + rows + inner), b.ordered(batch + inner + columns)
    # A size of 1 broadcasts, even where it is summed.
    left = views.expand(left, a.shape(batch + rows) + b.shape(inner))
    depth = left.shape[left.ndim - len(inner) :]
    right = views.expand(right, (*b.shape(batch), *depth, *b.shape(columns)))
    left = views.with_shape(left, (*a.shape(batch), sizes.product(a.shape(rows)), sizes.product(depth)))
    right = views.with_shape(right, (*b.shape(batch), sizes.product(depth), sizes.product(b.shape(columns))))
    y = matmul(left, right) if inner else ew.multiply(left, right)
    return _Operand(views.with_shape(y, (*y.shape[:-2], *a.shape(rows), *b.shape(columns))), batch + rows + columns)


def einsum(equation: str, inputs: Sequence[Tensor]) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(inputs):
        raise ModelError(f"the equation {equation!r} has {len(terms)} operands, but there are {len(inputs)} inputs")
    operands = list(map(_operand, inputs, terms))
    known = {label for each in operands for label in each.labels}
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    result = _labels(wanted, sum(isinstance(label, int) for label in known))
    if len(set(result)) < len(result) or not known.issuperset(result):
        raise ModelError(f"the result of the equation {equation!r} repeats a letter, or has one that no operand has")

    def kept(pair: tuple[int, ...]) -> set[Label]:
        needed = set(result).union(*(each.labels for at, each in enumerate(operands) if at not in pair))
        return needed & {label for at in pair for label in operands[at].labels}

    while len(operands) > 1:
        # Sizes may be unknown, so the product of the lowest rank is taken to be the smallest.
        first, second = pair = min(itertools.combinations(range(len(operands)), 2), key=lambda pair: len(kept(pair)))
        operands[first] = _product(operands[first], operands[second], kept(pair))
        del operands[second]
    return operands[0].summed_to(result).ordered(result)
