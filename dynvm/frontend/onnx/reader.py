"""Checks an ONNX model and restates it as plain records, in which every name is resolved to its one definition.

Declared shapes are kept only for the inputs and outputs of a graph: elsewhere real files get them wrong.
"""

from __future__ import annotations

import json
from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable
from pathlib import Path

import attrs

from dynvm.errors import ModelError, UnsupportedError, located
from dynvm.frontend.onnx import protos
from dynvm.frontend.onnx.custom import converter_for, node_type
from dynvm.frontend.onnx.files import read_tensor
from dynvm.frontend.onnx.records import Converter, Graph, Name, OnnxNode
from dynvm.frontend.onnx.registry import ML_DOMAIN, converter_named
from dynvm.frontend.onnx.resaving import LAYOUT_HINT, is_for_one_processor
from dynvm.frontend.onnx.schemas import schema_for
from dynvm.ir.vocabulary import text_of
from dynvm.ops.builder import ONLY_LABELS

OLDEST_OPSET = 1
NEWEST_OPSET = 29  # that the converters were written for: a newer `onnx` knows later ones, but dynvm does not
NEWEST_ML_OPSET = 5
_MOST_NESTING = 32  # Graphs are read and built recursively, and Python's stack has a limit.
_ON_TEXT = ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "com.microsoft.Tokenizer")
_Kind = protos.AttributeProto
_INLINE = Converter(lambda *inputs, body: body, frozenset())
_LEFT_OUT = Name("")  # stands for an input that a node, or the call of a local function, is not given


def read_model(model: protos.ModelProto, file: Path | None, operators: dict[tuple[str, str], type]) -> Graph:
    """`operators` are the user's, by domain and op_type. They take the place of any other meaning of a node."""
    versions = {"": NEWEST_OPSET} | _versions(model.opset_import, "the model")
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    reader = _Reader(file, functions, operators, versions)
    graph = reader.graph(model.graph, ChainMap())
    if reader.unsupported:
        lines = (f"\n  {what}: {_listed(nodes)}" for what, nodes in reader.unsupported.items())
        has_own_layout = any(is_for_one_processor(what.removeprefix("operator ")) for what in reader.unsupported)
        hint = f"\n  hint: {LAYOUT_HINT}" if has_own_layout else ""
        if any(f"operator {title}" in reader.unsupported for title in _ON_TEXT):
            hint += ONLY_LABELS
        raise UnsupportedError("the model needs what dynvm does not support:" + "".join(lines) + hint)
    return graph


def _versions(imports: Iterable[protos.OperatorSetIdProto], owner: str) -> dict[str, int]:
    """The version of each domain: the last, if it is imported twice. "ai.onnx" is the empty domain."""
    found = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}
    if "" in found and not OLDEST_OPSET <= found[""] <= NEWEST_OPSET:
        raise UnsupportedError(
            f"{owner} uses opset {found['']}, but only {OLDEST_OPSET} to {NEWEST_OPSET} are supported"
        )
    return found


def _listed(nodes: list[str]) -> str:
    return ", ".join(nodes[:8]) + (f", and {len(nodes) - 8} more" if len(nodes) > 8 else "")


def label(node: protos.NodeProto) -> str:
    name = node.name or next(iter(node.output), "")
    return f"{'node' if node.name else 'the node that gives'} {json.dumps(str(name), ensure_ascii=False)}"


