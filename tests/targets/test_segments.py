"""Scatters of rows and embedding bags on the CPU, beside NumPy and ONNX Runtime."""

import numpy as np
import pytest

import dynvm
from dynvm import DataError
from tests.cpu.targets import TARGETS, machine_for
from tests.support import assert_same, launches, model, noise, oracle

UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}


def indices(count, limit, seed=0):
    return np.random.default_rng([seed, count]).integers(-limit, max(limit, 1), count)


def messages(combine, row):
    """Gather, scale and scatter, as PyTorch exports them."""
    heads, width = row
    return model(f"""g (float[n, {heads}, {width}] x, float[e, {heads}, 1] scale, int64[e] source, int64[e] target)
        => (float[] y) <int64[3] column = {{-1, 1, 1}}> {{
        picked = Gather(x, source) sent = Mul(picked, scale) shape = Shape(sent)
        each = Reshape(target, column) index = Expand(each, shape) start = Neg(x)
        y = ScatterElements<reduction = "{combine}">(start, index, sent) }}""")


def graph(nodes, edges, row):
    ends = {"source": indices(edges, nodes), "target": indices(edges, nodes, seed=1)}
    return {"x": noise(nodes, *row), "scale": noise(edges, row[0], 1), **ends}


def passed(combine, x, scale, source, target):
    y = -x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        UFUNCS[combine].at(y, target, x[source] * scale)
    return y.astype(np.float32)


