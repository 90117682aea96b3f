"""Every argument that shapes a result works as a constant and at run time, with a fixed length or not."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm.errors import ShapeError
from tests.support import assert_same, compiled, machine, model, noise, oracle, small_sizes

shapes = st.tuples(small_sizes, small_sizes, small_sizes)
REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMax": lambda x, axes, keepdims: np.max(x, axes, keepdims=keepdims, initial=-np.inf),
    "ReduceLogSumExp": lambda x, axes, keepdims: np.logaddexp.reduce(x, axes, keepdims=keepdims),
}


def ints(*values):
    return np.array(values, np.int64)


@st.composite
def axes(draw, rank, count=None):
    chosen = draw(st.permutations(range(rank)))[: draw(st.integers(1, rank)) if count is None else count]
    return tuple(axis - rank * draw(st.booleans()) for axis in chosen)


def with_list(call, length):
    return compiled(f"g (float[a, b, c] x, int64[{length}] list) => (float[] y) {{ y = {call}(x, list) }}")


@pytest.mark.parametrize("op, keep", [("ReduceSum", 0), ("ReduceSum", 1), ("ReduceMax", 1), ("ReduceLogSumExp", 0)])
@given(shape=shapes, chosen=axes(3))
def test_reductions_take_axes_at_run_time(op, keep, shape, chosen):
    x = noise(*shape, dtype=np.int8).astype(np.float32)
    expected = REDUCTIONS[op](x, chosen, keepdims=bool(keep))
    assert_same(with_list(f"{op}<keepdims = {keep}>", len(chosen))(x, ints(*chosen)), expected)


@pytest.mark.parametrize("noop", [0, 1])
@pytest.mark.parametrize("chosen", [(), (-1,), (2, 0), (0, 1, 2)])
def test_the_number_of_axes_of_a_mean_may_vary(noop, chosen):
    x, call = noise(2, 3, 4), f"ReduceMean<keepdims = 0, noop_with_empty_axes = {noop}>"
    assert_same(with_list(call, "n")(x, ints(*chosen)), x.mean(chosen if chosen or noop else None))


@pytest.mark.parametrize("fixed", [False, True])
@given(shape=shapes, chosen=axes(3))
def test_squeeze(fixed, shape, chosen):
    x = noise(*(1 if axis in chosen or axis - 3 in chosen else n for axis, n in enumerate(shape)))
    assert_same(with_list("Squeeze", len(chosen) if fixed else "n")(x, ints(*chosen)), x.squeeze(chosen))


@given(shape=shapes, chosen=st.integers(0, 3).flatmap(lambda count: axes(3 + count, count)))
def test_unsqueeze(shape, chosen):
    x = noise(*shape)
    assert_same(with_list("Unsqueeze", len(chosen))(x, ints(*chosen)), np.expand_dims(x, chosen))


@pytest.mark.parametrize("fixed", [False, True])
@given(shape=shapes, chosen=axes(3), data=st.data())
def test_slice(fixed, shape, chosen, data):
    n = len(chosen) if fixed else "n"
    lists = ", ".join(f"int64[{n}] {name}" for name in ("starts", "ends", "axes", "steps"))
    graph = f"g (float[a, b, c] x, {lists}) => (float[] y) {{ y = Slice(x, starts, ends, axes, steps) }}"
    limit = st.integers(-7, 7) | st.sampled_from([-(2**63), 2**63 - 1])
    cuts = [data.draw(st.tuples(limit, limit, st.sampled_from([1, 1, 2, 3, -1, -2, 2**63 - 1]))) for _ in chosen]
    x = expected = noise(*shape)
    for axis, (start, end, step) in zip(chosen, cuts):
        first = max(start, -shape[axis])  # ONNX clamps a start to the first element, even when going backwards
        end = None if end == 2**63 - 1 else end  # the far end in either direction, as in ONNX Runtime
        expected = expected.take(np.arange(shape[axis])[first:end:step], axis)
    starts, ends, steps = (ints(*each) for each in zip(*cuts))
    assert_same(compiled(graph)(x, starts, ends, ints(*chosen), steps), expected)


@given(shape=shapes, axis=st.integers(-3, 2))
def test_cumsum(shape, axis):
    vm = compiled("g (float[a, b, c] x, int32 axis) => (float[] y) { y = CumSum(x, axis) }")
    assert_same(vm(noise(*shape), np.array(axis, np.int32)), noise(*shape).cumsum(axis))


@pytest.mark.parametrize("target", [(24,), (0, -1), (4, 3, 2), (1, 2, 1, 3, 1, 4, 1, 1)])
def test_the_rank_of_a_reshape_may_vary(target):
    x = noise(2, 3, 4)
    assert_same(with_list("Reshape", "n")(x, ints(*target)), x.reshape([n or 2 for n in target]))


def test_the_rank_of_an_expansion_may_vary():
    x = noise(2, 1, 4)
    for target in (), (3, 1), (2, 1, 0, 4):
        assert_same(with_list("Expand", "n")(x, ints(*target)), x * np.ones(target, np.float32))


def test_lengths_that_the_operator_implies_need_not_be_declared():
    x = noise(2, 3, 4)
    assert_same(with_list("Tile", "n")(x, ints(2, 1, 3)), np.tile(x, (2, 1, 3)))
    vm = compiled("g (float[a, b, c] x, int64[n] parts) => (float[] y, float[] z) { y, z = Split<axis = 2>(x, parts) }")
    assert_same(vm(x, ints(1, 3)), [x[..., :1], x[..., 1:]])


def test_part_of_a_shape_cut_at_run_time_is_a_shape():
    proto = model("""g (float[a, b, c] x, int64[1] end) => (float[] y) <int64[1] zero = {0}, int64[1] rest = {-1}> {
        shape = Shape(x) front = Slice(shape, zero, end) target = Concat<axis = 0>(front, rest) y = Reshape(x, target)
    }""")
    vm = machine(proto)
    for end in range(-1, 5):
        feed = {"x": noise(2, 3, 4), "end": ints(end)}
        assert_same(vm.run(feed), oracle(proto)(feed))


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_depth_of_gather_nd_may_vary(depth):
    vm = compiled("g (float[a, b, c] x, int64[n, d] at) => (float[] y) { y = GatherND(x, at) }")
    x, at = noise(2, 3, 4), noise(5, depth, dtype=np.int64) % 4 - 2
    assert_same(vm(x, at), x[tuple(at.T)])


def test_the_depth_of_scatter_nd_follows_from_the_ranks():
    vm = compiled("g (float[a, b, c] x, int64[n, d] at, float[n, c] new) => (float[] y) { y = ScatterND(x, at, new) }")
    x, at, new = noise(2, 3, 4), ints([1, -1], [0, 0]), noise(2, 4)
    expected = x.copy()
    expected[tuple(at.T)] = new
    assert_same(vm(x, at, new), expected)
    with pytest.raises(ShapeError, match=r"the indices \[2, 1\] do not fit"):
        vm(x, ints([1], [0]), new)


BAD = [
    ("ReduceSum", (3,), "axis 3 is out of range for rank 3"),
    ("ReduceSum", (0, -4), "axis -4 is out of range for rank 3"),
    ("Unsqueeze", (1, -4), r"the axes \[1, -4\] name one axis twice"),
    ("Squeeze", (-3,), r"cannot squeeze axis 0 of \[.*\]: its size is not 1"),
    ("Unsqueeze", (4,), "axis 4 is out of range for rank 4"),
    ("CumSum", (-4,), "axis -4 is out of range for rank 3"),
    ("Tile", (1, 1), "the number of repeats is 2, but must be 3"),
]


@pytest.mark.parametrize("case, constant", list(itertools.product(BAD, [False, True])))
def test_bad_arguments_read_the_same_whenever_they_are_found(case, constant):
    op, values, message = case
    with pytest.raises(ShapeError, match=message):
        if constant:
            machine(model(f"g (float[a, b, c] x) => (float[] y) {{ y = {op}(x, list) }}", list=ints(*values)))(
                noise(2, 1, 4)
            )
        else:
            with_list(op, len(values))(noise(2, 1, 4), ints(*values))


def test_a_list_of_unknown_length_has_a_limit():
    with pytest.raises(ShapeError, match="the number of sizes is 9, but can be at most 8"):
        with_list("Reshape", "n")(noise(1, 1, 1), ints(*[1] * 9))
