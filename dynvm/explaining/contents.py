"""What `dynvm inspect` shows."""

from collections import Counter
from typing import Any

from dynvm.bytecode import opcodes
from dynvm.bytecode.disassembler import disassemble
from dynvm.bytecode.executable import Executable
from dynvm.bytecode.program import Entry, Kernel, Program, Spec, Subroutine, subroutines_of
from dynvm.explaining.units import in_bytes


def signature(entry: Entry | Executable) -> dict[str, object]:
    """The inputs and outputs of an entry or an executable, as plain data."""

    def about(spec: Spec) -> dict[str, object]:
        return {"name": spec.name, "dtype": spec.dtype, "shape": spec.shape, "containers": spec.containers}

    return {"inputs": list(map(about, entry.inputs)), "outputs": list(map(about, entry.outputs))}


def contents(program: Program, loops: bool = False, code: bool = False) -> dict[str, Any]:
    """As plain data. The `listings` of a kernel are its `loops`, and on a GPU its `code`, if those are asked for."""
    instructions = opcodes.decode(program.bytecode.code).values()
    launches = Counter(each.operands[0] for each in instructions if each.opcode is opcodes.INVOKE)
    compiled: list[Kernel | Subroutine] = [*program.kernels, *subroutines_of(program.kernels)]

    def about(number: int, kernel: Kernel) -> dict[str, object]:
        listings = [kernel.loops] if loops else []
        if code and kernel.threads:
            listings += [kernel.source, kernel.machine_code.decode()]
        facts = {"title": kernel.title, "bytes": len(kernel.machine_code), "launches": launches[number]}
        return facts | {"listings": list(filter(None, listings))}

    return {
        "target": program.target,
        "machine": program.machine[1],
        "entries": {entry.name: signature(entry) for entry in program.entries if not entry.applies},
        "bytes": {
            "weights": len(program.weights),
            "bytecode": 4 * len(program.bytecode.code),
            "machine_code": sum(len(each.machine_code) for each in compiled),
            "bitcode": sum(len(each.bitcode) for each in compiled),
        },
        "instructions": len(instructions),
        "kernels": [about(*each) for each in enumerate(program.kernels)],
    }


def describe(program: Program, loops: bool = False, code: bool = False) -> str:
    """The `contents` as text, with the records and the bytecode."""
    facts, lines = contents(program, loops, code), []
    for entry in filter(lambda entry: not entry.applies, program.entries):
        for side, specs in ("inputs", entry.inputs), ("outputs", entry.outputs):
            lines.append(f"{side} of {entry.name}" if len(facts["entries"]) > 1 else side)
            lines += [f"  {spec}" for spec in specs]
    for name, variants in program.records.items():
        lines.append(f"record {name}")
        lines += [f"  {each.name}({', '.join(map('{}: {}'.format, each.fields, each.types))})" for each in variants]
    size = {part: in_bytes(count) for part, count in facts["bytes"].items()}
    lines += [
        "sizes",
        f"  weights       {size['weights']}",
        f"  bytecode      {size['bytecode']}, {facts['instructions']} instructions",
        f"  machine code  {size['machine_code']}, for {facts['machine']}",
        f"  bitcode       {size['bitcode']}",
        "kernels",
    ]
    for number, each in enumerate(facts["kernels"]):
        lines.append(f"  k{number:<4}{each['title']}  ({in_bytes(each['bytes'])}, {each['launches']} in the bytecode)")
        lines += [f"        {line}".rstrip() for text in each["listings"] for line in text.split("\n")]
    return "\n".join([*lines, "bytecode", disassemble(program)])
