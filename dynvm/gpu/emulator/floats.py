"""The floating-point instructions. An approximate one is as exact as the host can make it."""

import math

from dynvm.gpu.emulator.builder import Value, constant, llvm_type, suffix
from dynvm.gpu.emulator.integers import COMBINE, set_predicates
from dynvm.gpu.emulator.ptx import Operand
from dynvm.gpu.emulator.thread import Thread, instruction

FLOAT = "(?P<kind>f32|f64)"
FLUSH = "(?P<flush>.ftz)?"
FINISH = f"{FLUSH}(?P<saturate>.sat)?"
DIRECTED = "(?P<rounding>rz|rm|rp)"

_SMALLEST_NORMAL = {"float": 2.0**-126, "double": 2.0**-1022}
_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def flushed(t: Thread, x: Value) -> Value:
    is_tiny = t.op("fcmp olt", t.intrinsic("fabs", x), _SMALLEST_NORMAL[x.type])
    return t.select(is_tiny, t.intrinsic("copysign", constant(x.type, 0), x), x)


def _inputs(t: Thread, kind: str, flush: str, *operands: Operand) -> list[Value]:
    return [flushed(t, x) if flush else x for x in t.reads(kind, *operands)]


def _finish(t: Thread, d: Operand, x: Value, flush: str, saturate: str = "") -> None:
    if flush:
        x = flushed(t, x)
    if saturate:
        x = t.select(t.op("fcmp ule", x, 0), 0, t.select(t.op("fcmp ogt", x, 1), 1, x))
    t.write(d, x)


def _negated(t: Thread, x: Value) -> Value:
    return t.let(x.type, f"fneg {x}")


@instruction(f"(?P<op>add|sub|mul)(.rn)?{FINISH}.{FLOAT}")
@instruction(f"(?P<op>div).(rn|approx|full){FINISH}.{FLOAT}")
def arithmetic(t: Thread, d: Operand, a: Operand, b: Operand, *, op: str, flush: str, saturate: str, kind: str) -> None:
    _finish(t, d, t.op(f"f{op}", *_inputs(t, kind, flush, a, b)), flush, saturate)


@instruction(f"(fma|mad).rn{FINISH}.{FLOAT}")
def fused(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, *, flush: str, saturate: str, kind: str) -> None:
    _finish(t, d, t.intrinsic("fma", *_inputs(t, kind, flush, a, b, c)), flush, saturate)


def _redirected(t: Thread, nearest: Value, excess: Value, rounding: str) -> Value:
    """Round another way, given the nearest value and the sign of the exact one minus that."""
    bits = t.as_integer(nearest)
    is_negative = t.op("icmp slt", bits, 0)
    above, below = t.op("fcmp ogt", excess, 0), t.op("fcmp olt", excess, 0)
    moves = {"rp": above, "rm": below}.get(rounding) or t.select(is_negative, above, below)
    step = t.select(t.op("xor", above, is_negative), 1, constant(bits.type, -1))
    return t.select(moves, t.cast("bitcast", t.op("add", bits, step), nearest.type), nearest)


def directed_sum(t: Thread, x: Value, y: Value, type: str, rounding: str) -> Value:
    """The exact sum of two doubles, rounded once."""
    if rounding == "rm":  # by symmetry, which also makes x - x the -0 that it should be
        return _negated(t, directed_sum(t, _negated(t, x), _negated(t, y), type, "rp"))
    total = t.op("fadd", x, y)
    x_leads = t.op("fcmp oge", t.intrinsic("fabs", x), t.intrinsic("fabs", y))
    lost = t.op("fsub", t.select(x_leads, y, x), t.op("fsub", total, t.select(x_leads, x, y)))
    nearest = t.cast("fptrunc", total, type)
    if type == "float":
        lost = t.op("fadd", t.op("fsub", total, t.cast("fpext", nearest, "double")), lost)
    return _redirected(t, nearest, lost, rounding)


