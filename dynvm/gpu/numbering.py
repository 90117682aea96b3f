"""Value numbering: expressions that are sure to have the same value get the same number."""

import itertools
from collections import Counter
from collections.abc import Hashable

from dynvm.ir import loops
from dynvm.ir.exprs import Const, Expr, Op, Var, walk


class Numbering:
    """Only arithmetic on constants and immutable variables has a number. It is fixed wherever those are in scope."""

    def __init__(self, body: loops.Body) -> None:
        self._fresh = itertools.count()
        self._by_form: dict[Hashable, int] = {}
        self._numbers: dict[Expr, int | None] = {}
        self._uses = Counter[int | None]()  # The parts of a value that is used again are not counted again.
        for stmt in loops.statements(body):
            for _ in walk(stmt.operands, self._is_new):
                pass

    def _is_new(self, node: Expr) -> bool:
        self._uses[number := self.of(node)] += 1
        return number is None or self._uses[number] == 1

    def recurs(self, node: Expr) -> bool:
        return (number := self.of(node)) is not None and self._uses[number] > 1

    def of(self, root: Expr) -> int | None:
        for node in walk([root], lambda node: node not in self._numbers):
            self._numbers[node] = self._number(node)
        return self._numbers[root]

    def _number(self, node: Expr) -> int | None:
        if isinstance(node, Var):
            return None if node.mutable else next(self._fresh)
        operands = [self._numbers[arg] for arg in node.args]
        if not isinstance(node, Const | Op) or None in operands:
            return None
        form = node.name if isinstance(node, Op) else repr(node.value), node.dtype, *operands
        return self._by_form.setdefault(form, next(self._fresh))
