"""Dynamic quantisation's scale and zero point, from one pass over the floats.

The range always holds 0, so the floats can be compared by their bits: the greatest is also the greatest as a signed
integer, and the least is the greatest as an unsigned one. That takes one quick instruction each, and NaN beats all.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import float32, int32, uint8, uint32
from dynvm.ir.graph import Node, TensorType, applies
from dynvm.ir.sizes import ceildiv, product
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.quantisation import FitBytes

# The elements of one task. They are enough to hide the cost of claiming it, and of combining its lanes.
_CHUNK = 8192
# So many elements are compared in a cycle, by the estimate that a vector of them is loaded in each.
_ELEMENTS_PER_CYCLE = 8
_MINUS_ZERO = 1 << 31  # the bits of -0.0, which are above those of every positive float


@operator
class ScanRange(ScriptOp):
    dtype = FitBytes.dtype
    shape = FitBytes.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def kernel(self, x: KernelTensor, scale: KernelTensor, zero: KernelTensor) -> None:
        count = product(x.shape)
        flat = x.reshape(count)
        chunks = ceildiv(count, _CHUNK)
        highs = allocate((chunks,), int32)
        lows = allocate((chunks,), uint32)
        for chunk in parallel(chunks, cost=_CHUNK // _ELEMENTS_PER_CYCLE):
            high, low = cast(0, int32), cast(_MINUS_ZERO, uint32)
            for at in vectorize(min(_CHUNK, count - chunk * _CHUNK)):
                element = flat[chunk * _CHUNK + at]
                high = max(high, exprs.bitcast(element, int32))
                low = max(low, exprs.bitcast(element, uint32))
            highs[chunk] = high
            lows[chunk] = low
        highest, lowest = cast(0, int32), cast(_MINUS_ZERO, uint32)
        for chunk in range(chunks):
            highest = max(highest, highs[chunk])
            lowest = max(lowest, lows[chunk])
        most, least = exprs.bitcast(highest, float32), exprs.bitcast(lowest, float32)
        step = exprs.select(least == most, 1.0, (most - least) / uint8.highest)
        scale[()] = step
        zero[()] = cast(exprs.op("round", -(least / step)), uint8)


def fits_float32(node: Node) -> bool:
    """Whether it is a `FitBytes` that `tune_fit_bytes` takes."""
    return applies(node, FitBytes) and node.inputs[0].dtype is float32


def tune_fit_bytes(node: Node[FitBytes], constant: list[bool], machine: Processor) -> list[Node]:
    return Replacement(node).finish(ScanRange(), *node.inputs)
