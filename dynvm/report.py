"""What `dynvm inspect` shows."""

from collections import Counter

from dynvm.bytecode import opcodes
from dynvm.bytecode.disassembler import disassemble
from dynvm.bytecode.program import Program


def in_seconds(time: float) -> str:
    for unit, scale in ("µs", 1e6), ("ms", 1e3):
        if time * scale < 999.5:
            return f"{time * scale:.3g} {unit}"
    return f"{time:.3g} s"


def in_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:  # anything more would round to 1e+03
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def describe(program: Program, loops: bool = False, code: bool = False) -> str:
    """The signature, sizes, kernels and bytecode; and for each kernel its `loops`, and on a GPU its `code`."""
    instructions = opcodes.decode(program.bytecode.code).values()
    launches = Counter(each.operands[0] for each in instructions if each.opcode is opcodes.INVOKE)
    lines, entries = [], [entry for entry in program.entries if not entry.applies]
    for entry in entries:
        for side in "inputs", "outputs":
            lines += [side + f" of {entry.name}" * (len(entries) > 1), *(f"  {spec}" for spec in getattr(entry, side))]
    for name, variants in program.records.items():
        lines.append(f"record {name}")
        lines += [f"  {each.name}({', '.join(map('{}: {}'.format, each.fields, each.types))})" for each in variants]
    lines += [
        "sizes",
        f"  weights       {in_bytes(len(program.weights))}",
        f"  bytecode      {in_bytes(4 * len(program.bytecode.code))}, {len(instructions)} instructions",
        f"  machine code  {in_bytes(sum(len(k.machine_code) for k in program.kernels))}, for {program.machine[1]}",
        f"  bitcode       {in_bytes(sum(len(k.bitcode) for k in program.kernels))}",
        "kernels",
    ]
    for number, kernel in enumerate(program.kernels):
        lines.append(
            f"  k{number:<4}{kernel.title}  ({in_bytes(len(kernel.machine_code))}, {launches[number]} in the bytecode)"
        )
        shown = [kernel.loops] * loops + (
            [kernel.source, kernel.machine_code.decode()] if code and kernel.threads else []
        )
        lines += [f"        {line}".rstrip() for text in filter(None, shown) for line in text.split("\n")]
    return "\n".join([*lines, "bytecode", disassemble(program)])