@instruction(f"(?P<op>add|sub).{DIRECTED}{FINISH}.{FLOAT}")
@instruction(f"(?P<op>mul|fma|mad).{DIRECTED}{FINISH}.(?P<kind>f32)")
def directed(
    t: Thread, d: Operand, *operands: Operand, op: str, rounding: str, flush: str, saturate: str, kind: str
) -> None:
    terms = [t.cast("fpext", x, "double") for x in _inputs(t, kind, flush, *operands)]
    if op not in ("add", "sub"):
        terms[:2] = [t.op("fmul", *terms[:2])]  # exact, since a double has over twice the digits
    if op == "mul":
        terms.append(t.intrinsic("copysign", constant("double", 0), terms[0]))
    x, y = terms
    result = directed_sum(t, x, _negated(t, y) if op == "sub" else y, llvm_type(kind), rounding)
    _finish(t, d, result, flush, saturate)


@instruction(f"(?P<op>neg|abs){FLUSH}.{FLOAT}")
@instruction(f"(?P<op>sqrt|rcp).rn{FLUSH}.{FLOAT}")
@instruction(f"(?P<op>sqrt|rcp|rsqrt|ex2|lg2|sin|cos|tanh).approx{FLUSH}.(?P<kind>f32)")
@instruction("(?P<op>rsqrt).approx(?P<flush>).(?P<kind>f64)")
def unary(t: Thread, d: Operand, a: Operand, *, op: str, flush: str, kind: str) -> None:
    (x,) = _inputs(t, kind, flush, a)
    _finish(t, d, _function(t, op, x), flush)


def _function(t: Thread, op: str, x: Value) -> Value:
    match op:
        case "neg":
            return _negated(t, x)
        case "rcp" | "rsqrt":
            return t.op("fdiv", constant(x.type, 1), x if op == "rcp" else t.intrinsic("sqrt", x))
    return t.intrinsic({"abs": "fabs", "ex2": "exp2", "lg2": "log2"}.get(op, op), x)


@instruction("(?P<op>rcp|rsqrt).approx.ftz.f64")
def rough(t: Thread, d: Operand, a: Operand, *, op: str) -> None:
    """These read and write only the high half of a double."""
    x = t.cast("bitcast", t.op("and", t.read(a, "b64"), -1 << 32), "double")
    t.write(d, t.op("and", t.as_integer(flushed(t, _function(t, op, flushed(t, x)))), -1 << 32))


def extreme_of(t: Thread, op: str, x: Value, y: Value) -> Value:
    """A NaN is dropped, and -0 is less than 0."""
    x, y = t.select(t.op("fcmp uno", x, x), y, x), t.select(t.op("fcmp uno", y, y), x, y)
    tie = t.cast("bitcast", t.op("or" if op == "min" else "and", t.as_integer(x), t.as_integer(y)), x.type)
    strict = t.select(t.op("fcmp olt" if op == "min" else "fcmp ogt", x, y), x, y)
    return t.select(t.op("fcmp oeq", x, y), tie, strict)


@instruction(f"(?P<op>min|max){FLUSH}(?P<keeps_nan>).{FLOAT}")
@instruction(f"(?P<op>min|max){FLUSH}(?P<keeps_nan>.NaN).(?P<kind>f32)", since=80)
def extreme(t: Thread, d: Operand, a: Operand, b: Operand, *, op: str, flush: str, keeps_nan: str, kind: str) -> None:
    x, y = _inputs(t, kind, flush, a, b)
    result = extreme_of(t, op, x, y)
    t.write(d, t.select(t.op("fcmp uno", x, y), math.nan, result) if keeps_nan else result)


@instruction(f"copysign.{FLOAT}")
def copy_sign(t: Thread, d: Operand, sign: Operand, size: Operand, *, kind: str) -> None:
    t.write(d, t.intrinsic("copysign", *t.reads(kind, size, sign)))


