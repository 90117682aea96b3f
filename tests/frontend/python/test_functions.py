from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given

import dynvm
from dynvm import lang as dv
from dynvm.bytecode.disassembler import disassemble
from dynvm.bytecode.executable import program_of
from tests.frontend.python.models import machine, refused
from tests.support import DEVICE, assert_same, launches, noise, sizes, small_sizes

n, m, short = dv.dim("n"), dv.dim("m"), dv.dim("short", min=1, max=4)
W = noise(40, 40)


@dv.function
def pairs(x: dv.float32[n], y: dv.float32[2 * n], z: dv.int64[short], scale: dv.float32[()] = 2.0, skip: int = 0):
    return {"sum": (x + y.reshape(n, 2).sum(1))[skip:] * scale, "count": n + short}


def test_dims_defaults_and_names_make_the_signature():
    executable, x, y = dynvm.compile(pairs), noise(3), noise(6)
    assert [spec.shape for spec in executable.inputs] == [("n",), ("2 * n",), ("short",), (), None]
    assert [spec.name for spec in executable.outputs] == ["sum", "count"]
    assert_same(machine(pairs)(x, y, [1, 2]), [(x + y[::2] + y[1::2]) * 2, 5])
    assert_same(machine(pairs)(x, y, [1], skip=1, scale=1), [(x + y[::2] + y[1::2])[1:], 4])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ((3, 5, 1), "axis 0 of input 'y' is 5, but must be 6"),
        ((1, 2, 5), "axis 0 of input 'z' is 5, but short must be at most 4"),
        ((1, 2, 0), "short must be at least 1"),
    ],
)
def test_declared_sizes_are_checked(lengths, message):
    with pytest.raises(dynvm.ShapeError, match=message):
        machine(pairs)(noise(lengths[0]), noise(lengths[1]), np.zeros(lengths[2], np.int64))


class Layer:
    def __init__(self, seed):
        self.shift = noise(4, seed=seed)

    @dv.function
    def __call__(self, x: dv.float32[m, 4], act=dv.tanh) -> dv.float32[m, 4]:
        return act(x + self.shift)


def test_calls_are_traced_in_place_and_fuse():
    first, second = Layer(1), Layer(2)

    class Both(NamedTuple):
        y: dv.Array

    @dv.function
    def model(x: dv.float32[n, 4]):
        return Both(second(first(x[1:]), act=dv.relu))

    executable = dynvm.compile(model)
    assert len(launches(executable)) == 1 and executable.outputs[0].name == "y"
    x = noise(5, 4)
    assert_same(model(x), np.maximum(np.tanh(x[1:] + first.shift) + second.shift, 0))


@dv.function
def factorial(k: int) -> int:
    return dv.cond(k <= 1, lambda: 1, lambda: k * factorial(k - 1))


@dv.function
def depth(k: int) -> int:
    return dv.cond(k == 0, lambda: 0, lambda: depth(k - 1) + 1)


@dv.function
def is_even(k: int, trail: tuple[int, bool]) -> tuple[bool, tuple[int, bool]]:
    return dv.cond(k == 0, lambda: (True, trail), lambda: is_odd(k - 1, (trail[0] + 1, ~trail[1])))


@dv.function
def is_odd(k: int, trail: tuple[int, bool]) -> tuple[bool, tuple[int, bool]]:
    return dv.cond(k == 0, lambda: (False, trail), lambda: is_even(k - 1, trail))


def test_recursion():
    assert [machine(factorial)(k) for k in (0, 5, 20)] == [1, 120, math.factorial(20)]
    with pytest.raises(dynvm.ShapeError, match=r"overflows 64 bits\n  at test_functions.py"):
        machine(factorial)(21)


def test_runaway_recursion_stops_and_the_vm_goes_on():
    with pytest.raises(dynvm.ResourceError, match=r"over 200,000 calls deep\n  at test_functions.py, .*depth\(k - 1\)"):
        machine(depth)(-1)
    assert machine(depth)(199_999) == 199_999


def test_tail_calls_take_no_depth():
    assert machine(is_even)(1_000_001, (0, True)) == (False, (500_001, False))


