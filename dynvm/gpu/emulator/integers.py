"""The instructions on integers, bits and predicates. None is undefined, as LLVM's shifts and divisions can be."""

from dynvm.gpu.emulator.builder import Value, constant
from dynvm.gpu.emulator.ptx import Operand, literal
from dynvm.gpu.emulator.thread import Thread, instruction

INTEGER = "(?P<kind>[su](16|32|64))"
ANY_INTEGER = "(?P<kind>[bsu](16|32|64))"
COMBINE = "(?P<combine>.and|.or|.xor)?"


@instruction(f"(?P<op>add|sub).{INTEGER}")
@instruction("(?P<op>and|or|xor).(?P<kind>pred|b16|b32|b64)")
def binary(t: Thread, d: Operand, a: Operand, b: Operand, *, op: str, kind: str) -> None:
    t.write(d, t.op(op, t.read(a, kind), t.read(b, kind)))


@instruction(f"(?P<op>min|max).{INTEGER}")
def extreme(t: Thread, d: Operand, a: Operand, b: Operand, *, op: str, kind: str) -> None:
    t.write(d, t.intrinsic(kind[0] + op, t.read(a, kind), t.read(b, kind)))


@instruction("not.(?P<kind>pred|b16|b32|b64)")
def invert(t: Thread, d: Operand, a: Operand, *, kind: str) -> None:
    t.write(d, t.op("xor", t.read(a, kind), -1))


@instruction("(?P<op>neg|abs).(?P<kind>s(16|32|64))")
def negate(t: Thread, d: Operand, a: Operand, *, op: str, kind: str) -> None:
    x = t.read(a, kind)
    negated = t.op("mul", x, -1)
    t.write(d, negated if op == "neg" else t.intrinsic("smax", x, negated))


def _product(t: Thread, a: Operand, b: Operand, part: str, kind: str) -> Value:
    x, y = t.reads(kind, a, b)
    if part == "lo":
        return t.op("mul", x, y)
    whole = t.op("mul", *(t.resize(v, 2 * x.bits, kind[0] == "s") for v in (x, y)))
    return whole if part == "wide" else t.resize(t.op("lshr", whole, x.bits), x.bits)


@instruction(f"mul.(?P<part>lo|hi|wide).{INTEGER}")
def multiply(t: Thread, d: Operand, a: Operand, b: Operand, *, part: str, kind: str) -> None:
    t.write(d, _product(t, a, b, part, kind))


@instruction(f"mad.(?P<part>lo|hi|wide).{INTEGER}")
def multiply_add(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, *, part: str, kind: str) -> None:
    product = _product(t, a, b, part, kind)
    t.write(d, t.op("add", product, t.read(c, f"b{product.bits}")))


def _with_carry(t: Thread, op: str, x: Value, y: Value, takes: str, gives: str) -> Value:
    total = t.op(op, t.resize(x, 2 * x.bits), t.resize(y, 2 * x.bits))
    if takes:
        total = t.op(op, total, t.resize(t.load("i1", t.carry.pointer), total.bits))
    if gives:
        t.store(t.resize(t.op("lshr", total, x.bits), 1), t.carry.pointer)
    return t.resize(total, x.bits)


@instruction(f"(?P<op>add|sub)(?P<takes>c)?(?P<gives>.cc)?.{INTEGER}")
def add_carrying(t: Thread, d: Operand, a: Operand, b: Operand, *, op: str, takes: str, gives: str, kind: str) -> None:
    t.write(d, _with_carry(t, op, t.read(a, kind), t.read(b, kind), takes, gives))


@instruction(f"mad(?P<takes>c)?.(?P<part>lo|hi)(?P<gives>.cc)?.{INTEGER}")
def multiply_add_carrying(
    t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, *, takes: str, part: str, gives: str, kind: str
) -> None:
    t.write(d, _with_carry(t, "add", _product(t, a, b, part, kind), t.read(c, kind), takes, gives))


