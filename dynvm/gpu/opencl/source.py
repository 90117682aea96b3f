"""Writes a GPU kernel of the loop IR as OpenCL C 1.2.

Whoever builds it defines `GROUP`, the size of a work-group, as any number up to the kernel's threads. Each work-item
then runs several threads in turns, and a name that lives across a barrier has a value for each turn.

Every name that comes from the IR ends in an underscore, as no keyword, function or macro does. Integers wrap, so their
arithmetic is unsigned, and floats round after each operation.
"""

import math
from collections import Counter

from dynvm.gpu.opencl.lockstep import in_lockstep
from dynvm.gpu.writer import C_FUNCTIONS, INFIX, Source, Syntax, Writer, launch_of
from dynvm.ir import loops
from dynvm.ir.dtypes import DType, bool_, float64, int64, stored_as
from dynvm.ir.exprs import Const, Expr, ExternCall, Op, Var

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_WRAPPING = ("add", "sub", "mul", "raw_shl")


def opencl_source(kernel: loops.Procedure) -> Source:
    ahead, grid, between, team, threads = launch_of(kernel)
    body = in_lockstep((*ahead, *between, *team.body), team.var, threads)
    writer, params, located = _Writer(team.var, _carried(body), threads), [], []
    for param in kernel.params:
        name = writer.declared[param] = writer.fresh(param.name)
        if param.dtype.kind == "pointer":
            kind = writer.type(param.dtype)
            params += [f"__global char *{name}buffer", f"long {name}offset"]
            located.append(f"    {kind}{name} = ({kind})({name}buffer + {name}offset);")
        else:
            params.append(f"long {name}")
    writer.line(f"{writer.name(grid.var)} = first + get_group_id(0)")
    writer.block(body)
    passing = [f"    for (int turn = 0; turn < TURNS; turn++) {flag} = true;" for flag in writer.flags]
    lines = [
        *(f"#pragma OPENCL EXTENSION {name} : enable" for name in sorted(writer.extensions)),
        "#pragma OPENCL FP_CONTRACT OFF",
        *[f"// private bytes in a work-group: {writer.kept_bytes}"] * bool(writer.kept_bytes),
        "__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))",
        f"void {kernel.name}({', '.join([*params, '__global long *status', 'long site', 'long first'])}) {{",
        f"    enum {{ TURNS = ({threads} + GROUP - 1) / GROUP }};",
        *located,
        *writer.declarations,
        *passing,
        *writer.lines,
        "}\n",
    ]
    return Source("\n".join(lines), writer.messages)


_NAMING = loops.Let, loops.Assign, loops.Allocate, loops.For  # the statements that have a `var`


def _carried(body: loops.Body) -> set[Var]:
    """The names that a thread loop binds, and that are also used outside it."""
    teams = [stmt for stmt in loops.statements(body) if isinstance(stmt, loops.For) and stmt.kind == "thread"]
    inside = {each for team in teams for each in loops.statements(team.body)}
    outside = [stmt for stmt in loops.statements(body) if stmt not in inside]
    uses = Counter(operand for stmt in outside for operand in stmt.operands)
    for team in teams:
        named = (each.var for each in loops.statements(team.body) if isinstance(each, _NAMING))
        uses.update({*named, *loops.variables_read(team.body)})
    return {var for team in teams for var in loops.variables_bound(team.body) if uses[var] > 1}


