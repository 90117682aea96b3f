"""Passes that save launches round *layers*: products with a matrix of weights, and the steps after them that treat
every row alike, such as adding a bias. They run once constants are folded.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import attrs
import numpy as np

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Block, Constant, Function, Node, TensorType, Value, all_nodes, rewrite_nodes
from dynvm.ops.elementwise import Map
from dynvm.ops.narrow import Conversion
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap, Window
from dynvm.targets.gpu.matmul import GpuProduct


def merge_layers(function: Function) -> Function:
    """Make one product of layers that have the same input, as attention's q, k and v do, and slice its result.

    A layer that feeds anything but views is left alone, since it would lose its epilogue or need a copy.
    """
    layers = _Layers(function)
    groups: defaultdict[Hashable, list[_Layer]] = defaultdict(list)
    for layer in layers.found:
        if all(map(_is_free_view, layers.readers[layer.result])):
            groups[layers.merge_key(layer)].append(layer)

    replacements: dict[Node, list[Node]] = {}
    for group in groups.values():
        if len(group) == 1:
            continue
        first = group[0].product
        nodes = Replacement(first)
        merged = layers.side_by_side(nodes, group, first.inputs[0])
        first_column = 0
        for layer in group:
            shape = layer.result.shape
            starts = (0,) * (len(shape) - 1) + (first_column,)
            nodes.define(layer.result, Window(starts, (1,) * len(shape), shape), merged)
            first_column += layer.width
            replacements |= {node: [] for node in (layer.product, *layer.steps)}
        replacements[first] = nodes.made
    return rewrite_nodes(function, lambda node: replacements.get(node, [node]))


def reshape_before_layers(function: Function) -> Function:
    """Reshape the rows that go into a layer, not those that come out, so that what follows can be its epilogue."""
    layers = _Layers(function)
    replacements: dict[Node, list[Node]] = {}
    for layer in layers.found:
        reshape = layers.only_reader(layer.last)
        if reshape is None or not isinstance(reshape.op, Reshape):
            continue
        (result,) = reshape.outputs
        keeps_rows = result.ndim > 1 and result.shape[-1] == layer.width
        if not keeps_rows or not all(map(_is_elementwise, layers.readers[result])):
            continue
        nodes = Replacement(layer.product)
        rows = layer.product.inputs[0]
        reshaped_rows = nodes.add(Reshape((*result.shape[:-1], rows.shape[-1])), rows)
        layers.side_by_side(nodes, [layer], reshaped_rows)
        *earlier, last = nodes.made
        replacements[reshape] = [*earlier, attrs.evolve(last, outputs=(result,))]
    return rewrite_nodes(function, lambda node: replacements.get(node, [node]))


def _is_elementwise(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Map | Conversion)


def _is_free_view(node: Node | None) -> bool:
    if node is None or not isinstance(node.op, Remap | Reshape):
        return False
    return node.op.is_free(node.outputs[0].tensor_type, node.inputs[0].tensor_type)


class _Layer(NamedTuple):
    product: Node
    steps: tuple[Node, ...]

    @property
    def last(self) -> Node:
        return self.steps[-1] if self.steps else self.product

    @property
    def result(self) -> Value:
        return self.last.outputs[0]

    @property
    def width(self) -> int:
        """The number of columns, which is fixed since the weights are constant."""
        return operator.index(self.result.shape[-1])


class _Layers:
    """The layers of a function, and what the passes need to know of their surroundings."""

    def __init__(self, function: Function) -> None:
        nodes = list(all_nodes(function.body))
        self.constants = {node.outputs[0]: node.op.array.data for node in nodes if isinstance(node.op, Constant)}
        self.block_of: dict[Node, Block] = {}
        self.readers: defaultdict[Value, list[Node | None]] = defaultdict(list)  # None where it is a block's result
        for block in function.body, *(inner for node in nodes for inner in node.blocks):
            for node in block.nodes:
                self.block_of[node] = block
                for value in node.inputs:
                    self.readers[value].append(node)
            for value in block.results:
                self.readers[value].append(None)
        self.found = [self._layer_from(node) for node in nodes if self._has_weights(node)]

    def _has_weights(self, node: Node) -> bool:
        if not isinstance(node.op, GpuProduct) or not node.op.has_columns_first:
            return False
        return all(value in self.constants and value.ndim == 2 for value in node.inputs[1:])

    def _layer_from(self, product: Node) -> _Layer:
        nodes = [product]
        while (reader := self.only_reader(nodes[-1])) and self._is_step(reader, nodes[-1].outputs[0]):
            nodes.append(reader)
        return _Layer(product, tuple(nodes[1:]))

    def _is_step(self, node: Node, value: Value) -> bool:
        """Whether `node` combines `value`, element by element, with nothing but constants of one row."""
        if not _is_elementwise(node) or node.outputs[0].shape != value.shape:
            return False
        others = (other for other in node.inputs if other is not value)
        return all(other in self.constants and set(other.shape[:-1]) <= {1} for other in others)

    def only_reader(self, node: Node) -> Node | None:
        """The one node that reads this one's output, if that is in the same block."""
        readers = self.readers[node.outputs[0]]
        reader = readers[0] if len(readers) == 1 else None
        return reader if reader and self.block_of[reader] is self.block_of[node] else None

    def merge_key(self, layer: _Layer) -> Hashable:
        """What layers must have in common to become one."""
        steps = tuple((step.op, tuple(value in self.constants for value in step.inputs)) for step in layer.steps)
        return self.block_of[layer.product], layer.product.op, layer.product.inputs[0], steps

    def side_by_side(self, nodes: Replacement, layers: list[_Layer], rows: Value) -> Value:
        """The results of `layers` for these `rows`, from one product."""
        widths = [layer.width for layer in layers]
        weights_of_each = [layer.product.inputs[1:] for layer in layers]
        weights = [self._joined_weights(nodes, parts, widths) for parts in zip(*weights_of_each)]
        value = nodes.add(layers[0].product.op, rows, *weights)
        for steps in zip(*(layer.steps for layer in layers)):
            inputs = []
            for parts in zip(*(step.inputs for step in steps)):
                inputs.append(self._joined_row(nodes, parts, widths) if parts[0] in self.constants else value)
            value = nodes.add(steps[0].op, *inputs, kind=TensorType(steps[0].outputs[0].dtype, value.shape))
        return value

    def _joined_weights(self, nodes: Replacement, parts: tuple[Value, ...], widths: list[int]) -> Value:
        """Each part has a row for each of its layer's columns, or one for them all."""
        if len(parts) == 1:
            return parts[0]
        arrays = [self.constants[part] for part in parts]
        length = max(array.shape[1] for array in arrays)
        whole = [np.broadcast_to(array, (width, length)) for array, width in zip(arrays, widths)]
        return nodes.constant(np.concatenate(whole))

    def _joined_row(self, nodes: Replacement, parts: tuple[Value, ...], widths: list[int]) -> Value:
        """The constants that the layers have in the same place of a step. One scalar that they share stays a scalar."""
        arrays = [self.constants[part].ravel() for part in parts]
        if all(array.size == 1 and array.tobytes() == arrays[0].tobytes() for array in arrays):
            return nodes.constant(arrays[0].reshape(()))
        return nodes.constant(np.concatenate([np.broadcast_to(array, width) for array, width in zip(arrays, widths)]))
