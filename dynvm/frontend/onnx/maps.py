"""Finds the maps of a model, and restates them as tensors (`ir/maps.py`).

A map that is fed may only reach `DictVectorizer` and `CastMap`, and the result of `ZipMap` may only be returned.
Either may pass through `Identity`. So the keys that matter are known from the nodes' attributes, before any is built.
"""

from collections import defaultdict
from typing import NamedTuple

import attrs

from dynvm.errors import ModelError, UnsupportedError, located
from dynvm.frontend.onnx import protos
from dynvm.frontend.onnx.records import Graph, Name, OnnxNode
from dynvm.frontend.onnx.registry import CONVERTERS, ML_DOMAIN
from dynvm.ir.dtypes import int64, string
from dynvm.ir.maps import MapLayout

_KEY_DTYPES = {dtype.code: dtype.name for dtype in (int64, string)}
_MOST_POSITIONS = 1 << 20  # of a sparse `CastMap`, since each is a key that the saved file lists


class Restated(NamedTuple):
    """The nodes of `graph` that take or give a map have its layout as their attribute `layout`."""

    graph: Graph
    inputs: dict[str, MapLayout]
    outputs: dict[str, MapLayout]


def restate_maps(graph: Graph) -> Restated:
    """Each input that is a map is declared anew, as the vector of its values."""
    fed = {
        name: name.declared.map_type for name in graph.inputs if name.declared and name.declared.HasField("map_type")
    }
    source_of = {name: name for name in fed}  # for each name that holds a map, the input or the result of `ZipMap`
    layouts: dict[Name, MapLayout] = {}
    readers: defaultdict[Name, list[OnnxNode]] = defaultdict(list)
    for call in graph.calls:
        if source_of and any(name in source_of for name in call.reads):
            source = next(source_of[name] for name in call.reads if name in source_of)
            if call.converter is CONVERTERS["Identity"]:
                source_of.update(dict.fromkeys(call.outputs, source))
            elif source in fed and (_is(call, "DictVectorizer") or _is(call, "CastMap")):
                readers[source].append(call)
            else:
                hint = "DictVectorizer and CastMap can read a map that is fed, and ZipMap's can be returned"
                raise UnsupportedError(located(f"this node cannot take a map\n  hint: {hint}", call.origin))
        elif _is(call, "ZipMap") and call.outputs:
            source_of[call.outputs[0]] = call.outputs[0]
            layouts[call.outputs[0]] = MapLayout(*_listed(call, "classlabels_int64s", "classlabels_strings"), True)
    if not source_of:
        return Restated(graph, {}, {})
    if returned := [name for name in graph.outputs if source_of.get(name) in fed]:
        raise UnsupportedError(f"output {returned[0].text!r} is a map that is fed, which cannot be returned")
    for name, declared in fed.items():
        layouts[name] = layout = _input_layout(name, declared, readers[name])
        length = None if layout.keys is None else len(layout.keys)
        name.declared = _vector_type(declared.value_type.tensor_type.elem_type, length)

    def with_layout(call: OnnxNode) -> OnnxNode:
        held = [source_of[name] for name in (*call.inputs, *call.outputs) if name in source_of]
        if not held or call.converter is CONVERTERS["Identity"]:
            return call
        return attrs.evolve(call, attributes=call.attributes | {"layout": layouts[held[0]]})

    return Restated(
        attrs.evolve(graph, calls=tuple(map(with_layout, graph.calls))),
        {name.text: layouts[name] for name in fed},
        {name.text: layouts[source_of[name]] for name in graph.outputs if name in source_of},
    )


def _is(call: OnnxNode, op_type: str) -> bool:
    return call.converter is CONVERTERS[f"{ML_DOMAIN}.{op_type}"]


def _listed(call: OnnxNode, integers: str, strings: str) -> tuple[str, tuple[int | str, ...]]:
    """The dtype and the items of whichever of these two attributes the node has."""
    lists = {"int64": call.attributes.get(integers), "string": call.attributes.get(strings)}
    given = [(dtype, tuple(items)) for dtype, items in lists.items() if isinstance(items, list) and items]
    if len(given) != 1:
        raise ModelError(located(f"the node needs either {integers} or {strings}", call.origin))
    return given[0]


def _keys_read_by(call: OnnxNode) -> tuple[str, tuple[int | str, ...] | None]:
    """Their dtype, and the keys themselves unless the node reads every key that the map has."""
    if _is(call, "DictVectorizer"):
        return _listed(call, "int64_vocabulary", "string_vocabulary")
    if call.attributes.get("map_form") != "SPARSE":
        return "int64", None
    count = call.attributes.get("max_map", 1)
    if not isinstance(count, int) or not 0 < count <= _MOST_POSITIONS:
        raise UnsupportedError(located(f"max_map must be from 1 to {_MOST_POSITIONS}, not {count}", call.origin))
    return "int64", tuple(range(count))


def _vector_type(dtype_code: int, length: int | None) -> protos.TypeProto:
    vector = protos.TypeProto()
    vector.tensor_type.elem_type = dtype_code
    vector.tensor_type.shape.dim.add(dim_value=length)
    return vector


def _input_layout(name: Name, declared: protos.TypeProto.Map, readers: list[OnnxNode]) -> MapLayout:
    if declared.key_type not in _KEY_DTYPES or not declared.value_type.HasField("tensor_type"):
        raise UnsupportedError(f"input {name.text!r} must map int64 or strings to numbers or strings")
    key_dtype = _KEY_DTYPES[declared.key_type]
    lists = []
    for call in readers:
        dtype, keys = _keys_read_by(call)
        if dtype != key_dtype:
            raise ModelError(located(f"the node's keys are {dtype}, but those of the map are {key_dtype}", call.origin))
        lists.append(keys)
    if None not in lists:
        return MapLayout(key_dtype, tuple(dict.fromkeys(key for keys in lists for key in keys or ())))
    if any(lists):
        raise UnsupportedError(f"input {name.text!r} is a map that is read both whole, by a dense CastMap, and by key")
    return MapLayout(key_dtype, None)
