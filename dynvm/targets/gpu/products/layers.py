"""Passes that save launches round *layers*: products with a matrix of weights, and the steps after them that treat
every row alike, such as adding a bias. They run once constants are folded.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import attrs
import numpy as np

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Block, Constant, Function, Node, TensorType, Value, all_nodes, rewrite_nodes
from dynvm.ops.elementwise import Map
from dynvm.ops.narrow import Conversion
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap, Window
from dynvm.targets.gpu.matmul import BlockMatMul
from dynvm.targets.gpu.products.nibbles import NibbleMatMul


class _Layer(NamedTuple):
    product: Node
    steps: tuple[Node, ...]

    @property
    def result(self) -> Value:
        return (self.product, *self.steps)[-1].outputs[0]


class _Layers:
    def __init__(self, function: Function) -> None:
        nodes = list(all_nodes(function.body))
        self.constants = {node.outputs[0]: node.op.array.data for node in nodes if isinstance(node.op, Constant)}
        self.blocks: dict[Node, Block] = {}
        self.readers: defaultdict[Value, list[Node | None]] = defaultdict(list)  # None where it is a block's result
        for block in function.body, *(inner for node in nodes for inner in node.blocks):
            for node in block.nodes:
                self.blocks[node] = block
                for value in node.inputs:
                    self.readers[value].append(node)
            for value in block.results:
                self.readers[value].append(None)
        self.found = [self._layer(node) for node in nodes if self._has_weights(node)]

    def _has_weights(self, node: Node) -> bool:
        is_by_column = isinstance(node.op, NibbleMatMul) or (isinstance(node.op, BlockMatMul) and node.op.transposed)
        return is_by_column and all(value in self.constants and value.ndim == 2 for value in node.inputs[1:])

    def _layer(self, product: Node) -> _Layer:
        nodes = [product]
        while (reader := self.only_reader(nodes[-1])) and self._is_step(reader, nodes[-1].outputs[0]):
            nodes.append(reader)
        return _Layer(product, tuple(nodes[1:]))

    def _is_step(self, node: Node, value: Value) -> bool:
        if not isinstance(node.op, Map | Conversion) or node.outputs[0].shape != value.shape:
            return False
        others = (other for other in node.inputs if other is not value)
        return all(other in self.constants and set(other.shape[:-1]) <= {1} for other in others)

    def only_reader(self, node: Node) -> Node | None:
        """Of the node's output, if that is in the same block."""
        reader, *others = self.readers[node.outputs[0]] or [None]
        return reader if reader and not others and self.blocks[reader] is self.blocks[node] else None

    def form(self, layer: _Layer) -> Any:
        """What layers must have in common to become one."""
        steps = tuple((step.op, tuple(value in self.constants for value in step.inputs)) for step in layer.steps)
        return self.blocks[layer.product], layer.product.op, layer.product.inputs[0], steps

    def side_by_side(self, nodes: Replacement, layers: list[_Layer], rows: Value) -> Value:
        """The results of `layers` for these `rows`, from one product."""
        widths = [layer.result.shape[-1] for layer in layers]
        weights = (self._weights(nodes, each, widths) for each in zip(*(x.product.inputs[1:] for x in layers)))
        value = nodes.add(layers[0].product.op, rows, *weights)
        for steps in zip(*(layer.steps for layer in layers)):
            operands = zip(*(step.inputs for step in steps))
            inputs = [self._row(nodes, each, widths) if each[0] in self.constants else value for each in operands]
            value = nodes.add(steps[0].op, *inputs, kind=TensorType(steps[0].outputs[0].dtype, value.shape))
        return value

    def _weights(self, nodes: Replacement, parts: tuple[Value, ...], widths: list[int]) -> Value:
        """Each part has a row for each of its columns, or one for them all."""
        if len(parts) == 1:
            return parts[0]
        length = max(part.shape[1] for part in parts)
        whole = [np.broadcast_to(self.constants[part], (width, length)) for part, width in zip(parts, widths)]
        return nodes.constant(np.concatenate(whole))

    def _row(self, nodes: Replacement, parts: tuple[Value, ...], widths: list[int]) -> Value:
        arrays = [self.constants[part].ravel() for part in parts]
        if all(array.size == 1 and array.tobytes() == arrays[0].tobytes() for array in arrays):
            return nodes.constant(arrays[0].reshape(()))
        return nodes.constant(np.concatenate([np.broadcast_to(*each) for each in zip(arrays, widths)]))


def _is_free_view(node: Node | None) -> bool:
    if not node or not isinstance(node.op, Remap | Reshape):
        return False
    return node.op.is_free(node.outputs[0].type, node.inputs[0].type)


def merge_layers(function: Function) -> Function:
    """Make one product of layers that have the same input, as attention's q, k and v do, and slice its result.

    A layer that feeds anything but views is left alone, since it would lose its epilogue or need a copy.
    """
    layers, groups, replacements = _Layers(function), defaultdict(list), dict[Node, list[Node]]()
    for layer in layers.found:
        if all(map(_is_free_view, layers.readers[layer.result])):
            groups[layers.form(layer)].append(layer)
    for group in (group for group in groups.values() if len(group) > 1):
        nodes, start = Replacement(first := group[0].product), 0
        whole = layers.side_by_side(nodes, group, first.inputs[0])
        for layer in group:
            shape = layer.result.shape
            nodes.define(layer.result, Window((0,) * (len(shape) - 1) + (start,), (1,) * len(shape), shape), whole)
            start += shape[-1]
            replacements |= {node: [] for node in (layer.product, *layer.steps)}
        replacements[first] = nodes.made
    return rewrite_nodes(function, lambda node: replacements.get(node, [node]))


def reshape_before_layers(function: Function) -> Function:
    """Reshape the rows that go into a layer, not those that come out, so that what follows can be its epilogue."""
    layers, replacements = _Layers(function), {}
    for layer in layers.found:
        reshape = layers.only_reader((layer.product, *layer.steps)[-1])
        if not reshape or not isinstance(reshape.op, Reshape):
            continue
        (result,), rows = reshape.outputs, layer.product.inputs[0]
        is_elementwise = all(each and isinstance(each.op, Map | Conversion) for each in layers.readers[result])
        if is_elementwise and result.ndim > 1 and result.shape[-1] == layer.result.shape[-1]:
            nodes = Replacement(layer.product)
            layers.side_by_side(nodes, [layer], nodes.add(Reshape(result.shape[:-1] + rows.shape[-1:]), rows))
            replacements[reshape] = [*nodes.made[:-1], attrs.evolve(nodes.made[-1], outputs=(result,))]
    return rewrite_nodes(function, lambda node: replacements.get(node, [node]))