class _Writer(Writer):
    syntax = Syntax(
        when="if ({}) {{",
        unless="if (!{}) {{",
        otherwise="else {",
        forever="for (;;) {",
        close="}",
        nothing="",
        end=";",
        barrier="if (GROUP > 1) barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
        claims_status="atomic_cmpxchg((volatile __global int *)status, 0, (int)site) == 0",
    )

    def __init__(self, thread: Var, carried: set[Var], threads: int) -> None:
        super().__init__()
        self.carried, self.threads = carried, threads
        self.declared: dict[Var, str] = {thread: "thread"}
        self.shared: set[Expr] = set()
        self.flags: list[str] = []
        self.extensions: set[str] = set()
        self.kept_bytes = 0  # of the scratch that all the threads keep across barriers
        self.turn = "0"

    def type(self, dtype: DType) -> str:
        if dtype.kind == "pointer":  # to a buffer, since scratch keeps its own name
            return f"__global {self.type(stored_as(dtype.target))} *"
        if dtype is float64:
            self.extensions.add("cl_khr_fp64")
        if dtype.is_integer:
            return "u" * (dtype.kind == "uint") + _INTEGERS[dtype.bits]
        return "bool" if dtype is bool_ else "double" if dtype is float64 else "float"

    def fresh(self, hint: str) -> str:
        return self.names(object(), hint) + "_"

    def declare(self, var: Var, dtype: DType, space: str = "", extent: str = "") -> None:
        if var not in self.declared:
            self.declared[var] = name = self.fresh(var.name)
            self.declarations.append(
                f"    {space}{self.type(dtype)} {name}{'[TURNS]' * (var in self.carried)}{extent};"
            )

    def name(self, var: Var) -> str:
        self.declare(var, var.dtype)
        return self.declared[var] + f"[{self.turn}]" * (var in self.carried)

    def variable(self, dtype: DType, hint: str) -> str:
        return self.name(Var(hint, dtype))

    def flag(self) -> str:
        self.carried.add(var := Var("passed", bool_))
        self.flags.append(self.name(var))
        return self.flags[-1]

    def allocate(self, var: Var, count: int, element: DType, shared: bool) -> None:
        if shared:
            self.shared.add(var)
            self.carried.discard(var)
        elif var in self.carried and var not in self.declared:
            self.kept_bytes += self.threads * count * element.itemsize
        self.declare(var, element, "__local " * shared, f"[{count}]")

    def statement(self, stmt: loops.Stmt) -> None:
        if not isinstance(stmt, loops.For) or stmt.kind != "thread":
            return super().statement(stmt)
        self.turn = "turn"
        with self.nested("for (int turn = 0; turn < TURNS; turn++) {"):
            self.line("const long thread = turn * GROUP + get_local_id(0)")
            self.line(f"if (TURNS * GROUP > {self.threads} && thread >= {self.threads}) break")
            self.block(stmt.body)
        self.turn = "0"

    def counting(self, var: Var, extent: Expr) -> str:
        name, count = self.name(var), self.value(extent)
        count = count if isinstance(extent, Const) else self.temporary(count, int64, "count")
        return f"for ({name} = 0; {name} < {count}; {name}++) {{"

    def literal(self, value: Const) -> str:
        number, dtype, kind = value.value, value.dtype, self.type(value.dtype)
        if dtype is bool_:
            return str(bool(number)).lower()
        if dtype.is_float and not math.isfinite(number):
            return f"(({kind}){'NAN' if number != number else '-INFINITY' if number < 0 else 'INFINITY'})"
        if number == int64.lowest and dtype is int64:
            return "LONG_MIN"
        suffix = {"float": "f", "double": "", "long": "L", "ulong": "UL", "uint": "U"}.get(kind)
        text = f"({kind}){number}" if suffix is None else f"{number!r}{suffix}"
        return text if text[0].isdigit() else f"({text})"

    def converted(self, text: str, dtype: DType) -> str:
        return f"(({self.type(dtype)}){text})"

    def operation(self, node: Op, args: list[str]) -> str:
        name, dtype, operand = node.name, node.dtype, node.args[0].dtype
        if name in ("cast", "raw_cast"):
            return f"({args[0]} != 0)" if dtype is bool_ else self.converted(args[0], dtype)
        if name == "bitcast":
            return f"as_{self.type(dtype)}({args[0]})"
        if (operand.is_float and name in C_FUNCTIONS) or name in ("popcount", "clz"):
            return f"{C_FUNCTIONS.get(name, name)}({', '.join(args)})"
        wraps = dtype.is_integer and name in (*_WRAPPING, "neg")
        first = f"({'ulong' if dtype.bits == 64 else 'uint'}){args[0]}" if wraps else args[0]
        if name == "select":
            text = "({} ? {} : {})".format(*args)
        elif name in ("neg", "not"):
            text = f"({'-' if name == 'neg' else '!' if dtype is bool_ else '~'}{first})"
        else:
            text = f"({first} {INFIX.get(name) or INFIX[name.removeprefix('raw_')]} {args[1]})"
        return self.converted(text, dtype) if wraps or (dtype.is_integer and dtype.bits < 32) else text

    def call(self, node: ExternCall, args: list[str]) -> str:
        """An atomic operation. OpenCL has them for integers, so floats go by their bits."""
        pointer, dtype, kind = node.args[0], node.dtype, self.type(node.dtype)
        word, prefix = ("ulong", "atom") if dtype.bits == 64 else ("uint", "atomic")
        if dtype.bits == 64:
            self.extensions.add("cl_khr_int64_base_atomics")
        element = self.element(pointer, args[1])
        place = f"(volatile {'__local' if pointer in self.shared else '__global'} {word} *)&{element}"

        def atomic(name: str, *operands: str) -> str:
            return f"as_{kind}({prefix}_{name}({', '.join([place, *(f'as_{word}({each})' for each in operands)])}))"

        if node.callee == "atomic_swap_if" or not dtype.is_float:
            return self.temporary(atomic("add" if node.callee == "atomic_add" else "cmpxchg", *args[2:]), dtype)
        seen, old = self.temporary(element, dtype, "seen"), self.variable(dtype, "old")
        with self.nested(self.syntax.forever):
            self.line(f"{old} = {seen}")
            self.line(f"{seen} = {atomic('cmpxchg', old, f'{old} + {args[2]}')}")
            self.line(f"if (as_{word}({seen}) == as_{word}({old})) break")
        return old
