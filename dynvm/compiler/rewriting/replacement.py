"""Builds the nodes that replace one whose inputs are already known to fit."""

import itertools
from typing import Any

import numpy as np

from dynvm.ir.graph import Array, Constant, Node, TensorType, Value
from dynvm.shape_funcs.symbolic import evaluate


class Replacement:
    def __init__(self, replaced: Node) -> None:
        self.replaced = replaced
        self.made: list[Node] = []

    def add(self, op: Any, *inputs: Value, kind: TensorType | None = None) -> Value:
        types = [value.type for value in inputs]
        output = Value(kind or TensorType(op.dtype(*types), evaluate(op.shape, *types)[0]), op.title)
        self.made.append(Node(op, inputs, (output,), origin=self.replaced.origin))
        return output

    def constant(self, data: np.ndarray) -> Value:
        output = Value((array := Array(data)).type, "constant")
        self.made.append(Node(Constant(array), (), (output,), origin=self.replaced.origin))
        return output

    def add_many(self, op: Any, *inputs: Value, given: tuple[Value | None, ...] = ()) -> tuple[Value, ...]:
        """The outputs of an operator that has several. Each is new, unless `given` has a value in its position."""
        types = [value.type for value in inputs]
        fresh = (Value(TensorType(*kind), op.title) for kind in zip(op.dtype(*types), evaluate(op.shape, *types)[0]))
        outputs = tuple(old or new for old, new in itertools.zip_longest(given, fresh))
        self.made.append(Node(op, inputs, outputs, origin=self.replaced.origin))
        return outputs

    def define(self, output: Value, op: Any, *inputs: Value) -> Value:
        """Add the node that gives one output of the one replaced."""
        self.made.append(Node(op, inputs, (output,), origin=self.replaced.origin))
        return output

    def finish(self, op: Any, *inputs: Value) -> list[Node]:
        """All the nodes, the last of which gives the outputs of the one replaced."""
        return [*self.made, Node(op, inputs, self.replaced.outputs, origin=self.replaced.origin)]
