"""Models whose ranks depend on run-time sizes or data."""

import itertools

import numpy as np
import pytest

from dynvm.errors import ModelError, ShapeError
from tests.support import assert_same, compiled, machine, model, noise

CONSTANTS = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}>"


def branches(condition, then, otherwise):
    """An `If` whose branches each give `z`, or the result of a nested `If`."""
    bodies = [
        f"b () => (float[] {body.split(' = ')[0] if ' = If' in body else 'z'}) {{ {body} }}"
        for body in (then, otherwise)
    ]
    return f"If({condition}) <then_branch = {bodies[0]}, else_branch = {bodies[1]}>"


def test_squeeze_without_axes_gives_every_rank():
    vm = compiled("g (float[a, b, c] x) => (float[] y, int64[] s) { z = Squeeze(x) y = Neg(z) s = Shape(z) }")
    for shape in itertools.product([0, 1, 3], repeat=3):
        x = noise(*shape)
        assert_same(vm(x), [-x.squeeze(), np.array(x.squeeze().shape, np.int64)])


def test_paths_merge_once_their_ranks_agree():
    steps = " ".join(f"s{n} = Squeeze(x{n}) y{n} = Reshape(s{n}, last)" for n in range(8))
    inputs, parts = ", ".join(f"float[?, ?] x{n}" for n in range(8)), ", ".join(f"y{n}" for n in range(8))
    vm = compiled(f"g ({inputs}) => (float[] y) {CONSTANTS} {{ {steps} y = Concat<axis = 0>({parts}) }}")
    feed = [noise(1 + n % 2, 1 + n % 3) for n in range(8)]
    assert_same(vm(*feed), np.concatenate([x.ravel() for x in feed]))


def test_what_follows_branches_of_different_rank_is_built_for_each():
    vm = compiled(f"""g (float[a, b] x) => (float[] y) {CONSTANTS} {{
        width = Shape<start = 1>(x) thin = Equal(width, one)
        either = {branches("thin", "z = Squeeze(x, one)", "z = Identity(x)")}
        y = ReduceSum<keepdims = 0>(either, last) }}""")
    for shape in (3, 1), (3, 2), (0, 1), (2, 0):
        x = noise(*shape)
        assert_same(vm(x), x.sum() if shape[1] == 1 else x.sum(1))


def test_branches_may_give_different_sizes():
    vm = compiled(f"""g (float[n] x, bool c) => (float[] y, int64[] s) {{
        either = {branches("c", "z = Concat<axis = 0>(x, x)", "keep = Cast<to = 9>(x) z = Compress(x, keep)")}
        y = Neg(either) s = Shape(y) }}""")
    x = np.float32([1, 0, 2])
    assert_same(vm(x, np.array(True)), [-np.tile(x, 2), np.array([6])])
    assert_same(vm(x, np.array(False)), [np.float32([-1, -2]), np.array([2])])


def test_nested_branches_capture_outer_values_and_vary_in_rank():
    inner = branches("q", "z = Unsqueeze(a, zero)", "z = ReduceMax<keepdims = 0>(a)")
    vm = compiled(f"""g (float[n] x, bool p, bool q) => (float[] y) {CONSTANTS} {{
        a = Abs(x) either = {branches("p", f"inner = {inner}", "z = Neg(x)")} y = Add(either, either) }}""")
    x = noise(4)
    for p, q in itertools.product([True, False], repeat=2):
        assert_same(vm(x, np.array(p), np.array(q)), 2 * ((abs(x)[None] if q else abs(x).max()) if p else -x))


@pytest.mark.parametrize("bad_first", [True, False])
def test_a_branch_that_cannot_be_typed_fails_only_when_taken(bad_first):
    sides = ["z = Squeeze(x, one)", "z = Neg(x)"][:: 1 if bad_first else -1]
    vm = compiled(f"g (float[n, 3] x, bool c) => (float[] y) {CONSTANTS} {{ y = {branches('c', *sides)} }}")
    assert_same(vm(noise(2, 3), np.array(not bad_first)), -noise(2, 3))
    with pytest.raises(ShapeError, match=r"cannot squeeze axis 1 of .*\n  at .*Squeeze"):
        vm(noise(2, 3), np.array(bad_first))


def test_what_a_branch_checks_does_not_bind_the_other():
    vm = compiled(f"""g (float[n] x, bool c) => (float[] y) {CONSTANTS} {{
        either = {branches("c", "z = Squeeze(x, zero)", "z = ReduceSum<keepdims = 0>(x)")} y = Add(either, x) }}""")
    assert_same(vm(noise(5), np.array(False)), noise(5).sum() + noise(5))
    assert_same(vm(noise(1), np.array(True)), 2 * noise(1))
    with pytest.raises(ShapeError, match=r"cannot squeeze axis 0 of \[5\]"):
        vm(noise(5), np.array(True))


def test_a_model_that_no_branch_can_run_fails_to_compile():
    both = branches("c", "z = Squeeze(x, zero)", "z = Transpose<perm = [1, 0]>(x)")
    with pytest.raises(ShapeError, match="cannot squeeze axis 0"):
        compiled(f"g (float[3] x, bool c) => (float[] y) {CONSTANTS} {{ y = {both} }}")


def test_a_constant_condition_builds_one_branch():
    graph = f"g (float[3] x) => (float[] y) {CONSTANTS} {{ y = {branches('c', 'z = Neg(x)', 'z = Squeeze(x, zero)')} }}"
    assert_same(machine(model(graph, c=True))(noise(3)), -noise(3))


def test_branches_must_agree_in_dtype():
    with pytest.raises(ModelError, match="the branches give float32 and int32"):
        compiled(
            f"g (float[n] x, bool c) => (float[] y) {{ y = {branches('c', 'z = Neg(x)', 'z = Cast<to = 6>(x)')} }}"
        )


def test_a_condition_must_be_one_element():
    vm = compiled(f"g (float[n] x, bool[m] c) => (float[] y) {{ y = {branches('c', 'z = Neg(x)', 'z = Abs(x)')} }}")
    assert_same(vm(noise(2), np.array([True])), -noise(2))
    with pytest.raises(ShapeError, match=r"expected a single number, but its shape is \[2\]"):
        vm(noise(2), np.array([True, False]))
