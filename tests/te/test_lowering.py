"""Tensor expressions under schedules, run as the body of a kernel."""

import functools

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm import DataError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import buffer
from dynvm.ir import exprs, loops
from dynvm.ir.dtypes import float32, pointer_to
from dynvm.ir.exprs import Load, Op, Var
from dynvm.ir.sizes import Symbol
from dynvm.ops.primitive import FormulaOp
from dynvm.targets.cpu import target as cpu_target
from dynvm.te.compute import checked_index, compute, reduce, stage_rows
from dynvm.te.lower import lower, whole_job
from dynvm.te.nest import Nest
from tests.hybrid.running import machine_of
from tests.support import assert_same, compiled, noise, sizes, small_sizes


@attrs.frozen
class Formula(FormulaOp):
    """A tensor of the first operand's shape, whose elements `rule(*operands)` gives."""

    rule: object
    has_loops = True

    @script
    def shape(self, x, *others):
        return x.shape

    def compute(self, out, *inputs):
        return self.rule(*inputs)


def centred(x):
    return lambda i, j, k: x[i, j, k] * (j + 1) - reduce("add", x.shape[2:], lambda r: x[i, j, r]) + x[0, j, k]


STEPS = {
    "row major": lambda s: s,
    "one loop": lambda s: s.fuse(0, 2).vectorize(0),
    "outer fused": lambda s: s.fuse(0, 1).parallel(0).vectorize(1),
    "split": lambda s: s.split(2, 5).vectorize(3).parallel(1),
    "split twice": lambda s: s.split(2, 12).split(3, 5).split(2, 2).parallel(0),
    "split then fused": lambda s: s.split(1, 2).fuse(0, 1).fuse(1, 2).parallel(1),
    "split then swapped": lambda s: s.split(2, 5).reorder(3, 0, 2).mark(0, "unroll").vectorize(3),
    "halves fused again": lambda s: s.split(2, 5).fuse(2, 3).vectorize(2),
    "fused then split": lambda s: s.fuse(1, 2).split(1, 7).parallel(1).vectorize(2),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_schedule_keeps_the_result(name, monkeypatch):
    monkeypatch.setattr(
        cpu_target, "default_schedule", lambda tensor, output: STEPS[name](Nest.row_major(tensor.shape))
    )
    vm = machine_of(Formula(centred), (np.int64, (None,) * 3))

    @given(small_sizes, small_sizes, sizes)
    def agrees(a, b, c):
        x = noise(a, b, c, dtype=np.int64)
        assert_same(vm(x), x * np.arange(1, b + 1)[:, None] - x.sum(-1, keepdims=True) + x[:1])

    agrees()


def softmax(x):
    def peak(i):
        return reduce("max", x.shape[1:], lambda r: x[i, r])

    peaks = compute(x.shape[:1], float32, peak)
    powers = stage_rows(compute(x.shape, float32, lambda i, j: exprs.op("exp", x[i, j] - peaks[i])))
    return lambda i, j: powers[i, j] / reduce("add", x.shape[1:], lambda r: powers[i, r])


def depths(body, wanted, depth=0):
    """How many loops surround each expression that is `wanted`."""
    found = []
    for stmt in body:
        found += [depth for node in exprs.walk(stmt.operands) if wanted(node)]
        for inner in stmt.bodies:
            found += depths(inner, wanted, depth + isinstance(stmt, loops.For))
    return found


def lowered(rule):
    shape, source = (Symbol("n"), Symbol("m")), Var("x", pointer_to(float32))
    tensor = compute(shape, float32, rule(buffer(source, shape)))
    return lower(whole_job(tensor, buffer(Var("out", source.dtype), shape), Nest.row_major(shape)))


def test_row_statistics_and_staged_rows_are_computed_once_per_row():
    body = lowered(softmax)
    for name in "max", "exp":
        assert depths(body, lambda node, name=name: isinstance(node, Op) and node.name == name) == [2]
    assert max(depths(body, lambda node: True)) == 2


def test_a_load_is_hoisted_as_far_as_its_index_allows():
    body = lowered(lambda x: lambda i, j: x[0, 0] + x[i, 0] + x[i, j])
    assert depths(body, lambda node: isinstance(node, Load)) == [0, 1, 2]


@functools.cache
def machine(rule, *types):
    return machine_of(Formula(rule), *(types or [(np.float32, (None, None))]))


@given(small_sizes, sizes | st.just(3000))
def test_staged_rows_keep_the_result(n, m):
    x = noise(n, m)
    assert_same(machine(softmax)(x), np.exp(x) / np.exp(x).sum(-1, keepdims=True))


def running_sum(x):
    return lambda i, j: reduce("add", (j + 1,), lambda r: x[i, r])


@given(small_sizes, sizes)
def test_the_length_of_a_reduction_may_depend_on_the_index(n, m):
    x = noise(n, m)
    assert_same(machine(running_sum)(x), x.cumsum(-1))


def lookup_where_positive(x, table):
    return lambda i: exprs.choose(x[i] > 0, lambda: table[checked_index(exprs.as_expr(2), table.size)], lambda: -1)


def test_nothing_is_hoisted_out_of_the_choice_that_guards_it():
    vm = machine(lookup_where_positive, (np.int64, (None,)), (np.int64, (None,)))
    assert vm([0, 1], [5, 6, 7]).tolist() == [-1, 7]
    assert vm([0, 0], np.zeros(0, np.int64)).tolist() == [-1, -1]
    with pytest.raises(DataError, match="index 2 is out of range for an axis of size 1"):
        vm([0, 1], [5])


@pytest.mark.parametrize("axes", ["0", "0, 1"])
def test_a_reduction_over_an_empty_gather_checks_no_index(axes):
    vm = compiled(f"""g (float[n, m] x, int64[1] count) => (float[] y) {{
        indices = ConstantOfShape <value = int64[1] {{2}}> (count)
        rows = Gather(x, indices)
        axes = Constant <value_ints = [{axes}]> ()
        y = ReduceSum <keepdims = 0> (rows, axes)
    }}""")
    for length, count in (0, 0), (1, 0), (3, 0), (3, 4):
        x = noise(length, 5)
        rows = np.array([x[2] for _ in range(count)], np.float32).reshape(count, 5)
        assert_same(vm(x, [count]), np.asarray(rows.sum(axis=0 if axes == "0" else None)))
    with pytest.raises(DataError, match="index 2 is out of range for an axis of size 1"):
        vm(noise(1, 5), [3])
