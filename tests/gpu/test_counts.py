"""Sizes that the data decides stay on the device, and independent nodes with one kernel share a launch."""

from __future__ import annotations

import functools

import numpy as np
import pytest

import dynvm
from benchmarks import gpu_models
from dynvm import lang as dv
from dynvm.bytecode.disassembler import disassemble
from dynvm.bytecode.executable import program_of
from tests.support import CUDA, assert_same, driver_calls, model, noise, oracle

# The second row of the indices starts where the count decides, and the second count is bounded by the first.
TWICE = """g (float[n, m] x) => (int64[?] given, int64[?] columns, float[?] large, float total)
<float zero = {0}, float one = {1}, int64 second = {1}> {
    positive = Greater(x, zero) at = NonZero(positive) rows = Transpose(at) values = GatherND(x, rows)
    given = Gather(at, second) doubled = Add(given, given) ones = Cast<to = 7>(values)
    columns = ScatterElements<reduction = "add">(doubled, ones, ones)
    is_large = Greater(values, one) large = Compress(values, is_large) total = ReduceSum<keepdims = 0>(large) }"""
TOP = """g (float[n] x, float[1] share) => (float total) {
    k = Cast<to = 7>(share) best, at = TopK(x, k) total = ReduceSum<keepdims = 0>(best) }"""
PAIRS = """g (float[n] x) => (float[?, ?] y) <float zero = {0}, int64[1] one = {1}> {
    positive = Greater(x, zero) kept = Compress(x, positive) column = Unsqueeze(kept, one) y = Sub(column, kept) }"""
UNIQUE = "g (int32[n] x) => (int64 total) { u, a, b, counts = Unique(x) total = ReduceSumSquare<keepdims = 0>(counts) }"
LOOKUPS = """g (float[n, 4] x, int64[?] a, int64[?] b, int64[?] c) => (float[?, 4] p, float[?, 4] q, float[?, 4] r)
<float one = {1}, float two = {2}, float three = {3}> {
    xa = Gather(x, a) p = Mul(xa, one) xb = Gather(x, b) q = Mul(xb, two) xc = Gather(x, c) r = Mul(xc, three) }"""


@functools.cache
def machines(graph):
    """One that keeps counts on the device, and one that waits for each, as any does under a limit on its memory."""
    executable = dynvm.compile(model(graph) if isinstance(graph, str) else graph.model(), "cuda")
    return [dynvm.VirtualMachine(executable, device=CUDA, memory_limit=limit) for limit in (None, 1 << 22)]


def test_kernels_find_their_sizes_and_views_from_counts():
    expected = oracle(model(TWICE))
    for x in noise(9, 30), noise(70, 90), -abs(noise(4, 4)), 1 + np.full((3, 3), 0.5, np.float32), noise(0, 3):
        assert_same([vm.run({"x": x}) for vm in machines(TWICE)], [expected({"x": x})] * 2)
    assert any("start0" in kernel.loops for kernel in machines(TWICE)[0]._program.kernels)
    assert [driver_calls(vm, {"x": noise(9, 30)})[1] for vm in machines(TWICE)] == [2, 3]


def test_a_k_from_the_data_is_checked_with_the_results():
    x = noise(50)
    for vm in machines(TOP):
        for k in 0, 7, 50:
            assert_same(vm(x, [k]), np.sort(x)[50 - k :].sum(), 1e-4)
        for k in 51, -1, 1e12:
            with pytest.raises(dynvm.ShapeError, match=rf"{int(np.float32(k))}(?s:.*)TopK"):
                vm(x, [k])
    launches, waits = driver_calls(machines(TOP)[0], {"x": x, "share": np.float32([7])})
    assert (launches, waits) == (2, 2)


@dv.function
def lowered(x: dv.float32[None], steps: int) -> dv.float32[None]:
    def step():
        best, _ = dv.topk(x, dv.sum((x > 0).astype(dv.int64)))
        return lowered(x - dv.sum(best), steps - 1)

    return dv.cond(steps <= 0, lambda: x, step)


def test_a_check_that_was_put_off_does_not_cost_a_tail_call():
    executable = dynvm.compile(lowered, "cuda")
    assert "tail_call" in disassemble(program_of(executable))
    assert_same(dynvm.VirtualMachine(executable, device=CUDA)(np.float32([1, -1, 2]), 3), np.float32([-2, -4, -1]))


def test_unique_needs_no_wait():
    x = noise(300, dtype=np.int32)
    assert_same([vm(x) for vm in machines(UNIQUE)], [np.square(np.unique_counts(x).counts).sum()] * 2)
    assert driver_calls(machines(UNIQUE)[0], {"x": x}) == (1, 1)


def test_a_bound_that_is_too_large_to_allocate_is_waited_for():
    x = np.zeros(100_000, np.float32)
    x[[5, 70_000]] = 1, 3
    for vm in machines(PAIRS):
        assert_same(vm(x), np.float32([[0, -2], [2, 0]]))
    (wait, *_) = dynvm.explain(dynvm.compile(model(PAIRS), "cuda")).synchronisations
    assert wait.reads and "only if the bounds are large" in wait.when


def test_a_layers_experts_are_one_product_and_never_wait():
    case = gpu_models.CASES["experts"]
    (vm, waiting), feed = machines(case), case.feed(small=True)
    assert_same([vm.run(feed), waiting.run(feed)], [oracle(case.model())(feed)] * 2, 2e-4)
    assert driver_calls(vm, feed) == (1, 1) and driver_calls(waiting, feed) == (2, 2)
    assert [kernel.members for kernel in vm._program.kernels if "mat_mul" in kernel.title] == [1, 8, 8]


def test_members_of_a_group_have_their_own_sizes_constants_and_faults():
    (vm, _), x = machines(LOOKUPS), noise(6, 4)
    assert [kernel.members for kernel in program_of(dynvm.compile(model(LOOKUPS), "cuda")).kernels] == [3]
    many = np.arange(900) % 6
    for a, b, c in (many, many[:0], many[:2]), (many[:0], many[:1], many):
        assert_same(vm(x, a, b, c), [x[a], 2 * x[b], 3 * x[c]])
    for node, indices in ("xa", ([9], [0], [0])), ("xb", ([0], [9], [0])), ("xc", ([0], [0], [9])):
        with pytest.raises(dynvm.DataError, match=f'index 9 is out of range.*\n.*"{node}"'):
            vm(x, *indices)
