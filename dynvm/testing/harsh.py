"""Floats that show up arithmetic which is right only on the whole: a shortcut that leaks, overflows or drifts."""

import ml_dtypes
import numpy as np

STYLES = ("holes", "counts", "huge", "non-finite", "large", "mask", "negative", "level")
_HALF_LIMIT = 65504


def harsh(style: str, rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    data = np.asarray(rng.standard_normal(shape))
    one = rng.integers(max(data.size, 1), size=min(data.size, 1))
    match style:
        case "holes":
            data = _with_hole(np.abs(data) if rng.random() < 0.5 else data, rng)
        case "counts":
            data = _with_hole(np.asarray(rng.integers(0, rng.choice([2, 10]), shape)), rng)
        case "huge":
            data.flat[one] = rng.choice([-1, 1]) * min(rng.choice([1e6, 1e9, 1e18]), float(ml_dtypes.finfo(dtype).max))
        case "non-finite":
            data.flat[one] = rng.choice([np.inf, -np.inf, np.nan])
        case "large":  # whose squares, or sums, are beyond float16
            data = np.clip(data * rng.choice([500, 30000]), -_HALF_LIMIT, _HALF_LIMIT)
        case "mask":
            data = np.where(data < rng.choice([0, 9]), -_HALF_LIMIT, 0)
        case "negative":
            data = -8 * np.abs(data)
        case "level":  # every rounding of a running sum then errs the same way
            data = 0.7 + data / 1000
    return np.asarray(data).astype(dtype)


def _with_hole(data: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Zeros in a slab across one axis, which is most often the last."""
    if data.ndim:
        along = np.moveaxis(data, -1 if rng.random() < 0.6 else rng.integers(data.ndim), 0)
        start = rng.integers(len(along) // 2 + 1)
        along[start : start + len(along) // 2 + 1] = 0
    return data
