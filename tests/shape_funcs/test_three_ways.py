"""One shape function gives one answer: on symbols, as plain Python, and compiled."""

import functools
import itertools

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm import DataError, ShapeError
from dynvm.errors import ScriptError
from dynvm.hybrid.intrinsics import allocate, cast, const_range, sqrt
from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.dtypes import float64, int64
from dynvm.ir.sizes import Symbol
from dynvm.ops.primitive import FormulaOp, ScriptOp
from dynvm.shape_funcs.common import broadcast_shapes, matmul_shape, slice_span
from dynvm.shape_funcs.symbolic import NeedsDataError, Operand, evaluate
from tests.hybrid.running import machine_of, run_compiled
from tests.support import assert_same


@script
def broadcasting(v):
    return broadcast_shapes((v[0], 1, v[1]), (v[2], v[3]), (v[0], 1, 1))


@script
def multiplying(v):
    return matmul_shape((v[0], 2, v[1]), (v[2], v[3], 5))


@script
def slicing(v):
    return (slice_span(v[0], v[1], v[2], v[3])[1],)


@script
def branching(v):
    assert v[0] != 2 or v[1] > 0, f"{v[0]} needs more than {v[1]}"
    total = 0
    for k in const_range(1, 4):
        if 0 < v[k] <= 2 and not v[0] == k:
            total += v[k]
        elif v[k] == 3:
            assert v[0] < 3, f"{v[0]} is too large"
            total *= 2
    if total > 4:
        return total - 4, v[-1] or 7
    return v[0] and v[1], abs(v[2] - v[3]) // 2


@functools.cache
def storing(function):
    @script
    def body(v, out):
        for axis, size in enumerate(function(v)):
            assert size >= 0, f"the shape function gives a size of {size} for axis {axis}"
            out[axis] = size

    return body


def substituted(function, values):
    result, checks, symbols = on_symbols(function)
    at = functools.partial(sizes.substitute, values=dict(zip(symbols, values)))
    for condition, message in checks:
        if not at(condition):
            raise ShapeError(str(message.map(at)))
    return tuple(map(at, result))


@functools.cache
def on_symbols(function):
    symbols = tuple(Symbol("v", -9 if function is slicing and k else 0) for k in range(4))
    return *evaluate(function, Operand((4,), int64, lambda: symbols)), symbols


@pytest.mark.parametrize("function", [multiplying, broadcasting, slicing, branching], ids=lambda f: f.__name__)
def test_symbolic_and_plain_agree(function):
    limits = (-5, -2, -1, 0, 1, 2, 5) if function is slicing else range(4)
    for values in itertools.product(range(4), limits, limits, limits):
        try:
            expected = function(values)
        except AssertionError as failure:
            with pytest.raises(ShapeError) as caught:
                substituted(function, values)
            assert str(caught.value).split()[0] == str(failure).split()[0]
        else:
            assert substituted(function, values) == expected


@pytest.mark.parametrize(("function", "rank"), [(slicing, 1), (branching, 2), (broadcasting, 3), (multiplying, 3)])
def test_compiled_and_plain_agree(function, rank):
    limits = (-5, -1, 0, 1, 2, 5) if function is slicing else range(4)
    for values in itertools.product(range(4), limits, limits, limits):
        run = functools.partial(run_compiled, storing(function), np.array(values), np.zeros(rank, np.int64))
        try:
            expected = function(values)
        except AssertionError as failure:
            with pytest.raises(DataError, match=f"^{str(failure).split()[0]} "):
                run()
        else:
            assert tuple(run()) == expected


@given(st.lists(st.lists(st.sampled_from([0, 1, 1, 2]), max_size=3).map(tuple), max_size=3))
def test_broadcasting_is_numpys(shapes):
    try:
        expected = np.broadcast_shapes(*shapes)
    except ValueError:
        with pytest.raises(ShapeError, match=r"cannot be broadcast: [02] versus [02]"):
            evaluate(broadcast_shapes, *shapes)
    else:
        assert evaluate(broadcast_shapes, *shapes) == (expected, [])


