"""A call is one CUDA graph, which serves every size, and its copies share its one wait."""

import numpy as np
import pytest

import dynvm
from dynvm.gpu.emulator.driver import ExecutableGraph, Graph
from dynvm.vm.cuda.loading import emulator
from dynvm.vm.cuda.state import MOST_GRAPHS
from tests.gpu.foreign import Exchanged
from tests.support import CUDA, assert_same, compiled, driver_calls, model, noise, oracle

emulated = pytest.mark.skipif(CUDA != "cuda-emulated", reason="only the emulator counts")
CHAIN = """g (float[n, m] x) => (float[?, ?] y) {
    a = Sin(x) at = Transpose(a) b = Add(a, at) bt = Transpose(b) c = Mul(b, bt) ct = Transpose(c) y = Sub(c, ct) }"""
LOOP = """g (int64 steps, float[n] x) => (float[n] y) <bool yes = {1}, float one = {1}> {
    y = Loop(steps, yes, x) <body = step (int64 t, bool go, float[n] a) => (bool again, float[n] b) {
        b = Add(a, one) again = Identity(go) }> }"""
PARTS = "g (uint8[n] x, int64[1] start) => (uint8[?] y) <int64[1] end = {99999999}> { y = Slice(x, start, end) }"


def test_a_call_is_one_launch_and_one_wait_at_any_size():
    vm, expected = compiled(CHAIN, device=CUDA), oracle(model(CHAIN))
    for n in 30, 2, 17, 1, 0, 40, 3:
        assert_same(vm.run(feed := {"x": noise(n, n)}), expected(feed))
    assert driver_calls(vm, feed) == (1, 1)


@emulated
def test_new_sizes_update_the_graph_and_the_same_sizes_leave_it_alone():
    vm, driver = compiled(CHAIN, device=CUDA), emulator()
    driver_calls(vm, {"x": noise(40, 40)})
    built, launches = driver.graphs_built, driver.launches
    for n in range(2, 12):
        vm(noise(n, n))
    assert (driver.graphs_built, driver.launches) == (built, launches + 10)
    updated = driver.nodes_updated
    vm(noise(11, 11, seed=1))
    assert driver.nodes_updated == updated


@emulated
def test_outputs_that_the_caller_keeps_move_only_the_nodes_that_write_them():
    vm, x = compiled(CHAIN, device=CUDA), Exchanged(noise(20, 20))
    kept = [vm(x) for _ in range(4)]
    updated = emulator().nodes_updated
    kept += [vm(x) for _ in range(5)]
    assert emulator().nodes_updated == updated + 5
    assert_same([y.numpy() for y in kept], oracle(model(CHAIN))({"x": noise(20, 20)}) * 9)


def test_the_graphs_that_are_kept_are_bounded():
    vm, x, driver = compiled(LOOP, device=CUDA), noise(3).round(), emulator()
    before = driver.live(ExecutableGraph)
    for steps in range(MOST_GRAPHS + 20):
        for _ in range(2):
            assert_same(vm(steps, x), x + steps)
    assert driver.live(Graph) == driver.live(ExecutableGraph) <= before + MOST_GRAPHS


def test_a_long_loop_is_cut_into_graphs():
    vm, x = compiled(LOOP, device=CUDA), noise(3).round()
    assert_same(vm(4000, x), x + 4000)
    assert driver_calls(vm, {"steps": np.array(4000), "x": x}) == (4, 1)


@pytest.mark.parametrize("size", [1, 5, 4099, 70_000, 5 << 20])
def test_copies_of_any_size_and_alignment(size):
    vm, x = compiled(PARTS, device=CUDA), np.random.default_rng(size).integers(0, 256, size, np.uint8)
    for start in 0, 1, 4:
        assert_same(vm(x, [start]), x[start:])
    assert_same(vm(Exchanged(x[:9999]), [3]).numpy(), x[3:9999])


def test_more_inputs_and_outputs_than_one_copy_takes():
    names = [f"x{n}" for n in range(19)]
    declared = ", ".join(f"float[?] {name}" for name in names)
    nodes = " ".join(f"y{name} = Identity({name})" for name in names)
    vm = compiled(f"g ({declared}) => ({declared.replace('x', 'yx')}) {{ {nodes} }}", device=CUDA)
    feed = {name: noise(1000 * n) for n, name in enumerate(names)}
    assert_same(vm.run(feed), list(feed.values()))
    assert driver_calls(vm, feed) == (1, 1)


def test_a_graph_is_not_mistaken_for_that_of_a_model_that_is_gone():
    for name, function in [("Neg", np.negative), ("Abs", np.abs)] * 2:
        executable = dynvm.compile(model(f"g (float[n] x) => (float[n] y) {{ y = {name}(x) }}"), "cuda")
        vm = dynvm.VirtualMachine(executable, device=CUDA)
        assert_same([vm(noise(9)) for _ in range(3)], [function(noise(9))] * 3)
        del vm, executable
