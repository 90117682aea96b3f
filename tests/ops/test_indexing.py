import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm.errors import DataError, DynvmError, ModelError, ShapeError
from tests.support import assert_same, compiled, machine, model, noise, sizes, small_sizes

filled = st.tuples(st.integers(1, 4), st.integers(1, 5), sizes.filter(bool))
COMBINE = {"none": lambda old, new: new, "add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def indices(size, *shape, dtype=np.int64):
    return np.random.default_rng([size, *shape]).integers(-size, size, shape).astype(dtype)


def gather(call, kind="int64[?, ?, ?]"):
    return compiled(f"g (float[a, b, c] x, {kind} at) => (float[] y) {{ y = {call}(x, at) }}")


def scatter(call, at, new, kind="float"):
    return compiled(
        f"g ({kind}[a, b, c] x, int64[{at}] at, {kind}[{new}] new) => ({kind}[] y) {{ y = {call}(x, at, new) }}"
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
@given(shape=filled, n=small_sizes, m=sizes)
def test_gather(axis, shape, n, m):
    x, at, one = noise(*shape), indices(shape[axis], n, m, dtype=np.int32), indices(shape[axis])
    assert_same(gather(f"Gather<axis = {axis}>", "int32[n, m]")(x, at), x.take(at, axis))
    assert_same(gather(f"Gather<axis = {axis}>", "int64")(x, one), x.take(one, axis))


@pytest.mark.parametrize("axis", [0, 1, -1])
@given(shape=filled, n=sizes, less=st.integers(0, 1))
def test_gather_elements_may_cover_only_part_of_the_other_axes(axis, shape, n, less):
    x = noise(*shape)
    at = indices(shape[axis], *(n if other == axis % 3 else size - less for other, size in enumerate(shape)))
    index = list(np.indices(at.shape))
    index[axis] = at
    assert_same(gather(f"GatherElements<axis = {axis}>")(x, at), x[tuple(index)])


@pytest.mark.parametrize("batch, depth", [(0, 1), (0, 3), (1, 1), (1, 2)])
@given(shape=filled, n=sizes)
def test_gather_nd(batch, depth, shape, n):
    x, at = noise(*shape), np.stack([indices(size, shape[0], n) for size in shape[batch : batch + depth]], -1)
    expected = x[(np.arange(shape[0])[:, None],) * batch + tuple(np.moveaxis(at, -1, 0))]
    assert_same(gather(f"GatherND<batch_dims = {batch}>", f"int64[?, ?, {depth}]")(x, at), expected)


@pytest.mark.parametrize("combine, axis", list(zip(COMBINE, [2, 0, 1, -1, 1])))
@given(shape=filled, n=small_sizes)
def test_scatter_elements_applies_updates_in_order(combine, axis, shape, n):
    x, at = noise(*shape), indices(shape[axis], *(n if other == axis % 3 else size for other, size in enumerate(shape)))
    new, expected = noise(*at.shape, seed=1), x.copy()
    for source in np.ndindex(at.shape):
        target = tuple(at[source] if other == axis % 3 else i for other, i in enumerate(source))
        expected[target] = COMBINE[combine](expected[target], new[source])
    vm = scatter(f'ScatterElements<axis = {axis}, reduction = "{combine}">', "?, ?, ?", "?, ?, ?")
    assert_same(vm(x, at, new), expected)
    assert_same(x, noise(*shape), 0)


@pytest.mark.parametrize("combine, depth", list(zip(COMBINE, [1, 2, 3, 1, 2])))
@pytest.mark.parametrize("kind, dtype", [("float", np.float32), ("int8", np.int8), ("bool", bool)])
@given(shape=filled, n=sizes)
def test_scatter_nd_applies_updates_in_order(combine, depth, kind, dtype, shape, n):
    x, at = noise(*shape, dtype=dtype), np.stack([indices(size, n) for size in shape[:depth]], -1)
    new, expected = noise(n, *shape[depth:], dtype=dtype, seed=1), x.copy()
    for target, row in zip(map(tuple, at), new):
        expected[target] = COMBINE[combine](expected[target], row)
    vm = scatter(f'ScatterND<reduction = "{combine}">', f"n, {depth}", ", ".join("?" * (4 - depth)), kind)
    assert_same(vm(x, at, new), expected)


@pytest.mark.parametrize("call, rank", [("ScatterND", 2), ("ScatterElements", 1)])
def test_a_mean_of_updates_neither_overflows_nor_rounds_up(call, rank):
    def mean(kind, x, new):
        vm = compiled(
            f"""g ({kind}[n] x, int64[{", ".join("?" * rank)}] at, {kind}[m] new) => ({kind}[] y) {{
            y = {call}<reduction = "mean">(x, at, new) }}""",
            29,
        )
        return vm(x, np.array([0, 0, -2, 1]).reshape(4, *[1] * (rank - 1)), new)

    top = 2**63 - 1
    assert_same(
        mean("int64", np.array([top, -1, -top, 5]), np.array([top, top - 1, -top - 1, -2])),
        np.array([top - 1, -2, -top - 1, 5]),
    )
    assert_same(mean("float", np.float32([1, 2, 3, 4]), np.float32([2, 6, 4, 3])), np.float32([3, 2.5, 3.5, 4]))


@pytest.mark.parametrize("bad", [2, -3, 2**32, 2**63 - 1, -(2**63)])
def test_every_index_is_checked(bad):
    x, at = noise(2, 2, 2), np.array([0, bad, 1]).reshape(3, 1, 1)
    for run in (
        lambda: gather("Gather")(x, at),
        lambda: gather("GatherElements")(x, at),
        lambda: gather("GatherND", "int64[?, ?, 1]")(x, at),
        lambda: scatter("ScatterElements", "?, ?, ?", "?, ?, ?")(x, at, noise(3, 1, 1)),
        lambda: scatter("ScatterND", "n, 1", "?, ?, ?")(x, at[:, 0], noise(3, 2, 2)),
    ):
        with pytest.raises(DataError, match=f"index {bad} is out of range for an axis of size 2"):
            run()


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("data", ["Identity(one)", "Shape(at)", "ConstantOfShape(size)"])
def test_an_index_is_checked_even_if_every_element_is_the_same(op, data):
    vm = compiled(f"""g (int64[1] at) => (float[] y) <float[1] one = {{5}}, int64[1] size = {{3}}> {{
        x = {data} y = {op}(x, at) }}""")
    assert vm(np.array([-1])).size == 1
    with pytest.raises(DataError, match="index 4 is out of range"):
        vm(np.array([4]))


@pytest.mark.parametrize("shape", [(1,), (2,), (3,), (2, 2), (3, 2)], ids=str)
def test_sizes_can_index_a_small_table(shape):
    table = noise(*shape, dtype=np.int64)
    proto = model("g (float[a, b] x) => (int64[] y) { at = Shape(x) y = Gather(table, at) }", table=table)
    vm = machine(proto)
    assert_same(vm(noise(len(table) - 1, 0)), table[[-1, 0]])
    with pytest.raises(DynvmError, match=f"index 3 is out of range for an axis of size {len(table)}"):
        vm(noise(0, 3))


@pytest.mark.parametrize("length", [0, 1, 2])
def test_constant_indices_into_a_constant_are_checked(length):
    with pytest.raises(DynvmError, match=f"index 5 is out of range for an axis of size {length}"):
        machine(model("g () => (int64[] y) { y = Gather(x, at) }", x=np.arange(length), at=[5, 5])).run({})


def test_nothing_can_be_gathered_from_an_empty_axis():
    assert gather("Gather")(noise(0, 2, 2), np.zeros((0, 1, 1), int)).shape == (0, 1, 1, 2, 2)
    with pytest.raises(DataError, match="index 0 is out of range for an axis of size 0"):
        gather("Gather")(noise(0, 2, 2), np.zeros((1, 1, 1), int))


def test_a_constant_index_is_checked_against_the_size_at_run_time():
    vm = machine(model("g (float[n] x) => (float y) { y = Gather(x, at) }", at=-3))
    assert_same(vm(noise(4)), noise(4)[-3])
    with pytest.raises(ShapeError, match="index -3 is out of range for an axis of size 2"):
        vm(noise(2))


@given(n=sizes.filter(bool))
def test_a_scatter_overwrites_nothing_that_is_still_needed(n):
    vm = compiled("""g (float[n] x, int64[n] at) => (float[] a, float[] b, float[] c, float[] d, float[] e)
    <int64[1] flat = {-1}, float[2] table = {1, 2}, int64[1] first = {0}> {
        live = Neg(x) a = ScatterElements(live, at, x) b = Add(live, a)
        own = Abs(x) c = ScatterElements(own, at, own)
        shared = Relu(x) turned = Gather(shared, at) d = ScatterElements(shared, at, turned)
        one = Gather(x, first) e = ScatterElements<reduction = "add">(table, first, one) }""")
    x, at = noise(n), np.arange(n)[::-1]
    expected = [x[::-1], x[::-1] - x, abs(x)[::-1], np.maximum(x, 0), np.float32([1 + x[0], 2])]
    assert_same(vm(x, at), expected)
    assert_same(vm(x, at), expected)
    assert_same(x, noise(n), 0)


def test_shapes_that_do_not_fit_are_named():
    x = noise(2, 2, 2)
    with pytest.raises(ShapeError, match=r"the indices \[1, 3, 1\] exceed the data \[2, 2, 2\] on axis 1"):
        gather("GatherElements")(x, np.zeros((1, 3, 1), int))
    with pytest.raises(ShapeError, match=r"the updates are \[1, 2, 3\], but these indices need \[1, 2, 2\]"):
        scatter("ScatterND", "n, 1", "?, ?, ?")(x, np.zeros((1, 1), int), noise(1, 2, 3))
    with pytest.raises(ModelError, match="indices must be signed integers, not float32"):
        gather("Gather", "float[n]")
