"""The `script` decorator, and the syntax that it admits."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from dynvm.errors import ScriptError, located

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
_INSTEAD: dict[type, str] = {
    ast.List: "use a tuple, or `allocate` for elements that change",
    ast.ListComp: "use `tuple(... for ...)`",
    ast.Pow: "multiply, or use `power`",
    ast.Raise: "use `assert`",
    **dict.fromkeys((ast.Lambda, ast.FunctionDef), "define the helper outside, as a function or a method"),
}
_files: weakref.WeakKeyDictionary[Callable[..., object], tuple[types.CodeType, list[str]]] = weakref.WeakKeyDictionary()


def _outside_the_subset(node: ast.AST) -> str | None:
    match node:
        case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
            return "`else` on a loop"
        case ast.FormattedValue() if node.format_spec or node.conversion != -1:
            return "format specifications"
        case ast.comprehension(is_async=1):
            return "`async for`"
        case ast.keyword(arg=None):
            return "`**` in a call"
    hint = f"\n  hint: {_INSTEAD[type(node)]}" if type(node) in _INSTEAD else ""
    return None if type(node) in SYNTAX else type(node).__name__ + hint


def source_file(function: Callable[..., object]) -> list[str]:
    """The lines of the function's file as they were when first asked for: it may be edited later."""
    code = function.__code__
    if function not in _files or _files[function][0] is not code:
        linecache.checkcache(code.co_filename)  # or a module that is reloaded would get its old text
        _files[function] = code, linecache.getlines(code.co_filename, function.__globals__)
    return _files[function][1]


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """From Python 3.14 an annotation may name what does not exist. It is then a `typing.ForwardRef`, and no error."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


class Script:
    """A function in hybrid script. Its source is parsed when it is first compiled."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self._file = source_file(function)
        functools.update_wrapper(self, function)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    @functools.cached_property
    def _source(self) -> tuple[list[str], int]:
        first = self.function.__code__.co_firstlineno
        if len(self._file) < first:
            hint = "define it in a file or a notebook cell, not in `exec`, `python -c` or standard input"
            raise ScriptError(f"the source of {self.function.__qualname__} cannot be found\n  hint: {hint}")
        return inspect.getblock(self._file[first - 1 :]), first

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        text = "".join(self._source[0])
        definition: ast.AST | None = None
        if self.function.__code__.co_name != "<lambda>":
            # Under an `if`, since a comment or a string in the first column would keep the text from being dedented.
            definition = ast.parse(f"if 1:\n{text}" if text[0].isspace() else text).body[0]
            if isinstance(definition, ast.If):
                definition = ast.increment_lineno(definition.body[0], -1)
        if not isinstance(definition, ast.FunctionDef):
            raise self.error("only a plain `def` can be hybrid script", 1)
        for node in *getattr(definition, "type_params", ()), *definition.body:
            self._admit(node, node.lineno)
        return [*definition.body, ast.Return(None, lineno=definition.end_lineno or 1, col_offset=0)]

    def _admit(self, node: ast.AST, line: int) -> None:
        line = getattr(node, "lineno", line)
        if lacking := _outside_the_subset(node):
            raise self.error(f"hybrid script has no {lacking}", line)
        for child in ast.iter_child_nodes(node):
            self._admit(child, line)

    def outer(self, name: str) -> Any:
        """The value of a name that the function does not bind."""
        code = self.function.__code__
        if name in code.co_freevars:
            return (self.function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
        if name not in code.co_varnames + code.co_cellvars:
            for scope in self.function.__globals__, vars(builtins):
                if name in scope:
                    return scope[name]
        raise NameError(f"`{name}` is not defined on every path to here")

    def place(self, line: int, whole_path: bool = False) -> str:
        """Where the function's `line`, counted from 1, is in its file."""
        (lines, first), path = self._source, self.function.__code__.co_filename
        return f"{path if whole_path else os.path.basename(path)}, line {first + line - 1}: {lines[line - 1].strip()}"

    def error(self, problem: str, line: int) -> ScriptError:
        return ScriptError(located(problem, self.place(line, whole_path=True)))


def script(function: Callable[..., object]) -> Any:
    """Mark `function` as hybrid script. Other scripts that call it inline it."""
    return Script(function)


def unbind(callee: object) -> tuple[Script, tuple[object, ...]] | None:
    """The script behind `callee` and the arguments already bound to it, if it is one."""
    if isinstance(callee, types.MethodType) and isinstance(callee.__func__, Script):
        return callee.__func__, (callee.__self__,)
    return (callee, ()) if isinstance(callee, Script) else None
