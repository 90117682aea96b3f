"""From the sizes or the feed that a user gives, to the bound on memory."""

import operator
from collections.abc import Mapping
from typing import SupportsIndex

import attrs
import numpy as np

from dynvm.bytecode.analysis import Analysis, Variable
from dynvm.bytecode.executable import Executable, program_of
from dynvm.bytecode.program import Entry, Spec
from dynvm.bytecode.requirements import requirements_of, values_in
from dynvm.errors import InputError, ShapeError
from dynvm.explaining.memory import UnboundedError, peak_bytes
from dynvm.explaining.ranges import AbstractObject, Interval, exactly
from dynvm.ir.objects import BoxType, IntType
from dynvm.vm import feeds
from dynvm.vm.state import INTEGER_ROW, LIST_ROW, NO_TAG
from dynvm.vm.structures import Structures, Table
from dynvm.vm.translation import translator_for


@attrs.frozen
class Memory:
    """`peak` is the most bytes that a run holds at once, `at` that node; or None, for the reason `unbounded`."""

    peak: int | None
    at: str | None
    unbounded: str | None
    sizes: dict[str, int]
    threads: int
    weights: int  # bytes, which are not counted in the peak


def bound_memory(
    executable: Executable,
    entry: Entry,
    found: Analysis,
    sizes: Mapping[str, int] | None,
    feed: Mapping[str, object] | None,
    threads: int,
) -> Memory:
    program, needs = program_of(executable), requirements_of(found)
    normal = {}
    if feed is not None:
        structures = Structures(program, executable.records, lambda given, kind: feeds.as_array(given, kind, None))
        if translator := translator_for(entry):
            feed = translator.encode(feed, {})
        normal = feeds.normalise(feed, entry, structures, None)
    values = _named(found, {} if sizes is None else sizes)
    if feed is not None and values:
        raise InputError("give either sizes or inputs, not both")
    values = values or values_in(found, normal)
    if reasons := needs.unmet(values):
        raise ShapeError("\n  ".join(reasons))

    def possible(each: Variable) -> Interval:
        if each.name in values:
            return exactly(values[each.name])
        return Interval(each.lo, each.hi, f"{needs.symbols[each.name].name} is not given")

    known = {each.name: possible(each) for each in found.variables}
    inputs = [_actual(normal[spec.name]) if normal else _described(spec, found, known) for spec in entry.inputs]
    # A variable that goes by another's name is shown only where the two differ.
    called = {name: needs.symbols[name].name for name in values}
    shown = {name: n for name, n in values.items() if called[name] == name or values.get(called[name]) != n}
    try:
        peak, at = peak_bytes(program, entry, found, inputs, known, threads)
    except UnboundedError as reason:
        return Memory(None, None, str(reason), shown, threads, len(program.weights))
    return Memory(peak, at or None, None, shown, threads, len(program.weights))


def _named(found: Analysis, sizes: object) -> dict[str, int]:
    """A name sets every variable that is shown by it, but for those that are given by names of their own."""
    if not isinstance(sizes, Mapping):
        raise InputError(f"sizes must be a dict from names to integers, not {type(sizes).__name__}")
    symbols, values = requirements_of(found).symbols, {}
    for name, value in sizes.items():
        chosen = [each for each in found.variables if name in (each.name, symbols[each.name].name)]
        chosen = chosen or [each for each in found.variables if name == each.label]
        if not chosen:
            known = ", ".join(dict.fromkeys(symbol.name for symbol in symbols.values())) or "none"
            raise InputError(f"the model has no size named {name!r}\n  hint: its sizes are {known}")
        for each in chosen:
            if not isinstance(value, SupportsIndex) or not each.lo <= operator.index(value) <= each.hi:
                raise InputError(f"{name} must be an integer from {each.lo} to {each.hi}, not {value!r}")
            if name == each.name or each.name not in sizes:
                values[each.name] = operator.index(value)
    return values


def _actual(given: np.ndarray | Table) -> AbstractObject:
    if not isinstance(given, list):
        return AbstractObject(tuple(map(exactly, (given.itemsize, *given.shape))))
    things: list[AbstractObject] = []
    for kind, content, *positions in given:
        if kind == LIST_ROW:
            things.append(
                AbstractObject((exactly(content), exactly(len(positions))), tuple(things[at] for at in positions))
            )
        else:
            things.append(AbstractObject((exactly(content),)) if kind == INTEGER_ROW else _actual(content))
    return things[-1]


def _described(spec: Spec, found: Analysis, known: Mapping[str, Interval]) -> AbstractObject:
    own = {(each.axis, each.element): known[each.name] for each in found.variables if each.input == spec.name}
    unknown = AbstractObject(why=f"the contents of input {spec.name!r} are not given")
    if isinstance(spec.type, BoxType) and spec.type.extents is not None:
        shape = (own[axis, None] if n is None else exactly(n) for axis, n in enumerate(spec.type.extents))
        return AbstractObject((exactly(spec.type.dtype.itemsize), *shape))
    if isinstance(spec.type, IntType) and own:
        return AbstractObject((own[None, 0],))
    return AbstractObject((exactly(NO_TAG), own[None, None]), (unknown,), in_order=False) if own else unknown
