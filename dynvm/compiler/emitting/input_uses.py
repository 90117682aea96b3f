"""Follows integer inputs through a fused function, to the sizes that they become and the axes that they index."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from dynvm.ir import graph
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Block, Node, TensorType, Value
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.elementwise import Cast
from dynvm.ops.indexing import Indexed
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Remap, Window

# An input's elements are followed one by one, so a long one would slow the compile. It is no list of sizes anyway.
_MOST_TRACED = 1024


class InputPart(NamedTuple):
    """An integer that the caller chooses: an `axis` of an input, or one `element` of it, or else a list's length."""

    input: str
    axis: int | None = None
    element: int | None = None


class IndexUse(NamedTuple):
    """Elements of an input index an axis of this `size`."""

    input: str
    size: Size
    origin: str
    is_whole: bool  # whether every element does, in every run


class _Source(NamedTuple):
    """The input whose elements make up a value."""

    input: str
    is_whole: bool  # whether the value has them all


def _unfused(block: Block) -> Iterator[Node]:
    """The nodes of `block`, with each kernel's in its place and connected to the values of `block`."""
    for node in block.nodes:
        if not isinstance(node.op, graph.Fused):
            yield node
            continue
        (inner,) = node.blocks
        outer = dict(zip(inner.params + inner.results, node.inputs + node.outputs))
        for step in inner.nodes:
            inputs = tuple(outer.get(value, value) for value in step.inputs)
            outputs = tuple(outer.get(value, value) for value in step.outputs)
            yield attrs.evolve(step, inputs=inputs, outputs=outputs)


def _is_traceable(value: Value) -> bool:
    return isinstance(value.size, int) and value.size <= _MOST_TRACED


def input_elements(body: Block) -> Iterator[tuple[Symbol, InputPart]]:
    """The symbols that are elements or lengths of inputs."""
    # For some small tensors: which element of an input each of their elements is, if any.
    traced: dict[Value, list[InputPart | None]] = {
        param: [InputPart(param.name, element=position) for position in range(operator.index(param.size))]
        for param in body.params
        if isinstance(param.type, TensorType) and not param.dtype.is_float and _is_traceable(param)
    }

    def joined(values: tuple[Value, ...]) -> list[InputPart | None]:
        return [part for value in values for part in traced.get(value, [None] * operator.index(value.size))]

    for node in _unfused(body):
        first = node.inputs[0] if node.inputs else None
        match node.op:
            case graph.Unwrap() if first in body.params:
                yield node.defines[0], InputPart(node.inputs[0].name, element=0)
            case graph.Length() if first in body.params:
                yield node.defines[0], InputPart(node.inputs[0].name)
            case graph.Read():
                yield from ((symbol, part) for symbol, part in zip(node.defines, joined(node.inputs)) if part)
            case Concat() if node.outputs[0].ndim == 1 and _is_traceable(node.outputs[0]):
                if not traced.keys().isdisjoint(node.inputs):
                    traced[node.outputs[0]] = joined(node.inputs)
            case Reshape() if first in traced:
                traced[node.outputs[0]] = traced[first]
            case Cast(to) if first in traced and _holds_all(to, first.dtype):
                traced[node.outputs[0]] = traced[first]
            case Window((int(start),), (1,), (int(count),)) if first in traced:
                traced[node.outputs[0]] = traced[first][start : start + count]


def _holds_all(wide: DType, narrow: DType) -> bool:
    return wide.is_integer and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest


def input_indices(body: Block) -> Iterator[IndexUse]:
    """Each way in which an input indexes an axis."""
    return _indices(body, {param: _Source(param.name, True) for param in body.params}, always_runs=True)


def _indices(block: Block, sources: dict[Value, _Source], always_runs: bool) -> Iterator[IndexUse]:
    for node in _unfused(block):
        for inner in node.blocks:
            yield from _indices(inner, sources, always_runs=False)
        if isinstance(node.op, Indexed) and len(node.inputs) > 1 and node.inputs[1] in sources:
            data, indices, *_ = node.inputs
            source = sources[indices]
            axes = [data.shape[axis] for axis in node.op.addressed_axes()]
            # With several axes, each is indexed by only one column of the indices.
            is_whole = source.is_whole and always_runs and len(axes) == 1
            yield from (IndexUse(source.input, size, node.origin, is_whole) for size in axes)
        elif isinstance(node.op, Reshape | Remap | Cast) and node.inputs[0] in sources:
            (before,), (after,) = node.inputs, node.outputs
            if before.dtype.is_integer and after.dtype.is_integer:
                source = sources[before]
                sources[after] = _Source(source.input, source.is_whole and not isinstance(node.op, Window))
