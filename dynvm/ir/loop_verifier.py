"""The loop IR's verifier. In a well-formed procedure:

- every variable is bound once in its scope, and used only there;
- only mutable variables are assigned, and never from inside a parallel loop that they are bound outside of;
- operands, stored values and conditions have the types that their places ask for;
- `break` and `continue` belong to a serial loop, and nothing returns from inside a parallel one.
"""

from dynvm.ir import loops
from dynvm.ir.dtypes import bool_, int64
from dynvm.ir.exprs import OPERATIONS, Choose, Expr, Guard, Load, Op, Var, size_variables, walk


def verify_procedure(procedure: loops.Procedure) -> None:
    try:
        _body(procedure.body, set(procedure.params), None, False)
    except AssertionError as fault:
        raise AssertionError(f"invalid loop IR in {procedure.name}: {fault}") from None


def _body(body: loops.Body, outer: set[Var], loop: str | None, in_parallel: bool) -> None:
    scope = set(outer)

    def needs_checking(expr: Expr) -> bool:
        """A size is well typed by construction."""
        variables = size_variables(expr)
        return variables is None or not scope.issuperset(variables)

    for stmt in body:
        for expr in walk(stmt.operands, needs_checking):
            _expr(expr, scope)
        match stmt:
            case loops.Let(var, value) | loops.Assign(var, value):
                assert var.dtype is value.dtype, f"{var.name} is {var.dtype} but is given {value.dtype}"
                if isinstance(stmt, loops.Assign):
                    assert var in scope, f"{var.name} is assigned outside its scope"
                    assert var.mutable, f"{var.name} is assigned but is not mutable"
            case loops.Store(pointer, index, value):
                assert pointer.dtype.target is value.dtype, f"{value.dtype} is stored through {pointer.dtype}"
                assert index.dtype is int64, "an index is not int64"
            case loops.If(condition, then, otherwise):
                assert condition.dtype is bool_, "a condition is not bool"
                _body(then, scope, loop, in_parallel)
                _body(otherwise, scope, loop, in_parallel)
            case loops.For(var, extent, inner, kind):
                assert extent.dtype is int64 and var not in scope, f"the loop over {var.name} is malformed"
                assert kind != "parallel" or not loops.outer_assignments(inner), (
                    "a parallel loop assigns outside itself"
                )
                _body(inner, scope | {var}, kind, in_parallel or kind == "parallel")
            case loops.Forever(inner):
                _body(inner, scope, "serial", in_parallel)
            case loops.Break() | loops.Continue():
                assert loop == "serial", "break or continue is outside a serial loop"
            case loops.Return():
                assert not in_parallel, "return is inside a parallel loop"
        if isinstance(stmt, (loops.Let, loops.Allocate)):
            assert stmt.var not in scope, f"{stmt.var.name} is bound twice"
            scope.add(stmt.var)


def _expr(expr: Expr, scope: set[Var]) -> None:
    types = [arg.dtype for arg in expr.args]
    if isinstance(expr, Var):
        assert expr in scope, f"{expr.name} is used outside its scope"
    elif isinstance(expr, Load):
        assert types[0].kind == "pointer" and types[1] is int64, "a load is malformed"
    elif isinstance(expr, Guard):
        assert types[0] is bool_ and len(expr.pieces) == len(types) - 1, "a guard is malformed"
    elif isinstance(expr, Choose) or (isinstance(expr, Op) and expr.name == "select"):
        assert types == [bool_, expr.dtype, expr.dtype], f"a choice is among {types}"
    elif isinstance(expr, Op):
        assert expr.name in OPERATIONS, f"{expr.name} is no operation"
        assert expr.name == "offset" or len(set(types)) == 1, f"{expr.name} mixes {types}"
