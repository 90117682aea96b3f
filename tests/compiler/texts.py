"""Helps to test a pass as IR text before and after."""

import re
import textwrap

import dynvm.frontend.onnx.importer
import dynvm.targets.cuda.target
import dynvm.targets.opencl.target
import dynvm.targets.registry  # noqa: F401 (These import every operator, which the parser finds by name.)
from dynvm.ir.graph_parser import parse_function
from dynvm.ir.graph_text import format_function
from dynvm.ir.graph_verifier import verify_function


def parsed(text):
    return parse_function(textwrap.dedent(text))


def canonical(function):
    """The text, with values numbered in order, since passes are free to name them."""
    text, names = format_function(function, origins=False), {}
    for name in re.findall(r"(\w+): \w+\[", text):
        names.setdefault(name, f"v{len(names)}")
    return re.sub(r"(?<![\w'])\w+(?![\w'=(])", lambda word: names.get(word[0], word[0]), text)


def rewrites(step, before, after):
    result = step(parsed(before))
    verify_function(result)
    assert canonical(result) == canonical(parsed(after))
