"""Replaces products and convolutions by the GPU's operators.

This comes before constants are folded. Folding then lays out the weights, and no longer widens the narrow ones.
"""

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Function, Node, Value, applies, rewrite_nodes
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.views import Transpose
from dynvm.targets.gpu.matmul import BlockMatMul, DenseProduct, ImplicitConv
from dynvm.targets.gpu.products.operands import Arithmetic


class ProductSelector:
    """Chooses the operator for each product of one function. A GPU with more ways to multiply has a subclass."""

    def __init__(self, function: Function, machine: Gpu) -> None:
        self.graph = DefUse(function)
        self.constants = constant_values(function)
        self.machine = machine

    def select(self, node: Node) -> list[Node]:
        if not isinstance(node.op, MatMul | Conv):
            return [node]
        will_be_folded = node.outputs[0] in self.constants
        if will_be_folded or 0 in node.inputs[1].shape:
            return [node]
        return self.convolution(node) if applies(node, Conv) else self.matmul(node)

    def convolution(self, node: Node[Conv]) -> list[Node]:
        if is_depthwise(node):
            return [node]
        nodes = Replacement(node)
        arithmetic, x, weights = self.operands(nodes, *node.inputs)
        last = weights.ndim - 1
        filters_first = nodes.add(Transpose((last, *range(last))), weights)
        return nodes.finish(ImplicitConv(arithmetic, node.op), x, filters_first)

    def matmul(self, node: Node) -> list[Node]:
        """Weights are transposed so that each column is contiguous, which tensor cores and `few_rows` need."""
        nodes = Replacement(node)
        arithmetic, a, b = self.operands(nodes, *node.inputs)
        swap = Transpose((*range(b.ndim - 2), b.ndim - 1, b.ndim - 2))
        producer = self._producer(nodes, b)
        transposed = True
        if producer and producer.op == swap:
            b = producer.inputs[0]
        elif node.inputs[1] in self.constants:
            b = nodes.add(swap, b)
        else:
            transposed = False
        product = DenseProduct if arithmetic.sums.is_float else BlockMatMul
        return nodes.finish(product(arithmetic, transposed), a, b)

    def operands(self, nodes: Replacement, a: Value, b: Value) -> tuple[Arithmetic, Value, Value]:
        """How to multiply `a` and `b`, and the values that the kernel is to read for them."""
        return self.arithmetic(nodes.replaced, nodes.replaced.outputs[0].dtype), a, b

    def arithmetic(self, node: Node, operand: DType) -> Arithmetic:
        return Arithmetic(operand, node.outputs[0].dtype, self.machine.has_intrinsics, self.machine.shared_bytes)

    def _producer(self, nodes: Replacement, value: Value) -> Node | None:
        """The node that gives `value`, which may be one of the new `nodes`."""
        return next((node for node in nodes.made if value in node.outputs), self.graph.producer(value))


def select_products(function: Function, machine: Gpu, selector: type[ProductSelector] = ProductSelector) -> Function:
    return rewrite_nodes(function, selector(function, machine).select)


def is_depthwise(conv: Node[Conv]) -> bool:
    """Such a convolution shares no operand between channels, so a thread for each element suits it as it is."""
    return conv.inputs[1].shape[-2] == 1 and conv.op.groups > 1
