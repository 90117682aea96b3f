"""Chooses CUDA's products: on tensor cores where both operands have a narrow type, and with 4-bit weights packed."""

import numpy as np

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir.dtypes import DType, float32, int8, int32
from dynvm.ir.graph import Function, Node, TensorType, Value
from dynvm.ir.sizes import product
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.targets.cuda.products.four_bit import CHUNK, NibbleMatMul, PackNibbles
from dynvm.targets.cuda.products.provenance import Provenance, Quantised
from dynvm.targets.gpu.products.choosing import ProductSelector
from dynvm.targets.gpu.products.operands import Arithmetic


class CudaProductSelector(ProductSelector):
    def __init__(self, function: Function, machine: Gpu) -> None:
        super().__init__(function, machine)
        self.provenance = Provenance(function)

    def matmul(self, node: Node) -> list[Node]:
        a, b = node.inputs
        weights = self.provenance.quantised(b) if b.ndim == 2 else None
        if weights is None or not self._can_stay_packed(a, weights):
            return super().matmul(node)
        nodes = Replacement(node)
        arithmetic, a, scales = self.operands(nodes, a, weights.scales)
        levels = nodes.add(PackNibbles(weights.lowest), _columns_first(nodes, weights.levels, weights))
        scales = _columns_first(nodes, scales, weights)
        zeros = _packed_zero_points(nodes, weights)
        return nodes.finish(NibbleMatMul(arithmetic, weights.block), a, levels, scales, zeros)

    def operands(self, nodes: Replacement, a: Value, b: Value) -> tuple[Arithmetic, Value, Value]:
        """The operands in a type that tensor cores take, if both have one."""
        node = nodes.replaced
        if isinstance(node.op, ByteMatMul):
            return self.arithmetic(node, int8), a, b
        half = self._common_half_type(a, b)
        if half and node.outputs[0].dtype is float32:
            return self.arithmetic(node, half), self._before_widening(nodes, a), self._before_widening(nodes, b)
        return super().operands(nodes, a, b)

    def _can_stay_packed(self, a: Value, weights: Quantised) -> bool:
        parts = [part for part in (weights.levels, weights.scales, weights.zeros) if part is not None]
        if not self.constants.issuperset(parts) or weights.block % CHUNK != 0:
            return False
        if weights.is_n_bits and weights.rounded_to is None:
            return True
        # The kernel rounds each weight to the type that it multiplies in, so the model must have done the same.
        return weights.rounded_to is self._common_half_type(a, weights.scales)

    def _common_half_type(self, a: Value, b: Value) -> DType | None:
        half = self.provenance.half_type(a)
        return half if half is self.provenance.half_type(b) else None

    def _before_widening(self, nodes: Replacement, value: Value) -> Value:
        """`value` in the 16-bit type that it was decoded from. Whatever moved its elements since then is done again."""
        decoded, moves = self.provenance.moves_to(value)
        value = self.provenance.before(decoded)
        for move in moves:
            value = nodes.add(move.op, value, kind=TensorType(value.dtype, move.outputs[0].shape))
        return value


def _columns_first(nodes: Replacement, part: Value, weights: Quantised) -> Value:
    """The levels, scales or zero points as a matrix with a row for each column of the weights."""
    if weights.columns_first:
        return nodes.add(Reshape((part.shape[0], product(part.shape[1:]))), part)
    return nodes.add(Transpose((1, 0)), part)


def _packed_zero_points(nodes: Replacement, weights: Quantised) -> Value:
    """They count from the lowest level, as the packed levels do."""
    zeros = nodes.constant(np.array(-weights.lowest, np.int32))
    if weights.zeros is not None:
        zeros = nodes.add(Map("add"), nodes.add(Cast(int32), weights.zeros), zeros)
    matrix = nodes.add(Reshape((1, 1)), zeros) if zeros.size == 1 else _columns_first(nodes, zeros, weights)
    return nodes.add(Cast(int8), matrix)