def test_slices_are_pythons():
    # Going backward, a start before the beginning is clamped to it, as in ONNX; Python gives nothing there.
    for size, start, stop, step in itertools.product(range(5), range(-6, 7), range(-6, 7), (-3, -1, 1, 2)):
        if step > 0 or start >= -size:
            first, length = slice_span(size, start, stop, step)
            assert range(first, first + length * step, step) == range(size)[start:stop:step]


def test_a_rank_cannot_depend_on_a_size():
    @script
    def squeezed(n):
        return () if n == 1 else (n,)

    with pytest.raises(ShapeError, match="the rank of the result depends on sizes"):
        evaluate(squeezed, Symbol("n"))


def test_an_operand_is_indexed_as_an_array_is():
    @script
    def pick(x, index):
        return x[index]

    table = Operand((2, 3), int64, lambda: tuple(range(6)))
    for index in itertools.product(range(-2, 2), range(-3, 3)):
        assert evaluate(pick, table, index)[0] == np.arange(6).reshape(2, 3)[index]
    with pytest.raises(ScriptError, match=r"index \[0, 3\] is out of range for shape \[2, 3\]"):
        evaluate(pick, table, (0, 3))
    with pytest.raises(NeedsDataError):
        evaluate(pick, table, (0, Symbol("n")))


@attrs.frozen
class Repeat(ScriptOp):
    """Each element, as often as its count says."""

    @script
    def shape(self, x, counts):
        assert x.size == counts.size, f"{x.size} elements but {counts.size} counts"
        total = 0
        for i in range(counts.size):
            assert counts[i] >= 0, f"count {i} is {counts[i]}"
            total += counts[i]
        return (total,)

    @script
    def kernel(self, x, counts, out):
        slot = 0
        for i in range(x.size):
            for _ in range(counts[i]):
                out[slot] = x[i]
                slot += 1


@functools.cache
def repeat(length=None):
    return machine_of(Repeat(), (np.float32, (length,)), (np.int64, (length,)))


@given(st.lists(st.integers(0, 9), max_size=9))
def test_a_shape_function_can_scan_data(counts):
    x, counts = np.arange(len(counts), dtype=np.float32), np.array(counts, np.int64)
    assert_same(repeat()(x, counts), np.repeat(x, counts))
    assert Repeat().shape(x, counts) == (counts.sum(),)


def test_the_same_function_is_symbolic_when_its_operand_is_small():
    assert_same(repeat(3)([1, 2, 3], [2, 0, 1]), np.array([1, 1, 3], np.float32))
    with pytest.raises(ShapeError, match="count 1 is -2"):
        repeat(3)([1, 2, 3], [2, -2, 1])


@pytest.mark.parametrize(("counts", "problem"), [([1], "2 elements but 1 counts"), ([1, -2], "count 1 is -2")])
def test_a_scan_reports_its_failed_assert(counts, problem):
    with pytest.raises((ShapeError, DataError), match=problem):
        repeat()([1, 2], counts)


@script
def needs_scratch(x):
    seen, count = allocate((x.size,), int64), 0
    for i in range(x.size):
        seen[i] = 1 if x[i] > 0 else 0
    for i in range(x.size):
        count += seen[i]
    return (count,)


@script
def needs_floats(x):
    return (int(sqrt(cast(x.size, float64))), 2)


@script
def goes_negative(x):
    return (int(x[0]), int(x[0]))


@attrs.frozen
class Ones(FormulaOp):
    rule: object

    @script
    def shape(self, x):
        return self.rule(x)

    def compute(self, out, x):
        return lambda *index: 1


@pytest.mark.parametrize("rule", [needs_scratch, needs_floats], ids=lambda rule: rule.__name__)
def test_what_symbols_cannot_do_is_compiled(rule):
    vm = machine_of(Ones(rule), (np.float32, (None,)))
    for n in 0, 3, 10:
        x = np.arange(n, dtype=np.float32)
        assert_same(vm(x), np.ones(rule(x), np.float32))


def test_a_scanned_size_cannot_be_negative():
    with pytest.raises(DataError, match="gives a size of -3 for axis 0"):
        machine_of(Ones(goes_negative), (np.float32, (None,)))([-3.0])
