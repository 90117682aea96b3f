"""Schedules as users write them. A step makes the plan that it would lead to, and takes effect only if there is one."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import SupportsIndex, TypeGuard

import attrs
import numpy as np

from dynvm.errors import ScheduleError, located
from dynvm.frontend.kernels.definitions import Definition, definitions
from dynvm.frontend.kernels.formulas import ReduceAxis, name_of
from dynvm.frontend.python.arrays import Array
from dynvm.frontend.python.integers import described
from dynvm.frontend.python.tracing import placed, user_line
from dynvm.ir.graph import Value
from dynvm.ir.loops import LoopKind
from dynvm.te.formula import Element, Formula, Substitution, symbolic_index
from dynvm.te.nest import Nest
from dynvm.te.stages import Plan, StageLoop, State, first_nest

_TOO_DEEP = "the inlined formulas are nested too deeply\n  hint: leave some of them as stages of their own"


@contextlib.contextmanager
def refusing(action: str) -> Iterator[None]:
    """Say what could not be done, and at which of the user's lines, round the reason for it."""
    try:
        yield
    except (ScheduleError, RecursionError) as error:
        reason = error if isinstance(error, ScheduleError) else _TOO_DEEP
        raise ScheduleError(located(f"cannot {action}: {reason}", user_line())) from None


