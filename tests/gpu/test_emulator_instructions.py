"""Each instruction against its definition in Python, on the values where it is most likely to be wrong."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from tests.gpu.emulated import Device, kernel

WIDE = ["s16", "u16", "s32", "u32", "s64", "u64"]
INTEGERS = ["s8", "u8", *WIDE]
FLOATS = ["f32", "f64"]
ROUNDINGS = ["rn", "rz", "rm", "rp"]


@pytest.fixture(scope="module")
def device():
    return Device()


def dtype(kind):
    return np.dtype({"s": "int", "u": "uint", "b": "uint", "f": "float"}[kind[0]] + kind[1:])


def wrap(value, kind):
    bits = int(kind[1:])
    value %= 1 << bits
    return value - (1 << bits) if kind[0] == "s" and value >> (bits - 1) else value


def edges(kind):
    bits = int(kind[1:])
    if kind[0] == "f":
        info = np.finfo(dtype(kind))
        sizes = [0, 1, 0.1, 0.5, 1.5, 2.5, 1 / 3, 300.7, 3e9, 2e19, info.max, info.tiny, info.tiny / 4, info.eps / 3]
        return np.array([*sizes, math.inf, *(-s for s in map(float, sizes)), -math.inf, math.nan], dtype(kind)).tolist()
    values = [0, 1, 2, 7, 200, -1, -2, -7, 1 << (bits - 1), (1 << (bits - 1)) - 1, 0x123456789ABCDEF1, -0x7654321FEDCB]
    return [wrap(value, kind) for value in values]


COUNTS = [0, 1, 5, 15, 16, 31, 32, 33, 63, 64, 255, 260, 2**32 - 1]


def check(device, text, result, kinds, expected, values=None, rtol=0):
    """Run `text`, which makes `d` from `a`, `b`, `c` and `e`, on every combination of values."""
    rows = list(itertools.product(*(values or map(edges, kinds))))
    arrays = [np.array(column, dtype(kind)) for column, kind in zip(zip(*rows), kinds)]
    names = ["d", *"abce"[: len(kinds)]]
    declared, moves = [], []
    for index, (name, kind) in enumerate(zip(names, [result, *kinds])):
        size, bits = dtype(kind).itemsize, "b16" if kind == "f16" else kind
        declared.append(f".reg .{bits if size > 1 else 'b16'} {name}; mad.lo.u64 %a{index}, %i, {size}, %a{index};")
        moves.append(f"ld.global.{bits} {name}, [%a{index}];" if index else f"st.global.{bits} [%a0], d;")
    if ";" not in text:
        text += f" {', '.join(names)};"
    ptx = kernel("\n".join([*declared, *moves[1:], text, moves[0]]), len(names))
    got = device.run(ptx, np.zeros(len(rows), dtype(result)), *arrays, blocks=len(rows))[0]
    with np.errstate(all="ignore"):
        answers = [expected(*row) for row in rows]
        wanted = np.array(answers if result[0] == "f" else [wrap(int(x), result) for x in answers], dtype(result))
    if rtol:
        np.testing.assert_allclose(got, wanted, rtol=rtol, err_msg=text)
    assert rtol or not [(text, row, x, y) for row, x, y in zip(rows, got, wanted) if repr(x) != repr(y)][:5]


def quotient(a, b):
    return int(Fraction(a, b)) if b else -1


@pytest.mark.parametrize("kind", WIDE)
def test_integer_arithmetic(device, kind):
    bits = int(kind[1:])
    for opcode, expected in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": quotient,
        "rem": lambda a, b: a - b * quotient(a, b) if b else -1,
        "min": min,
        "max": max,
    }.items():
        check(device, f"{opcode}.{kind}", kind, [kind] * 2, expected)
    for divisor in (7, -1, 0):
        check(device, f"div.{kind} d, a, {divisor};", kind, [kind], lambda a, b=divisor: quotient(a, wrap(b, kind)))
    check(device, f"mad.lo.{kind}", kind, [kind] * 3, lambda a, b, c: a * b + c)
    check(device, f"mad.hi.{kind}", kind, [kind] * 3, lambda a, b, c: (a * b >> bits) + c)
    check(device, f"shr.{kind}", kind, [kind, "u32"], operator.rshift, [edges(kind), COUNTS])
    if bits < 64:
        double = f"{kind[0]}{2 * bits}"
        check(device, f"mul.wide.{kind}", double, [kind] * 2, operator.mul)
        check(device, f"mad.wide.{kind}", double, [kind, kind, double], lambda a, b, c: a * b + c)
    if kind[0] == "s":
        check(device, f"neg.{kind}", kind, [kind], operator.neg)
        check(device, f"abs.{kind}", kind, [kind], abs)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_logic(device, bits):
    kind = f"b{bits}"
    for opcode, expected in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        check(device, f"{opcode}.{kind}", kind, [kind] * 2, expected)
    check(device, f"not.{kind}", kind, [kind], operator.invert)
    check(device, f"shl.{kind}", kind, [kind, "u32"], lambda a, b: a << min(b, 64), [edges(kind), COUNTS])


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_fields(device, bits):
    kind = f"b{bits}"
    check(device, f"popc.{kind}", "u32", [kind], int.bit_count)
    check(device, f"clz.{kind}", "u32", [kind], lambda a: bits - a.bit_length())
    check(device, f"brev.{kind}", kind, [kind], lambda a: int(f"{a:0{bits}b}"[::-1], 2))
    check(device, f"bfind.s{bits}", "s32", [f"s{bits}"], lambda a: max(a, ~a).bit_length() - 1)
    check(device, f"bfind.shiftamt.u{bits}", "s32", [kind], lambda a: bits - a.bit_length() if a else -1)

    def extract(a, start, length, signed):
        start, length = start & 255, length & 255
        sign = signed and length and a >> min(start + length - 1, bits - 1) & 1
        return sum((a >> (start + i) & 1 if i < length and start + i < bits else sign) << i for i in range(bits))

    def insert(a, b, start, length):
        mask = (1 << (length & 255)) - 1 << (start & 255)
        return b & ~mask | a << (start & 255) & mask

    for each in (f"u{bits}", f"s{bits}"):
        values = [edges(each), COUNTS, COUNTS]
        check(device, f"bfe.{each}", each, [each, "u32", "u32"], lambda *x, k=each: extract(*x, k[0] == "s"), values)
    check(device, f"bfi.{kind}", kind, [kind, kind, "u32", "u32"], insert, [edges(kind)[-2:]] * 2 + [COUNTS] * 2)


def test_three_words(device):
    words = ["b32"] * 3

    def permute(a, b, c):
        picked = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
        return sum((255 * (byte >> 7) if sign else byte) << 8 * i for i, (byte, sign) in enumerate(picked))

    def dot(a, b, c):
        return c + sum(wrap(a >> at, "u8") * wrap(b >> at, "s8") for at in range(0, 32, 8))

    def dot_of_halves(a, b, c):
        return c + wrap(a, "u16") * wrap(b, "s8") + wrap(a >> 16, "u16") * wrap(b >> 8, "s8")

    check(device, "prmt.b32", "b32", words, permute)
    check(device, "dp4a.u32.s32", "s32", words, dot)
    check(device, "dp2a.lo.u32.s32", "s32", words, dot_of_halves)
    check(device, "dp2a.hi.u32.s32", "s32", words, lambda a, b, c: dot_of_halves(a, b >> 16, c))
    check(device, f"lop3.b32 d, a, b, c, {0xF0 & ~0xCC ^ 0xAA};", "b32", words, lambda a, b, c: a & ~b ^ c)
    values = [edges("b32"), edges("b32"), COUNTS]
    check(device, "shf.l.wrap.b32", "b32", words, lambda a, b, c: (b << 32 | a) << c % 32 >> 32, values)
    check(device, "shf.r.clamp.b32", "b32", words, lambda a, b, c: (b << 32 | a) >> min(c, 32), values)


@pytest.mark.parametrize(
    "steps, expected",
    [
        ("add.cc.u32 %r0, %r0, %r2; addc.u32 %r1, %r1, %r3;", operator.add),
        ("sub.cc.u32 %r0, %r0, %r2; subc.u32 %r1, %r1, %r3;", operator.sub),
        ("add.cc.u32 %r0, %r0, %r2; addc.cc.u32 %r1, %r1, %r3; addc.u32 %r0, 0, 0;", lambda a, b: (
            (a + b) >> 32 << 32 | (a + b) >> 64
        )),
        ("mad.lo.cc.u32 %r0, %r2, %r3, %r0; madc.hi.u32 %r1, %r2, %r3, %r1;", lambda a, b: a + (b >> 32) * (b % 2**32)),
    ],
)  # fmt: skip
def test_carries_between_packed_halves(device, steps, expected):
    text = f"mov.b64 {{%r0, %r1}}, a; mov.b64 {{%r2, %r3}}, b; {steps} mov.b64 d, {{%r0, %r1}};"
    check(device, text, "u64", ["u64"] * 2, expected)


TESTS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@pytest.mark.parametrize("kind", ["s16", "u32", "s64", *FLOATS])
def test_comparisons(device, kind):
    tests = dict(TESTS)
    if kind[0] == "f":
        tests = {name: lambda a, b, f=f: a == a and b == b and f(a, b) for name, f in TESTS.items()}
        tests |= {f"{name}u": lambda a, b, f=f: a != a or b != b or f(a, b) for name, f in TESTS.items()}
        tests |= {"num": lambda a, b: a == a and b == b, "nan": lambda a, b: a != a or b != b}
    if kind[0] == "u":
        tests |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
    steps = [f"setp.{name}.{kind} %p0, a, b; @%p0 or.b32 d, d, {1 << i};" for i, name in enumerate(tests)]
    text = "\n".join(["mov.b32 d, 0;", *steps])
    check(device, text, "u32", [kind] * 2, lambda a, b: sum(f(a, b) << i for i, f in enumerate(tests.values())))


@pytest.mark.parametrize("name, combine", [("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)])
def test_predicates_combine(device, name, combine):
    text = f"""setp.eq.s32 %p0, b, 0; setp.lt.{name}.s32 %p1|%p2, a, 0, !%p0; {name}.pred %p3, %p1, %p0;
        selp.b32 d, 1, 0, %p1; @%p2 add.s32 d, d, 2; @!%p3 add.s32 d, d, 4;"""

    def expected(a, b):
        first = combine(a < 0, b != 0)
        return first + 2 * combine(a >= 0, b != 0) + 4 * (not combine(first, b == 0))

    check(device, text, "s32", ["s32"] * 2, expected)


def clamp(value, kind):
    return min(max(value, np.iinfo(dtype(kind)).min), np.iinfo(dtype(kind)).max)


@pytest.mark.parametrize("kind", INTEGERS)
def test_integer_conversions(device, kind):
    for to in INTEGERS:
        check(device, f"cvt.{to}.{kind}", to, [kind], int)
        check(device, f"cvt.sat.{to}.{kind}", to, [kind], lambda a, to=to: clamp(a, to))


def test_a_narrow_result_is_extended_by_its_own_sign(device):
    check(device, "cvt.s8.s32 d, a;", "s32", ["s32"], lambda a: wrap(a, "s8"))
    check(device, "ld.s8 d, [%a1];", "s64", ["s32"], lambda a: wrap(a, "s8"))
    check(device, "ld.u16 d, [%a1];", "s64", ["s32"], lambda a: wrap(a, "u16"))


def rounded(exact, kind, rounding):
    """The float that a fraction rounds to."""
    if not exact:
        return 0.0
    info, size = np.finfo(dtype(kind)), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = abs(WHOLE[rounding](exact / step) * step)
    if result > Fraction(float(info.max)):
        result = math.inf if rounding in ("rn", "rp" if exact > 0 else "rm") else info.max
    return float(result) if exact > 0 else -float(result)


WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def exactly(function, kind, rounding):
    def expected(*inputs):
        if not all(map(math.isfinite, inputs)):
            return function(*inputs)
        if exact := function(*map(Fraction, inputs)):
            return rounded(exact, kind, rounding)
        if rounding == "rm" and function in (operator.add, operator.sub):
            return -function(*(-x for x in inputs))
        if rounding == "rm" and function is fma:
            return -fma(-inputs[0], inputs[1], -inputs[2])
        return function(*inputs)

    return expected


def fma(a, b, c):
    return c if math.isinf(c) and math.isfinite(a) and math.isfinite(b) else a * b + c


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_rounding_modes(device, rounding):
    for kind in FLOATS:
        for name in ("add", "sub", "mul") if kind == "f32" or rounding == "rn" else ("add", "sub"):
            check(
                device, f"{name}.{rounding}.{kind}", kind, [kind] * 2, exactly(getattr(operator, name), kind, rounding)
            )
        if kind == "f32" or rounding == "rn":
            values = [edges(kind), edges(kind)[::2], edges(kind)[::3]]
            check(device, f"fma.{rounding}.{kind}", kind, [kind] * 3, exactly(fma, kind, rounding), values)
        for source in ("s32", "s64", "u64"):
            check(device, f"cvt.{rounding}.{kind}.{source}", kind, [source], exactly(operator.pos, kind, rounding))
    check(device, f"cvt.{rounding}.f32.f64", "f32", ["f64"], exactly(operator.pos, "f32", rounding))


@pytest.mark.parametrize("kind", FLOATS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_rounding_to_whole_numbers(device, kind, rounding):
    whole = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}[rounding]
    check(device, f"cvt.{rounding}i.{kind}.{kind}", kind, [kind], whole)
    for to in ("u8", "s16", "s32", "u32", "s64", "u64"):
        for_nan = 0 if kind == "f32" and to[1:] != "64" else 1 << (int(to[1:]) - 1)

        def expected(a, to=to, for_nan=for_nan):
            return for_nan if a != a else clamp(float(whole(a)), to)

        check(device, f"cvt.{rounding}i.{to}.{kind}", to, [kind], expected)


@pytest.mark.parametrize("kind", FLOATS)
def test_float_arithmetic(device, kind):
    real = dtype(kind).type

    def extreme(pick):
        return lambda *both: pick([x for x in both if x == x] or both, key=lambda x: (x, math.copysign(1, x)))

    check(device, f"div.rn.{kind}", kind, [kind] * 2, lambda a, b: real(a) / real(b))
    check(device, f"min.{kind}", kind, [kind] * 2, extreme(min))
    check(device, f"max.{kind}", kind, [kind] * 2, extreme(max))
    check(device, f"copysign.{kind}", kind, [kind] * 2, lambda a, b: math.copysign(b, a))
    for opcode, expected in {"neg": np.negative, "abs": np.abs, "sqrt.rn": np.sqrt, "rcp.rn": np.reciprocal}.items():
        check(device, f"{opcode}.{kind}", kind, [kind], lambda a, f=expected: f(real(a)))
    check(device, f"cvt.sat.{kind}.{kind}", kind, [kind], lambda a: min(a, 1) if a > 0 else 0)
    tiny = float(np.finfo(real).tiny)
    for name, expected in {
        "finite": math.isfinite,
        "infinite": math.isinf,
        "number": lambda a: a == a,
        "notanumber": math.isnan,
        "normal": lambda a: a == 0 or tiny <= abs(a) < math.inf,
        "subnormal": lambda a: 0 < abs(a) < tiny,
    }.items():
        check(device, f"testp.{name}.{kind} %p0, a; selp.u32 d, 1, 0, %p0;", "u32", [kind], expected)


def test_approximations(device):
    functions = {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
    for name, function in (functions | {"rsqrt": lambda a: 1 / np.sqrt(a)}).items():
        check(device, f"{name}.approx.f32", "f32", ["f32"], function, rtol=1e-6)
    check(device, "rcp.approx.ftz.f64", "f64", ["f64"], lambda a: 1 / a, [[0.1, -3.0, 1e200]], rtol=2e-6)


def test_flushing(device):
    def flush(x):
        return math.copysign(0, x) if abs(x) < 2**-126 else x

    check(device, "mul.ftz.f32", "f32", ["f32"] * 2, lambda a, b: flush(np.float32(flush(a)) * np.float32(flush(b))))


@pytest.mark.parametrize("kind", FLOATS)
def test_half_precision(device, kind):
    halves = np.arange(0, 2**16, 31, dtype=np.uint16).view(np.float16).tolist() + [math.inf, -0.0]
    check(device, f"cvt.{kind}.f16", kind, ["f16"], float, [halves])
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 65519.0, 65520.0, 2**-14 - 2**-26]
    check(device, f"cvt.rn.f16.{kind}", "f16", [kind], float, [halves + ties + edges(kind)])


def test_branches(device):
    text = """mov.u32 d, 0; table: .branchtargets one, loop, done; brx.idx a, table;
        one: mov.u32 d, 100; bra.uni done;
        loop: add.u32 d, d, b; sub.u32 b, b, 1; setp.ne.u32 %p0, b, 0; @%p0 bra loop;
        done:"""
    check(device, text, "u32", ["u32"] * 2, lambda a, b: [100, b * (b + 1) // 2, 0][a], [range(3), [1, 9]])


def test_an_inner_scope_hides_a_register(device):
    text = "mov.u32 d, a; { .reg .b32 d; mov.u32 d, 5; add.u32 a, a, d; } add.u32 d, d, a;"
    check(device, text, "u32", ["u32"], lambda a: 2 * a + 5)


def test_calls_tables_and_address_spaces(device):
    before = """.const .align 4 .u32 squares[4] = {0, 1, 4, 9}; .global .align 8 .b8 zeros[8];
    .func (.param .b32 r) fetch(.param .b64 p) { .reg .b64 %x; .reg .b32 %y;
        ld.param.u64 %x, [p]; bar.sync 0; ld.u32 %y, [%x]; st.param.b32 [r+0], %y; ret; }"""
    call = "{ .param .b64 q; .param .b32 s; st.param.b64 [q], %d0; call.uni (s), fetch, (q); ld.param.b32 %r0, [s]; }"
    body = f""".local .align 16 .b8 mine[16]; .shared .align 8 .b8 ours[8];
        ld.global.nc.v4.u32 {{%r0, %r1, %r2, %r3}}, [%a0]; st.local.v4.u32 [mine], {{%r3, %r2, %r1, %r0}};
        st.shared.v2.u32 [ours], {{%r1, 77}};
        cvta.local.u64 %d0, mine; {call} st.u32 [%a0], %r0;
        cvta.shared.u64 %d0, ours; add.u64 %d0, %d0, 4; {call} st.u32 [%a0+4], %r0;
        cvta.to.shared.u64 %d0, %d0; ld.shared.u32 %r0, [%d0+-4]; ld.global.u32 %r1, [zeros+4];
        ld.const.u32 %r2, [squares+12]; add.u32 %r1, %r1, %r2; st.global.v2.u32 [%a0+8], {{%r0, %r1}};"""
    (got,) = device.run(kernel(body, before=before), np.array([10, 20, 30, 40], np.int32))
    assert got.tolist() == [40, 77, 20, 9]


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize(
    "opcode, update",
    [
        *((f"add.{kind}", operator.add) for kind in ("s32", "u64", "f32", "f64")),
        *((f"{pick.__name__}.{kind}", pick) for pick in (min, max) for kind in ("s32", "u64")),
        ("exch.b64", lambda old, b: b),
        ("cas.b32", lambda old, b: 5 if old == b else old),
        ("xor.b32", operator.xor),
        ("inc.u32", lambda old, b: 0 if old >= b else old + 1),
        ("dec.u32", lambda old, b: b if old == 0 or old > b else old - 1),
    ],
)
def test_atomics(device, space, opcode, update):
    kind, place = opcode[-3:], "[cell]" if space == "shared" else "[%a1]"
    values = [[1.5, -0.25, 1024.0]] * 2 if kind[0] == "f" else None
    operands = f"{place}, b, 5" if "cas" in opcode else f"{place}, b"
    text = f".shared .b64 cell; st.shared.{kind} [cell], a; atom.{space}.{opcode} d, {operands};"
    check(device, text, kind, [kind] * 2, lambda a, b: a, values)
    check(device, f"{text} ld.{space}.{kind} d, {place};", kind, [kind] * 2, update, values)


def test_every_thread_of_every_block_runs_once(device):
    body = "mov.u32 %r0, %nctaid.x; red.global.add.u32 [%a0], %r0; red.add.u64 [%a1], %i;"
    count, total = device.run(kernel(body, 2), np.zeros(1, np.int32), np.zeros(1, np.int64), blocks=3, threads=70)
    assert (count[0], total[0]) == (3 * 210, sum(range(210)))


def per_thread(device, body, threads=64):
    text = f"{body} mad.lo.u64 %a0, %i, 4, %a0; st.u32 [%a0], %r0;"
    return device.run(kernel(text), np.zeros(threads, np.uint32), threads=threads)[0].tolist()


@pytest.mark.parametrize(
    "step, source",
    [
        ("idx.b32 %r0, %t, 37, 31", lambda t: t // 32 * 32 + 5),
        ("idx.b32 %r0, %t, 1, 0x181f", lambda t: t // 8 * 8 + 1),
        ("bfly.b32 %r0|%p0, %t, 6, 31", lambda t: t ^ 6),
        ("up.b32 %r0, %t, 3, 0", lambda t: t - 3 if t % 32 >= 3 else t),
        ("down.b32 %r0, %t, 3, 31", lambda t: t + 3 if t % 32 < 29 else t),
    ],
)
def test_shuffles(device, step, source):
    assert per_thread(device, f"shfl.sync.{step}, -1;") == [source(t) for t in range(64)]


def test_votes(device):
    odd_or_late = "and.b32 %r0, %t, 33; setp.ne.u32 %p0, %r0, 0;"
    assert per_thread(device, f"{odd_or_late} vote.sync.ballot.b32 %r0, %p0, -1;", 40) == [0xAAAAAAAA] * 32 + [255] * 8
    for mode, first, second in [("all", 0, 1), ("any", 1, 1), ("uni", 0, 1)]:
        text = f"{odd_or_late} vote.sync.{mode}.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;"
        assert per_thread(device, text) == [first] * 32 + [second] * 32


def test_part_of_a_warp_may_exchange_while_the_rest_waits(device):
    text = """mov.u32 %r0, %t; setp.ge.u32 %p0, %t, 16; @%p0 shfl.sync.idx.b32 %r0, %t, 20, 31, 0xffff0000;
        shfl.sync.bfly.b32 %r0, %r0, 16, 31, -1;"""
    assert per_thread(device, text, 32) == [20] * 16 + list(range(16))
