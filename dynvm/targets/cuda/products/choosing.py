"""Chooses CUDA's products: on tensor cores where both operands have a narrow type, and with 4-bit weights packed."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir.dtypes import DType, float32, int8, uint8
from dynvm.ir.graph import Function, Node, TensorType, Value
from dynvm.ops.block_weights import DequantiseBlocks
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.targets.cuda.products.four_bit import CHUNK, NibbleMatMul
from dynvm.targets.cuda.products.provenance import Provenance
from dynvm.targets.gpu.products.choosing import ProductSelector
from dynvm.targets.gpu.products.operands import Arithmetic


class CudaProductSelector(ProductSelector):
    def __init__(self, function: Function, machine: Gpu) -> None:
        super().__init__(function, machine)
        self.provenance = Provenance(function)

    def matmul(self, node: Node) -> list[Node]:
        a, b = node.inputs
        weights = self.provenance.block_weights(b)
        if weights is None or not self._has_nibbles(weights):
            return super().matmul(node)
        form = weights.op.format
        levels, scales, *zeros = weights.inputs
        nodes = Replacement(node)
        if form.scale is self.provenance.half_type(a):
            arithmetic, a = self.arithmetic(node, form.scale), self._before_widening(nodes, a)
        else:
            arithmetic = self.arithmetic(node, float32)
        return nodes.finish(NibbleMatMul(arithmetic, form), a, levels, scales, *zeros)

    def operands(self, nodes: Replacement, a: Value, b: Value) -> tuple[Arithmetic, Value, Value]:
        """The operands in a type that tensor cores take, if both have one."""
        node = nodes.replaced
        if isinstance(node.op, ByteMatMul):
            return self.arithmetic(node, int8), a, b
        half = self._common_half_type(a, b)
        if half and node.outputs[0].dtype is float32:
            return self.arithmetic(node, half), self._before_widening(nodes, a), self._before_widening(nodes, b)
        return super().operands(nodes, a, b)

    def _has_nibbles(self, weights: Node[DequantiseBlocks]) -> bool:
        """Whether `NibbleMatMul` takes them. Only a constant is sure to be aligned for its loads."""
        form = weights.op.format
        levels, _, *zeros = weights.inputs
        is_whole = form.block % CHUNK == 0 and levels.shape[1] == form.bytes_for(form.blocks * form.block)
        has_types = form.bits == 4 and form.scale.wide is float32 and all(part.dtype is uint8 for part in zeros)
        return is_whole and has_types and self.constants.issuperset(weights.inputs)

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
