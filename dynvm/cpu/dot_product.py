"""The loop IR's products of the unsigned bytes in one operand and the signed bytes in another, for each int32 lane.

Kernels hold a portable definition of each, so that their bitcode suits any processor. Where there is an instruction
for it, a definition that uses that takes its place as machine code is generated. Both give the same for any operands.
"""

from dynvm.cpu.processor import DotProduct, Processor
from dynvm.cpu.writer import shuffle_mask

LANES = (2, 4, 8, 16)  # the lengths of vector that a kernel may use them on
OPERATIONS = {"dot4": DotProduct.UINT8_BY_INT8, "dot_halves": DotProduct.UINT8_BY_INT8_IN_PAIRS}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def name(operation: str, lanes: int) -> str:
    return f"{operation}.v{lanes}"


def _definition(operation: str, lanes: int, linkage: str, lines: list[str]) -> str:
    """The `lines` compute `%out` from `%sum`, `%a` and `%b`."""
    words = f"<{lanes} x i32>"
    head = f"define {linkage} {words} @{name(operation, lanes)}({words} %sum, {words} %a, {words} %b)"
    return "\n".join([f"{head} alwaysinline nounwind {{", *lines, f"ret {words} %out", "}"])


def _add_pairs_to_halves(lanes: int) -> list[str]:
    words = f"<{lanes} x i32>"
    halves = f"<{2 * lanes} x i16>"
    return [
        f"%sum.halves = bitcast {words} %sum to {halves}",
        f"%out.halves = add {halves} %sum.halves, %pairs",
        f"%out = bitcast {halves} %out.halves to {words}",
    ]


def portable(operation: str, lanes: int) -> str:
    words = f"<{lanes} x i32>"
    halves = f"<{2 * lanes} x i16>"
    # In each 16-bit half, the low byte is widened into a0 or b0, and the high byte into a1 or b1.
    lines = [
        *(f"%{x}.halves = bitcast {words} %{x} to {halves}" for x in "ab"),
        f"%a0 = and {halves} %a.halves, splat (i16 255)",
        f"%a1 = lshr {halves} %a.halves, splat (i16 8)",
        f"%b.raised = shl {halves} %b.halves, splat (i16 8)",
        f"%b0 = ashr {halves} %b.raised, splat (i16 8)",
        f"%b1 = ashr {halves} %b.halves, splat (i16 8)",
    ]
    if operation == "dot_halves":
        lines += [
            *(f"%product{n} = mul {halves} %a{n}, %b{n}" for n in (0, 1)),
            f"%pairs = call {halves} @llvm.sadd.sat({halves} %product0, {halves} %product1)",
            *_add_pairs_to_halves(lanes),
        ]
        return _definition(operation, lanes, "linkonce", lines)
    # This is written as two sums of pairs of 16-bit products, which LLVM recognises.
    wide = f"<{2 * lanes} x i32>"
    even = shuffle_mask(range(0, 2 * lanes, 2))
    odd = shuffle_mask(range(1, 2 * lanes, 2))
    for n, before, after in (0, "%sum", "%sum0"), (1, "%sum0", "%out"):
        lines += [
            *(f"%{x}{n}.wide = sext {halves} %{x}{n} to {wide}" for x in "ab"),
            f"%product{n} = mul {wide} %a{n}.wide, %b{n}.wide",
            f"%even{n} = shufflevector {wide} %product{n}, {wide} poison, {even}",
            f"%odd{n} = shufflevector {wide} %product{n}, {wide} poison, {odd}",
            f"%pairs{n} = add {words} %even{n}, %odd{n}",
            f"{after} = add {words} {before}, %pairs{n}",
        ]
    return _definition(operation, lanes, "linkonce", lines)


def has_instruction(operation: str, lanes: int, target: Processor) -> bool:
    """Whether `specific` serves. It is written only for x86, whose narrowest vector has 128 bits."""
    widest = target.dot_products.get(OPERATIONS[operation], 0)
    return target.is_x86 and 128 <= 32 * lanes <= widest


def specific(operation: str, lanes: int) -> str:
    """Its linkage is stronger than that of the portable definition, which it therefore replaces."""
    words = f"<{lanes} x i32>"
    each_byte = f"<{4 * lanes} x i8>"
    operands = f"{each_byte} %a.bytes, {each_byte} %b.bytes"
    lines = [f"%{x}.bytes = bitcast {words} %{x} to {each_byte}" for x in "ab"]
    if operation == "dot_halves":
        lines.append(f"%pairs = call <{2 * lanes} x i16> @llvm.x86.{_PMADDUBSW[lanes]}({operands})")
        lines += _add_pairs_to_halves(lanes)
    else:
        lines.append(f"%out = call {words} @llvm.x86.avx512.vpdpbusd.{32 * lanes}({words} %sum, {operands})")
    return _definition(operation, lanes, "weak", lines)
