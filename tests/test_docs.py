import re
import runpy
from pathlib import Path

import pytest

from docs import operators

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


def test_the_page_of_operators_is_current():
    assert operators.PAGE.read_text(encoding="utf-8") == operators.page(), "run `make docs`"
