"""Every module has a rank, and imports only modules of its own rank or a lower one, without a cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

import dynvm

ROOT = Path(dynvm.__file__).parent
# Names on one line may not import each other. The empty name is `dynvm` itself.
RANKS = [
    ["errors"],
    ["system"],
    ["ir"],
    ["hybrid"],
    ["te"],
    ["shape_funcs"],
    ["cpu"],
    ["gpu"],
    ["bytecode"],
    ["vm"],
    ["ops"],
    ["frontend", "compiler"],
    ["targets.attention", "targets.integer_conv", "targets.matrices", "targets.reductions"],
    ["targets.cpu"],
    ["targets.gpu"],
    ["targets.cuda", "targets.opencl"],
    ["targets"],
    ["explaining"],
    ["profiling"],
    ["api"],
    [""],
    ["lang", "kernels", "script", "backend", "ort", "dynamo"],
    ["testing"],
    ["cli"],
    ["__main__"],
]
RANK = {room: rank for rank, rooms in enumerate(RANKS) for room in rooms}


def name_of(path):
    return ".".join(part for part in path.relative_to(ROOT.parent).with_suffix("").parts if part != "__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py")}


def room_of(module):
    parts = module.split(".")[1:]
    return next((room for room in (".".join(parts[:2]), ".".join(parts[:1])) if room in RANK), None)


def imports(path):
    """The modules of dynvm that a file imports, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            if node.module in MODULES:
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    yield submodule if submodule in MODULES else node.module


@pytest.fixture(scope="module")
def graph():
    return {module: set(imports(path)) - {module} for module, path in MODULES.items()}


def test_every_module_has_a_rank_and_every_rank_a_module():
    assert {room_of(module) for module in MODULES} == set(RANK)


def test_a_module_imports_only_its_own_room_and_lower_ones(graph):
    assert not [
        f"{module} imports {imported}"
        for module in graph
        for imported in graph[module]
        if room_of(imported) != room_of(module) and RANK[room_of(imported)] >= RANK[room_of(module)]
    ]


def test_no_modules_import_each_other(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_converter_imports_another(graph):
    """What two converters share is an operator's meaning, which belongs in `ops`."""
    converters = {module for module in graph if ".converters." in module}
    assert converters
    assert not [f"{module} imports {imported}" for module in converters for imported in graph[module] & converters]
