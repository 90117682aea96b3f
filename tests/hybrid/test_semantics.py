"""A script means the same compiled as it does as plain Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm import DataError
from dynvm.hybrid.intrinsics import (
    allocate,
    cast,
    const_range,
    leading_zeros,
    parallel,
    popcount,
    prefetch,
    trailing_zeros,
    vectorize,
)
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int32, int64, uint8
from tests.hybrid.running import run_compiled, run_plain
from tests.support import assert_same, noise, sizes

SPARE = 8  # `out` is this much longer than `x`
SCRIPTS = []


def case(function):
    SCRIPTS.append(script(function))
    return SCRIPTS[-1]


@case
def ranges(x, out):
    for i in range(x.size - 1, -1, -3):
        out[i] = x[i] + i
    for i in range(2, x.size, 5):
        out[i] -= 1
    for i in range(x.size):
        for j in range(x[i], 3, 2 if i % 2 else -2):
            out[-1] += j


@case
def range_between_narrow_unsigned_limits(x, out):
    for i in range(1, x.size):
        for _ in range(cast(x[i - 1] & 15, uint8), cast(x[i] & 15, uint8)):
            out[i] += 1


@case
def while_break_continue(x, out):
    for i in range(x.size):
        if x[i] <= 0:
            continue
        value, steps = x[i], 0
        while value != 1:
            value = value // 2 if value % 2 == 0 else 3 * value + 1
            steps += 1
            if steps == 12:
                break
        out[i] = steps
        if x[i] == 19:
            break


@case
def branches_merge(x, out):
    total = 0
    for i in range(x.size):
        a, b = x[i], 1
        if a > 5:
            a, b = b, a
        elif -3 < a <= 2:
            b = total
            total += 1
        else:
            a = -a
        out[i] = 100 * a + b
    out[-1] = total


@script
def _sign_and_size(value, limit=10):
    if value < 0:
        return -1, min(-value, limit)
    if value == 0:
        return 0, 0
    return 1, min(value, limit)


@case
def helpers_return_early(x, out):
    for i in range(x.size):
        sign, size = _sign_and_size(x[i], limit=7)
        out[i] = sign * 100 + size + _sign_and_size(i - 3)[1]


@case
def tuples_and_unrolling(x, out):
    a, b = 0, 1
    for i in range(x.size):
        a, b = b, (a + b + x[i]) % 1000
        first, *middle, last = tuple(x[i] * k for k in const_range(1, 6) if k != 3)
        for k in const_range(len(middle)):
            out[i] += middle[k] << k
        out[i] += first - last + a + int((a, 1) == (b, 1)) + int(x[i] in (1, 2, a)) + int(any(m > 9 for m in middle))


@case
def and_or_give_an_operand(x, out):
    for i in range(1, x.size):
        out[i] = (x[i] % 3 or x[i - 1] % 2 or 50) + 100 * (x[i] % 2 and x[i - 1]) + (x.size % 4 or 9)


@case
def and_or_do_not_evaluate_the_rest(x, out):
    for i in range(x.size):
        if (x[i] > 0 and _bump(out) % 2) or not (x[i] < -10 or _bump(out) % 3):
            out[i] = 1


@script
def _bump(out):
    out[-1] += 1
    return out[-1]


@case
def operands_are_read_left_to_right(x, out):
    for i in range(x.size):
        out[i] = out[-1] + 10 * _bump(out) + max(out[-1], -_bump(out)) + int(out[-1] < _bump(out))
    out[-1] += _bump(out)
    out[_bump(out) % 2] += 5


@case
def chained_assignment_evaluates_once(x, out):
    count = 0
    for i in range(x.size):
        count = out[i] = count + x[i]


@case
def python_numbers_convert_as_in_python(x, out):
    out[0] = int(2.75) + int(True) + x.size // -3 + -x.size % 5


@case
def parallel_rows(x, out):
    for i in parallel(x.size, cost=100_000):
        total = 0
        for j in vectorize(i + 1):
            total += x[j] * (i - j)
        out[i] = total


@case
def vector_reductions(x, out):
    total, low, high, bits, flags = 7, 100, -100, 0, 0
    for i in vectorize(x.size):
        total += x[i]
        low, high = min(low, x[i] + 50), max(x[i] - 50, high)
        if x[i] > 0:
            bits ^= x[i] << 3
    for i in vectorize(min(x.size, 62)):
        flags |= int(x[i] > 0) << i
    out[0], out[1], out[2], out[3], out[4] = total, low, high, bits, flags


@case
def vector_branches_and_tails(x, out):
    for i in vectorize(1, x.size - 2):
        value = x[x.size - i]
        if value > 3:
            value = x[i - 1] if i % 3 else 5
        elif value < -3:
            for k in range(3):
                value += k
        out[i] = value


@case
def final_if_compacts(x, out):
    count = 0
    for i in vectorize(x.size):
        value = x[i] * 2
        if value > 0:
            out[count] = value + i
            count += 1
    out[-1] = count


@case
def final_if_builds_a_histogram(x, out):
    for i in vectorize(x.size):
        if x[i] > 0:
            out[x[i] % 4] += 1


@case
def final_if_that_is_decided_at_compile_time(x, out):
    for i in vectorize(x.size):
        if x.ndim == 1:
            out[x[i] % 4] += 1


@case
def final_if_that_assigns_an_earlier_name(x, out):
    for i in vectorize(x.size):
        value = x[i]
        if value > 0:
            value %= 4
            out[value] += 1


@case
def final_if_changes_its_own_condition(x, out):
    for i in vectorize(x.size):
        if x[i] > out[0]:
            out[0] = x[i]


@case
def vector_loop_with_a_carried_variable_stays_serial(x, out):
    total = 0
    for i in vectorize(x.size):
        total += x[i]
        out[i] = total


@case
def scratch(x, out):
    for i in range(x.size):
        table, pair = allocate((i + 1, 9), int64), allocate((2,), int32)
        for j in range(i + 1):
            prefetch(x, j + 1000)
            table[j][8] = x[j]
        pair[0], pair[1] = cast(table[i // 2, -1], int32), 3
        for half in pair:
            out[i] += half


@case
def bit_counts(x, out):
    for i in range(x.size):
        out[i] = popcount(x[i]) + 100 * trailing_zeros(x[i]) + 10_000 * leading_zeros(cast(x[i], int32))


@pytest.mark.parametrize("body", SCRIPTS, ids=lambda body: body.__name__)
@given(n=sizes, seed=st.integers(0, 9))
def test_compiled_agrees_with_python(body, n, seed):
    x, out = noise(n, dtype=np.int64, seed=seed), np.zeros(n + SPARE, np.int64)
    assert_same(run_compiled(body, x, out), run_plain(body, x, out))


@script
def weigh(x, out):
    flat = x.reshape(x.size)
    for i in vectorize(x.size):
        out[i] = flat[i] * 2 + x.ndim


@pytest.mark.parametrize("shape", [(), (5,), (2, 0, 3), (3, 2, 7)])
@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_a_script_is_generic_in_rank_and_dtype(shape, dtype):
    x = noise(*shape, dtype=dtype)
    assert_same(run_compiled(weigh, x, np.zeros(x.size, dtype)), x.ravel() * 2 + x.ndim)


@script
def _check(x, i):
    assert x[i] >= 0, f"element {i} of {x.shape} is {x[i]}"


@script
def checks_serially(x, out):
    for i in range(x.size):
        _check(x, i)


@script
def checks_in_lanes(x, out):
    for i in vectorize(x.size):
        _check(x, i)


@script
def checks_in_threads(x, out):
    for i in parallel(x.size, cost=100_000):
        _check(x, i)


@pytest.mark.parametrize("body", [checks_serially, checks_in_lanes, checks_in_threads], ids=lambda body: body.__name__)
@pytest.mark.parametrize("bad", [0, 21, 36])
def test_a_failed_assert_shows_its_values(body, bad):
    x = np.ones(37, np.int64)
    assert_same(run_compiled(body, x, x), x)
    x[bad] = -4
    with pytest.raises(DataError, match=rf"element {bad} of \[37\] is -4"):
        run_compiled(body, x, x)
