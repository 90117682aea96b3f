"""Passes that save launches round *layers*: products with a matrix of weights, and the steps after them that treat
every row alike, such as adding a bias.

They take any product that has a `column_axis`. Weights are joined by nodes, which folding then computes.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from dynvm.compiler.passes.folding import foldable_nodes
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import apply_views, behind_views
from dynvm.ir.graph import Function, Node, Operator, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ops.block_weights import BlockQuantisedMatMul
from dynvm.ops.elementwise import Map
from dynvm.ops.gelu import Gelu
from dynvm.ops.narrow import Conversion, Decode
from dynvm.ops.primitive import Primitive
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Expand, Remap, Window
from dynvm.shape_funcs.common import with_axis

# A layer that lacks one of these steps can take it with this operand, which changes no bit of any float.
_NEUTRAL: dict[Operator, float] = {Map("add"): -0.0, Map("mul"): 1.0}
# A gate has a few elementwise nodes. Looking no further keeps the pass linear along a chain of residual sums.
_MOST_GATE_NODES = 16


def merge_layers(function: Function) -> Function:
    """Make one product of consecutive layers that have the same input, and slice its result.

    A layer would lose its epilogue or need a copy, so it is merged only where it has no use for either:

    - It feeds only views, as attention's q, k and v do.
    - It is one side of a gate before a block-quantised product, which computes the gate as it prepares its rows.
    """
    layers = _Layers(function)
    merges = _storing_weights_once([*layers.merges()], layers)
    merges.sort(key=lambda merge: layers.places[merge.layers[0].product])
    replacements: dict[Node, list[Node]] = {}
    for merge in merges:
        first = merge.layers[0].product
        nodes = Replacement(first)
        merged = _side_by_side(nodes, merge, layers)
        first_column = 0
        for layer in merge.layers:
            shape = layer.result.shape
            starts = (0,) * (len(shape) - 1) + (first_column,)
            nodes.define(layer.result, Window(starts, (1,) * len(shape), shape), merged)
            first_column += layer.width
            replacements |= {node: [] for node in (layer.product, *layer.steps)}
        early = [node for node in layers.constants_after(first, nodes.made) if node not in replacements]
        replacements |= {node: [] for node in early}
        replacements[first] = early + nodes.made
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
        rows, *weights = layer.product.inputs
        value = nodes.add(layer.product.op, nodes.add(Reshape((*result.shape[:-1], rows.shape[-1])), rows), *weights)
        for step in layer.steps:
            inputs = [_as_row(nodes, x) if x in layers.roots else value for x in step.inputs]
            value = nodes.add(step.op, *inputs, kind=TensorType(step.outputs[0].dtype, value.shape))
        *earlier, last = nodes.made
        replacements[reshape] = [*earlier, attrs.evolve(last, outputs=(result,))]
    return rewrite_nodes(function, lambda node: replacements.get(node, [node]))


def _is_elementwise(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Map | Conversion)


class _Layer(NamedTuple):
    product: Node[Primitive]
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


class _Merge(NamedTuple):
    """Layers that become one. Each of its `steps` has a node from each layer, or None from one that lacks the step."""

    layers: list[_Layer]
    steps: list[tuple[Node | None, ...]]


class _Layers:
    """The layers of a function, and what the passes need to know of their surroundings."""

    def __init__(self, function: Function) -> None:
        nodes = list(all_nodes(function.body))
        self.graph = DefUse(function)
        self.roots: dict[Value, Operator] = {}  # for each value that folds, the constant that most of it comes from
        for node in foldable_nodes(function):
            largest = max(node.inputs, key=lambda value: operator.index(value.size), default=None)
            self.roots |= dict.fromkeys(node.outputs, self.roots[largest] if largest else node.op)
        self.places: dict[Node, tuple[int, int]] = {}  # the number of each node's block, and its position in that
        self.readers: defaultdict[Value, list[Node | None]] = defaultdict(list)  # None where it is a block's result
        for number, block in enumerate((function.body, *(inner for node in nodes for inner in node.blocks))):
            for position, node in enumerate(block.nodes):
                self.places[node] = number, position
                for value in node.inputs:
                    self.readers[value].append(node)
            for value in block.results:
                self.readers[value].append(None)
        products = (node for node in self.places if applies(node, Primitive) and self._is_layer(node))
        self.found = list(map(self._layer_from, products))

    def _is_layer(self, node: Node[Primitive]) -> bool:
        if node.op.column_axis is None or node.inputs[0] in self.roots:
            return False
        return all(value in self.roots and value.ndim == 2 and value.size != 0 for value in node.inputs[1:])

    def _layer_from(self, product: Node[Primitive]) -> _Layer:
        nodes: list[Node] = [product]
        while (reader := self.only_reader(nodes[-1])) and self._is_step(reader, nodes[-1].outputs[0]):
            nodes.append(reader)
        return _Layer(product, tuple(nodes[1:]))

    def _is_step(self, node: Node, value: Value) -> bool:
        """Whether `node` combines `value`, element by element, with nothing but constants of one row."""
        if not _is_elementwise(node) or node.outputs[0].shape != value.shape:
            return False
        others = (other for other in node.inputs if other is not value)
        return all(other in self.roots and set(other.shape[:-1]) <= {1} for other in others)

    def only_reader(self, node: Node) -> Node | None:
        """The one node that reads this one's output, if that is in the same block."""
        readers = self.readers[node.outputs[0]]
        reader = readers[0] if len(readers) == 1 else None
        return reader if reader and self.places[reader][0] == self.places[node][0] else None

    def constants_after(self, first: Node, made: list[Node]) -> list[Node]:
        """In order, the nodes that give the constants which the nodes `made` read, and that come after `first`."""
        block, position = self.places[first]
        late: set[Node] = set()
        pending = [value for node in made for value in node.inputs if value in self.roots]
        while pending:
            node = self.graph.producer(pending.pop())
            if node and node not in late and self.places[node][0] == block and self.places[node][1] > position:
                late.add(node)
                pending += node.inputs
        return sorted(late, key=self.places.__getitem__)

    # Which layers to merge

    def merges(self) -> Iterator[_Merge]:
        """Layers that lie far apart stay so, since all their results would have to be kept from the first one on."""
        for _, neighbours in itertools.groupby(self.found, self._product_key):
            by_gate: defaultdict[Node | None, list[_Layer]] = defaultdict(list)
            for layer in neighbours:
                if self._feeds_only_views(layer.result):
                    by_gate[None].append(layer)
                elif product := self._product_after_gate(layer.result):
                    by_gate[product].append(layer)
            for product, group in by_gate.items():
                if len(group) > 1:
                    yield from [self._with_common_steps(group)] if product else self._with_all_steps(group)

    def _product_key(self, layer: _Layer) -> Hashable:
        rows, *weights = layer.product.inputs
        formats = tuple((value.dtype, _narrow_source(value, self.graph).dtype) for value in weights)
        return self.places[layer.product][0], layer.product.op, rows, formats

    def _feeds_only_views(self, value: Value) -> bool:
        """A conversion can be done wherever the view is read. A reshape that keeps the rows may hide an epilogue."""
        for reader in self.readers[value]:
            keeps_rows = applies(reader, Reshape) and reader.op.extents[-1:] == value.shape[-1:]
            if reader and (keeps_rows or isinstance(reader.op, Conversion)):
                is_free = self._feeds_only_views(reader.outputs[0])
            elif reader and isinstance(reader.op, Remap | Reshape):
                is_free = reader.op.is_free(reader.outputs[0].tensor_type, value.tensor_type)
            else:
                is_free = False
            if not is_free:
                return False
        return True

    def _product_after_gate(self, value: Value) -> Node | None:
        """The block-quantised product that `value` leads to through elementwise nodes, if it leads nowhere else."""
        gate: set[Node] = set()
        ends: set[Node | None] = set()
        pending = [value]
        while pending and len(gate) <= _MOST_GATE_NODES:
            for reader in self.readers[pending.pop()]:
                if reader is None or not (_is_elementwise(reader) or isinstance(reader.op, Gelu)):
                    ends.add(reader)
                elif reader not in gate:
                    gate.add(reader)
                    pending += reader.outputs
        end = ends.pop() if len(ends) == 1 and not pending else None
        return end if applies(end, BlockQuantisedMatMul) else None

    def _step_key(self, step: Node) -> Hashable:
        return step.op, step.outputs[0].dtype, tuple(value in self.roots for value in step.inputs)

    def _with_common_steps(self, group: list[_Layer]) -> _Merge:
        """The steps that all the layers begin with are merged, and the others stay as they are."""
        steps: list[tuple[Node | None, ...]] = []
        for row in zip(*(layer.steps for layer in group)):
            if len(set(map(self._step_key, row))) > 1:
                break
            steps.append(row)
        return _Merge([_Layer(layer.product, layer.steps[: len(steps)]) for layer in group], steps)

    def _with_all_steps(self, group: list[_Layer]) -> list[_Merge]:
        """One merge if the layers differ only by conversions at the end, or by steps that have a neutral operand."""
        common = self._with_common_steps(group)
        if all(applies(step, Conversion) for layer in group for step in layer.steps[len(common.steps) :]):
            return [common]
        longest = max((layer.steps for layer in group), key=len)
        aligned = {layer: steps for layer in group if (steps := self._aligned(layer.steps, longest))}
        others = [layer for layer in group if layer not in aligned]
        merges = [_Merge(list(aligned), list(zip(*aligned.values())))] if len(aligned) > 1 else []
        return merges + (self._with_all_steps(others) if len(others) > 1 else [])

    def _aligned(self, own: Sequence[Node], longest: Sequence[Node]) -> list[Node | None] | None:
        """For each of the `longest` steps, the one of `own` that is like it. It is None if they cannot be matched."""
        left = list(own)
        aligned: list[Node | None] = []
        for step in longest:
            if left and self._step_key(left[0]) == self._step_key(step):
                aligned.append(left.pop(0))
            elif step.op in _NEUTRAL and step.outputs[0].dtype.is_float:
                aligned.append(None)
            else:
                return None
        return None if left else aligned


