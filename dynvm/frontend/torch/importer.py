"""Turns an exported program into a function of the graph IR.

The inputs are the user's, and then each buffer that the program changes, which is state. The outputs are the user's,
and then the new value of each of those buffers and of each input that it changes.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from dynvm.errors import InputError, UnsupportedError, located
from dynvm.frontend.limits import Limits
from dynvm.frontend.torch import guards
from dynvm.frontend.torch.archive import open_archive
from dynvm.frontend.torch.decomposition import convertible
from dynvm.frontend.torch.effects import live_nodes
from dynvm.frontend.torch.pytrees import nesting_of, parameters_of
from dynvm.frontend.torch.registry import Built
from dynvm.frontend.torch.scalars import Operand, as_tensor
from dynvm.frontend.torch.tensors import Weights, dtype_of
from dynvm.frontend.torch.walk import build_graph
from dynvm.ir.dtypes import bool_, float64, int64
from dynvm.ir.graph import Array, Function, TensorType, Type
from dynvm.ir.names import Names
from dynvm.ir.nesting import CallNesting, Key, Nesting
from dynvm.ir.sizes import Size, Symbol
from dynvm.ir.states import State
from dynvm.ops.builder import Builder, Halves, Tensor, current

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_NUMBERS = {torch.SymInt: int64, torch.SymFloat: float64, torch.SymBool: bool_}


def import_torch(source: object, dims: object = None, constants: Mapping[str, torch.Tensor] | None = None) -> Function:
    """The graph IR for an `ExportedProgram` or the path of a `.pt2`. `source` and `dims` come from the user.

    `constants` fixes the values of some of the program's inputs, by name.
    """
    constants = constants or {}
    limits = Limits(dims)
    exported = open_archive(Path(source)) if isinstance(source, str | os.PathLike) else source
    if not isinstance(exported, ExportedProgram):
        raise InputError("a PyTorch module must be exported first\n  hint: compile torch.export.export(module, inputs)")
    saved_guards = guards.saved_guards(exported)
    program = convertible(exported)
    outputs = program.graph_signature.output_specs
    weights = Weights()
    first_state = {spec.target: _weight(program, spec.target, weights) for spec in outputs if spec.kind in _STATE}
    user_types = {name: kind for name, kind in _user_types(program) if name not in constants}
    state_names = {target: _unused(target, user_types) for target in first_state}
    defaults = {state_names[target]: array for target, array in first_state.items()}

    halves = Halves()
    with Builder(halves=halves).active() as builder:
        types = [*user_types.items(), *((name, array.type) for name, array in defaults.items())]
        params, symbols = limits.inputs(types, builder)
        limits.need_all_used()
        inputs = {param.name: Tensor(param) for param in params}
        inputs |= {name: builder.constant(weights.array(tensor)) for name, tensor in constants.items()}
        parameters = _parameters(program)
        guards.check_symbols(program, {name: inputs[name] for name in user_types})
        guards.check_saved_guards(saved_guards, parameters, inputs)

        state = {target: inputs[name] for target, name in state_names.items()}
        values = build_graph(program.graph_module, weights, list(_placeholders(program, inputs, state, weights)))
        returned = [value for spec, value in zip(outputs, values) if spec.kind is OutputKind.USER_OUTPUT]
        results, result = _results(program, returned)
        updates: dict[str, str] = {}
        for spec, value in zip(outputs, values):
            if spec.kind in (*_STATE, OutputKind.USER_INPUT_MUTATION):
                name = state_names[spec.target] if spec.kind in _STATE else spec.target
                updates[name] = f"{name}.updated"
                results[updates[name]] = as_tensor(value, inputs[name].dtype)
        body = builder.block(list(results.values()), params, symbols)
    return Function(
        body,
        tuple(results),
        defaults,
        in_halves={origin: dtype for origin, dtype in halves.declared.items() if dtype.is_half},
        state=tuple(State(name, updates[name]) for name in defaults),
        updates=updates,
        nesting=CallNesting(parameters, result),
    )


def _unused(name: str, taken: dict[str, Type]) -> str:
    """A buffer may have the name of one of the module's arguments."""
    return f"self.{name}" if name in taken else name


def _weight(program: ExportedProgram, target: str, weights: Weights) -> Array:
    try:
        return weights.array(program.state_dict[target] if target in program.state_dict else program.constants[target])
    except UnsupportedError as error:
        raise UnsupportedError(located(str(error), f"weight {target!r}")) from None


def _user_types(program: ExportedProgram) -> Iterator[tuple[str, Type]]:
    """Every size that export left open gets a symbol of its own. `guards` relates them."""
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
        if spec.kind is InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument):
            try:
                yield node.name, _input_type(node.name, node.meta["val"])
            except UnsupportedError as error:
                raise UnsupportedError(located(str(error), f"input {node.name!r}")) from None


def _input_type(name: str, declared: object) -> TensorType:
    def size(axis: int, given: int | torch.SymInt) -> Size:
        is_open = isinstance(given, torch.SymInt) and not given.node.expr.is_number
        return Symbol(f"{name}_{axis}") if is_open else int(given)

    if isinstance(declared, torch.Tensor):
        return TensorType(dtype_of(declared), tuple(size(*each) for each in enumerate(declared.shape)))
    if type(declared) not in _NUMBERS:
        raise UnsupportedError(f"an input of the class {type(declared).__name__} is not supported")
    return TensorType(_NUMBERS[type(declared)], ())


def _placeholders(
    program: ExportedProgram, inputs: dict[str, Tensor], state: dict[str, Tensor], weights: Weights
) -> Iterator[Built]:
    live = set(live_nodes(program.graph))
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
        if node not in live:
            yield None
        elif spec.kind is InputKind.USER_INPUT:
            yield spec.arg.value if isinstance(spec.arg, ConstantArgument) else inputs[node.name]
        elif spec.kind in _WEIGHTS:
            yield state.get(spec.target) or current().constant(_weight(program, spec.target, weights))
        else:
            raise UnsupportedError(f"the input {node.name!r} is a {spec.kind.name.lower()}, which is not supported")


def _parameters(program: ExportedProgram) -> Nesting:
    arguments = (spec.arg for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT)

    def leaf(path: tuple[Key, ...]) -> Nesting:
        argument = next(arguments)
        if isinstance(argument, ConstantArgument):
            return Nesting("constant", argument.value)
        return Nesting("leaf", argument.name)

    return parameters_of(program, leaf)


def _results(program: ExportedProgram, returned: list[Operand]) -> tuple[dict[str, Tensor], Nesting]:
    """The user's outputs, named after their places in the result. None and text are no outputs."""
    values = iter(returned)
    names = Names()
    results: dict[str, Tensor] = {}

    def leaf(path: tuple[Key, ...]) -> Nesting:
        value = next(values)
        if value is None or isinstance(value, str):
            return Nesting("constant", value)
        words = path if path and isinstance(path[0], str) else ("output", *path)
        name = names(path, "_".join(map(str, words)))
        results[name] = as_tensor(value)
        return Nesting("leaf", name)

    return results, nesting_of(program.call_spec.out_spec, leaf)
