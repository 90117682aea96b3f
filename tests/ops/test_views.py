import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm.errors import ShapeError
from tests.support import assert_same, compiled, machine, model, noise, sizes, small_sizes

shapes = st.tuples(small_sizes, small_sizes, sizes)
END = 2**63 - 1


def with_list(call, length):
    return compiled(f"g (float[a, b, c] x, int64[{length}] list) => (float[] y) {{ y = {call}(x, list) }}")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@given(shape=shapes)
def test_transpose_then_flatten(order, shape):
    vm = compiled(f"""g (float[a, b, c] x) => (float[] y, float[] z) {{
        y = Transpose<perm = {list(order)}>(x) flat = Flatten<axis = -1>(y) z = Neg(flat) }}""")
    y = noise(*shape).transpose(order)
    assert_same(vm(noise(*shape)), [y, -y.reshape(y.shape[0] * y.shape[1], y.shape[2])])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    "cut", [(2, END, 1), (-3, END, 1), (1, -1, 2), (-1, -END, -1), (3, 0, -2), (1, 2, 1), (0, END, END)], ids=str
)
def test_constant_slices_of_any_size(axis, cut):
    limits = dict(zip(("start", "end", "step", "axis"), ([n] for n in (*cut, axis))))
    vm = machine(model("g (float[a, b, c] x) => (float[] y) { y = Slice(x, start, end, axis, step) }", **limits))
    for shape in itertools.product([0, 1, 2, 5], repeat=3):
        x = noise(*shape)
        assert_same(vm(x), x[(slice(None),) * axis + (slice(*cut),)])


@pytest.mark.parametrize("kind, dtype", [("float", np.float32), ("bool", bool)])
@pytest.mark.parametrize("axis", [0, -1])
@given(lengths=st.tuples(sizes, sizes, sizes), other=sizes)
def test_concat(kind, dtype, axis, lengths, other):
    vm = compiled(
        f"g ({kind}[?, ?] a, {kind}[?, ?] b, {kind}[?, ?] c) => (float[] y) {{ y = Concat<axis = {axis}>(a, b, c, a) }}"
    )
    parts = [noise(*((other, n) if axis else (n, other)), dtype=dtype, seed=seed) for seed, n in enumerate(lengths)]
    assert_same(vm(*parts), np.concatenate([*parts, parts[0]], axis))


def test_concat_of_many_inputs():
    vm = compiled(f"g (float[n] x) => (float[] y) {{ z = Neg(x) y = Concat<axis = 0>({', '.join(['x, z'] * 50)}) }}")
    assert_same(vm(noise(3)), np.tile(np.append(noise(3), -noise(3)), 50))


@given(shape=shapes, repeats=st.tuples(*[st.integers(0, 3)] * 3))
def test_tile(shape, repeats):
    assert_same(with_list("Tile", 3)(noise(*shape), np.array(repeats)), np.tile(noise(*shape), repeats))


@given(shape=shapes, ones=st.tuples(*[st.sampled_from(["x", "list", "neither"])] * 3), lead=small_sizes)
def test_expand_broadcasts_both_ways(shape, ones, lead):
    own, target = ([1 if one == side else n for one, n in zip(ones, shape)] for side in ("x", "list"))
    x = noise(*own)
    assert_same(with_list("Expand", 4)(x, np.array([lead, *target])), np.broadcast_to(x, (lead, *shape)))


@given(shape=shapes)
def test_a_zero_in_a_reshape_copies_unless_it_is_allowed(shape):
    x, (a, b, c) = noise(*shape), shape
    assert_same(with_list("Reshape<allowzero = 1>", 2)(x, np.array([c, a * b])), x.reshape(c, a * b))
    if a:
        assert_same(with_list("Reshape", 2)(x, np.array([0, -1])), x.reshape(a, b * c))


@pytest.mark.parametrize("n", [0, 2, 3, 5, 6, 7])
def test_an_uneven_split_shortens_the_last_part(n):
    vm = compiled(
        "g (float[2, n] x) => (float[] a, float[] b, float[] c) { a, b, c = Split<axis = 1, num_outputs = 3>(x) }"
    )
    each = -(-n // 3)
    assert_same(vm(noise(2, n)), np.split(noise(2, n), [each, 2 * each], 1))


def test_an_output_never_shares_memory_with_an_input():
    x = noise(2, 3, 4)
    assert not np.shares_memory(with_list("Reshape", 2)(x, np.array([0, -1])), x)


@pytest.mark.parametrize(
    "op, values, message",
    [
        ("Reshape", [5, 5], "24 elements versus 25"),
        ("Reshape", [5, -1], "24 elements are no multiple of 5"),
        ("Reshape", [-1, -1], "only one size can be -1"),
        ("Reshape", [-2, -12], "a size is below -1"),
        ("Reshape", [2**61 - 1, 2**61 - 24], "a size is too large"),
        ("Expand", [2, 2, 4], "cannot be broadcast: 3 versus 2"),
        ("Expand", [-1, 1, 1, 1], "a size is negative"),
        ("Tile", [1, -1, 1], "a count is negative"),
    ],
)
def test_impossible_shapes_are_refused(op, values, message):
    with pytest.raises(ShapeError, match=message):
        with_list(op, len(values))(noise(2, 3, 4), np.array(values))


def test_concat_names_the_axis_that_differs():
    vm = compiled("g (float[?, ?] a, float[?, ?] b) => (float[] y) { y = Concat<axis = 0>(a, b) }")
    with pytest.raises(ShapeError, match=r"disagree on axis 1: 3 versus 1\n  at .*Concat.*\n  hint: every axis but"):
        vm(noise(2, 3), noise(2, 1))
