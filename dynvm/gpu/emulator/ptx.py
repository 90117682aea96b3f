"""PTX text to data. Scopes are resolved here: within a function, one name means one thing."""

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


@attrs.define
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    most_threads: int = 1024
    registers: dict[str, str] = attrs.Factory(dict)  # their types
    variables: dict[str, Variable] = attrs.Factory(dict)
    jump_tables: dict[str, list[str]] = attrs.Factory(dict)
    body: list[Instruction | str] = attrs.Factory(list)  # a string is a label


@attrs.frozen
class Module:
    functions: dict[str, Function]
    variables: dict[str, Variable]


_NAME = r"[\w$%]+"
_IGNORED = re.compile(r"//.*|/\*(?s:.*?)\*/|^[ \t]*\.(?:version|target|address_size|loc|file|pragma)\b.*", re.M)
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_HEADER = re.compile(
    rf"\s*{_LINKAGE}\.(entry|func)\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?([^{{;]*)([{{;])",
)
_STATEMENT = re.compile(rf"\s*(?:([{{}}])|({_NAME}):(?!:)|([^;]+);)")
_VARIABLE = re.compile(
    rf"\s*{_LINKAGE}\.(global|const|shared|local|param)\s+(?:\.align\s+(\d+)\s+)?\.([bsuf](?:8|16|32|64))\s+"
    rf"(?:\.ptr\s+(?:\.global\s+)?\.align\s+\d+\s+)?({_NAME})(?:\[(\d+)\])?\s*(?:=\s*\{{?([^{{}}]*)\}}?)?\s*"
)
_REGISTERS = re.compile(r"\.reg\s+\.(pred|[bsuf](?:8|16|32|64))\s+(.*)", re.S)
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_OPERAND = re.compile(r"[{(][^})]*[})]|[^,]+")
_ADDRESS = re.compile(rf"\[({_NAME})(?:\+?(-?\w+))?\]")


def parse(text: str) -> Module:
    text = _IGNORED.sub(lambda found: "\n" * found[0].count("\n"), text).rstrip()
    module, at = Module({}, {}), 0
    while at < len(text):
        if header := _HEADER.match(text, at):
            kind, results, name, parameters, directives, ending = header.groups()
            function = Function(name, kind == "entry", _variables(parameters), _variables(results))
            if limit := re.search(r"\.(?:maxntid|reqntid)\s+(\d+)", directives):
                function.most_threads = int(limit[1])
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
    return Variable(name, space, size, int(alignment or width), initial)


class _Body:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.scopes: list[dict[str, str]] = [{}]

    def read(self, text: str, at: int) -> int:
        """Fill in the function from the text after its opening brace, and say where it ends."""
        line, counted = 1, 0
        while self.scopes:
            if not (found := _STATEMENT.match(text, at)):
                raise _unreadable(text[at:] or "the end")
            (brace, label, statement), at = found.groups(), found.end()
            if brace == "{":
                self.scopes.append({})
            elif brace == "}":
                self.scopes.pop()
            elif label:
                self.function.body.append(label)
            elif statement[0] == ".":
                self._directive(statement)
            else:
                line, counted = line + text.count("\n", counted, found.start(3)), found.start(3)
                self._instruction(statement, line)
        return at

    def _directive(self, text: str) -> None:
        function = self.function
        if registers := _REGISTERS.fullmatch(text):
            for part in registers[2].split(","):
                name, _, count = part.strip().rstrip(">").partition("<")
                for each in [f"{name}{i}" for i in range(int(count))] if count.isdigit() else [name]:
                    function.registers[self._declare(each)] = registers[1]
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
        self.function.body.append(Instruction(opcode, operands, guard and self._name(guard), line))

    def _operand(self, text: str) -> Operand:
        if address := _ADDRESS.fullmatch(text):
            return Address(self._name(address[1]), literal(address[2] or "0", "s64"))
        if text[0] in "{(" or "|" in text:
            return tuple(self._name(part) for part in re.findall(r"[^{}(),|]+", text))
        return self._name(text)
