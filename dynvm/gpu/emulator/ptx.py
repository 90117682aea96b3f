"""PTX text to data. Scopes are resolved here: within a function, one name means one thing."""

import math
import re
import struct

import attrs

from dynvm.gpu.emulator.errors import PtxError


@attrs.frozen
class Address:
    base: str
    offset: int


# A string is a name or a literal; a tuple is a vector, the arguments of a call, or the two results in `a|b`.
Operand = str | Address | tuple[str, ...]


@attrs.frozen
class Instruction:
    opcode: str  # with its modifiers: "ld.global.f32"
    operands: tuple[Operand, ...]
    guard: str | None
    line: int


@attrs.frozen
class Variable:
    name: str
    space: str
    size: int
    alignment: int
    initial: bytes  # zeros follow
    is_dynamic: bool  # whether it is the shared memory whose size the launch gives


@attrs.define
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    most_threads: int = 1024
    least_threads: int = 1
    registers: dict[str, str] = attrs.Factory(dict)  # their types
    variables: dict[str, Variable] = attrs.Factory(dict)
    jump_tables: dict[str, list[str]] = attrs.Factory(dict)
    body: list[Instruction | str] = attrs.Factory(list)  # a string is a label


@attrs.frozen
class Module:
    target: int  # 80 for `sm_80`
    functions: dict[str, Function]
    variables: dict[str, Variable]


_NAME = r"[\w$%]+"
_OLDEST_TARGET = 75
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_TARGET = re.compile(r"\.target\s+sm_(\d+)")
_IGNORED = re.compile(
    r"\.(?:version|target|address_size)\s+[\w.]+(?:,\s*\w+)*|\.pragma\b[^;]*;|\.section\b[^}]*\}"
    r"|^[ \t]*\.(?:loc|file)\b.*",
    re.M,
)
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_HEADER = re.compile(
    rf"\s*{_LINKAGE}\.(entry|func)\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?([^{{;]*)([{{;])",
)
_STATEMENT = re.compile(rf"\s*(?:([{{}}])|({_NAME}):(?!:)|([^;]+);)")
_VARIABLE = re.compile(
    rf"\s*{_LINKAGE}\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?\.([bsuf](?:8|16|32|64))\s+"
    rf"(?:\.ptr\s+(?:\.global\s+)?\.align\s+\d+\s+)?({_NAME})(?:\[(\d*)\])?\s*(?:=\s*\{{?([^{{}}]*)\}}?)?\s*"
)
_REGISTERS = re.compile(r"\.reg\s*\.(pred|f16x2|[bsuf](?:8|16|32|64))\s+(.*)", re.S)
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_OPERAND = re.compile(r"[{(][^})]*[})]|[^,]+")
_ADDRESS = re.compile(rf"\[({_NAME})(?:\+?(-?\w+))?\]")


def parse(text: str) -> Module:
    text = _without(_COMMENT, text)
    target = _TARGET.search(text)
    text = _without(_IGNORED, text).rstrip()
    module, at = Module(int(target[1]) if target else _OLDEST_TARGET, {}, {}), 0
    while at < len(text):
        if header := _HEADER.match(text, at):
            kind, results, name, parameters, directives, ending = header.groups()
            function = Function(name, kind == "entry", _variables(parameters), _variables(results))
            for bound, extents in re.findall(r"\.(maxntid|reqntid)\s+(\d+(?:\s*,\s*\d+)*)", directives):
                function.most_threads = math.prod(map(int, extents.split(",")))
                if bound == "reqntid":
                    function.least_threads = function.most_threads
            at = header.end()
            if ending == "{":
                at = _Body(function).read(text, at)
                module.functions[name] = function
        elif (statement := _STATEMENT.match(text, at)) and statement[3]:
            variable = _variable(statement[3])
            module.variables[variable.name] = variable
            at = statement.end()
        else:
            raise _unreadable(text[at:])
    return module


def literal(text: str, kind: str) -> int:
    """The bits of a literal, as a value of the PTX type `kind`."""
    bits = 1 if kind == "pred" else int(kind[1:])
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            raw = bytes.fromhex(text[2:])
            if 8 * len(raw) == bits:
                return int.from_bytes(raw)
            (value,) = struct.unpack(">f" if len(raw) == 4 else ">d", raw)
        elif kind[0] == "f":
            value = float(text)
        else:
            return int(text.rstrip("U"), 0) % (1 << bits)
        return int.from_bytes(struct.pack({"f32": ">f", "f64": ">d"}[kind], value))
    except (ValueError, KeyError, struct.error):
        raise PtxError(f"`{text}` is neither a register nor a .{kind} literal") from None


