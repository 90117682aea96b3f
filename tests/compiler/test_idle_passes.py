"""Passes do no work twice, and hold on to nothing."""

import gc
import weakref

from dynvm.compiler.passes.fusion import fuse
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.graph import rewrite_nodes
from tests.compiler.texts import parsed

TEXT = """
    def main(x: float32[4]):
        a: float32[4] = Map(x, function='neg')
        b: float32[4] = Map(a, function='neg')
        return {'y': b}
    """


def tidied(function):
    graph = DefUse(function)
    function = rewrite_nodes(function, lambda node: [node] if graph.readers(node.outputs[0]) else [])
    return remove_dead_code(eliminate_common_subexpressions(function))


def test_a_pass_with_nothing_to_do_returns_the_same_function():
    function = parsed(TEXT)
    assert tidied(function) is function


def test_an_old_graph_is_freed_without_the_collector():
    """Its constants can be most of a compile's memory."""
    function = parsed(TEXT)
    gc.collect()  # The parser leaves cycles.
    gc.disable()
    try:
        function = tidied(function)
        node = weakref.ref(function.body.nodes[0])
        function = fuse(function)
        assert node() is None
    finally:
        gc.enable()
