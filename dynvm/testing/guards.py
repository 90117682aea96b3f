"""Checks inside branches, as conditions on the inputs: each must hold wherever the inputs' sizes lead to it."""

from collections.abc import Iterator

from dynvm.bytecode import opcodes
from dynvm.bytecode.analysis import Analysis
from dynvm.bytecode.program import Bytecode
from dynvm.testing.solving import names_in


def guarded_conditions(analysis: Analysis, bytecode: Bytecode, routine: int) -> Iterator[str]:
    """Those in a loop, or behind a branch on data, are left out: they may never run."""
    code, variables = opcodes.decode(bytecode.code), {each.name for each in analysis.variables}
    before = dict(zip(list(code)[1:], code.values()))
    own = bytecode.spans()[routine]
    # Each stretch of code that may be skipped, with the condition for that if the variables decide it.
    skips: list[tuple[range, str | None]] = [(range(loop.pc, loop.end), None) for loop in analysis.loops]
    for branch in analysis.branches:
        if branch.pc in own:
            known, otherwise = branch.condition and names_in(branch.condition) <= variables, code[branch.pc].operands[1]
            last = before[otherwise]
            end = last.operands[0] if last.opcode is opcodes.JUMP else own.stop
            skips.append((range(branch.pc, otherwise), f"(({branch.condition}) == 0)" if known else None))
            skips.append((range(otherwise, end), f"(1 - (({branch.condition}) == 0))" if known else None))
    for check in analysis.checks:
        if check.holds and check.pc in own and names_in(check.holds) <= variables:
            ways = [way for stretch, way in skips if check.pc in stretch]
            if ways and all(ways):
                yield f"max({', '.join(filter(None, ways))}, {check.holds})"