def _storing_weights_once(merges: list[_Merge], layers: _Layers) -> list[_Merge]:
    """Those of `merges` whose weights are used nowhere else, unless they are joined in the same way there."""

    def roots_of(merge: _Merge) -> tuple[Operator, ...]:
        return tuple(layers.roots[layer.product.inputs[1]] for layer in merge.layers)

    joined_as: dict[Node | None, Hashable] = {x.product: roots_of(merge) for merge in merges for x in merge.layers}
    forms: defaultdict[Operator, set[Hashable]] = defaultdict(set)
    for value, root in layers.roots.items():
        for reader in layers.readers[value]:
            if reader is None or not any(output in layers.roots for output in reader.outputs):
                forms[root].add(joined_as.get(reader))
    return [merge for merge in merges if all(len(forms[root]) == 1 for root in roots_of(merge))]


# Building the merged layer


def _side_by_side(nodes: Replacement, merge: _Merge, layers: _Layers) -> Value:
    """The results of all the layers, from one product."""
    first = merge.layers[0].product
    axis = first.op.column_axis
    assert axis is not None
    widths = [layer.width for layer in merge.layers]
    weights_of_each = [layer.product.inputs[1:] for layer in merge.layers]
    weights = [_joined_weights(nodes, parts, widths, axis, layers.graph) for parts in zip(*weights_of_each)]
    shape = (*first.outputs[0].shape[:-1], sum(widths))
    value = nodes.add(first.op, first.inputs[0], *weights, kind=TensorType(first.outputs[0].dtype, shape))
    for steps in merge.steps:
        model = next(step for step in steps if step)
        inputs = []
        for position, operand in enumerate(model.inputs):
            if operand not in layers.roots:
                inputs.append(value)
                continue
            parts = [step.inputs[position] if step else _neutral(nodes, model) for step in steps]
            inputs.append(_joined_row(nodes, parts, widths))
        value = nodes.add(model.op, *inputs, kind=TensorType(model.outputs[0].dtype, shape))
    return value


