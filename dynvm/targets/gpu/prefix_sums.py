"""Where each of many blocks starts its part of an output whose size depends on the data.

A *ledger* has two rows, with a column for each block after the first column. A block writes its count in the first row,
and the second then gets the sum of the counts before it. The sum of all is the very first element, where it can be
found without knowing how many blocks there are. A ledger is completed in place, so that a kernel that runs as one
block can do that itself, and the launch that would follow it costs nothing.
"""

from typing import Any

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
from dynvm.targets.gpu.collectives import block_offsets, block_reduce
from dynvm.targets.gpu.division import divided

_THREADS = 512
_AHEAD = 16  # loads that a thread has in flight
_MOST_PARTS = 64  # blocks that share the work


def ledger_shape(counts: Size) -> Shape:
    return 2, counts + 1


def by_block(ledger: KernelTensor, row: int) -> Any:
    """The counts, or for row 1 the starts."""
    return ledger.view((ledger.shape[1] - 1,), lambda at: (row, at[0] + 1))


@operator
class CompleteLedger(ScriptOp):
    """The ledger with its second row, unless that is `done` already."""

    done: Size
    updates_first = True

    @script
    def shape(self, ledger: Operand) -> Shape:
        return ledger.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def kernel(self, _: KernelTensor, ledger: KernelTensor) -> None:
        counts, starts, n = by_block(ledger, 0), by_block(ledger, 1), ledger.shape[1] - 1
        parts = min(max(ceildiv(n, _THREADS), 1), _MOST_PARTS)
        span = divided(ceildiv(n, _THREADS) + parts - 1, parts)[0] * _THREADS
        for part in blocks(parts * (1 - self.done)):
            for thread in threads(_THREADS):
                # Each block sums all that comes before its part, which is quicker than one more launch.
                carry, start, loaded = 0, min(part * span, n), allocate((_AHEAD,), int64)
                for first in range(thread, start, _AHEAD * _THREADS):
                    for ahead in range(_AHEAD):
                        loaded[ahead] = counts[first + ahead * _THREADS] if first + ahead * _THREADS < start else 0
                    for ahead in range(_AHEAD):
                        carry += loaded[ahead]
                if part > 0:
                    carry = block_reduce("add", carry, thread, _THREADS)
                for first in range(start, min(start + span, n), _THREADS):
                    at = first + thread
                    before, added = block_offsets(counts[at] if at < n else cast(0, int64), thread, _THREADS)
                    if at < n:
                        starts[at] = carry + before
                    carry += added
                if thread == 0 and part == parts - 1:
                    ledger[0, 0] = carry


def completed(nodes: Replacement, ledger: Value, done: Size, total: Value) -> Value:
    """The whole ledger, which it already is if `done`. This also defines `total`, as a view of the sum of all."""
    if done != 1:
        ledger = nodes.add(CompleteLedger(done), ledger)
    nodes.define(total, Reshape(()), nodes.add(Window((0, 0), (1, 1), (1, 1)), ledger))
    return ledger
