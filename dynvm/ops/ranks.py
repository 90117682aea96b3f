"""Tensors whose rank only the run knows, though the IR's ranks are static.

Such a tensor is a tagged variant: its tag is its rank, as a size, and it has a case for each rank that it may have.
All cases share one tensor of the highest rank, which has leading ones where the true rank is lower, so a case is a
view. An operator that asks a variant for its value is undecided, and is then built once for each case. One that counts
axes from the end can take the padded tensor instead, and is built once.

A list of sizes whose length varies is a variant too, so that its entries stay in registers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

from dynvm.errors import ShapeError
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Box, Operator, Rank, TensorType, Unbox, Value
from dynvm.ir.objects import BoxType, IntType
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops import objects, views
from dynvm.ops.branching import join
from dynvm.ops.builder import Builder, Tensor, UndecidedError, current, require
from dynvm.ops.folding import Folded

# For a tensor whose rank nothing else bounds. Each possible rank costs compile time, and higher ones are rare.
MOST_AXES = 8


class UndecidedCaseError(UndecidedError):
    """What to build depends on whether a variant's `tag` is `case`."""

    def __init__(self, tag: Size, case: int) -> None:
        super().__init__(sizes.equal(tag, case))
        self.tag = tag


class Tagged(Tensor):
    """A variant. As a `Tensor` it is the case that the active builder knows it to be, and is otherwise undecided."""

    padded: Tensor
    tag: Size
    cases: tuple[int, ...]  # what the tag may be, lowest first

    def __init__(self, padded: Tensor, tag: Size, cases: Iterable[int]) -> None:
        vars(self).update(padded=padded, tag=tag, cases=tuple(sorted(set(cases))))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.dtype}, with {self.tag} among {self.cases}>"

    @staticmethod
    def tag_of(x: Tensor) -> int:
        """The tag that a plain tensor would have."""
        raise NotImplementedError

    @staticmethod
    def fitted(x: Tensor, tag: int) -> Tensor:
        """`x` with leading padding added or removed, so that it has this `tag`."""
        raise NotImplementedError

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """`x` as a variant. A plain tensor has one case."""
        return x if isinstance(x, cls) else cls(x, cls.tag_of(x), [cls.tag_of(x)])

    def possible(self) -> tuple[int, ...]:
        """The cases that the active builder cannot rule out."""
        truths = {case: current().truth(sizes.equal(self.tag, case)) for case in self.cases}
        left = [case for case in truths if truths[case]] or [case for case in truths if truths[case] is None]
        if not left:
            raise ShapeError("an operand has no rank that fits all its uses")
        return tuple(left)

    def narrowed(self) -> Tensor:
        """Without the cases that are ruled out, and so a plain tensor if one is left."""
        cases = self.possible()
        padded = self.fitted(self.padded, cases[-1])
        if len(cases) > 1:
            return type(self)(padded, current().facts.simplify(self.tag), cases)
        current().learn(sizes.equal(self.tag, cases[0]))
        return padded

    def decided(self) -> Tensor:
        first, *others = self.possible()
        if others:
            raise UndecidedCaseError(current().facts.simplify(self.tag), first)
        return self.narrowed()

    @property
    def dtype(self) -> DType:
        return self.padded.dtype

    @property
    def value(self) -> Value:
        return self.decided().value

    @property
    def op(self) -> Operator | None:
        return self.decided().op

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.decided().inputs

    @property
    def if_unwrapped(self) -> tuple[Folded, ...] | None:
        return self.decided().if_unwrapped


class Unranked(Tagged):
    """The tag is the rank, and the padding is axes of size 1."""

    @staticmethod
    def tag_of(x: Tensor) -> int:
        return x.ndim

    @staticmethod
    def fitted(x: Tensor, tag: int) -> Tensor:
        if tag >= x.ndim:
            return x if tag == x.ndim else views.with_shape(x, (1,) * (tag - x.ndim) + x.shape)
        spare = x.ndim - tag
        for size in x.shape[:spare]:
            current().learn(sizes.equal(size, 1))
        return views.with_shape(x, x.shape[spare:])