@instruction(f"(?P<op>div|rem).{INTEGER}")
def divide(t: Thread, d: Operand, a: Operand, b: Operand, *, op: str, kind: str) -> None:
    """A GPU does not trap: dividing by 0 gives all ones here, and the one quotient that overflows wraps."""
    x, y = t.reads(kind, a, b)
    by_zero = awkward = t.op("icmp eq", y, 0)
    if kind[0] == "s":
        overflows = t.op("and", t.op("icmp eq", x, 1 << (x.bits - 1)), t.op("icmp eq", y, -1))
        awkward = t.op("or", by_zero, overflows)
    # A constant divisor stays one, so that LLVM can multiply instead.
    is_safe = y.name.isdigit() and 0 < int(y.name) < (1 << y.bits) - 1
    result = t.op(kind[0] + op, x, y if is_safe else t.select(awkward, 1, y))
    t.write(d, t.select(by_zero, -1, result))


def _shifted(t: Thread, op: str, x: Value, count: Value) -> Value:
    """`x` shifted by a 32-bit `count`, however large."""
    result = t.op(op, x, t.resize(t.intrinsic("umin", count, x.bits - 1), x.bits))
    return result if op == "ashr" else t.select(t.op("icmp uge", count, x.bits), 0, result)


@instruction(f"sh(?P<way>l|r).{ANY_INTEGER}")
def shift(t: Thread, d: Operand, a: Operand, b: Operand, *, way: str, kind: str) -> None:
    op = "shl" if way == "l" else "ashr" if kind[0] == "s" else "lshr"
    t.write(d, _shifted(t, op, t.read(a, kind), t.read(b, "u32")))


def _joined(t: Thread, low: Operand, high: Operand) -> Value:
    x, y = (t.resize(v, 64) for v in t.reads("b32", low, high))
    return t.op("or", x, t.op("shl", y, 32))


@instruction("shf.(?P<way>l|r).(?P<mode>wrap|clamp).b32")
def funnel_shift(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, *, way: str, mode: str) -> None:
    count = t.read(c, "u32")
    count = t.resize(t.op("and", count, 31) if mode == "wrap" else t.intrinsic("umin", count, 32), 64)
    both = _joined(t, a, b)
    t.write(d, t.resize(t.op("lshr", t.op("shl", both, count), 32) if way == "l" else t.op("lshr", both, count), 32))


def _leading_zeros(t: Thread, x: Value) -> Value:
    return t.resize(t.intrinsic("ctlz", x, constant("i1", 0)), 32)


@instruction("(?P<op>popc|clz|brev).(?P<kind>b32|b64)")
def on_bits(t: Thread, d: Operand, a: Operand, *, op: str, kind: str) -> None:
    x = t.read(a, kind)
    t.write(d, _leading_zeros(t, x) if op == "clz" else t.intrinsic("ctpop" if op == "popc" else "bitreverse", x))


@instruction("bfind(?P<as_shift>.shiftamt)?.(?P<kind>[su](32|64))")
def find_bit(t: Thread, d: Operand, a: Operand, *, as_shift: str, kind: str) -> None:
    x = t.read(a, kind)
    if kind[0] == "s":
        x = t.op("xor", x, t.op("ashr", x, x.bits - 1))
    zeros = _leading_zeros(t, x)
    t.write(d, t.select(t.op("icmp eq", x, 0), -1, zeros if as_shift else t.op("xor", zeros, x.bits - 1)))


def _low_ones(t: Thread, type: str, count: Value) -> Value:
    return t.op("xor", _shifted(t, "shl", constant(type, -1), count), -1)


@instruction("bfe.(?P<kind>[su](32|64))")
def extract_field(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, *, kind: str) -> None:
    x = t.read(a, kind)
    start, length = (t.op("and", v, 255) for v in t.reads("u32", b, c))
    mask = _low_ones(t, x.type, length)
    field = t.op("and", _shifted(t, "ashr" if kind[0] == "s" else "lshr", x, start), mask)
    if kind[0] == "s":
        sign = t.op("xor", mask, _low_ones(t, x.type, t.intrinsic("usub.sat", length, 1)))
        field = t.op("sub", t.op("xor", field, sign), sign)
    t.write(d, field)


