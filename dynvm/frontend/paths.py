"""Builds a graph whose ranks may depend on run-time sizes, though the IR's ranks are static.

When what to build depends on a condition, the path forks, and what follows is built on both sides. The sides merge
into an `If` as soon as the names still in use have the same ranks on both. A side that cannot be typed is dropped,
and a check takes the place of the fork. An ordinary conditional is the case in which they merge at once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from dynvm.errors import ModelError, ShapeError, UnsupportedError, located
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import ListType, innermost
from dynvm.ir.sizes import Size
from dynvm.ops import lists
from dynvm.ops.branching import join, same_rank
from dynvm.ops.builder import Builder, Tensor, UndecidedError

MOST_PATHS = 32


class Path:
    """A block under construction and the names bound in it. Once it has forked, its `sides` carry on for it."""

    def __init__(self, builder: Builder, names: dict[Hashable, Any], root: Path | None = None) -> None:
        self.builder, self.names, self.root = builder, names, root or self
        self.sides: tuple[Path, ...] = ()
        self.condition: Size = 1
        self.origin = ""
        self.failure: str | None = None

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
                path._fork(undecided.condition, origin)
                path.build(step, origin)
            except ShapeError as error:
                path.failure = located(str(error), origin)
            except (ModelError, UnsupportedError) as error:
                raise _placed(error, origin) from None

    def _fork(self, condition: Size, origin: str) -> None:
        if sum(1 for _ in self.root.leaves()) >= MOST_PATHS:
            problem = f"the ranks of tensors depend on run-time sizes in more than {MOST_PATHS} combinations"
            raise UnsupportedError(
                located(f"{problem}\n  hint: give Squeeze its axes, or fix some input sizes", origin)
            )
        self.condition, self.origin = condition, origin
        self.sides = tuple(
            Path(self.builder.branch(c), dict(self.names), self.root) for c in (condition, 1 - condition)
        )

    def merge(self, last: bool = False) -> None:
        """Merge the sides that can be. If this is the `last` chance, tensors that still differ in rank are boxed."""
        for side in self.sides:
            side.merge(last)
        alive = [side for side in self.sides if side.failure is None]
        if self.sides and not alive:
            self.failure, self.sides = self.sides[0].failure, ()
        elif len(alive) == 1:
            self._continue_with(alive[0])
        elif alive and not any(side.sides for side in alive):
            then, otherwise = alive
            changed = [name for name in then.names if then.names[name] is not otherwise.names[name]]
            if last or all(_agree(then.names[name], otherwise.names[name]) for name in changed):
                try:
                    with self.builder.active(self.origin):
                        self._join(changed)
                except (ModelError, UnsupportedError) as error:
                    raise _placed(error, self.origin) from None

    def _continue_with(self, side: Path) -> None:
        other = self.sides[side is self.sides[0]]
        with self.builder.active(""):
            self.builder.require(self.condition if side is self.sides[0] else 1 - self.condition, other.failure)
        self.builder.adopt(side.builder)
        self.names, self.sides, self.condition, self.origin = side.names, side.sides, side.condition, side.origin

    def _join(self, changed: list[Hashable]) -> None:
        then, otherwise = self.sides
        pairs = [self._as_lists(then.names[name], otherwise.names[name]) for name in changed]
        joined = join(self.condition, then.builder, otherwise.builder, pairs)
        self.names, self.sides = then.names | dict(zip(changed, joined)), ()

    def _as_lists(self, *pair: Tensor) -> list[Tensor]:
        """Where one side has an optional and the other its contents, both get the optional."""
        both = list(pair)
        for position, side in enumerate(self.sides):
            if lists.is_list(pair[1 - position], "optional"):
                with side.builder.active(self.origin):
                    both[position] = lists.as_optional(pair[position])
        return both


def _placed(error: Exception, origin: str) -> Exception:
    """As a plain error, which no enclosing loop takes for one of its own."""
    return (ModelError if isinstance(error, ModelError) else UnsupportedError)(located(str(error), origin))


def _agree(a: Tensor, b: Tensor) -> bool:
    """Lists of sizes must agree in length too, since their length may become a rank."""
    these, those = a.value.type, b.value.type
    if isinstance(these, ListType) or isinstance(those, ListType):
        extents = [getattr(innermost(kind), "extents", None) for kind in (these, those)]
        return len({len(each) for each in extents if each is not None}) < 2
    are_sizes = all(x.holds_sizes or x.if_unwrapped for x in (a, b))
    if are_sizes and isinstance(these, TensorType) and isinstance(those, TensorType):
        return these.shape == those.shape
    return same_rank(a, b)
