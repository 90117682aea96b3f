"""Makes ONNX models from parts of others, so that two engines can be asked about the same values."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dynvm.frontend.onnx.reader import names_read

_NOISE = 4099  # a prime, so that rows differ
_RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute if not each.ref_attr_name}


def declared(name: str, value: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    """An input of the dtype and rank of `value`. An empty list has neither, so it is taken to hold floats."""
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, [None] * value[0].ndim if value else None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)


def assemble(
    like: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[str],
    weights: Iterable[onnx.TensorProto],
) -> onnx.ModelProto:
    """A model with the opsets and functions of `like`, and those of `weights` that it needs."""
    inputs, outputs = list(inputs), list(outputs)
    needed = set(outputs).union(*map(names_read, nodes), (each.name for each in inputs))
    model = onnx.ModelProto(
        ir_version=max(like.ir_version, 4), opset_import=like.opset_import, functions=like.functions
    )
    model.graph.name = "part"
    model.graph.node.extend(nodes)
    model.graph.input.extend(inputs)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    model.graph.initializer.extend(each for each in weights if each.name in needed)
    return model


def ancestors(nodes: Sequence[onnx.NodeProto], names: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of `nodes`, which are in order, that `names` are computed by."""
    needed, found = set(names), []
    for node in reversed(nodes):
        if needed.intersection(filter(None, node.output)):
            needed |= names_read(node)
            found.append(node)
    return found[::-1]


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for graph in (each.g for node in nodes for each in node.attribute if each.type == each.GRAPH):
        yield graph
        yield from _nested(graph.node)


def renamed(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """A copy that gives other names to its outputs."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.output[:] = [names.get(name, name) for name in node.output]
    return copy


def fix_noise(model: onnx.ModelProto) -> int:
    """Replace the random nodes, in place, by ones that read fixed noise, which any engine does alike; count them."""
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    count, serial = 0, itertools.count()
    roots: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for graph in reversed([*roots, *_nested(node for root in roots for node in root.node)]):
        for at in reversed(range(len(graph.node))):
            node = graph.node[at]
            if node.op_type == "Dropout" and len(node.input) > 2:
                del node.input[2:]
                count += 1
            elif node.op_type in _RANDOM and node.domain in ("", "ai.onnx"):
                count += 1
                nodes = _fixed(node, opset, count, serial)
                del graph.node[at]
                for each in reversed(nodes):
                    graph.node.insert(at, each)
    return count


def _fixed(node: onnx.NodeProto, opset: int, seed: int, serial: Iterator[int]) -> list[onnx.NodeProto]:
    nodes, given, rng = list[onnx.NodeProto](), attributes(node), np.random.default_rng(seed)

    def add(op: str, *inputs: str | np.ndarray, **settings: Any) -> str:
        names = [x if isinstance(x, str) else add("Constant", value=numpy_helper.from_array(x)) for x in inputs]
        nodes.append(helper.make_node(op, names, [f"fixed noise {next(serial)}"], **settings))
        return nodes[-1].output[0]

    def read(table: np.ndarray, shape: str | np.ndarray) -> str:
        if opset < 11:  # which has no Range, so one value has to serve
            return add("Expand", np.array(table[0]), shape)
        zero, one, length = (np.array(n, np.int64) for n in (0, 1, _NOISE))
        places = add("Range", zero, add("Size", add("Expand", zero, shape)), one)
        return add("Reshape", add("Gather", table, add("Mod", places, length)), shape)

    shape = add("Shape", node.input[0]) if node.input else np.array(given["shape"], np.int64)
    if "Normal" in node.op_type:
        table = rng.normal(given.get("mean", 0), given.get("scale", 1), _NOISE)
    else:
        table = rng.uniform(given.get("low", 0), given.get("high", 1), _NOISE)
    if node.op_type == "Multinomial":
        likeliest = add("ArgMax", node.input[0], axis=1)
        result = add("Tile", likeliest, np.array([1, given.get("sample_size", 1)], np.int64))
        given.setdefault("dtype", onnx.TensorProto.INT32)
    elif node.op_type == "Bernoulli":
        result = add("Less", read(table, shape), add("Cast", node.input[0], to=onnx.TensorProto.DOUBLE))
    else:
        result = read(table.astype(np.float32), shape)
    if "dtype" not in given and node.input and opset >= 15:
        add("CastLike", result, node.input[0])
    else:
        add("Cast", result, to=given.get("dtype", onnx.TensorProto.FLOAT))
    nodes[-1].name, nodes[-1].output[0] = node.name, node.output[0]
    return nodes
