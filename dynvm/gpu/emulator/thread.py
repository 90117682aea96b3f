"""What a PTX instruction can refer to while its kernel becomes an LLVM function, and the table of instructions.

A thread's frame holds its local memory, and then whatever must outlast a stop at a barrier or an exchange.
"""

import functools
import re
from collections.abc import Callable

import attrs

from dynvm.gpu.emulator import checks
from dynvm.gpu.emulator.builder import Builder, Value, constant, llvm_type
from dynvm.gpu.emulator.errors import PtxError
from dynvm.gpu.emulator.ptx import Address, Function, Module, Operand, Variable, literal
from dynvm.gpu.emulator.state import MOST_SHARED, WARP, Access, Fault, Site, State

STATE, FRAME, KEPT = Value("ptr", "%state"), Value("ptr", "%frame"), Value("ptr", "%kept")

_GEOMETRY = {"%tid": ("thread", 0), "%ntid": ("threads", 1), "%ctaid": ("block", 0), "%nctaid": ("blocks", 1)}

Rule = Callable[..., None]
_RULES: list[tuple[re.Pattern[str], Rule, int]] = []


def instruction(pattern: str, since: int = 0) -> Callable[[Rule], Rule]:
    """Translate the opcodes that match `pattern` in full, so that an unknown modifier is refused and not ignored.

    A dot in it is a plain dot. The rule gets the thread, the operands, and each named group without its leading dot.
    `since` is the first target that has the instruction, such as 80 for `sm_80`.
    """

    def register(rule: Rule) -> Rule:
        _RULES.append((re.compile(pattern.replace(".", r"\.")), rule, since))
        return rule

    return register


@functools.cache
def rule_for(opcode: str, target: int) -> Rule:
    for pattern, rule, since in _RULES:
        if found := pattern.fullmatch(opcode):
            if target < since:
                raise PtxError(f"it needs sm_{since}, but the module's target is sm_{target}")
            return functools.partial(rule, **{key: text.lstrip(".") for key, text in found.groupdict("").items()})
    raise PtxError("the emulator does not know this instruction")


@attrs.define
class Register:
    type: str
    pointer: Value
    stretch: int  # the straight run of code in which it first appears
    is_kept: bool  # whether its value may outlast that run


@attrs.frozen
class Scope:
    """One call of a function. Calls are inlined, so a thread can stop inside one."""

    function: Function
    exit: str
    parameters: dict[str, tuple[Value, int]]  # where each is, and its size
    registers: dict[str, Register] = attrs.Factory(dict)
    labels: dict[str, str] = attrs.Factory(dict)
    local_addresses: dict[str, int] = attrs.Factory(dict)


