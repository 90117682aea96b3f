"""`dot4`: add to each int32 lane the four products of its unsigned bytes in one operand and signed bytes in another.

Kernels hold a portable definition, so that their bitcode suits any processor. Where there is an instruction for it,
a definition that uses that takes its place as machine code is generated.
"""

from dynvm.cpu.processor import Processor


def name(lanes: int) -> str:
    return f"dot4.v{lanes}"


def _header(lanes: int, linkage: str) -> str:
    words = f"<{lanes} x i32>"
    return f"define {linkage} {words} @{name(lanes)}({words} %sum, {words} %a, {words} %b) alwaysinline nounwind {{"


def portable(lanes: int) -> str:
    """Written as two sums of pairs of 16-bit products, which LLVM recognises."""
    words, halves, wide = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{2 * lanes} x i32>"
    even, odd = (f"{words} <{', '.join(f'i32 {2 * lane + first}' for lane in range(lanes))}>" for first in (0, 1))
    lines = [
        *(f"%{x}.halves = bitcast {words} %{x} to {halves}" for x in "ab"),
        f"%a0 = and {halves} %a.halves, splat (i16 255)",
        f"%a1 = lshr {halves} %a.halves, splat (i16 8)",
        f"%b.raised = shl {halves} %b.halves, splat (i16 8)",
        f"%b0 = ashr {halves} %b.raised, splat (i16 8)",
        f"%b1 = ashr {halves} %b.halves, splat (i16 8)",
    ]
    for n, before in (0, "%sum"), (1, "%sum0"):
        lines += [
            *(f"%{x}{n}.wide = sext {halves} %{x}{n} to {wide}" for x in "ab"),
            f"%product{n} = mul {wide} %a{n}.wide, %b{n}.wide",
            f"%even{n} = shufflevector {wide} %product{n}, {wide} poison, {even}",
            f"%odd{n} = shufflevector {wide} %product{n}, {wide} poison, {odd}",
            f"%pairs{n} = add {words} %even{n}, %odd{n}",
            f"%sum{n} = add {words} {before}, %pairs{n}",
        ]
    return "\n".join([_header(lanes, "linkonce"), *lines, f"ret {words} %sum1", "}"])


def has_instruction(lanes: int, target: Processor) -> bool:
    if {"avx512vnni", "avx512vl"} <= target.enabled:
        return lanes in (4, 8, 16)
    return "avxvnni" in target.enabled and lanes in (4, 8)


def specific(lanes: int) -> str:
    words, each_byte = f"<{lanes} x i32>", f"<{4 * lanes} x i8>"
    operands = f"{each_byte} %a.bytes, {each_byte} %b.bytes"
    lines = [
        *(f"%{x}.bytes = bitcast {words} %{x} to {each_byte}" for x in "ab"),
        f"%out = call {words} @llvm.x86.avx512.vpdpbusd.{32 * lanes}({words} %sum, {operands})",
    ]
    return "\n".join([_header(lanes, "weak"), *lines, f"ret {words} %out", "}"])
