"""An ONNX model as `reader` restates it: graphs of nodes, each with its converter, whose names are resolved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from dynvm.frontend.onnx import protos
from dynvm.frontend.onnx.schemas import Schema
from dynvm.ir.graph import Array
from dynvm.ops.builder import Tensor

# A converter gives the node's output, or its outputs, or a subgraph that is to be built in its place.
Converted: TypeAlias = "Tensor | Sequence[Tensor] | Graph"
ConverterFunction: TypeAlias = Callable[..., Converted]


@attrs.frozen
class Converter:
    function: ConverterFunction
    parameters: frozenset[str]
    schema: Schema | None = None  # for an operator that ONNX does not define


@attrs.define(eq=False)
class Name:
    """One definition of a name. `array` is its initializer; `declared` its type, if it is a graph's input."""

    text: str
    array: Array | None = None
    declared: protos.TypeProto | None = None


@attrs.frozen(eq=False)
class OnnxNode:
    converter: Converter
    inputs: tuple[Name | None, ...]
    outputs: tuple[Name, ...]
    attributes: dict[str, object]
    origin: str
    reads: frozenset[Name]  # its inputs, and what its subgraphs capture
    op_type: str = ""  # if it is an operator of the standard domain


@attrs.frozen(eq=False)
class Graph:
    inputs: tuple[Name, ...]
    calls: tuple[OnnxNode, ...]
    outputs: tuple[Name, ...]
    own: frozenset[Name]  # all that it defines
    declared: tuple[protos.TypeProto, ...] = ()  # the types of its outputs, for a body that never runs

    @property
    def captures(self) -> set[Name]:
        return set(self.outputs).union(*(call.reads for call in self.calls)) - self.own
