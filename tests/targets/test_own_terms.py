"""A convolution's result depends only on its own terms, whichever algorithm computes it."""

import functools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import dynvm
from tests.ops.test_convolution import convolution
from tests.support import launches, machine, noise

CHANNELS = 29  # the last vector of which overlaps the one before
WINDOWS = [(3, 3), (5,)]


def by_hand(x, w):
    rank = x.ndim - 2
    padded = np.pad(np.float64(x), [(0, 0), (0, 0), *[(1, 1)] * rank])
    windows = sliding_window_view(padded, w.shape[2:], range(2, x.ndim))
    with np.errstate(invalid="ignore"):
        return np.moveaxis(np.tensordot(windows, np.float64(w), ([1, *range(-rank, 0)], range(1, w.ndim))), -1, 1)


def padded_convolution(w):
    return convolution("Conv", w.ndim - 2, w, pads=[1, 1] * (w.ndim - 2))


@functools.cache
def trained(window):
    """Half of the filters are positive, and one channel hardly counts."""
    w = noise(32, CHANNELS, *window)
    w[::2] = np.abs(w[::2])
    w[:, 3] *= 1e-9
    vm = machine(padded_convolution(w))
    assert any("winograd" in kernel.title for kernel in vm._program.kernels)
    return w, vm


def images(window):
    shape = (2, CHANNELS, *([22, 19] if len(window) == 2 else [150]))
    x, rng = np.abs(noise(*shape)), np.random.default_rng(0)
    yield "noise", noise(*shape)
    for outlier in 1e3, 1e5, 1e9, 3e37, np.inf, np.nan:
        for channel in 3, 5, CHANNELS - 1:
            spoilt = x.copy()
            spoilt[0, channel].flat[[0, 77]] = outlier
            yield f"{outlier} in channel {channel}", spoilt
    holes = np.arange(shape[-1]) % 13 < 6
    for depth in 0, 1e-6, 1e-3:
        yield f"holes of {depth}", np.where(holes, x * depth, x)
    masked = np.where(holes, 0, x)
    masked[:, 3] = 1e3
    yield "holes, but for the channel that hardly counts", masked
    for share in 0.003, 0.03, 0.3:
        yield f"{share} of the elements", x * (rng.random(shape) < share)
    yield "zeros", 0 * x


@pytest.mark.parametrize("window", WINDOWS)
def test_an_error_is_a_few_roundings_of_the_terms(window):
    w, vm = trained(window)
    for name, x in images(window):
        actual, expected, terms = vm(x), by_hand(x, w), by_hand(np.abs(x), np.abs(w))
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite], name)
        assert (np.abs(actual[finite] - expected[finite]) <= 1e-5 * terms[finite]).all(), name


@pytest.mark.parametrize("window", WINDOWS)
def test_terms_that_underflow_have_no_negative_sum(window):
    _, vm = trained(window)
    x = np.abs(next(images(window))[1]) * np.float32(1e-45)
    assert (vm(x)[:, ::2] >= 0).all()


@pytest.mark.parametrize("window", WINDOWS)
def test_even_patches_keep_the_faster_algorithm(window):
    """It shows in the last bits, which depend on where in its patch an output lies."""
    _, vm = trained(window)
    x = np.maximum(next(images(window))[1], 0)
    assert (vm(x)[..., 3:-2] != vm(x[..., 1:])[..., 2:-2]).mean() > 0.5


def hand_made():
    w, rng = noise(24, 24, 3, 3), np.random.default_rng(0)
    one_whole, one_blind = w.copy(), w.copy()
    one_whole[7] = rng.integers(1, 100, w.shape[1:])
    one_blind[7, :, 0, 0] *= 1e-3
    return {
        "one filter of whole numbers": one_whole,
        "one filter that all but ignores a tap": one_blind,
        "short fractions": np.float32(rng.integers(1, 256, w.shape) / 256),
        "a box": np.full_like(w, 1 / 9),
        "pruned": w * (rng.random(w.shape) < 0.5),
        "nearly the identity": w * 1e-5
        + np.pad(np.eye(24, dtype=np.float32)[..., None, None], [(0, 0)] * 2 + [(1, 1)] * 2),
        "infinite": np.where(w > 3, np.inf, w),
        "zeros": 0 * w,
    }


@pytest.mark.parametrize("kind", hand_made())
def test_filters_that_are_never_safe(kind):
    assert not any("winograd" in title for title in launches(dynvm.compile(padded_convolution(hand_made()[kind]))))


def test_small_integers_add_exactly():
    w, x = np.rint(noise(24, 24, 3, 3) * 20), np.rint(noise(1, 24, 12, 13) * 20)
    np.testing.assert_array_equal(machine(padded_convolution(w))(x), by_hand(x, w))
