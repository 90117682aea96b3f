"""Faults are planted in the ONNX converters, so the peer stays right."""

import importlib.util
import subprocess
import sys

import attrs
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import dynvm
from dynvm.cli import main
from dynvm.frontend.onnx import importer  # noqa: F401 (it registers the converters)
from dynvm.frontend.onnx.registry import CONVERTERS
from dynvm.ir import sizes
from dynvm.ops import builder
from dynvm.ops import elementwise as ew
from dynvm.testing import Fault, check, models
from dynvm.testing.peers import Peer, PeerError
from tests.support import model, noise

CHAIN = "g (float[n, m] x) => (float[n, m] y) { a = Abs(x) b = Neg(a) y = Exp(b) }"
# Negation is off by a rounding, and then decides: `x` and `b` are level.
LEVEL = "a = Neg(x) b = Abs(a) c = Abs(x) more = Greater(b, c)"
TIE = f"g (float[n] x) => (int64[1, ?] y) {{ {LEVEL} y = NonZero(more) }}"
TIE_IN_A_LOOP = f"""g (float[n] x) => (bool[2, n] y) <int64 two = {{2}}, bool yes = {{1}}> {{
    y = Loop(two, yes) <body = b (int64 i, bool go) => (bool on, bool[n] more) {{ on = Identity(go) {LEVEL} }}>
}}"""


@pytest.fixture
def plant(monkeypatch):
    def plant(name, function):
        monkeypatch.setitem(CONVERTERS, name, attrs.evolve(CONVERTERS[name], function=function))

    return plant


def wrong_at_size_one(x):
    return ew.add(ew.multiply(x, -1), ew.cast(builder.scalar(sizes.equal(x.shape[-1], 1)), x.dtype))


def fault_of(graph, **options):
    with pytest.raises(Fault) as caught:
        check(model(graph), **options)
    return caught.value


def test_the_command_reports_what_it_reached_and_leaves_nothing_behind(tmp_path):
    graph = """g (float[n, 3] x) => (int64[2, ?] at, float[n, 3] y) <float two = {2}> {
        high = Greater(x, two)
        at = NonZero(high)
        sum = ReduceSum<keepdims = 0>(x)
        much = Greater(sum, two)
        y = If(much) <then_branch = t () => (float[n, 3] a) { a = Neg(x) },
                      else_branch = e () => (float[n, 3] b) { b = Abs(x) }>
    }"""
    onnx.save(model(graph), tmp_path / "m.onnx")
    limits = ["--examples", "100", "--seconds", "600", "--size", "n=0:9"]  # The count ends it on any machine.
    command = [sys.executable, "-m", "dynvm", "check", "m.onnx", *limits]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert '"at" (NonZero): reached 0, 1, its bound' in done.stdout and "(If): both ways" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("against", ["onnxruntime", "reference"])
def test_a_node_that_is_wrong_only_at_size_one_is_shrunk_named_and_saved(plant, tmp_path, monkeypatch, against):
    plant("Neg", wrong_at_size_one)
    monkeypatch.chdir(tmp_path)
    onnx.save(model(CHAIN), "m.onnx")
    result = CliRunner().invoke(main, ["check", "m.onnx", "--against", against])
    assert result.exit_code == 1 and 'first at the node that gives "b" (Neg)' in result.stderr
    assert np.load("m.fault.npz")["x"].tolist() == [[0]]
    assert CliRunner().invoke(main, ["run", "m.onnx", "--input", "m.fault.npz"]).stdout == "y: float32[1, 1]\n"


@pytest.mark.parametrize("graph", [TIE, TIE_IN_A_LOOP], ids=["plain", "loop"])
def test_a_near_tie_is_excused_but_a_fault_that_tips_it_is_not(plant, graph):
    plant("Neg", lambda x: ew.multiply(x, -1.0000002))
    assert "differ only through rounding or a near-tie" in check(model(graph), examples=15)
    plant("Neg", lambda x: ew.multiply(x, -1.01))
    assert fault_of(graph).node.startswith('the node that gives "a" (Neg)')


