"""Exports the core of a graph. Every tensor is an input of the program, so it serves for any weights."""

import contextlib
from collections.abc import Iterator

import sympy
import torch
from torch._guards import TracingContext, compile_context, tracing
from torch.export import Dim, ExportedProgram

from dynvm.dynamo.splitting import AUTOCAST_DEVICES, Parts, example_of
from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.decomposition import convertible
from dynvm.frontend.torch.guards import assumptions
from dynvm.frontend.torch.tensors import dtype_of


def export(parts: Parts) -> ExportedProgram:
    """Whatever export assumes of the sizes, Dynamo then guards: it compiles again for sizes that do not fit."""
    traced = [example_of(parts.sources[at]) for at in parts.inputs]
    with _plain_modes():
        examples = tuple(map(_stand_in, traced))
        program = torch.export.export(parts.core, examples, dynamic_shapes=tuple(map(_open_sizes, traced)))
        program = convertible(program)
    program.example_inputs = None

    ours = list(_sizes([node.meta["val"] for node in _user_inputs(program)]))
    theirs = list(_sizes(traced))
    symbols = {size: other for size, other in zip(ours, theirs, strict=True) if size.is_Symbol}
    conditions = [sympy.Eq(size.xreplace(symbols), other) for size, other in zip(ours, theirs)]
    conditions += [each.xreplace(symbols) for each in assumptions(program) if each.free_symbols <= symbols.keys()]
    for condition in conditions:
        if condition is not sympy.true:
            TracingContext.get().fake_mode.shape_env.evaluate_expr(condition)
    return program


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    """Outside Dynamo's tracing, and outside the caller's autocast, which the core spells out."""
    with tracing(None), compile_context(None), torch.inference_mode(False), torch.no_grad():
        with contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
                stack.enter_context(torch.autocast(device, enabled=False))
            yield


def _user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    nodes = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    return [node for spec, node in nodes if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT]


def _stand_in(traced: object) -> object:
    """A value like the one that Dynamo saw. Export reads no elements."""
    if isinstance(traced, torch.SymInt):
        return _hint(traced)
    if not isinstance(traced, torch._subclasses.FakeTensor):
        raise UnsupportedError(f"an input of the class {type(traced).__name__} is not supported")
    dtype_of(traced)  # It refuses what we cannot take.
    shape, strides = list(map(_hint, traced.shape)), list(map(_hint, traced.stride()))
    return torch.empty_strided(shape, strides, dtype=traced.dtype, device=traced.device)


def _hint(size: int | torch.SymInt) -> int:
    """Unlike `int`, this adds no guard."""
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        raise UnsupportedError("an input's size is marked as unbacked, which is not supported")
    return size.node.hint


def _open_sizes(traced: torch.Tensor | torch.SymInt | int) -> object:
    if isinstance(traced, torch.Tensor):
        return tuple(map(_open_sizes, traced.shape))
    return Dim.AUTO if isinstance(traced, torch.SymInt) and not traced.node.expr.is_number else Dim.STATIC


def _sizes(inputs: list[object]) -> Iterator[sympy.Expr]:
    """Of each axis of each tensor, and of each integer."""
    for value in inputs:
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            yield size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
