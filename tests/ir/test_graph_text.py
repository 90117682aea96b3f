import numpy as np
import pytest

import dynvm
from dynvm.compiler.pipeline import compile_function, passes
from dynvm.errors import ScriptError
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.graph_parser import parse_function
from dynvm.ir.graph_text import format_function
from dynvm.ir.messages import MAX_VALUES, Message
from dynvm.ir.names import Names
from dynvm.ir.sizes import Symbol
from dynvm.targets.cpu.target import CpuTarget
from tests.support import assert_same, model, noise, oracle

BODIES = {
    "checks": "t = Transpose(x) p = MatMul(x, t) y = Concat<axis=1>(p, x)",
    "weights": "p = MatMul(x, w) s = Softmax(p) y = Add(s, odd)",
    "nonzero": "r = Relu(x) i = NonZero(r) y = Cast<to=1>(i)",
    "topk": "y, i = TopK(x, k)",
    "slice": "h = Neg(k) y = Slice(x, h, far, zero, k)",
    "reshape": "s = Concat<axis=0>(k, rest) y = Reshape(x, s)",
    "if": """c = Greater(k, zero)
        y = If(c) <then_branch = a () => (float[?, ?] p) { p = Concat<axis=0>(x, x) },
                   else_branch = b () => (float[?, ?] q) { q = Neg(x) }>""",
    "if of two ranks": """c = Greater(k, zero)
        y = If(c) <then_branch = a () => (float[?] p) { p = Reshape(x, rest) },
                   else_branch = b () => (float[?, ?] q) { q = Neg(x) }>""",
}
WEIGHTS = {
    "w": noise(6, 4),
    "odd": np.array([-np.inf, np.nan, 1e-42, -0.0], np.float32),
    **{"zero": [0], "rest": [-1], "far": [2**63 - 1]},
}


def proto_of(body):
    proto = model(f"g (float[n, m] x, int64[1] k) => (float[?, ?] y) {{ {body} }}", **WEIGHTS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


def assert_round_trip(function):
    text = format_function(function)
    assert format_function(parse_function(text)) == text


@pytest.mark.parametrize("name", BODIES)
def test_text_round_trips_after_every_pass(name):
    function = import_onnx(proto_of(BODIES[name]))
    assert_round_trip(function)
    for step in passes(CpuTarget()):
        assert_round_trip(function := step(function))


@pytest.mark.parametrize("name", BODIES)
def test_parsed_text_computes_what_the_model_does(name):
    proto, feed = proto_of(BODIES[name]), {"x": noise(5, 6), "k": np.array([2])}
    parsed = parse_function(format_function(import_onnx(proto)))
    assert_same(dynvm.VirtualMachine(compile_function(parsed, CpuTarget())).run(feed), oracle(proto)(feed))


@pytest.mark.parametrize("name", ["class", "0", "a b'\"\n{}", "größe", "float32", "define", "_", "min", "Map", "None"])
def test_odd_names_survive(name):
    proto = model("g (float[n] x, float[2] d) => (float[n] y) { y = Add(x, d) }", d=noise(2))
    node, source = proto.graph.node[0], proto.graph.input[0]
    source.name = source.type.tensor_type.shape.dim[0].dim_param = node.input[0] = node.name = name
    proto.graph.output[0].name = node.output[0] = name + "'"
    function = import_onnx(proto)
    assert_round_trip(function)
    parsed = parse_function(format_function(function))
    assert [param.name for param in parsed.body.params] == [name, "d"]
    assert (parsed.output_names, parsed.defaults) == ((name + "'",), function.defaults)


def test_weights_can_be_left_out():
    function = import_onnx(proto_of(BODIES["weights"]))
    short = format_function(function, weights=False)
    assert "array(float32[6, 4])" in short
    assert format_function(parse_function(short), weights=False) == short


def text_of(*lines):
    return "\n    ".join(["def main(x: float32[n]):", "define(n)", *lines, "return {'y': y}"])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("def main(:", "line 1"),
        ("", "line 1"),
        ("x = 1", "expected a `def`"),
        ("def main(x):\n    return x", "cannot read"),
        (text_of("y: float32[n] = Nothing(x)"), "line 3: 'Nothing' is not defined"),
        (text_of("y: float32[q] = Map(x, function='neg')"), "line 3: 'q' is not defined"),
        (text_of("y: float32[n] = Map(x, colour=1)"), "line 3: .*colour"),
        (text_of("y: float32[n ** 2] = Map(x, function='neg')"), r"line 3: cannot read `n \*\* 2`"),
        (text_of("y: int8[1] = Constant(array=array(int8[1], (300,)))"), "line 3: .*300"),
        (text_of("while x: pass"), "line 3: expected a node"),
        (text_of("print('executed')"), "line 3: 'print' is not defined"),
        (text_of(), "line 3: 'y' is not defined"),
    ],
)
def test_bad_text_is_refused(text, problem):
    with pytest.raises(ScriptError, match=problem):
        parse_function(text)


BRANCHES = [
    "y: float32[n]",
    "with If(condition=(n <= 3)) as [y]:",
    "    def block():",
    "        inner: float32[n] = Map(x, function='neg')",
    "        return inner",
    "    def block():",
]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (text_of(*BRANCHES, "        return inner"), "uses inner outside its scope"),
        (text_of(*BRANCHES, "        return x", "y: float32[n] = Map(inner, function='neg')"), "uses inner outside"),
        (text_of(*BRANCHES, "        return x, x"), "the branches of If differ"),
        (text_of(*BRANCHES[:-1]), "needs two blocks"),
        (text_of("y: int8[2] = Constant(array=array(int8[1]))"), "differs from its data"),
        (text_of("Read(x, define=(a,))", "y: float32[n] = Map(x, function='neg')"), "one symbol per element"),
        ("def main(x: float32[2 * n]):\n    define(n)\n    return {'y': x}", "no axis of a parameter"),
    ],
)
def test_the_verifier_catches_planted_faults(text, fault):
    with pytest.raises(ScriptError, match=f"invalid graph IR: .*{fault}"):
        parse_function(text)


def test_names_are_unique_identifiers():
    names, hints = Names(["taken"]), ["a", "a", "a_1", "", "é", "1x", "if", "taken", "a/b", "a.b"]
    given = [names(position, hint) for position, hint in enumerate(hints)]
    assert given == ["a", "a_1", "a_1_1", "v", "v_1", "v1x", "if_1", "taken_1", "a_b", "a_b_1"]
    assert names(1, "other") == "a_1"


def test_a_message_keeps_text_apart_from_values():
    n = Symbol("n")
    message = Message.of("{0} %s ", (2, n), Message.of(" and ", n + 1))
    assert (message.pieces, message.values) == (("{0} %s [2, ", "] and ", ""), (n, n + 1))
    assert str(message.map(lambda size: 7)) == "{0} %s [2, 7] and 7"
    assert str(Message.of(*[n] * (MAX_VALUES + 2))) == "n" * MAX_VALUES + "??"
