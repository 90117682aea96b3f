"""The bytecode verifier. In a program that passes:

- the code is a sequence of whole instructions, every jump lands on one, and none runs off the end;
- every register, kernel, message and dtype that an operand names exists, and no constant is written;
- a reference register is read only where it holds, on every path, the kind of object that the instruction needs;
- kernels, messages and the caller get as many operands as they take.

Sizes and offsets are the compiler's word, as the kernels' code is: the verifier finds damage, not malice.
"""

import math

from dynvm.bytecode import opcodes
from dynvm.bytecode.opcodes import Instruction
from dynvm.bytecode.program import Program
from dynvm.ir import dtypes
from dynvm.ir.messages import MAX_VALUES


def verify_program(program: Program) -> None:
    """Raise `ValueError` on the first fault."""
    instructions = opcodes.decode(program.bytecode.code)
    start = ("storage", *(spec.kind for spec in program.inputs))
    _require(program.bytecode.ref_kinds[: len(start)] == start, "the first registers do not fit the inputs")
    _require(len(program.bytecode.constants) <= program.bytecode.int_count < 1 << 31, "the registers are miscounted")
    for spec in program.inputs + program.outputs:
        _require(spec.dtype in dtypes.BY_NAME, f"{spec.dtype!r} is no dtype")
        if spec.default:
            offset, shape = spec.default
            end = offset + math.prod(shape) * dtypes.BY_NAME[spec.dtype].itemsize
            _require(0 <= offset <= end <= len(program.weights), "a default lies outside the weights")
    limits = {
        "int": range(program.bytecode.int_count),
        "ref": range(len(program.bytecode.ref_kinds)),
        "label": instructions,
        "kernel": range(len(program.kernels)),
        "message": range(len(program.bytecode.messages)),
        "dtype": dtypes.BY_CODE,
        "number": range(1 << 31),
    }
    for pc, instruction in instructions.items():
        for kind, operand in instruction.flat():
            if operand not in limits[kind.space]:
                raise ValueError(f"the instruction at {pc} names {kind.space} {operand}, which does not exist")
            if kind is opcodes.IntOut and operand < len(program.bytecode.constants):
                raise ValueError(f"the instruction at {pc} writes a constant")
            if kind.space == "ref" and not program.bytecode.ref_kinds[operand].startswith(kind.holds):
                raise ValueError(f"the instruction at {pc} needs a {' or '.join(kind.holds)} in s{operand}")
        if not _counts_fit(instruction, program):
            raise ValueError(f"the operands of the instruction at {pc} do not fit together")
    _check_flow(instructions, len(start))


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _counts_fit(instruction: Instruction, program: Program) -> bool:
    operands, kinds = instruction.operands, program.bytecode.ref_kinds
    match instruction.opcode:
        case opcodes.INVOKE:
            kernel = program.kernels[operands[0]]
            return (len(operands[1]), len(operands[2])) == (2 * kernel.buffers, kernel.sizes)
        case opcodes.CHECK:
            return len(operands[2]) == len(program.bytecode.messages[operands[1]]) - 1 <= MAX_VALUES
        case opcodes.RETURN:
            return len(operands[0]) == len(program.outputs)
        case opcodes.SHARE:
            return kinds[operands[0]] == kinds[operands[1]]
        case opcodes.ITEM:
            return kinds[operands[1]] == f"list of {kinds[operands[0]]}"
        case opcodes.INSERT:
            return kinds[operands[0]] == f"list of {kinds[operands[2]]}"
    return True


def _check_flow(instructions: dict[int, Instruction], given: int) -> None:
    """Follow every path with the set of reference registers that are surely full, as bits."""
    _require(bool(instructions), "there is no code")
    positions = list(instructions)
    following = dict(zip(positions, positions[1:] + [-1]))
    full, pending = {0: (1 << given) - 1}, {0}
    while pending:
        pending.remove(pc := min(pending))
        instruction = instructions[pc]
        after = before = full[pc]
        successors = [following[pc]] if instruction.opcode.falls_through else []
        for kind, operand in instruction.flat():
            if kind.space == "label":
                successors.append(operand)
            elif kind.space == "ref" and kind.access == "write":
                after |= 1 << operand
            elif kind.space == "ref":
                if not before >> operand & 1:
                    raise ValueError(f"the instruction at {pc} may find s{operand} empty")
                after &= ~((kind.access == "clear") << operand)
        for successor in successors:
            _require(successor >= 0, "the code runs off its end")
            merged = after & full.get(successor, after)
            if merged != full.get(successor):
                full[successor] = merged
                pending.add(successor)
