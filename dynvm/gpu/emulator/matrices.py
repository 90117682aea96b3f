"""The tensor-core instructions, in which a whole warp holds a matrix.

A *fragment* is one 32-bit register in each lane. Laid out in the order of the lanes, it is a matrix of 8 rows of 16
bytes, whatever the type of its elements. Each lane leaves its registers in `State.operands` and stops; an action then
works on whole fragments, and each lane takes its part of `State.results`.
"""

from dynvm.gpu.emulator.builder import constant
from dynvm.gpu.emulator.checks import DECLARE_FAULT
from dynvm.gpu.emulator.memory import WINDOWS
from dynvm.gpu.emulator.ptx import Operand
from dynvm.gpu.emulator.state import FRAGMENT, Access, Fault, fields
from dynvm.gpu.emulator.synchronisation import meet
from dynvm.gpu.emulator.thread import Thread, instruction

_ROW = 16  # bytes
_B, _C = 4, 6  # where the fragments of these two operands of a product start. Those of A start at 0.


def _action(name: str, count: int, body: str) -> str:
    """A function that runs `body` for each `%i` below `count`."""
    return f"""{DECLARE_FAULT}

define void @{name}(ptr noalias %state) {{
start:
  {fields("group", "operands", "results")}
  %whole = icmp eq i32 %group, -1
  br i1 %whole, label %each, label %partial
partial:
  call void @fault(ptr %state, i32 {Fault.PARTIAL_WARP}, i64 0, i32 0, i32 0)
  unreachable
each:
  %i = phi i32 [0, %start], [%next, %each]
  {body}
  %next = add i32 %i, 1
  %more = icmp ult i32 %next, {count}
  br i1 %more, label %each, label %done
done:
  ret void
}}
"""


def _registers(operand: Operand, count: int) -> tuple[Operand, ...]:
    names: tuple[Operand, ...] = operand if isinstance(operand, tuple) else (operand,)
    if len(names) != count:
        raise ValueError(f"expected {count} registers")
    return names


def _bring(t: Thread, fragments: dict[int, Operand]) -> None:
    own = t.field("operands", t.lane())
    for index, name in fragments.items():
        t.store(t.read(name, "b32"), t.offset(own, index * FRAGMENT))


def _act(t: Thread, what: str, name: str, count: int, body: str, results: tuple[Operand, ...]) -> None:
    t.helpers[name] = _action(name, count, body)
    meet(t, what, "-1", action=name)
    own = t.field("results", t.lane())
    for index, result in enumerate(results):
        t.write(result, t.load("i32", t.offset(own, index * FRAGMENT)))