class SizeList(Tagged):
    """A vector of sizes. The tag is its length, and the padding is zeros."""

    @staticmethod
    def tag_of(x: Tensor) -> int:
        (length,) = x.shape
        assert isinstance(length, int)
        return length

    @staticmethod
    def fitted(x: Tensor, tag: int) -> Tensor:
        spare = SizeList.tag_of(x) - tag
        if spare >= 0:
            return views.narrow(x, 0, spare, tag)
        return views.concat([current().from_sizes((0,) * -spare, (-spare,), x.dtype), x], 0)


def narrowed(x: Tensor) -> Tensor:
    return x.narrowed() if isinstance(x, Tagged) else x


def padded(x: Tensor) -> Tensor:
    """For a use to which leading ones make no difference."""
    return x.padded if isinstance(x, Unranked) else x


def in_memory(x: Tensor) -> Tensor:
    """A `SizeList` as a plain vector, whose length is a size. Anything else stays as it is."""
    if not isinstance(x, SizeList):
        return x
    return views.narrow(x.padded, 0, x.cases[-1] - x.tag, x.tag)


def within(x: Tensor, lowest: int = 0, highest: int | None = None, what: str = "an operand") -> Tensor:
    """`x`, whose rank is required to lie in a range if only the run knows it."""
    if not isinstance(x, Unranked):
        return x
    cases = x.possible()
    if cases[0] < lowest:
        require(sizes.less_equal(lowest, x.tag), f"{what} has rank ", x.tag, f", but needs at least {lowest}")
    if highest is None:
        highest = cases[-1]
    elif highest < cases[-1]:
        require(sizes.less_equal(x.tag, highest), f"{what} has rank ", x.tag, f", but can have at most {highest}")
    return Unranked(x.padded, x.tag, (rank for rank in cases if lowest <= rank <= highest)).narrowed()


def squeezed(x: Tensor) -> Tensor:
    """`x` without any axis of size 1. This has a case for each rank, and not for each set of axes."""
    stays = [current().facts.simplify(1 - sizes.equal(size, 1)) for size in x.shape]
    fewest, most = sizes.bounds(sum(stays))

    def from_end(place: int) -> Size:
        found: Size = 1
        for axis, size in enumerate(x.shape):
            is_there = sizes.minimum(stays[axis], sizes.equal(sum(stays[axis + 1 :]), place))
            found = sizes.select(is_there, size, found)
        return _named(found)

    shape = [from_end(place) for place in reversed(range(most))]
    return Unranked(views.with_shape(x, shape), _named(sum(stays)), range(fewest, most + 1)).narrowed()


def _named(size: Size) -> Size:
    """A symbol in place of a long expression, which kernels and later sizes would otherwise repeat."""
    return size if isinstance(size, int | Symbol) else current().define(size)


# Boxes, in which a variant enters and leaves the model and its lists


def unboxed(x: Tensor, what: str = "an item of a sequence or optional") -> Tensor:
    """The variant that a box holds. Anything else stays as it is."""
    if isinstance(x, Tagged) or not isinstance(kind := x.value.type, BoxType):
        return x
    cases = kind.ranks or tuple(range(MOST_AXES + 1))

    def unbox() -> Tensor:
        rank = Symbol(f"{x.value.name}_rank")
        current().add(Rank(), [x], (), [rank])
        problem = f"{what} has rank ", rank, f", but a rank that is not declared can be at most {cases[-1]}"
        require(sizes.less_equal(rank, cases[-1]), *problem)
        shape = tuple(Symbol(f"{x.value.name}_back_{place}") for place in range(cases[-1], 0, -1))
        (tensor,) = current().add(Unbox(rank), [x], [TensorType(kind.dtype, shape)], shape)
        return Unranked(tensor, rank, cases)

    return narrowed(current().once((Unbox, x.value), unbox))


def boxed(x: Tensor) -> Tensor:
    """What a list can hold or a model can return: a box for a tensor whose rank varies."""
    x = in_memory(narrowed(x))
    if not isinstance(x, Unranked):
        return x
    (case, *others), outer = x.cases, current()
    is_case = sizes.equal(x.tag, case)
    with _branch(is_case) as then:
        first = x.fitted(x.padded, case)
        (first,) = then.add(Box(), [first], [BoxType(x.dtype, ranks=(case,))])
    with _branch(1 - is_case) as otherwise:
        rest = boxed(Unranked(x.padded, x.tag, others))
    return join(outer.facts.simplify(is_case), then, otherwise, [(first, rest)])[0]


