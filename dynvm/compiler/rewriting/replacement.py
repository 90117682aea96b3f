"""Builds the nodes that replace one whose inputs are already known to fit."""

import itertools

import numpy as np

from dynvm.ir.graph import Array, Constant, Node, Operator, TensorType, Value
from dynvm.ops.primitive import Primitive
from dynvm.shape_funcs.symbolic import evaluate


class Replacement:
    """The new nodes are in `made`, and have the origin of the one `replaced`."""

    def __init__(self, replaced: Node) -> None:
        self.replaced = replaced
        self.made: list[Node] = []

    def add(self, op: Operator, *inputs: Value, kind: TensorType | None = None) -> Value:
        """The output of a new node. Its type is `kind`, or else what the operator's rules give."""
        if kind is None:
            assert isinstance(op, Primitive), f"{op.title} has no rules for its type"
            (kind,) = _output_types(op, inputs)
        return self.define(Value(kind, op.title), op, *inputs)

    def constant(self, data: np.ndarray) -> Value:
        array = Array(data)
        return self.define(Value(array.type, "constant"), Constant(array))

    def add_many(self, op: Primitive, *inputs: Value, given: tuple[Value | None, ...] = ()) -> tuple[Value, ...]:
        """The outputs of an operator that has several. Each is new, unless `given` has a value in its position."""
        fresh = (Value(kind, op.title) for kind in _output_types(op, inputs))
        outputs = tuple(old or new for old, new in itertools.zip_longest(given, fresh))
        self.made.append(Node(op, inputs, outputs, origin=self.replaced.origin))
        return outputs

    def define(self, output: Value, op: Operator, *inputs: Value) -> Value:
        """Add the node that gives `output`, which may be one of those of the node replaced."""
        self.made.append(Node(op, inputs, (output,), origin=self.replaced.origin))
        return output

    def finish(self, op: Operator, *inputs: Value) -> list[Node]:
        """All the nodes, the last of which gives the outputs of the one replaced."""
        return [*self.made, Node(op, inputs, self.replaced.outputs, origin=self.replaced.origin)]


def _output_types(op: Primitive, inputs: tuple[Value, ...]) -> list[TensorType]:
    types = [value.tensor_type for value in inputs]
    dtypes = op.dtype(*types)
    shapes, _ = evaluate(op.shape, *types)
    if isinstance(dtypes, tuple):
        return [TensorType(dtype, shape) for dtype, shape in zip(dtypes, shapes)]
    return [TensorType(dtypes, shapes)]
