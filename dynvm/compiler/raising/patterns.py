"""The pass that raises spelled-out forms to big operators."""

from collections.abc import Callable

from dynvm.compiler.raising.attention import absorb_masks, raise_attention
from dynvm.compiler.raising.gelu import raise_gelu
from dynvm.compiler.raising.normalisation import raise_normalisation
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.graph import Function, Node, rewrite_nodes

# Each takes the last node of a spelling. If it recognises that, it gives the nodes that replace it.
_PATTERNS: tuple[Callable[[Node, DefUse], list[Node] | None], ...] = (
    raise_attention,
    absorb_masks,
    raise_normalisation,
    raise_gelu,
)


def raise_composites(function: Function) -> Function:
    """`function` must be canonical and have no dead code. The nodes that a big operator takes over become dead."""
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        for pattern in _PATTERNS:
            if replacement := pattern(node, graph):
                return replacement
        return [node]

    return rewrite_nodes(function, rewrite)
