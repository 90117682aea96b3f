"""The bytecode verifier. In a program that passes:

- each routine is a sequence of whole instructions, every jump lands on one of them, and none runs off its end;
- every register, routine, kernel, message and dtype that an operand names exists, and no constant is written;
- a reference register is read only where it holds, on every path, the kind of object that the instruction needs;
- kernels, messages and the caller get as many operands as they take.

That takes on trust the kind of what comes out of a list or through a call, which the handlers check as they use it.
Sizes, offsets and dtypes are the compiler's word, as the kernels' code is: the verifier finds damage, not malice.
"""

import math
from typing import Any

from dynvm.bytecode import opcodes
from dynvm.bytecode.opcodes import Instruction
from dynvm.bytecode.program import Entry, Program, Routine, Spec, register_kind
from dynvm.ir import dtypes, objects
from dynvm.ir.messages import MAX_VALUES


def verify_program(program: Program) -> None:
    """Raise `ValueError` on the first fault."""
    bytecode = program.bytecode
    instructions, spans = opcodes.decode(bytecode.code), bytecode.spans()
    _require(bool(instructions and program.entries), "there is no code")
    _require(spans[0].start == 0 and all(s and s.start in instructions for s in spans), "a routine starts amiss")
    for entry in program.entries:
        _check_entry(entry, program)
    entered, ordered = {entry.routine for entry in program.entries}, iter(instructions.items())
    for number, (routine, span) in enumerate(zip(bytecode.routines, spans)):
        own = {}
        for pc, instruction in ordered:
            own[pc] = instruction
            if pc + len(instruction.encode()) == span.stop:
                break
        _check_routine(routine, own, program, number in entered)


def _check_entry(entry: Entry, program: Program) -> None:
    _require(entry.routine in range(len(program.bytecode.routines)), "an entry has no routine")
    routine, given = program.bytecode.routines[entry.routine], tuple(register_kind(s.type) for s in entry.inputs)
    _require(routine.ref_kinds[1 : routine.params + 1] == given, "the first registers do not fit the inputs")
    _require(routine.results == len(entry.outputs), "the results do not fit the outputs")
    kinds = objects.reachable((spec.type for spec in entry.inputs + entry.outputs), program.records)
    _require(all(isinstance(kind, objects.ObjectType) for kind in kinds), "an input or output has no type")
    for spec in entry.inputs:
        if spec.default:
            offset, shape = spec.default
            end = offset + math.prod(shape) * dtypes.BY_NAME[spec.dtype or "int64"].itemsize
            _require(0 <= offset <= end <= len(program.weights), "a default lies outside the weights")
    _require(len(set(entry.vocabulary)) == len(entry.vocabulary), "a string has two codes")
    _require(all(_fits_its_map(spec, is_output=False) for spec in entry.inputs), "a map does not fit its tensor")
    _require(all(_fits_its_map(spec, is_output=True) for spec in entry.outputs), "a map does not fit its tensor")
    _check_state(entry)


def _check_state(entry: Entry) -> None:
    inputs, outputs = ({spec.name: spec for spec in side} for side in (entry.inputs, entry.outputs))
    counts = len({each.input for each in entry.state}), len({each.output for each in entry.state})
    _require(counts == (len(entry.state),) * 2, "a state is listed twice")
    for each in entry.state:
        past, present = inputs.get(each.input), outputs.get(each.output)
        if not past or not present or not all(isinstance(spec.type, objects.BoxType) for spec in (past, present)):
            raise ValueError("a state is not a tensor that goes in and comes out")
        _require(past.dtype == present.dtype, "a state changes its dtype")
        _require(
            each.axis is None or each.axis in range(len(past.shape or ())), "a state grows along no axis of its own"
        )
        if each.placeholder is not None:
            has_sizes = all(size is None or (type(size) is int and 0 <= size < 1 << 63) for size in each.placeholder)
            _require(has_sizes and len(each.placeholder) == len(past.shape or ()), "a placeholder has the wrong shape")


