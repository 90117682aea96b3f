"""Malformed bytecode is refused on loading, though its checksums are right."""

import functools

import pytest

import dynvm
from dynvm.bytecode import opcodes as op
from dynvm.bytecode.disassembler import disassemble
from dynvm.bytecode.executable import program_of
from dynvm.bytecode.opcodes import Instruction
from dynvm.bytecode.program import Bytecode
from tests.support import assert_same, model, noise

KINDS = ("storage", "tensor", "tensor", "list", "list", "integer", "closure", "storage")
WEIGHTS, INPUT, SPARE, LIST, OTHER_LIST, INTEGER, CLOSURE, STORAGE = range(len(KINDS))
ZERO, VARIABLE = range(2)


def words(opcode, *operands):
    return Instruction(opcode, operands).encode()


@functools.cache
def negation():
    return program_of(dynvm.compile(model("g (float[n] x) => (float[n] y) { y = Neg(x) }")))


def program_with(code):
    registers = {"constants": (0,), "int_count": 2, "ref_kinds": KINDS}
    routine = negation().bytecode.routines[0].replace(**registers)
    bytecode = Bytecode(tuple(code), (routine,), messages=(("is ", ""),), origins=())
    return negation().replace(bytecode=bytecode)


RETURN = words(op.RETURN, (INPUT,))
MAYBE_FILL = words(op.JUMP_UNLESS, VARIABLE, 6) + words(op.SHARE, SPARE, INPUT)


def test_well_formed_bytecode_loads_runs_and_reads_as_text(tmp_path):
    program = program_with(words(op.SIZE, VARIABLE, INPUT, 0) + words(op.CHECK, VARIABLE, 0, (ZERO,)) + RETURN)
    dynvm.Executable(program).save(tmp_path / "good.dvm")
    assert_same(dynvm.VirtualMachine(dynvm.load(tmp_path / "good.dvm"))(noise(3)), noise(3))
    lines = [" ".join(line.split()) for line in disassemble(program).split("\n")]
    assert lines == ["0 size r1, s1, 0", "4 check r1, 'is {}', [0]", "9 return [s1]"]


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ([], "there is no code"),
        ([0x7FFF], "opcode 0x7fff at 0 is unknown"),
        (RETURN[:-1], "at 0 is cut short"),
        ([op.RETURN.number, -1], "at 0 is cut short"),
        (words(op.MOVE, VARIABLE, ZERO), "runs off its end"),
        (words(op.JUMP, 3) + RETURN, "names label 3"),
        (words(op.MOVE, VARIABLE, 2) + RETURN, "names int 2"),
        (words(op.MOVE, VARIABLE, -1) + RETURN, "names int -1"),
        (words(op.MOVE, ZERO, VARIABLE) + RETURN, "writes a constant"),
        (words(op.RETURN, (8,)), "names ref 8"),
        (words(op.RETURN, (WEIGHTS,)), "needs a tensor.* in s0"),
        (words(op.RETURN, (INPUT, INPUT)), "do not fit together"),
        (words(op.SHARE, SPARE, WEIGHTS) + RETURN, "do not fit together"),
        (words(op.INVOKE, 1, (), ()) + RETURN, "names kernel 1"),
        (words(op.INVOKE, 0, (WEIGHTS, ZERO), ()) + RETURN, "do not fit together"),
        (words(op.CHECK, ZERO, 0, ()) + RETURN, "do not fit together"),
        (words(op.READ, VARIABLE, WEIGHTS, ZERO, 999) + RETURN, "names dtype 999"),
        (words(op.RELEASE, WEIGHTS) + RETURN, "replaces the weights"),
        (words(op.CALL, (SPARE,), INPUT, ()) + RETURN, "needs a closure in s1"),
        (words(op.RELEASE, INPUT) + RETURN, "may find s1 empty"),
        (MAYBE_FILL + words(op.RETURN, (SPARE,)), "may find s2 empty"),
        (words(op.RELEASE, INPUT) + words(op.JUMP, 0), "at 0 may find s1 empty"),
    ],
)
def test_malformed_bytecode_is_refused(tmp_path, code, fault):
    dynvm.Executable(program_with(code)).save(tmp_path / "bad.dvm")
    with pytest.raises(dynvm.FileError, match=f"bad.dvm is damaged: .*{fault}"):
        dynvm.load(tmp_path / "bad.dvm")


def mistaken(thing, register):
    """Puts `thing` in a list, and takes it out into a register of another kind."""
    return words(op.MAKE_LIST, LIST, (thing,)) + words(op.ITEM, register, LIST, ZERO)


EMPTY = words(op.MAKE_LIST, OTHER_LIST, ())
RECORD = words(op.MAKE_RECORD, OTHER_LIST, 1 << 30, ())
MISUSES = {
    "locate a list": EMPTY + mistaken(OTHER_LIST, SPARE) + words(op.LOCATE, STORAGE, VARIABLE, SPARE),
    "size of a list": EMPTY + mistaken(OTHER_LIST, SPARE) + words(op.SIZE, VARIABLE, SPARE, 0),
    "call a record": RECORD + mistaken(OTHER_LIST, CLOSURE) + words(op.CALL, (SPARE,), CLOSURE, ()),
    "length of a tensor": mistaken(INPUT, OTHER_LIST) + words(op.LENGTH, VARIABLE, OTHER_LIST),
    "tag of a tensor": mistaken(INPUT, OTHER_LIST) + words(op.TAG, VARIABLE, OTHER_LIST),
    "item of a tensor": mistaken(INPUT, OTHER_LIST) + words(op.ITEM, SPARE, OTHER_LIST, ZERO),
    "insert in a tensor": mistaken(INPUT, OTHER_LIST) + words(op.INSERT, OTHER_LIST, ZERO, INPUT),
    "unwrap a tensor": mistaken(INPUT, INTEGER) + words(op.UNWRAP, VARIABLE, INTEGER),
    "call a tensor": mistaken(INPUT, CLOSURE) + words(op.CALL, (SPARE,), CLOSURE, ()),
    "call a list": EMPTY + mistaken(OTHER_LIST, CLOSURE) + words(op.CALL, (SPARE,), CLOSURE, ()),
    "item past the end": EMPTY + words(op.ITEM, SPARE, OTHER_LIST, ZERO),
    "remove past the end": EMPTY + words(op.REMOVE, OTHER_LIST, ZERO),
    "insert past the end": EMPTY + words(op.SIZE, VARIABLE, INPUT, 0) + words(op.INSERT, OTHER_LIST, VARIABLE, INPUT),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_what_the_verifier_cannot_see_fails_the_run(tmp_path, misuse):
    dynvm.Executable(program_with(MISUSES[misuse] + RETURN)).save(tmp_path / "bad.dvm")
    vm = dynvm.VirtualMachine(dynvm.load(tmp_path / "bad.dvm"))
    with pytest.raises(dynvm.FileError, match="the executable is damaged"):
        vm(noise(3))


@pytest.mark.parametrize("row", op.OPCODES.values(), ids=lambda row: row.name)
def test_every_instruction_decodes_as_it_was_encoded(row):
    kinds = enumerate(row.operands.values())
    operands = tuple(tuple(range(2 * len(kind.group))) if isinstance(kind, op.Many) else k for k, kind in kinds)
    code = words(row, *operands)
    assert op.decode(code * 2) == dict.fromkeys((0, len(code)), Instruction(row, operands))