def test_what_onnx_leaves_open_is_only_counted():
    graph = "g (float[n] x) => (int32[n] y) { root = Sqrt(x) y = Cast<to = 6>(root) }"
    assert "leaves the result open" in check(model(graph), examples=15)


def test_a_wrong_decision_is_not_excused_as_a_tie(plant):
    plant("Greater", lambda a, b: ew.less_equal(b, a))
    assert fault_of(TIE).node == 'the node that gives "more" (Greater)'


def test_a_fault_that_needs_fusion_is_found(monkeypatch):
    """It goes away when `a` is an output."""
    compile = dynvm.compile

    def miscompile(proto, target):
        proto = onnx.ModelProto.FromString(proto.SerializeToString())
        if "a" not in [each.name for each in proto.graph.output]:
            for node in proto.graph.node:
                node.op_type = node.op_type.replace("Neg", "Identity")
        return compile(proto, target)

    monkeypatch.setattr(models.api, "compile", miscompile)
    assert fault_of(CHAIN).node == 'the node that gives "b" (Neg)'


def test_refusing_what_the_peer_runs_is_a_fault_even_on_entry(plant):
    def fussy(x):
        builder.require(sizes.less(0, x.shape[0]), "no rows")
        return ew.multiply(x, -1)

    plant("Neg", fussy)
    fault = fault_of(CHAIN)
    assert "dynvm refuses an input that ONNX Runtime runs" in str(fault) and fault.feed["x"].shape == (0, 0)


def test_a_peer_that_crashes_is_only_counted(monkeypatch):
    run = Peer.run

    def crashing(self, source, feed):
        if feed and not feed["x"].size:
            self._process and self._process.kill()
            self._keys.setdefault(source, 0)
        return run(self, source, feed)

    monkeypatch.setattr(Peer, "run", crashing)
    report = check(model(CHAIN), examples=6, sizes={"m": 2, "n": (0, 5)})
    assert "refused by ONNX Runtime alone, or crash it" in report and " agree" in report


def test_a_peer_that_refuses_everything_is_no_pass(monkeypatch):
    def refusing(self, source, feed):
        if feed:
            raise PeerError("never")

    monkeypatch.setattr(Peer, "run", refusing)
    with pytest.raises(dynvm.InputError, match="no input was run by both engines: never"):
        check(model(CHAIN), examples=3)


def test_random_nodes_read_the_same_noise_in_both():
    graph = """g (float[n, 3] x) => (float[n, 3] y, int32[n, 2] picks) {
        a = RandomNormalLike(x) b = RandomUniform<shape = [3]>() c = Bernoulli(b) s = Sum(a, b, c) y = MatMul(s, w)
        picks = Multinomial<sample_size = 2>(x)
    }"""
    assert "read fixed noise instead: 4" in check(model(graph, w=noise(3, 3)), examples=10)


def test_an_empty_batch_splits_into_heads_as_in_onnx_runtime():
    graph = """g (float[b, n, 8] x) => (float[b, n, 2, 4] y) <int64[2] heads = {-1, 4}> {
        lead = Shape<end = 2>(x) to = Concat<axis = 0>(lead, heads) y = Reshape<allowzero = 1>(x, to)
    }"""
    assert "5 agree" in check(model(graph), sizes={"b": 0}, examples=5)


def test_the_emulator_can_be_checked():
    assert " agree" in check(model(CHAIN), device="cuda-emulated", examples=5, sizes={"n": (0, 3), "m": (1, 5)})


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(dynvm.UnsupportedError, match="pip install onnxruntime"):
        check(model(CHAIN))
    monkeypatch.delitem(sys.modules, "dynvm.testing")
    with pytest.raises(dynvm.UnsupportedError, match=r"pip install '\.\[testing\]'"):
        importlib.import_module("dynvm.testing")


@pytest.mark.parametrize(
    ("args", "words"),
    [(["m.dvm"], "a peer needs the ONNX model"), (["no.onnx"], "cannot read"), (["m.onnx", "--size", "n"], "NAME=4")],
)
def test_mistakes(args, words):
    result = CliRunner().invoke(main, ["check", *args])
    assert result.exit_code == 1 and words in result.stderr
