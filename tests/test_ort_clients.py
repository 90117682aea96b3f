"""Packages that import `onnxruntime` themselves give the same answers on dynvm, with the models that they bundle.

Each side runs this file as a script, and is switched as docs/switching.md says.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
LINES = ["Compile once, run at any size", "Invoice 2048: total 317.50", "DYNAMIC SHAPES"]


def magika():
    from magika import Magika

    names = "README.md", "Makefile", "pyproject.toml", "dynvm/system/cache.py", "docs/performance.svg"
    client = Magika()
    results = client.identify_paths([*(ROOT / name for name in names), sys.executable])
    results.append(client.identify_bytes(json.dumps([{"size": n} for n in range(50)]).encode()))
    return {
        "answers": [[str(result.dl.label), str(result.output.label)] for result in results],
        "scores": [result.score for result in results],
    }


def rapidocr():
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (640, 240), "white")
    for row, line in enumerate(LINES):
        ImageDraw.Draw(page).text((20, 20 + 70 * row), line, "black", ImageFont.load_default(40 - 6 * row))
    models = Path(rapidocr.__file__).parent / "models"  # named outright, so that nothing can be downloaded
    paths = {f"{part}.model_path": str(*models.glob(f"*_{part.lower()}_*.onnx")) for part in ("Det", "Cls", "Rec")}
    client = rapidocr.RapidOCR(params=paths)
    results = list(map(client, [page, page.rotate(180), page.rotate(7, expand=True), page.crop((0, 80, 450, 150))]))
    assert not client(Image.new("RGB", (200, 200), "white")).txts
    return {
        "answers": [[result.txts, result.boxes.tolist()] for result in results],
        "scores": [score for result in results for score in result.scores],
    }


def same_answers(client):
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, "-P", __file__, client, side]))
        for side in ("dynvm.ort", "onnxruntime")
    )
    assert (ours["native"], theirs["native"]) == (False, True)
    assert ours["answers"] == theirs["answers"]
    np.testing.assert_allclose(ours["scores"], theirs["scores"], rtol=0, atol=1e-4)
    return ours["answers"]


def test_magika():
    assert {"markdown", "python", "json"} <= {label for _, label in same_answers("magika")}


@pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make test-clients` runs this")
def test_rapidocr():
    assert same_answers("rapidocr")[0][0] == LINES


if __name__ == "__main__":
    sys.modules["onnxruntime"] = importlib.import_module(sys.argv[2])
    found = {"magika": magika, "rapidocr": rapidocr}[sys.argv[1]]()
    print(json.dumps(found | {"native": "onnxruntime.capi" in sys.modules}))
