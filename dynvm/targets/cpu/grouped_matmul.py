"""The CPU's grouped product: all the experts of a layer in one parallel loop, with their weights packed once.

The rows are never moved. A counting sort lists them by group, each group's list is cut into row blocks, and a task
takes one block through one panel of that group's matrix.
"""

from collections import defaultdict

import attrs

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import int64
from dynvm.ir.graph import Function, Node, TensorType, all_nodes, applies, rewrite_nodes
from dynvm.ir.indexing import as_index
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.grouped_products import GroupedMatMul
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.views import Window
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.blocking import product_block_rows, row_blocks
from dynvm.targets.cpu.operands import ListedRows, PackPanels
from dynvm.targets.cpu.tile import Tile, tile_for


@operator
class PackedGroupedMatMul(ScriptOp):
    """`GroupedMatMul` for matrices of so many `columns`, packed into panels in the tile's format."""

    tile: Tile
    columns: int
    block_rows: int
    takes_epilogue = True

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return GroupedMatMul().flops(out, *inputs)

    @script
    def shape(self, x: Operand, packed: Operand, groups: Operand) -> Shape:
        return x.shape[0], self.columns

    @script
    def kernel(self, x: KernelTensor, packed: KernelTensor, groups: KernelTensor, out: KernelTensor) -> None:
        panels = self.tile.format.unpack(packed)
        matrices, panel_count, depth, width = panels.shape
        flat_panels = panels.reshape(matrices * panel_count, depth * width)
        rows = x.shape[0]
        order = allocate((rows,), int64)
        ends = allocate((matrices + 1,), int64)
        _sort_by_group(groups, order, ends)

        # Each block has its group, and its start and stop in `order`.
        table = allocate((matrices + rows // self.block_rows, 3), int64)
        blocks, first = 0, 0
        for group in range(matrices):
            own_rows = as_index(ends[group] - first, rows + 1)
            own_blocks, height = row_blocks(self.tile, own_rows, self.block_rows)
            for block in range(own_blocks):
                table[blocks, 0] = group
                table[blocks, 1] = first + block * height
                table[blocks, 2] = min(first + (block + 1) * height, ends[group])
                blocks += 1
            first = ends[group]
        for position in range(first, rows):
            row = order[position]
            for column in vectorize(self.columns):
                out[row, column] = 0

        block_count = blocks
        cost = self.tile.cycles(as_index(rows // max(block_count, 1), rows + 1), depth)
        for task in parallel(block_count * panel_count, cost=cost):
            block, panel = task // panel_count, task % panel_count
            group, start, stop = table[block, 0], table[block, 1], table[block, 2]
            count = as_index(stop - start, rows + 1)
            next_panel = flat_panels[group * panel_count + min(panel + 1, panel_count - 1)]
            left = ListedRows(x, order, start)
            result = _listed_rows(out, order, start, count)
            self.tile.multiply_panel(left, panels[group, panel], result, 0, count, panel * width, next_panel)


def _listed_rows(matrix: KernelTensor, order: KernelTensor, start: Size, count: Size) -> KernelTensor:
    """The rows that `order` lists from `start` on."""
    return matrix.view((count, matrix.shape[1]), lambda at: (order[start + at[0]], at[1]))


@script
def _sort_by_group(groups: KernelTensor, order: KernelTensor, ends: KernelTensor) -> None:
    """Fill `order` with the rows, and `ends` with where each group ends in it. The last is for rows that have none."""
    last = ends.size - 1
    for group in range(ends.size):
        ends[group] = 0
    for row in range(groups.size):
        group = cast(groups[row], int64)
        ends[group if 0 <= group < last else last] += 1
    total = 0
    for group in range(ends.size):
        ends[group], total = total, total + ends[group]
    for row in range(groups.size):
        group = cast(groups[row], int64)
        slot = group if 0 <= group < last else last
        order[ends[slot]] = row
        ends[slot] += 1


def has_grouped_kernel(node: Node) -> bool:
    return applies(node, GroupedMatMul) and node.outputs[0].dtype.is_float and node.inputs[1].size != 0


def tune_grouped_matmul(node: Node[GroupedMatMul], constant: list[bool], machine: Processor) -> list[Node]:
    x, weights, groups = node.inputs
    _, depth, columns = weights.shape
    assert isinstance(depth, int) and isinstance(columns, int), "only products with constant weights are kept"
    tile = tile_for(columns, x.dtype.bits, machine)
    nodes = Replacement(node)
    panels = nodes.add(PackPanels(tile.width), weights)
    block_rows = product_block_rows(tile, depth * x.dtype.itemsize, machine.caches)
    return nodes.finish(PackedGroupedMatMul(tile, columns, block_rows), x, panels, groups)


def split_gated_products(function: Function) -> Function:
    """Make a product of each slice of a grouped product's columns, so that a gate becomes the last one's epilogue."""
    graph = DefUse(function)
    slices: defaultdict[Node, list[Node[Window]]] = defaultdict(list)
    for node in all_nodes(function.body):
        if applies(node, Window) and applies(product := graph.producer(node.inputs[0]), GroupedMatMul):
            slices[product].append(node)
    constants = constant_values(function) if slices else set()
    replacements: dict[Node, list[Node]] = {
        window: _product_of_slice(product, window)
        for product, windows in slices.items()
        if product.inputs[1] in constants and _shares_out_columns(product, windows, graph)
        for window in windows
    }
    return rewrite_nodes(function, lambda node: replacements.get(node, [node])) if replacements else function


def _shares_out_columns(product: Node, windows: list[Node[Window]], graph: DefUse) -> bool:
    """Whether only the `windows` read the product, each some fixed columns of all its rows, with no work repeated."""
    (result,) = product.outputs
    rows, columns = result.shape
    spans = [tuple(zip(window.op.starts, window.op.steps, window.op.extents)) for window in windows]
    if any(of_rows != (0, 1, rows) or not all(isinstance(n, int) for n in of_columns) for of_rows, of_columns in spans):
        return False
    widths = [window.op.extents[1] for window in windows]
    return graph.readers(result) == len(windows) and 0 not in widths and sum(widths) == columns


def _product_of_slice(product: Node, window: Node[Window]) -> list[Node]:
    x, weights, groups = product.inputs
    nodes = Replacement(attrs.evolve(window, origin=product.origin))
    start, step, width = window.op.starts[1], window.op.steps[1], window.op.extents[1]
    columns = nodes.add(Window((0, 0, start), (1, 1, step), (*weights.shape[:2], width)), weights)
    return nodes.finish(product.op, x, columns, groups)