class Schedule:
    """How to compute `outputs`. At first each stage is a kernel of plain loops. `schedule[array]` is its stage."""

    @placed
    def __init__(self, *outputs: Array | Sequence[Array]) -> None:
        arrays = _arrays_among(outputs)
        self._stages: dict[Value, Stage] = {}
        states: dict[Stage, State[Stage]] = {}
        for value, made in definitions(arrays).items():
            self._stages[value] = stage = Stage(self, made)
            operands = tuple(self._stages[each] for each in made.operands)
            states[stage] = stage._fresh(
                State(_free_name(made.name, states), value.shape, value.dtype, made.formula, operands)
            )
        self._outputs = [self._stages[x.tensor.value] for x in arrays]
        for stage in self._outputs:
            if states[stage].formula is None:
                raise ScheduleError(f"{states[stage].name} is not computed, so there is nothing to schedule")
        self._plan = Plan(states)

    @placed
    def __getitem__(self, array: Array) -> Stage:
        stage = self._find(array)
        if stage._state.formula is None:
            raise ScheduleError(f"{stage} is an input, so it has no loops\n  hint: cache_read makes a stage to copy it")
        return stage

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Every stage that is computed, after those that it reads."""
        return tuple(stage for stage, state in self._plan.stages.items() if state.formula)

    def cache_read(self, source: Array | Stage, at: StageLoop[Stage], memory: str = "local") -> Stage:
        """Copy what each iteration of the loop `at` reads of `source` into "local" or "shared" memory.

        It gives the stage that copies. A block's threads fill shared memory together.
        """
        with refusing(f"cache {name_of(source) if isinstance(source, Array) else source} at {at}"):
            original, states = self._find(source), self._plan.stages
            given, at = states[original], self._loop(at)
            if given.is_inlined:
                raise ScheduleError(f"{original} is inlined")
            readers = set(self._plan.readers(original, at))
            if not readers:
                raise ScheduleError(f"nothing inside the loop {at} of {at.stage} reads {original}")
            for stage in reversed(list(states)):  # and the inlined stages through which they read it
                readers.update(each for each in states[stage].operands if stage in readers and states[each].is_inlined)
            index = symbolic_index(given.shape, "c")
            formula = Formula.of(index, given.shape, Element(0, given.dtype, index))
            cache = Stage(self, Definition(""))
            state = State(f"{original}_{_memory(memory)}", given.shape, given.dtype, formula, (original,))
            changed: dict[Stage, State[Stage]] = {}
            for stage, old in states.items():
                if stage in readers and original in old.operands:
                    changed.setdefault(cache, cache._fresh(attrs.evolve(state, at=at, memory=memory)))
                    old = attrs.evolve(old, operands=tuple(cache if x is original else x for x in old.operands))
                changed[stage] = old
            self._plan = Plan(changed)
        return cache

    def cache_write(self, target: Array | Stage, at: StageLoop[Stage], memory: str = "local") -> Stage:
        """Compute what each iteration of the loop `at` gives of `target` in "local" or "shared" memory, then store it.

        It gives the stage that computes, which takes over the reduction loops.
        """
        with refusing(f"cache {name_of(target) if isinstance(target, Array) else target} at {at}"):
            stage = self._find(target)
            old, position = stage._state, stage._position(at)
            formula = old.formula
            assert formula
            count = len(formula.reduction.index) if formula.reduction else 0
            moved = old.loops[len(old.loops) - count :]
            producers = [state for state in self._plan.stages.values() if state.at in moved]
            if moved != stage.reduce_axes or position >= len(old.loops) - count or producers or not stage._keeps(count):
                hint = "cache it at a loop over its elements, and then schedule the reduction on the stage that gives"
                raise ScheduleError(f"the reduction loops of {stage} must be left as they began\n  hint: {hint}")
            value = formula.reduction.node if formula.reduction else formula.value
            inner, cached = Stage(self, Definition("")), Element(len(old.operands), value.dtype, formula.index)
            whole = Formula.of(formula.index, formula.shape, value)
            rest = Formula.of(formula.index, formula.shape, Substitution({}, None, {value: cached})(formula.value))
            state = State(f"{stage}_{_memory(memory)}", old.shape, value.dtype, whole, old.operands)
            changed: dict[Stage, State[Stage]] = {}
            for key, other in self._plan.stages.items():
                if key is stage:
                    changed[inner] = inner._fresh(attrs.evolve(state, at=at, memory=memory))
                    kept = old.loops[: len(old.loops) - count]
                    other = attrs.evolve(old, formula=rest, operands=(*old.operands, inner), loops=kept)
                changed[key] = other
            self._plan = Plan(changed)
            stage._reduce_axes = ()
        return inner

    def _taking(self, args: Sequence[object]) -> Schedule:
        """A copy that knows the placeholders among `args` that no stage reads. They may still give a dim its value."""
        wider, states = copy.copy(self), dict(self._plan.stages)
        wider._stages = dict(self._stages)
        for x in args:
            if isinstance(x, Array) and not (x.made_by or x.scope) and (value := x.tensor.value) not in wider._stages:
                wider._stages[value] = stage = Stage(wider, Definition(value.name))
                states[stage] = State(_free_name(value.name, states), value.shape, value.dtype)
        wider._plan = Plan(states)
        return wider

    def _find(self, given: object) -> Stage:
        if isinstance(given, Stage) and given in self._plan.stages:
            return given
        if not isinstance(given, (Array, Stage)):
            raise ScheduleError(f"expected an array of this schedule, not {described(given)}")
        if isinstance(given, Stage) or given.tensor.value not in self._stages:
            name = name_of(given) if isinstance(given, Array) else given
            outputs = ", ".join(map(str, self._outputs))
            raise ScheduleError(f"this {name} is no part of the schedule for {outputs}")
        return self._stages[given.tensor.value]

    def _loop(self, given: object) -> StageLoop[Stage]:
        if not isinstance(given, StageLoop):
            raise _not_a_loop(given)
        self._find(given.stage)._position(given)
        return given


def _arrays_among(outputs: Sequence[object]) -> list[Array]:
    """Each output is an array, or a list of them."""
    problem = "a schedule is made for the arrays that a kernel gives, not for"
    arrays: list[Array] = []
    for given in outputs:
        for x in given if isinstance(given, (list, tuple)) else [given]:
            if not isinstance(x, Array):
                raise ScheduleError(f"{problem} {described(x)}")
            arrays.append(x)
    if not arrays:
        raise ScheduleError(f"{problem} nothing")
    return arrays


def _free_name(wanted: str, states: Mapping[Stage, State[Stage]]) -> str:
    taken = {state.name for state in states.values()}
    return next(name for name in (wanted, *(f"{wanted}_{at + 1}" for at in range(len(taken)))) if name not in taken)


def _not_a_loop(given: object) -> ScheduleError:
    hint = "take it from a stage's axes or reduce_axes, or from split or fuse"
    return ScheduleError(f"expected a loop, not {described(given)}\n  hint: {hint}")


def _memory(memory: object) -> str:
    if not isinstance(memory, str) or memory not in ("local", "shared"):
        raise ScheduleError(f"the memories are 'local' and 'shared', not {memory!r}")
    return memory


class Stage:
    """The loops that compute one array. Each step either takes effect, or raises a `ScheduleError` and does nothing."""

    def __init__(self, schedule: Schedule, definition: Definition) -> None:
        self._schedule, self._definition = schedule, definition
        self._axes: tuple[StageLoop[Stage], ...] = ()
        self._reduce_axes: tuple[StageLoop[Stage], ...] = ()
        self._touched: set[StageLoop[Stage]] = set()  # the loops that a step has named

    @property
    def axes(self) -> tuple[StageLoop[Stage], ...]:
        """The loops that it began with, one for each axis of the array."""
        return self._axes

    @property
    def reduce_axes(self) -> tuple[StageLoop[Stage], ...]:
        """The loops that its reduction began with."""
        return self._reduce_axes

    @property
    def loops(self) -> tuple[StageLoop[Stage], ...]:
        """The loops that it has now, outermost first."""
        return self._state.loops

    def __repr__(self) -> str:
        return self._state.name

    # Where it is computed

    def compute_inline(self) -> None:
        """Compute each element where it is read, with no loops or storage of its own."""
        with refusing(f"inline {self}"):
            state, states = self._movable("inlined"), self._schedule._plan.stages
            producers = [key for key, other in states.items() if other.at and other.at.stage is self]
            if producers:
                raise ScheduleError(f"{producers[0]} is computed at its loop {states[producers[0]].at}")
            if state.steps or state.at:
                raise ScheduleError("it has been scheduled, and would lose its loops")
            self._become(attrs.evolve(state, is_inlined=True))

    def compute_at(self, loop: StageLoop[Stage], memory: str = "local") -> None:
        """Compute what each iteration of another stage's `loop` reads, at its start, in "local" or "shared" memory."""
        with refusing(f"compute {self} at {loop}"):
            state = self._movable("computed inside it")
            self._become(attrs.evolve(state, at=self._schedule._loop(loop), memory=_memory(memory)))

    def auto(self) -> None:
        """Give it the schedule that the compiler would, for whichever target it is built for."""
        with refusing(f"give {self} the default schedule"):
            state, states = self._open(), self._schedule._plan.stages.values()
            if state.steps or state.at or any(other.at and other.at.stage is self for other in states):
                raise ScheduleError("it has been scheduled by hand")
            self._become(attrs.evolve(state, is_automatic=True))

    # Its loops

    def split(
        self, loop: StageLoop[Stage], factor: int | None = None, *, parts: int | None = None
    ) -> tuple[StageLoop[Stage], StageLoop[Stage]]:
        """An outer loop, and an inner one of `factor` iterations; or else an outer one of `parts`. Any size will do."""
        with refusing(f"split {_shown(loop)} of {self}"):
            at = self._position(loop)
            given = parts if factor is None else factor
            if (factor is None) == (parts is None) or isinstance(given, bool) or not _is_integer(given):
                raise ScheduleError(f"it needs either a factor or parts, as a fixed integer, not {described(given)}")
            old = self.loops[at]
            count = operator.index(given)
            new = StageLoop(self, f"{old}_outer", old.reduces), StageLoop(self, f"{old}_inner", old.reduces)
            self._step(lambda nest: nest.split(at, count, factor is None), [at], self._replacing(at, at, new))
        return new

    def fuse(self, *loops: StageLoop[Stage]) -> StageLoop[Stage]:
        """One loop in place of several that are each directly inside the one before."""
        with refusing(f"fuse {_shown(*loops)} of {self}"):
            places = list(map(self._position, loops))
            if not places or places != list(range(places[0], places[0] + len(places))):
                problem = f"each must be directly inside the one before, but the loops are {_shown(*self.loops)}"
                raise ScheduleError(f"{problem}\n  hint: reorder them first")
            first, last = places[0], places[-1]
            new = StageLoop(self, "_".join(map(str, self.loops[first : last + 1])), self.loops[first].reduces)
            self._step(lambda nest: nest.fuse(first, last), places, self._replacing(first, last, (new,)))
        return new

    def reorder(self, *loops: StageLoop[Stage]) -> None:
        """Put these loops in this order, outermost first. The others stay where they are."""
        with refusing(f"reorder {self} as {_shown(*loops)}"):
            places = list(map(self._position, loops))
            if twice := [self.loops[at] for at in places if places.count(at) > 1]:
                raise ScheduleError(f"{twice[0]} is named twice")
            moved = dict(zip(sorted(places), places))
            order = tuple(self.loops[moved.get(at, at)] for at in range(len(self.loops)))
            changed = [at for at in places if moved[at] != at]
            self._step(lambda nest: nest.reorder(*changed), changed, order)

    def vectorize(self, loop: StageLoop[Stage]) -> None:
        """Run the loop in the lanes of vectors. It must be innermost, or hold only reduction loops."""
        self._mark(loop, "vectorize", f"vectorize {_shown(loop)} of {self}")

    def unroll(self, loop: StageLoop[Stage]) -> None:
        """Write out the body of a loop of fixed extent once for each iteration."""
        self._mark(loop, "unroll", f"unroll {_shown(loop)} of {self}")

    def parallel(self, loop: StageLoop[Stage]) -> None:
        """Share the loop among the CPU's threads."""
        self._mark(loop, "parallel", f"make {_shown(loop)} of {self} parallel")

    def bind(self, loop: StageLoop[Stage], to: str) -> None:
        """Give each iteration to one of a GPU's blocks, if `to` is "block", or to one of a block's threads."""
        with refusing(f"bind {_shown(loop)} of {self}"):
            if not isinstance(to, str) or to not in ("block", "thread"):
                hint = "there are no x, y and z: bind as many loops to each as you like"
                raise ScheduleError(f"a loop is bound to 'block' or 'thread', not {to!r}\n  hint: {hint}")
        self._mark(loop, "block" if to == "block" else "thread", f"bind {_shown(loop)} of {self} to {to}s")

    def _mark(self, loop: StageLoop[Stage], kind: LoopKind, action: str) -> None:
        with refusing(action):
            at = self._position(loop)
            self._step(lambda nest: nest.mark(at, kind), [at], self.loops)

    # Bookkeeping

    @property
    def _state(self) -> State[Stage]:
        return self._schedule._plan.stages[self]

    def _fresh(self, state: State[Stage]) -> State[Stage]:
        """`state` with the loops that it begins with."""
        axes = first_nest(state.formula, state.shape).axes if state.formula else ()
        loops = tuple(StageLoop(self, str(axis), axis.reduces) for axis in axes)
        self._axes, self._reduce_axes = loops[: len(state.shape)], loops[len(state.shape) :]
        return attrs.evolve(state, loops=loops)

    def _keeps(self, count: int) -> bool:
        return not count or self._touched.isdisjoint(self._reduce_axes)

    def _open(self) -> State[Stage]:
        state = self._state
        if state.is_inlined:
            why = "is inlined"
        elif state.formula is None:
            why = "is an input"
        elif state.is_automatic:
            why = "has the default schedule"
        else:
            return state
        raise ScheduleError(f"{self} {why}, so it has no loops to schedule")

    def _movable(self, how: str) -> State[Stage]:
        state = self._open()
        if self in self._schedule._outputs:
            producers = [str(each) for each in state.operands if each._state.formula and not each._state.is_inlined]
            hint = f"\n  hint: its producer, {producers[0]}, is the one that can be {how}" if producers else ""
            raise ScheduleError(f"it is an output, so all of it must be stored{hint}")
        return state

    def _position(self, loop: object) -> int:
        state = self._open()
        if isinstance(loop, ReduceAxis):
            reduction = state.formula.reduction if state.formula else None
            named = zip(reduction.index if reduction else (), self._reduce_axes)
            found = [own for symbol, own in named if symbol.name == loop.symbol.name]
            if len(found) != 1:
                hint = "a stage has loops for a reduction if that is its only one, and differs for each element"
                hint = "take it from the stage's reduce_axes" if found else hint
                raise ScheduleError(f"{self} has {len(found) or 'no'} loops for {loop.symbol}\n  hint: {hint}")
            (loop,) = found
        if not isinstance(loop, StageLoop):
            raise _not_a_loop(loop)
        if loop.stage is not self:
            whose = loop.stage if loop.stage._schedule is self._schedule else "another schedule"
            raise ScheduleError(f"{loop} is a loop of {whose}")
        if loop not in state.loops:
            raise ScheduleError(f"an earlier step replaced {loop}: the loops of {self} are now {_shown(*state.loops)}")
        return state.loops.index(loop)

    def _replacing(self, first: int, last: int, new: tuple[StageLoop[Stage], ...]) -> tuple[StageLoop[Stage], ...]:
        for key, state in self._schedule._plan.stages.items():
            if state.at in self.loops[first : last + 1]:
                raise ScheduleError(f"{key} is computed at {state.at}\n  hint: split and fuse loops before that step")
        return (*self.loops[:first], *new, *self.loops[last + 1 :])

    def _step(self, step: Callable[[Nest], Nest], places: list[int], loops: tuple[StageLoop[Stage], ...]) -> None:
        state = self._open()
        self._become(attrs.evolve(state, steps=(*state.steps, step), loops=loops))
        self._touched.update(state.loops[at] for at in places)

    def _become(self, state: State[Stage]) -> None:
        self._schedule._plan = Plan({**self._schedule._plan.stages, self: state})


def _is_integer(given: object) -> TypeGuard[SupportsIndex]:
    return isinstance(given, int) or (isinstance(given, (np.generic, np.ndarray)) and given.dtype.kind in "iu")


def _shown(*loops: object) -> str:
    return ", ".join(str(loop.symbol if isinstance(loop, ReduceAxis) else loop) for loop in loops) or "no loops"
