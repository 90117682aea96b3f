"""Builds a graph whose ranks may depend on run-time sizes, though the IR's ranks are static.

When what to build depends on a condition, the path forks, and what follows is built on both sides. The sides merge
into an `If` as soon as the names still in use have the same ranks on both. A side that cannot be typed is dropped,
and a check takes the place of the fork. An ordinary conditional is the case in which they merge at once.

The number of paths is a product, so forking suits only a few cases. Once there are too many, the sides merge whatever
their ranks, and what differs becomes a variant (`ops/ranks.py`). A fork on the tag of a variant is a *dispatch*, whose
sides merge straight after the step.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from dynvm.errors import ModelError, ShapeError, UnsupportedError, located
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import ListType, innermost
from dynvm.ir.sizes import Size
from dynvm.ops import lists, ranks
from dynvm.ops.branching import join, same_rank
from dynvm.ops.builder import Builder, Tensor, UndecidedError

MOST_PATHS = 32
# For one step. This allows every combination of three operands that declare no rank, and takes seconds to reach.
_MOST_CASES = 2000
_ONE_OF_SEVERAL = "\n  hint: only the run knows the rank of an operand, and this is the error for one that does not fit"


class _Dispatch:
    """What all the paths of one step's dispatch share."""

    def __init__(self) -> None:
        self.forks = 0
        self.refusal: Exception | None = None  # It stands if no case can be built.


