"""Rewrites loop IR by local rules."""

from collections.abc import Callable, Sequence

import attrs

from dynvm.ir import loops
from dynvm.ir.exprs import Expr, walk


def rewritten(
    body: loops.Body,
    *,
    expression: Callable[[Expr], Expr] = lambda node: node,
    statement: Callable[[loops.Stmt], Sequence[loops.Stmt]] = lambda stmt: [stmt],
) -> loops.Body:
    """`body` with a rule applied to each expression and each statement. A rule sees operands and bodies rewritten."""
    done: dict[Expr, Expr] = {}

    def rewrite_expression(root: Expr) -> Expr:
        for node in walk([root], lambda node: node not in done):
            args = tuple(done[arg] for arg in node.args)
            is_unchanged = all(new is old for new, old in zip(args, node.args))
            done[node] = expression(node if is_unchanged else node.with_args(args))
        return done[root]

    def rewrite_field(field: object) -> object:
        if isinstance(field, Expr):
            return rewrite_expression(field)
        return rewrite_body(field) if isinstance(field, tuple) else field

    def rewrite_body(body: loops.Body) -> loops.Body:
        result: list[loops.Stmt] = []
        for stmt in body:
            fields = map(rewrite_field, attrs.astuple(stmt, recurse=False))
            result += statement(type(stmt)(*fields))
        return tuple(result)

    return rewrite_body(body)
