"""Users' operators and built-in ones take one way through the compiler, so each can do what the other does."""

import ml_dtypes
import numpy as np
import pytest

import dynvm
from dynvm import lang as dv
from dynvm.bytecode.executable import program_of
from dynvm.compiler import pipeline
from dynvm.hybrid.intrinsics import at_most, parallel
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Function, Loop, TensorType, Value, all_nodes
from dynvm.ir.sizes import Symbol
from dynvm.ops.builder import Builder, Tensor, apply
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.targets.registry import target_named
from dynvm.vm.devices import target_of
from tests.compiler.leaving import leave_to_a_worker
from tests.custom.operators import Partition, Pick, Repeat, Smooth
from tests.custom.running import INTEGERS, MATRIX, VECTOR, executable_of, machine_of
from tests.support import GPU, assert_same, model, noise

DEVICES = ["cpu", GPU]


@dv.operator
class Cube:
    def shape(self, x):
        return x.shape

    def compute(self, index, x):
        return x[index] * x[index] * x[index]


@dv.operator
class RunningSum:
    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        total = 0.0
        for i in range(x.size):
            total += x[i]
            out[i] = total


@dv.operator
class Following:
    """It fails on its last element."""

    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        for i in range(x.size):
            out[i] = x[i + 1]


def compile_loop(monkeypatch, user_class):
    """A model that adds the operator's output for `x` in each iteration, and the operators left in its loop."""
    proto = model("""g (int64 trips, float[n] x) => (float[n] y) {
        y = Loop(trips, , x) <body = step (int64 i, bool go, float[n] state) => (bool again, float[n] next) {
            again = Identity(go)
            term = local.Term(x)
            next = Add(state, term)
        }>
    }""")
    hoist, inside = pipeline.hoist_from_loops, []

    def watched(function):
        function = hoist(function)
        (loop,) = (node for node in all_nodes(function.body) if isinstance(node.op, Loop))
        inside[:] = [node.op.title for node in loop.blocks[0].nodes]
        return function

    monkeypatch.setattr(pipeline, "hoist_from_loops", watched)
    return dynvm.VirtualMachine(dynvm.compile(proto, operators={"local.Term": user_class})), inside


@pytest.mark.parametrize(
    ("user_class", "title", "expected"), [(Cube, "cube", lambda x: x**3), (RunningSum, "running_sum", np.cumsum)]
)
def test_a_users_operator_is_hoisted_out_of_a_loop(monkeypatch, user_class, title, expected):
    vm, inside = compile_loop(monkeypatch, user_class)
    assert "add" in inside and title not in inside
    for trips, x in (3, noise(7)), (0, noise(7)), (2, noise(0)):
        assert_same(vm(trips, x), x + np.float32(trips) * expected(x))


def test_a_users_operator_that_can_fail_stays_in_its_loop(monkeypatch):
    vm, inside = compile_loop(monkeypatch, Following)
    assert "following" in inside
    assert_same(vm(0, noise(3)), noise(3))
    with pytest.raises(dynvm.DataError, match="index 3 is out of range"):
        vm(1, noise(3))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_users_operator_takes_narrow_floats_and_rounds_once(dtype, device):
    def function(x):
        return Cube()(x), RunningSum()(x), Partition()(x)[0]

    vm = machine_of(function, getattr(dv, np.dtype(dtype).name)[None], device=device)
    for length in 0, 1, 90:
        x = noise(length).astype(dtype)
        wide = x.astype(np.float32)
        expected = [(wide * wide * wide).astype(dtype), np.cumsum(wide).astype(dtype), x[wide > 0]]
        for outputs in vm(x), function(x):
            for output, wanted in zip(outputs, expected, strict=True):
                np.testing.assert_array_equal(output, wanted, strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_users_operators_compile_in_another_process(monkeypatch, device):
    def function(x, rows, counts):
        return Smooth()(x), Pick()(counts, counts), RunningSum()(x), *Partition()(x), *Repeat()(counts), Cube()(rows)

    def kernels():
        return program_of(executable_of(function, VECTOR, MATRIX, INTEGERS, device=device)).kernels

    alone = kernels()
    here = leave_to_a_worker(monkeypatch)
    assert kernels() == alone
    assert not here


@operator
class RunningMaxima(ScriptOp):
    """A built-in operator of which no target has heard."""

    @script
    def shape(self, x):
        return x.shape

    @script
    def kernel(self, x, out):
        for row in parallel(x.shape[0]):
            top = -np.inf
            for column in range(x.shape[1]):
                top = max(top, x[row, column])
                out[row, column] = top


@operator
class Negatives(ScriptOp):
    """Another, whose size depends on the data."""

    @script
    def shape(self, x):
        return (at_most(x.size),)

    @script
    def kernel(self, x, out, count):
        found = 0
        for i in range(x.size):
            if x[i] < 0:
                out[found] = x[i]
                found += 1
        count[()] = found


def machine_for(op, rank, device):
    shape = tuple(Symbol("n") for _ in range(rank))
    x = Value(TensorType(float32, shape), "x")
    with Builder().active() as builder:
        body = builder.block([apply(op, Tensor(x))], (x,), shape)
    executable = pipeline.compile_function(Function(body, ("y",)), target_named(target_of(device)))
    return dynvm.VirtualMachine(executable, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_built_in_kernel_needs_no_twin_for_a_gpu(device):
    maxima, negatives = machine_for(RunningMaxima(), 2, device), machine_for(Negatives(), 1, device)
    for shape in (3, 5), (0, 4), (4, 0), (300, 7):
        x = noise(*shape)
        assert_same(maxima(x), np.maximum.accumulate(x, axis=1))
        assert_same(negatives(x.ravel()), x[x < 0])
