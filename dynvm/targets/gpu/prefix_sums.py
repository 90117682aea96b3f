"""Where each of many blocks starts its part of an output whose size depends on the data: a scan of their counts.

A *scan table* has two rows, with a column for each block after the first column. A block writes its count in the first
row, and the second then gets the exclusive prefix sum. The total is the very first element, where it can be found
without knowing how many blocks there are. The scan is done in place, so that a kernel that runs as one block can do it
itself, and the launch that would follow it costs nothing.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.hybrid.gpu import blocks, threads
from dynvm.hybrid.intrinsics import allocate, cast
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import int64
from dynvm.ir.graph import TensorType, Value
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Window
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import block_reduce, block_scan
from dynvm.targets.gpu.division import unsigned_divmod

# These three are estimates.
_THREADS = 512  # as many as can each have 128 registers, so that few parts are needed
_AHEAD = 16  # loads that a thread has in flight, to keep the memory busy
_MOST_PARTS = 64  # blocks that share the work, of which each reads again all the counts before its part


def scan_table_shape(counts: Size) -> Shape:
    return 2, counts + 1


def counts_in(scan_table: KernelTensor) -> KernelTensor:
    return scan_table.view((scan_table.shape[1] - 1,), lambda at: (0, at[0] + 1))


def starts_in(scan_table: KernelTensor) -> KernelTensor:
    return scan_table.view((scan_table.shape[1] - 1,), lambda at: (1, at[0] + 1))


@operator
class ScanCounts(ScriptOp):
    """The table with its second row and its total, unless that is `done` already."""

    done: Size
    updates_first = True

    @script
    def shape(self, scan_table: Operand) -> Shape:
        return scan_table.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def kernel(self, _: KernelTensor, scan_table: KernelTensor) -> None:
        counts = counts_in(scan_table)
        starts = starts_in(scan_table)
        n = scan_table.shape[1] - 1
        parts = min(max(ceildiv(n, _THREADS), 1), _MOST_PARTS)
        span = unsigned_divmod(ceildiv(n, _THREADS) + parts - 1, parts)[0] * _THREADS
        for part in blocks(parts * (1 - self.done)):
            for thread in threads(_THREADS):
                # Each block sums all that comes before its part, which is quicker than one more launch.
                loaded = allocate((_AHEAD,), int64)
                carry = 0
                start = min(part * span, n)
                for first in range(thread, start, _AHEAD * _THREADS):
                    for ahead in range(_AHEAD):
                        loaded[ahead] = counts[first + ahead * _THREADS] if first + ahead * _THREADS < start else 0
                    for ahead in range(_AHEAD):
                        carry += loaded[ahead]
                if part > 0:
                    carry = block_reduce("add", carry, thread, _THREADS)
                for first in range(start, min(start + span, n), _THREADS):
                    at = first + thread
                    before, added = block_scan(counts[at] if at < n else cast(0, int64), thread, _THREADS)
                    if at < n:
                        starts[at] = carry + before
                    carry += added
                if thread == 0 and part == parts - 1:
                    scan_table[0, 0] = carry


def scan_counts(nodes: Replacement, scan_table: Value, done: Size, total: Value) -> Value:
    """The table once it is scanned, which it already is if `done`. This also defines `total`, as a view of it."""
    if done != 1:
        scan_table = nodes.add(ScanCounts(done), scan_table)
    corner = nodes.add(Window((0, 0), (1, 1), (1, 1)), scan_table)
    nodes.define(total, Reshape(()), corner)
    return scan_table
