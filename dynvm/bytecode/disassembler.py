"""Bytecode as text. Constant registers are shown as their values."""

from dynvm.bytecode.opcodes import Many, OperandKind, Routine, decode
from dynvm.bytecode.program import Program
from dynvm.ir import dtypes


def disassemble(program: Program) -> str:
    bytecode = program.bytecode
    origins, starts = dict(bytecode.origins), {each.start: n for n, each in enumerate(bytecode.routines)}

    def show(kind: OperandKind | Many, operand: int) -> str:
        if isinstance(kind, Many):
            assert isinstance(operand, tuple)
            groups = zip(*[iter(operand)] * len(kind.group))
            return f"[{', '.join('+'.join(map(show, kind.group, group)).removesuffix('+0') for group in groups)}]"
        match kind.space:
            case "int":
                return str(constants[operand]) if operand < len(constants) else f"r{operand}"
            case "ref":
                return f"s{operand}"
            case "label":
                return f"@{operand}"
            case "routine":
                return f"f{operand}:{bytecode.routines[operand].name}"
            case "kernel":
                return f"k{operand}:{program.kernels[operand].title}"
            case "message":
                return repr("{}".join(bytecode.messages[operand]).split("\n")[0])
            case "dtype":
                return dtypes.BY_CODE[operand].name
        return str(operand)

    lines = []
    for pc, instruction in decode(bytecode.code).items():
        if pc in starts:
            constants = bytecode.routines[starts[pc]].constants
            lines += [f"  {show(Routine, starts[pc])}"] * (len(starts) > 1)
        operands = ", ".join(map(show, instruction.opcode.operands.values(), instruction.operands))
        places = [origin for origin in origins.get(pc, ()) if origin]
        lines.append(f"{pc:6}  {instruction.opcode.name:13}{operands}{'  # ' + places[-1] if places else ''}")
    return "\n".join(lines)
