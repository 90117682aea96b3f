"""Scheduled loops for people to read: with an index for each axis, and sizes as they are written."""

from __future__ import annotations

from collections import Counter

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Const, DataIndex, Expr, ExternCall, Guard, Load, Op, Var, as_expr, cast, var_of, walk
from dynvm.ir.indexing import ravel
from dynvm.ir.loop_text import INFIX, Printer, bare
from dynvm.ir.sizes import Shape, SizeExpr, Symbol

_SHORT = 40  # a shared expression that prints longer than this gets a name


class Subscript(Expr):
    """An index with one entry for each axis. It can only be printed."""

    __slots__ = ()

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Subscript(int64, args)


def subscript(index: Shape) -> Expr:
    return Subscript(int64, tuple(map(as_expr, index)))


def stored_at(pointer: Var, shape: Shape, whole: bool, origin: Shape = ()) -> KernelTensor:
    """The tensor that `pointer` holds, from the index `origin` on. If it is only for printing, indices stay `whole`."""

    def position(index: Shape) -> Expr:
        index = tuple(at - first for at, first in zip(index, origin)) if origin else index
        return subscript(index) if whole else cast(ravel(index, shape), int64)

    def write(index: Shape, value: Expr) -> loops.Stmt:
        return loops.Store(pointer, position(index), value)

    return KernelTensor(shape, pointer.dtype.target, lambda *index: Load(pointer, position(index)), write)


def format_loops(params: list[tuple[Var, Expr]], body: loops.Body) -> str:
    """A function of buffers, each given with its shape."""
    printer = _Printer()
    declared = [f"{printer.name(var)}: {var.dtype.target}[{printer.operands([shape], '')[0]}]" for var, shape in params]
    printer.block(f"def main({', '.join(declared)})", body, "")
    return "\n".join(printer.lines)


class _Printer(Printer):
    def statement(self, stmt: loops.Stmt, indent: str) -> None:
        match stmt:
            case loops.If(Const(value=True), then):
                for inner in then:
                    self.statement(inner, indent)
            case loops.For(var, extent, body, kind):
                call = {"serial": "range", "block": "blocks", "thread": "threads"}.get(kind, kind)
                (count,), outer, self.names = self.operands([extent], indent), self.names, self.names.nested()
                self.block(f"for {self.name(var)} in {call}({count})", body, indent)
                self.names = outer
            case loops.Let(_, ExternCall(callee="barrier")):
                self.lines.append(f"{indent}barrier()")
            case loops.Allocate(var, shape, shared):
                listed = self.operands([shape], indent)[0] if shape.args else ""
                call = "shared" if shared else "allocate"
                self.lines.append(f"{indent}{self.name(var)} = {call}([{listed}], {var.dtype.target})")
            case _:
                super().statement(stmt, indent)

    def operands(self, roots: list[Expr], indent: str) -> list[str]:
        nodes, texts = list(walk(roots, lambda node: node.size is None)), dict[Expr, str]()
        uses = Counter(id(arg) for node in nodes for arg in node.args)

        def text(node: Expr, is_bare: bool = False) -> str:
            if node.size is not None:
                return self.size(node.size, indent, is_bare)
            return bare(node, texts[node]) if is_bare else texts[node]

        for node in nodes:
            if isinstance(node, Subscript):
                texts[node] = ", ".join(text(arg, True) for arg in node.args) or "()"
            elif isinstance(node, Guard):
                fails = isinstance(node.args[0], Const)
                texts[node] = "fail()" if fails else f"({text(node.args[1])} if {text(node.args[0])} else fail())"
            elif isinstance(node, Load):
                texts[node] = f"{text(node.args[0])}[{text(node.args[1])}]"
            elif isinstance(node, Op) and node.name == "neg":
                texts[node] = f"-{text(node.args[0])}"
            elif isinstance(node, Op) and node.name not in INFIX:
                called = node.dtype if node.name == "cast" else node.name
                texts[node] = f"{called}({', '.join(text(arg, True) for arg in node.args)})"
            else:
                texts[node] = self.expr(node, list(map(text, node.args)))
            if uses[id(node)] > 1 and len(texts[node]) > _SHORT and not isinstance(node, Subscript):
                self.lines.append(f"{indent}{(name := self.names(object(), 't'))} = {text(node, True)}")
                texts[node] = name
        return [text(root, True) for root in roots]

    def size(self, size: SizeExpr, indent: str, is_bare: bool) -> str:
        def name(symbol: Symbol) -> str:
            if isinstance(symbol, DataIndex):
                return f"({self.operands([symbol.value], indent)[0]})"
            return self.name(var_of(symbol))

        text = sizes.format_size(size, name)
        if isinstance(size, sizes.Polynomial):
            return text if is_bare else f"({text})"
        return text[1:-1] if is_bare and text.startswith("(") else text
