"""The GPU's irregular operators, at sizes on both sides of each warp, block, tile and chunk."""

import functools

import numpy as np
import pytest

import dynvm
from dynvm.errors import DataError
from dynvm.gpu.cuda.assembler import assemble
from dynvm.targets.gpu.sorting import merges_at_once
from tests.support import GPU, assert_same, compiled, launches, machine, model, noise, oracle

on_gpu = functools.partial(compiled, device=GPU)


def mask(shape, density):
    return np.random.default_rng(list(shape)).random(shape) < density


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 1])
def test_argwhere_keeps_its_order(density):
    vm = on_gpu("g (float[a, b] x) => (int64[] y) { below = Floor(x) y = NonZero(below) }")
    one_chunk = [(0, 3), (3, 0), (1, 1), (1, 31), (3, 11), (64, 1), (5, 13), (1, 513), (64, 64)]
    for shape in *one_chunk, (17, 241), (128, 128), (5, 3277), (9, 3001):
        x = mask(shape, density)
        assert_same(vm(x + np.float32(0.5)), np.argwhere(x).T)


def test_argwhere_with_more_chunks_than_a_block_has_threads():
    x = mask((2200, 1001), 0.001)
    assert_same(on_gpu("g (bool[a, b] x) => (int64[] y) { y = NonZero(x) }")(x), np.argwhere(x).T)


def cumsum(kind, exclusive=0, reverse=0):
    return on_gpu(f"""g ({kind}[a, b, c] x) => ({kind}[] y) {{
        axis = Constant<value_int = 1>() y = CumSum<exclusive = {exclusive}, reverse = {reverse}>(x, axis) }}""")


@pytest.mark.parametrize(
    "kind, dtype, exclusive, reverse", [("float", "float32", 0, 0), ("int64", "int64", 1, 1), ("int8", "int8", 1, 0)]
)
def test_cumsum_by_warps_and_by_threads_in_one_chunk_or_many(kind, dtype, exclusive, reverse):
    empty = [(0, 5, 1), (2, 0, 1), (2, 5, 0)]
    by_warps = [(3, 16, 1), (9, 33, 2), (2, 129, 15), (1, 2048, 1), (2, 2049, 3), (1, 4096, 1), (1, 70_001, 1)]
    by_threads = [(1, 1, 1), (300, 15, 1), (2, 64, 16), (3, 65, 33), (1, 2500, 17)]
    for shape in empty + by_warps + by_threads:
        x = noise(*shape, dtype=np.int8).astype(dtype)
        sums = np.flip(np.flip(x, 1).cumsum(1, dtype), 1) if reverse else x.cumsum(1, dtype)
        assert_same(cumsum(kind, exclusive, reverse)(x), sums - x if exclusive else sums, 0)


def test_an_exclusive_sum_leaves_out_its_own_infinity():
    x = np.ones((1, 5000, 1), np.float32)
    x[0, 2100] = np.inf
    assert_same(cumsum("float", 1)(x).ravel(), np.float32([*range(2101), *[np.inf] * 2899]), 0)


def top_k(kind="float", largest=1):
    return on_gpu(f"""g ({kind}[a, b] x, int64[1] k) => ({kind}[] values, int64[] indices) {{
        values, indices = TopK<largest = {largest}>(x, k) }}""")


def ordered(x, k, largest=True):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    return [np.take_along_axis(x, indices, 1), indices]


@pytest.mark.parametrize(
    "rows, n, ks",
    [
        (0, 5, [2]),
        (3, 0, [0]),
        (1025, 1, [0, 1]),
        (300, 8, [1, 2, 3, 8]),  # extracted
        (33, 64, [4, 33, 64]),  # extracted or counted
        (3, 513, [5, 513]),
        (1, 2048, [2048]),
        (2, 2048, [1, 2, 3, 2048]),  # extracted or merged
        (1100, 63, [17, 63]),  # several rows in a tile
        (2, 2049, [0, 1, 50, 512, 2048, 2049]),
        (1, 16_384, [7]),
        (2, 16_385, [50, 2500]),
        (4, 16_385, [9000]),  # one pass before the last merge
        (1, 66_000, [66_000]),  # two
        (1, 140_000, [3]),  # selected
    ],
)
def test_top_k_is_stable_within_a_tile_and_across_merges(rows, n, ks):
    x = noise(rows, n).round(1)
    for k in ks:
        assert_same(top_k()(x, np.array([k])), ordered(x, k), 0)


