"""Ranks that only the run knows, where they are too many for a path each. ONNX Runtime gives the answers."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings

import dynvm
from dynvm import ort, testing
from tests.support import DEVICE, GPU, assert_same, compiled, machine, model, noise, oracle

CONSTANTS = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}>"
LAYER = "g (float[] x) => (float[] y) { p = MatMul(x, w) s = Add(p, b) r = Relu(s) y = Softmax(r) }"
WEIGHTS = {"w": noise(3, 4), "b": noise(4)}


def agrees(graph, feeds, device=DEVICE, **weights):
    proto = model(graph, **weights)
    vm, expected = machine(proto, device), oracle(proto)
    for feed in feeds:
        feed = {spec.name: x if isinstance(x, list) else np.asarray(x) for spec, x in zip(proto.graph.input, feed)}
        assert_same(vm.run(feed), expected(feed))
    return vm


@pytest.fixture(scope="module")
def layer():
    return dynvm.compile(model(LAYER, **WEIGHTS))


@pytest.mark.parametrize("device", [DEVICE, GPU])
def test_an_input_may_have_any_rank(device):
    shapes = (3,), (5, 3), (0, 3), (2, 1, 3), (2, 1, 2, 1, 1, 2, 2, 3)
    vm = agrees(LAYER, [[noise(*shape)] for shape in shapes], device, **WEIGHTS)
    with pytest.raises(dynvm.ShapeError, match=r"input 'x' has rank 9, but .* can be at most 8"):
        vm(noise(*[1] * 8, 3))
    with pytest.raises(dynvm.ShapeError, match=r"has rank 0, but needs at least 1\n  at .*MatMul"):
        vm(noise())


def test_operators_that_count_axes_from_the_end_are_built_once(layer):
    declared = dynvm.compile(model(LAYER.replace("float[] x", "float[n, 3] x"), **WEIGHTS))
    kernels = [
        len(dynvm.profile(dynvm.VirtualMachine(e), {"x": noise(2, 3)}, seconds=0).kernels) for e in (layer, declared)
    ]
    assert kernels[0] == kernels[1]


def test_the_tools_take_an_input_with_no_rank(layer):
    assert layer.inputs[0].shape is None
    assert "x: float32[...]" in str(dynvm.explain(layer))
    assert dynvm.explain(layer, feed={"x": noise(100, 7, 3)}).memory.peak >= 100 * 7 * 4 * 4
    proto = model(LAYER, **WEIGHTS)
    session = ort.InferenceSession(proto.SerializeToString())
    assert session.get_inputs()[0].shape == []
    assert_same(session.run(None, {"x": noise(2, 2, 3)}), oracle(proto)({"x": noise(2, 2, 3)}))
    seen = set()

    @settings(max_examples=15, deadline=None, derandomize=True)
    @given(testing.feeds(layer))
    def check(feed):
        assert feed["x"].shape[-1] == 3
        seen.add(feed["x"].ndim)

    check()
    assert len(seen) > 1


def test_an_input_for_which_only_one_rank_fits_is_given_that_rank():
    graph = "g (float[] x) => (float[] y) { r = Relu(x) y = Transpose<perm = [1, 2, 0]>(r) }"
    assert len(dynvm.compile(model(graph)).inputs[0].shape) == 3
    agrees(graph, [[noise(2, 3, 4)]])


def test_a_model_that_no_rank_fits_is_refused():
    with pytest.raises(dynvm.ShapeError, match="Transpose"):
        compiled("g (float[] x) => (float[] y) { t = Transpose<perm = [1, 0]>(x) y = Transpose<perm = [2, 1, 0]>(t) }")


def test_operands_of_unknown_ranks_meet():
    graph = f"""g (float[] a, float[] b) => (float[] y, float[] z, int64[] s) {CONSTANTS} {{
        y = Sub(a, b) whole = Shape(y) s = Concat<axis = 0>(one, whole) z = Reshape(y, s) }}"""
    shapes = (), (3,), (2, 1), (4, 1, 3)
    agrees(graph, [(noise(*a), noise(*b, seed=1)) for a, b in itertools.product(shapes, shapes)])


def test_squeeze_without_axes_takes_any_number_of_unknown_sizes():
    graph = "g (float[a, b, c, d, e, f] x) => (float[] y, int64[] s) { z = Squeeze(x) y = Neg(z) s = Shape(z) }"
    agrees(graph, [[noise(*shape)] for shape in itertools.product([1, 2], [1, 0], [1, 3], [1], [1, 4], [1, 5])])


def test_many_squeezes_cost_their_sum():
    names = [f"x{n}" for n in range(7)]
    steps = " ".join(f"s{x} = Squeeze({x})" for x in names)
    inputs, operands = ", ".join(f"float[?] {x}" for x in names), ", ".join(f"s{x}" for x in names)
    feeds = [[noise(1 + 2 * (n == long), seed=n) for n in range(7)] for long in range(8)]
    agrees(f"g ({inputs}) => (float[] y) {{ {steps} y = Sum({operands}) }}", feeds)


def test_a_loop_may_raise_a_rank_up_to_the_limit():
    graph = f"""g (float[n] x, int64 trips) => (float[] y) {CONSTANTS} {{
        y = Loop(trips, "", x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {{
            d = Identity(c) t = Unsqueeze(s, last) }}> }}"""
    vm = agrees(graph, [(noise(3), trips) for trips in (0, 1, 2, 15)])
    with pytest.raises(dynvm.ShapeError, match=r"the state of the loop has rank 17, but can have at most 16"):
        vm(noise(3), 16)


@pytest.mark.parametrize("device", [DEVICE, GPU])
def test_nested_loops_may_lower_a_rank(device):
    graph = f"""g (float[a, b, c] x, int64 n, int64 m) => (float[] y, int64[] ranks) {CONSTANTS} {{
        y, ranks = Loop(n, "", x) <body = outer (int64 i, bool c, float[] s) => (bool d, float[] t, int64 rank) {{
            d = Identity(c) shape = Shape(s) rank = Size(shape)
            t = Loop(m, "", s) <body = inner (int64 j, bool e, float[] u) => (bool f, float[] v) {{
                f = Identity(e) v = ReduceSum<keepdims = 0>(u, last) }}> }}> }}"""
    vm = agrees(graph, [(noise(2, 3, 4), *trips) for trips in [(0, 1), (2, 0), (1, 2), (3, 1), (1, 3)]], device)
    with pytest.raises(dynvm.ShapeError, match="ReduceSum"):
        vm(noise(2, 3, 4), 2, 2)


def test_a_scan_takes_state_and_gives_outputs_of_unknown_rank():
    graph = """g (float[] first, float[t, n] x) => (float[] y, float[] sums, float[] turned) {
        y, sums, turned = Scan(first, x) <num_scan_inputs = 1, scan_output_directions = [0, 1],
            scan_output_axes = [0, 1], body = b (float[] s, float[n] row) => (float[] t, float[] u, float[] v) {
                t = Add(s, row) u = Identity(t) v = Identity(t) }> }"""
    for shape in (3,), (2, 3), (2, 1, 3):  # ONNX Runtime refuses a Scan whose body declares no shapes.
        first, x = noise(*shape), noise(4, 3)
        sums = np.stack([first + total for total in x.cumsum(0)])
        assert_same(compiled(graph)(first, x), [sums[-1], sums, np.moveaxis(sums[::-1], 0, 1)])


def test_sequences_and_optionals_may_mix_ranks():
    graph = """g (seq(float[]) given, optional(float[]) maybe, float[?, ?] x, int64 at) => (float[] y, seq(float[]) z) {
        got = OptionalGetElement(maybe) more = SequenceInsert(given, x) all = SequenceInsert(more, got)
        y = SequenceAt(all, at)
        z = SequenceMap(all, got) <body = b (float[] item, float[] by) => (float[] m) { m = Mul(item, by) }> }"""
    items = [noise(), noise(2, 1, 3)]
    agrees(graph, [(items, noise(*shape), noise(2, 3), at) for at in range(4) for shape in [(), (1, 3)]])


def test_a_sequence_of_unknown_rank_is_joined():
    graph = "g (seq(float[]) items) => (float[] y) { y = ConcatFromSequence<axis = 0>(items) }"
    vm = agrees(graph, [[[noise(2), noise(3)]], [[noise(1, 2, 3), noise(0, 2, 3), noise(2, 2, 3)]]])
    with pytest.raises(dynvm.ShapeError, match="an item of the sequence has rank 2"):
        vm([noise(2), noise(1, 2)])


def test_a_shape_may_be_computed_from_one_of_unknown_length():
    graph = f"""g (float[] x) => (float[] y, float[] zeros) {CONSTANTS} {{
        whole = Shape(x) head = Slice(whole, zero, last) tail = Constant<value = int64[2] {{2, -1}}>()
        target = Concat<axis = 0>(head, tail) y = Reshape(x, target) zeros = ConstantOfShape(head) }}"""
    agrees(graph, [[noise(*shape)] for shape in [(4,), (3, 6), (2, 1, 3, 2)]])


def test_items_of_state_may_swap_ranks():
    graph = f"""g (float[a, b] x, int64 trips) => (float[] y, float[] z) {CONSTANTS} {{ flat = Reshape(x, last)
        y, z = Loop(trips, "", x, flat) <body = b (int64 i, bool c, float[] s, float[] t) => (bool d, float[] u,
            float[] v) {{ d = Identity(c) u = Neg(t) v = Transpose(s) }}> }}"""
    agrees(graph, [(noise(2, 3), trips) for trips in range(5)])