class Path:
    """A block under construction and the names bound in it. Once it has forked, its `sides` carry on for it."""

    def __init__(self, builder: Builder, names: dict[Hashable, Any], root: Path | None = None) -> None:
        self.builder, self.names, self.root = builder, names, root or self
        self.sides: tuple[Path, ...] = ()
        self.condition: Size = 1
        self.origin = ""
        self.failure: str | None = None
        self.crowded = False  # For a root: whether it has had too many paths, after which all sides merge at once.
        self.tested: Size | None = None  # the tag that `condition` is about, if any
        self.dispatch: _Dispatch | None = None  # from its first fork to its merge

    def leaves(self) -> Iterator[Path]:
        if self.failure is None and not self.sides:
            yield self
        for side in self.sides:
            yield from side.leaves()

    def build(self, step: Callable[[Path], None], origin: str) -> None:
        """Take `step` on every path, with its builder active. A step that is undecided is taken again on each side."""
        for path in list(self.leaves()):
            try:
                with path.builder.active(origin):
                    step(path)
            except UndecidedError as undecided:
                path._fork(undecided, origin)
                path.build(step, origin)
            except ShapeError as error:
                path.failure = located(str(error), origin)
            except (ModelError, UnsupportedError) as error:
                if path.dispatch is None:
                    raise _placed(error, origin) from None
                # The operator may well take another rank than this one.
                path.dispatch.refusal = path.dispatch.refusal or _placed(error, origin)
                path.failure = located(str(error), origin)

    def has_room_for(self, paths: int) -> bool:
        """Whether this path can become so many."""
        return not self.root.crowded and sum(1 for _ in self.root.leaves()) - 1 + paths <= MOST_PATHS

    def _fork(self, undecided: UndecidedError, origin: str) -> None:
        self.condition, self.origin, self.tested = undecided.condition, origin, None
        if isinstance(undecided, ranks.UndecidedCaseError):
            self.tested, self.dispatch = undecided.tag, self.dispatch or _Dispatch()
        if self.dispatch:
            self.dispatch.forks += 1
            if self.dispatch.forks > _MOST_CASES:
                problem = f"the operands of one node can have more than {_MOST_CASES} combinations of ranks"
                raise UnsupportedError(located(f"{problem}\n  hint: declare the shapes of the model's inputs", origin))
        conditions = self.condition, 1 - self.condition
        self.sides = tuple(Path(self.builder.branch(c), dict(self.names), self.root) for c in conditions)
        for side in self.sides:
            side.dispatch = self.dispatch

    def merge(self, last: bool = False) -> None:
        """Merge the sides that agree or must. If this is the `last` chance, tensors that differ in rank are boxed."""
        if self.sides:
            self._merge(last, None)
        if self.sides and not self.has_room_for(1):
            self.root.crowded = True
            self._merge(last, None)

    def _merge(self, last: bool, enclosing: _Dispatch | None) -> None:
        dispatch, self.dispatch = self.dispatch, None
        for side in self.sides:
            side._merge(last, dispatch)
        alive = [side for side in self.sides if side.failure is None]
        if self.sides and not alive:
            if dispatch and dispatch.refusal and dispatch is not enclosing:
                raise dispatch.refusal
            self.failure, self.sides = self._common_failure(), ()
        elif len(alive) == 1:
            self._continue_with(alive[0])
        elif alive and not any(side.sides for side in alive):
            then, otherwise = alive
            changed = [name for name in then.names if then.names[name] is not otherwise.names[name]]
            must = last or self.root.crowded or dispatch
            if must or all(_agree(then.names[name], otherwise.names[name]) for name in changed):
                try:
                    with self.builder.active(self.origin):
                        self._join(changed, last)
                except (ModelError, UnsupportedError) as error:
                    raise _placed(error, self.origin) from None

    def _common_failure(self) -> str:
        first, second = (side.failure or "" for side in self.sides)
        is_plain = self.tested is None or first == second or first.endswith(_ONE_OF_SEVERAL)
        return first if is_plain else first + _ONE_OF_SEVERAL

    def _continue_with(self, side: Path) -> None:
        other = self.sides[side is self.sides[0]]
        with self.builder.active(""):
            self.builder.require(self.condition if side is self.sides[0] else 1 - self.condition, other.failure)
        self.builder.adopt(side.builder)
        self.names, self.sides, self.condition, self.origin = side.names, side.sides, side.condition, side.origin
        self.tested = side.tested

    def _join(self, changed: list[Hashable], last: bool) -> None:
        then, otherwise = self.sides
        pairs = [self._as_lists(then.names[name], otherwise.names[name]) for name in changed]
        if last:
            joined = join(self.condition, then.builder, otherwise.builder, list(map(self._boxed, pairs)))
        else:
            joined = ranks.join_cases(self.condition, then.builder, otherwise.builder, pairs, self.tested)
        self.names, self.sides = then.names | dict(zip(changed, joined)), ()

    def _boxed(self, pair: list[Tensor]) -> list[Tensor]:
        both = []
        for side, x in zip(self.sides, pair):
            with side.builder.active(self.origin):
                both.append(ranks.boxed(x))
        return both

    def _as_lists(self, *pair: Tensor) -> list[Tensor]:
        """Where one side has an optional and the other its contents, both get the optional."""
        both = list(pair)
        for position, side in enumerate(self.sides):
            other = pair[1 - position]
            if not isinstance(other, ranks.Tagged) and lists.is_list(other, "optional"):
                with side.builder.active(self.origin):
                    both[position] = lists.as_optional(ranks.boxed(pair[position]))
        return both


def _placed(error: Exception, origin: str) -> Exception:
    """As a plain error, which no enclosing loop takes for one of its own."""
    return (ModelError if isinstance(error, ModelError) else UnsupportedError)(located(str(error), origin))


def _agree(a: Tensor, b: Tensor) -> bool:
    """Lists of sizes must agree in length too, since their length may become a rank."""
    if isinstance(a, ranks.Tagged) or isinstance(b, ranks.Tagged):
        return True
    these, those = a.value.type, b.value.type
    if isinstance(these, ListType) or isinstance(those, ListType):
        extents = [getattr(innermost(kind), "extents", None) for kind in (these, those)]
        return len({len(each) for each in extents if each is not None}) < 2
    are_sizes = all(x.holds_sizes or x.if_unwrapped for x in (a, b))
    if are_sizes and isinstance(these, TensorType) and isinstance(those, TensorType):
        return these.shape == those.shape
    return same_rank(a, b)
