"""Turns what export assumed of the inputs into checks: shared and derived symbols, ranges and guards.

As in PyTorch's own `program.module()`, a least size of 2 or less is not checked, since export assumes that much of
every symbol. That is sound here because no shape is taken from the program.
"""

import ast
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.scalars import FUNCTIONS, Scalar, as_condition, as_size, function_named
from dynvm.ir import sizes
from dynvm.ir.messages import Message
from dynvm.ir.nesting import Key, Nesting
from dynvm.ir.sizes import Size
from dynvm.ops.builder import Tensor, require

_ASSUMED_LEAST = 2
ASSUMPTION_HINT = "\n  hint: torch.export assumed this; export again with dynamic_shapes that allow these sizes"
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.Not: "not"},
    **{ast.And: "and", ast.BitAnd: "and", ast.Or: "or", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


class _Term(NamedTuple):
    """An axis of an input, or an integer input, and PyTorch's expression for it."""

    label: str
    size: Size
    expr: sympy.Expr


def check_symbols(program: ExportedProgram, inputs: Mapping[str, Tensor]) -> None:
    """`inputs` are the user's, by name."""
    terms = list(_terms(program, inputs))
    symbols = _solve(terms)

    def evaluate(expr: sympy.Basic) -> Scalar:
        tree = ast.parse(PythonPrinter().doprint(expr), mode="eval").body
        return _evaluate(tree, lambda name: symbols[ast.unparse(name)].size)

    def is_known(expr: sympy.Basic) -> bool:
        return all(symbol.name in symbols for symbol in expr.free_symbols)

    def sources(expr: sympy.Basic) -> list[Message]:
        names = sorted(symbol.name for symbol in expr.free_symbols)
        return [Message.of(f", where {name} is ", symbols[name].size, f" by {symbols[name].label}") for name in names]

    for label, size, expr in terms:
        if is_known(expr):
            fits = sizes.equal(size, as_size(evaluate(expr)))
            require(fits, f"{label} is ", size, f", but must be {expr}", *sources(expr), ASSUMPTION_HINT)
        if expr in program.range_constraints:
            _check_range(label, size, program.range_constraints[expr].lower, program.range_constraints[expr].upper)
    for expr in filter(is_known, assumptions(program)):
        problem = f"the inputs must satisfy {PythonPrinter().doprint(expr)}"
        require(as_condition(evaluate(expr)), problem, *sources(expr), ASSUMPTION_HINT)


def assumptions(program: ExportedProgram) -> list[sympy.Basic]:
    """The conditions on its symbols that tracing the program has relied on."""
    if not (environment := _shape_environment(program)):
        return []
    conditions = dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards)
    return [condition for condition in conditions if condition.free_symbols]


def _terms(program: ExportedProgram, inputs: Mapping[str, Tensor]) -> Iterator[_Term]:
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name not in inputs:
            continue
        declared = node.meta["val"]
        if isinstance(declared, torch.SymInt):
            yield _Term(f"input {node.name!r}", as_size(inputs[node.name]), declared.node.expr)
        elif isinstance(declared, torch.Tensor):
            for axis, (ours, theirs) in enumerate(zip(inputs[node.name].shape, declared.shape)):
                if isinstance(theirs, torch.SymInt):
                    yield _Term(f"axis {axis} of input {node.name!r}", ours, theirs.node.expr)


