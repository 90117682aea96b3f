"""Matrix products and convolutions on a GPU: tiles of the operands in shared memory, and of the sums in registers.

A convolution is the same product, with a left operand that finds each element in the image as it is loaded.
"""

from typing import Any, NamedTuple

from dynvm.hybrid import tensors
from dynvm.hybrid.gpu import barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, int64
from dynvm.ir.graph import Node
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Size, ceildiv, product, provably_le
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.padding import all_of, within
from dynvm.ops.primitive import Primitive, operator
from dynvm.shape_funcs.common import matmul_shape
from dynvm.te.compute import broadcast_to
from dynvm.tuning.nodes import Nodes

_HIGH, _WIDE = 8, 4  # the sums in one thread's registers
_RUN = 4  # neighbours in shared memory that one instruction reads


class _Tiling(NamedTuple):
    """A block makes `rows` by `columns` results, taking `step` terms at a time. Its `teams` share out each step."""

    rows: int
    columns: int
    step: int
    teams: int

    @property
    def half(self) -> int:
        """The elements of one step's operands. The padding puts neighbouring rows in different banks."""
        return self.rows * (self.step + _RUN) + self.step * self.columns

    @property
    def room(self) -> int:
        return max(2 * self.half, self.teams * self.rows * self.columns)


def _tiling(out: tensors.Tensor, shared_bytes: int) -> _Tiling:
    """The first that fits. Teams keep a multiprocessor busy even if a small product gives it only one block."""
    best = _Tiling(64, 32, 32, 4) if provably_le(out.shape[2], 32) else _Tiling(64, 64, 32, 2)
    choices = best, _Tiling(64, 64, 16, 1), _Tiling(64, 32, 16, 1)
    return next(each for each in choices if each.room * out.dtype.itemsize < shared_bytes)


def _laid(room: tensors.Tensor, start: int, shape: tuple[int, ...], sheet: int, pitch: int) -> Any:
    """A stack of matrices within `room`, which are `sheet` apart and have rows `pitch` apart."""
    return room.view(shape, lambda at: (start + at[0] * sheet + at[1] * pitch + at[2],))


@script
def _digits(number: Any, base: int) -> Any:
    """`divmod` by a power of two, in bits, from which the compiler can tell that an address is aligned."""
    return cast(number, int64) >> base.bit_length() - 1, cast(number, int64) & base - 1


@script
def _multiply(left: Any, right: Any, out: Any, shared_bytes: int) -> None:
    """For stacks of matrices, each with one leading axis. Each step's operands are fetched during the step before."""
    (stack, rows, columns), depth, tiling = out.shape, left.shape[2], _tiling(out, shared_bytes)
    high, wide, step, teams = tiling
    grid, team_size = (stack, ceildiv(rows, high), ceildiv(columns, wide)), high * wide // (_HIGH * _WIDE)
    count, pitch = teams * team_size, step + _RUN
    half, lefts, rights = tiling.half, high * step // count, step * wide // count
    for block in blocks(product(grid)):
        for thread in threads(count):
            matrix, down, across = unravel(block, grid)
            room = shared((tiling.room,), out.dtype)
            a, b = _laid(room, 0, (2, high, step), half, pitch), _laid(room, high * pitch, (2, step, wide), half, wide)
            partial = _laid(room, 0, (teams, high, wide), high * wide, wide)
            sums = allocate((_HIGH, _WIDE), out.dtype)
            next_a, next_b = allocate((lefts,), out.dtype), allocate((rights,), out.dtype)
            (team, member), (a_row, a_k), (b_k, b_column) = (_digits(thread, n) for n in (team_size, step, wide))
            # Four neighbouring lanes make a square, so that they read each operand in pairs, at half the cost.
            band, place = _digits(member, 2 * wide // _WIDE)
            y, x, column = 2 * band + (place >> 1 & 1), place >> 2 << 1 | place & 1, across * wide + b_column
            for i in range(_HIGH):
                for j in range(_WIDE):
                    sums[i, j] = 0
            for turn in range(ceildiv(depth, step) + 1):
                start, side = turn * step, cast(turn, int64) & 1
                for n in range(lefts):
                    row = min(down * high + n * (count // step) + a_row, rows - 1)
                    next_a[n] = cast(left[matrix, row, start + a_k], out.dtype) if start + a_k < depth else 0
                for n in range(rights):
                    k = start + n * (count // wide) + b_k
                    next_b[n] = cast(right[matrix, k, min(column, columns - 1)], out.dtype) if k < depth else 0
                if turn > 0:
                    for run in range(step // teams // _RUN):
                        first = team * (step // teams) + run * _RUN
                        _accumulate(sums, a[1 - side], b[1 - side], y, x, first)
                for n in range(lefts):
                    a[side, n * (count // step) + a_row, a_k] = next_a[n]
                for n in range(rights):
                    b[side, n * (count // wide) + b_k, b_column] = next_b[n]
                barrier()
            for i in range(_HIGH):
                for j in range(_WIDE):
                    partial[team, i * (high // _HIGH) + y, x * _WIDE + j] = sums[i, j]
            barrier()
            for n in range(high * wide // count):
                own = n * (count // wide) + b_k
                if down * high + own < rows and column < columns:
                    total = partial[0, own, b_column]
                    for other in const_range(1, teams):
                        total += partial[other, own, b_column]
                    out[matrix, down * high + own, column] = total


@script
def _accumulate(sums: Any, a: Any, b: Any, y: Any, x: Any, first: Any) -> None:
    """Add a run of terms to one thread's sums."""
    these, those = allocate((_RUN,), sums.dtype), allocate((_RUN, _WIDE), sums.dtype)
    for k in range(_RUN):
        for j in range(_WIDE):
            those[k, j] = b[first + k, x * _WIDE + j]
    for i in range(_HIGH):
        for k in range(_RUN):
            these[k] = a[i * (a.shape[0] // _HIGH) + y, first + k]
        for k in range(_RUN):
            for j in range(_WIDE):
                sums[i, j] = fma(these[k], those[k, j], sums[i, j])


@operator
class BlockMatMul(Primitive):
    """`MatMul`, summing in `result`."""

    result: DType
    shared_bytes: int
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
        _multiply(left, right, out.reshape(stack, rows, columns), self.shared_bytes)


@operator
class ImplicitConv(Primitive):
    conv: Conv
    shared_bytes: int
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
        _multiply(*self.matrices(x, weights, out), self.shared_bytes)


def tune_matmul(node: Node, constant: list[bool], target: Any) -> list[Node]:
    if 0 in node.inputs[1].type.shape:
        return [node]
    return Nodes(node).finish(BlockMatMul(node.outputs[0].type.dtype, target.shared_bytes), *node.inputs)


def tune_conv(node: Node, constant: list[bool], target: Any) -> list[Node]:
    """A depthwise convolution shares no operand between channels, so a thread for each element suits it as it is."""
    shape = node.inputs[1].type.shape
    depthwise = shape[-2] == 1 and node.op.groups > 1
    if depthwise or 0 in shape:
        return [node]
    return Nodes(node).finish(ImplicitConv(node.op, target.shared_bytes), *node.inputs)
