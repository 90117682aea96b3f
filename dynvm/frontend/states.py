"""Checks the `state` that a user gives `compile`, and marks it on the model."""

import difflib
import re
import warnings
from collections.abc import Collection, Mapping

import attrs

from dynvm.errors import InputError, UnsupportedError
from dynvm.ir.dtypes import string
from dynvm.ir.graph import Function, Module, TensorType, Value
from dynvm.ir.objects import BoxType
from dynvm.ir.states import State

_MOST_LISTED = 8  # names in a hint


def with_state(module: Module, state: object) -> Module:
    """State belongs to the first entry. It adds to any that the model has of its own."""
    state = {} if state is None else state
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise InputError("state must be a dict from the names of inputs to the names of the outputs that feed them")
    name, function = next(iter(module.entries.items()))
    names = [param.name for param in function.body.params]
    pairs = {each.input: each.output for each in function.state}
    pairs.update(pair for past, present in state.items() for pair in _expanded(past, present, names))
    fed_by: dict[str, str] = {}
    for past, present in pairs.items():
        _check_pair(function, past, present)
        if fed_by.setdefault(present, past) != past:
            raise InputError(f"state: the output {present!r} cannot feed both {fed_by[present]!r} and {past!r}")
    marked = attrs.evolve(function, state=tuple(State(*pair) for pair in pairs.items()))
    return attrs.evolve(module, entries=module.entries | {name: _without_unkept_updates(marked)})


def _without_unkept_updates(function: Function) -> Function:
    """A run never writes to its inputs, so a change to one lasts only if that input is state."""
    kept = {each.output for each in function.state}
    dropped = {name: output for name, output in function.updates.items() if output not in kept}
    if not dropped:
        return function
    warnings.warn(
        f"the model changes its input {', '.join(map(repr, dropped))} in place, but dynvm leaves the caller's arrays"
        f" as they are\n  hint: to get the new values, compile with state={dropped}",
        stacklevel=4,
    )
    results = {name: x for name, x in zip(function.output_names, function.body.results) if name not in dropped.values()}
    body = attrs.evolve(function.body, results=tuple(results.values()))
    return attrs.evolve(function, body=body, output_names=tuple(results))


def _expanded(past: str, present: str, inputs: list[str]) -> list[tuple[str, str]]:
    """A `*` in both names stands for the same text in each. A pattern that matches no input is left to be refused."""
    if past in inputs or past.count("*") != 1 or present.count("*") != 1:
        return [(past, present)]
    pattern = re.compile("(.*)".join(map(re.escape, past.split("*"))))
    matches = filter(None, map(pattern.fullmatch, inputs))
    return [(match[0], present.replace("*", match[1])) for match in matches] or [(past, present)]


def _check_pair(function: Function, past: str, present: str) -> None:
    inputs = {param.name: param for param in function.body.params}
    outputs = dict(zip(function.output_names, function.body.results))
    if past in outputs and past not in inputs and present in inputs:
        raise InputError(
            f"state: {past!r} is an output\n  hint: the input comes first, as in {{{present!r}: {past!r}}}"
        )
    _check_name(past, inputs, "input")
    _check_name(present, outputs, "output")
    taken = _tensor_type(past, inputs[past], past in function.input_maps)
    given = _tensor_type(present, outputs[present], present in function.output_maps)

    problem = f"state: the output {present!r} cannot feed the input {past!r}"
    if given.dtype is not taken.dtype:
        raise InputError(f"{problem}: it is {given.dtype}, and the input is {taken.dtype}")
    if given.extents is None or taken.extents is None:
        return  # Each step checks what only the run knows.
    if len(given.extents) != len(taken.extents):
        raise InputError(f"{problem}: its rank is {len(given.extents)}, and the input's is {len(taken.extents)}")
    for axis, (have, want) in enumerate(zip(given.extents, taken.extents)):
        if None not in (have, want) and have != want:
            raise InputError(f"{problem}: its axis {axis} is {have}, and the input's is {want}")


def _check_name(name: str, known: Collection[str], side: str) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, known, _MOST_LISTED, cutoff=0)
        more = f", and {len(known) - len(nearest)} more" if len(known) > len(nearest) else ""
        listed = ", ".join(map(repr, nearest)) or "none"
        raise InputError(f"state: the model has no {side} {name!r}\n  hint: its {side}s are {listed}{more}")


def _tensor_type(name: str, value: Value, is_map: bool) -> BoxType:
    kind = value.type.boxed if isinstance(value.type, TensorType) else value.type
    if not isinstance(kind, BoxType) or kind.dtype is string or is_map:
        raise UnsupportedError(f"state: {name!r} is no tensor of numbers, and only those can be kept in a stream")
    return kind
