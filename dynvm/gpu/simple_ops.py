"""The loop IR's operations in terms of the few that GPU languages define alike.

What remains may assume that a divisor is neither 0 nor -1, that a shift is within the width, and that a float fits
the integer that it is cast to. Such an operation has "raw_" before its name.
"""

from dynvm.ir.dtypes import bool_, int32, uint8, uint32, uint64
from dynvm.ir.exprs import Const, Expr, Op, cast, op, select


def simplified(node: Op) -> Expr | None:
    """`node` in simpler operations, or None if it is simple."""
    name, a, b = node.name, node.args[0], node.args[-1]
    if name == "cast":
        return _saturated(a, node) if a.dtype.is_float and node.dtype.is_integer else None
    if name in ("min", "max") or (name == "larger" and not a.dtype.is_float):
        if a.dtype is bool_:
            return a & b if name == "min" else a | b
        best = select(b < a if name == "min" else a < b, b, a)
        return select(b != b, b, best) if a.dtype.is_float else best
    return None if a.dtype.is_float else _on_integers(node, a, b)


def _saturated(value: Expr, node: Op) -> Expr:
    dtype = node.dtype
    inside = cast(Op("raw_cast", int32 if dtype.bits < 32 else dtype, (value,)), dtype)
    clamped = select(
        value >= float(dtype.highest + 1), dtype.highest, select(value <= float(dtype.lowest), dtype.lowest, inside)
    )
    return select(value != value, 0, clamped)


def _on_integers(node: Op, a: Expr, b: Expr) -> Expr | None:
    dtype, signed = a.dtype, a.dtype.kind == "int"
    match node.name:
        case "abs":
            return select(a < 0, -a, a) if signed else a
        case "fma":
            return a * node.args[1] + b
        case "shl" | "shr":
            inside = isinstance(b, Const) and 0 <= b.value < dtype.bits
            return Op(f"raw_{node.name}", dtype, (a, b if inside else b & dtype.bits - 1))
        case "div" if isinstance(b, Const) and b.value > 0:
            return Op("raw_div", dtype, (a, b))
        case "div":
            special = (b == 0) | (b == -1) if signed else b == 0
            return select(special, a * b, Op("raw_div", dtype, (a, select(special, 1, b))))
        case "floordiv" if signed and isinstance(b, Const) and b.value > 0 and b.value.bit_count() == 1:
            return a >> b.value.bit_length() - 1
        case "floordiv":
            quotient = op("div", a, b)
            return quotient - cast((quotient * b != a) & (b != 0) & (a ^ b < 0), dtype) if signed else quotient
        case "rem" | "mod":
            return a - op("div" if node.name == "rem" else "floordiv", a, b) * b
        case "popcount" | "ctz" | "clz" if dtype.bits < 64:
            bits = cast(cast(a, uint8 if dtype.bits == 8 else uint32), uint64) & (1 << dtype.bits) - 1
            counted = op(node.name, bits | 1 << dtype.bits if node.name == "ctz" else bits)
            return cast(counted - (64 - dtype.bits if node.name == "clz" else 0), dtype)
        case "ctz":
            return op("popcount", ~a & a - 1)
    return None
