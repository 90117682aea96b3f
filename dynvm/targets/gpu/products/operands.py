"""How the product kernels read their operands.

Both operands are seen as stacks of *lines* that run along the depth, which a GEMM calls K: the rows of the left one,
and the columns of the right one. A line is read in *runs* of four *words*, each run a vector load if possible. A word
is one element, except for tensor cores, which take two or four in a uint32. Beyond the depth a line holds zeros.
"""

import functools
from typing import TypeAlias

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int64, uint32
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import Operator
from dynvm.ir.indexing import as_index, unravel
from dynvm.ir.sizes import ceildiv
from dynvm.ops.primitive import operator

WORDS = 4  # in a run, which one instruction moves if they have 32 bits

# The index of a line: its matrix in the stack, and then its place on each of the axes that count lines.
Line: TypeAlias = tuple[Expr, ...]


@operator
class Arithmetic(Operator):
    """What a kernel multiplies, and with which instructions."""

    operand: DType  # narrower than `sums` only for tensor cores, where int8 stands for uint8 times int8
    sums: DType
    has_intrinsics: bool
    shared_bytes: int  # that a block may use

    @property
    def on_tensor_cores(self) -> bool:
        return self.operand is not self.sums

    @property
    def word(self) -> DType:
        return uint32 if self.on_tensor_cores else self.sums

    @property
    def per_word(self) -> int:
        return self.word.bits // self.operand.bits

    @property
    def per_run(self) -> int:
        return WORDS * self.per_word

    @property
    def has_vectors(self) -> bool:
        return self.has_intrinsics and self.word.bits == 32


@script
def divmod_by_shift(number: Integer, base: int) -> tuple[Expr, Expr]:
    """`divmod` by a power of two, in bits, from which the compiler can tell that an address is aligned."""
    return cast(number, int64) >> (base.bit_length() - 1), cast(number, int64) & (base - 1)


class OperandLoader:
    """Loads runs of one operand, whose `values` are `[stack, *lines, depth]`.

    Where `present` is false, as in the padding of an image, an element is zero and must not be read.
    """

    span = 1  # how many neighbouring runs one thread had best read together

    def __init__(self, values: KernelTensor, arithmetic: Arithmetic, present: KernelTensor | None = None) -> None:
        self.values = values
        self.arithmetic = arithmetic
        self.present = present
        self.depth = values.shape[-1]
        self.runs = ceildiv(self.depth, arithmetic.per_run)

    @functools.cached_property
    def is_vectorised(self) -> bool:
        """Whether one instruction can read a run, provided that the buffer turns out to be aligned."""
        as_stored = self.values.dtype.bits == self.arithmetic.operand.bits
        return self.arithmetic.has_vectors and as_stored and cuda.lies_in_runs(self.values, self.arithmetic.per_run)

    @functools.cached_property
    def lies_along_depth(self) -> bool:
        """Whether neighbours in a line are neighbours in memory. If not, neighbouring lines probably are."""
        return self.is_vectorised or cuda.starts_densely(self.values)

    def locate(self, matrix: Integer, line: Integer) -> Line:
        """The index of a line. Assigned to a name before the loop over the depth, its divisions are done once."""
        lines = self.values.shape[1:-1]
        index = unravel(as_index(line, sizes.product(lines)), lines)
        return tuple(exprs.cast(at, int64) for at in (matrix, *index))

    def _by_runs(self, tensor: KernelTensor) -> KernelTensor:
        """With the depth as runs, words and elements, so that the index arithmetic knows what is a multiple of what."""
        per_run = self.arithmetic.per_run
        per_word = self.arithmetic.per_word
        shape = (*tensor.shape[:-1], self.runs, WORDS, per_word)
        return tensor.view(shape, lambda at: (*at[:-3], at[-3] * per_run + at[-2] * per_word + at[-1]))

    def _is_wanted(self, line: Line, run: Integer, word: Integer = 0, element: Integer = 0) -> Expr:
        """Whether an element is within the depth and present."""
        per_run = self.arithmetic.per_run
        per_word = self.arithmetic.per_word
        if self.runs * per_run == self.depth:
            inside = exprs.cast(run, int64) < self.runs
        else:
            inside = exprs.cast(run, int64) * per_run + word * per_word + element < self.depth
        return inside & self._by_runs(self.present)[*line, run, word, element] if self.present else inside

    @script
    def word(self, line: Line, run: Integer, word: Integer) -> Expr:
        """One word, put together from its elements."""
        word_type = self.arithmetic.word
        bits = self.arithmetic.operand.bits
        values = self._by_runs(self.values)
        if not self.arithmetic.on_tensor_cores:
            return (
                cast(values[*line, run, word, 0], word_type) if self._is_wanted(line, run, word) else cast(0, word_type)
            )
        packed = cast(0, word_type)
        for n in range(self.arithmetic.per_word):
            element = values[*line, run, word, n] if self._is_wanted(line, run, word, n) else 0
            packed |= (cast(element, word_type) & ((1 << bits) - 1)) << cast(n * bits, word_type)
        return packed

    @script
    def load(self, words: KernelTensor, line: Line, first: Integer, step: int, span: int) -> None:
        """Fill `words` with runs from `first` on: `span` neighbours every `step`. No load waits for another."""
        if self.is_vectorised and cuda.is_aligned(self.values):
            for n in range(words.shape[0]):
                run = cast(first + n // span * step + n % span, int64)
                for word in range(WORDS):
                    words[n, word] = 0
                if self._is_wanted(line, run):
                    vector = cuda.load_vector(self._by_runs(self.values), (*line, run, 0, 0), words.dtype)
                    words[n, 0], words[n, 1], words[n, 2], words[n, 3] = vector
        else:
            for n in range(words.shape[0]):
                for word in range(WORDS):
                    words[n, word] = self.word(line, first + n // span * step + n % span, word)

    @script
    def finish(self, words: KernelTensor) -> None:
        """Whatever must be done to loaded words, which waits for them and so is left until they are needed."""

    @script
    def start_copy(self, target: KernelTensor, line: Line, run: Integer, step: int) -> None:
        """Send a run of an operand that `is_vectorised` on its way to the four words of `target`, in shared memory.

        The block copies `step` runs of a line at a time, and the first of those is always within the depth.
        """
        if cuda.is_aligned(self.values):
            # No run needs a test if every element is present and the depth is a whole number of steps.
            is_whole = self.present is None and isinstance(self.runs, int) and self.runs % step == 0
            wanted = is_whole or self._is_wanted(line, run)
            cuda.start_copy(target, 0, self._by_runs(self.values), (*line, run, 0, 0), wanted)
        else:
            for word in range(WORDS):
                target[word] = self.word(line, run, word)


def lines_of(matrices: KernelTensor, transposed: bool) -> KernelTensor:
    """The columns of a stack of matrices, whose last two axes are swapped already if `transposed`."""
    stack, depth, columns = matrices.shape
    return matrices if transposed else matrices.view((stack, columns, depth), lambda at: (at[0], at[2], at[1]))
