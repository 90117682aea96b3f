"""Big operators, each of which means its decomposition into others.

A target may have a kernel for one. Where it has none, the node is expanded, and fusion makes kernels of the parts. So
a big operator works on every target, and its decomposition is the oracle for any kernel that stands in for it.

To add one, subclass `CompositeOp` with a shape function and a `decompose` that calls the ordinary builder functions.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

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
    """

    if TYPE_CHECKING:
        decompose: ClassVar[Callable[..., Tensor | tuple[Tensor, ...]]]


class _UncheckedBuilder(Builder):
    """A node's inputs are known to fit, but the facts that proved it are gone, so checks would be made again."""

    def require(self, condition: Size, *message: object) -> None:
        pass


def expand_node(node: Node, keeps: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Nodes that define the same outputs, among which the only big operators are those that the caller `keeps`."""
    if not applies(node, CompositeOp) or keeps(node):
        return [node]
    return [part for each in _decomposed(node) for part in expand_node(each, keeps)]


def _decomposed(node: Node[CompositeOp]) -> list[Node]:
    return rebuilt(node, lambda: node.op.decompose(*map(Tensor, node.inputs)))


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
