"""What a model launches, which is what fusion and folding are for."""

import numpy as np
import pytest

import dynvm
from dynvm.bytecode.executable import program_of
from dynvm.errors import DataError
from tests.support import assert_same, launches, machine, model, noise

WEIGHTS = {"w": noise(8, 8), "bias": noise(8), "half": np.float32(0.5), "last": [-1], "zero": [0], "first": 0}


def launched(body, inputs="float[a, b, 8] x"):
    return launches(dynvm.compile(model(f"g ({inputs}) => (float[] y) {{ {body} }}", **WEIGHTS)))


def test_shape_arithmetic_launches_nothing():
    assert not launched("""shape = Shape(x) batch = Gather(shape, first) listed = Unsqueeze(batch, zero)
        count = ReduceProd<keepdims = 1>(shape) narrow = Cast<to = 7>(count) rest = Div(narrow, listed)
        target = Concat<axis = 0>(listed, rest) y = Reshape(x, target)""")


def test_views_launch_nothing():
    assert not launched("row = Gather(x, first) tall = Unsqueeze(row, last) y = Flatten(tall)")


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = LogSoftmax(x)",
        "y = LayerNormalization(x, bias, bias)",
        "scaled = Mul(x, half) masked = Add(scaled, bias) y = Softmax(masked)",
        """mean = ReduceMean(x, last) centred = Sub(x, mean) square = Mul(centred, centred)
        variance = ReduceMean(square, last) padded = Add(variance, half) deviation = Sqrt(padded)
        normal = Div(centred, deviation) y = Mul(normal, bias)""",
        "y = ArgMax<axis = -1>(x)",
        "a = Exp(x) b = Tanh(a) c = Mul(a, b) y = Sub(c, a)",
        "turned = Transpose(x) y = Relu(turned)",
        "a = Relu(x) b = Neg(x) y = Concat<axis = 1>(a, b)",
        "h = MatMul(x, w) biased = Add(h, bias) active = Relu(biased) y = Add(active, x)",
        "turned = Transpose<perm = [0, 2, 1]>(x) h = MatMul(x, turned) y = Mul(h, half)",
        "turned = Transpose(w) doubled = Add(turned, turned) y = MatMul(x, doubled)",
    ],
)
def test_one_kernel(body):
    assert len(launched(body)) == 1


def test_a_gather_fuses_into_its_consumer():
    assert launched("rows = Gather(w, at) y = Add(rows, bias)", "int64[a, b] at") == ["take+add"]


def test_the_predicate_fuses_into_the_count_of_argwhere():
    assert launched("a = Abs(x) b = Less(a, half) y = NonZero(b)") == ["abs+lt+mark_nonzero", "fill_indices"]


def test_costly_work_is_not_repeated_by_a_broadcast_or_a_product():
    assert launched("a = Exp(v) y = Add(x, a)", "float[a, b, 8] x, float[8] v") == ["exp", "add"]
    assert launched("a = Exp(x) y = MatMul(a, w)")[0] == "exp"


def test_a_constant_graph_launches_nothing():
    assert not launched("a = Exp(w) b = MatMul(a, w) y = Softmax(b)")


def test_a_constant_fault_waits_for_its_branch():
    graph = """g (bool risk) => (int64[] y) { y = If(risk) <
        then_branch = t () => (int64[] z) { z = Div(ones, zeros) },
        else_branch = e () => (int64[] z) { z = Neg(ones) }> }"""
    vm = machine(model(graph, ones=np.ones(100, np.int64), zeros=np.zeros(100, np.int64)))
    assert_same(vm(np.array(False)), np.full(100, -1))
    with pytest.raises(DataError, match="integer division by zero"):
        vm(np.array(True))


def test_kernels_that_differ_only_in_their_sizes_are_compiled_once():
    executable = dynvm.compile(model("g (float[n] a, float[m] b) => (float[] x, float[] y) { x = Exp(a) y = Exp(b) }"))
    assert len(launches(executable)) == 2
    assert len(program_of(executable).kernels) == 1


def test_a_long_chain_needs_room_for_only_two_of_its_values():
    body = " ".join(f"v{n + 1} = CumSum(v{n}, first)" for n in range(20))
    x = np.zeros((4, 1 << 16), np.float32)
    vm = machine(model(f"g (float[n, m] v0) => (float[] v20) {{ {body} }}", first=0), memory_limit=3 * x.nbytes)
    assert_same(vm(x), x)


@pytest.mark.parametrize("step", ["v{n} = Tanh(v{m})", "t{n} = Tanh(v{m}) v{n} = Sub(v{m}, t{n})"])
def test_a_thousand_nodes_in_a_chain_compile(step):
    body = " ".join(step.format(n=n + 1, m=n) for n in range(1000))
    x = expected = noise(9)
    for _ in range(1000):
        expected = expected - np.tanh(expected) if "Sub" in step else np.tanh(expected)
    assert_same(machine(model(f"g (float[n] v0) => (float[] v1000) {{ {body} }}"))(x), expected, 1e-3)


@pytest.mark.parametrize(
    "step, function",
    [
        ("t{n} = Transpose(v{m}) v{n} = Add(v{m}, t{n})", lambda v: v + v.T),
        ("t{n} = Slice(v{m}, last, far, zero, last) v{n} = Sub(v{m}, t{n})", lambda v: v - v[::-1]),
        ("t{n} = ReduceMax(v{m}, last) v{n} = Sub(t{n}, v{m})", lambda v: v.max(-1, keepdims=True) - v),
        ("t{n} = Concat<axis = 0>(v{m}, v{m}) v{n} = Slice(t{n}, one, five)", lambda v: np.vstack([v, v])[1:5]),
    ],
)
def test_values_read_at_two_indices_do_not_blow_up(step, function):
    body = " ".join(step.format(n=n + 1, m=n) for n in range(30))
    x = expected = noise(4, 4)
    for _ in range(30):
        expected = function(expected)
    graph = f"g (float[4, 4] v0) => (float[] v30) {{ {body} }}"
    assert_same(machine(model(graph, last=[-1], far=[-99], zero=[0], one=[1], five=[5]))(x), expected)
