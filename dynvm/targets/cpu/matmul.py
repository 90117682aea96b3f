"""The CPU's matrix product. Weights are packed into panels at compile time, and other right operands as they go."""

from typing import Any

import attrs

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import ElementAt, FormulaOp, ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.common import matmul_shape
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.tile import Rows, Tile, tile_for
from dynvm.te.compute import broadcast_to

_RESIDENT_BYTES = 300_000
_TASKS = 32  # with fewer tiles' worth of rows than this, each panel is a task of its own


@operator
class PackPanels(FormulaOp):
    """Matrices as panels of `width` columns, the last one padded with zeros."""

    width: int
    always_folds = True

    @script
    def shape(self, b: Operand) -> Shape:
        return b.shape[:-2] + (ceildiv(b.shape[-1], self.width), b.shape[-2], self.width)

    def compute(self, out: TensorType, b: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Any:
            *stack, panel, k, j = index
            column, zero = panel * self.width + j, exprs.cast(0, b.dtype)
            return exprs.choose(sizes.less(column, b.shape[-1]), lambda: b[*stack, k, column], lambda: zero)

        return element


@operator
class PackedMatMul(ScriptOp):
    """Rows times a matrix of so many `columns` that `PackPanels` packed."""

    tile: Tile
    columns: int
    takes_epilogue = True

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return MatMul().flops(out, *inputs) * {"dot2": 2, "dot4": 4}.get(self.tile.step, 1)

    @script
    def shape(self, a: Operand, panels: Operand) -> Shape:
        return a.shape[:-1] + (self.columns,)

    @script
    def kernel(self, a: KernelTensor, panels: KernelTensor, out: KernelTensor) -> None:
        count, depth, width = panels.shape
        rows = product(a.shape[:-1])
        left, result = a.reshape(rows, depth), out.reshape(rows, self.columns)
        flat = panels.reshape(count, depth * width)
        if panels.size * panels.dtype.itemsize <= _RESIDENT_BYTES:
            self.row_by_row(left, panels, result)
        else:
            blocks, block = self.tile.blocks(rows, self.tile.most_rows(depth))
            for task in parallel(blocks * count, cost=self.tile.cycles(min(rows, block), depth)):
                start, panel = task // count * block, task % count
                ahead, own = flat[min(panel + 1, count - 1)], (start, min(block, rows - start))
                self.tile.multiply(Rows(left, start), panels[panel], result, own, panel * width, ahead)

    @script
    def row_by_row(self, left: Any, panels: Any, out: Any) -> None:
        """Weights that stay in the cache can go by often. The rows and the epilogue's operands are read in order."""
        (count, depth, width), rows, height = panels.shape, left.shape[0], self.tile.height
        blocks = ceildiv(rows, height)
        span = count if blocks >= _TASKS else 1  # of panels, in one task
        spans = 1 if blocks >= _TASKS else count
        for task in parallel(blocks * spans, cost=self.tile.cycles(min(rows, height), depth) * span):
            start, first = task // spans * height, task % spans
            own, sums = min(height, rows - start), allocate((height, width), panels.dtype)
            for panel in range(first, first + span):
                if rows == 1:
                    self.tile.accumulate_one(left[0], panels[panel], sums)
                else:
                    self.tile.products(Rows(left, start), panels[panel], sums, 0, own)
                self.tile.store(sums, out, start, own, panel * width)


@operator
class TiledMatMul(ScriptOp):
    """`MatMul` for operands that both vary."""

    tile: Tile
    takes_epilogue = True
    flops = MatMul.flops

    @script
    def shape(self, a: Operand, b: Operand) -> Shape:
        return matmul_shape(a.shape, b.shape)

    @script
    def kernel(self, a: KernelTensor, b: KernelTensor, out: KernelTensor) -> None:
        *batch, rows, columns = out.shape
        depth, stack, width, block = a.shape[-1], product(batch), self.tile.width, 32 * self.tile.height
        left = broadcast_to(a, (*batch, *a.shape[-2:])).reshape(stack, *a.shape[-2:])
        right = broadcast_to(b, (*batch, *b.shape[-2:])).reshape(stack, *b.shape[-2:])
        result, panels, blocks = out.reshape(stack, rows, columns), ceildiv(columns, width), ceildiv(rows, block)
        for task in parallel(stack * blocks * panels, cost=self.tile.cycles(min(rows, block) + 8, depth)):
            matrix, start, column = task // panels // blocks, task // panels % blocks * block, task % panels * width
            panel = allocate((depth, width), a.dtype)
            for k in range(depth):
                for j in vectorize(width):
                    panel[k, j] = right[matrix, k, column + j] if column + j < columns else 0
            self.tile.multiply(
                Rows(left[matrix], start), panel, result[matrix], (start, min(block, rows - start)), column
            )


def multiply_tiled(nodes: Replacement, tile: Tile, a: Value, b: Value, packed: bool) -> list[Node]:
    columns = b.shape[-1]
    if not packed or b.ndim > 2:
        return nodes.finish(TiledMatMul(tile), a, b)
    return nodes.finish(PackedMatMul(tile, columns), a, nodes.add(PackPanels(tile.width), b))


def tune_matmul(node: Node, constant: list[bool], machine: Processor) -> list[Node]:
    (a, b), dtype = node.inputs, node.outputs[0].dtype
    if not dtype.is_float or 0 in b.shape:
        return [node]
    return multiply_tiled(Replacement(node), tile_for(b.shape[-1], dtype.bits, machine), a, b, constant[1])


def recognise_reshaped_product(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    """Reshape the rows that go into a product, not those that come out, so that what follows can be its epilogue."""
    operands = graph.operands(node.inputs[0], MatMul()) if isinstance(node.op, Reshape) else None
    if not operands or not graph.is_constant(operands[1]) or operands[1].ndim != 2:
        return None
    (a, b), kind, nodes = (
        operands,
        node.outputs[0].type,
        Replacement(attrs.evolve(node, origin=graph.origin(node.inputs[0]))),
    )
    if not kind.dtype.is_float or 0 in b.shape or kind.shape[-1:] != b.shape[1:]:
        return None
    rows = nodes.add(Reshape(kind.shape[:-1] + b.shape[:1]), a)
    return multiply_tiled(nodes, tile_for(kind.shape[-1], kind.dtype.bits, machine), rows, b, packed=True)
