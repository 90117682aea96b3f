"""What hybrid script adds for the built-in kernels of the CUDA target alone: tensor cores, and wide accesses.

A *word* is a uint32 that holds two 16-bit elements or four bytes, with the first in its low bits. An index is a tuple,
and must give an element that lies in memory, at an address that depends on no check. Every thread of a warp must reach
each `mma` and `load_matrices`.
"""

from collections.abc import Iterable

from dynvm.gpu.cuda.instructions import INSTRUCTIONS
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import Index, KernelTensor
from dynvm.ir import encodings, sizes
from dynvm.ir.dtypes import DType, float16, float32, int64, uint16, uint32
from dynvm.ir.exprs import (
    Choose,
    Const,
    Expr,
    ExternCall,
    Guard,
    Integer,
    Load,
    Scalar,
    as_expr,
    bitcast,
    cast,
    select,
    size_of,
    walk,
)
from dynvm.ir.sizes import Size, Symbol

VECTOR_BYTES = 16  # the most that one thread moves with one instruction


def _instruction(name: str, *operands: Scalar) -> Expr:
    """Where it has several results, this stands for them all, and `_parts` takes them apart."""
    known = INSTRUCTIONS[name]
    pairs = zip(operands, known.operands, strict=True)
    args = tuple(cast(operand, kind) if isinstance(kind, DType) else as_expr(operand) for operand, kind in pairs)
    return ExternCall(name, known.results[0] if known.results else int64, args)


def _parts(whole: Expr, count: int) -> tuple[Expr, ...]:
    return tuple(ExternCall("part", whole.dtype, (whole, Const(n, int64))) for n in range(count))


def _pointer(tensor: KernelTensor, index: Index) -> Expr:
    element = tensor[index]
    if not isinstance(element, Load):
        raise TypeError("this needs an element that lies in memory")
    return element.args[0] + element.args[1]


# Tensor cores


@script
def mma(sums: KernelTensor, a: Iterable[Integer], b: Iterable[Integer], dtype: DType) -> None:
    """Add the product of a 16x16 matrix and a 16x8 one, of float16 or bfloat16, to float32 sums.

    Each lane gives four words of `a`, two of `b` and four `sums`: tensors of rank 1, or tuples for `a` and `b`. With
    `g, t = divmod(lane, 4)`, these start at:

        a     [g, 2t]  [g + 8, 2t]  [g, 2t + 8]  [g + 8, 2t + 8]   and run along a row
        b     [2t, g]  [2t + 8, g]                                 and run down a column
        sums  [g, 2t]  [g, 2t + 1]  [g + 8, 2t]  [g + 8, 2t + 1]

    For int8, `a` is 16x32 and unsigned, the sums are int32, and a word's position in the depth is doubled.
    """
    whole = _instruction("mma_" + dtype.name, *a, *b, *sums)
    sums[0], sums[1], sums[2], sums[3] = _parts(whole, 4)


@script
def load_matrices(tensor: KernelTensor, index: Index, count: int = 4, transposed: bool = False) -> tuple[Expr, ...]:
    """A word from each of 1, 2 or 4 matrices in shared memory, which have 8 rows of 16 aligned bytes.

    Lane `8 * m + r` gives the `index` at which row `r` of matrix `m` starts. Lane `4 * g + t` gets word `t` of row `g`
    or, if `transposed`, the 16-bit elements `g` of rows `2t` and `2t + 1`.
    """
    whole = _instruction(_matrices(count, transposed), _pointer(tensor, index))
    return _parts(whole, count) if count > 1 else (whole,)


def _matrices(count: int, transposed: bool) -> str:
    return f"load_{count}_matrices{'_transposed' if transposed else ''}"


# Arithmetic


def widen(bits: Integer, dtype: DType) -> Expr:
    """The float32 for the low 16 `bits`, which are a float16 or a bfloat16."""
    stored = cast(bits, uint16)
    return _instruction("from_float16", stored) if dtype is float16 else encodings.decode(stored, dtype)


def narrow(value: Scalar, dtype: DType) -> Expr:
    """The uint16 with the bits of a float32, rounded to float16 or bfloat16."""
    return _instruction("to_float16", value) if dtype is float16 else cast(pack(value, 0.0, dtype), uint16)


def pack(first: Scalar, second: Scalar, dtype: DType) -> Expr:
    """The word of two float32s, rounded to float16 or bfloat16."""
    return _instruction(f"pack_{dtype.name}", first, second)


