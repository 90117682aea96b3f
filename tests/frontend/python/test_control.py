from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynvm
from dynvm import lang as dv
from tests.frontend.python.models import machine, refused
from tests.support import assert_same, noise, sizes, small_sizes

n = dv.dim("n")


@dv.function
def either(x: dv.float32[n], k: int):
    picked = dv.cond(x.sum() > 0, lambda: {"y": x[x > 0], "k": k + 1}, lambda: {"k": x.size, "y": dv.tile(x, 2)})
    scale = dv.cond(k % 2 == 0, lambda: 2, lambda: x.sum())
    return picked["y"] * scale, picked["k"]


@given(size=sizes, k=small_sizes)
def test_branches_differ_in_size_and_mix_numbers_with_arrays(size, k):
    x = noise(size, seed=k)
    y, count = (x[x > 0], k + 1) if x.sum() > 0 else (np.tile(x, 2), size)
    found = machine(either)(x, k)
    assert_same(found[0], y * (2 if k % 2 == 0 else x.sum()))
    assert found[1] == count and type(found[1]) is int


@dv.function
def running(x: dv.float32[n, 3]):
    def step(i, state):
        rows, total, seen = state
        last = dv.cond(i > 0, lambda: rows[-1], lambda: dv.zeros(3, dv.float32))  # no row at first
        kept = dv.cond(x[i, 0] > 0, lambda: seen + [x[: i + 1]], lambda: seen)
        return dv.concatenate([rows, (last + x[i])[None]]), total + x[i].sum(), kept

    return dv.for_loop(n, step, (dv.zeros((0, 3), dv.float32), 0, []))


@given(size=sizes)
def test_state_grows_and_a_number_becomes_what_it_meets(size):
    x = noise(size, 3)
    assert_same(machine(running)(x), [x.cumsum(0), x.sum(), [x[: i + 1] for i in range(size) if x[i, 0] > 0]], 1e-4)


