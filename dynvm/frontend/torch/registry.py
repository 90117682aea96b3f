"""The table of converters.

A converter has the parameters of its operator's schema, in order, and is given every one of them: those before the
schema's `*` by position, and the others by name. It does not get those that say only where and how a tensor is stored,
nor a `dtype` or a `generator`.
It may instead ask by keyword for `result`, the dtype that PyTorch declares for its first output, which settles type
promotion; and for the FX `node`.

A tensor is a `Tensor`, a `SymInt` is a `Size`, and any other number is a `Scalar`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import attrs
import torch

from dynvm.frontend.torch.scalars import Operand, function_named

# What a node gives. A `Subgraph` is an operand of control flow.
Built: TypeAlias = "Operand | Subgraph | Sequence[Built] | None"
Subgraph: TypeAlias = Callable[[Sequence[Operand]], list[Operand]]
Function = TypeVar("Function", bound=Callable[..., Built])

_UNSEEN = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "generator"}


@attrs.frozen
class Converter:
    function: Callable[..., Built]
    context: frozenset[str] = frozenset()  # which of "result" and "node" it asks for


CONVERTERS: dict[str, Converter] = {}  # by full name, as in "aten.add.Tensor" and "higher_order.cond"


def converts(*overloads: str, namespace: str = "aten") -> Callable[[Function], Function]:
    """Each overload is named as in "add.Tensor". A name without a dot is the default overload."""

    def register(function: Function) -> Function:
        context = frozenset({"result", "node"} & inspect.signature(function).parameters.keys())
        for overload in overloads:
            is_whole = "." in overload or namespace == "higher_order"
            name = f"{namespace}.{overload}" if is_whole else f"{namespace}.{overload}.default"
            assert name not in CONVERTERS, name
            CONVERTERS[name] = Converter(function, context)
        return function

    return register


def name_of(target: object) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", str(target))


def converter_for(target: object) -> Converter | None:
    if isinstance(target, torch._ops.OperatorBase):
        return CONVERTERS.get(name_of(target))
    function = function_named(name_of(target))
    return Converter(function) if function else None


def bind(
    schema: torch.FunctionSchema, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[object], dict[str, object]]:
    """The arguments of a node as its converter takes them."""
    positional: list[object] = []
    named: dict[str, object] = {}
    for position, parameter in enumerate(schema.arguments):
        if parameter.name in _UNSEEN:
            continue
        value = args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if parameter.N and value is not None and not isinstance(value, Sequence):
            value = [value] * parameter.N  # as in `int[2] stride=1`
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return positional, named


def argument(node: torch.fx.Node, name: str) -> object:
    """The argument of this name, or None if the node does not give one."""
    names = (parameter.name for parameter in node.target._schema.arguments)
    return (dict(zip(names, node.args)) | node.kwargs).get(name)
