"""The data in drawn inputs. Hypothesis chooses a style and a seed, so that a large array costs it two choices."""

import functools
import math
from typing import Any

import numpy as np

Bounds = tuple[float, float] | None

# The plainest first, since that is what a failure shrinks to. Those with equal elements or rows send all the data one
# way, and so take sizes that depend on it to 0 or to their bound.
STYLES = (
    "zeros",
    "ones",
    "ramp",
    "bits",
    "whole",
    *["noise"] * 7,
    "unit",
    "wide",
    "constant",
    "rows",
    "spike",
    "edges",
)
_WIDTHS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)  # of vectors, warps, tiles and blocks
_ROUND = sorted({6, 12, 24, 48, *(width + step for width in _WIDTHS for step in (-1, 0, 1))})


@functools.lru_cache(1024)
def size_choices(lo: int, hi: int, special: tuple[int, ...] = ()) -> list[int]:
    """Sizes in order, each as often as it should be drawn. The `special` ones may be beyond `hi`."""
    spread = np.unique(np.geomspace(1, hi - lo + 1, 40).round().astype(int)) + lo - 1
    dense = range(lo, min(hi, lo + 40) + 1)
    others = [*spread.tolist(), *dense, *[*dense[3:6]] * 6, *[n for n in _ROUND if lo <= n <= hi] * 3, hi, *special * 2]
    share = max(len(others) // 8, 1)
    return sorted([*others, *[lo] * share, *[min(lo + 1, hi)] * (2 * share), *[min(lo + 2, hi)] * share], key=abs)


def fill(style: str, rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype, bounds: Bounds) -> np.ndarray:
    """An array whose elements lie within `bounds`, both included. Floats are finite."""
    if dtype.kind == "f":
        lo, hi = bounds or (-8, 8)
    elif dtype.kind == "b":
        lo, hi = bounds or (0, 1)
    else:
        limits = np.iinfo(dtype)
        lo, hi = bounds or ((limits.min, limits.max) if dtype.itemsize == 1 else (-20, 20))
        lo, hi = max(math.ceil(lo), limits.min), min(math.floor(hi), limits.max)

    def noise(extents: tuple[int, ...] = shape) -> np.ndarray:
        if dtype.kind == "f":
            return rng.uniform(lo, hi, extents) if bounds else rng.standard_normal(extents)
        # Models give negative integers a meaning less often, so only two styles have them.
        lowest = max(lo, 0) if hi >= 0 else lo
        kind: type = np.uint64 if lo >= 0 else np.int64
        return rng.integers(int(lowest), int(hi), extents, kind, endpoint=True)

    data: Any
    match style:
        case "zeros" | "ones":
            data = np.full(shape, int(style == "ones"))
        case "ramp":
            data = np.arange(math.prod(shape)).reshape(shape) % max(min(int(hi), 1 << 62) + 1, 1)
        case "bits":
            data = rng.random(shape) < rng.random()
        case "whole":
            data = rng.integers(-3, 4, shape)
        case "unit" if dtype.kind == "f":
            data = rng.random(shape)
        case "unit" | "wide" if dtype.kind != "f" and not bounds:  # as a mask is
            data = rng.random(shape) < 0.8
        case "wide" if dtype.kind == "f":
            data = noise() * 4 + rng.choice([-8, 0, 8])
        case "constant":
            data = noise(())
        case "rows":
            data = noise(shape[-1:])
        case "spike":
            data = np.full(shape, rng.choice([lo, np.clip(0, lo, hi)]), dtype)
            data.flat[rng.integers(data.size, size=1) if data.size else []] = hi
        case "edges":
            data = rng.choice(np.array([lo, hi, min(max(0, lo), hi)], dtype), shape)
        case _:
            data = noise()
    data = np.broadcast_to(data, shape)
    if dtype.kind != "f":
        data = np.maximum(data, 0) if lo >= 0 else data
        return np.array(np.clip(data.astype(dtype), *np.array([lo, hi], dtype)), dtype)
    return np.array(np.clip(data, lo, hi) if bounds else data, dtype)


def mutated(x: np.ndarray, rng: np.random.Generator, others: list[np.ndarray], bounds: Bounds) -> np.ndarray:
    """Other data for `x`: fresh, shifted, partly fresh, with rows repeated, or a threshold at an end of `others`."""
    fresh, choice = fill(rng.choice(STYLES), rng, x.shape, x.dtype, bounds), rng.random()
    data = [other for other in others if other.size > 1 and other.dtype == x.dtype and x.dtype.kind == "f"]
    if x.size == 1 and data and choice < 0.7:
        levels = np.unique(data[rng.integers(len(data))]).astype(float)
        levels = np.concatenate([levels[:1] - 1, (levels[1:] + levels[:-1]) / 2, levels[-1:] + 1])
        level = levels[rng.choice([0, 1, -2, -1])]
        return np.full(x.shape, np.clip(level, *bounds) if bounds else level, x.dtype)
    if x.dtype.kind == "f" and rng.random() < 0.25:
        shifted = fresh + rng.choice([-30, -10, -3, -1, 1, 3, 10, 30])
        return np.array(np.clip(shifted, *bounds) if bounds else shifted, x.dtype)
    if x.size <= 1 or choice < 0.3:
        return fresh
    rows = x.reshape(-1, x.shape[-1] if x.dtype.kind == "f" and x.ndim > 1 else 1).copy()
    picked = rng.permutation(len(rows))[: rng.choice([1, len(rows) // 2, len(rows) - 1, len(rows)])]
    rows[picked] = fresh.reshape(rows.shape)[picked] if choice < 0.6 else rows[rng.integers(len(rows))]
    return rows.reshape(x.shape)
