"""The loop IR's `widen_half`, from the bits of a float16 to those of a float32.

LLVM's own conversion calls a helper, which may not link, on a processor that has no instruction for it. So kernels
hold a portable definition, and as with `dot_product` one that uses the instruction takes its place where there is one.
"""

from dynvm.cpu.processor import Processor
from dynvm.cpu.writer import type_of
from dynvm.ir.dtypes import float32, int16, int32

_PREFIX = "widen_half.v"


def name(lanes: int) -> str:
    return f"{_PREFIX}{lanes}"


def _definition(lanes: int, linkage: str, lines: list[str]) -> str:
    """The `lines` compute `%out` from `%code`."""
    words = type_of(int32, lanes)
    head = f"define {linkage} {words} @{name(lanes)}({words} %code) alwaysinline nounwind {{"
    return "\n".join([head, *lines, f"ret {words} %out", "}"])


def portable(lanes: int) -> str:
    """It follows `encodings.decode`."""
    words, floats = type_of(int32, lanes), type_of(float32, lanes)
    flags = "i1" if lanes == 1 else f"<{lanes} x i1>"

    def each(number: int | str, kind: str = "i32") -> str:
        return str(number) if lanes == 1 else f"splat ({kind} {number})"

    lines = [
        f"%magnitude = and {words} %code, {each(0x7FFF)}",
        f"%moved = shl {words} %magnitude, {each(23 - 10)}",
        f"%normal = add {words} %moved, {each(127 - 15 << 23)}",
        f"%special = or {words} %moved, {each(0x7F800000)}",
        f"%units = sitofp {words} %magnitude to {floats}",
        f"%tiny = fmul {floats} %units, {each('0x3E70000000000000', 'float')}",  # That is 2 to the power -24.
        f"%subnormal = bitcast {floats} %tiny to {words}",
        f"%is.subnormal = icmp slt {words} %magnitude, {each(0x0400)}",
        f"%is.special = icmp sgt {words} %magnitude, {each(0x7BFF)}",
        f"%finite = select {flags} %is.subnormal, {words} %subnormal, {words} %normal",
        f"%unsigned = select {flags} %is.special, {words} %special, {words} %finite",
        f"%low.sign = and {words} %code, {each(0x8000)}",
        f"%sign = shl {words} %low.sign, {each(16)}",
        f"%out = or {words} %unsigned, %sign",
    ]
    return _definition(lanes, "linkonce", lines)


def _specific(lanes: int) -> str:
    """Its linkage is stronger than that of the portable definition, which it therefore replaces."""
    words, floats, bits = (type_of(dtype, lanes) for dtype in (int32, float32, int16))
    halves = "half" if lanes == 1 else f"<{lanes} x half>"
    lines = [
        f"%bits = trunc {words} %code to {bits}",
        f"%narrow = bitcast {bits} %bits to {halves}",
        f"%wide = fpext {halves} %narrow to {floats}",
        f"%out = bitcast {floats} %wide to {words}",
    ]
    return _definition(lanes, "weak", lines)


def replacements(functions: set[str], target: Processor) -> list[str | None]:
    """For each of these functions that is a conversion, the definition for `target`, or None to keep it as it is."""
    widths = sorted(int(each.removeprefix(_PREFIX)) for each in functions if each.startswith(_PREFIX))
    return [_specific(lanes) if target.converts_float16 else None for lanes in widths]
