import re
import runpy
from pathlib import Path

import pytest

from docs import opcodes, operators

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize(
    "name", ["tutorial", "schedules", "custom-operators", "hybrid-script", "testing", "stateful", "pytorch"]
)
def test_the_examples_in_the_manual_run(name, tmp_path, monkeypatch):
    """The blocks of a page run as one file, in which each line has the number that it has on the page."""
    pieces = re.split(r"(?<=```python\n)(.*?)(?=```)", (DOCS / f"{name}.md").read_text(encoding="utf-8"), flags=re.S)
    assert len(pieces) > 1
    script = tmp_path / f"{name}.py"
    script.write_text("".join(text if at % 2 else "\n" * text.count("\n") for at, text in enumerate(pieces)), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("writer", [operators, opcodes])
def test_the_generated_pages_are_current(writer):
    assert writer.PAGE.read_text(encoding="utf-8") == writer.page(), "run `make docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_contents_name_every_page():
    contents = (DOCS / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in DOCS.glob("*.md") if f"({page.name})" not in contents] == ["README.md"]
