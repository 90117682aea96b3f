"""Compares loop IR by its structure. Its nodes themselves are compared by identity."""

from collections.abc import Iterable

import attrs

from dynvm.ir import loops
from dynvm.ir.exprs import Expr, Var, walk
from dynvm.system import cache


def fingerprint(params: Iterable[Var], body: loops.Body) -> str:
    """The same for two pieces of code only if they are the same but for the names of their variables."""
    numbers: dict[Expr, int] = {}
    lines: list[str] = []

    def shown(field: object) -> str:
        """An expression is shown as its number, after a line for each of its nodes that has none yet."""
        if not isinstance(field, Expr):
            return repr(field)
        for node in walk([field], lambda node: node not in numbers):
            details = [shown(detail) for detail in _details(node)]
            operands = [numbers[arg] for arg in node.args]
            numbers[node] = len(numbers)
            lines.append(f"{type(node).__name__} {node.dtype} {details} {operands}")
        return f"%{numbers[field]}"

    lines.append(str([shown(param) for param in params]))
    for stmt in loops.statements(body):
        # The statements of a nested body follow, so its length is enough to tell where it ends.
        fields = [len(field) if isinstance(field, tuple) else field for field in attrs.astuple(stmt, recurse=False)]
        lines.append(f"{type(stmt).__name__} {[shown(field) for field in fields]}")
    return cache.digest(repr(lines))


def _details(node: Expr) -> list[object]:
    """What a subclass adds to `Expr`. Taking it from the slots means that a new kind of node cannot be left out."""
    if isinstance(node, Var):
        return [node.mutable]
    subclasses = type(node).__mro__[: type(node).__mro__.index(Expr)]
    return [getattr(node, slot) for subclass in subclasses for slot in vars(subclass)["__slots__"]]
