"""The CPU's matrix product: a tile of sums in registers, against panels of the right operand.

A panel is a few vectors' worth of columns, stored row after row, so the inner loop reads it in order. Weights are
packed into panels at compile time, and any other right operand panel by panel as it is needed. The left operand is
read where it lies, through any view. Each sum is taken in the order of the inner axis, whatever the tiling or threads;
only a product of a single row interleaves a few partial sums.
"""

from typing import Any

from dynvm.cpu import dot_product
from dynvm.cpu.target import Target
from dynvm.hybrid import tensors
from dynvm.hybrid.intrinsics import allocate, const_range, parallel, prefetch, vectorize
from dynvm.hybrid.script import script
from dynvm.ir import exprs, sizes
from dynvm.ir.graph import Node, Operator, TensorType, Value
from dynvm.ir.sizes import Size, ceildiv, product
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Primitive, operator
from dynvm.shape_funcs.common import matmul_shape
from dynvm.te.compute import broadcast_to
from dynvm.tuning.nodes import Nodes

_SHORT = 4  # rows, whose sums are just enough to keep the multipliers busy
_BLOCK_ELEMENTS = 1 << 16  # of the left operand, which stay in the second-level cache while the panels go by


@operator
class Tile(Operator):
    """The sums that registers hold: `height` rows of `width` columns, in vectors of `lanes`."""

    height: int
    width: int
    lanes: int
    of_bytes: bool = False  # whether each element of the operands is a word of four bytes

    @script
    def multiply(self, a: Any, panel: Any, out: Any, rows: Any, column: Any, ahead: Any = None) -> None:
        """Multiply the first rows of `a` into one panel's columns of `rows`, a start and a count, of `out`.

        Meanwhile, fetch the next panel, `ahead`.
        """
        (start, count), sums = rows, allocate((self.height, self.width), a.dtype)
        for row in range(0, count, self.height):
            height, turn = min(self.height, count - row), row // self.height
            if out.shape[0] == 1:
                self.accumulate_one(a, panel, sums)
            elif height > _SHORT:
                self.accumulate(a, panel, sums, row, count - 1, self.height, ahead, turn)
            else:
                self.accumulate(a, panel, sums, row, count - 1, _SHORT, ahead, turn)
            for i in range(height):
                for j in vectorize(min(self.width, out.shape[1] - column)):
                    out[start + row + i, column + j] = sums[i, j]

    @script
    def accumulate(
        self, a: Any, panel: Any, sums: Any, row: Any, last: Any, height: int, ahead: Any, turn: Any
    ) -> None:
        """Rows beyond the `last` repeat it: fewer sums would only leave the multipliers waiting for each other."""
        tile = allocate((height, self.width), a.dtype)
        places = tuple((i, v) for i in const_range(height) for v in const_range(0, self.width, self.lanes))
        for j in vectorize(self.lanes):
            for i, v in places:
                tile[i, v + j] = 0
            for k in range(a.shape[1]):
                if ahead is not None:
                    prefetch(ahead, (min(turn, self.width // self.lanes - 1) * a.shape[1] + k) * self.lanes)
                for i, v in places:
                    tile[i, v + j] = self.step(a[min(row + i, last), k], panel[k, v + j], tile[i, v + j])
            for i, v in places:
                sums[i, v + j] = tile[i, v + j]

    @script
    def accumulate_one(self, a: Any, panel: Any, sums: Any) -> None:
        tile, depth = allocate((_SHORT, self.width), a.dtype), a.shape[1]
        vectors, whole = const_range(0, self.width, self.lanes), depth // _SHORT * _SHORT
        for j in vectorize(self.lanes):
            for i in const_range(_SHORT):
                for v in vectors:
                    tile[i, v + j] = 0
            for k in range(0, whole, _SHORT):
                for i in const_range(_SHORT):
                    for v in vectors:
                        tile[i, v + j] = self.step(a[0, k + i], panel[k + i, v + j], tile[i, v + j])
            for k in range(whole, depth):
                for v in vectors:
                    tile[0, v + j] = self.step(a[0, k], panel[k, v + j], tile[0, v + j])
            for v in vectors:
                sums[0, v + j] = tile[0, v + j] + tile[1, v + j] + (tile[2, v + j] + tile[3, v + j])

    def step(self, a: Any, b: Any, total: Any) -> Any:
        return exprs.op("dot4" if self.of_bytes else "fma", a, b, total)

    def block(self, depth: int) -> int:
        """How many rows to take through the panels at a time."""
        return self.height * min(max(_BLOCK_ELEMENTS // max(depth, 1) // self.height, 4), 16)

    def cycles(self, rows: Size, depth: Size) -> Size:
        return (rows + 2) * (depth + 16) * self.width // self.lanes


def _from(matrix: tensors.Tensor, start: Size) -> tensors.Tensor:
    return matrix.view(matrix.shape, lambda at: (start + at[0], at[1]))


def tile_for(columns: Size, element_bits: int, target: Target, of_bytes: bool = False) -> Tile:
    lanes, roomy = target.lanes * 32 // element_bits, target.vector_registers == 32
    if isinstance(columns, int) and columns <= lanes:
        lanes = max(1 << (columns - 1).bit_length(), 2)
        return Tile(8, lanes, lanes, of_bytes)
    if of_bytes and not dot_product.has_instruction(lanes, target):
        return Tile(8 if roomy else 4, 2 * lanes, lanes, of_bytes)  # which leaves registers for unpacking
    choices = (3 * lanes, 2 * lanes) if roomy and isinstance(columns, int) else (2 * lanes,)
    width = min(choices, key=lambda width: -columns % width) if len(choices) > 1 else choices[0]
    return Tile(8 if roomy else 6, width, lanes, of_bytes)


@operator
class PackPanels(Primitive):
    """Matrices as panels of `width` columns, the last one padded with zeros."""

    width: int

    @script
    def shape(self, b: Any) -> Any:
        return b.shape[:-2] + (ceildiv(b.shape[-1], self.width), b.shape[-2], self.width)

    def compute(self, out: TensorType, b: tensors.Tensor) -> Any:
        def element(*index: Size) -> Any:
            *stack, panel, k, j = index
            column, zero = panel * self.width + j, exprs.cast(0, b.dtype)
            return exprs.choose(sizes.less(column, b.shape[-1]), lambda: b[*stack, k, column], lambda: zero)

        return element


@operator
class PackedMatMul(Primitive):
    """Rows times a matrix of so many `columns` that `PackPanels` packed."""

    tile: Tile
    columns: int
    takes_epilogue = True
    flops = MatMul.flops

    @script
    def shape(self, a: Any, panels: Any) -> Any:
        return a.shape[:-1] + (self.columns,)

    @script
    def kernel(self, a: Any, panels: Any, out: Any) -> None:
        count, depth, width = panels.shape
        rows = product(a.shape[:-1])
        left, result, flat = (
            a.reshape(rows, depth),
            out.reshape(rows, self.columns),
            panels.reshape(count, depth * width),
        )
        block = self.tile.block(depth)
        for task in parallel(ceildiv(rows, block) * count, cost=self.tile.cycles(min(rows, block), depth)):
            start, panel = task // count * block, task % count
            ahead = flat[min(panel + 1, count - 1)]
            self.tile.multiply(
                _from(left, start), panels[panel], result, (start, min(block, rows - start)), panel * width, ahead
            )


@operator
class TiledMatMul(Primitive):
    """`MatMul` for operands that both vary."""

    tile: Tile
    takes_epilogue = True
    flops = MatMul.flops

    @script
    def shape(self, a: Any, b: Any) -> Any:
        return matmul_shape(a.shape, b.shape)

    @script
    def kernel(self, a: Any, b: Any, out: Any) -> None:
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
                _from(left[matrix], start), panel, result[matrix], (start, min(block, rows - start)), column
            )


def multiply_tiled(nodes: Nodes, tile: Tile, a: Value, b: Value, packed: bool) -> list[Node]:
    columns = b.type.shape[-1]
    if not packed or b.type.ndim > 2:
        return nodes.finish(TiledMatMul(tile), a, b)
    return nodes.finish(PackedMatMul(tile, columns), a, nodes.add(PackPanels(tile.width), b))


def tune_matmul(node: Node, constant: list[bool], target: Target) -> list[Node]:
    (a, b), dtype = node.inputs, node.outputs[0].type.dtype
    if not dtype.is_float or 0 in b.type.shape:
        return [node]
    return multiply_tiled(Nodes(node), tile_for(b.type.shape[-1], dtype.bits, target), a, b, constant[1])
