"""The sdist and the wheel. With DYNVM_TEST_LONG set, as by `make test-install`, pip also installs them afresh."""

import email
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import dynvm
from tests.support import assert_same, model, noise

ROOT = Path(__file__).parent.parent
X, W = noise(5, 4), noise(4, 3)
GRAPH = "g (float[n, 4] x) => (int64[2, ?] y) { p = MatMul(x, w) r = Relu(p) y = NonZero(r) }"
PROGRAM = """
import sys, numpy as np, dynvm
from dynvm import kernels, lang, ort, script

assert dynvm.__file__.startswith(sys.argv[1]), dynvm.__file__
np.savez("python.npz", y=dynvm.VirtualMachine(dynvm.compile("model.onnx"))(np.load("x.npy")))
"""

long = pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make test-install` runs this")


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, source, into):
    run(sys.executable, "-c", f"import sys, setuptools.build_meta as m; m.build_{kind}(sys.argv[1])", into, cwd=source)
    (made,) = into.iterdir()
    return made


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, since building writes beside the source."""
    made = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "dynvm", ignore=made)


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    """Unpacked."""
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(build("sdist", source, tmp_path_factory.mktemp("sdist"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"dynvm-{dynvm.__version__}"


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    return build("wheel", sdist, tmp_path_factory.mktemp("wheel"))


def check_use(python, command, home, folder, **environment):
    """The dynvm that is under `home` compiles and runs a model in `folder`, from Python and as a command."""
    onnx.save(model(GRAPH, w=W), folder / "model.onnx")
    np.save(folder / "x.npy", X)
    run(*python, "-c", PROGRAM, home, cwd=folder, **environment)
    run(*command, "compile", "model.onnx", "-o", "model.dvm", cwd=folder, **environment)
    run(*command, "run", "model.dvm", "--input", "x=x.npy", "-o", "command.npz", cwd=folder, **environment)
    for name in "python.npz", "command.npz":
        assert_same(np.load(folder / name)["y"], np.argwhere(X @ W > 0).T)


def test_the_wheel_is_built_from_the_sdist_and_works_without_the_checkout(source, sdist, wheel, tmp_path):
    """One test, so that workers in parallel do not each build them."""
    assert {name for name in files_in(source) if ".egg-info/" not in name} <= files_in(sdist)

    assert wheel.name == f"dynvm-{dynvm.__version__}-py3-none-any.whl"
    home, info = tmp_path / "home", f"dynvm-{dynvm.__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(home)
    assert {path.name for path in home.iterdir()} == {"dynvm", info}
    assert files_in(home / "dynvm") == files_in(source / "dynvm") >= {"py.typed"}
    metadata = email.message_from_bytes((home / info / "METADATA").read_bytes())
    assert metadata["Version"] == dynvm.__version__ and "Typing :: Typed" in metadata.get_all("Classifier")

    # With -S, the hook of an editable install cannot fill in what the wheel lacks.
    python, path = [sys.executable, "-S"], os.pathsep.join([str(home), sysconfig.get_path("platlib")])
    entry = "import importlib.metadata as m; m.distribution('dynvm').entry_points['dynvm'].load()()"
    check_use(python, [*python, "-c", entry], home, tmp_path, PYTHONPATH=path, PATH="")


def check_install(folder, *requirements):
    """In a new venv, with an empty cache, and no program on the PATH but git."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    programs = folder / "venv/bin"
    (programs / "git").symlink_to(shutil.which("git"))
    bare = {"PATH": str(programs), "DYNVM_CACHE_DIR": str(folder / "cache")}
    run("python", "-m", "pip", "install", "--no-compile", *requirements, cwd=folder, **bare)
    check_use(["python"], ["dynvm"], folder / "venv", folder, **bare)


@long
def test_pip_installs_the_wheel(wheel, tmp_path):
    check_install(tmp_path, wheel)


@long
def test_pip_installs_from_a_git_url(source, tmp_path):
    clone = shutil.copytree(source, tmp_path / "repository", ignore=shutil.ignore_patterns("*.egg-info"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in ["init"], ["add", "."], ["commit", "-m", "All"]:
        run(*git, *arguments, cwd=clone)
    check_install(tmp_path, f"git+{clone.as_uri()}")


@long
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest versions have no wheels for later Pythons")
def test_the_oldest_dependencies_that_are_allowed_suffice(wheel, tmp_path):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    check_install(tmp_path, wheel, *(each.replace(">=", "==") for each in dependencies))
