"""The loop IR as text that reads like Python."""

from collections import Counter

from dynvm.ir import loops
from dynvm.ir.exprs import Address, Choose, Const, Expr, ExternCall, Guard, Load, Op, Var, walk
from dynvm.ir.names import Names

INFIX = {
    **{"add": "+", "offset": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
_SHORT = 24  # a shared expression that prints longer than this gets a name
_LONGEST_SETTLED = 80  # unless it is a size of up to this length that has been printed before


def format_procedure(procedure: loops.Procedure) -> str:
    printer = Printer()
    params = ", ".join(f"{printer.name(param)}: {param.dtype}" for param in procedure.params)
    printer.block(f"def {procedure.name}({params})", procedure.body, "")
    return "\n".join(printer.lines)


class Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names = Names()
        self._settled: dict[Expr, str] = {}  # the texts of variables and sizes, which every statement can reuse

    def name(self, var: Var) -> str:
        return self.names(var, var.name)

    def block(self, header: str, body: loops.Body, indent: str) -> None:
        self.lines.append(f"{indent}{header}:")
        for stmt in body:
            self.statement(stmt, indent + "    ")
        if not body:
            self.lines.append(f"{indent}    pass")

    def statement(self, stmt: loops.Stmt, indent: str) -> None:
        args = self.operands(stmt.operands, indent)
        match stmt:
            case loops.For(var, _, body, kind):
                call = f"{'range' if kind == 'serial' else kind}({', cost='.join(args)})"
                return self.block(f"for {self.name(var)} in {call}", body, indent)
            case loops.Forever(body):
                return self.block("while True", body, indent)
            case loops.If(_, then, otherwise):
                self.block(f"if {args[0]}", then, indent)
                return self.block("else", otherwise, indent) if otherwise else None
            case loops.Let(var) | loops.Assign(var):
                line = f"{self.name(var)} = {args[0]}"
            case loops.Allocate(var):
                line = f"{self.name(var)} = allocate({args[0]}, {var.dtype.target})"
            case loops.Store():
                line = "{}[{}] = {}".format(*args)
            case _:
                line = " ".join([type(stmt).__name__.lower(), *args])
        self.lines.append(indent + line)

    def operands(self, roots: list[Expr], indent: str) -> list[str]:
        settled = self._settled
        nodes = list(walk(roots, lambda node: node not in settled))
        uses = Counter([arg for node in nodes for arg in node.args])
        texts: dict[Expr, str] = {}
        has_names = False
        for node in nodes:
            text = self.expr(node, [texts.get(arg) or settled[arg] for arg in node.args])
            if len(text) > _SHORT and uses[node] > 1 and node.args:
                has_names = True
                name = self.names(object(), "shared")
                self.lines.append(f"{indent}{name} = {bare(node, text)}")
                text = name
            texts[node] = text
            if not node.args or (node.size is not None and not has_names and len(text) <= _LONGEST_SETTLED):
                settled[node] = text
        return [bare(root, texts.get(root) or settled[root]) for root in roots]

    def expr(self, node: Expr, args: list[str]) -> str:
        if isinstance(node, Op) and node.name in INFIX:
            return f"({args[0]} {INFIX[node.name]} {args[1]})"
        plain = [bare(arg, text) for arg, text in zip(node.args, args)]
        match node:
            case Const():
                return str(node.dtype.numpy.type(node.value)) if node.dtype.is_float else str(node.value)
            case Var():
                return self.name(node)
            case Address():
                return f"&{node.name}"
            case Load():
                return f"{args[0]}[{plain[1]}]"
            case Choose():
                return f"({args[1]} if {args[0]} else {args[2]})"
            case Guard():
                return f"guard({plain[0]}, {plain[1]}, {'{}'.join(node.pieces)!r})"
            case Op():
                name = {"cast": str(node.dtype), "bitcast": f"bits_as_{node.dtype}"}.get(node.name, node.name)
                return f"{name}({', '.join(plain)})"
        assert isinstance(node, ExternCall)
        return f"{node.callee or 'call'}({', '.join(plain)})"


def bare(node: Expr, text: str) -> str:
    bracketed = isinstance(node, Choose) or (isinstance(node, Op) and node.name in INFIX)
    return text[1:-1] if bracketed and text.startswith("(") else text
