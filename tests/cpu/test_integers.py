"""Integer operations at their extremes, against Python's integers."""

import itertools
import math

import numpy as np
import pytest

from dynvm.hybrid.intrinsics import cast, vectorize
from dynvm.hybrid.script import script
from dynvm.ir import dtypes
from dynvm.ir.exprs import op
from tests.cpu.targets import TARGETS
from tests.hybrid.running import run_compiled

INTEGERS = [dtype for dtype in dtypes.ALL if dtype.is_integer]


def extremes(dtype):
    info = np.iinfo(dtype.numpy)
    wanted = {info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 7, info.bits - 1, info.bits, info.max - 1, info.max}
    return sorted(value for value in wanted if value >= info.min)


def wrapped(values, dtype):
    return np.array([value % (1 << 64) for value in values], np.uint64).astype(dtype.numpy).tolist()


def toward_zero(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else 0


# Division by zero gives 0, and a shift takes its count modulo the width.
OPERATIONS = {
    "div": lambda a, b, bits: toward_zero(a, b),
    "rem": lambda a, b, bits: a - b * toward_zero(a, b),
    "floordiv": lambda a, b, bits: a // b if b else 0,
    "mod": lambda a, b, bits: a % b if b else a,
    "shl": lambda a, b, bits: a << b % bits,
    "shr": lambda a, b, bits: a >> b % bits,
    "mul": lambda a, b, bits: a * b,
    "min": lambda a, b, bits: min(a, b),
    "lt": lambda a, b, bits: int(a < b),
}


@script
def operate_serially(a, b, out):
    for i in range(a.size):
        for row, name in enumerate(OPERATIONS):
            out[row, i] = op(name, a[i], b[i])


@script
def operate_in_lanes(a, b, out):
    for i in vectorize(a.size):
        for row, name in enumerate(OPERATIONS):
            out[row, i] = op(name, a[i], b[i])


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint8, dtypes.int32, dtypes.int64, dtypes.uint64], ids=str)
@pytest.mark.parametrize("body", [operate_serially, operate_in_lanes], ids=lambda body: body.__name__)
def test_arithmetic_wraps_and_never_traps(body, dtype):
    pairs = list(itertools.product(extremes(dtype), repeat=2))
    a, b = np.array(pairs, dtype.numpy).T
    out = np.zeros((len(OPERATIONS), len(pairs)), dtype.numpy)
    actual = run_compiled(body, a, b, out, target=TARGETS.get("avx2"))
    for row, (name, exact) in zip(actual, OPERATIONS.items()):
        assert row.tolist() == wrapped([exact(*pair, dtype.bits) for pair in pairs], dtype), name


@script
def convert(x, out):
    for i in vectorize(x.size):
        for row, dtype in enumerate(INTEGERS):
            out[row, i] = cast(cast(x[i], dtype), out.dtype)
        out[-1, i] = cast(x[i], dtypes.bool_)


def converted(x):
    *rows, truth = run_compiled(convert, x, np.zeros((len(INTEGERS) + 1, x.size), np.int64))
    assert truth.tolist() == (x != 0).tolist()
    return [(dtype, row.astype(dtype.numpy).tolist()) for dtype, row in zip(INTEGERS, rows)]


@pytest.mark.parametrize("source", [dtypes.int8, dtypes.uint16, dtypes.int64, dtypes.uint64], ids=str)
def test_casts_between_integers_wrap(source):
    for dtype, row in converted(np.array(extremes(source), source.numpy)):
        assert row == wrapped(extremes(source), dtype) == [dtype.convert(value) for value in extremes(source)]


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_casts_from_floats_truncate_and_saturate(source):
    magnitudes = [0.0, 0.99, 1.5, 127.9, 128, 256, 65536.5, 2.0**31, 2.0**32, 2.0**63, 2.0**64, math.inf]
    x = np.array([math.nan, *magnitudes, *(-m for m in magnitudes)], source)
    for dtype, row in converted(x):
        info = np.iinfo(dtype.numpy)
        assert row == [0, *(int(min(max(value, info.min), info.max)) for value in x[1:].tolist())]
