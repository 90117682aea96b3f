import re
import runpy
from pathlib import Path

import pytest

import dynvm.frontend.onnx.importer  # noqa: F401 (it registers the converters)
from dynvm.frontend.onnx.registry import CONVERTERS

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize("name", ["tutorial", "schedules", "custom-operators", "hybrid-script", "testing"])
def test_the_examples_in_the_manual_run(name, tmp_path, monkeypatch):
    """The blocks of a page run as one file, in which each line has the number that it has on the page."""
    pieces = re.split(r"(?<=```python\n)(.*?)(?=```)", (DOCS / f"{name}.md").read_text(encoding="utf-8"), flags=re.S)
    assert len(pieces) > 1
    script = tmp_path / f"{name}.py"
    script.write_text("".join(text if at % 2 else "\n" * text.count("\n") for at, text in enumerate(pieces)), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


def test_the_manual_lists_exactly_the_supported_operators():
    page = (DOCS / "onnx.md").read_text(encoding="utf-8")
    listed = page.split("## Operators\n\n")[1].split("\n\n")[0]
    assert re.findall(r"\w+", listed) == sorted(CONVERTERS)
