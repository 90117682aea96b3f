"""Replaces products and convolutions by the GPU's operators.

This comes before constants are folded. Folding then lays out the weights, and no longer widens the narrow ones.
"""

import numpy as np

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir.dtypes import DType, float32, int8, int32
from dynvm.ir.graph import Function, Node, TensorType, Value, rewrite_nodes
from dynvm.ir.sizes import product
from dynvm.ops.convolution import Conv
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.ops.matmul import MatMul
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.targets.gpu.matmul import BlockMatMul, DenseProduct, ImplicitConv
from dynvm.targets.gpu.products.history import History, Quantised
from dynvm.targets.gpu.products.nibbles import CHUNK, NibbleMatMul, PackNibbles
from dynvm.targets.gpu.products.operands import Arithmetic


def select_products(function: Function, machine: Gpu) -> Function:
    constant = constant_values(function)
    history = History(function)

    def rule(node: Node) -> list[Node]:
        if not isinstance(node.op, MatMul | Conv) or node.outputs[0] in constant or 0 in node.inputs[1].shape:
            return [node]
        replacement = _Replacement(node, history, constant, machine)
        return replacement.convolution() if isinstance(node.op, Conv) else replacement.packed() or replacement.plain()

    return rewrite_nodes(function, rule)


def is_depthwise(conv: Node) -> bool:
    """Such a convolution shares no operand between channels, so a thread for each element suits it as it is."""
    return conv.inputs[1].shape[-2] == 1 and conv.op.groups > 1


class _Replacement(Replacement):
    def __init__(self, replaced: Node, history: History, constant: set[Value], machine: Gpu) -> None:
        super().__init__(replaced)
        self.history, self.known, self.machine = history, constant, machine

    def convolution(self) -> list[Node]:
        conv, shape = self.replaced.op, self.replaced.inputs[1].shape
        if is_depthwise(self.replaced):
            return [self.replaced]
        arithmetic, x, weights = self.narrowest(*self.replaced.inputs)
        filters_first = Transpose((len(shape) - 1, *range(len(shape) - 1)))
        return self.finish(ImplicitConv(arithmetic, conv), x, self.add(filters_first, weights))

    def plain(self) -> list[Node]:
        """Each column of weights is laid along the depth, as tensor cores take it and as few rows can stream it."""
        has_weights = self.replaced.inputs[1] in self.known
        arithmetic, a, b = self.narrowest(*self.replaced.inputs)
        swap = Transpose((*range(b.ndim - 2), b.ndim - 1, b.ndim - 2))
        is_swapped = self.history.op(b) == swap
        if is_swapped:
            b = self.history.before(b)
        elif has_weights:
            b = self.add(swap, b)
        kind = DenseProduct if arithmetic.sums.is_float else BlockMatMul
        return self.finish(kind(arithmetic, is_swapped or has_weights), a, b)

    def packed(self) -> list[Node] | None:
        """The product with 4-bit weights, if it has such."""
        a, b = self.replaced.inputs
        found = self.history.quantised(b) if self.machine.has_intrinsics and b.ndim == 2 else None
        if not found or not self.known >= {found.levels, found.scales, found.zeros or found.scales}:
            return None
        rounds_alike = found.rounded_to is self.shared_half(a, found.scales)
        if found.block % CHUNK or not (rounds_alike or (found.is_n_bits and not found.rounded_to)):
            return None
        arithmetic, a, scales = self.narrowest(a, found.scales)
        levels = self.add(PackNibbles(found.lowest), self.by_column(found.levels, found))
        inputs = a, levels, self.by_column(scales, found), self.packed_zeros(found)
        return self.finish(NibbleMatMul(arithmetic, found.block), *inputs)

    def packed_zeros(self, found: Quantised) -> Value:
        """They count from the lowest level, as the packed levels do."""
        shift = self.constant(np.array(-found.lowest, np.int32))
        zeros = self.add(Map("add"), self.add(Cast(int32), found.zeros), shift) if found.zeros else shift
        zeros = self.add(Reshape((1, 1)), zeros) if zeros.size == 1 else self.by_column(zeros, found)
        return self.add(Cast(int8), zeros)

    def by_column(self, part: Value, found: Quantised) -> Value:
        if not found.by_column:
            return self.add(Transpose((1, 0)), part)
        return self.add(Reshape((part.shape[0], product(part.shape[1:]))), part)

    def shared_half(self, a: Value, b: Value) -> DType | None:
        half = self.history.half_type(a)
        return half if half is self.history.half_type(b) else None

    def narrowest(self, a: Value, b: Value) -> tuple[Arithmetic, Value, Value]:
        """The operands in a type that tensor cores take, if both have one, and how to multiply them."""
        operand = sums = self.replaced.outputs[0].dtype
        if self.machine.has_intrinsics and isinstance(self.replaced.op, ByteMatMul):
            operand = int8
        elif self.machine.has_intrinsics and sums is float32 and (half := self.shared_half(a, b)):
            operand, a, b = half, self.undecoded(a), self.undecoded(b)
        return Arithmetic(operand, sums, self.machine.has_intrinsics, self.machine.shared_bytes), a, b

    def undecoded(self, value: Value) -> Value:
        decoded, moves = self.history.moves_to(value)
        value = self.history.before(decoded)
        for move in moves:
            value = self.add(move.op, value, kind=TensorType(value.dtype, move.outputs[0].shape))
            self.history.sources[value] = self.made[-1]
        return value
