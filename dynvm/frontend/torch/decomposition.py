"""Leaves a program with only operators that have converters, by PyTorch's own functionalisation and decompositions.

They trace the whole program again, which is slow, so a program that needs neither is left as it is.
"""

import copy
import operator
import warnings
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.effects import functional_target, live_nodes
from dynvm.frontend.torch.origins import origin_of
from dynvm.frontend.torch.registry import converter_for, name_of


def convertible(program: ExportedProgram) -> ExportedProgram:
    """`program`, or one that means the same. The error lists every operator that is left without a converter."""
    lacking = list(_unconvertible(program.graph_module))
    if not lacking:
        return program
    table = {op: rule for op, rule in torch.export.default_decompositions().items() if not converter_for(op)}
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # They are about PyTorch's own code.
            program = _with_one_name_for_each_buffer(program).run_decompositions(table)
    except Exception as error:  # Tracing runs any library's code, which may raise anything.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UnsupportedError(f"PyTorch cannot decompose the program ({cause}), and {_listed(lacking)}") from error
    if lacking := list(_unconvertible(program.graph_module)):
        raise UnsupportedError(_listed(lacking))
    return program


def _with_one_name_for_each_buffer(program: ExportedProgram) -> ExportedProgram:
    """PyTorch cannot functionalise a write to a tensor that has several, as Hugging Face's static caches do."""
    tensors = {**program.state_dict, **program.constants}
    first_places: dict[tuple[object, ...], int] = {}
    repeats = []
    for at, spec in enumerate(program.graph_signature.input_specs):
        if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            x = tensors[spec.target]
            key = x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype
            if (first := first_places.setdefault(key, at)) != at:
                repeats.append((at, first, spec.target))
    if not repeats:
        return program

    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
    placeholders = program.graph.find_nodes(op="placeholder")
    for at, first, name in repeats:
        placeholders[at].replace_all_uses_with(placeholders[first])
        holder = program.state_dict if name in program.state_dict else program.constants
        holder[name] = torch.empty_like(holder[name])  # Nothing reads it now.
    program.graph_module.recompile()
    return program


def _unconvertible(module: torch.fx.GraphModule) -> Iterator[Node]:
    for node in live_nodes(module.graph):
        if node.op == "get_attr":
            if isinstance(inner := operator.attrgetter(node.target)(module), torch.fx.GraphModule):
                yield from _unconvertible(inner)
        elif node.op not in ("placeholder", "output") and node.target is not operator.getitem:
            if _autocasts(node) or not converter_for(functional_target(node)):
                yield node


def _autocasts(node: Node) -> bool:
    """Tracing again spells out the casts that such a region only implies."""
    return name_of(node.target) == "higher_order.wrap_with_autocast" and bool(node.args[2])


def _listed(nodes: list[Node]) -> str:
    uses: dict[str, list[Node]] = {}
    for node in nodes:
        uses.setdefault(name_of(node.target), []).append(node)
    lines = [f"these operators are not supported: {', '.join(uses)}"]
    for first, *others in uses.values():
        lines.append(f"  at {origin_of(first)}" + (f", and {len(others)} more" if others else ""))
    return "\n".join(lines)
