import json

import numpy as np
import pytest
from click.testing import CliRunner

import dynvm
from dynvm import lang as dv
from dynvm.cli import main
from tests.support import model, noise

PICK = """g (float[n] x, int32[m] at) => (int64[1, ?] a, int64[1, ?] b, float[m] picked) {
    a = NonZero(x)  y = Relu(x)  b = NonZero(y)  wide = Cast<to = 7>(at)  picked = Gather(x, wide)
}"""


@pytest.fixture(scope="module")
def executable():
    return dynvm.compile(model(PICK))


def test_it_names_the_nodes_that_decide_sizes_and_the_checks_that_are_left(executable):
    found = dynvm.explain(executable)
    assert [(each.name, each.bound) for each in found.data_sizes] == [("arg_where", "n"), ("arg_where_1", "n")]
    assert found.data_sizes[1].node == 'the node that gives "b" (NonZero)'
    assert found.outputs[1].text == "b: int64[1, arg_where_1]"
    assert [each.text for each in found.indices] == ["-n <= each element of at < n"]
    assert [(each.in_kernel, each.node) for each in found.checks] == [(True, 'the node that gives "picked" (Gather)')]
    assert not found.synchronisations


def test_counts_that_a_gpu_gives_together_are_one_synchronisation():
    found = dynvm.explain(dynvm.compile(model(PICK), "cuda"))
    early, with_results, at_the_end = found.synchronisations
    assert early.reads == with_results.reads == ("arg_where", "arg_where_1") and not at_the_end.reads
    assert "only if the bounds are large" in early.when and with_results.when == "once"
    assert len(found.data_sizes) == 2
    assert found.data_sizes[1].node == 'the node that gives "b" (NonZero)'


def test_a_check_in_a_branch_is_left_there_and_each_entry_has_its_own():
    @dv.function
    def first(x: dv.float32[None]):
        return -x

    @dv.function
    def second(x: dv.float32[None]):
        return dv.cond(x.sum() > 0, lambda: x.reshape(3), lambda: x)

    executable = dynvm.compile([first, second])
    found = dynvm.explain(executable, entry="second")
    assert not found.constraints
    assert [each.condition for each in found.checks] == ["size == 3"]
    assert not dynvm.explain(executable).checks


def test_long_lists_are_folded(executable):
    found = dynvm.explain(executable)
    assert "  ... and 2 more\n" in found.text(1)
    assert "more" not in found.text(None)


def test_the_command_says_the_same_of_a_model_and_its_file(executable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(model(PICK).SerializeToString())
    executable.save("m.dvm")
    np.savez("feed.npz", x=noise(900), at=np.zeros(2, np.int32))
    expected = dynvm.explain(executable, sizes={"n": 900, "m": 2})

    def run(line):
        return CliRunner().invoke(main, ["explain", *line.split()])

    assert run("m.onnx --size n=900 -s m=2").output == run("m.dvm --input feed.npz").output == f"{expected}\n"
    assert json.loads(run("m.dvm -i feed.npz --json").output)["memory"]["peak"] == expected.memory.peak
    for line, message in {
        "--size n": "give NAME=N",
        "--size k=1": "no size named 'k'\n  hint: its sizes are n, m",
        "--size n=-1": "n must be an integer from 0",
        "--size n=1 -i feed.npz": "either sizes or inputs",
        "--entry other": "no entry 'other'",
        "--target cuda": "was compiled for cpu",
        "--threads 0": "threads must be a positive integer",
    }.items():
        result = run(f"m.dvm {line}")
        assert result.exit_code == 1
        assert message in result.output
