"""Several formulas under one schedule: where each is computed, how much of it, and whether that is legal.

A producer that is computed at a loop of its consumer covers only what one iteration reads. That region changes with
every later step on its readers, so a stage keeps its steps, and each new `Plan` applies them to the present region.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

import attrs

from dynvm.errors import ScheduleError
from dynvm.hybrid.gpu import WARP
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import DType, pointer_to
from dynvm.ir.exprs import Expr, Var, as_expr
from dynvm.ir.names import Names
from dynvm.ir.sizes import Shape, Size
from dynvm.te.formula import Formula
from dynvm.te.lower import Job
from dynvm.te.nest import MOST_UNROLLED, Axis, Nest
from dynvm.te.regions import Bounds, Window, window
from dynvm.te.text import stored_at, subscript

Key = TypeVar("Key", bound=Hashable)  # Whatever the front end identifies a stage by.

_MOST_THREADS = 1024  # in a block, on every CUDA device
_MOST_BYTES = {"shared": 47 << 10, "local": 64 << 10}  # every GPU has 48 KiB shared, and reductions take a little


@attrs.frozen(eq=False, repr=False)
class StageLoop(Generic[Key]):
    """One loop of a stage. It lasts until a step splits or fuses it."""

    stage: Key
    name: str
    reduces: bool = False

    def __repr__(self) -> str:
        return self.name


@attrs.frozen(eq=False)
class State(Generic[Key]):
    """One stage as the steps so far have left it. `operands` are keys of other stages; an input has no formula."""

    name: str
    shape: Shape
    dtype: DType
    formula: Formula | None = None
    operands: tuple[Key, ...] = ()
    loops: tuple[StageLoop[Key], ...] = ()  # one for each axis of its nest
    steps: tuple[Callable[[Nest], Nest], ...] = ()
    at: StageLoop[Key] | None = None
    memory: str = "local"
    is_inlined: bool = False
    is_automatic: bool = False  # whether it takes the default schedule


def first_nest(formula: Formula, extents: Shape) -> Nest:
    """The loops over `extents` elements of `formula` and over its reduction, before any step."""
    names = Names()
    reduction = formula.reduction
    axes = [Axis.over(names(at, at.name), extent) for at, extent in zip(formula.index, extents)]
    folded = zip(reduction.index, reduction.extents) if reduction else ()
    return Nest.of(axes + [Axis.over(names(at, at.name), extent, reduces=True) for at, extent in folded])


@attrs.frozen
class _Placed(Generic[Key]):
    nest: Nest
    windows: tuple[Window, ...]
    outside: tuple[StageLoop[Key], ...]  # the loops of other stages that it is in
    root: Key  # the stage whose kernel it is in

    @property
    def extents(self) -> Shape:
        return tuple(each.extent for each in self.windows)


class _Region(NamedTuple, Generic[Key]):
    """How much of a stage is computed at a time, inside which loops, and in which stage's kernel."""

    windows: tuple[Window, ...]
    outside: tuple[StageLoop[Key], ...]
    root: Key


class _ReadAt(NamedTuple, Generic[Key]):
    """A read of a stage by `reader`, inside the loops of `path`."""

    reader: Key
    path: tuple[StageLoop[Key], ...]
    position: Shape


