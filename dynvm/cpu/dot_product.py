"""`dot4`: add to each int32 lane the four products of its unsigned bytes in one operand and signed bytes in another.

Kernels hold a portable definition, so that their bitcode suits any processor. Where there is an instruction for it,
a definition that uses that takes its place as machine code is generated.
"""

from dynvm.cpu.processor import DotProduct, Processor
from dynvm.cpu.writer import shuffle_mask

LANES = (2, 4, 8, 16)  # the lengths of vector that a kernel may use it on


def name(lanes: int) -> str:
    return f"dot4.v{lanes}"


def _header(lanes: int, linkage: str) -> str:
    words = f"<{lanes} x i32>"
    return f"define {linkage} {words} @{name(lanes)}({words} %sum, {words} %a, {words} %b) alwaysinline nounwind {{"


def portable(lanes: int) -> str:
    """Written as two sums of pairs of 16-bit products, which LLVM recognises."""
    words = f"<{lanes} x i32>"
    halves = f"<{2 * lanes} x i16>"
    wide = f"<{2 * lanes} x i32>"
    even = shuffle_mask(range(0, 2 * lanes, 2))
    odd = shuffle_mask(range(1, 2 * lanes, 2))
    # In each 16-bit half, the low byte is widened into a0 or b0, and the high byte into a1 or b1.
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
    """Whether `specific` serves. It is written only for x86, whose narrowest vector has 128 bits."""
    widest = target.dot_products.get(DotProduct.UINT8_BY_INT8, 0)
    return target.is_x86 and 128 <= 32 * lanes <= widest


def specific(lanes: int) -> str:
    """Its linkage is stronger than that of the portable definition, which it therefore replaces."""
    words = f"<{lanes} x i32>"
    each_byte = f"<{4 * lanes} x i8>"
    operands = f"{each_byte} %a.bytes, {each_byte} %b.bytes"
    lines = [
        *(f"%{x}.bytes = bitcast {words} %{x} to {each_byte}" for x in "ab"),
        f"%out = call {words} @llvm.x86.avx512.vpdpbusd.{32 * lanes}({words} %sum, {operands})",
    ]
    return "\n".join([_header(lanes, "weak"), *lines, f"ret {words} %out", "}"])
