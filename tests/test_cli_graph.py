import os
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from dynvm.cli import main
from tests.support import model

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
SVG = "{http://www.w3.org/2000/svg}"
POSITIVE = """g (float[n, 4] x) => (int64[2, m] at, float[n, 4] y) {
    scaled = Mul(x, w) above = Greater(scaled, zero) at = NonZero(above) e = Exp(x) y = Neg(e) }"""
NESTED = """g (float[n] x, int64 trips, bool flag) => (float[n] y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool on, float[n] s) => (bool go, float[n] t) {
        go = Identity(on)
        t = If(flag) <then_branch = a () => (float[n] u) { u = Exp(s) },
                      else_branch = c () => (float[n] v) { v = Sin(s) }>
    }> }"""


@pytest.fixture
def graph(tmp_path):
    def graph(proto, name, *flags):
        (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
        result = CliRunner().invoke(main, ["graph", str(tmp_path / "m.onnx"), "-o", str(tmp_path / name), *flags])
        return (tmp_path / name).read_bytes() if result.exit_code == 0 else result.stderr

    return graph


def positive():
    return model(POSITIVE, w=np.float32([1, 2, 3, 4]), zero=np.float32(0))


def texts(svg, kind):
    groups = (group for group in ElementTree.fromstring(svg).iter(f"{SVG}g") if group.get("class") == kind)
    return [[text.text.strip() for text in group.iter(f"{SVG}text")] for group in groups]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_nodes_are_grouped_by_kernel_and_marked_if_data_decides_their_size(graph, target):
    dot = graph(positive(), "m.dot", "--target", target).decode()
    boxes = [re.findall(r'bgcolor="([^"]+)"><b>(\w+)</b>', line) for line in dot.split("\n")]
    assert {("Mul", "Greater", "NonZero"), ("Exp", "Neg")} <= {tuple(kind for _, kind in box) for box in boxes}
    assert {kind for box in boxes for colour, kind in box if colour != "white"} == {"NonZero"}
    (found,) = re.findall(r"read (\w+) ≤ 4 \* n", dot)
    assert f"int64[2, {found}]" in dot and "float32[n, 4]" in dot and "weights 16 bytes" in dot


def test_a_node_that_a_pattern_took_over_is_still_listed(graph):
    text = """g (float[2, n, 8] q, float[2, 8, m] k, float[2, m, 8] v) => (float[2, n, 8] y) {
        scores = MatMul(q, k) shares = Softmax(scores) y = MatMul(shares, v) }"""
    (box,) = [line for line in graph(model(text), "m.dot").decode().split("\n") if "attention" in line]
    assert re.findall(r"<b>(\w+)</b>", box) == ["MatMul", "Softmax", "MatMul"]


def test_a_tensor_that_is_read_far_below_is_named_in_place_of_a_long_edge(graph):
    chain = " ".join(f"x{at + 1} = MatMul(x{at}, again)" for at in range(24))
    proto = model(f"g (float[n, n] x0, float[n, n] again) => (float[n, n] x24) {{ {chain} }}")
    dot = graph(proto, "m.dot", "--dim", "n=4").decode()
    assert dot.count("n1 -> ") + dot.count(">from again<") == 24 and ">from again<" in dot


def test_a_pinned_size_is_drawn_as_its_number(graph):
    dot = graph(positive(), "m.dot", "--dim", "n=3").decode()
    assert "float32[3, 4]" in dot and "≤ 12" in dot


def test_branches_and_loops_are_nested(graph):
    depth, depths = 0, {}
    for line in graph(model(NESTED), "m.dot").decode().split("\n"):
        depth += line.startswith("subgraph") - (line == "}")
        depths |= dict.fromkeys(re.findall(r"<b>(\w+)</b>", line)[-1:], depth)
    assert depths["Exp"] == depths["Sin"] == 3 and depths["If"] == 2 and depths["Loop"] == 1


@needs_graphviz
def test_graphviz_draws_it(graph):
    assert graph(model(NESTED), "m.png").startswith(b"\x89PNG")
    assert ["float32[n, 4]"] in texts(graph(positive(), "m.svg"), "edge")


@needs_graphviz
def test_names_stay_text(graph):
    names = ['a"b', "c\\", "\\N\\G\\l", "<b>&amp;</td>]]>", "}; x -> y", "é名"]
    shown = {name: name for name in names} | {"two\nlines\0": "two\\nlines\\x00"}
    proto = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    (given,), (node,), (result,) = proto.graph.input, proto.graph.node, proto.graph.output
    for name, expected in shown.items():
        given.name = node.input[0] = node.name = given.type.tensor_type.shape.dim[0].dim_param = name
        result.name = node.output[0] = name * 2
        assert texts(graph(proto, "m.svg"), "node") == [[expected], ["neg", "Neg", "", expected], [expected * 2]]


def test_without_graphviz_only_dot_is_written(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs Graphviz" in graph(positive(), "m.svg")
    assert "end it in .svg" in graph(positive(), "m.jpeg")
    assert graph(positive(), "m.dot").startswith(b"digraph")
    assert sorted(os.listdir(tmp_path)) == ["m.dot", "m.onnx"]


def test_a_failure_of_graphviz_is_passed_on(graph, tmp_path, monkeypatch):
    (tmp_path / "dot").write_text("#!/bin/sh\necho no fonts >&2; exit 1\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no fonts" in graph(positive(), "m.png") and not (tmp_path / "m.png").exists()
