import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import dynvm
from dynvm.cli import main
from tests.support import assert_same, model, noise

X, AT = noise(5), np.array([3, 0])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = model("g (float[n] x, int64[m] at) => (float[m] file, float[n] y) { file = Gather(x, at) y = Neg(x) }")
    Path("model.onnx").write_bytes(proto.SerializeToString())
    Path("odd.onnx").write_bytes(model("g (float[n] x) => (float[n] y) { y = local.Odd(x) }").SerializeToString())
    np.savez("feed.npz", x=X, at=AT)
    for name, array in {"x": X, "at": AT, "far": AT + 9, "objects": np.array([None])}.items():
        np.save(name, array)
    for name in "junk.npy", "junk.onnx", "junk.dvm":
        Path(name).write_text("not what the name says")
    np.savez_compressed("torn.npz", x=np.arange(1000))
    torn = bytearray(Path("torn.npz").read_bytes())
    torn[55:90] = b"\xff" * 35
    Path("torn.npz").write_bytes(torn)


def command(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("inputs", ["--input feed.npz", "-i at=at.npy -i x=x.npy"])
@pytest.mark.parametrize("file", ["model.onnx", "model.dvm", "compiled"])
def test_compile_and_run(file, inputs):
    assert command("compile model.onnx").exit_code == command("compile model.onnx -o compiled").exit_code == 0
    result = command(f"run {file} {inputs} -o out.npz")
    assert (result.exit_code, result.stdout) == (0, "file: float32[2]\ny: float32[5]\n")
    with np.load("out.npz") as outputs:
        assert_same([outputs["file"], outputs["y"]], [X[AT], -X])


def test_inspect():
    brief, full = (command(f"inspect model.onnx {flag}").stdout for flag in ("", "--loops"))
    assert brief.startswith("inputs\n  x: float32[n]\n  at: int64[m]\noutputs\n  file: float32[m]\n")
    assert "invoke" in brief and "def kernel(" not in brief
    assert "def kernel(" in full


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile absent.onnx", "absent.onnx"),
        ("compile junk.onnx", "ModelError: "),
        ("compile odd.onnx", "Odd"),
        ("compile model.onnx --target abacus", "'abacus' is not available"),
        ("compile model.onnx -o model.onnx", "is the model itself"),
        ("compile model.onnx -o absent/model.dvm", "cannot write absent/model.dvm"),
        ("compile model.onnx -o .", "cannot write .: Is a directory"),
        ("inspect junk.dvm", "is not a .dvm file"),
        ("run absent.dvm", "cannot read absent.dvm"),
        ("run model.onnx -i x=x.npy", "missing input at"),
        ("run model.onnx -i feed.npz -i z=x.npy", "unknown input 'z'"),
        ("run model.onnx -i feed.npz -i x=x.npy", "'x' is given twice"),
        ("run model.onnx -i x.npy", "give NAME=X.npy"),
        ("run model.onnx -i x=absent.npy", "cannot read absent.npy"),
        ("run model.onnx -i x=junk.npy", "junk.npy is not an .npy"),
        ("run model.onnx -i x=objects.npy", "objects.npy is not an .npy"),
        ("run model.onnx -i torn.npz", "is damaged"),
        ("run model.onnx -i x=x.npy -i at=far.npy -o out.npz", "DataError: index 12 is out of range"),
        ("run model.onnx -i feed.npz --threads 0", "threads must be a positive integer"),
        ("run model.onnx -i feed.npz -o absent/out.npz", "cannot write absent/out.npz"),
    ],
)
def test_a_failure_is_one_short_message_and_changes_no_file(line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = command(line)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr and result.stderr.count("\n") <= 4
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_package_runs_as_a_program(tmp_path):
    root = Path(dynvm.__file__).parent.parent
    result = subprocess.run(
        [sys.executable, "-m", "dynvm", "run", tmp_path / "junk.dvm"], cwd=root, capture_output=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith(b"FileError: ") and b"Traceback" not in result.stderr


def test_an_entry_is_chosen_and_a_list_comes_out_item_by_item(tmp_path):
    from dynvm import lang as dv

    @dv.function
    def same(x: dv.float32[None]):
        return x

    @dv.function
    def halves(x: dv.float32[None]):
        return [x[::2], x[1::2]], x.size

    dynvm.compile([same, halves]).save(tmp_path / "m.dvm")
    np.savez(tmp_path / "in.npz", x=noise(5))
    arguments = ["run", tmp_path / "m.dvm", "--entry", "halves", "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    saved = np.load(tmp_path / "out.npz")
    assert_same([saved[name] for name in ("output_0.0", "output_0.1", "output_1")], [noise(5)[::2], noise(5)[1::2], 5])