class Plan(Generic[Key]):
    """The regions and nests of `stages`, which are given with operands first. An illegal schedule has no plan."""

    def __init__(self, stages: Mapping[Key, State[Key]]) -> None:
        self.stages = stages
        formulas = [state.formula for state in stages.values() if state.formula]
        shapes = sizes.symbols_of(size for state in stages.values() for size in state.shape)
        self.sizes = shapes.union(*(formula.sizes for formula in formulas))
        self.placed: dict[Key, _Placed[Key]] = {}
        self._axes: dict[StageLoop[Key], Axis] = {}
        self._reads: defaultdict[Key, list[_ReadAt[Key]]] = defaultdict(list)
        for key, state in reversed(list(stages.items())):
            if state.formula and not state.is_inlined:
                self.placed[key] = self._place(key, state, state.formula)
                self._check(key, state)
                self._note_reads(key, state, state.formula)
        for root in self.roots:
            self._check_kernel(root)

    @property
    def roots(self) -> list[Key]:
        """The stages that each make a kernel, in the order to run them."""
        return [key for key in reversed(self.placed) if self.stages[key].at is None]

    def members(self, root: Key) -> list[Key]:
        return [key for key, placed in self.placed.items() if placed.root is root]

    def inputs(self, root: Key) -> list[Key]:
        """The stages that the kernel of `root` reads from memory."""
        members = self.members(root)
        others = [key for key in self.stages if key not in members]
        return [key for key in others if any(read.reader in members for read in self._reads[key])]

    def readers(self, key: Key, inside: StageLoop[Key]) -> list[Key]:
        return [reader for reader, path, _ in self._reads[key] if inside in path]

    def use_of(self, root: Key, *kinds: str) -> str | None:
        """In words, the first loop of one of these kinds in the kernel of `root`."""
        for key in self.members(root):
            state = self.stages[key]
            if "shared" in kinds and state.memory == "shared":
                return f"{state.name} is in shared memory"
            for axis in self.placed[key].nest.axes:
                if axis.kind in kinds:
                    how = "parallel" if axis.kind == "parallel" else f"bound to {axis.kind}s"
                    return f"the loop {axis} of {state.name} is {how}"
        return None

    # Regions

    def _place(self, key: Key, state: State[Key], formula: Formula) -> _Placed[Key]:
        if state.at is None:
            region = _Region(tuple(Window(0, size, size) for size in state.shape), (), key)
        else:
            region = self._region(key, state, state.at)
        windows = region.windows
        nest = first_nest(formula, tuple(each.extent for each in windows))
        for step in state.steps:
            nest = step(nest)
        has_producers = any(other.at and other.at.stage is key for other in self.stages.values())
        if state.memory == "shared" and not state.steps and not has_producers and windows:
            nest = nest.fuse(0, len(windows) - 1).mark(0, "thread")
        nest = nest.renewed()
        self._axes.update(zip(state.loops, nest.axes))
        index = list(nest.index)
        limits = list(nest.limits)
        proved = Bounds(self.sizes).never_negative
        for axis, each in enumerate(windows):
            index[axis] += each.origin
            room = each.end - each.origin
            if not proved(room - each.extent):  # The window may reach past the end, or even start there.
                if not proved(room - 1):
                    limits.append(room)
                limits.append(each.end - index[axis])
        return _Placed(Nest(nest.axes, tuple(index), tuple(limits)), windows, region.outside, region.root)

    def _region(self, key: Key, state: State[Key], at: StageLoop[Key]) -> _Region[Key]:
        consumer = self.stages[at.stage]
        name = state.name
        if not self.readers(key, at):
            raise ScheduleError(f"nothing inside the loop {at} of {consumer.name} reads {name}")
        for reader, path, _ in self._reads[key]:
            if at not in path:
                problem = f"reads {name} outside the loop {at} of {consumer.name}"
                if reader is at.stage:
                    raise ScheduleError(f"{consumer.name} also {problem}")
                hint = "inline that stage first, or compute it inside that loop"
                raise ScheduleError(f"{self.stages[reader].name} {problem}\n  hint: {hint}")
        outside = (*self.placed[at.stage].outside, *consumer.loops[: consumer.loops.index(at) + 1])
        axes = [self._axes[loop] for loop in outside]
        if vectorized := [axis for axis in axes if axis.kind == "vectorize"]:
            raise ScheduleError(f"{name} would be computed inside the vectorized loop {vectorized[0]}")
        # Shared memory serves all of a block's threads.
        still = {axis.var for axis in axes if not (state.memory == "shared" and axis.kind == "thread")}
        by_axis = zip(*(read.position for read in self._reads[key]))
        windows = tuple(window(each, size, Bounds(self.sizes, still)) for each, size in zip(by_axis, state.shape))
        return _Region(windows, outside, self.placed[at.stage].root)

    def _note_reads(self, key: Key, state: State[Key], formula: Formula) -> None:
        nest, outside = self.placed[key].nest, self.placed[key].outside

        def operands(depth: int) -> list[KernelTensor]:
            def noting(source: Key) -> KernelTensor:
                def read(*index: Size) -> Expr:
                    self._reads[source].append(_ReadAt(key, (*outside, *state.loops[:depth]), index))
                    return Var("element", self.stages[source].dtype)

                return KernelTensor(self.stages[source].shape, self.stages[source].dtype, read)

            return self.operands(state, noting)

        if formula.reduction:
            formula.term(operands(len(state.loops)), nest.index)
            depth = next(at for at, loop in enumerate(state.loops) if loop.reduces)
            formula.finish(operands(depth), nest.index, Var("total", formula.reduction.node.dtype))
        else:
            formula.element(operands(len(state.loops)))(*nest.index)

    def operands(self, state: State[Key], stored: Callable[[Key], KernelTensor | None]) -> list[KernelTensor]:
        """The operands of a stage: the formulas of those that are inlined, and what `stored` gives for the others.

        It need give nothing for one that is never read.
        """

        @functools.cache
        def tensor(key: Key) -> KernelTensor:
            source = self.stages[key]
            if source.formula and source.is_inlined:
                return KernelTensor(
                    source.shape, source.dtype, source.formula.element(list(map(tensor, source.operands)))
                )
            return stored(key) or KernelTensor(source.shape, source.dtype, None)

        return list(map(tensor, state.operands))

    # Legality

    def _check(self, key: Key, state: State[Key]) -> None:
        nest = self.placed[key].nest
        outside = self.placed[key].outside
        name = state.name
        threads = nest.of_kind("thread")
        bound = nest.of_kind("block")
        if state.memory == "local":
            bound += threads
        if state.at and bound:
            raise ScheduleError(
                f"{name} is computed inside {self.stages[state.at.stage].name}, so its loop {bound[0]} cannot be bound"
                f" to {bound[0].kind}s\n  hint: only a stage in shared memory is computed by a block's threads together"
            )
        if state.memory == "shared":
            if not state.shape:
                raise ScheduleError(f"{name} has no axes for the threads to share\n  hint: keep it in local memory")
            if len(threads) > 1 or any(axis.reduces for axis in threads):
                raise ScheduleError(f"in shared memory, {name} can bind only one loop over its elements to threads")
            for loop in outside:
                consumer = self.stages[loop.stage]
                if consumer.memory == "shared":
                    problem = f"{name} would be in shared memory inside {consumer.name}, which is too"
                    raise ScheduleError(f"{problem}\n  hint: compute both at the same loop")
        elif threads:
            count = sizes.product(axis.extent for axis in threads)
            if not isinstance(count, int) or count > _MOST_THREADS:
                raise ScheduleError(
                    f"a block has a fixed number of threads, up to {_MOST_THREADS}, but {name} would need {count}"
                    "\n  hint: split the loop by a factor, and bind the inner loop"
                )
            if threads[0].reduces and (count % WARP or not count):
                raise ScheduleError(f"a reduction needs a multiple of {WARP} threads, but {threads[0]} has {count}")
        around = (*map(self._axes.__getitem__, outside), *nest.axes)
        if (copies := math.prod(axis.var.hi + 1 for axis in around if axis.kind == "unroll")) > MOST_UNROLLED:
            raise ScheduleError(f"that makes {copies} copies of {name}, and the most is {MOST_UNROLLED}")
        reduction = state.formula and state.formula.reduction
        if reduction and nest.tile and reduction.node.dtype is not state.dtype:
            raise ScheduleError(
                f"with {nest.tile[0]} inside its reduction, {name} would have to hold partial results of"
                f" {reduction.node.dtype} in {state.dtype}\n  hint: give them a stage of their own with cache_write"
            )

    def _check_kernel(self, root: Key) -> None:
        if on_gpu := self.use_of(root, "block", "thread", "shared"):
            if on_cpu := self.use_of(root, "parallel"):
                raise ScheduleError(f"one kernel cannot be for both targets: {on_cpu}, and {on_gpu}")
            self.check_scratch(root)

    def check_scratch(self, root: Key) -> None:
        """Refuse what does not fit in a GPU's scratch, whose size is fixed."""
        used = dict.fromkeys(_MOST_BYTES, 0)
        for key in self.members(root)[1:]:
            state, extents = self.stages[key], self.placed[key].extents
            used[state.memory] += _capacity(extents) * state.dtype.itemsize
            if used[state.memory] > (most := _MOST_BYTES[state.memory]):
                raise ScheduleError(
                    f"{list(extents)} elements of {state.name} at the loop {state.at} may not fit in a GPU's"
                    f" {state.memory} memory, where a kernel has {most >> 10} KiB"
                    "\n  hint: compute it at a loop further in, with only loops of fixed extent inside"
                )

    # Lowering

    def job(self, root: Key, stored: Mapping[Key, KernelTensor], fixed: bool, whole: bool) -> Job:
        """The job for a kernel, given the tensors in memory. A GPU's scratch is of `fixed` size."""
        tensors, scratch = dict(stored), {}
        for key in self.members(root)[1:]:
            state, extents = self.stages[key], self.placed[key].extents
            pointer = Var(state.name, pointer_to(state.dtype))
            tensors[key] = stored_at(pointer, extents, whole, tuple(each.origin for each in self.placed[key].windows))
            count = subscript(extents) if whole else as_expr(_capacity(extents) if fixed else sizes.product(extents))
            scratch[key] = loops.Allocate(pointer, count, state.memory == "shared")
        return self._job(root, tensors, scratch)

    def _job(self, key: Key, stored: Mapping[Key, KernelTensor], scratch: Mapping[Key, loops.Allocate]) -> Job:
        state, placed = self.stages[key], self.placed[key]
        assert state.formula
        producers = tuple(
            (state.loops.index(other.at), self._job(producer, stored, scratch))
            for producer, other in self.stages.items()
            if other.at and other.at.stage is key
        )
        operands = self.operands(state, stored.get)
        nest = placed.nest
        formula = state.formula
        reduction = formula.reduction
        value = formula.term(operands, nest.index) if reduction else formula.element(operands)(*nest.index)
        job = Job(nest, placed.extents, stored[key], value, producers=producers, scratch=scratch.get(key))
        if not reduction:
            return job
        finish = None if reduction.node is formula.value else functools.partial(formula.finish, operands, nest.index)
        return attrs.evolve(job, combine=reduction.node.combine, finish=finish)


def _capacity(extents: Shape) -> int:
    return math.prod(max(sizes.bounds(extent)[1], 0) for extent in extents)