@attrs.define
class _Reader:
    file: Path | None
    functions: dict[tuple[str, str, str], protos.FunctionProto]
    operators: dict[tuple[str, str], type]
    versions: dict[str, int]  # of each domain
    callers: tuple[protos.NodeProto, ...] = ()  # the calls of local functions that are being read, the outermost first
    arguments: dict[str, protos.AttributeProto] = attrs.Factory(dict)  # the attributes of the innermost
    unsupported: defaultdict[str, list[str]] = attrs.Factory(lambda: defaultdict(list))

    @property
    def opset(self) -> int:
        return self.versions[""]

    def graph(self, proto: protos.GraphProto, outer: ChainMap[str, Name]) -> Graph:
        if len(outer.maps) > _MOST_NESTING:
            raise UnsupportedError(f"graphs are nested more than {_MOST_NESTING} deep")
        scope = outer.new_child()
        for text, tensor in _initializers(proto).items():
            try:
                scope[text] = Name(text, read_tensor(tensor, self.file))
            except UnsupportedError as error:
                scope[text] = Name(text)
                self.unsupported[str(error)].append(f"tensor {text!r}")
        inputs = tuple(scope.maps[0].setdefault(info.name, Name(info.name)) for info in proto.input)
        if len(set(inputs)) < len(inputs):
            raise ModelError("two inputs of a graph have the same name")
        for name, info in zip(inputs, proto.input):
            name.declared = info.type
        calls = tuple(call for node in in_order(proto, scope) if (call := self.call(node, scope)))
        outputs = tuple(_resolve(info.name, scope, "an output of the graph") for info in proto.output)
        if _LEFT_OUT in outputs:
            raise ModelError(located("the function returns an input that was left out", label(self.callers[-1])))
        own = frozenset(scope.maps[0].values()).union(*(call.outputs for call in calls))
        return Graph(inputs, calls, outputs, own, tuple(info.type for info in proto.output))

    def call(self, node: protos.NodeProto, scope: ChainMap[str, Name]) -> OnnxNode | None:
        """None for an operator that is not supported. Reading goes on, so that one error can list them all."""
        origin = " in ".join(f"{label(each)} ({each.op_type})" for each in (node, *reversed(self.callers)))
        node = self.with_arguments(node)
        names = [_resolve(text, scope, origin) if text else _LEFT_OUT for text in node.input]
        inputs = [None if name is _LEFT_OUT else name for name in names]
        while inputs and inputs[-1] is None:
            inputs.pop()
        custom = self.operators.get(node_type(node.domain, node.op_type))
        function = None if custom else self.functions.get((node.domain, node.op_type, node.overload))
        converter: Converter | None
        attributes: dict[str, object]
        if function:
            body = self.function(function, node, inputs, origin)
            outputs = _without_unnamed_tail(_define_outputs(node, scope, origin))
            converter = _INLINE
            attributes = {"body": attrs.evolve(body, outputs=body.outputs[: len(outputs)])}
        else:
            converter = converter_for(custom) if custom else self.converter(node, inputs, origin)
            attributes = self.attributes(node, scope)
            outputs = _define_outputs(node, scope, origin)
            if converter is None:
                return None
            if "outputs" not in converter.parameters:  # One that asks for their number counts the unnamed too.
                outputs = _without_unnamed_tail(outputs)
        context = {"opset": self.opset, "outputs": len(outputs)}
        own = converter.schema.attributes if converter.schema else ()  # QLinearSoftmax has one that is called `opset`.
        attributes |= {key: value for key, value in context.items() if key in converter.parameters and key not in own}
        captured = (value.captures for value in attributes.values() if isinstance(value, Graph))
        reads = frozenset(filter(None, inputs)).union(*captured)
        is_standard = node.domain in ("", "ai.onnx") and not custom and not function
        return OnnxNode(
            converter, tuple(inputs), outputs, attributes, origin, reads, node.op_type if is_standard else ""
        )

    def function(
        self, proto: protos.FunctionProto, call: protos.NodeProto, inputs: list[Name | None], origin: str
    ) -> Graph:
        """The body of a local function, as a graph that captures the call's inputs."""
        if len(self.callers) == _MOST_NESTING:
            raise UnsupportedError(f"the function {proto.name} is recursive, or calls nest over {_MOST_NESTING} deep")
        if len(inputs) > len(proto.input):
            raise ModelError(located(f"the function takes {len(proto.input)} inputs, not {len(inputs)}", origin))
        versions = self.versions | _versions(proto.opset_import, f"the function {proto.name}")
        arguments = {attribute.name: attribute for attribute in (*proto.attribute_proto, *call.attribute)}
        inner = attrs.evolve(self, versions=versions, callers=(*self.callers, call), arguments=arguments)
        outputs = [protos.ValueInfoProto(name=name) for name in proto.output]
        padded = inputs + [None] * (len(proto.input) - len(inputs))
        given = {text: name or _LEFT_OUT for text, name in zip(proto.input, padded)}
        return inner.graph(protos.GraphProto(node=proto.node, output=outputs), ChainMap(given))

    def with_arguments(self, node: protos.NodeProto) -> protos.NodeProto:
        """`node`, with its references to the attributes of a function replaced, or dropped if they are not given."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        bound = protos.NodeProto()
        bound.CopyFrom(node)
        del bound.attribute[:]
        for attribute in node.attribute:
            if source := self.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                bound.attribute.append(source)
                bound.attribute[-1].name = attribute.name
        return bound

    def converter(self, node: protos.NodeProto, inputs: list[Name | None], origin: str) -> Converter | None:
        """The node's converter, once the node has been checked against ONNX's schema for it."""
        standard = node.domain in ("", "ai.onnx")
        title = node.op_type if standard else f"{node.domain}.{node.op_type}"
        converter = converter_named(title, self.opset)
        if not converter or "." in node.op_type:
            self.unsupported[f"operator {title}"].append(label(node))
            return None
        domain = "" if standard else node.domain
        opset = self.versions.get(domain, 1)
        if not standard and not 1 <= opset <= (NEWEST_ML_OPSET if domain == ML_DOMAIN else 1):
            self.unsupported[f"version {opset} of {domain}"].append(label(node))
            return None
        # ONNX Runtime's optimiser wrote LayerNormalization before ONNX had it, and still does so in older opsets.
        if title == "LayerNormalization":
            opset = max(opset, 17)
        schema = converter.schema or schema_for(node.op_type, opset, domain)
        if schema is None:
            raise ModelError(located(f"opset {opset} has no {title}", origin))
        optional = schema.optional_inputs
        padded = inputs + [None] * (schema.min_inputs - len(inputs))
        absent = [position for position, name in enumerate(padded) if name is None]
        if (
            not schema.min_inputs <= len(node.input)
            or len(inputs) > schema.max_inputs
            or not all(optional[min(position, len(optional) - 1)] for position in absent)
        ):
            raise ModelError(located("an input is missing, or there are too many", origin))
        given, known = {attribute.name: attribute.type for attribute in node.attribute}, schema.attributes
        for name, kind in given.items():
            if name not in known or name not in converter.parameters:
                self.unsupported[f"attribute {name} of {title}"].append(label(node))
            elif kind != known[name]:
                raise ModelError(located(f"attribute {name} has the wrong type", origin))
        if missing := [name for name in schema.required if name not in given]:
            raise ModelError(located(f"attribute {missing[0]} is missing", origin))
        return converter

    def attributes(self, node: protos.NodeProto, scope: ChainMap[str, Name]) -> dict[str, object]:
        values = {}
        for attribute in node.attribute:
            try:
                values[attribute.name] = self.attribute(attribute, scope)
            except UnsupportedError as error:
                self.unsupported[str(error)].append(label(node))
        return values

    def attribute(self, attribute: protos.AttributeProto, scope: ChainMap[str, Name]) -> object:
        match attribute.type:
            case _Kind.GRAPH:
                return self.graph(attribute.g, scope)
            case _Kind.INT:
                return attribute.i
            case _Kind.INTS:
                return list(attribute.ints)
            case _Kind.FLOAT:
                return attribute.f
            case _Kind.FLOATS:
                return list(attribute.floats)
            case _Kind.TENSOR:
                return read_tensor(attribute.t, self.file)
            case _Kind.SPARSE_TENSOR:
                return read_tensor(attribute.sparse_tensor, self.file)
            case _Kind.STRING:
                return text_of(attribute.s)
            case _Kind.STRINGS:
                return list(map(text_of, attribute.strings))
        from onnx.helper import get_attribute_value  # The other kinds are rare, and this is slow to import.

        return get_attribute_value(attribute)


def _define_outputs(node: protos.NodeProto, scope: ChainMap[str, Name], origin: str) -> tuple[Name, ...]:
    outputs = tuple(map(Name, node.output))
    for output in outputs:
        if output.text and scope.maps[0].setdefault(output.text, output) is not output:
            raise ModelError(located(f"{output.text!r} is defined twice", origin))
    return outputs


def _without_unnamed_tail(outputs: tuple[Name, ...]) -> tuple[Name, ...]:
    while outputs and not outputs[-1].text:
        outputs = outputs[:-1]
    return outputs


def _initializers(graph: protos.GraphProto) -> dict[str, protos.TensorProto | protos.SparseTensorProto]:
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {tensor.values.name: tensor for tensor in graph.sparse_initializer}


def _resolve(name: str, scope: ChainMap[str, Name], origin: str) -> Name:
    if name not in scope:
        raise ModelError(located(f"{name!r} is used but never defined", origin))
    return scope[name]


def names_read(node: protos.NodeProto) -> set[str]:
    """Including, in subgraphs, those that the subgraphs do not define."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.type == _Kind.GRAPH):
        own = {value.name for value in graph.input}.union(_initializers(graph), *(inner.output for inner in graph.node))
        names |= {value.name for value in graph.output}.union(*map(names_read, graph.node)) - own
    return names - {""}


def in_order(graph: protos.GraphProto, scope: Container[str]) -> list[protos.NodeProto]:
    """The nodes as listed, but for those that some exporters list before what they read."""
    nodes = list(graph.node)
    undefined = {name for node in nodes for name in node.output if name not in scope}
    waiting: defaultdict[str, list[int]] = defaultdict(list)
    ordered = []
    for first in range(len(nodes)):
        ready = [first]
        for position in ready:
            node = nodes[position]
            if missing := names_read(node) & undefined:
                waiting[min(missing)].append(position)
            else:
                ordered.append(node)
                undefined.difference_update(node.output)
                ready.extend(later for name in node.output for later in waiting.pop(name, ()))
    if waiting:
        raise ModelError(located("the graph has a cycle", label(nodes[min(map(min, waiting.values()))])))
    return ordered
