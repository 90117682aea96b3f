"""The register tile that all the CPU's products share: a few rows of sums, against a panel of the right operand.

A panel is a few vectors' worth of columns, stored row after row, so the inner loop reads it in order. The left operand
is read where it lies. Each sum is taken in the order of the inner axis, a block at a time if it is long, whatever the
tiling or threads; only a product of a single row interleaves a few partial sums.
"""

from typing import Any

import attrs

from dynvm.cpu.processor import Processor
from dynvm.hybrid import tensors
from dynvm.hybrid.intrinsics import allocate, const_range, prefetch, prepare_store, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int64, pointer_to
from dynvm.ir.graph import Operator
from dynvm.ir.sizes import Size, ceildiv
from dynvm.ops.primitive import operator
from dynvm.targets.cpu.depth_blocks import add_block, cut, each_of, room_to_carry

_BUSY = 8  # independent sums, which are just enough to keep the multipliers busy
_LINE, _AHEAD = 64, 8  # bytes in a cache line; how many rows of a panel ahead a single row asks for
_BLOCK_ELEMENTS = 1 << 16  # of the left operand, which stay in the second-level cache while the panels go by


@attrs.frozen(eq=False)
class Rows:
    """A left operand: `matrix`, from row `start` on. Each row is one segment."""

    matrix: Any
    start: Any = 0
    segments = 1

    @script
    def segment(self, row: Any, number: Any) -> Any:
        return self.matrix[self.start + row]


@attrs.frozen(eq=False)
class Pieces:
    """A left operand whose rows lie in segments of `length`, wherever the table of `addresses` says."""

    addresses: Any
    length: int
    dtype: DType

    @property
    def segments(self) -> int:
        return self.addresses.shape[1]

    @script
    def segment(self, row: Any, number: Any) -> Any:
        address = self.addresses[row, number]
        return at_address(address, self.dtype, self.length)


def address_of(element: Any) -> Any:
    """Where an element of a tensor in memory lies."""
    pointer, index = element.args
    return exprs.cast(pointer + index, int64)


def at_address(address: Any, dtype: DType, length: Size) -> KernelTensor:
    return tensors.buffer(exprs.cast(address, pointer_to(dtype)), (length,), writable=False)