@instruction(f"testp.(?P<test>finite|infinite|number|notanumber|normal|subnormal).{FLOAT}")
def classify(t: Thread, d: Operand, a: Operand, *, test: str, kind: str) -> None:
    size = t.intrinsic("fabs", t.read(a, kind))
    is_subnormal = t.op("and", t.op("fcmp olt", size, _SMALLEST_NORMAL[size.type]), t.op("fcmp one", size, 0))
    relation = {"infinite": "oeq", "number": "ord", "notanumber": "uno"}.get(test, "olt")
    holds = t.op(f"fcmp {relation}", size, math.inf)
    t.write(d, is_subnormal if test == "subnormal" else t.op("xor", holds, is_subnormal) if test == "normal" else holds)


@instruction(f"setp.(?P<test>(eq|ne|lt|le|gt|ge)u?|num|nan){COMBINE}{FLUSH}.{FLOAT}")
def compare(
    t: Thread, d: Operand, a: Operand, b: Operand, *c: Operand, test: str, combine: str, flush: str, kind: str
) -> None:
    test = {"num": "ord", "nan": "uno"}.get(test) or (test[2:] or "o") + test[:2]
    set_predicates(t, d, t.op(f"fcmp {test}", *_inputs(t, kind, flush, a, b)), combine, c)


@instruction(f"cvt(?P<rounding>.r[nzmp]i?)?{FINISH}.(?P<to>f32|f64).{FLOAT}")
def convert(t: Thread, d: Operand, a: Operand, *, rounding: str, flush: str, saturate: str, to: str, kind: str) -> None:
    (x,) = _inputs(t, kind, flush if kind == "f32" else "", a)
    if rounding in _WHOLE:
        x = t.intrinsic(_WHOLE[rounding], x)
    result = t.cast("fpext" if to == "f64" else "fptrunc", x, llvm_type(to))
    if rounding in ("rz", "rm", "rp") and result.bits < x.bits:
        result = _redirected(t, result, t.op("fsub", x, t.cast("fpext", result, x.type)), rounding)
    _finish(t, d, result, flush if to == "f32" else "", saturate)


def _saturated(t: Thread, x: Value, type: str, signed: bool) -> Value:
    return t.call(type, f"llvm.fpto{'s' if signed else 'u'}i.sat.{type}.{suffix(x.type)}", x)


@instruction(f"cvt.(?P<rounding>r[nzmp]i){FLUSH}(.sat)?.(?P<to>[su](8|16|32|64)).{FLOAT}")
def to_integer(t: Thread, d: Operand, a: Operand, *, rounding: str, flush: str, to: str, kind: str) -> None:
    (x,) = _inputs(t, kind, flush, a)
    result = _saturated(t, t.intrinsic(_WHOLE[rounding], x), llvm_type(to), to[0] == "s")
    if kind == "f64" or result.bits == 64:  # otherwise a NaN gives 0
        result = t.select(t.op("fcmp uno", x, x), 1 << (result.bits - 1), result)
    t.write(d, result, to[0] == "s")


@instruction(f"cvt.(?P<rounding>r[nzmp]){FINISH}.(?P<to>f32|f64).(?P<kind>[su](8|16|32|64))")
def from_integer(
    t: Thread, d: Operand, a: Operand, *, rounding: str, flush: str, saturate: str, to: str, kind: str
) -> None:
    x, signed = t.read(a, kind), kind[0] == "s"
    result = t.cast("sitofp" if signed else "uitofp", x, llvm_type(to))
    if rounding != "rn":
        # Each half is exact as a double, and so is each step of the difference.
        x = t.resize(x, 64, signed)
        high, low = (
            t.cast("sitofp" if signed else "uitofp", t.op("and", x, m), "double") for m in (-1 << 32, 2**32 - 1)
        )
        excess = t.op("fadd", t.op("fsub", high, t.cast("fpext", result, "double")), low)
        result = _redirected(t, result, excess, rounding)
    _finish(t, d, result, "", saturate)