@dv.function
def collatz(start: int):
    def step(state):
        value, steps = state
        return dv.cond(value % 2 == 0, lambda: value // 2, lambda: 3 * value + 1), steps + 1

    return dv.while_loop(lambda state: state[0] > 1, step, (start, 0))[1]


def test_integers_stay_in_registers():
    assert [machine(collatz)(start) for start in (-3, 1, 6, 27)] == [0, 0, 8, 111]
    assert not dynvm.bytecode.executable.program_of(dynvm.compile(collatz)).kernels
    with pytest.raises(dynvm.ShapeError, match=r"overflows"):
        machine(collatz)(2**62 + 1)


@dv.function
def sieve(limit: int):
    def step(state):
        primes, rest = state
        return primes + [rest[0].item()], rest[rest % rest[0] != 0]

    return dv.while_loop(lambda state: state[1].size > 0, step, ([], dv.arange(2, limit)))[0]


@given(limit=st.integers(0, 60))
def test_a_loop_runs_until_its_data_is_gone(limit):
    assert machine(sieve)(limit) == [p for p in range(2, limit) if all(p % q for q in range(2, p))]


@dv.function
def edited(items: list[dv.float32[None]], at: int):
    both = [items[at] * 2] + items.without(at).inserted(0, items[-1][:1]) + items
    return both, dv.concatenate(both), both.length


@given(lengths=st.lists(small_sizes, min_size=1, max_size=4), data=st.data())
def test_lists_are_read_changed_and_joined(lengths, data):
    items, at = [noise(length) for length in lengths], data.draw(st.integers(-len(lengths), len(lengths) - 1))
    rest = [item for position, item in enumerate(items) if position != at % len(items)]
    both = [items[at] * 2, items[-1][:1], *rest, *items]
    assert_same(machine(edited)(items, at), [both, np.concatenate(both), len(both)])


def test_a_position_out_of_range_names_its_line():
    with pytest.raises(
        dynvm.ShapeError, match=r"position 1 is out of range.*\n  at test_control.py, line \d+: both = "
    ):
        machine(edited)([noise(2)], 1)


def test_a_list_grows_in_place_inside_branches_and_inner_loops():
    @dv.function
    def evens(count: int):
        def inner(i, items):
            return dv.cond(i % 2 == 0, lambda: items + [i], lambda: items)

        return dv.for_loop(count, lambda _, items: dv.for_loop(2, inner, items), []).length

    assert machine(evens)(1_000_000) == 1_000_000  # copying the list each time would take hours


def test_a_check_that_cannot_hold_rules_out_its_branch():
    @dv.function
    def first(x: dv.float32[n]):
        return dv.cond(n > 0, lambda: x[0], lambda: dv.check(False, "there is no first"))

    assert machine(first)(noise(2)) == noise(2)[0]
    with pytest.raises(dynvm.ShapeError, match=r"there is no first\n  at test_control.py"):
        machine(first)(noise(0))


Up, Down = namedtuple("Up", "low high"), namedtuple("Down", "high low")


def single(items):
    match items:
        case [item]:
            return item
    return 0


def escapes(x):
    kept = []
    dv.for_loop(3, lambda i, y: kept.append(y + 1) or y, x)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "Python cannot branch on an array"),
        (lambda x: x if n > 2 else -x, "Python cannot branch on n"),
        (lambda x: dv.cond(n > 2, x, x), "`then` must be a function"),
        (lambda x: dv.cond(n > 2, lambda: x, lambda: (x, x)), r"one is float32 and the other \(float32, float32\)"),
        (lambda x: dv.cond(n > 2, lambda: x, lambda: x.sum()), r"branches differ in rank: \[n\] and \[\]"),
        (lambda x: dv.cond(n > 2, lambda: x, lambda: x > 0), "differ in dtype: float32 and bool"),
        (lambda x: dv.cond(n > 2, lambda: x, lambda: [x]), r"float32\[\?\] in one place and sequence of"),
        (lambda x: dv.cond(n > 2, lambda: x, lambda: dv.ones(2) + dv.ones(3)), "broadcast"),
        (lambda x: dv.for_loop(n, lambda i, y: y[None], x), "iteration differ in rank"),
        (lambda x: dv.for_loop(n, lambda i, y: None, x), "every path must return a value"),
        (lambda x: dv.for_loop(n, lambda i, y: dv.cond(i > 0, lambda: y @ dv.ones(()), lambda: y), x), "matmul"),
        (lambda x: dv.for_loop(n, lambda i, y: y.append(x), []), "cannot be changed in place"),
        (lambda x: [y * 2 for y in dv.for_loop(n, lambda i, y: y + [x], [])], "cannot count, test or iterate"),
        (lambda x: dv.for_loop(n, lambda i, y: y, "text"), "'text' cannot be a run-time value"),
        (lambda x: dv.for_loop(n, lambda i, y: y + [x], []) == [], "lists cannot be compared"),
        (lambda x: dv.for_loop(n, lambda i, y: y + [x], [])[1:], "cannot be sliced"),
        (lambda x: dv.cond(n > 2, lambda: Up(x, -x), lambda: Down(-x, x)), r"one is Up\(low"),
        (escapes, "belongs to a branch, loop or function that has ended"),
    ],
)
def test_mistakes_point_at_their_line(body, message):
    @dv.function
    def model(x: dv.float32[n]):
        return body(x)

    line = refused(model, message)
    assert line.startswith("(lambda x" if body is not escapes else "return kept[0]")


def test_a_pattern_does_not_quietly_pass_over_a_list():
    @dv.function
    def model(items: list[int]):
        return single(items)

    assert refused(model, "cannot count, test or iterate") == "case [item]:"


def test_control_flow_outside_a_model_is_refused():
    with pytest.raises(dynvm.ModelError, match="only inside a model"):
        dv.for_loop(3, lambda i, total: total + i, 0)


def test_a_loop_may_use_a_list_that_nothing_uses_afterwards():
    @dv.function
    def model(count: int):
        return dv.for_loop(count, lambda i, state: (state[0] + [i], state[1] + state[0][-1]), ([5], 0))[1]

    assert machine(model)(4) == 5 + 0 + 1 + 2
