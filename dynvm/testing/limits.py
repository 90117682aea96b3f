"""Reads what a user pins and bounds, and gives the range that is left to each of an entry's variables."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from dynvm.bytecode.analysis import Analysis, Variable
from dynvm.bytecode.program import Entry
from dynvm.errors import InputError

Limit: TypeAlias = float | tuple[float, float]  # one value, or the lowest and the highest


def known(given: object, names: list[str], what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"expected a dict by the name of each {what}, not {type(given).__name__}")
    if unknown := [name for name in given or () if name not in names]:
        listed = ", ".join(map(repr, dict.fromkeys(names))) or "none"
        raise InputError(f"there is no {what} {unknown[0]!r}\n  hint: the {what}s are {listed}")
    return dict(given or {})


def interval(name: str, given: Limit, kind: type) -> tuple[float, float]:
    ends = tuple(given) if isinstance(given, tuple | list) else (given, given)
    are_numbers = all(isinstance(end, kind) for end in ends) and all(map(math.isfinite, ends))
    if len(ends) != 2 or not are_numbers or ends[0] > ends[1]:
        noun = "an integer" if kind is numbers.Integral else "a number"
        raise InputError(f"the limit for {name!r} must be {noun} or a pair (lowest, highest), not {given!r}")
    return ends[0], ends[1]


def ranges(
    analysis: Analysis,
    entry: Entry,
    sizes: Mapping[str, tuple[float, float]],
    values: Mapping[str, tuple[float, float]],
) -> dict[str, tuple[int, int]]:
    """A key of `sizes` is a variable's name, or the label that several share."""
    found, dtypes = {}, {spec.name: spec.dtype for spec in entry.inputs}
    for each in analysis.variables:
        limits = [(each.lo, each.hi), *(sizes[key] for key in (each.name, each.label) if key in sizes)]
        if each.element is not None:
            dtype = dtypes[each.input] or "int64"
            limits += [(0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)]
            limits += [values[each.input]] if each.input in values else []
        lo, hi = math.ceil(max(lo for lo, _ in limits)), math.floor(min(hi for _, hi in limits))
        if lo > hi:
            raise InputError(f"the limits leave no value for {each.name}, which must be from {each.lo} to {each.hi}")
        found[each.name] = lo, hi
    return found


def measure(variable: Variable, value: Any) -> int:
    """What `variable` is, if its input is `value`."""
    try:
        if isinstance(value, Mapping):
            return len(value)
        if variable.axis is not None:
            return np.shape(value)[variable.axis]
        if variable.element is not None:
            return int(np.ravel(value)[variable.element])
        return len(value) if isinstance(value, list | tuple) else int(value is not None)
    except (IndexError, TypeError, ValueError):
        raise InputError(
            f"what is pinned for input {variable.input!r} does not have that input's rank or type"
        ) from None
