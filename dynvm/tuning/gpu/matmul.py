"""Matrix products and convolutions on a GPU: tiles of the operands in shared memory, and of the sums in registers.

A convolution is the same product, with a left operand that finds each element in the image as it is loaded.
"""

from typing import Any

from dynvm.hybrid import tensors
from dynvm.hybrid.gpu import barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Node
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.padding import all_of, within
from dynvm.ops.primitive import Primitive, operator
from dynvm.shape_funcs.common import matmul_shape
from dynvm.te.compute import broadcast_to
from dynvm.tuning.nodes import Nodes

_SIDE, _EACH = 16, 4  # a block is a square of threads, and each has a square of sums
_TILE = _SIDE * _EACH


@script
def _multiply(left: Any, right: Any, out: Any) -> None:
    """For stacks of matrices, each with one leading axis."""
    (stack, rows, columns), depth = out.shape, left.shape[2]
    grid = (stack, ceildiv(rows, _TILE), ceildiv(columns, _TILE))
    square = tuple((i, j) for i in const_range(_EACH) for j in const_range(_EACH))
    for block in blocks(product(grid)):
        for thread in threads(_SIDE * _SIDE):
            matrix, down, across = unravel(block, grid)
            y, x = thread // _SIDE, thread % _SIDE
            a = shared((_SIDE, _TILE + 1), out.dtype)  # the odd length spreads a column over the banks
            b, sums, done = (
                shared((_SIDE, _TILE), out.dtype),
                allocate((_EACH, _EACH), out.dtype),
                allocate((_EACH, _EACH), out.dtype),
            )
            for i, j in square:
                sums[i, j] = 0
            for start in range(0, depth, _SIDE):
                for turn in range(_EACH):
                    row, column, k = (
                        down * _TILE + turn * _SIDE + y,
                        across * _TILE + thread % _TILE,
                        turn * _EACH + thread // _TILE,
                    )
                    a[x, turn * _SIDE + y] = (
                        cast(left[matrix, row, start + x], out.dtype) if row < rows and start + x < depth else 0
                    )
                    b[k, thread % _TILE] = (
                        cast(right[matrix, start + k, column], out.dtype)
                        if column < columns and start + k < depth
                        else 0
                    )
                barrier()
                if down * _TILE + y * _EACH < rows:
                    for k in range(_SIDE):
                        these = tuple(a[k, y * _EACH + i] for i in const_range(_EACH))
                        those = tuple(b[k, j * _SIDE + x] for j in const_range(_EACH))
                        for i, j in square:
                            sums[i, j] = fma(these[i], those[j], sums[i, j])
                barrier()
            for i, j in square:  # the copy is indexed at run time, so that `sums` need not be, and stays in registers
                done[i, j] = sums[i, j]
            for i in range(_EACH):
                for j in range(_EACH):
                    row, column = down * _TILE + y * _EACH + i, across * _TILE + j * _SIDE + x
                    if row < rows and column < columns:
                        out[matrix, row, column] = done[i, j]


@operator
class BlockMatMul(Primitive):
    """`MatMul`, summing in `result`."""

    result: DType
    takes_epilogue = True
    flops = MatMul.flops

    def dtype(self, *inputs: Any) -> DType:
        return self.result

    @script
    def shape(self, a: Any, b: Any) -> Any:
        return matmul_shape(a.shape, b.shape)

    @script
    def kernel(self, a: Any, b: Any, out: Any) -> None:
        *batch, rows, columns = out.shape
        stack, rows = (1, product(batch) * rows) if b.ndim == 2 else (product(batch), rows)
        left = broadcast_to(a, (*batch, *a.shape[-2:])).reshape(stack, rows, a.shape[-1])
        right = broadcast_to(b, b.shape if b.ndim == 2 else (*batch, *b.shape[-2:])).reshape(stack, *b.shape[-2:])
        _multiply(left, right, out.reshape(stack, rows, columns))


@operator
class ImplicitConv(Primitive):
    conv: Conv
    takes_epilogue = True
    flops = Conv.flops

    @script
    def shape(self, x: Any, weights: Any) -> Any:
        return self.conv.shape(x, weights)

    def matrices(self, x: tensors.Tensor, weights: tensors.Tensor, out: tensors.Tensor) -> tuple[tensors.Tensor, ...]:
        """For each group: the windows, the filters and the result."""
        groups, rows, depth = self.conv.groups, product(out.shape[:-1]), product(weights.shape[:-1])

        def window(group: Size, row: Size, k: Size) -> Any:
            (batch, *place), (*tap, channel) = unravel(row, out.shape[:-1]), unravel(k, weights.shape[:-1])
            at = self.conv.source(place, tap)
            inside, first = all_of(list(map(within, at, x.shape[1:]))), group * weights.shape[-2]
            return exprs.choose(inside, lambda: x[batch, *at, first + channel], lambda: exprs.cast(0, x.dtype))

        def by_group(matrix: tensors.Tensor) -> tensors.Tensor:
            each = matrix.shape[1] // groups
            return matrix.view((groups, matrix.shape[0], each), lambda at: (at[1], at[0] * each + at[2]))

        flat = weights.reshape(depth, weights.shape[-1]), out.reshape(rows, out.shape[-1])
        return tensors.Tensor((groups, rows, depth), x.dtype, window), *map(by_group, flat)

    @script
    def kernel(self, x: Any, weights: Any, out: Any) -> None:
        _multiply(*self.matrices(x, weights, out))


def tune_matmul(node: Node, constant: list[bool], target: Any) -> list[Node]:
    return (
        [node]
        if 0 in node.inputs[1].type.shape
        else Nodes(node).finish(BlockMatMul(node.outputs[0].type.dtype), *node.inputs)
    )


def tune_conv(node: Node, constant: list[bool], target: Any) -> list[Node]:
    """A depthwise convolution shares no operand between channels, so a thread for each element suits it as it is."""
    shape = node.inputs[1].type.shape
    depthwise = shape[-2] == 1 and node.op.groups > 1
    return [node] if depthwise or 0 in shape else Nodes(node).finish(ImplicitConv(node.op), *node.inputs)