@pytest.mark.parametrize("kind, dtype, largest", [("double", "float64", 0), ("uint32", "uint32", 1)])
def test_no_element_is_mistaken_for_padding(kind, dtype, largest):
    extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] if kind == "double" else [0, 1, 2**31, 2**32 - 1]
    for n, k in (5, 5), (100, 90), (2100, 2100):
        x = np.random.default_rng(n).choice(np.array(extremes, dtype), (2, n))
        assert_same(top_k(kind, largest)(x, np.array([k])), ordered(x, k, largest), 0)


@pytest.mark.parametrize("kind, dtype, largest", [("float", "float32", 1), ("double", "float64", 0)])
def test_selecting_from_long_rows_keeps_the_first_of_equal_elements(kind, dtype, largest):
    rng = np.random.default_rng(0)
    for n, k in (60_001, 1), (20_480, 300), (15_000, 7500):
        extremes = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], n)
        x = np.array([noise(n), -abs(noise(n)), np.ones(n), np.arange(n), extremes], dtype)
        assert not merges_at_once(len(x), n, k)
        assert_same(top_k(kind, largest)(x, np.array([k])), ordered(x, k, largest), 0)


@pytest.mark.skipif(GPU == "opencl", reason="only PTX is assembled")
def test_no_kernel_of_top_k_spills():
    for kernel in top_k()._program.kernels:
        for architecture in "sm_75", "sm_80", "sm_90":
            assert assemble(kernel.machine_code, architecture).spill_bytes == 0, (kernel.title, architecture)


def test_a_few_of_rows_known_to_be_short_take_one_kernel():
    proto = model("g (float[n, 8] x) => (float[] y, int64[] at) { y, at = TopK(x, k) }", k=[2])
    assert len(launches(dynvm.compile(proto, target="cuda"))) == 1
    assert_same(machine(proto, GPU)(noise(700, 8)), ordered(noise(700, 8), 2), 0)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (1, 1), (33, 2), (2048, 3), (4500, 4)], ids=str)
def test_unique_rows(shape):
    vm = on_gpu("""g (int32[a, b] x) => (int32[] y, int64[] first, int64[] inverse, int64[] counts) {
        y, first, inverse, counts = Unique<axis = 0>(x) }""")
    x = np.random.default_rng(0).choice(np.int32([-5, 0, 2**31 - 1]), shape)
    values, first, inverse, counts = np.unique(x, True, True, True, 0)
    assert_same(vm(x), [values, first, inverse.ravel(), counts])


@functools.cache
def suppression():
    proto = model("""g (float[?, ?, ?] boxes, float[?, ?, ?] scores, int64[1] limit, float[1] overlap, float[1] floor)
        => (int64[?, 3] kept) { kept = NonMaxSuppression(boxes, scores, limit, overlap, floor) }""")
    return machine(proto, GPU).run, oracle(proto)


def feed(batches, classes, n, limit=5000, overlap=0.3, floor=-9):
    thresholds = {"overlap": np.float32([overlap]), "floor": np.float32([floor])}
    scores = noise(batches, classes, n).round(1)
    return {"boxes": noise(batches, n, 4), "scores": scores, "limit": np.array([limit]), **thresholds}


