"""The instructions on float16 and bfloat16, alone or packed in pairs.

They are computed in float64. The conversions are done by arithmetic, since LLVM's own can need helpers that do not
link.
"""

import functools

from dynvm.gpu.emulator.builder import Value, constant, llvm_type
from dynvm.gpu.emulator.floats import directed_sum, extreme_of
from dynvm.gpu.emulator.ptx import Operand
from dynvm.gpu.emulator.thread import Thread, instruction

_FORMATS = {"f16": (10, 15), "bf16": (7, 127)}  # the bits of the fraction, and the bias of the exponent
_HALF, _BRAIN = "(?P<kind>f16)(?P<pair>x2)?", "(?P<kind>bf16)(?P<pair>x2)?"


def _widened(t: Thread, narrow: Value, kind: str) -> Value:
    """The float32 that 16 bits stand for."""
    bits = t.resize(narrow, 32, signed=True)
    if kind == "bf16":
        return t.cast("bitcast", t.op("shl", bits, 16), "float")
    moved = t.op("shl", t.op("and", bits, 0x7FFF), 13)
    finite = t.as_integer(t.op("fmul", t.cast("bitcast", moved, "float"), 2.0**112))
    size = t.select(t.op("icmp uge", moved, 0x7C00 << 13), t.op("or", moved, 0x7F800000), finite)
    return t.cast("bitcast", t.op("or", size, t.op("and", bits, 1 << 31)), "float")


def _narrowed(t: Thread, x: Value, kind: str, rounding: str = "rn") -> Value:
    """The 16 bits for a float32 or a float64."""
    fraction, bias = _FORMATS[kind]
    dropped, infinity = 52 - fraction, (2 * bias + 1) << fraction
    x = t.cast("fpext", x, "double")
    size = t.intrinsic("fabs", x)
    bits = t.as_integer(size)
    steps = t.op("fmul", size, 2.0 ** (bias - 1 + fraction))  # of the smallest subnormal number
    largest = constant("i64", infinity)
    if rounding == "rn":
        steps = t.intrinsic("rint", steps)
        is_odd = t.op("and", t.op("lshr", bits, dropped), 1)
        bits = t.op("add", bits, t.op("add", is_odd, (1 << (dropped - 1)) - 1))  # to nearest, and ties to even
    else:
        largest = t.select(t.op("fcmp olt", size, float("inf")), infinity - 1, largest)
    subnormal = t.call("i64", "llvm.fptosi.sat.i64.f64", steps)
    normal = t.intrinsic("umin", t.op("sub", t.op("lshr", bits, dropped), (1023 - bias) << fraction), largest)
    narrow = t.select(t.op("fcmp olt", size, 2.0 ** (1 - bias)), subnormal, normal)
    narrow = t.op("or", narrow, t.op("and", t.op("lshr", t.as_integer(x), 48), 0x8000))
    return t.resize(t.select(t.op("fcmp uno", x, x), 0x7FFF, narrow), 16)


def _packed(t: Thread, low: Value, high: Value) -> Value:
    return t.op("or", t.resize(low, 32), t.op("shl", t.resize(high, 32), 16))


@instruction("cvt.(?P<to>f32|f64).(?P<kind>f16)")
@instruction("cvt.(?P<to>f32).(?P<kind>bf16)", since=80)
def widen(t: Thread, d: Operand, a: Operand, *, to: str, kind: str) -> None:
    t.write(d, t.cast("fpext", _widened(t, t.read(a, "b16"), kind), llvm_type(to)))


@instruction("cvt.(?P<rounding>rn|rz).(?P<to>f16).(?P<kind>f32|f64)")
@instruction("cvt.(?P<rounding>rn|rz).(?P<to>bf16).(?P<kind>f32)", since=80)
def narrow(t: Thread, d: Operand, a: Operand, *, rounding: str, to: str, kind: str) -> None:
    t.write(d, _narrowed(t, t.read(a, kind), to, rounding))


@instruction("cvt.(?P<rounding>rn|rz).(?P<to>f16|bf16)x2.f32", since=80)
def narrow_pair(t: Thread, d: Operand, high: Operand, low: Operand, *, rounding: str, to: str) -> None:
    t.write(d, _packed(t, *(_narrowed(t, x, to, rounding) for x in t.reads("f32", low, high))))


@instruction("cvt.rn.f16.(?P<kind>[su](8|16|32|64))")
def from_integer(t: Thread, d: Operand, a: Operand, *, kind: str) -> None:
    t.write(d, _narrowed(t, t.cast("sitofp" if kind[0] == "s" else "uitofp", t.read(a, kind), "double"), "f16"))


def _fused(t: Thread, kind: str, x: Value, y: Value, z: Value) -> Value:
    product = t.op("fmul", x, y)  # which is exact
    if kind == "f16":  # whose range is so small that the sum is exact wherever it is near a tie
        return t.op("fadd", product, z)
    # Of the two doubles around an inexact sum, the odd one is never a tie, so it rounds as the sum does.
    below, above = (directed_sum(t, product, z, "double", way) for way in ("rm", "rp"))
    return t.select(t.resize(t.as_integer(below), 1), below, above)


def _computed(t: Thread, op: str, kind: str, *operands: Value) -> Value:
    values = [t.cast("fpext", _widened(t, each, kind), "double") for each in operands]
    match op:
        case "fma":
            result = _fused(t, kind, *values)
        case "min" | "max":
            result = extreme_of(t, op, *values)
        case "neg":
            result = t.op("fmul", values[0], -1)
        case "abs" | "ex2":
            result = t.intrinsic("fabs" if op == "abs" else "exp2", *values)
        case _:
            result = t.op(f"f{op}", *values)
    return _narrowed(t, result, kind)


@instruction(f"(?P<op>add|sub|mul)(.rn)?.{_HALF}")
@instruction(f"(?P<op>add|sub|mul)(.rn)?.{_BRAIN}", since=90)
@instruction(f"(?P<op>fma).rn.{_HALF}")
@instruction(f"(?P<op>fma).rn.{_BRAIN}", since=80)
@instruction(f"(?P<op>neg|abs).{_HALF}")
@instruction(f"(?P<op>neg|abs).{_BRAIN}", since=80)
@instruction("(?P<op>min|max).(?P<kind>b?f16)(?P<pair>x2)?", since=80)
@instruction(f"(?P<op>ex2).approx.{_HALF}")
def arithmetic(t: Thread, d: Operand, *operands: Operand, op: str, kind: str, pair: str) -> None:
    if len(operands) != {"fma": 3, "neg": 1, "abs": 1, "ex2": 1}.get(op, 2):
        raise ValueError("the number of operands is wrong")
    compute = functools.partial(_computed, t, op, kind)
    if pair:
        words = t.reads("b32", *operands)
        low, high = (compute(*(t.resize(t.op("lshr", word, at), 16) for word in words)) for at in (0, 16))
        t.write(d, _packed(t, low, high))
    else:
        t.write(d, compute(*t.reads("b16", *operands)))
