"""Running products on a GPU. A thread takes a whole line, since in another order a product may overflow."""

from typing import Any

from dynvm.hybrid.gpu import blocks, threads
from dynvm.hybrid.script import script
from dynvm.ir.graph import Node
from dynvm.ir.sizes import ceildiv, product
from dynvm.ops.primitive import operator
from dynvm.ops.reductions import CumProd
from dynvm.tuning.nodes import Nodes

_THREADS = 128


@operator
class MultiplyLines(CumProd):
    @script
    def kernel(self, x: Any, out: Any) -> None:
        outer, length, inner = product(x.shape[: self.axis]), x.shape[self.axis], product(x.shape[self.axis + 1 :])
        terms, products = x.reshape(outer, length, inner), out.reshape(outer, length, inner)
        for block in blocks(ceildiv(outer * inner, _THREADS)):
            for thread in threads(_THREADS):
                line = block * _THREADS + thread
                if line < outer * inner:
                    self.scan_line(terms, products, line // inner, line % inner)


def tune_cumprod(node: Node, constant: list[bool], target: Any) -> list[Node]:
    return Nodes(node).finish(MultiplyLines(node.op.axis, node.op.exclusive, node.op.reverse), *node.inputs)
