"""The functions that hybrid script adds to Python. Each also works when a script runs as plain Python."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from dynvm.ir import exprs
from dynvm.ir.dtypes import dtype_of
from dynvm.ir.exprs import Expr
from dynvm.ir.loops import LoopKind
from dynvm.ir.sizes import SizeExpr


@attrs.frozen(eq=False)
class Range:
    """What a `for` statement runs over at run time."""

    kind: LoopKind
    start: Any
    stop: Any
    step: Any = 1
    cost: Any = None

    @staticmethod
    def over(kind: LoopKind, *limits: Any, cost: Any = None) -> "Range":
        if not 1 <= len(limits) <= 3:
            raise TypeError(f"a range takes 1 to 3 limits, not {len(limits)}")
        start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
        return Range(kind, start, stop, step, cost)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))


def parallel(*limits: Any, cost: Any = None) -> Any:
    """A range whose iterations are independent and may run on several threads.

    One takes about `cost` cycles, which is estimated from the body unless it is given.
    """
    return Range.over("parallel", *limits, cost=cost)


def vectorize(*limits: Any) -> Any:
    """A range whose iterations may run in the lanes of a vector.

    They may share variables only to accumulate into them, and may not depend on each other through memory. The
    exception is the body of a final `if`, which runs in order, for the lanes that take it, and may do anything.
    """
    return Range.over("vectorize", *limits)


def bind(axis: str, extent: Any) -> Any:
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


def output_tensor(shape: tuple[Any, ...], dtype: Any) -> Any:
    """An uninitialised result, for the function to fill and return."""
    return allocate(shape, dtype)


def allocate(shape: tuple[Any, ...], dtype: Any) -> Any:
    """Uninitialised scratch, which lasts until the end of the enclosing block."""
    return np.empty(shape, dtype_of(dtype).numpy)


def prefetch(tensor: Any, *index: Any) -> None:
    """Hint that an element will be read soon. `index` need not be in range."""


def prepare_store(tensor: Any, *index: Any) -> None:
    """Hint that an element will be stored soon: fetch its place, and what an epilogue reads for it."""


@attrs.frozen
class AtMost:
    bound: Any


def at_most(bound: Any) -> Any:
    """In the result of a shape function: a size that only the data decides, from 0 to `bound`."""
    return AtMost(bound)


def cast(value: Any, dtype: Any) -> Any:
    return (
        exprs.cast(value, dtype_of(dtype)) if _is_lowered(value) else np.array(value).astype(dtype_of(dtype).numpy)[()]
    )


def bitcast(value: Any, dtype: Any) -> Any:
    return exprs.bitcast(value, dtype_of(dtype)) if _is_lowered(value) else value.view(dtype_of(dtype).numpy)


def _is_lowered(*values: Any) -> bool:
    return any(isinstance(value, (Expr, SizeExpr)) for value in values)


def _binary(value: Any) -> str:
    """Every bit of an integer, in two's complement. A Python integer counts as int64."""
    width = 8 * getattr(value, "itemsize", 8)
    return format(int(value) % (1 << width), f"0{width}b")


def _operation(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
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