def unpack(word: Expr, dtype: DType) -> tuple[Expr, Expr]:
    """The two float32s for a word of float16 or bfloat16."""
    if dtype is float16:
        return widen(word, dtype), widen(word >> 16, dtype)
    return bitcast(word << 16, float32), bitcast(word & 0xFFFF0000, float32)


def fast_exp2(x: Scalar) -> Expr:
    """2 to the power of a float32, within 2 units in the last place. A subnormal result becomes 0."""
    return _instruction("fast_exp2", x)


def rolled(counter: Expr) -> Expr:
    """The int32 `counter`. A loop whose first statement passes its counter through this is not unrolled."""
    return _instruction("rolled", counter)


# Wide accesses


def lies_in_runs(tensor: KernelTensor, run: int) -> bool:
    """Whether the last axis provably lies in memory in runs of so many neighbours, each a multiple of that many
    elements from the start of its buffer. Only the run can tell whether that start is aligned: see `is_aligned`.
    """
    length = tensor.shape[-1]
    if not _is_multiple(length, run):
        return False
    first = run * Symbol("run", upper=sizes.floordiv(length, run) - 1)
    start, *others = _positions(tensor, [first + n for n in range(run)])
    return start is not None and others == [start + n for n in range(1, run)] and _is_multiple(start, run)


def starts_densely(tensor: KernelTensor) -> bool:
    """Whether the first two elements along the last axis are provably neighbours in memory."""
    first, second = _positions(tensor, [0, 1])
    return first is not None and second == first + 1


def _is_multiple(size: Size, factor: int) -> bool:
    return all(coefficient % factor == 0 for coefficient in sizes.terms_of(size).values())


def _positions(tensor: KernelTensor, lasts: list[Size]) -> list[Size | None]:
    """Where some elements of any one line along the last axis are in their buffer."""
    line = [Symbol("at", upper=extent - 1) for extent in tensor.shape[:-1]]
    return [_position(tensor, (*line, last)) for last in lasts]


def _position(tensor: KernelTensor, index: tuple[Size, ...]) -> Size | None:
    """Where an element is in its buffer, if index arithmetic alone decides that."""
    element = tensor[index]
    return size_of(element.args[1]) if _is_plain_load(element) else None


def _is_plain_load(node: Expr) -> bool:
    return isinstance(node, Load) and not any(isinstance(part, Load | Guard) for part in walk(node.args))


def is_aligned(tensor: KernelTensor, size: int = VECTOR_BYTES) -> Expr:
    """Whether the buffer of a tensor that `lies_in_runs` starts at a multiple of `size` bytes. A caller's may not."""
    element = tensor[tuple(Symbol("at", upper=extent - 1) for extent in tensor.shape)]
    return ExternCall("address", int64, (element.args[0],)) & size - 1 == 0


@script
def load_vector(tensor: KernelTensor, index: Index, dtype: DType = uint32, count: int = 4) -> tuple[Expr, ...]:
    """The 1, 2 or 4 values of `dtype` that start at an element, which must be aligned to their whole size."""
    whole = ExternCall("load_vector", dtype, (_pointer(tensor, index), *(Const(0, dtype),) * count))
    return _parts(whole, count)


@script
def store_vector(tensor: KernelTensor, index: Index, values: Iterable[Expr]) -> None:
    """Store 1, 2 or 4 values of one dtype from an element on, which must be aligned to their whole size."""
    _stored = ExternCall("store_vector", int64, (_pointer(tensor, index), *values))


def prefetches(value: Expr) -> tuple[Expr, ...]:
    """Once assigned to a name, these bring what `value` would load from global memory into the cache."""
    loads = (node for node in walk([value], lambda node: not isinstance(node, Choose)) if _is_plain_load(node))
    return tuple(_instruction("prefetch", load.args[0] + load.args[1]) for load in loads)


@script
def start_copy(target: KernelTensor, to: Index, source: KernelTensor, index: Index, wanted: Scalar = True) -> None:
    """Start to copy 16 aligned bytes from global to shared memory. Unless `wanted`, write zeros and read nothing."""
    _started = _instruction(
        "start_copy", _pointer(target, to), _pointer(source, index), select(wanted, VECTOR_BYTES, 0)
    )


@script
def commit_copies() -> None:
    """Make a group, which may be empty, of the copies that this thread has started since the last group."""
    _committed = _instruction("commit_copies")


@script
def wait_for_copies(pending: int = 0) -> None:
    """Wait for all but this thread's latest `pending` groups. Other threads see them after the next `barrier`."""
    _waited = _instruction("wait_for_all_but_" + str(pending))
