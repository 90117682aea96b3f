"""The functions that hybrid script adds to Python. Each also works when a script runs as plain Python.

So a result is a number or an array in plain Python, and an expression or a `KernelTensor` when compiled. It is typed
`Any`, since a union of those would force a cast on every kernel.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DTypeLike, dtype_of
from dynvm.ir.exprs import Expr, Integer, Scalar
from dynvm.ir.loops import Call, LoopKind
from dynvm.ir.sizes import Size, SizeExpr


@attrs.frozen(eq=False)
class Range:
    """What a `for` statement runs over at run time."""

    kind: LoopKind
    start: Integer
    stop: Integer
    step: Integer = 1
    cost: Scalar | None = None

    @staticmethod
    def over(kind: LoopKind, *limits: Integer, cost: Scalar | None = None) -> "Range":
        if not 1 <= len(limits) <= 3:
            raise TypeError(f"a range takes 1 to 3 limits, not {len(limits)}")
        if len(limits) == 1:
            return Range(kind, 0, limits[0], 1, cost)
        step = limits[2] if len(limits) == 3 else 1
        return Range(kind, limits[0], limits[1], step, cost)

    def __iter__(self) -> Iterator[Any]:
        return iter(range(self.start, self.stop, self.step))


def parallel(*limits: Integer, cost: Scalar | None = None) -> Range:
    """A range whose iterations are independent and may run on several threads.

    One takes about `cost` cycles, which is estimated from the body unless it is given.
    """
    return Range.over("parallel", *limits, cost=cost)


def vectorize(*limits: Integer) -> Range:
    """A range whose iterations may run in the lanes of a vector.

    They may share variables only to accumulate into them, and may not depend on each other through memory. The
    exception is the body of a final `if`, which runs in order, for the lanes that take it, and may do anything.
    """
    return Range.over("vectorize", *limits)


def bind(axis: str, extent: Integer) -> Range:
    """A range of independent iterations, one for each "block" of a GPU or each "thread" of a block."""
    if axis not in ("block", "thread"):
        raise ValueError(f'a loop can be bound to "block" or "thread", not {axis!r}')
    return Range.over("block" if axis == "block" else "thread", extent)


def const_range(*limits: int) -> tuple[int, ...]:
    """A range that is unrolled at compile time, so that its variable can index tuples."""
    if _is_lowered(*limits):
        raise TypeError("only a loop whose limits are known at compile time can be unrolled: use `range`")
    return tuple(range(*limits))


def unroll(*limits: int) -> tuple[int, ...]:
    """A range of fixed length whose body is written out once for each value. It is `const_range` by another name."""
    return const_range(*limits)


def output_tensor(shape: tuple[Integer, ...], dtype: DTypeLike) -> Any:
    """An uninitialised result, for the function to fill and return."""
    return allocate(shape, dtype)


def allocate(shape: tuple[Integer, ...], dtype: DTypeLike) -> Any:
    """Uninitialised scratch, which lasts until the end of the enclosing block."""
    return np.empty(shape, dtype_of(dtype).numpy)


def prefetch(tensor: KernelTensor, *index: Integer) -> None:
    """Hint that an element will be read soon. `index` need not be in range."""


def prepare_store(tensor: KernelTensor, *index: Integer) -> None:
    """Hint that an element will be stored soon: fetch its place, and what an epilogue reads for it."""


def call(subroutine: Call) -> None:
    """Run a subroutine here. Only the CPU's tuned kernels have any, and only when they are compiled."""
    raise NotImplementedError


def thread_count() -> Any:
    """How many threads may share a CPU kernel's loop. It may decide how work is cut into tasks, but never a result."""
    return 1


@attrs.frozen(eq=False)
class AtMost:
    """One count. Axes have the same length only if they share the object, whatever their bounds."""

    bound: Size


def at_most(bound: Size) -> Any:
    """In the result of a shape function: a size that only the data decides, from 0 to `bound`."""
    return AtMost(bound)


def cast(value: Scalar | np.generic, dtype: DTypeLike) -> Any:
    if isinstance(value, (Expr, SizeExpr)):
        return exprs.cast(value, dtype_of(dtype))
    return np.array(value).astype(dtype_of(dtype).numpy)[()]


def bitcast(value: Scalar | np.generic, dtype: DTypeLike) -> Any:
    if isinstance(value, (Expr, SizeExpr)):
        return exprs.bitcast(exprs.as_expr(value), dtype_of(dtype))
    if not isinstance(value, (np.generic, np.ndarray)):
        raise TypeError(f"a Python {type(value).__name__} has no fixed bits: `cast` it first")
    return value.view(dtype_of(dtype).numpy)


def _is_lowered(*values: object) -> bool:
    return any(isinstance(value, (Expr, SizeExpr)) for value in values)


def _binary(value: int | np.integer) -> str:
    """Every bit of an integer, in two's complement. A Python integer counts as int64."""
    width = 8 * value.itemsize if isinstance(value, np.generic) else 64
    return format(int(value) % (1 << width), f"0{width}b")


def _operation(name: str, plain: Callable[..., object]) -> Callable[..., Any]:
    return lambda *args: exprs.op(name, *args) if _is_lowered(*args) else plain(*args)


sqrt = _operation("sqrt", np.sqrt)
exp = _operation("exp", np.exp)
log = _operation("log", np.log)
tanh = _operation("tanh", np.tanh)
erf = _operation("erf", math.erf)
sin = _operation("sin", np.sin)
cos = _operation("cos", np.cos)
power = _operation("pow", lambda base, exponent: (base * 1.0) ** exponent)
floor = _operation("floor", np.floor)
ceil = _operation("ceil", np.ceil)
fma = _operation("fma", lambda a, b, c: a * b + c)
popcount = _operation("popcount", lambda bits: _binary(bits).count("1"))
trailing_zeros = _operation("ctz", lambda bits: (_binary(bits)[::-1] + "1").index("1"))
leading_zeros = _operation("clz", lambda bits: (_binary(bits) + "1").index("1"))
