"""Looks back from a node at those that give its inputs, for rules that recognise several nodes as one."""

from collections import Counter
from typing import Any

from dynvm.ir.graph import Constant, Function, Node, Value, all_nodes, values_used
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose


class DefUse:
    def __init__(self, function: Function) -> None:
        self._sources: dict[Value, Node] = {}
        self._readers = Counter(function.body.results)
        for node in all_nodes(function.body):
            self._sources.update(dict.fromkeys(node.outputs, node))
            self._readers.update([*node.inputs, *(result for block in node.blocks for result in block.results)])
            if node.blocks:  # a capture counts as many readers, so that no work moves into a loop
                self._readers.update(dict.fromkeys(values_used(node), 1 << 20))

    def source(self, value: Value | None, readers: int = 1) -> Node | None:
        """The node that gives `value`, if nothing but this many `readers` needs that."""
        return self._sources.get(value) if value and self._readers[value] == readers else None

    def producer(self, value: Value) -> Node | None:
        """The node that gives `value`, whatever else reads that."""
        return self._sources.get(value)

    def operands(self, value: Value | None, op: Any, readers: int = 1) -> Any:
        """The inputs of that node, if its operator is `op`."""
        node = self.source(value, readers)
        return node.inputs if node and node.op == op else None

    def origin(self, value: Value) -> str:
        return self._sources[value].origin

    def is_constant(self, value: Value | None) -> bool:
        return value in self._sources and isinstance(self._sources[value].op, Constant)

    def array(self, value: Value) -> Any:
        """The elements of a constant, or None."""
        return self._sources[value].op.array.data if self.is_constant(value) else None

    def number(self, value: Value | None) -> Any:
        """The only element of a constant, or of a view of one."""
        node = self._sources.get(value) if value and value.size == 1 else None
        if node and isinstance(node.op, Reshape | Transpose):
            return self.number(node.inputs[0])
        return node.op.array.data.item() if node and isinstance(node.op, Constant) else None
