import itertools
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynvm
from dynvm import lang as dv
from dynvm.explaining.ranges import ARITHMETIC, Interval, exactly, limits_on_operands
from dynvm.vm.observing import Observer
from tests.frontend.python.test_programs import DYNVM, Item, Plain, Row, statements
from tests.support import DEVICE, GPU, model, noise

Floats = dv.float32[None]
W = noise(300, 70)


class Measured:
    def __init__(self, source, device=DEVICE):
        self.executable = dynvm.compile(source, device.removesuffix("-emulated"))
        self.observer = Observer(dynvm.VirtualMachine(self.executable, threads=3, device=device))

    def bound(self, feed=None, **sizes):
        return dynvm.explain(self.executable, feed, sizes=sizes, threads=3).memory

    def ratio(self, **feed):
        memory, seen = self.bound(feed), self.observer.run(feed)
        assert seen.error is None
        assert memory.peak is not None, memory.unbounded
        assert memory.peak >= seen.peak_bytes
        return memory.peak / max(seen.peak_bytes, 1)


@dv.function
def halving(count: int, x: Floats) -> Floats:
    return dv.cond(count > 0, lambda: halving(count - 1, dv.concatenate([x, x * 2])) + 1, lambda: x)


def step(choice, x, k):
    """Each keeps `x` from being empty."""
    match choice:
        case 0:
            return dv.concatenate([x[x > 0], x[:1]])
        case 1:  # the fewer pass, the more it takes
            return dv.concatenate([x, dv.zeros((3 * (x.size - x[x > 0].size),), dv.float32)])
        case 2:
            return dv.cond(x.sum() > 0, lambda: dv.concatenate([x, x + 1, x]), lambda: x[: x.size // 2 + 1] * 2)
        case 3:
            return dv.for_loop(k, lambda i, y: dv.concatenate([y, x[x > 0.5]]), x)
        case 4:
            items = dv.for_loop(k, lambda i, items: items + [x * 2], [x + 1])
            return items[k // 2] + items[0]
        case 5:
            return dv.while_loop(lambda y: y.max() > 0.5, lambda y: y / 2, x)
        case 6:
            return halving(k % 3, x)
    return dv.sort(x)


@pytest.mark.parametrize("seed", range(8))
def test_the_bound_is_never_below_the_peak(seed):
    @dv.function
    def program(x: Floats, k: int):
        for choice in [seed, *random.Random(seed).sample(range(8), 2)]:
            x = step(choice, x, k)
        return x

    measured = Measured(program)

    @settings(max_examples=15, deadline=None)
    @given(st.integers(1, 9000), st.integers(0, 5), st.sampled_from([-9, 0, 9]))
    def check(length, k, shift):
        measured.ratio(x=noise(length) + np.float32(shift), k=k)

    check()


@pytest.mark.parametrize("seed", [7, 10])
def test_records_and_closures_are_bounded_soundly_or_not_at_all(seed):
    @dv.function
    def program(a: Row, b: Row, items: list[Item], k: int):
        return statements(DYNVM, seed, 2, (a, b, items, k))[:2]

    measured, rng = Measured(program), np.random.default_rng(seed)
    for k in range(6):
        a, b, c = (rng.integers(0, 9, rng.integers(1, 900)) for _ in range(3))
        feed = {"a": a, "b": b, "items": [Plain(c)], "k": k}
        peak = measured.bound(feed).peak
        assert peak is None or peak >= measured.observer.run(feed).peak_bytes


def test_it_is_close_where_no_size_depends_on_data():
    text = """g (float[n, 300] x) => (float[n, n] z) {
        y = MatMul(x, w)  t = Transpose(y)  s = MatMul(y, t)  z = Softmax(s)
    }"""
    measured = Measured(model(text, w=W))
    assert all(measured.ratio(x=noise(n, 300)) < 1.5 for n in (300, 700))
    assert measured.bound(n=300).peak == measured.bound({"x": noise(300, 300)}).peak
    assert measured.bound().unbounded == "n is not given"


@pytest.mark.parametrize("device", [DEVICE, GPU])
def test_a_loops_outputs_grow_by_doubling(device):
    text = """g (float[n] x, int64 trips) => (float[?, n] all) {
        last, all = Loop(trips, , x) <body = body (int64 i, bool go, float[n] y) => (bool on, float[n] z, float[n] a) {
            on = Identity(go)  z = Neg(y)  a = Abs(y)
        }>
    }"""
    measured = Measured(model(text), device)
    for n, trips in itertools.product([0, 1, 300], [0, 1, 2, 9, 70]):
        measured.ratio(x=noise(n), trips=trips)
    assert "(Loop) may grow with every trip, and trips is not given" in measured.bound(n=5).unbounded


def test_it_names_what_has_no_bound():
    @dv.function
    def growing(x: Floats):
        return dv.while_loop(lambda y: y.sum() < 99, lambda y: dv.concatenate([y, x]), x)

    @dv.function
    def filling(x: dv.int64[None]):
        return dv.zeros((x.sum(),), dv.float32) + 1

    assert "dv.while_loop(" in Measured(growing).bound(size=3).unbounded
    assert (
        "nothing bounds the size that is read from data at test_memory.py" in Measured(filling).bound(size=3).unbounded
    )


def test_a_recursion_is_followed_over_a_given_record():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tree_lstm.py"))
    measured = Measured(example["encode"])
    assert "the recursion of encode" in measured.bound().unbounded
    for leaves in 1, 2, 30:
        measured.ratio(tree=example["random_tree"](leaves))


@pytest.mark.parametrize("opcode", [each for each in ARITHMETIC if len(each.operands) == 3], ids=lambda each: each.name)
def test_ranges_hold_every_result_and_narrowing_loses_no_operand(opcode):
    operation = ARITHMETIC[opcode]
    for a, b in itertools.product(
        [Interval(*ends) for ends in itertools.combinations_with_replacement(range(-3, 4), 2)], repeat=2
    ):
        whole = operation(a, b)
        for pair in itertools.product(range(a.lo, a.hi + 1), range(b.lo, b.hi + 1)):
            result = operation(*map(exactly, pair))
            assert whole.lo <= result.lo == result.hi <= whole.hi
            assert all(lo <= x <= hi for x, (lo, hi) in zip(pair, limits_on_operands(opcode, result, a, b)))
