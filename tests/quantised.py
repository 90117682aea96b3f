"""Quantised arithmetic in NumPy, for the tests to compare with."""

import os

import numpy as np
import pytest

from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.pipeline import optimise, passes
from dynvm.compiler.raising.quantised import raise_integer_products
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.graph import all_nodes
from dynvm.targets.cpu.target import CpuTarget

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


def operators_after_raising(proto):
    """The class of each node, in order, before any target has its say."""
    steps = passes(CpuTarget())
    shared = [*steps[: steps.index(raise_integer_products) + 1], remove_dead_code]
    return [type(node.op).__name__ for node in all_nodes(optimise(import_onnx(proto), shared).body)]


def in_integers(proto):
    """How many products and convolutions the model has, if all are in integers, and else 0."""
    names = operators_after_raising(proto)
    return 0 if {"MatMul", "Conv"} & set(names) else names.count("ByteMatMul") + names.count("ByteConv")