def _fits_its_map(spec: Spec, is_output: bool) -> bool:
    """A map that is fed is a vector, and the maps that are returned are the rows of a matrix of float32."""
    if spec.map is None:
        return True
    keys = spec.map.keys
    key_class = {"int64": int, "string": str}.get(spec.map.key_dtype)
    if key_class is None or any(type(key) is not key_class for key in keys or ()) or spec.map.is_sequence != is_output:
        return False
    if not isinstance(spec.type, objects.BoxType) or not spec.type.extents:
        return False
    if is_output:
        return spec.type.dtype is dtypes.float32 and keys is not None and spec.type.extents[1:] == (len(keys),)
    return keys is None or spec.type.extents == (len(set(keys)),) == (len(keys),)


def _check_routine(routine: Routine, instructions: dict[int, Instruction], program: Program, is_entry: bool) -> None:
    kinds, routines = routine.ref_kinds, program.bytecode.routines
    counted = len(routine.constants) <= routine.int_count < 1 << 31 and 0 <= routine.params < len(kinds)
    _require(counted and kinds[0] == "storage", "the registers are miscounted")
    limits: dict[str, Any] = {
        "int": range(routine.int_count),
        "ref": range(len(kinds)),
        "label": instructions,
        "routine": range(len(routines)),
        "kernel": range(len(program.kernels)),
        "message": range(len(program.bytecode.messages)),
        "dtype": dtypes.BY_CODE,
        "number": range(1 << 31),
    }
    for pc, instruction in instructions.items():
        for kind, operand in instruction.flat():
            if operand not in limits[kind.space]:
                raise ValueError(f"the instruction at {pc} names {kind.space} {operand}, which does not exist")
            if kind is opcodes.IntOut and operand < len(routine.constants):
                raise ValueError(f"the instruction at {pc} writes a constant")
            if kind.space == "ref" and kinds[operand] not in kind.holds:
                raise ValueError(f"the instruction at {pc} needs a {' or '.join(kind.holds)} in s{operand}")
            if kind.space == "ref" and kind.access != "read" and operand == 0:
                raise ValueError(f"the instruction at {pc} replaces the weights")
        if not _counts_fit(instruction, routine, program) or (is_entry and instruction.opcode is opcodes.TAIL_CALL):
            raise ValueError(f"the operands of the instruction at {pc} do not fit together")
    _check_flow(instructions, routine.params + 1)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _counts_fit(instruction: Instruction, routine: Routine, program: Program) -> bool:
    operands, kinds = instruction.operands, routine.ref_kinds
    match instruction.opcode:
        case opcodes.INVOKE:
            kernel = program.kernels[operands[0]]
            return (len(operands[1]), len(operands[2])) == (2 * kernel.buffers, kernel.sizes)
        case opcodes.MATMUL:
            return (len(operands[0]), len(operands[3])) == (2 * 3, 4)
        case opcodes.GROW:
            return len(operands[4]) == 6
        case opcodes.SETTING:
            return operands[1] in opcodes.SETTINGS
        case opcodes.CHECK:
            return len(operands[2]) == len(program.bytecode.messages[operands[1]]) - 1 <= MAX_VALUES
        case opcodes.RETURN:
            return len(operands[0]) == routine.results
        case opcodes.SHARE:
            return kinds[operands[0]] == kinds[operands[1]]
        case opcodes.MAKE_CLOSURE:
            return program.bytecode.routines[operands[1]].ref_kinds[1:2] == ("closure",)
    return True


def _check_flow(instructions: dict[int, Instruction], given: int) -> None:
    """Follow every path with the set of reference registers that are surely full, as bits."""
    positions = list(instructions)
    following = dict(zip(positions, positions[1:] + [-1]))
    full, pending = {positions[0]: (1 << given) - 1}, {positions[0]}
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
