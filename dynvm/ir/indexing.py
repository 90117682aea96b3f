"""Index arithmetic, done on symbolic sizes so that it simplifies, and the way back from expressions to sizes."""

from collections.abc import Callable, Sequence
from typing import overload

from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, int64, uint64
from dynvm.ir.exprs import Choose, Const, DataIndex, Expr, Guard, Integer, Op, Scalar, cast, walk
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Apply, Shape, Size, SizeExpr, Symbol


@overload
def ravel(index: Sequence[Size], shape: Shape) -> Size: ...
@overload
def ravel(index: Sequence[Integer], shape: Shape) -> Integer: ...
def ravel(index: Sequence[Integer], shape: Shape) -> Integer:
    """The position of `index` in row-major order."""
    flat: Integer = 0
    for at, extent in zip(index, shape, strict=True):
        flat = flat * extent + at
    return flat


def unravel(flat: Size, shape: Sequence[Size]) -> Shape:
    """The index at row-major position `flat`, which must be in range."""
    index = []
    for axis in reversed(range(len(shape))):
        outermost = all(extent == 1 for extent in shape[:axis])
        rest = 0 if outermost else sizes.floordiv(flat, shape[axis])
        index.append(0 if shape[axis] == 1 else flat - rest * shape[axis])
        flat = rest
    return tuple(reversed(index))


def is_divided(values: Sequence[Expr], symbol: Symbol) -> bool:
    """Whether computing `values` takes a division that depends on `symbol`, as one left by `unravel` does."""
    found = (node.size for node in walk(values))
    return any(isinstance(size, Apply) and size.function == "floordiv" and symbol in size.symbols for size in found)


def as_index(value: Scalar, extent: Size) -> Size:
    """`value`, which is known to lie in `range(extent)`, as a size."""
    if isinstance(value, int | SizeExpr):
        return value
    expr = cast(value, int64)
    if isinstance(expr, Const):
        return expr.value
    if expr.size is not None:
        return expr.size
    return DataIndex(expr, extent)


class NotSymbolicError(Exception):
    """An expression needs more than arithmetic on sizes."""


# Arithmetic with a larger constant, as in a hash, may be meant to wrap, which sizes never do.
_LARGE = 1 << 32


def as_size(expr: Expr, require: Callable[[Size, Message], None], must_fit: Callable[[Size, DType], None]) -> Size:
    """The size that `expr` equals, if all that is passed to `require` holds and nothing passed to `must_fit` wraps."""
    known: dict[Expr, Size] = {}
    for node in walk([expr], lambda node: node.size is None):
        args = [known[arg] if arg.size is None else arg.size for arg in node.args]
        if node.dtype.is_float or node.dtype is uint64:
            raise NotSymbolicError
        if isinstance(node, Const):
            known[node] = int(node.value)
        elif isinstance(node, Choose) and not any(isinstance(part, Guard) for part in walk(node.args[1:])):
            known[node] = sizes.select(*args)
        elif isinstance(node, Guard):
            require(args[0], Message.of(Message(node.pieces, tuple(args[2:]))))
            known[node] = args[1]
        elif isinstance(node, Op):
            size = _operate(node, args)
            known[node] = int(node.dtype.convert(size)) if isinstance(size, int) else size
            if not isinstance(size, int) and node.dtype is not bool_:
                must_fit(size, node.dtype)
        else:
            raise NotSymbolicError
    return known[expr] if expr.size is None else expr.size


def _operate(node: Op, args: list[Size]) -> Size:
    a, b = args[0], args[-1]
    is_constant = all(isinstance(arg, int) for arg in args)
    has_large_operand = any(isinstance(arg, int) and abs(arg) > _LARGE for arg in args)
    if node.name in ("add", "sub", "mul") and has_large_operand and not is_constant:
        raise NotSymbolicError
    match node.name:
        case "add" | "sub":
            return a + b if node.name == "add" else a - b
        case "mul":
            return a * b
        case "neg":
            return -a
        case "abs":
            return sizes.maximum(a, -a)
        case "floordiv" | "mod":
            quotient = sizes.floordiv(a, b)
            return quotient if node.name == "floordiv" else a - b * quotient
        case "div" | "rem":
            same_sign = sizes.equal(sizes.less(a, 0), sizes.less(b, 0))
            quotient = sizes.select(same_sign, sizes.floordiv(a, b), -sizes.floordiv(-a, b))
            return quotient if node.name == "div" else a - b * quotient
        case "min" | "max" | "le" | "eq" | "select":
            return sizes.FUNCTIONS[node.name](*args)
        case "lt":
            return sizes.less(a, b)
        case "ne":
            return 1 - sizes.equal(a, b)
        case "cast":
            return sizes.truth(a) if node.dtype is bool_ else a
        case "and" | "or" if node.dtype is bool_:
            return sizes.minimum(a, b) if node.name == "and" else sizes.maximum(a, b)
        case "not" if node.dtype is bool_:
            return 1 - a
    raise NotSymbolicError