def _solve(terms: list[_Term]) -> dict[str, _Term]:
    """Each symbol's value, from the first term that is that symbol, or else a derived one such as `2 * s + 1`."""
    symbols: dict[str, _Term] = {}
    for label, size, expr in sorted(terms, key=lambda term: not term.expr.is_Symbol):
        offset, rest = expr.as_coeff_Add()
        factor, symbol = rest.as_coeff_Mul()
        if symbol.is_Symbol and offset.is_Integer and factor.is_Integer:
            symbols.setdefault(symbol.name, _Term(label, (size - int(offset)) // int(factor), symbol))
    return symbols


def _check_range(label: str, size: Size, lower: sympy.Expr, upper: sympy.Expr) -> None:
    if lower.is_Integer:
        least = int(lower) if lower > _ASSUMED_LEAST else min(int(lower), 0)
        require(sizes.less_equal(least, size), f"{label} is ", size, f", but must be at least {least}", ASSUMPTION_HINT)
    if upper.is_Integer and upper < sizes.MAX_VALUE:
        require(
            sizes.less_equal(size, int(upper)), f"{label} is ", size, f", but must be at most {upper}", ASSUMPTION_HINT
        )


def _shape_environment(program: ExportedProgram) -> ShapeEnv | None:
    for node in program.graph.find_nodes(op="placeholder"):
        declared = node.meta.get("val")
        if isinstance(declared, torch.SymInt):
            return declared.node.shape_env
        if mode := getattr(declared, "fake_mode", None):
            return mode.shape_env
    return None


# A program that has been saved keeps its guards only as text, such as `L['x'].size()[0] % 2 == 0`.


def saved_guards(program: ExportedProgram) -> list[str]:
    """Those that `check_symbols` will not find."""
    environment = _shape_environment(program)
    if environment and environment.var_to_sources:
        return []
    # How an input is laid out makes no difference, since the VM makes it contiguous.
    return [text for text in program._guards_code if ".stride()" not in text and ".storage_offset()" not in text]


def check_saved_guards(guards: list[str], parameters: Nesting, inputs: Mapping[str, Tensor]) -> None:
    by_path: dict[tuple[Key, ...], Nesting] = {}
    for position, (path, leaf) in enumerate(parameters.leaves()):
        by_path[path] = by_path["flat_args", position] = leaf
        stem, _, number = str(path[0]).rpartition("_")
        if number.isdigit():  # The parameter `args_0` may have been `args[0]`.
            by_path.setdefault((stem, int(number), *path[1:]), leaf)

    def input_at(tree: ast.expr) -> Tensor:
        path = _path_of(tree)
        leaf = by_path.get(path) or by_path.get(path[1:])  # The first key may name a `**kwargs`.
        if leaf is None or leaf.kind != "leaf":
            raise UnsupportedError(f"a guard is about {ast.unparse(tree)}, which is not among the inputs")
        return inputs[str(leaf.value)]

    def look_up(tree: ast.expr) -> Scalar:
        match tree:
            case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
                return input_at(source).shape[axis]
        leaf = by_path.get(_path_of(tree))
        if leaf and leaf.kind == "constant" and isinstance(leaf.value, int | float):
            return leaf.value
        return as_size(input_at(tree))

    for text in guards:
        holds = as_condition(_evaluate(ast.parse(text, mode="eval").body, look_up))
        require(holds, f"the inputs must satisfy {text}", ASSUMPTION_HINT)


def _path_of(tree: ast.expr) -> tuple[Key, ...]:
    match tree:
        case ast.Name("L"):
            return ()
        case ast.Subscript(source, ast.Constant(str(key) | int(key))) | ast.Attribute(source, key):
            return *_path_of(source), key
    raise UnsupportedError(f"a guard on {ast.unparse(tree)} is not supported")


def _evaluate(tree: ast.expr, look_up: Callable[[ast.expr], Scalar]) -> Scalar:
    """Python's arithmetic, which is read and never run. `look_up` gives the value of anything else."""

    def visit(tree: ast.expr) -> Scalar:
        match tree:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return FUNCTIONS[_OPERATORS[type(op)]](visit(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return FUNCTIONS[_OPERATORS[type(op)]](visit(left), visit(right))
            case ast.BoolOp(op, operands):
                return functools.reduce(FUNCTIONS[_OPERATORS[type(op)]], map(visit, operands))
            case ast.IfExp(condition, then, otherwise):
                return FUNCTIONS["ite"](visit(condition), visit(then), visit(otherwise))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), args) if function := function_named(name):
                values = list(map(visit, args))
                return functools.reduce(function, values) if len(values) > 2 else function(*values)
        return look_up(tree)

    return visit(tree)
