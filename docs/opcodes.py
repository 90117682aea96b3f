"""Writes opcodes.md from the table of instructions. Run it with `make docs`."""

from pathlib import Path

from dynvm.bytecode import opcodes

PAGE = Path(__file__).with_suffix(".md")
PREFACE = """\
# Opcodes

`make docs` writes this page from `dynvm/bytecode/opcodes.py`. `verifier.py` beside it lists what loading checks.

{description}

| number | name | operands | meaning |
| --- | --- | --- | --- |
"""
BANKS = {"int": "r", "ref": "s"}


def kind_of(operand):
    if isinstance(operand, opcodes.Many):
        return f"list of {' and '.join(map(kind_of, operand.group))}"
    return BANKS.get(operand.space, operand.space)


def row(opcode):
    operands = ", ".join(f"`{name}`: {kind_of(operand)}" for name, operand in opcode.operands.items())
    return f"| 0x{opcode.number:02X} | `{opcode.name}` | {operands} | `{opcode.meaning}` |\n"


def page():
    rows = [row(opcode) for _, opcode in sorted(opcodes.OPCODES.items())]
    return PREFACE.format(description=opcodes.__doc__.strip()) + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
