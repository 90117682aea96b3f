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
from operator import index

import numpy as np

from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.exprs import Expr
from dynvm.ir.sizes import Shape, product

# A weight under this share of the typical one is too faint to be relied on for an output's terms.
_FAINT = 2**-10
# At least so many gaps are assumed, so that no output rests on one or two terms, whose weights may happen to be small.
_FEWEST_GAPS = 4
# Every window must have this share of the mass of the patch's average window.
_FAIR_SHARE = 1 / 8
# Scales lie in this range and weights under this limit. So a mass overflows, and makes its patch uneven, long before
# anything in the transforms can.
_LEAST_SCALE = 2.0**20
_MOST_SCALE = 2.0**60
_MOST_WEIGHT = 2.0**30
# An output's terms must be this far above the numbers that underflow, which is float32's precision.
_HEADROOM = 2.0**24
# A filter with no more distinct magnitudes than this, or no more significant bits, was hardly left so by training.
_FEW_VALUES = 16
_FEW_BITS = 12
# A weight under this share of the typical one counts as all but ignored. Trained filters have few of those.
_IGNORED = 1 / 16
_MOST_IGNORED_SHARE = 1 / 3


def measure_filters(weights: np.ndarray, lanes: int) -> np.ndarray | None:
    """What `is_even` needs to know of `weights[*window, channels, filters]`; None if they suit no patch.

    That is the scale of each channel, in chunks of `lanes`, then the gaps, and then the least mass that is safe.
    """
    channels, filters = weights.shape[-2:]
    magnitudes = np.abs(weights.reshape(-1, filters).T, order="C")
    # A filter of zeros gives zeros either way.
    if not (is_used := magnitudes.any(axis=1)).all():
        magnitudes = magnitudes[is_used]
    # The comparison is negated so that NaN fails it.
    if not magnitudes.size or not magnitudes.max() < _MOST_WEIGHT or _is_hand_made(magnitudes):
        return None

    # Divide out the scales of the filters and of the channels, which leaves `v[filter, tap, channel]`.
    v = magnitudes.reshape(len(magnitudes), -1, channels)
    filter_peaks = v.max(axis=(1, 2), keepdims=True)
    v /= filter_peaks
    channel_scales = v.mean(axis=(0, 1))
    channel_scales = np.maximum(channel_scales / channel_scales.max(), _LEAST_SCALE / _MOST_SCALE)
    v /= channel_scales
    filter_means = v.mean(axis=(1, 2), keepdims=True)
    v /= filter_means

    gaps = np.maximum(1 - v / _FAINT, 0).sum(axis=(1, 2)).max()
    # With more gaps than this estimate, as a pruned filter has, hardly any patch would be even.
    most_gaps = 2 + v[0].size / 32
    if gaps > most_gaps or _is_lopsided(v):
        return None
    least_term = float(np.finfo(weights.dtype).tiny) * _HEADROOM
    least_mass = least_term * _MOST_SCALE / float(filter_peaks.min()) / float(filter_means.min())
    # The last chunk overlaps the one before, and must not count those channels again.
    overlap = np.zeros(-channels % lanes)
    chunks = np.insert(channel_scales * _MOST_SCALE, channels // lanes * lanes, overlap)
    return np.array([*chunks, max(gaps, _FEWEST_GAPS), least_mass], weights.dtype)


def _is_hand_made(magnitudes: np.ndarray) -> bool:
    """Whether some filter is of whole numbers, short fractions or a few values, whose sums are expected to be exact."""
    largest = magnitudes.max(axis=1, keepdims=True)
    # The first few weights clear nearly every trained filter, which saves sorting them all.
    suspects = _look_hand_made(magnitudes[:, : 4 * _FEW_VALUES], largest)
    return bool(_look_hand_made(magnitudes[suspects], largest[suspects]).any())


def _look_hand_made(magnitudes: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """For each filter, going by these of its weights and by the `largest` of them all."""
    ordered = np.sort(magnitudes, axis=1)
    distinct = 1 + np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], axis=1)
    _, largest_exponent = np.frexp(largest)
    shifted = np.ldexp(ordered, np.maximum(_FEW_BITS - largest_exponent, 0))
    has_few_bits = (shifted == np.rint(shifted)).all(axis=1)
    return (distinct <= _FEW_VALUES) | has_few_bits


def _is_lopsided(v: np.ndarray) -> bool:
    """Whether some filter all but ignores a tap, or much of its window. Its terms would often be near their least."""
    ignores_a_tap = v.mean(axis=2).min() < _IGNORED
    ignores_much = (v < _IGNORED).mean(axis=(1, 2)).max() > _MOST_IGNORED_SHARE
    return bool(ignores_a_tap or ignores_much)


@script
def is_even(patch: KernelTensor, window: tuple[int, ...], outputs: Shape, measures: KernelTensor, lanes: int) -> Expr:
    """Of `patch[*points, channels]`, which has so many `outputs` along each axis. One of only zeros is even too.

    Each lane finds the lightest window for its own channels. Their sum is no more than the lightest for all.
    """
    dtype = measures.dtype
    *outer_points, _, channels = patch.shape
    points = index(patch.shape[-2])
    lines = index(product(outer_points))
    windows_per_line = points - window[-1] + 1
    window_lines = window[0] if outer_points else 1
    share = _FAIR_SHARE * math.prod(window) / (lines * points)
    # Nothing is allocated inside the loop over the lanes, which would make it scalar.
    masses = allocate((points, lanes), dtype)  # of one line of pixels
    line_masses = allocate((lines, windows_per_line, lanes), dtype)  # of one line of each window
    margin = cast(0, dtype)  # by which the lightest window exceeds its fair share
    peak = cast(0, dtype)  # the largest mass of any element
    for j in vectorize(lanes):
        total = cast(0, dtype)
        largest = cast(0, dtype)
        lightest = cast(math.inf, dtype)
        for line in range(lines):
            outer = (line,) if outer_points else ()
            for n in const_range(points):
                masses[n, j] = 0
            for chunk in range(0, channels, lanes):
                channel = min(chunk, channels - lanes) + j
                magnitudes = tuple(abs(patch[*outer, n, channel]) for n in const_range(points))
                largest = exprs.op("larger", largest, _largest(magnitudes) * measures[chunk + j])
                for n in const_range(points):
                    masses[n, j] = fma(magnitudes[n], measures[chunk + j], masses[n, j])
            total += sum(masses[n, j] for n in const_range(points))
            for n in const_range(windows_per_line):
                line_masses[line, n, j] = sum(masses[n + tap, j] for tap in const_range(window[-1]))
        for line in range(product(outputs[:-1])):
            for n in range(outputs[-1]):
                mass = sum(line_masses[line + tap, n, j] for tap in const_range(window_lines))
                lightest = exprs.select(mass < lightest, mass, lightest)
        margin += lightest - total * share
        peak = exprs.op("larger", peak, largest)
    gaps = measures[-2]
    least_mass = measures[-1]
    return margin - gaps * peak > least_mass or (margin == 0 and peak == 0)


def _largest(values: tuple[Expr, ...]) -> Expr:
    """By halves, so that the comparisons need not wait for each other."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return exprs.op("larger", _largest(values[:half]), _largest(values[half:]))
