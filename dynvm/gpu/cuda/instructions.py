"""The PTX instructions that Numba cannot spell, as inline assembly. `intrinsics` offers them to hybrid script.

In the text, `$0` onwards are the results and then the operands.
"""

import attrs

from dynvm.gpu.cuda.capabilities import either
from dynvm.ir.dtypes import DType, float32, int32, uint16, uint32


@attrs.frozen
class Instruction:
    text: str
    results: tuple[DType, ...]
    operands: tuple[DType | str, ...]  # "shared" or "global" stands for a pointer into that memory
    is_pure: bool = False  # whether it touches no memory and involves no other thread
    accumulates: bool = False  # whether the results start as the last operands


def _float_mma(shape: str, kind: str, a: str, b: str) -> str:
    return f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {{$0, $1, $2, $3}}, {a}, {b}, {{$0, $1, $2, $3}};"


def _byte_mma(shape: str, sums: str, a: str, b: str) -> str:
    return f"mma.sync.aligned.{shape}.row.col.s32.u8.s8.s32 {sums}, {a}, {b}, {sums};"


def _mma(newer: str, older: list[str], sums: DType) -> Instruction:
    return Instruction(either(newer, "\n".join(older)), (sums,) * 4, (uint32,) * 6 + (sums,) * 4, accumulates=True)


def _bfloat16_mma_by_shuffles() -> list[str]:
    """Four lanes hold a row of `a` or a column of `b`. Each turn takes the terms that one of the four has."""
    lines = [
        "{ .reg .b32 turn, row, column, next, word, low<4>, high<4>; .reg .pred more;",
        "mov.u32 row, %laneid; and.b32 column, row, 3; shl.b32 column, column, 3; and.b32 row, row, 28;",
        "mov.u32 turn, 0;",
        'TERMS:\n.pragma "nounroll";',
        "add.u32 next, column, 4;",
    ]
    for operands in ("$4", "$5", "$8"), ("$6", "$7", "$9"):
        for n, (operand, lane) in enumerate(zip((*operands, operands[2]), ("row", "row", "column", "next"))):
            lines.append(f"shfl.sync.idx.b32 word, {operand}, {lane}, 31, -1;")
            lines.append(f"shl.b32 low{n}, word, 16; and.b32 high{n}, word, 0xFFFF0000;")
        for n in range(4):
            lines.append(" ".join(f"fma.rn.f32 ${n}, {h}{n // 2}, {h}{2 + n % 2}, ${n};" for h in ("low", "high")))
    lines.append("add.u32 row, row, 1; add.u32 column, column, 1; add.u32 turn, turn, 1;")
    return [*lines, "setp.lt.u32 more, turn, 4; @more bra.uni TERMS; }"]


def _rounded_to_bfloat16(word: str, value: str) -> str:
    """Leaves the result in the high half of `word`. Ties go to even, and NaN becomes what the hardware makes it."""
    return (
        f"mov.b32 {word}, {value}; shr.u32 odd, {word}, 16; and.b32 odd, odd, 1; add.u32 {word}, {word}, odd;\n"
        f"add.u32 {word}, {word}, 0x7FFF; setp.nan.f32 bad, {value}, {value}; selp.b32 {word}, 0x7FFF0000, {word}, bad;"
    )


def _load_matrices(count: int, modifier: str) -> Instruction:
    results = ", ".join(f"${n}" for n in range(count))
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16 {{{results}}}, [${count}];"
    return Instruction(text, (uint32,) * count, ("shared",))


_A, _B = "{$4, $5, $6, $7}", "{$8, $9}"
_COPY_AT_ONCE = """{ .reg .b32 word<4>; .reg .pred wanted; setp.ne.u32 wanted, $2, 0;
mov.b32 word0, 0; mov.b32 word1, 0; mov.b32 word2, 0; mov.b32 word3, 0;
@wanted ld.global.v4.b32 {word0, word1, word2, word3}, [$1];
st.shared.v4.b32 [$0], {word0, word1, word2, word3}; }"""
_PACK_FLOAT16 = "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $1; cvt.rn.f16.f32 high, $2; mov.b32 $0, {low, high}; }"
_PACK_BFLOAT16 = (
    f"{{ .reg .b32 low, high, odd; .reg .pred bad;\n{_rounded_to_bfloat16('low', '$1')}\n"
    f"{_rounded_to_bfloat16('high', '$2')}\nprmt.b32 $0, low, high, 0x7632; }}"
)
MOST_PENDING = 7  # groups of copies that a thread can leave unfinished when it waits

INSTRUCTIONS = {
    "mma_float16": _mma(
        _float_mma("m16n8k16", "f16", _A, _B),
        [_float_mma("m16n8k8", "f16", "{$4, $5}", "{$8}"), _float_mma("m16n8k8", "f16", "{$6, $7}", "{$9}")],
        float32,
    ),
    "mma_bfloat16": _mma(_float_mma("m16n8k16", "bf16", _A, _B), _bfloat16_mma_by_shuffles(), float32),
    "mma_int8": _mma(
        _byte_mma("m16n8k32", "{$0, $1, $2, $3}", _A, _B),
        [
            _byte_mma("m8n8k16", ("{$0, $1}", "{$2, $3}")[n % 2], f"{{${4 + n}}}", f"{{${8 + n // 2}}}")
            for n in range(4)
        ],
        int32,
    ),
    **{f"load_{count}_matrices": _load_matrices(count, "") for count in (1, 2, 4)},
    **{f"load_{count}_matrices_transposed": _load_matrices(count, ".trans") for count in (1, 2, 4)},
    "start_copy": Instruction(
        either("cp.async.cg.shared.global [$0], [$1], 16, $2;", _COPY_AT_ONCE), (), ("shared", "global", uint32)
    ),
    "commit_copies": Instruction(either("cp.async.commit_group;", ""), (), ()),
    **{
        f"wait_for_all_but_{pending}": Instruction(either(f"cp.async.wait_group {pending};", ""), (), ())
        for pending in range(MOST_PENDING + 1)
    },
    "prefetch": Instruction("prefetch.global.L2 [$0];", (), ("global",)),
    "rolled": Instruction('.pragma "nounroll";\nmov.b32 $0, $1;', (int32,), (int32,)),
    "from_float16": Instruction("cvt.f32.f16 $0, $1;", (float32,), (uint16,), is_pure=True),
    "to_float16": Instruction("cvt.rn.f16.f32 $0, $1;", (uint16,), (float32,), is_pure=True),
    "pack_float16": Instruction(
        either("cvt.rn.f16x2.f32 $0, $2, $1;", _PACK_FLOAT16), (uint32,), (float32, float32), is_pure=True
    ),
    "pack_bfloat16": Instruction(
        either("cvt.rn.bf16x2.f32 $0, $2, $1;", _PACK_BFLOAT16), (uint32,), (float32, float32), is_pure=True
    ),
    "fast_exp2": Instruction("ex2.approx.ftz.f32 $0, $1;", (float32,), (float32,), is_pure=True),
}