def _hand_out(t: Thread, what: str, results: tuple[Operand, ...], transposed: bool) -> None:
    """Give the warp the first fragments among the operands, each taken as 8 by 8 elements of 16 bits."""
    order = [8 * (at % 8) + at // 8 if transposed else at for at in range(64)]
    body = f"""%from = getelementptr [64 x i16], ptr %operands.at, i32 %i
  %to = getelementptr [64 x i16], ptr %results.at, i32 %i
  %matrix = load <64 x i16>, ptr %from, align 4
  %moved = shufflevector <64 x i16> %matrix, <64 x i16> poison, <64 x i32> <{", ".join(f"i32 {at}" for at in order)}>
  store <64 x i16> %moved, ptr %to, align 4"""
    _act(t, what, f"{'transpose' if transposed else 'copy'}_{len(results)}", len(results), body, results)


@instruction("ldmatrix.sync.aligned.m8n8.x(?P<count>1|2|4)(?P<transposed>.trans)?(?P<space>.shared)?.b16")
@instruction("ldmatrix.sync.aligned(?P<transposed>.trans)?.x(?P<count>1|2|4).m8n8(?P<space>.shared)?.b16")
@instruction("ldmatrix.sync.aligned.x(?P<count>1|2|4)(?P<transposed>.trans)?.m8n8(?P<space>.shared)?.b16")
def load_matrices(t: Thread, d: Operand, a: Operand, *, count: str, transposed: str, space: str) -> None:
    """Each of the first lanes names one row, and counts as the thread that reads it."""
    lane, site = t.lane(), t.site(Access.READ, _ROW, is_matrix_row=True)
    with t.only_if(t.op("icmp ult", lane, 8 * int(count))):
        address = t.address(a) if space else t.op("sub", t.address(a), WINDOWS["shared"])
        row = t.load("i128", t.checked(address, "shared", Access.READ, _ROW, site))
        t.store(row, t.field("operands", t.op("mul", lane, _ROW // 4)))
    _hand_out(t, "matrix load", _registers(d, int(count)), bool(transposed))


@instruction("movmatrix.sync.aligned.m8n8.trans.b16")
def transpose(t: Thread, d: Operand, a: Operand) -> None:
    _bring(t, {0: a})
    _hand_out(t, "matrix transpose", (d,), transposed=True)


def _row(name: str, kind: str, fragment: str, row: str) -> str:
    """Load a row of a fragment into `%name`, so wide that products are exact."""
    load = f"""%{name}.at = getelementptr [8 x [{_ROW} x i8]], ptr %operands.at, i32 {fragment}, i32 {row}
  %{name}.raw = load {"<16 x i8>" if kind[1:] == "8" else "<8 x i16>"}, ptr %{name}.at, align 4"""
    if kind[1:] == "8":
        return f"{load}\n  %{name} = {'sext' if kind == 's8' else 'zext'} <16 x i8> %{name}.raw to <16 x i32>"
    words, floats = "<8 x i32>", "<8 x float>"
    if kind == "bf16":
        widen = f"%{name}.bits = shl {words} %{name}.word, splat (i32 16)"
    else:
        widen = f"""%{name}.shifted = shl {words} %{name}.word, splat (i32 13)
  %{name}.moved = and {words} %{name}.shifted, splat (i32 {0x8FFFE000})
  %{name}.tiny = bitcast {words} %{name}.moved to {floats}
  %{name}.scaled = fmul {floats} %{name}.tiny, splat ({constant("float", 2.0**112)})
  %{name}.finite = bitcast {floats} %{name}.scaled to {words}
  %{name}.special = or {words} %{name}.moved, splat (i32 {0x7F800000})
  %{name}.exponent = and {words} %{name}.word, splat (i32 {0x7C00})
  %{name}.is.special = icmp eq {words} %{name}.exponent, splat (i32 {0x7C00})
  %{name}.bits = select <8 x i1> %{name}.is.special, {words} %{name}.special, {words} %{name}.finite"""
    return f"""{load}
  %{name}.word = sext <8 x i16> %{name}.raw to {words}
  {widen}
  %{name}.float = bitcast {words} %{name}.bits to {floats}
  %{name} = fpext {floats} %{name}.float to <8 x double>"""


# A tensor core adds with a few extra bits and then cuts them off. So the sum is rounded towards zero here too, and a
# long chain of products drifts as it does on a GPU. Its last bits may still differ, as they do between GPUs.
_FLOAT_SUM = f"""%addend = load float, ptr %addend.at
  %wide = fpext float %addend to double
  %sum = call reassoc double @llvm.vector.reduce.fadd.v8f64(double %wide, <8 x double> %terms)
  %sum.bits = bitcast double %sum to i64
  %cut.bits = and i64 %sum.bits, {-1 << (52 - 23)}
  %cut = bitcast i64 %cut.bits to double
  %result = fptrunc double %cut to float
  store float %result, ptr %result.at"""


def _integer_sum(saturate: bool) -> str:
    total = "call i32 @llvm.sadd.sat.i32(i32 %addend, i32 %sum)" if saturate else "add i32 %addend, %sum"
    return f"""%addend = load i32, ptr %addend.at
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %terms)
  %result = {total}
  store i32 %result, ptr %result.at"""


def _element(halves: int, steps: int, left: str, right: str, saturate: bool) -> str:
    """Compute element `%i` of the product, whose rows have 8 elements.

    A is `halves` fragments high and `steps` wide, and they are numbered down its columns. A row of a fragment of B is
    part of a column of B. Each lane has two neighbouring elements of C and D for each half, in separate registers.
    """
    is_float = left.endswith("f16")
    multiply, add, vector = ("fmul", "fadd", "<8 x double>") if is_float else ("mul", "add", "<16 x i32>")
    lines = [
        f"""%half = lshr i32 %i, 6
  %in.half = and i32 %i, 63
  %row = lshr i32 %in.half, 3
  %column = and i32 %i, 7
  %lane = lshr i32 %in.half, 1
  %parity = and i32 %i, 1
  %pair = shl i32 %half, 1
  %register = or i32 %pair, %parity
  %addends = getelementptr i8, ptr %operands.at, i32 {_C * FRAGMENT}
  %addend.at = getelementptr [32 x i32], ptr %addends, i32 %register, i32 %lane
  %result.at = getelementptr [32 x i32], ptr %results.at, i32 %register, i32 %lane"""
    ]
    for step in range(steps):
        lines += [
            f"%fragment{step} = add i32 %half, {step * halves}",
            _row(f"a{step}", left, f"%fragment{step}", "%row"),
            _row(f"b{step}", right, str(_B + step), "%column"),
            f"%terms{step} = {multiply} {vector} %a{step}, %b{step}",
        ]
    lines.append(f"%terms = {add} {vector} %terms0, {'%terms1' if steps == 2 else 'zeroinitializer'}")
    return "\n  ".join([*lines, _FLOAT_SUM if is_float else _integer_sum(saturate)])


_MMA = "mma.sync.aligned.m(?P<rows>{})n8k(?P<depth>{}).row.col"
_HALVES = "(?P<saturate>).f32.(?P<left>{0}).(?P<right>{0}).f32"
_BYTES = "(?P<saturate>.satfinite)?.s32.(?P<left>[su]8).(?P<right>[su]8).s32"


@instruction(_MMA.format(16, 8) + _HALVES.format("f16"))
@instruction(_MMA.format(16, 16) + _HALVES.format("f16"), since=80)
@instruction(_MMA.format(16, "8|16") + _HALVES.format("bf16"), since=80)
@instruction(_MMA.format(8, 16) + _BYTES)
@instruction(_MMA.format(16, "16|32") + _BYTES, since=80)
def multiply_matrices(
    t: Thread,
    d: Operand,
    a: Operand,
    b: Operand,
    c: Operand,
    *,
    rows: str,
    depth: str,
    saturate: str,
    left: str,
    right: str,
) -> None:
    halves, steps = int(rows) // 8, int(depth) * (2 if left.endswith("f16") else 1) // _ROW
    fragments = dict(enumerate(_registers(a, halves * steps)))
    fragments.update(enumerate(_registers(b, steps), _B))
    fragments.update(enumerate(_registers(c, 2 * halves), _C))
    _bring(t, fragments)
    name = f"mma_m{rows}k{depth}_{left}_{right}{saturate}"
    body = _element(halves, steps, left, right, bool(saturate))
    _act(t, "matrix product", name, 64 * halves, body, _registers(d, 2 * halves))
