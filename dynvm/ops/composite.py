"""Big operators, each of which means its decomposition into others.

A target may have a kernel for one. Where it has none, the node is expanded, and fusion makes kernels of the parts. So
a big operator works on every target, and its decomposition is the oracle for any kernel that stands in for it.

To add one, subclass `CompositeOp` with a shape function and a `decompose` that calls the ordinary builder functions.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

import attrs

from dynvm.ir.graph import Node, Value, applies
from dynvm.ir.sizes import Size
from dynvm.ops.builder import Builder, Outputs, Tensor
from dynvm.ops.primitive import Primitive
from dynvm.ops.sources import Reshape


class CompositeOp(Primitive):
    """`decompose(self, *inputs)` builds the output, or a tuple of them, from simpler operators, big or not.

    The shape function makes every check that the inputs need. The checks of the decomposition are left out.
    It is expanded after counts are separated and a GPU has mapped scripts, so its parts must be formulas or big.
    `GroupedMatMul` alone is expanded earlier.
    """

    if TYPE_CHECKING:
        decompose: ClassVar[Callable[..., Tensor | tuple[Tensor, ...]]]


class _UncheckedBuilder(Builder):
    """A node's inputs are known to fit, but the facts that proved it are gone, so checks would be made again."""

    def require(self, condition: Size, *message: object) -> None:
        pass


class _Decomposition(NamedTuple):
    node: Node
    parts: list[Node]

    def copy_for(self, other: Node) -> list[Node]:
        """The parts for a node that has the same operator and types."""
        copies = dict(zip(self.node.inputs + self.node.outputs, other.inputs + other.outputs))
        for part in self.parts:
            for output in part.outputs:
                copies.setdefault(output, Value(output.type, output.name))

        def copied(values: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(copies[value] for value in values)

        return [Node(part.op, copied(part.inputs), copied(part.outputs), origin=other.origin) for part in self.parts]


Decompositions: TypeAlias = dict[Hashable, _Decomposition]


def expand_node(
    node: Node, keeps: Callable[[Node], bool] = lambda node: False, known: Decompositions | None = None
) -> list[Node]:
    """Nodes that define the same outputs, among which the only big operators are those that the caller `keeps`.

    Calls that share `known` decompose equal nodes, such as those of repeated layers, only once.
    """
    if not applies(node, CompositeOp) or keeps(node):
        return [node]
    known = {} if known is None else known
    return [part for each in _decomposed(node, known) for part in expand_node(each, keeps, known)]


def _decomposed(node: Node[CompositeOp], known: Decompositions) -> list[Node]:
    # The positions tell which inputs are one and the same value.
    key = node.op, tuple(value.type for value in node.inputs + node.outputs), tuple(map(node.inputs.index, node.inputs))
    if key in known:
        return known[key].copy_for(node)
    parts = rebuilt(node, lambda: node.op.decompose(*map(Tensor, node.inputs)))
    if not any(part.defines or part.blocks for part in parts):  # A copy would need symbols and blocks of its own.
        known[key] = _Decomposition(node, parts)
    return parts


def rebuilt(node: Node, build: Callable[[], Outputs]) -> list[Node]:
    """Nodes that define the outputs of `node` as what `build` gives, with the ordinary builder functions."""
    with _UncheckedBuilder().active(node.origin) as builder:
        built = build()
    results = built if isinstance(built, tuple) else (built,)
    made = {output for part in builder.nodes for output in part.outputs}

    # The nodes that give the results are made to define the old outputs. Any other result needs a view.
    renamed: dict[Value, Value] = {}
    views: list[Node] = []
    for result, output in zip(results, node.outputs, strict=True):
        if result.value not in made or result.value in renamed:
            views.append(Node(Reshape(output.shape), (result.value,), (output,), origin=node.origin))
        else:
            renamed[result.value] = output

    def rename(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(renamed.get(value, value) for value in values)

    parts = [*builder.nodes, *views]
    return [attrs.evolve(part, inputs=rename(part.inputs), outputs=rename(part.outputs)) for part in parts]
