import re
from pathlib import Path

import dynvm.frontend.onnx.importer  # noqa: F401 (it registers the converters)
from dynvm.frontend.onnx.registry import CONVERTERS


def test_the_manual_lists_exactly_the_supported_operators():
    page = (Path(__file__).parent.parent / "docs" / "onnx.md").read_text(encoding="utf-8")
    listed = page.split("## Operators\n\n")[1].split("\n\n")[0]
    assert re.findall(r"\w+", listed) == sorted(CONVERTERS)
