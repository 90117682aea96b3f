"""A PTX kernel to the LLVM function that `scheduler` expects, and the instructions that direct its control flow."""

import attrs

# These modules fill the table of instructions.
from dynvm.gpu.emulator import copies, floats, halves, integers, matrices, movement, synchronisation  # noqa: F401
from dynvm.gpu.emulator.builder import Value, constant
from dynvm.gpu.emulator.errors import PtxError
from dynvm.gpu.emulator.memory import POISON
from dynvm.gpu.emulator.ptx import Function, Instruction, Module, Operand, Variable
from dynvm.gpu.emulator.state import Fault, Site, fields
from dynvm.gpu.emulator.thread import FRAME, KEPT, Scope, Thread, instruction, round_up, rule_for


@attrs.frozen
class Kernel:
    name: str
    source: str  # LLVM IR that defines `@kernel`
    parameter_sizes: tuple[int, ...]
    globals: tuple[Variable, ...]  # their addresses follow the parameters
    helpers: dict[str, str]  # LLVM IR for each function that it calls, beyond the checks
    target: int  # 80 for `sm_80`
    least_threads: int
    most_threads: int
    frame_size: int
    local_size: int
    shared: dict[str, tuple[int, int]]  # the address and size of each variable
    dynamic_shared: Variable | None
    stops: dict[int, str]  # a description of each point at which a thread can stop
    sites: tuple[Site, ...]


def translate(module: Module, kernel: Function) -> Kernel:
    t = Thread(module, kernel)
    parameters = {}
    for index, parameter in enumerate(kernel.parameters):
        if parameter.size > 8:
            raise PtxError(f"kernel {kernel.name}: the emulator takes no parameter of over 8 bytes")
        t.prologue.append(f"%argument{index} = getelementptr i64, ptr %arguments, i64 {index}")
        parameters[parameter.name] = Value("ptr", f"%argument{index}"), parameter.size
    try:
        _inline(t, kernel, parameters)
    except PtxError as error:
        raise PtxError(f"kernel {kernel.name}, PTX line {t.line}: {error}") from None
    for register in t.registers:
        if register.is_kept and t.stops:
            t.keep(register.pointer, max(1, Value(register.type, "").bits // 8))
        else:
            t.prologue.append(f"{register.pointer.name} = alloca {register.type}")
    kept_from = round_up(t.local_size, 16)
    resumptions = " ".join(f"i32 {point}, label %{label}" for point, (label, _) in t.stops.items())
    source = [
        f"define i32 @kernel(ptr %state, {FRAME}, i32 %point) nounwind {{",
        fields("arguments"),
        f"{KEPT.name} = getelementptr i8, {FRAME}, i64 {kept_from}",
        *t.prologue,
        f"switch i32 %point, label %start [{resumptions}]",
        "start:",
        f"call void @llvm.memset.p0.i64({FRAME}, i8 {POISON}, i64 {t.local_size}, i1 false)",
        f"store i64 0, {t.copies}" if t.copies else "",
        *t.lines,
        "ret i32 0\n}",
        *t.declarations.values(),
    ]
    return Kernel(
        name=kernel.name,
        source="\n".join(source),
        parameter_sizes=tuple(parameter.size for parameter in kernel.parameters),
        globals=tuple(t.globals.values()),
        helpers=t.helpers,
        target=module.target,
        least_threads=kernel.least_threads,
        most_threads=kernel.most_threads,
        frame_size=round_up(kept_from + t.kept_size, 16),
        local_size=t.local_size,
        shared=t.shared,
        dynamic_shared=max(t.dynamic_shared, key=lambda variable: variable.alignment, default=None),
        stops={point: description for point, (_, description) in t.stops.items()},
        sites=tuple(t.sites),
    )


def _inline(t: Thread, function: Function, parameters: dict[str, tuple[Value, int]]) -> None:
    if any(scope.function is function for scope in t.scopes):
        raise PtxError("the emulator does not know recursion")
    scope = Scope(function, t.label(), parameters)
    for item in function.body:
        if isinstance(item, str):
            if item in scope.labels:
                raise PtxError(f"there are two labels `{item}`")
            scope.labels[item] = t.label()
    t.scopes.append(scope)
    for item in function.body:
        if isinstance(item, str):
            t.enter(scope.labels[item])
            t.stretch += 1
        else:
            _translate(t, item)
    t.enter(t.scopes.pop().exit)
    t.stretch += 1


def _translate(t: Thread, item: Instruction) -> None:
    t.line, t.is_guarded = item.line, bool(item.guard)
    try:
        rule = rule_for(item.opcode, t.module.target)
        if item.guard:
            with t.only_if(t.read(item.guard, "pred")):
                rule(t, *item.operands)
        else:
            rule(t, *item.operands)
    except PtxError as error:
        raise PtxError(f"`{item.opcode}`: {error}") from None
    except (TypeError, ValueError) as error:  # a rule's signature says which operands it takes
        raise PtxError(f"`{item.opcode}`: its operands do not fit") from error


@instruction("bra(.uni)?")
def branch(t: Thread, label: Operand) -> None:
    t.leave(f"br label %{t.target(label)}")


@instruction("brx.idx(.uni)?")
def branch_by_index(t: Thread, index: Operand, table: str) -> None:
    if table not in t.scope.function.jump_tables:
        raise PtxError(f"`{table}` is not a list of branch targets")
    labels, beyond = t.scope.function.jump_tables[table], t.label()
    cases = " ".join(f"i32 {i}, label %{t.target(label)}" for i, label in enumerate(labels))
    t.do(f"switch {t.read(index, 'u32')}, label %{beyond} [{cases}]\n{beyond}:")
    trap(t)


@instruction("call(.uni)?")
def call(t: Thread, *operands: Operand) -> None:
    results, name, arguments, *_ = (*operands, ()) if isinstance(operands[0], tuple) else ((), *operands, ())
    if not isinstance(name, str) or name not in t.module.functions:
        raise PtxError(f"the module does not define `{name}`")
    if not isinstance(results, tuple) or not isinstance(arguments, tuple):
        raise PtxError("expected a list of parameters")
    callee = t.module.functions[name]
    pairs = zip([*callee.results, *callee.parameters], results + arguments, strict=True)
    _inline(t, callee, {formal.name: t.parameter(actual) for formal, actual in pairs})


@instruction("ret(.uni)?")
def return_(t: Thread) -> None:
    t.leave(f"br label %{t.scope.exit}")


@instruction("exit")
def exit_(t: Thread) -> None:
    t.leave("ret i32 0")


@instruction("trap")
def trap(t: Thread) -> None:
    t.fault(Fault.TRAP, constant("i64", 0), unless=constant("i1", 0))
