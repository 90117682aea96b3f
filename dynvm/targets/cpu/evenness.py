"""Decides where Winograd's algorithm may stand in for a convolution: for which filters, and for which patches.

The algorithm mixes a whole patch of the image into each of its outputs, and cancels what does not belong there only up
to rounding. That is harmless if every output's own terms are about as large as anything in the patch.

Write the size of a weight as `scale of its channel * scale of its filter * v`, so that `v` is about 1, and call
`|x| * scale of its channel` the *mass* of an element. For one filter, the error is then a few roundings of the patch's
mass. An output's own terms are at least `_FAINT * (its window's mass - gaps * the largest mass)`, where `gaps` counts
the filter's weights with `v` under `_FAINT`, each by how far under it is: at worst, the largest elements meet those. A
patch is *even* if that difference is a fair share of the patch's mass for every window. So a patch with an empty or a
faint window is not, nor is one that a few elements dominate, or that holds an infinity or NaN.
"""

import math
from typing import Any

import numpy as np

from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma, vectorize
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.sizes import product

_FAINT = 2**-10
_FEWEST_GAPS = 4  # so that no output rests on one or two terms, whose weights may happen to be small
_SHARE = 1 / 8  # of the mass of the patch's average window
# A mass overflows, and so makes its patch uneven, long before anything in the transforms can.
_LEAST_SCALE, _MOST_SCALE, _MOST_WEIGHT = 2.0**20, 2.0**60, 2.0**30
_HEADROOM = 2.0**24  # between an output's terms and the numbers that underflow
_FEW_VALUES, _FEW_BITS = 16, 12


def measure_filters(weights: np.ndarray, lanes: int) -> np.ndarray | None:
    """What `is_even` needs to know of `weights[*window, channels, filters]`; None if they suit no patch.

    That is the scale of each channel, in chunks of `lanes`, then the gaps, and then the least mass that is safe.
    """
    *_, channels, filters = weights.shape
    sizes = np.abs(weights.reshape(-1, filters).T, order="C")
    sizes = sizes[sizes.any(axis=1)]  # a filter of zeros gives zeros either way
    if not sizes.size or not sizes.max() < _MOST_WEIGHT or _is_hand_made(sizes):
        return None
    sizes = sizes.reshape(len(sizes), -1, channels)
    peaks = sizes.max(axis=(1, 2), keepdims=True)
    sizes /= peaks
    scales = sizes.mean(axis=(0, 1))
    scales = np.maximum(scales / scales.max(), _LEAST_SCALE / _MOST_SCALE)
    sizes /= scales
    means = sizes.mean(axis=(1, 2), keepdims=True)
    sizes /= means
    gaps = np.maximum(1 - sizes / _FAINT, 0).sum(axis=(1, 2)).max()
    if gaps > 2 + sizes[0].size / 32 or _is_lopsided(sizes):
        return None
    least = float(np.finfo(weights.dtype).tiny) * _HEADROOM * _MOST_SCALE / float(peaks.min()) / float(means.min())
    # The last chunk overlaps the one before, and must not count those channels again.
    chunks = np.insert(scales * _MOST_SCALE, channels // lanes * lanes, np.zeros(-channels % lanes))
    return np.array([*chunks, max(gaps, _FEWEST_GAPS), least], weights.dtype)


def _is_hand_made(sizes: np.ndarray) -> bool:
    """Whether some filter is of whole numbers, short fractions or a few values, whose sums are expected to be exact."""
    ordered = np.sort(sizes, axis=1)
    distinct = 1 + np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], axis=1)
    steps = np.ldexp(ordered, np.maximum(_FEW_BITS - np.frexp(ordered[:, -1:])[1], 0))
    return bool(((distinct <= _FEW_VALUES) | (steps == np.rint(steps)).all(axis=1)).any())


def _is_lopsided(sizes: np.ndarray) -> bool:
    """Whether some filter all but ignores a tap, or much of its window. Its terms would often be near their least."""
    return bool(sizes.mean(axis=2).min() < 1 / 16 or (sizes < 1 / 16).mean(axis=(1, 2)).max() > 1 / 3)


@script
def is_even(patch: Any, window: Any, outputs: Any, measures: Any, lanes: int) -> Any:
    """Of `patch[*points, channels]`, which has so many `outputs` along each axis. One of only zeros is even too.

    Each lane finds the lightest window for its own channels. Their sum is no more than the lightest for all.
    """
    *above, points, channels = patch.shape
    lines, across, dtype = product(above), points - window[-1] + 1, measures.dtype
    share = _SHARE * math.prod(window) / (math.prod(above) * points)
    masses = allocate((points, lanes), dtype)  # of one line of pixels
    line_masses = allocate((lines, across, lanes), dtype)  # of one line of each window
    # Nothing is allocated inside the loop over the lanes, which would make it scalar.
    margin, peak = cast(0, dtype), cast(0, dtype)
    for j in vectorize(lanes):
        total, largest, lightest = cast(0, dtype), cast(0, dtype), cast(math.inf, dtype)
        for line in range(lines):
            at = (line,) if above else ()
            for n in const_range(points):
                masses[n, j] = 0
            for chunk in range(0, channels, lanes):
                sizes = tuple(abs(patch[*at, n, min(chunk, channels - lanes) + j]) for n in const_range(points))
                largest = exprs.op("larger", largest, _largest(sizes) * measures[chunk + j])
                for n in const_range(points):
                    masses[n, j] = fma(sizes[n], measures[chunk + j], masses[n, j])
            total += sum(masses[n, j] for n in const_range(points))
            for n in const_range(across):
                line_masses[line, n, j] = sum(masses[n + tap, j] for tap in const_range(window[-1]))
        for line in range(product(outputs[:-1])):
            for n in range(outputs[-1]):
                mass = sum(line_masses[line + tap, n, j] for tap in const_range(window[0] if above else 1))
                lightest = exprs.select(mass < lightest, mass, lightest)
        margin += lightest - total * share
        peak = exprs.op("larger", peak, largest)
    gaps, least = measures[measures.size - 2], measures[measures.size - 1]
    return margin - gaps * peak > least or (margin == 0 and peak == 0)


def _largest(values: tuple[Any, ...]) -> Any:
    half = len(values) // 2
    return exprs.op("larger", _largest(values[:half]), _largest(values[half:])) if half else values[0]