@operator
class Tile(Operator):
    """The sums that registers hold: `height` rows of `width` columns, in vectors of `lanes`."""

    height: int
    width: int
    lanes: int
    step: str = "fma"  # or "dot2" or "dot4", where each element of the operands is a word of that many integers

    @property
    def vectors(self) -> tuple[int, ...]:
        return tuple(range(0, self.width, self.lanes))

    @property
    def short(self) -> int:
        """The fewest rows that are worth a tile of their own."""
        return min(ceildiv(_BUSY, len(self.vectors)), self.height)

    @script
    def multiply(self, a: Any, panel: Any, out: Any, rows: Any, column: Any, ahead: Any = None) -> None:
        """Multiply the first rows of `a` into one panel's columns of `rows`, a start and a count, of `out`.

        Meanwhile, fetch the next panel, `ahead`.
        """
        (start, count), sums = rows, allocate((self.height, self.width), panel.dtype)
        for step in range(0, count, self.height):
            row, stop = self.rows_at(step, count)
            if a.segments == 1 and out.shape[0] == 1:
                self.accumulate_one(a.segment(0, 0), panel, sums)
            else:
                for i in range(row, stop):  # rows lie too far apart for the processor to foresee
                    for j in const_range(0, self.width, _LINE // panel.dtype.itemsize):
                        prepare_store(out, start + i, column + j)
                self.products(a, panel, sums, row, stop, ahead)
            self.store(sums, out, start + row, stop - row, column)

    @script
    def rows_at(self, step: Any, count: Any) -> Any:
        """The range of the tile at `step`. The last two are both short if that is enough for their rows."""
        spare, left = self.height - self.short, count - step
        first = step - spare if step > 0 and left <= self.short - spare else step
        return first, step + self.short if self.height < left <= 2 * self.short else min(step + self.height, count)

    @script
    def store(self, sums: Any, out: Any, row: Any, height: Any, column: Any) -> None:
        """Where the number of columns is fixed, so are the lengths of the loops, which then need few masks."""
        columns = out.shape[1]
        if not isinstance(columns, int):
            _copy(sums, out, row, height, column, min(self.width, columns - column))
        elif columns % self.width == 0 or (columns > self.width and column + self.width <= columns):
            _copy(sums, out, row, height, column, self.width)
        else:
            _copy(sums, out, row, height, column, columns % self.width)

    @script
    def products(self, a: Any, panel: Any, sums: Any, row: Any, count: Any, ahead: Any = None) -> None:
        """Put in `sums` the rows from `row` on, of the `count` that `a` has. Any beyond those repeat the last."""
        length = panel.shape[0] // a.segments
        across, along = cut(a.segments, panel.dtype, length), cut(length, panel.dtype)
        blocks = across.parts * along.parts
        room = room_to_carry((self.height, self.width), panel.dtype, blocks)
        is_tall = self.short == self.height or count - row > self.short
        for block in each_of(blocks):
            group, part = (0, block) if across.parts == 1 else (block // along.parts, block % along.parts)
            terms = across.first(group), across.count(group), along.first(part), along.count(part)
            if is_tall:
                self.accumulate(a, panel, sums, row, count - 1, self.height, terms, ahead)
            else:
                self.accumulate(a, panel, sums, row, count - 1, self.short, terms, ahead)
            add_block(sums, self.height if is_tall else self.short, room, block, blocks)

    @script
    def accumulate(
        self, a: Any, panel: Any, sums: Any, row: Any, last: Any, height: int, terms: Any, ahead: Any
    ) -> None:
        """`terms` are the first and the count of some segments, and then those of some elements of each."""
        first_segment, segments, first, count = terms
        tile, length = allocate((height, self.width), panel.dtype), panel.shape[0] // a.segments
        places = tuple((i, v) for i in const_range(height) for v in self.vectors)
        share = min(ceildiv(row, self.height), len(self.vectors) - 1) * panel.shape[0]  # of the next panel, to fetch
        for j in vectorize(self.lanes):
            for i, v in places:
                tile[i, v + j] = 0
            for segment in range(first_segment, first_segment + segments):
                lines = tuple(a.segment(min(row + i, last), segment) for i in const_range(height))
                for k in range(first, first + count):
                    at = segment * length + k
                    if ahead is not None:
                        prefetch(ahead, (share + at) * self.lanes)
                    for i, v in places:
                        tile[i, v + j] = exprs.op(self.step, lines[i][k], panel[at, v + j], tile[i, v + j])
            for i, v in places:
                sums[i, v + j] = tile[i, v + j]

    @script
    def accumulate_one(self, line: Any, panel: Any, sums: Any) -> None:
        """It is bound by memory, which is fastest when read in several streams: a partial sum for each."""
        stream = cut(panel.shape[0] // self.short, panel.dtype)
        room = room_to_carry((1, self.width), panel.dtype, stream.parts)
        for block in each_of(stream.parts):
            self.accumulate_streams(line, panel, sums, stream.first(block), stream.count(block))
            add_block(sums, 1, room, block, stream.parts)

    @script
    def accumulate_streams(self, line: Any, panel: Any, sums: Any, first: Any, count: Any) -> None:
        """Take `count` terms of each stream. Those that belong to no stream go with the first block."""
        tile, depth = allocate((self.short, self.width), panel.dtype), panel.shape[0]
        places = tuple((i, v) for i in const_range(self.short) for v in self.vectors)
        whole = depth // self.short * self.short
        for j in vectorize(self.lanes):
            for i, v in places:
                tile[i, v + j] = 0
            for k in range(first, first + count):
                for i, v in places:
                    at = i * (depth // self.short) + k
                    if v * panel.dtype.itemsize % _LINE == 0:
                        prefetch(panel, at + _AHEAD, v)
                    tile[i, v + j] = exprs.op(self.step, line[at], panel[at, v + j], tile[i, v + j])
            for k in range(whole, depth if first == 0 else whole):
                for v in self.vectors:
                    tile[0, v + j] = exprs.op(self.step, line[k], panel[k, v + j], tile[0, v + j])
            for v in self.vectors:
                sums[0, v + j] = sum(tile[i, v + j] for i in const_range(self.short))

    def most_rows(self, footprint: int) -> int:
        """How many rows, of this many elements each, to take through the panels at a time."""
        return self.height * min(max(_BLOCK_ELEMENTS // max(footprint, 1) // self.height, 4), 16)

    def blocks(self, rows: Size, most: int) -> tuple[Size, Size]:
        """How many blocks to cut the rows into, and their height: whole tiles, and as even as can be."""
        count = ceildiv(rows, most)
        return count, ceildiv(ceildiv(rows, self.height), sizes.maximum(count, 1)) * self.height

    def cycles(self, rows: Size, depth: Size) -> Size:
        return (rows + 2) * (depth + 16) * len(self.vectors)


@script
def _copy(sums: Any, out: Any, row: Any, height: Any, column: Any, width: Any) -> None:
    for i in range(height):
        for j in vectorize(width):
            out[row + i, column + j] = sums[i, j]


def tile_for(columns: Size | None, element_bits: int, machine: Processor, step: str = "fma") -> Tile:
    lanes, roomy = machine.lanes * 32 // element_bits, machine.vector_registers == 32
    if isinstance(columns, int) and columns <= lanes:
        lanes = max(1 << (columns - 1).bit_length(), 2)
        return Tile(8, lanes, lanes, step)
    choices = [(8, 3), (8, 2)] if roomy else [(6, 2), (4, 3)] if step == "fma" else [(6, 2)]
    if not isinstance(columns, int):
        return Tile(choices[0][0], 2 * lanes, lanes, step)
    height, vectors = min(choices, key=lambda choice: round(32 * (-columns % (choice[1] * lanes)) / columns))
    return Tile(height, vectors * lanes, lanes, step)