class Thread(Builder):
    def __init__(self, module: Module, kernel: Function) -> None:
        super().__init__()
        self.module = module
        self.prologue: list[str] = []
        self.scopes: list[Scope] = []
        self.registers: list[Register] = []
        self.stops: dict[int, tuple[str, str]] = {}  # the label of each point, and its description
        self.sites = [Site(line=0)]
        self.helpers: dict[str, str] = {}  # LLVM IR for the functions that this kernel needs, and most do not
        self.dynamic_shared: list[Variable] = []  # all at one address
        self.copies: Value | None = None  # where the thread keeps track of its asynchronous copies
        self.shared: dict[str, tuple[int, int]] = {}  # the address and size of each variable
        self.globals: dict[str, Variable] = {}
        self.local_size = self.kept_size = 0
        self.line = self.stretch = 0
        self.is_guarded = False
        self.carry = self._new_register("i1", is_kept=True)
        self._parameter_count = len(kernel.parameters)

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def field(self, name: str, index: Value | None = None) -> Value:
        """A pointer to a field of the state, or to one of its 32-bit elements."""
        pointer = self.offset(STATE, getattr(State, name).offset)
        return self.let("ptr", f"getelementptr i32, {pointer}, {index}") if index else pointer

    def lane(self) -> Value:
        return self.op("and", self.load("i32", self.field("thread")), WARP - 1)

    def read(self, operand: Operand, kind: str) -> Value:
        """The operand as the PTX type `kind`. Of a wider register, that is the low bits."""
        if not isinstance(operand, str):
            raise PtxError("expected a register or a literal")
        if operand[0] == "!":
            return self.op("xor", self.read(operand[1:], "pred"), 1)
        type = llvm_type(kind)
        if operand in self.scope.function.registers:
            register = self._register(operand, is_read=True)
            value = self.let(register.type, f"load {register.type}, {register.pointer}")
        elif operand[0] in "-0123456789":
            value = constant(f"i{Value(type, '').bits}", literal(operand, kind))
        else:
            value = self._named(operand)
        return self.reinterpret(value, type)

    def reads(self, kind: str, *operands: Operand) -> list[Value]:
        return [self.read(operand, kind) for operand in operands]

    def write(self, operand: Operand, value: Value, signed: bool = False) -> None:
        if operand == "_":
            return
        if not isinstance(operand, str) or operand not in self.scope.function.registers:
            raise PtxError(f"`{operand}` is not a register")
        register = self._register(operand, is_read=self.is_guarded)
        self.do(f"store {self.reinterpret(value, register.type, signed)}, {register.pointer}")

    def pointer(self, operand: Operand, space: str, access: Access, size: int) -> Value:
        """Where the host keeps the `size` bytes at an address, once the access has passed its checks."""
        if space == "param" and isinstance(operand, Address):
            start, length = self.parameter(operand.base)
            if operand.offset + size > length:
                raise PtxError(f"the access is outside {operand.base}")
            return self.offset(start, operand.offset)
        return self.checked(self.address(operand), space, access, size, self.site(access, size))

    def address(self, operand: Operand) -> Value:
        if not isinstance(operand, Address):
            raise PtxError("expected an address")
        address = self.op("add", self.read(operand.base, "u64"), operand.offset)
        if self.scope.function.registers.get(operand.base, "").endswith("32"):
            return self.op("and", address, 2**32 - 1)
        return address

    def checked(self, address: Value, space: str, access: Access, size: int, site: Value) -> Value:
        if size not in checks.SIZES:
            raise PtxError(f"no access has {size} bytes")
        check = checks.name({"const": "global", "": "generic"}.get(space, space), access, size)
        return self.call("ptr", check, STATE, address, site)

    def site(self, access: Access = Access.READ, size: int = 0, is_matrix_row: bool = False) -> Value:
        self.sites.append(Site(self.line, access, size, is_matrix_row))
        return constant("i32", len(self.sites) - 1)

    def parameter(self, name: str) -> tuple[Value, int]:
        if name not in self.scope.parameters:
            variable = self.scope.function.variables.get(name)
            if variable is None or variable.space != "param":
                raise PtxError(f"`{name}` is not a parameter")
            pointer = Value("ptr", f"%parameter{len(self.prologue)}")
            self.keep(pointer, variable.size)
            self.scope.parameters[name] = pointer, variable.size
        return self.scope.parameters[name]

    def keep(self, pointer: Value, size: int) -> None:
        """Define `pointer` as a place in the frame."""
        start = round_up(self.kept_size, min(size, 8))
        self.prologue.append(f"{pointer.name} = getelementptr i8, {KEPT}, i64 {start}")
        self.kept_size = start + size

    def target(self, name: object) -> str:
        if not isinstance(name, str) or name not in self.scope.labels:
            raise PtxError(f"`{name}` is not a label")
        return self.scope.labels[name]

    def stop(self, what: str, in_warp: bool) -> None:
        """Hand over to the scheduler, and go on from here when it says so."""
        point = (len(self.stops) + 1) * (-1 if in_warp else 1)
        label = self.label()
        self.stops[point] = label, f"the {what} on PTX line {self.line}"
        self.do(f"ret i32 {point}\n{label}:")
        self.stretch += 1

    def fault(self, fault: Fault, detail: Value, unless: Value, size: int = 0) -> None:
        good, bad = self.label(), self.label()
        self.do(f"br {unless}, label %{good}, label %{bad}\n{bad}:")
        where = [self.site(), constant("i32", size)]
        self.call("void", "fault", STATE, constant("i32", fault), self.resize(detail, 64), *where)
        self.do(f"unreachable\n{good}:")

    def _new_register(self, type: str, is_kept: bool) -> Register:
        self.registers.append(Register(type, Value("ptr", f"%r{len(self.registers)}"), self.stretch, is_kept))
        return self.registers[-1]

    def _register(self, name: str, is_read: bool) -> Register:
        if name not in self.scope.registers:
            self.scope.registers[name] = self._new_register(llvm_type(self.scope.function.registers[name]), is_read)
        register = self.scope.registers[name]
        register.is_kept |= register.stretch != self.stretch
        return register

    def _named(self, name: str) -> Value:
        """A special register, or the address of a variable in its own space."""
        stem, _, axis = name.partition(".")
        if stem in _GEOMETRY and axis in ("x", "y", "z"):
            field, otherwise = _GEOMETRY[stem]
            return self.load("i32", self.field(field)) if axis == "x" else constant("i32", otherwise)
        if name == "%laneid":
            return self.lane()
        if name == "WARP_SZ":
            return constant("i32", WARP)
        variable = self.scope.function.variables.get(name) or self.module.variables.get(name)
        if variable is None or variable.space == "param":
            raise PtxError(f"`{name}` is unknown")
        if variable.is_dynamic:
            if variable not in self.dynamic_shared:
                self.dynamic_shared.append(variable)
            return self.load("i32", self.field("dynamic_shared"))
        if variable.space == "shared":
            return constant("i64", self._shared_address(variable))
        if variable.space == "local":
            if name not in self.scope.local_addresses:
                self.scope.local_addresses[name] = start = round_up(self.local_size, variable.alignment)
                self.local_size = start + variable.size
            return constant("i64", self.scope.local_addresses[name])
        self.globals[variable.name] = variable
        index = self._parameter_count + list(self.globals).index(variable.name)
        return self.load("i64", self.offset(Value("ptr", "%arguments"), 8 * index))

    def _shared_address(self, variable: Variable) -> int:
        if variable.name not in self.shared:
            self.shared[variable.name] = next_shared_address(self.shared, variable), variable.size
            if sum(size for _, size in self.shared.values()) > MOST_SHARED:
                raise PtxError(f"a kernel may have at most {MOST_SHARED} bytes of shared memory")
        return self.shared[variable.name][0]


def next_shared_address(placed: dict[str, tuple[int, int]], variable: Variable) -> int:
    """Where a shared variable goes, given the address and size of those before it."""
    end = max((start + size for start, size in placed.values()), default=0)
    # A gap between variables makes an overrun of one a fault, and not a use of the next.
    gap = max([256, variable.size, *(size for _, size in placed.values())]) if placed else 0
    # It is aligned no better than it asks to be, since a GPU promises no more.
    return round_up(end + gap, 2 * variable.alignment) + variable.alignment


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