def _without(pattern: re.Pattern[str], text: str) -> str:
    """The lines keep their numbers."""
    return pattern.sub(lambda found: "\n" * found[0].count("\n"), text)


def _unreadable(text: str) -> PtxError:
    return PtxError(f"cannot read the PTX at `{' '.join(text[:200].split())[:80]}`")


def _variables(text: str | None) -> list[Variable]:
    return [_variable(part) for part in (text or "").split(",") if part.strip()]


def _variable(text: str) -> Variable:
    if not (found := _VARIABLE.fullmatch(text)):
        raise _unreadable(text)
    space, alignment, kind, name, count, values = found.groups()
    width = int(kind[1:]) // 8
    initial = b"".join(literal(v.strip(), kind).to_bytes(width, "little") for v in values.split(",")) if values else b""
    size = width * int(count or 1)
    if len(initial) > size:
        raise PtxError(f"{name} has more initial values than elements")
    if count == "" and space != "shared":
        raise PtxError(f"{name} has no size")
    return Variable(name, space, size, int(alignment or width), initial, is_dynamic=count == "")


class _Body:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.scopes: list[dict[str, str]] = [{}]
        self.starts: list[int] = []  # where each inner scope begins in the body

    def read(self, text: str, at: int) -> int:
        """Fill in the function from the text after its opening brace, and say where it ends."""
        line, counted = 1, 0
        while self.scopes:
            if not (found := _STATEMENT.match(text, at)):
                raise _unreadable(text[at:] or "the end")
            (brace, label, statement), at = found.groups(), found.end()
            if brace == "{":
                self.scopes.append({})
                self.starts.append(len(self.function.body))
            elif brace == "}":
                self.scopes.pop()
                if self.starts:
                    self._hide_labels(self.starts.pop())
            elif label:
                self.function.body.append(label)
            elif statement[0] == ".":
                self._directive(statement)
            else:
                line, counted = line + text.count("\n", counted, found.start(3)), found.start(3)
                self._instruction(statement, line)
        return at

    def _hide_labels(self, start: int) -> None:
        """Rename the labels of the scope that has just ended, since each copy of inline assembly has the same ones."""
        body = self.function.body
        renamed: dict[Operand, str] = {item: f"{item}#{start}" for item in body[start:] if isinstance(item, str)}
        for index, item in enumerate(body[start:] if renamed else [], start):
            if isinstance(item, str):
                body[index] = renamed[item]
            else:
                body[index] = attrs.evolve(item, operands=tuple(renamed.get(each, each) for each in item.operands))

    def _directive(self, text: str) -> None:
        function = self.function
        if registers := _REGISTERS.fullmatch(text):
            for part in registers[2].split(","):
                name, _, count = part.strip().rstrip(">").partition("<")
                for each in [f"{name}{i}" for i in range(int(count))] if count.isdigit() else [name]:
                    function.registers[self._declare(each)] = "b32" if registers[1] == "f16x2" else registers[1]
        elif text.startswith(".branchtargets") and function.body and isinstance(label := function.body.pop(), str):
            function.jump_tables[label] = text.replace(",", " ").split()[1:]
        else:
            variable = _variable(text)
            function.variables[self._declare(variable.name)] = variable

    def _declare(self, name: str) -> str:
        if len(self.scopes) == 1:
            return name
        self.scopes[-1][name] = f"{name}#{len(self.function.registers) + len(self.function.variables)}"
        return self.scopes[-1][name]

    def _name(self, text: str) -> str:
        if text.startswith("!"):
            return "!" + self._name(text[1:])
        for scope in reversed(self.scopes):
            if text in scope:
                return scope[text]
        return text

    def _instruction(self, text: str, line: int) -> None:
        if not (found := _INSTRUCTION.fullmatch(text)):
            raise _unreadable(text)
        guard, opcode, rest = found.groups()
        operands = tuple(map(self._operand, _OPERAND.findall("".join(rest.split()))))
        opcode = opcode.replace(".shared::cta", ".shared")  # which is the same thing
        self.function.body.append(Instruction(opcode, operands, guard and self._name(guard), line))

    def _operand(self, text: str) -> Operand:
        if address := _ADDRESS.fullmatch(text):
            return Address(self._name(address[1]), literal(address[2] or "0", "s64"))
        if text[0] in "{(" or "|" in text:
            return tuple(self._name(part) for part in re.findall(r"[^{}(),|]+", text))
        return self._name(text)
