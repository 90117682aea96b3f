"""A package imports only those that come before it."""

import ast
from pathlib import Path

import pytest

import dynvm

ROOT = Path(dynvm.__file__).parent
LAYERS = """errors files cache processes shielding ir hybrid te shape_funcs cpu gpu bytecode vm ops tuning compiler
    frontend""".split()


def layer_of(name):
    """Any other module is at the top level, as `dynvm` itself is."""
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports(path):
    """The line and the name, directly under `dynvm`, of each import, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, name, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "dynvm":
                    yield node.lineno, name


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_lower_ones(layer):
    paths = [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]
    assert paths
    assert not [
        f"{path}:{line} imports {name or 'dynvm'}"
        for path in paths
        for line, name in imports(path)
        if layer_of(name) > layer_of(layer)
    ]


def test_every_package_has_its_place():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= {*LAYERS, "cli", "explaining", "ort", "testing"}
