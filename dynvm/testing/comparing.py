"""When two results count as the same."""

from typing import TypeGuard

import numpy as np

_FLOOR = 1e-6  # libraries approximate sigmoid and the like to about this, however small the result
_MASKING = 1e20  # a magnitude beyond this stands for infinity, and says nothing of its neighbours


def difference(ours: object, theirs: object, tolerance: float, slack: float = 0.0) -> str:
    """How two values differ, or "". Integers must be equal, and floats close relative to the largest."""
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        if len(ours) != len(theirs):
            return f"the length is {len(ours)} versus {len(theirs)}"
        found = (difference(a, b, tolerance, slack) for a, b in zip(ours, theirs))
        return next((f"in item {at}, {text}" for at, text in enumerate(found) if text), "")
    if isinstance(ours, dict) and isinstance(theirs, dict):
        if ours.keys() != theirs.keys():
            return f"the keys are {list(ours)} versus {list(theirs)}"
        return difference(np.array(list(ours.values())), np.array([theirs[key] for key in ours]), tolerance, slack)
    if any(x is None or isinstance(x, list | tuple) for x in (ours, theirs)):
        return "" if ours is theirs else f"it is {outline(ours)} versus {outline(theirs)}"
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return f"it is {outline(ours)} versus {outline(theirs)}"
    wrong = ours != theirs
    if is_float(ours) and wrong.any():
        size = np.where(np.isfinite(theirs), np.abs(theirs), 0).astype(np.float64)
        allowed = tolerance * np.maximum(size, size[size < _MASKING].max(initial=0)) + min(_FLOOR, tolerance) + slack
        with np.errstate(invalid="ignore"):
            wrong &= ~(np.abs(ours.astype(np.float64) - theirs) <= allowed) & ~(np.isnan(ours) & np.isnan(theirs))
    if not wrong.any():
        return ""
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"element {list(at)} is {ours[at]!s} versus {theirs[at]!s} ({wrong.sum()} of {wrong.size} differ)"


def gap(a: object, b: object) -> float:
    """The largest finite distance between two arrays of floats, or 0 if they are anything else."""
    if not (is_float(a) and is_float(b)) or a.shape != b.shape:
        return 0.0
    with np.errstate(invalid="ignore"):
        distances = np.asarray(np.abs(a.astype(np.float64) - b))
    return float(distances[distances < _MASKING].max(initial=0))


def is_float(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def outline(value: object) -> str:
    """One short line: a small array with its elements, and a larger one without."""
    if isinstance(value, np.ndarray):
        elements = " ".join(np.array2string(value, separator=", ").split())
        return f"{value.dtype}{list(value.shape)}" + (f" = {elements}" if 0 < value.size <= 8 else "")
    if isinstance(value, list):
        return f"[{', '.join(map(outline, value))}]"
    return f"({', '.join(map(outline, value))})" if isinstance(value, tuple) else " ".join(repr(value).split())