@pytest.mark.parametrize(
    ("combine", "row", "target"),
    [("add", (6, 32), "host"), ("add", (2, 3), "avx2"), ("max", (3, 8), "sse2"), ("mul", (1, 1), "host")],
)
def test_messages_are_folded_where_they_arrive(combine, row, target):
    vm = machine_for(messages(combine, row), TARGETS.get(target, TARGETS["host"]))
    if row != (1, 1):
        grouping, folding = (kernel.title for kernel in vm._program.kernels)
        assert grouping.endswith("group_by_destination") and folding.endswith(f"segment_{combine}")
    for nodes, edges in (0, 0), (3, 0), (1, 1), (40, 30), (5, 700):
        feed = graph(nodes, edges, row)
        feed["scale"][:1] = np.nan
        np.testing.assert_allclose(vm.run(feed)[0], passed(combine, **feed), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def adding():
    return dynvm.compile(messages("add", (1, 2)))


@pytest.mark.parametrize("nodes", [1, 50, 64, 65, 3001, 200_000])
def test_many_edges_give_one_result_for_any_number_of_threads(adding, nodes):
    feed = graph(nodes, 70_001, (1, 2))
    alone, together = (dynvm.VirtualMachine(adding, threads=threads).run(feed)[0] for threads in (1, 3))
    np.testing.assert_array_equal(alone, together)
    assert_same(alone, passed("add", **feed))


def test_a_long_sum_does_not_drift(adding):
    edges = np.zeros(1_000_000, np.int64)
    y = dynvm.VirtualMachine(adding)(np.full((1, 1, 2), 0.1, "f"), np.ones((edges.size, 1, 1), "f"), edges, edges)
    np.testing.assert_allclose(y, np.float32(0.1) * 999_999.0, rtol=2e-6)


@pytest.mark.parametrize("end", ["source", "target"])
@pytest.mark.parametrize(("edges", "bad"), [(9, 7), (70_000, -8)])
def test_both_ends_of_every_edge_are_checked(adding, end, edges, bad):
    feed = graph(7, edges, (1, 2))
    feed[end][-2] = bad
    with pytest.raises(DataError, match=f"index {bad} is out of range for an axis of size 7"):
        dynvm.VirtualMachine(adding).run(feed)


SPELLINGS = {
    "tiled": ("int32[e] i", "each = Unsqueeze(i, one) wide = Cast<to = 7>(each) index = Tile(wide, repeats)", 2, 0),
    "for each batch": ("int64[b, e, 1] i", "index = Expand(i, shape)", 3, 1),
    "for all batches": ("int64[1, e, 1] i", "index = Expand(i, shape)", 3, 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_an_index_for_each_row(name):
    given, spelling, rank, axis = SPELLINGS[name]
    batch = "b, " if rank == 3 else ""
    proto = model(f"""g (float[{batch}n, 5] x, float[{batch}e, 5] u, {given}) => (float[] y)
        <int64[1] one = {{1}}, int64[2] repeats = {{1, 5}}> {{
        shape = Shape(u) {spelling} y = ScatterElements<axis = {axis}, reduction = "min">(x, index, u) }}""")
    vm = machine_for(proto, TARGETS["host"])
    assert any("segment_min" in kernel.title for kernel in vm._program.kernels)
    lead = (3,) if batch else ()
    i = {"tiled": indices(40, 9).astype(np.int32), "for each batch": indices(120, 9).reshape(3, 40, 1)}.get(name)
    feed = {"x": noise(*lead, 9, 5), "u": noise(*lead, 40, 5), "i": indices(40, 9)[None, :, None] if i is None else i}
    assert_same(vm.run(feed), oracle(proto)(feed))


def test_scatters_share_one_sort_and_rows_may_be_empty():
    proto = model("""g (float[e, f] u, int64[e] i) => (float[] peaks, float[] counts)
        <int64[1] one = {1}, int64[1] nodes = {6}, float low = {-9}, float two = {2}> {
        shape = Shape(u) width = Shape<start = 1>(u) whole = Concat<axis = 0>(nodes, width)
        zeros = ConstantOfShape(whole)
        each = Unsqueeze(i, one) rows = Concat<axis = 0>(one, width) index = Expand(each, rows)
        lows = Expand(low, shape) cleared = ScatterElements(zeros, index, lows)
        peaks = ScatterElements<reduction = "max">(cleared, index, u)
        twos = Expand(two, shape) counts = ScatterElements<reduction = "add">(zeros, index, twos) }""")
    executable = dynvm.compile(proto)
    kernels = " ".join(launches(executable))
    assert kernels.count("group_by_destination") == 1 and "scatter" not in kernels
    vm = dynvm.VirtualMachine(executable)
    feed = {"u": noise(30, 19) - 3, "i": np.arange(30) % 4}
    assert_same(vm.run(feed), oracle(proto)(feed))
    assert vm(noise(2, 0), np.array([99, 0]))[0].shape == (6, 0)


def test_a_second_scatter_with_another_index_updates_in_place():
    proto = model("""g (float[n, 4] x, float[e, 4] u, int64[e, 1] i, int64[e, 1] j) => (float[] y) {
        first = ScatterND<reduction = "add">(x, i, u) y = ScatterND<reduction = "add">(first, j, u) }""")
    roots = [title.split("+")[-1] for title in launches(dynvm.compile(proto))]
    assert roots == ["group_by_destination", "segment_add", "scatter_n_d"]


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean", "ReduceMax"])
def test_a_loop_over_bags_is_one_kernel(reduction):
    proto = model(f"""g (float[n, 32] table, int64[k] ids, int64[b] offsets) => (float[b, 32] y)
        <int64 zero = {{0}}, int64[1] first = {{0}}, int64[1] one = {{1}}, bool yes = {{1}},
        int64[1] end = {{{1 << 62}}}> {{
        size = Shape(ids) limits = Concat<axis = 0>(offsets, size) stops = Slice(limits, one, end)
        shape = Shape(stops) count = Gather(shape, zero)
        y = Loop(count, yes) <body = bag (int64 i, bool go) => (bool again, float[32] total) {{
            at = Unsqueeze(i, first) start = Gather(limits, at) stop = Gather(stops, at)
            own = Slice(ids, start, stop) rows = Gather(table, own)
            total = {reduction}<keepdims = 0>(rows, first) again = Identity(go) }}> }}""")
    vm = machine_for(proto, TARGETS["host"])
    assert vm._program.kernels[-1].title.endswith("reduce_bags")
    table, ids = noise(11, 32), indices(400, 11)
    # Slices count from the end, stop at the end, and are empty if they would run backwards.
    for offsets in [0], [0, 1, 9, 300], [5, -20, -3], *([[3, 3, 2, 1 << 62, -(1 << 62)]] * (reduction == "ReduceSum")):
        feed = {"table": table, "ids": ids, "offsets": np.array(offsets)}
        assert_same(vm.run(feed), oracle(proto)(feed))
    assert vm(table, ids, ids[:0]).shape == (0, 32)
    with pytest.raises(DataError, match="index 11 is out of range for an axis of size 11"):
        vm(table, np.array([1, 11]), np.array([0]))


@pytest.mark.parametrize(("kind", "largest"), [("float", 1), ("int64", 0)])
def test_a_long_sort_is_stable(kind, largest):
    vm = dynvm.VirtualMachine(
        dynvm.compile(
            model(f"""g ({kind}[a, b] x, int64[1] k) => ({kind}[] v, int64[] i) {{
        v, i = TopK<largest = {largest}>(x, k) }}""")
        ),
        threads=2,
    )
    x = np.round(noise(2, 70_001) * 3000).astype(np.float32 if kind == "float" else np.int64)
    order = np.argsort(-x if largest else x, kind="stable")
    for k in 70_001, 23_456:
        assert_same(list(vm(x, np.array([k]))), [np.take_along_axis(x, order[:, :k], 1), order[:, :k]], 0)


def test_a_small_linear_layer_is_computed_inside_its_pooling():
    text = """g (float[n, 32] x, float[e, 7] points, int64[e, 1] voxels) => (float[] y) {
        p = MatMul(points, w) q = Add(p, bias) r = Relu(q) y = ScatterND<reduction = "max">(x, voxels, r) }"""
    proto = model(text, w=noise(7, 32), bias=noise(32))
    vm = machine_for(proto, TARGETS["host"])
    assert len(vm._program.kernels) == 2 and "short_product" in vm._program.kernels[-1].title
    feed = {"x": noise(9, 32), "points": noise(50, 7), "voxels": indices(50, 9)[:, None]}
    assert_same(vm.run(feed), oracle(proto)(feed))


def pillars(weights):
    text = """g (float[p, 4] pixels, int64[p, 3] places) => (float[] y) <int64[4] shape = {2, 9, 12, 4}> {
        zeros = ConstantOfShape(shape) canvas = ScatterND(zeros, places, pixels)
        image = Transpose<perm = [0, 3, 1, 2]>(canvas)
        y = Conv<strides = [2, 1], dilations = [1, 2], pads = [1, 2, 0, 1]>(image, w) }"""
    return model(text, w=weights)


def test_a_sparse_image_is_convolved_by_its_pixels():
    proto = pillars(noise(5, 4, 3, 2))
    vm = machine_for(proto, TARGETS["host"])
    assert any("sum_taps" in kernel.title for kernel in vm._program.kernels)
    for count in 0, 1, 30, 200:  # The last is dense. Some places are given twice, and then the later pixel counts.
        places = np.stack([indices(count, limit, seed=limit) for limit in (2, 9, 12)], 1)
        feed = {"pixels": noise(count, 4), "places": places}
        assert_same(vm.run(feed), oracle(proto)(feed))
    with pytest.raises(DataError, match="index 9 is out of range for an axis of size 9"):
        vm(noise(1, 4), np.array([[0, 9, 0]]))


def test_an_infinite_weight_meets_the_zeros_of_a_sparse_image():
    weights = noise(5, 4, 3, 2)
    weights[0, 0, 1, 1] = np.inf
    y = machine_for(pillars(weights), TARGETS["host"])(noise(0, 4), np.zeros((0, 3), np.int64))
    assert np.isnan(y[:, 0, :, :-1]).all() and not y[:, 1:].any()


@pytest.mark.parametrize(("order", "kernels"), [("2, 3, 0, 1", 0), ("3, 2, 0, 1", 1)])
def test_only_a_transpose_that_undoes_another_is_cancelled(order, kernels):
    proto = model(f"""g (float[16, 6] x) => (float[] y) <int64[4] split = {{2, 3, 4, 4}}> {{
        t = Transpose(x) r = Reshape(t, split) y = Transpose<perm = [{order}]>(r) }}""")
    executable = dynvm.compile(proto)
    assert sum("transpose" in title for title in launches(executable)) == kernels
    assert_same(dynvm.VirtualMachine(executable).run({"x": noise(16, 6)}), oracle(proto)({"x": noise(16, 6)}))
