"""Runs the scripts of `recipes/`, which export models with their users' own tools.

A script runs once, in a folder of its own, and leaves `model.onnx` and three feeds there. The packages that only it
needs go into a venv that lies over the present one.
"""

import hashlib
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_RECIPES = Path(__file__).resolve().parent / "recipes"


def run_recipe(name: str, packages: Sequence[str], cache: Path, path: Path) -> None:
    import onnx

    folder = cache / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    python = _python_with(packages, cache) if packages else sys.executable
    subprocess.run([python, _RECIPES / f"{name}.py"], cwd=folder, check=True)
    onnx.save(onnx.load(folder / "model.onnx"), path)


def saved_feeds(folder: Path) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(path)) for path in sorted(folder.glob("feed_*.npz"))]


def _python_with(packages: Sequence[str], cache: Path) -> Path:
    venv = cache / "venvs" / hashlib.sha1(" ".join(packages).encode()).hexdigest()[:8]
    python = venv / "bin" / "python"
    if not (venv / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        (site,) = venv.glob("lib/*/site-packages")
        (site / "beneath.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (venv / "ready").touch()
    return python