def _narrow_source(value: Value, graph: DefUse) -> Value:
    """What `value` was decoded from, before any views, or else `value` itself."""
    decode = graph.producer(behind_views(value, graph)[0])
    return decode.inputs[0] if applies(decode, Decode) else value


def _joined_weights(nodes: Replacement, parts: Sequence[Value], widths: list[int], axis: int, graph: DefUse) -> Value:
    """Narrow weights are joined as they are stored. A part may have one element to stand for a whole axis."""
    length = max(operator.index(part.shape[1 - axis]) for part in parts)
    whole = []
    for part, width in zip(parts, widths):
        if (narrow := _narrow_source(part, graph)) is not part:
            part = apply_views(nodes, narrow, behind_views(part, graph)[1])
        shape = with_axis((length, length), axis, width)
        whole.append(part if part.shape == shape else nodes.add(Expand(shape), part))
    joined = nodes.add(Concat(axis), *whole)
    return joined if joined.dtype is parts[0].dtype else nodes.add(Decode(joined.dtype), joined)


def _neutral(nodes: Replacement, step: Node) -> Value:
    return nodes.constant(np.array(_NEUTRAL[step.op], step.outputs[0].dtype.numpy))


def _as_row(nodes: Replacement, constant: Value) -> Value:
    return constant if constant.ndim <= 1 else nodes.add(Reshape((constant.size,)), constant)


def _joined_row(nodes: Replacement, parts: list[Value], widths: list[int]) -> Value:
    """The constants that the layers have in the same place of a step. One scalar that they share stays a scalar."""
    if len(set(parts)) == 1 and parts[0].size == 1:
        return parts[0]
    rows = [_as_row(nodes, part) for part in parts]
    whole = [row if row.shape == (width,) else nodes.add(Expand((width,)), row) for row, width in zip(rows, widths)]
    return nodes.add(Concat(0), *whole)
