"""Builds loops.

The body is first built for the state exactly as it starts. Whatever an iteration turns out to change (an axis, the
tensors that a list holds) is widened to an unknown, and the body is built again, until it keeps its own assumptions.
Integers in the state stay in registers. So does a tensor that is a counter or flag, for as long as the body computes it
from sizes alone.

Ranks cannot be widened. If one changes, the first iteration is built on its own, ahead of a loop for the others.
If later ones change it too, `unranked_loops` can build the loop.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, int32, int64
from dynvm.ir.graph import Iterate, Loop, TensorType, Type, Value
from dynvm.ir.objects import BoxType, IntType, ObjectType, common
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops import objects, views
from dynvm.ops.builder import Builder, Tensor, UndecidedError, current, require
from dynvm.ops.conditions import same_shape
from dynvm.ops.creation import full
from dynvm.ops.folding import Folded, Unwrapped, range_check, unwrapped, wrapped
from dynvm.ops.primitive import axis_of

FOREVER = sizes.MAX_VALUE


class Step(NamedTuple):
    """What an iteration gives. Each of `parts` is joined along its first axis with those of the other iterations."""

    state: Sequence[Tensor]
    parts: Sequence[Tensor] = ()
    again: Size = 1


Body = Callable[[Size, list[Tensor]], Step]


class RankError(UnsupportedError):
    """Raised to the caller only if building the first iteration on its own does not help."""

    def __init__(self) -> None:
        super().__init__("a rank of the loop's state or outputs may vary after the first iteration")


@attrs.frozen
class _TensorPattern:
    """The type of a tensor in the state, with None on each axis that varies."""

    dtype: DType
    shape: tuple[Size | None, ...]

    @property
    def boxed(self) -> BoxType:
        return BoxType(self.dtype, tuple(size if isinstance(size, int) else None for size in self.shape))


@attrs.frozen
class _Carried:
    """What is assumed of one item of state."""

    first: Tensor
    kind: _TensorPattern | ObjectType
    in_register: bool

    @staticmethod
    def of(first: Tensor) -> "_Carried":
        if not isinstance(first.value.type, TensorType | BoxType):
            return _Carried(first, first.value.type, isinstance(first.value.type, IntType))
        scalar = first.folded is not None and first.size == 1 and first.dtype in (int64, int32, bool_)
        return _Carried(first, _TensorPattern(first.dtype, first.shape), scalar)

    @property
    def varying_axes(self) -> list[int]:
        if not isinstance(self.kind, _TensorPattern):
            return []
        return [axis for axis, size in enumerate(self.kind.shape) if size is None]

    def symbols(self) -> list[Symbol]:
        """Fresh ones for what it keeps in registers."""
        if isinstance(self.kind, IntType):
            return [objects.unknown(self.kind, "carried")]
        if self.in_register:
            return [Symbol("carried", self.first.dtype.lowest, self.first.dtype.highest)]
        return [Symbol("carried") for _ in self.varying_axes]

    def sizes(self, x: Tensor) -> list[Size]:
        """What those registers hold when it is `x`."""
        if isinstance(self.kind, IntType):
            return [objects.unwrap(x)]
        if self.in_register:
            (element,) = x.folded or ()
            if x.dtype is int32 and _wraps_only_at_the_end(element):
                return [wrapped(unwrapped(element).size, int32) if isinstance(element, Unwrapped) else element]
            return list(current().elements(x))
        return [x.shape[axis] for axis in self.varying_axes]

    def type_with(self, symbols: list[Symbol]) -> Type:
        """Its type, with `symbols` on the axes that vary."""
        if not isinstance(self.kind, _TensorPattern):
            return self.kind
        unknown = iter(symbols)
        return TensorType(self.kind.dtype, tuple(next(unknown) if size is None else size for size in self.kind.shape))

    def from_registers(self, symbols: list[Symbol]) -> Tensor:
        if isinstance(self.kind, IntType):
            return objects.wrap(symbols[0], self.kind)
        return current().from_sizes(tuple(symbols), (1,) * self.first.ndim, self.first.dtype)

    def widened(self, before: Tensor, after: Tensor) -> "_Carried":
        """What can still be assumed, now that an iteration has turned `before` into `after`."""
        if not isinstance(self.kind, _TensorPattern):
            return attrs.evolve(self, kind=common(self.kind, objects.held(after)))
        if not isinstance(after.value.type, TensorType | BoxType):
            return attrs.evolve(self, kind=common(self.kind.boxed, after.value.type))
        if after.dtype is not before.dtype:
            raise ModelError(f"an iteration turns state of {before.dtype} into {after.dtype}")
        if not isinstance(after.value.type, TensorType) or after.ndim != before.ndim:
            raise RankError
        shape = tuple(size if a == b else None for size, a, b in zip(self.kind.shape, before.shape, after.shape))
        stays = self.in_register and after.folded is not None and None not in shape
        if stays and before.dtype is not bool_:  # anything but counting may be meant to wrap, which registers refuse
            (start,) = self.first.folded or ()
            (old,) = before.known or ()
            (new,) = after.folded or ()
            stays = _counts(start, old, new, before.dtype)
        return _Carried(self.first, _TensorPattern(before.dtype, shape), stays)


def _wraps_only_at_the_end(element: Folded) -> bool:
    """Whether an int32 is its size, wrapped."""
    size, checks = unwrapped(element)
    return all(check.condition == range_check(size, int32).condition for check in checks)


def _counts(start: Folded, old: Size, new: Folded, dtype: DType) -> bool:
    """Whether a register can follow an integer that begins as `start`, and that each iteration takes to `new`."""
    step = unwrapped(new).size - old
    if not sizes.symbols_of([step]).isdisjoint(sizes.symbols_of([old])):
        return False
    if dtype is int32:
        return _wraps_only_at_the_end(start) and _wraps_only_at_the_end(new)
    if isinstance(start, Unwrapped) or (isinstance(start, int) and abs(start) > sizes.MAX_VALUE):
        return False
    return not isinstance(new, Unwrapped) or max(map(abs, sizes.bounds(step))) <= sizes.MAX_DIM


def loop(limit: Size, state: Sequence[Tensor], body: Body, idle: Sequence[TensorType] | None = None) -> Step:
    """Run `body(counter, state)` up to `limit` times, and give the last state and the joined parts.

    `idle` are the types of the joined parts after no iterations, for when the body cannot say. With them, a body that
    cannot be typed fails only if it runs, and the first iteration may change ranks.
    """
    runs, newest = sizes.less(0, limit), Symbol("newest")

    def ranked(counter: Size, carried: list[Tensor]) -> Step:
        try:
            return body(counter, carried)
        except UndecidedError as undecided:
            if all(symbol.key < newest.key for symbol in sizes.symbols_of([undecided.condition])):
                raise  # it is settled before the loop, so the whole loop can be built both ways
            raise RankError from None

    try:
        return _loop(limit, state, ranked, idle or ())
    except ShapeError as error:
        if idle is None or current().truth(runs):
            raise
        require(1 - runs, str(error))
    except RankError:
        if idle is None:
            raise
        if current().decide(runs):
            return _peeled(limit, state, ranked)
    return Step(state, [full(kind.shape, 0, kind.dtype) for kind in idle])


def _peeled(limit: Size, state: Sequence[Tensor], body: Body) -> Step:
    first = body(0, list(state))
    remaining = sizes.select(first.again, _if_positive(limit) - 1, 0)
    try:
        rest = _loop(remaining, first.state, lambda counter, carried: body(counter + 1, carried))
    except ShapeError as error:
        require(sizes.less_equal(remaining, 0), str(error))
        return first

    def joined(head: Tensor, tail: Tensor) -> Tensor:
        rows = tail.shape[0]
        alike = same_shape(head.shape[1:], tail.shape[1:])
        problem = "parts of one output differ in shape: ", head.shape[1:], " is now ", tail.shape[1:]
        require(sizes.maximum(sizes.equal(rows, 0), alike), *problem)
        return views.concat([head, views.with_shape(tail, (rows, *head.shape[1:]))], 0)

    return Step(rest.state, list(map(joined, first.parts, rest.parts)))


def _loop(limit: Size, state: Sequence[Tensor], body: Body, idle: Sequence[TensorType] = ()) -> Step:
    """In a model that has `Halves`, they stay in float32 from one iteration to the next, and after the last."""
    limit = current().facts.simplify(sizes.maximum(limit, 0))
    if limit == 1:
        return body(0, list(state))
    if not (halves := current().halves):
        return _iterated(limit, state, body, idle)
    in_state = {at: x.dtype for at, x in enumerate(state) if _is_half(x)}
    in_parts: dict[int, DType] = {}

    def wide_body(counter: Size, carried: list[Tensor]) -> Step:
        nonlocal in_parts
        step = body(counter, _narrowed(carried, in_state))
        for old, new in zip(state, step.state):
            if _is_half(old) and new.dtype is not old.dtype:
                raise ModelError(f"an iteration turns state of {old.dtype} into {new.dtype}")
        in_parts = {at: x.dtype for at, x in enumerate(step.parts) if x.value in halves.unrounded}
        return Step(_widened(step.state, in_state), _widened(step.parts, in_parts), step.again)

    last = _iterated(limit, _widened(state, in_state), wide_body, idle)
    return Step(_narrowed(last.state, in_state), _narrowed(last.parts, in_parts))


def _is_half(x: Tensor) -> bool:
    return isinstance(x.value.type, TensorType) and x.dtype.is_half


def _widened(items: Sequence[Tensor], dtypes: dict[int, DType]) -> list[Tensor]:
    return [current().widen(x) if at in dtypes and _is_half(x) else x for at, x in enumerate(items)]


def _narrowed(items: Sequence[Tensor], dtypes: dict[int, DType]) -> list[Tensor]:
    return [current().narrow(x, dtypes[at]) if at in dtypes else x for at, x in enumerate(items)]


def _iterated(limit: Size, state: Sequence[Tensor], body: Body, idle: Sequence[TensorType]) -> Step:
    outer = current()
    carried = list(map(_Carried.of, state))
    while True:
        inner, counter = Builder(outer), Symbol("counter", upper=_if_positive(limit) - 1)
        symbols = [each.symbols() for each in carried]
        with inner.active(outer.origin):
            params = [Tensor(Value(each.type_with(own), "state")) for each, own in zip(carried, symbols)]
            before = _with_registers(carried, dict(enumerate(params)), symbols)
            step = body(counter, before)
            if len(step.state) != len(state):
                raise ModelError(f"the loop has {len(state)} items of state, but an iteration gives {len(step.state)}")
            wider = [each.widened(*pair) for each, *pair in zip(carried, before, step.state)]
            if wider == carried:
                following = tuple(size for each, x in zip(carried, step.state) for size in each.sizes(x))
                again = inner.facts.simplify(step.again)
                inner.add(Iterate(again, following), (), ())
                shapes = [part.shape for part in step.parts]
                break
        carried = wider

    in_memory = [position for position, each in enumerate(carried) if not each.in_register]
    defines = (counter, *(symbol for own in symbols for symbol in own))
    block = inner.block(
        [*(step.state[p] for p in in_memory), *step.parts], tuple(params[p].value for p in in_memory), defines
    )
    counted = Symbol("trips", upper=limit)
    finals = [each.symbols() for each in carried]
    trips = limit if again == 1 else counted
    local = {*defines, *(symbol for node in inner.nodes for symbol in node.defines)}
    decided: list[Symbol] = []  # the sizes of joined parts that only running the loop can tell

    def outside(size: Size, times: Size = 1) -> Size:
        """A size of a part, as the joined parts have it after the loop."""
        if local.isdisjoint(sizes.symbols_of([size])):
            return sizes.maximum(size, 0) * times
        decided.append(Symbol("joined"))
        return decided[-1]

    types = [carried[p].type_with(finals[p]) for p in in_memory]
    types += [TensorType(x.dtype, (outside(s[0], trips), *map(outside, s[1:]))) for x, s in zip(step.parts, shapes)]
    op = Loop(limit, tuple(size for each in carried for size in each.sizes(each.first)))
    own = (counted, *(symbol for each in finals for symbol in each), *decided)
    outputs = outer.add(op, [state[p] for p in in_memory], types, own, [block])
    last = dict(zip(in_memory, outputs))
    parts = list(outputs[len(in_memory) :])
    for position, (x, kind) in enumerate(zip(parts, idle)):
        if x.ndim == kind.ndim:
            pairs = zip(x.shape, kind.shape)
            shape = [
                sizes.select(sizes.equal(trips, 0), n, size) if n and size in decided else size for size, n in pairs
            ]
            parts[position] = views.with_shape(x, shape)
    return Step(_with_registers(carried, last, finals), parts)


def _if_positive(size: Size) -> Size:
    """`size` for when it is known to be positive, without the `max` or `select` that could have made it 0."""
    for choices in sizes.operands("max", size), sizes.operands("select", size)[1:]:
        if len(choices) == 2 and 0 in choices:
            first, second = choices
            return _if_positive(second if first == 0 else first)
    return size


def _with_registers(carried: list[_Carried], in_memory: dict[int, Tensor], symbols: list[list[Symbol]]) -> list[Tensor]:
    """The whole state: the items that are in memory, by position, and the others made from their registers."""
    return [
        each.from_registers(symbols[position]) if each.in_register else in_memory[position]
        for position, each in enumerate(carried)
    ]


def common_length(series: Sequence[Tensor]) -> Size:
    """The size of the first axis, on which all must agree."""
    lengths = [x.shape[axis_of(0, x.ndim)] for x in series]
    require(
        sizes.minimum(*(sizes.equal(n, lengths[0]) for n in lengths)), "the scanned inputs differ in length: ", lengths
    )
    return lengths[0]


def scan(
    state: Sequence[Tensor],
    series: Sequence[Tensor],
    body: Callable[[list[Tensor]], list[Tensor]],
    idle: list[TensorType] | None = None,
) -> Step:
    """Run `body` on the state and one entry of each of `series`. It gives the next state, then one of each result."""
    length = common_length(series)

    def iteration(counter: Size, carried: list[Tensor]) -> Step:
        outputs = body([*carried, *(views.pick(x, 0, counter) for x in series)])
        return Step(outputs[: len(state)], [views.unsqueeze(x, [0]) for x in outputs[len(state) :]])

    return loop(length, state, iteration, idle)
