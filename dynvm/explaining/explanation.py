"""Gathers what there is to say about one entry."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

import attrs

from dynvm.bytecode import opcodes
from dynvm.bytecode.analysis import Analysis, Count, Outcome, Variable, analysis_of
from dynvm.bytecode.executable import Executable, program_of
from dynvm.bytecode.program import Program, Spec
from dynvm.bytecode.requirements import as_text, as_words, requirements_of
from dynvm.errors import InputError
from dynvm.explaining.findings import Constraint, DataSize, Findings, Named, Port, RunTimeCheck, Synchronisation
from dynvm.explaining.sizing import bound_memory
from dynvm.explaining.text import render
from dynvm.ir.objects import BoxType
from dynvm.vm.machine import thread_count


@attrs.frozen(repr=False)
class Explanation(Findings):
    """`str()` gives it as text."""

    def text(self, rows: int | None = 12) -> str:
        """With each list folded after that many `rows`, or whole for None."""
        return render(self, rows)

    def to_json(self) -> str:
        return json.dumps(attrs.asdict(self), indent=2)

    def __repr__(self) -> str:
        return self.text()


def explain_entry(
    executable: Executable,
    name: str | None,
    sizes: Mapping[str, int] | None,
    feed: Mapping[str, object] | None,
    threads: int | None,
) -> Explanation:
    name = next(iter(executable.entries)) if name is None else name
    if not isinstance(name, str) or name not in executable.entries:
        known = ", ".join(map(repr, executable.entries))
        raise InputError(f"there is no entry {name!r}\n  hint: the entries are {known}")
    program = program_of(executable)
    entry = executable.entries[name]
    found = analysis_of(program, name)
    needs = requirements_of(found)
    places = defaultdict(list)
    for each in found.variables:
        places[needs.symbols[each.name].name].append(_place(each))

    def shown(text: str | None) -> int | str:
        size = "?" if text is None else needs.simplified(text)
        return size if isinstance(size, int | str) else as_text(size)

    def input_shape(spec: Spec) -> tuple[int | str, ...] | None:
        own = {each.axis: needs.symbols[each.name].name for each in found.variables if each.input == spec.name}
        return spec.shape and tuple(own.get(axis, size) for axis, size in enumerate(spec.shape))

    indices = defaultdict(list)
    for index in found.indices:
        size, which = needs.simplified(index.size), "each element" if index.whole else "each element that is used"
        indices[f"{as_text(-size)} <= {which} of {index.input} < {as_text(size)}"].append(index.origin)
    checks = [
        RunTimeCheck(each.message, each.origin, each.holds and as_words(needs.simplified(each.holds)), False)
        for each in found.checks
    ]
    decided: list[Count | Outcome] = [*(count for count in found.counts if count.is_size), *found.outcomes]
    return Explanation(
        name,
        program.target,
        tuple(_port(spec, input_shape(spec)) for spec in entry.inputs),
        tuple(
            _port(spec, spec.shape if shape is None else tuple(map(shown, shape)))
            for spec, shape in zip(entry.outputs, found.outputs)
        ),
        tuple(Named(size, tuple(where)) for size, where in places.items()),
        tuple(Constraint(row.text, row.origins) for row in needs.rows),
        tuple(Constraint(text, tuple(dict.fromkeys(nodes))) for text, nodes in indices.items()),
        tuple(dict.fromkeys(DataSize(c.name, c.origin, c.bound and str(shown(c.bound))) for c in decided)),
        tuple(dict.fromkeys([*checks, *_kernel_checks(program, found)])),
        tuple(_synchronisations(program, found)),
        bound_memory(executable, entry, found, sizes, feed, thread_count(threads)),
    )


def _place(variable: Variable) -> str:
    if variable.axis is not None:
        return f"axis {variable.axis} of {variable.input}"
    return (
        f"the length of {variable.input}"
        if variable.element is None
        else f"element {variable.element} of {variable.input}"
    )


def _port(spec: Spec, shape: tuple[int | str, ...] | None) -> Port:
    spec = spec.replace(shape=shape) if isinstance(spec.type, BoxType) else spec
    return Port(spec.name, spec.dtype, spec.shape, str(spec))


def _kernel_checks(program: Program, found: Analysis) -> Iterator[RunTimeCheck]:
    origins, spans = dict(program.bytecode.origins), program.bytecode.spans()
    for pc, instruction in opcodes.decode(program.bytecode.code).items():
        if instruction.opcode is opcodes.INVOKE and any(pc in spans[number] for number in found.routines):
            kernel = program.kernels[instruction.operands[0]]
            for member, (pieces, culprit) in itertools.product(range(kernel.members), kernel.messages):
                node = kernel.blamed(origins.get(pc, ()), member, culprit)
                yield RunTimeCheck("?".join(pieces).split("\n")[0], node, None, True)


def _synchronisations(program: Program, found: Analysis) -> Iterator[Synchronisation]:
    if program.target == "cpu":
        return
    code, own = opcodes.decode(program.bytecode.code), program.bytecode.spans()[found.routines[0]]
    # The first side of a branch ends with the jump over the second.
    before = dict(zip(list(code)[1:], code.values()))
    sides = [(branch.pc, code[branch.pc].operands[1]) for branch in found.branches if branch.pc in own]
    branches = [range(pc, before[otherwise].operands[0]) for pc, otherwise in sides]
    for wait in found.waits:
        circumstances = {
            "only if that input is on the GPU": wait.of_input,
            "only if the bounds are large or there is a memory_limit": wait.only_if_large,
            "in each call of a function": wait.pc not in own,
            "in each trip of a loop": any(loop.pc <= wait.pc < loop.end for loop in found.loops),
            "in one side of a branch": any(wait.pc in branch for branch in branches),
        }
        when = [text for text, holds in circumstances.items() if holds]
        yield Synchronisation(wait.origin, wait.names, ", ".join(when) or "once")
    yield Synchronisation(None, (), "once")