@contextlib.contextmanager
def _branch(condition: Size) -> Iterator[Builder]:
    with current().branch(condition).active(current().origin) as inner:
        yield inner


# Merging


def for_each_case(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """What `function` gives for the case that `x` is. All its cases must suit `function`."""
    x = narrowed(x)
    if not isinstance(x, Unranked):
        return function(x)
    case, *others = x.cases
    is_case = sizes.equal(x.tag, case)
    with _branch(is_case) as then:
        first = function(x.fitted(x.padded, case))
    with _branch(1 - is_case) as otherwise:
        rest = for_each_case(Unranked(x.padded, x.tag, others), function)
    return join_cases(is_case, then, otherwise, [(first, rest)], x.tag)[0]


def join_cases(
    condition: Size, then: Builder, otherwise: Builder, pairs: Sequence[Sequence[Tensor]], tested: Size | None = None
) -> list[Tensor]:
    """As `join`, but what differs in rank becomes a variant. `tested` is the tag that `condition` is about, if any."""
    sides, origin = (then, otherwise), current().origin

    def on_each_side(change: Callable[[Tensor], Tensor], pair: Sequence[Tensor]) -> list[Tensor]:
        changed = []
        for side, x in zip(sides, pair):
            with side.active(origin):
                changed.append(change(x))
        return changed

    def common_tag(variants: Sequence[Tagged]) -> Size | None:
        """The tested tag plus a constant, if that is the tag on both sides. Later tests then need no new branch."""
        if tested is None:
            return None
        this, that = (side.facts.simplify(x.tag - tested) for side, x in zip(sides, variants))
        return tested + this if isinstance(this, int) and this == that else None

    plain: list[Sequence[Tensor]] = []
    forms: list[tuple[type[Tagged], list[int], Size | None] | None] = []

    def add(pair: Sequence[Tensor]) -> None:
        kind = _kind_for(pair)
        if kind is not SizeList:
            pair = on_each_side(in_memory, pair)
        if kind is None:
            plain.append(on_each_side(boxed, pair))
            forms.append(None)
            return
        variants = []
        for side, x in zip(sides, pair):
            with side.active(origin):
                variants.append(kind.of(x))
        cases = sorted({case for x in variants for case in x.cases})
        plain.append(on_each_side(lambda x: kind.fitted(kind.of(x).padded, cases[-1]), variants))
        if (tag := common_tag(variants)) is None:
            plain.append(on_each_side(lambda x: objects.wrap(kind.of(x).tag, IntType()), variants))
        forms.append((kind, cases, tag))

    for pair in pairs:
        add(pair)
    joined = iter(join(condition, then, otherwise, plain))
    results = []
    for form in forms:
        x = next(joined)
        if form is not None:
            kind, cases, tag = form
            x = kind(x, tag_in(next(joined), cases) if tag is None else tag, cases)
        results.append(x)
    return results


def tag_in(wrapped: Tensor, cases: Sequence[int]) -> Size:
    """The tag that an integer object holds. It is clamped only so that its bounds are known."""
    return sizes.minimum(sizes.maximum(objects.unwrap(wrapped), min(cases)), max(cases))


def _kind_for(pair: Sequence[Tensor]) -> type[Tagged] | None:
    """The kind of variant that covers both, or None if they need none, or are not both tensors."""
    types = [(x.padded if isinstance(x, Tagged) else x).value.type for x in pair]
    this, that = types
    if not isinstance(this, TensorType) or not isinstance(that, TensorType):
        return None
    if this.ndim != that.ndim or any(isinstance(x, Unranked) for x in pair):
        return Unranked
    are_sizes = all(isinstance(x, SizeList) or x.holds_sizes or x.if_unwrapped for x in pair)
    varies = this.shape != that.shape or any(isinstance(x, SizeList) for x in pair)
    return SizeList if this.ndim == 1 and are_sizes and varies else None
