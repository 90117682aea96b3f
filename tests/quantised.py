"""Quantised arithmetic in NumPy, for the tests to compare with."""

import os

import numpy as np
import pytest

long = pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make conformance` runs it")


def levels(*shape, dtype="uint8", seed=0):
    """Random integers over the whole range of `dtype`."""
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def floats_of(q, scale, zero):
    return (q.astype(np.int64) - zero) * np.asarray(scale, np.float64)


def levels_of(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale).astype(np.float64) + zero, limits.min, limits.max).astype(zero.dtype)


def sums_of(a, a_zero, b, b_zero):
    return (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)


def assert_within_a_step(actual, expected, share=0.02):
    """No level is more than one step off, and at most this `share` of them, or one, is off at all."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    steps = np.abs(actual.astype(np.int64) - expected)
    assert steps.max(initial=0) <= 1
    assert steps.sum() <= max(share * steps.size, 1)
