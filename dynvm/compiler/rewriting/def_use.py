"""Looks back from a node at those that give its inputs, for rules that recognise several nodes as one."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from dynvm.ir.dtypes import string
from dynvm.ir.graph import Block, Constant, Function, Node, Operator, Value, all_nodes, applies, values_used
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose

# A value that a block captures counts as having this many readers, so that no rule moves its work into a loop.
_CAPTURED = 1 << 20

_Tables: TypeAlias = tuple[dict[Value, Node], Counter[Value]]
# Most passes change nothing, and so the next one asks about the same body.
_known: weakref.WeakKeyDictionary[Block, _Tables] = weakref.WeakKeyDictionary()


def _producers_and_readers(body: Block) -> _Tables:
    nodes = list(all_nodes(body))
    producers = {output: node for node in nodes for output in node.outputs}
    readers = Counter([*body.results, *(value for node in nodes for value in node.inputs)])
    for node in nodes:
        if node.blocks:
            readers.update(result for block in node.blocks for result in block.results)
            readers.update(dict.fromkeys(values_used(node), _CAPTURED))
    return producers, readers


class DefUse:
    """The producer and the number of readers of each value of a function."""

    def __init__(self, function: Function) -> None:
        if function.body not in _known:
            _known[function.body] = _producers_and_readers(function.body)
        self._producers, self._readers = _known[function.body]

    def producer(self, value: Value) -> Node | None:
        """The node that gives `value`, whatever else reads that."""
        return self._producers.get(value)

    def readers(self, value: Value) -> int:
        """How many times `value` is read."""
        return self._readers[value]

    def source(self, value: Value | None) -> Node | None:
        """The node that gives `value`, if that has only one reader."""
        return self._producers.get(value) if value and self._readers[value] == 1 else None

    def operands(self, value: Value | None, op: Operator) -> tuple[Value, ...] | None:
        """The inputs of the `source` of `value`, if its operator is `op`."""
        node = self.source(value)
        return node.inputs if node and node.op == op else None

    def is_private(self, nodes: Iterable[Node], root: Node) -> bool:
        """Whether only `nodes` and `root` read what `nodes` give, so that they die if `root` is replaced."""
        inner = set(nodes) - {root}
        reads = Counter(value for node in (*inner, root) for value in node.inputs)
        return all(reads[output] == self._readers[output] for node in inner for output in node.outputs)

    def origin(self, value: Value) -> str:
        return self._producers[value].origin

    def is_constant(self, value: Value) -> bool:
        return applies(self.producer(value), Constant)

    def array(self, value: Value) -> np.ndarray | None:
        """The elements of a constant."""
        node = self.producer(value)
        return node.op.array.data if applies(node, Constant) else None

    def number(self, value: Value | None) -> float | None:
        """The only element of a constant, or of a view of one."""
        node = self.producer(value) if value and value.size == 1 and value.dtype is not string else None
        if node and isinstance(node.op, Reshape | Transpose):
            return self.number(node.inputs[0])
        return node.op.array.data.item() if applies(node, Constant) else None