@pytest.mark.parametrize("shape", [(1, 1, 0), (1, 1, 1), (2, 3, 32), (1, 2, 33), (2, 1, 300), (1, 1, 2100)], ids=str)
def test_boxes_are_kept_as_onnx_runtime_keeps_them(shape):
    ours, theirs = suppression()
    for settings in {}, {"limit": 0}, {"limit": 20, "overlap": 0.6}, {"limit": 64, "overlap": 1}, {"floor": 0.5}:
        assert_same(ours(feed(*shape, **settings)), theirs(feed(*shape, **settings)))


def test_each_box_of_a_chain_is_kept_only_if_the_one_before_is_not():
    (ours, theirs), given = suppression(), feed(1, 1, 70)
    given["boxes"] = np.float32([[[0, left, 1, left + 3] for left in range(70)]])
    given["scores"] = -np.arange(70, dtype=np.float32).reshape(1, 1, 70) / 10
    assert_same(ours(given), theirs(given))
    assert ours(given)[0][:, 2].tolist() == list(range(0, 70, 2))


def test_scores_that_are_nan_hide_no_others():
    (ours, theirs), given = suppression(), feed(1, 1, 100, floor=0)
    given["scores"][..., :70] = np.nan
    assert_same(ours(given), theirs(given))


@pytest.mark.parametrize("shape", [(1, 1, 5), (0, 1, 5), (1, 1, 0)], ids=str)
def test_the_threshold_is_checked_even_without_boxes(shape):
    assert suppression()[0](feed(*shape, limit=0))[0].shape == (0, 3)
    with pytest.raises(DataError, match="must lie between 0 and 1"):
        suppression()[0](feed(*shape, overlap=1.5))


def scatter(call, combine, kind):
    at = "n, 1" if call == "ScatterND" else "?, ?"
    return on_gpu(f"""g ({kind}[a, b] x, int64[{at}] at, {kind}[?, ?] new) => ({kind}[] y) {{
        y = {call}<reduction = "{combine}">(x, at, new) }}""")


@pytest.mark.parametrize(
    "call, combine, kind, dtype",
    [
        ("ScatterND", "none", "float", "float32"),
        ("ScatterND", "add", "double", "float64"),
        ("ScatterND", "mul", "bool", "bool"),
        ("ScatterND", "min", "uint64", "uint64"),
        ("ScatterElements", "none", "int8", "int8"),
        ("ScatterElements", "add", "int16", "int16"),
        ("ScatterElements", "mul", "int32", "int32"),
        ("ScatterElements", "max", "float", "float32"),
    ],
)
def test_repeated_indices_give_what_updating_in_order_does(call, combine, kind, dtype):
    functions = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
    for rows, width, n in (3, 2, 0), (3, 0, 4), (4, 3, 1), (1, 1, 600), (7, 33, 40), (9, 1, 256), (500, 2, 257):
        x, new = noise(rows, width, dtype=dtype), noise(n, width, dtype=dtype, seed=1)
        at = np.random.default_rng(n).integers(-rows, rows, (n, 1 if call == "ScatterND" else width))
        expected, columns = x.copy(), np.arange(width)
        for target, row in zip(at, new):
            expected[target, columns] = functions.get(combine, lambda old, new: new)(expected[target, columns], row)
        assert_same(scatter(call, combine, kind)(x, at, new), expected)


def test_nan_survives_a_scattered_maximum():
    x, new = np.float32([[np.nan], [1], [1]]), np.float32([[5], [np.nan], [7], [3]])
    found = scatter("ScatterElements", "max", "float")(x, np.array([[0], [1], [1], [2]]), new)
    assert_same(found, np.float32([[np.nan], [np.nan], [3]]))


@pytest.mark.parametrize("call, combine", [("ScatterND", "none"), ("ScatterElements", "max")])
@pytest.mark.parametrize("rows, bad", [(2, 2), (2, -(2**63)), (0, 0)])
def test_a_scatter_checks_every_index(call, combine, rows, bad):
    at = np.array([[0]] * 300 + [[bad]])
    with pytest.raises(DataError, match=f"index {bad} is out of range for an axis of size {rows}"):
        scatter(call, combine, "float")(noise(rows, 1), at, noise(301, 1))