@dv.function
def quicksort(x: dv.float32[n]) -> dv.float32[m]:
    def split():
        pivot = x[n // 2]
        return dv.concatenate([quicksort(x[x < pivot]), x[x == pivot], quicksort(x[x > pivot])])

    return dv.cond(n <= 1, lambda: x, split)


@dv.function
def halved(x: dv.float32[n], parts: list[dv.float32[None]]) -> tuple[dv.float32[short], list[dv.float32[None]]]:
    return dv.cond(n <= 4, lambda: (x, parts), lambda: halved(x[n // 2 :] + 1, parts + [x[: n // 2]]))


@given(size=sizes)
def test_recursion_on_sizes_that_depend_on_data(size):
    assert_same(machine(quicksort)(noise(size)), np.sort(noise(size)))


def test_a_tail_call_passes_arrays_and_lists_and_results_are_checked():
    x = noise(10)
    assert_same(machine(halved)(x, []), [x[7:] + 2, [x[:5], x[5:7] + 1]])
    assert "tail_call" in disassemble(program_of(dynvm.compile(halved)))
    with pytest.raises(dynvm.ShapeError, match=r"axis 0 of the result of halved.0. is 0, but short must be at least 1"):
        machine(halved)(noise(0), [])


Step = Callable[[dv.float32[None]], dv.float32[None]]


@dv.function
def compose(f: Step, g: Step) -> Step:
    return lambda x: g(f(x))


@dv.function
def pipeline(shifts: dv.float32[n, 1], keep: int) -> Step:
    start = compose(dv.tanh, lambda x: x[:keep])
    return dv.for_loop(n, lambda i, so_far: compose(so_far, lambda x: x * 2 + shifts[i] + W[0, 0]), start)


@dv.function
def twice(f: Step, x: dv.float32[m]):
    return f(f(x))


@given(count=small_sizes, size=sizes)
def test_closures_keep_values_come_out_and_go_back_in(count, size):
    vm, shifts, x = machine(pipeline, twice), noise(count, 1), noise(size)

    def expected(y):
        y = np.tanh(y)[:9]
        for shift in shifts:
            y = y * 2 + shift + W[0, 0]
        return y

    f = vm(shifts.copy(), 9)
    assert_same(f(x), expected(x))
    assert_same(vm["twice"](f, x), expected(expected(x)), 1e-4)


def test_only_closures_of_this_executable_go_in():
    for stranger in np.tanh, machine(pipeline)(noise(1, 1), 2):
        with pytest.raises(dynvm.InputError, match=r"input 'f' must be a function of type .* that this executable"):
            machine(pipeline, twice)["twice"](stranger, noise(2))


def test_an_inner_function_recurs_with_what_it_captured():
    @dv.function
    def power(x: dv.float32[n, 40], times: int):
        bias = x.mean(0)

        @dv.function
        def go(y: dv.float32[None, 40], left: int) -> dv.float32[None, 40]:
            return dv.cond(left == 0, lambda: y[: n - 1], lambda: go(dv.tanh(y @ W) + bias, left - 1))

        return go(x, times)

    y = x = noise(3, 40)
    for _ in range(2):
        y = np.tanh(y @ W) + x.mean(0)
    assert_same(machine(power)(x, 2), y[:2], 1e-4)


def test_entries_share_their_weights(tmp_path):
    @dv.function
    def once(x: dv.float32[n, 40]):
        return x @ W

    @dv.function
    def again(x: dv.float32[n, 40]):
        return dv.relu(x @ W) @ W

    executable = dynvm.compile({"one": once, "two": again})
    assert len(program_of(executable).weights) == len(program_of(dynvm.compile(once)).weights)
    executable.save(tmp_path / "both.dvm")
    loaded, x = dynvm.load(tmp_path / "both.dvm"), noise(3, 40)
    vm = dynvm.VirtualMachine(loaded)
    assert list(loaded.entries) == ["one", "two"] and loaded.entries["two"].outputs[0].shape == ("n", 40)
    assert_same([vm(x), *vm["two"].run({"x": x})], [x @ W, np.maximum(x @ W, 0) @ W])
    with pytest.raises(dynvm.InputError, match="no entry 'three'\n  hint: the entries are 'one', 'two'"):
        vm["three"]


@dv.function
def bare(x):
    return x


@dv.function
def shapeless(x: dv.float32):
    return x


@dv.function
def endless(x: dv.float32[n]):
    return endless(x)


@dv.function
def lying(x: dv.float32[n, 3]) -> dv.float32[n, 4]:
    return x


@dv.function
def named_inside(x: list[dv.float32[n]]):
    return x


@dv.function
def namesakes(x: dv.float32[short], y: dv.float32[dv.dim("short")]):
    return x


@dv.function
def unbound(x: dv.float32[2 * n]):
    return x


@dv.function
def miscalled(x: dv.float32[n, 5]):
    return Layer(0)(x)


@dv.function
def untyped(x: dv.float32[n]):
    return lambda y: x + y


def plain(x):
    return plain(x)


@dv.function
def undecorated(x: dv.float32[n]):
    return plain(x)


@pytest.mark.skipif(DEVICE != "cpu", reason="nothing runs")
@pytest.mark.parametrize(
    ("model", "message", "line"),
    [
        (bare, "parameter x of bare needs an annotation", "def bare"),
        (shapeless, r"needs a dtype and a shape", "def shapeless"),
        (endless, "the result of endless needs an annotation, since the function recurs", "def endless"),
        (lying, "axis 1 of the result of lying is 3, not 4", "def lying"),
        (named_inside, "names a dim inside a list", "def named_inside"),
        (namesakes, "two dims with different bounds are named short", "def namesakes"),
        (unbound, r"has the size 2 \* n, but no axis is just n", "def unbound"),
        (miscalled, "axis 1 of the argument x of __call__ is 5, not 4", "return Layer"),
        (untyped, "the type of this function is not known", "def untyped"),
        (undecorated, "tracing recurs without end", "def undecorated"),
    ],
)
def test_mistakes_point_at_their_line(model, message, line):
    assert refused(model, message).startswith(line)


def test_a_model_must_be_decorated():
    with pytest.raises(dynvm.InputError, match=r"decorated with @dv.function"):
        dynvm.compile(plain)


def test_a_dim_keeps_its_size_when_it_passes_to_another_function():
    @dv.function
    def inner(y: dv.float32[n], sizes, measure, add):
        return sizes["n"][0] + 0, measure(), add(n), n, lambda: n + 0

    @dv.function
    def annotated(y: dv.float32[n]) -> int:
        return n

    @dv.function
    def outer(x: dv.float32[n]):
        *found, later = inner(x[:2], {"n": [n]}, lambda: n, lambda size: 10 * size + n)
        return *found, later(), annotated(x[:3])

    assert tuple(machine(outer)(noise(5))) == (5, 5, 25, 2, 2, 3)


def test_a_helper_that_is_given_itself_in_a_lambda_does_not_recur():
    @dv.function
    def twice(step, x):
        return step(step(x))

    @dv.function
    def model(k: int):
        return twice(lambda y: twice(lambda z: z + 1, y), k)

    assert machine(model)(3) == 7
