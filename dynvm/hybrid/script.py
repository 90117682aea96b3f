"""The `script` decorator, and the syntax that it admits."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
import textwrap
import types
from collections.abc import Callable
from typing import Any

from dynvm.errors import ScriptError

# Everything else is refused, so that a change in Python's grammar can never be misread.
SYNTAX = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.For, ast.While, ast.If, ast.Assert, ast.Return),
    *(ast.Expr, ast.Pass, ast.Break, ast.Continue),
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Starred, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.GeneratorExp, ast.comprehension),
    *(ast.JoinedStr, ast.FormattedValue, ast.Load, ast.Store),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.LShift, ast.RShift),
    *(ast.BitAnd, ast.BitOr, ast.BitXor, ast.USub, ast.Invert, ast.Not, ast.And, ast.Or),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Is, ast.IsNot, ast.In, ast.NotIn),
)


class Script:
    """A function in hybrid script. Its source is parsed when it is first compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        # Read now, in case the file changes before the script is first compiled.
        self._file = linecache.getlines(function.__code__.co_filename, function.__globals__)
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def _source(self) -> tuple[list[str], int]:
        first = self.function.__code__.co_firstlineno
        if len(self._file) < first:
            raise ScriptError(f"the source of {self.function.__qualname__} cannot be found")
        return inspect.getblock(self._file[first - 1 :]), first

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        (definition,) = ast.parse(textwrap.dedent("".join(self._source[0]))).body
        if not isinstance(definition, ast.FunctionDef):
            raise self.error("only a plain `def` can be hybrid script", 1)
        for statement in definition.body:
            self._admit(statement, statement.lineno)
        return [*definition.body, ast.Return(None, lineno=definition.end_lineno or 1, col_offset=0)]

    def _admit(self, node: ast.AST, line: int) -> None:
        line = getattr(node, "lineno", line)
        if type(node) not in SYNTAX:
            raise self.error(f"hybrid script has no {type(node).__name__}", line)
        if isinstance(node, (ast.For, ast.While)) and node.orelse:
            raise self.error("hybrid script has no `else` on a loop", line)
        if isinstance(node, ast.FormattedValue) and (node.format_spec or node.conversion != -1):
            raise self.error("hybrid script has no format specifications", line)
        for child in ast.iter_child_nodes(node):
            self._admit(child, line)

    def outer(self, name: str) -> Any:
        """The value of a name that the function does not bind."""
        code = self.function.__code__
        if name in code.co_freevars:
            return (self.function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
        if name not in code.co_varnames:
            for scope in self.function.__globals__, vars(builtins):
                if name in scope:
                    return scope[name]
        raise NameError(f"`{name}` is not defined on every path to here")

    def error(self, problem: str, line: int) -> ScriptError:
        lines, first = self._source
        place = f"{self.function.__code__.co_filename}, line {first + line - 1}"
        return ScriptError(f"{problem}\n  at {place}: {lines[line - 1].strip()}")


def script(function: Callable[..., Any]) -> Any:
    """Mark `function` as hybrid script. Other scripts that call it inline it."""
    return Script(function)


def unbind(callee: Any) -> tuple[Script, tuple[Any, ...]] | None:
    """The script behind `callee` and the arguments already bound to it, if it is one."""
    if isinstance(callee, types.MethodType) and isinstance(callee.__func__, Script):
        return callee.__func__, (callee.__self__,)
    return (callee, ()) if isinstance(callee, Script) else None
