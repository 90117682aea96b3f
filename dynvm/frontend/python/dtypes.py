"""The dtypes as users spell them. A subscript gives the type of a parameter."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.python.integers import Int, as_size, dim, fixed
from dynvm.frontend.python.tracing import traced
from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType
from dynvm.ir.sizes import MAX_DIM, Size


@attrs.frozen(repr=False)
class ArraySpec:
    """The type of an array. Its sizes are over declared dims, and None where they have no name."""

    dtype: DType
    shape: tuple[Size | None, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape)) or '()'}]"


class ElementType:
    """A dtype. `float32[n, 64]` annotates a parameter; `float32[()]` has rank 0, and None is any size."""

    def __init__(self, ir: DType) -> None:
        self.ir = ir
        self.name = ir.name
        self.is_float = ir.is_float

    @property
    def dtype(self) -> np.dtype:
        """This lets NumPy take the object as a dtype."""
        return self.ir.numpy

    @traced
    def __getitem__(self, shape: object) -> ArraySpec:
        return ArraySpec(self.ir, tuple(map(_template, shape if isinstance(shape, (tuple, list)) else [shape])))

    def __eq__(self, other: object) -> bool:
        try:
            return as_dtype(other) is self.ir
        except (ModelError, UnsupportedError):
            return False

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return self.name


def _template(size: object) -> Size | None:
    if size is None:
        return None
    if isinstance(size, (str, Int)):
        return (dim(size) if isinstance(size, str) else size).size
    if not 0 <= fixed(size, "a size in an annotation") <= MAX_DIM:
        raise ShapeError(f"an axis cannot have the size {size}\n  hint: write None or a name for a size that varies")
    return as_size(size)


def as_dtype(spelled: object) -> DType:
    """The `DType` for one of ours, NumPy's, Python's, or a name."""
    if isinstance(spelled, (ElementType, DType)):
        return spelled if isinstance(spelled, DType) else spelled.ir
    if isinstance(spelled, str) and spelled in dtypes.NUMERIC:
        return dtypes.NUMERIC[spelled]
    try:
        name = np.dtype(spelled if isinstance(spelled, (str, type, np.dtype)) else "?!").name
    except (TypeError, ValueError, SyntaxError):
        raise ModelError(f"{spelled!r} is not a dtype") from None
    if name not in dtypes.NUMERIC:
        raise UnsupportedError(f"the dtype {name} is not supported\n  hint: use one of {', '.join(dtypes.NUMERIC)}")
    return dtypes.NUMERIC[name]


def in_formulas(spelled: object) -> DType:
    """As `as_dtype`, for a kernel's own arithmetic."""
    if (dtype := as_dtype(spelled)).is_narrow:
        raise UnsupportedError(f"{dtype} is not supported in a formula\n  hint: convert to {dtype.wide} first")
    return dtype


def by_numpy(rule: Callable[..., tuple[np.dtype, ...]], *kinds: object) -> tuple[np.dtype, ...]:
    """The dtypes that a `rule` of NumPy's gives. bfloat16 promotes as float16 does, and with that to float32."""
    names = [kind.name if isinstance(kind, np.dtype) else "" for kind in kinds]
    if "bfloat16" not in names:
        return rule(*kinds)
    stand_in = np.dtype(np.float32 if "float16" in names else np.float16)
    found = rule(*(stand_in if name == "bfloat16" else kind for name, kind in zip(names, kinds)))
    return tuple(dtypes.bfloat16.numpy if each == np.float16 else each for each in found)


def result_type(*kinds: object) -> np.dtype:
    try:
        return by_numpy(lambda *each: (np.result_type(*each),), *kinds)[0]
    except TypeError:
        raise ModelError(f"no dtype holds {' and '.join(map(str, kinds))}\n  hint: convert with astype first") from None


PUBLIC = {dtype: ElementType(dtype) for dtype in dtypes.NUMERIC.values()}
bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64, float16, bfloat16, *_ = (
    PUBLIC.values()
)