@instruction("bfi.(?P<kind>b32|b64)")
def insert_field(t: Thread, f: Operand, a: Operand, b: Operand, c: Operand, d: Operand, *, kind: str) -> None:
    field, x = t.reads(kind, a, b)
    start, length = (t.op("and", v, 255) for v in t.reads("u32", c, d))
    mask = _shifted(t, "shl", _low_ones(t, x.type, length), start)
    t.write(f, t.op("xor", x, t.op("and", t.op("xor", x, _shifted(t, "shl", field, start)), mask)))


@instruction("prmt.b32")
def permute(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand) -> None:
    both, choices, result = _joined(t, a, b), t.read(c, "b32"), constant("i32", 0)
    for place in range(4):
        choice = t.op("lshr", choices, 4 * place)
        byte = t.resize(t.op("lshr", both, t.resize(t.op("shl", t.op("and", choice, 7), 3), 64)), 8)
        byte = t.select(t.op("icmp ne", t.op("and", choice, 8), 0), t.op("ashr", byte, 7), byte)
        result = t.op("or", result, t.op("shl", t.resize(byte, 32), 8 * place))
    t.write(d, result)


@instruction("lop3.b32")
def look_up(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, table: str) -> None:
    inputs, result = t.reads("b32", c, b, a), constant("i32", 0)
    for row in range(8):
        if literal(table, "b32") >> row & 1:
            x, y, z = (v if row >> i & 1 else t.op("xor", v, -1) for i, v in enumerate(inputs))
            result = t.op("or", result, t.op("and", t.op("and", x, y), z))
    t.write(d, result)


@instruction("dp4a(?P<half>).(?P<left>[su])32.(?P<right>[su])32")
@instruction("dp2a.(?P<half>lo|hi).(?P<left>[su])32.(?P<right>[su])32")
def dot(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, *, half: str, left: str, right: str) -> None:
    """The four bytes of `a` by those of `b`, or else its two halves by the bytes in one half of `b`."""
    x, y, total = t.reads("b32", a, b, c)
    width, first_byte = 16 if half else 8, 2 if half == "hi" else 0

    def element(word: Value, index: int, bits: int, sign: str) -> Value:
        return t.resize(t.resize(t.op("lshr", word, index * bits), bits), 32, sign == "s")

    for index in range(32 // width):
        product = t.op("mul", element(x, index, width, left), element(y, first_byte + index, 8, right))
        total = t.op("add", total, product)
    t.write(d, total)


def set_predicates(t: Thread, d: Operand, holds: Value, combine: str, others: tuple[Operand, ...]) -> None:
    """The end of `setp`: a second result gets the opposite, and each may be combined with another predicate."""
    results = [(d[0], holds), (d[1], t.op("xor", holds, 1))] if isinstance(d, tuple) else [(d, holds)]
    if combine:
        (other,) = t.reads("pred", *others)
        results = [(name, t.op(combine, value, other)) for name, value in results]
    for name, value in results:
        t.write(name, value)


@instruction(f"setp.(?P<test>eq|ne|lt|le|gt|ge|lo|ls|hi|hs){COMBINE}.{ANY_INTEGER}")
def compare(t: Thread, d: Operand, a: Operand, b: Operand, *c: Operand, test: str, combine: str, kind: str) -> None:
    fixed = {"eq": "eq", "ne": "ne", "lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}
    test = fixed.get(test) or ("s" if kind[0] == "s" else "u") + test
    set_predicates(t, d, t.op(f"icmp {test}", t.read(a, kind), t.read(b, kind)), combine, c)


@instruction("cvt(?P<saturate>.sat)?.(?P<to>[su](8|16|32|64)).(?P<kind>[su](8|16|32|64))")
def convert(t: Thread, d: Operand, a: Operand, *, saturate: str, to: str, kind: str) -> None:
    x, bits, signed = t.read(a, kind), int(to[1:]), to[0] == "s"
    if saturate:
        x, top = t.resize(x, 128, kind[0] == "s"), 1 << (bits - signed)
        x = t.intrinsic("smax", t.intrinsic("smin", x, top - 1), -top * signed)
    t.write(d, t.resize(x, bits, kind[0] == "s"), signed)
