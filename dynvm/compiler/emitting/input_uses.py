"""Follows integer inputs through a fused function, to the sizes that they become and the axes that they index."""

from collections.abc import Iterator
from typing import Any

from dynvm.ir import graph
from dynvm.ir.graph import Block, Node, TensorType, Value
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.elementwise import Cast
from dynvm.ops.indexing import Indexed
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Remap, Window

_MOST_TRACED = 1024  # elements of an input that are followed one by one


def _unfused(block: Block) -> Iterator[tuple[Node, list[Value], tuple[Value, ...]]]:
    """The nodes of `block`, with each kernel's in its place, and the values of `block` that they take and give."""
    for node in block.nodes:
        if isinstance(node.op, graph.Fused):
            (inner,) = node.blocks
            outer = dict(zip(inner.params + inner.results, node.inputs + node.outputs))
            for step in inner.nodes:
                yield step, [outer.get(x, x) for x in step.inputs], tuple(outer.get(x, x) for x in step.outputs)
        else:
            yield node, list(node.inputs), node.outputs


def _is_small(value: Value) -> bool:
    return isinstance(value.size, int) and value.size <= _MOST_TRACED


def input_elements(body: Block) -> Iterator[tuple[Symbol, Any]]:
    """The symbols that are elements or lengths of inputs, each with its input, no axis, and its element."""
    held: dict[Value, Any] = {
        param: [(param.name, None, position) for position in range(param.size)]
        for param in body.params
        if isinstance(param.type, TensorType) and not param.dtype.is_float and _is_small(param)
    }
    for node, inputs, outputs in _unfused(body):
        if isinstance(node.op, graph.Unwrap | graph.Length) and inputs[0] in body.params:
            yield node.defines[0], (inputs[0].name, None, 0 if isinstance(node.op, graph.Unwrap) else None)
        elif isinstance(node.op, Concat) and outputs[0].ndim == 1 and not held.keys().isdisjoint(inputs):
            if _is_small(outputs[0]):
                held[outputs[0]] = [place for x in inputs for place in held.get(x, [None] * x.size)]
        elif isinstance(node.op, graph.Read):
            places = [place for x in inputs for place in held.get(x, [None] * x.size)]
            yield from ((symbol, place) for symbol, place in zip(node.defines, places) if place)
        elif inputs and inputs[0] in held:
            places, dtype = held[inputs[0]], inputs[0].dtype
            match node.op:
                case Reshape():
                    held[outputs[0]] = places
                case Cast(to) if to.is_integer and to.lowest <= dtype.lowest and dtype.highest <= to.highest:
                    held[outputs[0]] = places
                case Window((int(start),), (1,), (int(count),)):
                    held[outputs[0]] = places[start : start + count]


def input_indices(body: Block) -> Iterator[tuple[str, Size, str, bool]]:
    """Each input that indexes an axis, with the size of that, the origin, and whether every element always does."""
    return _indices(body, {param: (param.name, True) for param in body.params})


def _indices(block: Block, sources: dict[Value, Any], always: bool = True) -> Iterator[tuple[str, Size, str, bool]]:
    """`sources` has, for each value that is made of an input's elements, that input and whether it has them all."""
    for node, inputs, outputs in _unfused(block):
        op = node.op
        for inner in node.blocks:
            yield from _indices(inner, sources, always=False)
        if isinstance(op, Indexed) and len(inputs) > 1 and inputs[1] in sources:
            (name, whole), shape, first = sources[inputs[1]], inputs[0].shape, getattr(op, "batch", 0)
            axes = shape[first : first + op.depth] if hasattr(op, "depth") else [shape[getattr(op, "axis")]]  # noqa: B009
            yield from ((name, size, node.origin, whole and always and len(axes) == 1) for size in axes)
        elif isinstance(op, Reshape | Remap | Cast) and inputs[0] in sources:
            name, whole = sources[inputs[0]]
            if inputs[0].dtype.is_integer and outputs[0].dtype.is_integer:
                sources[outputs[0]] = name, whole and not isinstance(op, Window)
