"""Converters for the nodes that users' operators stand for."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from dynvm.errors import InputError, ModelError
from dynvm.frontend.onnx.records import Converter
from dynvm.ir.graph import Array
from dynvm.ops.builder import Tensor
from dynvm.ops.custom.building import apply_custom
from dynvm.ops.custom.definitions import definition_of

_ACCEPTED: dict[str, tuple[type, ...]] = {"int": (int,), "bool": (int,), "float": (int, float), "str": (str,)}
_HINT = 'write operators={"com.example.Name": Name}, where Name is a class under @dv.operator'


def by_node_type(operators: object) -> dict[tuple[str, str], type]:
    """The operators by domain and op_type."""
    if not isinstance(operators, Mapping):
        raise InputError(f"operators must be a dict, not a {type(operators).__name__}\n  hint: {_HINT}")
    for name, cls in operators.items():
        if not isinstance(name, str) or definition_of(cls) is None:
            raise InputError(f"operators cannot map {name!r} to {cls!r}\n  hint: {_HINT}")
    return {node_type(*name.rpartition(".")[::2]): cls for name, cls in operators.items()}


def node_type(domain: str, op_type: str) -> tuple[str, str]:
    return "" if domain == "ai.onnx" else domain, op_type


def converter_for(cls: type) -> Converter:
    def convert(*inputs: Tensor | None, **attributes: object) -> Tensor | tuple[Tensor, ...]:
        fields = {field.alias: field for field in attrs.fields(cls)}
        if unknown := [name for name in attributes if name not in fields]:
            known = f"its attributes are {', '.join(fields)}" if fields else "it has no attributes"
            raise ModelError(f"{cls.__name__} has no attribute {unknown[0]}\n  hint: {known}")
        if missing := [name for name, f in fields.items() if f.default is attrs.NOTHING and name not in attributes]:
            raise ModelError(f"attribute {missing[0]} is missing")
        instance = cls(**{name: _value(fields[name], value) for name, value in attributes.items()})
        return apply_custom(instance, list(inputs))

    return Converter(convert, frozenset())


def _value(field: attrs.Attribute[object], value: object) -> object:
    """A node's attribute, in the form that the operator declares for it."""
    declared = getattr(field.type, "__name__", str(field.type))  # An annotation is a class, or its name.
    if declared in _ACCEPTED:
        if type(value) not in _ACCEPTED[declared]:
            raise ModelError(f"attribute {field.name} must be of type {declared}, but is {value!r}")
        if declared == "bool":
            return bool(value)
        if declared == "float" and isinstance(value, int):
            return float(value)
        return value
    if isinstance(value, Array):
        return value.data
    if not isinstance(value, (int, float, str, list)):
        raise ModelError(f"attribute {field.name} must be a number, a string, a list of those or a tensor")
    return tuple(value) if isinstance(value, list) else value
