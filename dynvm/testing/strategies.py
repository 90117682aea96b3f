"""Draws valid inputs for an executable: sizes that are wished for and then solved, data, and a goal to steer it to."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from dynvm.bytecode.analysis import analysis_of
from dynvm.bytecode.executable import Executable, program_of
from dynvm.bytecode.program import Spec
from dynvm.errors import InputError, ShapeError
from dynvm.ir import objects
from dynvm.ir.dtypes import BY_NAME
from dynvm.ir.objects import BoxType, FunctionType, IntType, ListType
from dynvm.ir.size_text import parse_size
from dynvm.testing import costs, limits
from dynvm.testing.comparing import is_float
from dynvm.testing.coverage import Goal, Tracker
from dynvm.testing.filling import Bounds, mutated, size_choices
from dynvm.testing.guards import guarded_conditions
from dynvm.testing.harsh import STYLES, harsh
from dynvm.testing.limits import Limit
from dynvm.testing.making import MOST_PARTS, Choose, Maker
from dynvm.testing.solving import Solver, names_in, numbers_in, usual_equalities
from dynvm.vm import feeds as native_feeds
from dynvm.vm.machine import VirtualMachine

Feed = dict[str, Any]

MEMORY_LIMIT = 2 << 30
_MOST_TRIES = 32  # at reaching a goal
# For inputs that declare no rank: the shapes that are tried for one feed, and limits that keep each try quick.
_MOST_SHAPES, _MOST_DRAWN_AXES, _MOST_DRAWN_ELEMENTS = 128, 5, 1 << 14
_LONG_SIZES = (1 << 13, 1 << 15, 1 << 17, 1 << 19, 1 << 21, 1 << 22)
_UNNAMED = "sizes inside lists, tuples and records, or of inputs with no rank"


def feeds(
    executable: Executable,
    *,
    inputs: Mapping[str, object] | None = None,
    sizes: Mapping[str, Limit] | None = None,
    values: Mapping[str, Limit] | None = None,
    entry: str | None = None,
    device: str | None = None,
) -> st.SearchStrategy[Feed]:
    """A Hypothesis strategy for valid feeds. It runs the model on `device`, to cap sizes and to steer the data.

    `inputs` pins an input to a value or a strategy. `sizes` limits a size, by its name in the signature, and `values`
    the elements of an input, to a number or to a pair (lowest, highest).
    """
    return Space(executable, inputs, sizes, values, entry, device).strategy()


def _has_named_sizes(spec: Spec) -> bool:
    """Whether each size of the input is fixed or has a variable."""
    return isinstance(spec.type, IntType) or (isinstance(spec.type, BoxType) and spec.type.extents is not None)


class Space:
    """The inputs that one entry takes."""

    def __init__(
        self,
        executable: Executable,
        inputs: Mapping[str, object] | None = None,
        sizes: Mapping[str, Limit] | None = None,
        values: Mapping[str, Limit] | None = None,
        entry: str | None = None,
        device: str | None = None,
        budget: float = costs.NATIVE,
    ) -> None:
        vm = VirtualMachine(executable, device=device, memory_limit=MEMORY_LIMIT)
        self.vm = vm = vm if entry is None else vm[entry]
        self._executable, self._program, self._entry = executable, program_of(executable), vm._entry
        self.analysis = analysis = analysis_of(self._program, self._entry.name)
        self.tracker, names = Tracker(vm, analysis), [spec.name for spec in self._entry.inputs]
        keys = [key for variable in analysis.variables for key in (variable.name, variable.label)]
        self._sizes = {k: limits.interval(k, v, numbers.Integral) for k, v in limits.known(sizes, keys, "size").items()}
        self._values = {k: limits.interval(k, v, numbers.Real) for k, v in limits.known(values, names, "input").items()}
        pins = limits.known(inputs, names, "input")
        self._drawn = {name: pin for name, pin in pins.items() if isinstance(pin, st.SearchStrategy)}
        self._pins = {name: pin for name, pin in pins.items() if name not in self._drawn}
        self._defaults = {s.name: self._default(s) for s in self._entry.inputs if self._keeps_default(s, pins)}
        self._free = [spec for spec in self._entry.inputs if spec.name not in pins and spec.name not in self._defaults]
        self._admit()
        self._ranges = limits.ranges(analysis, self._entry, self._sizes, self._values)
        conditions = [each.holds for each in analysis.conditions if each.holds]
        conditions += guarded_conditions(analysis, self._program.bytecode, self._entry.routine)
        # What chooses a branch is settled first, since the other sizes follow from that.
        choosing = set().union(*(names_in(b.condition) for b in analysis.branches if b.condition))
        ordered = dict(sorted(self._ranges.items(), key=lambda item: item[0] not in choosing))
        for usual in list(usual_equalities(conditions)), []:  # pinned sizes may rule out what is usual
            self._solver = Solver(ordered, conditions + usual + self._indexable())
            if self._solver.solve({}, self.measure(self._pins)) is not None:
                break
        else:
            hint = "`dynvm explain` lists what they must satisfy; pin a size that has to be over 4000"
            raise InputError(f"found no sizes that the model takes within the limits given\n  hint: {hint}")
        texts = [*conditions, *filter(None, (b.condition for b in analysis.branches))]
        self._special = sorted(numbers_in([*texts, *filter(None, (c.bound for c in analysis.counts))]) - {0, 1})
        self._switches = sorted(numbers_in(filter(None, (b.condition for b in analysis.branches))))
        settled = self.measure(self._pins)
        self._groups = {v.label: v for v in reversed(analysis.variables) if v.name not in settled}
        self._nested = not all(map(_has_named_sizes, self._free))
        self._order = [*reversed(self._groups), *[_UNNAMED] * self._nested]
        cost = costs.meter(vm)
        self._budget = budget = costs.PLAIN if device == "cuda-emulated" else budget
        self._costs = costs.Costs(self._order, lambda wishes: cost(self._probe(wishes)), budget)

    @property
    def caps(self) -> dict[str, int]:
        """The largest that each size is drawn, as a rule."""
        return {group: self._limits(group, self._costs.allowance)[1] for group in self._order}

    def strategy(self, stray: bool = False) -> st.SearchStrategy[Feed]:
        """With `stray`, a few feeds break the conditions, to see whether those are too strict."""
        return st.composite(lambda draw: self._draw(draw, stray))()

    def harsh_strategy(self) -> st.SearchStrategy[Feed]:
        """Feeds whose floats are harsh, except in the inputs that are pinned or limited."""

        def draw_one(draw: st.DrawFn) -> Feed:
            feed, rng = self._draw(draw, False), np.random.default_rng(draw(st.integers(0, 1 << 16)))
            return self._harshened(feed, lambda: draw(st.sampled_from(STYLES)), rng)

        return st.composite(draw_one)()

    def long_feeds(self) -> Iterator[Feed]:
        """For each size that is not limited, a feed in which it is up to millions, as far as the budget allows."""
        cost = costs.meter(self.vm, costs.LONG_ELEMENT)
        for group, variable in self._groups.items():
            if variable.axis is None or {group, variable.name} & self._sizes.keys():
                continue
            if self._costs.cap(group, self._costs.allowance) < _LONG_SIZES[0] // 2:
                continue
            for size in _LONG_SIZES:
                feed = self._probe(dict.fromkeys(self._order, 2) | {group: size})
                if size == _LONG_SIZES[-1] or 2 * cost(feed) > self._budget:
                    break
            if self.measure(feed).get(variable.name, 0) >= _LONG_SIZES[0] // 2:
                yield self._harshened(feed, lambda: "level", np.random.default_rng(0))

    def _harshened(self, feed: Feed, style: Callable[[], str], rng: np.random.Generator) -> Feed:
        names = [spec.name for spec in self._free if spec.name not in self._values and is_float(feed[spec.name])]
        wide = [name for name in names if feed[name].itemsize > 1]
        return feed | {name: harsh(style(), rng, feed[name].shape, feed[name].dtype) for name in wide}

    def smallest(self, most: int) -> list[Feed]:
        """A feed for each size up to `most`, which random ones may all miss."""
        return [] if self._drawn else [self._probe(dict.fromkeys(self._order, size)) for size in range(most + 1)]

    def measure(self, feed: Feed) -> dict[str, int]:
        given = self._defaults | feed
        return {v.name: limits.measure(v, given[v.input]) for v in self.analysis.variables if v.input in given}

    def _keeps_default(self, spec: Spec, pins: Feed) -> bool:
        """In ONNX, an array with a default is most often a weight."""
        return bool(spec.default) and isinstance(spec.type, BoxType) and spec.name not in (*pins, *self._values)

    def _default(self, spec: Spec) -> np.ndarray:
        assert spec.default
        return np.ndarray(spec.default[1], BY_NAME[str(spec.dtype)].numpy, self._program.weights, spec.default[0])

    def _admit(self) -> None:
        for spec in self._entry.inputs:
            if spec.name in self._pins and isinstance(spec.type, BoxType) and not spec.is_translated:
                try:
                    self._pins[spec.name] = native_feeds.as_array(self._pins[spec.name], spec.type, None, spec)
                except (InputError, ShapeError) as error:
                    raise type(error)(f"input {spec.name!r} {error}") from None
        for spec in self._free:
            if any(isinstance(kind, FunctionType) for kind in objects.reachable([spec.type], self._program.records)):
                raise InputError(f"input {spec.name!r} holds a function, which cannot be drawn\n  hint: pin it")
            if spec.name in self._values and spec.dtype == "string":
                raise InputError(f"input {spec.name!r} holds strings, which have no limits\n  hint: pin it")
            if (ends := self._values.get(spec.name)) and "int" in (spec.dtype or ""):
                held = np.iinfo(spec.dtype or int)
                if math.ceil(max(ends[0], held.min)) > min(ends[1], held.max):
                    raise InputError(f"input {spec.name!r} is {spec.dtype}, which has no value within {ends}")

    def _shape(self, spec: Spec) -> list[Any]:
        """Each size, or the name of its variable."""
        named = {v.axis: v.name for v in self.analysis.variables if v.input == spec.name}
        extents = spec.type.extents if isinstance(spec.type, BoxType) else None
        return [named.get(axis, size) for axis, size in enumerate(extents or ())]

    def _indexable(self) -> list[str]:
        """Only an empty input can index an empty axis."""
        plain = {spec.name: self._shape(spec) for spec in self._entry.inputs if _has_named_sizes(spec)}
        ranges = [each for each in self.analysis.indices if each.whole and None not in plain.get(each.input, [None])]
        return [f"max(1 <= {r.size}, {' * '.join(map(str, [1, *plain[r.input]]))} == 0)" for r in ranges]

    def _limits(self, group: str, allowance: float) -> tuple[int, int]:
        cap = self._costs.cap(group, allowance)
        if group == _UNNAMED:
            return 0, cap
        variable = self._groups[group]
        lo, hi = self._ranges[variable.name]
        chosen = {group, variable.name} & self._sizes.keys() or (
            variable.element is not None and variable.input in self._values
        )
        if chosen and hi - lo < 1 << 24:
            return lo, hi
        lo = min(max(lo, 0), hi)
        cap = min(cap, MOST_PARTS) if variable.axis is None and variable.element is None else cap
        return lo, min(hi, max(cap, lo + 2))

    def _wishes(self, choose: Choose) -> tuple[dict[str, int], float]:
        """A size for each group, and what is left of the allowance. Any of them may go first, and be the large one."""
        wishes, left, first = {}, self._costs.allowance, choose(len(self._order) or 1)
        for group in self._order[first:] + self._order[:first]:
            (lo, hi), variable = self._limits(group, left), self._groups.get(group)
            least, most = self._ranges[variable.name] if variable else (lo, hi)
            # A limit that the model names is worth a slower run now and then.
            reach = hi * 16 if left > self._costs.allowance / 2 else hi
            special = [n + step for n in (*self._special, most) for step in (-1, 0, 1) if n <= reach]
            if variable and variable.element is not None:
                special += [-1, *self._switches * 8]
            choices = size_choices(lo, hi, tuple(n for n in special if least <= n <= most))
            wishes[group] = choices[choose(len(choices))]
            left /= self._costs.factor(group, wishes[group])
        return wishes, left

    def _solve(self, wishes: Mapping[str, int], pins: Feed) -> dict[str, int] | None:
        fixed = self.measure(pins)
        wishes = {**wishes, **{v.label: fixed[v.name] for v in self.analysis.variables if v.name in fixed}}
        each = {v.name: wishes.get(v.label, 1) for v in self.analysis.variables}
        return self._solver.solve(each, fixed) or self._solver.solve({}, fixed)

    def _probe(self, wishes: dict[str, int]) -> Feed:
        sizes, rng = self._solve(wishes, self._pins) or {}, np.random.default_rng(0)
        specs = [*self._free, *(spec for spec in self._entry.inputs if spec.name in self._drawn and spec.dtype)]
        maker = Maker(self._executable, lambda n: n // 2, rng, wishes.get(_UNNAMED, 1), False)
        return self._pins | {spec.name: self._input(maker, spec, sizes) for spec in specs}

    def _draw(self, draw: st.DrawFn, stray: bool) -> Feed:
        def choose(n: int) -> int:
            return draw(st.integers(0, n - 1))

        pins = self._pins | {name: draw(strategy) for name, strategy in self._drawn.items()}
        wishes, left = self._wishes(choose)
        if (sizes := self._solve(wishes, pins)) is None:
            reject()
        assert sizes is not None
        loose = [v for v in self.analysis.variables if v.input not in pins | self._defaults]
        if stray and loose and choose(8) == 7:
            variable = loose[choose(len(loose))]
            lo, hi = self._ranges[variable.name]
            now = sizes[variable.name]
            sizes[variable.name] = min(max([0, 1, now - 1, now + 1, wishes.get(variable.label, 1)][choose(5)], lo), hi)
        seed = draw(st.integers(0, 1 << 16))
        for varied in (True, False)[: 1 + self._nested]:
            maker = Maker(self._executable, choose, np.random.default_rng(seed), wishes.get(_UNNAMED, 1), varied)
            feed = pins | {spec.name: self._input(maker, spec, sizes) for spec in self._free}
            # What ties the sizes inside a structure is not known, so if they do not fit they are all made equal.
            if not (self._nested and varied and isinstance(self.tracker.run(feed, sizes)[0].error, ShapeError)):
                break
        feed = self._with_ranks_that_fit(feed, sizes, maker)
        if (goals := self.tracker.goals) and (at := choose(2 * len(goals))) >= len(goals):
            feed = self._steer(feed, sizes, goals[at - len(goals)], maker.rng, int(min(max(2 * left, 3), _MOST_TRIES)))
        return {spec.name: feed[spec.name] for spec in self._entry.inputs if spec.name in feed}

    def _with_ranks_that_fit(self, feed: Feed, sizes: dict[str, int], maker: Maker) -> Feed:
        """No condition is noted for an input that declares no rank, so shapes are tried until the model takes them."""
        unranked = {s.name: s.type for s in self._free if isinstance(s.type, BoxType) and s.type.extents is None}
        if not unranked:
            return feed
        named = numbers_in(filter(None, (check.holds for check in self.analysis.checks)))
        choices, rng = sorted(n for n in {1, 2, 3, maker.common, *named} if n >= 0), maker.rng
        plain = Maker(self._executable, lambda n: int(rng.integers(n)), rng, maker.common, False)

        def shape() -> list[int]:
            drawn = rng.choice(choices, rng.integers(_MOST_DRAWN_AXES + 1)).tolist()
            while math.prod(drawn) > _MOST_DRAWN_ELEMENTS:
                del drawn[0]
            return drawn

        for attempt in range(_MOST_SHAPES):
            shared = shape()  # Every other attempt gives it to all, since inputs often have to agree.
            tried = feed | {
                name: plain.array(kind, shape() if attempt % 2 else shared, self._bounds(name, sizes))
                for name, kind in unranked.items()
            }
            if not isinstance(self.tracker.run(tried, sizes)[0].error, ShapeError):
                return tried
        return feed

    def _bounds(self, name: str, sizes: Mapping[str, int]) -> Bounds:
        """What the elements of an input must lie within."""
        ends = [int(parse_size(each.size, sizes)) for each in self.analysis.indices if each.input == name]
        if not ends:
            return self._values.get(name)
        lo, hi = self._values.get(name, (-math.inf, math.inf))
        lo, hi = max(lo, -min(ends)), min(hi, min(ends) - 1)
        return (lo, hi) if lo <= hi else self._values.get(name, (0, 0))

    def _steer(self, feed: Feed, sizes: dict[str, int], goal: Goal, rng: np.random.Generator, tries: int) -> Feed:
        """Change one input's data at a time, and keep what is no further from the goal."""
        read = {v.input for v in self.analysis.variables if v.element is not None}
        numeric = [s.name for s in self._free if isinstance(s.type, BoxType) and not s.is_translated]
        arrays = [name for name in numeric if name not in read and feed[name].size]
        best = self.tracker.distance(goal, feed, sizes) if arrays else 0
        for _ in range(tries):
            if best == 0:
                break
            name = arrays[rng.integers(len(arrays))]
            others = [feed[other] for other in arrays if other != name]
            tried = feed | {name: mutated(feed[name], rng, others, self._bounds(name, sizes))}
            if (distance := self.tracker.distance(goal, tried, sizes)) <= best:
                feed, best = tried, distance
        return feed

    def _input(self, maker: Maker, spec: Spec, sizes: Mapping[str, int]) -> object:
        """A value for `spec` that has these `sizes`."""
        bounds, kind = self._bounds(spec.name, sizes), spec.type
        own = [v for v in self.analysis.variables if v.input == spec.name and v.axis is None]
        if isinstance(kind, BoxType) and kind.extents is not None:
            array = maker.array(kind, [sizes.get(size, size) for size in self._shape(spec)], bounds)
            if spec.map:
                return maker.mapping(spec.map, array)
            for variable in own:
                array.flat[variable.element or 0] = sizes[variable.name]
            return array
        if own and isinstance(kind, IntType):
            return (bool if kind.boolean else int)(sizes[own[0].name])
        return maker.value(kind, bounds, sizes[own[0].name] if own and isinstance(kind, ListType) else None)
