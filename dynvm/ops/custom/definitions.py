"""The class that defines an operator: its attributes and methods, and whether a call fits them."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from typing import Any

import attrs
import numpy as np

from dynvm.errors import DynvmError, ModelError, ScriptError
from dynvm.hybrid.script import Script, source_file
from dynvm.ir.dtypes import IN_SCRIPTS, DType
from dynvm.ops.primitive import snake_case

_USAGE = (
    "define `shape(self, *inputs)`, and either `compute(self, index, *inputs)` or `kernel(self, *inputs, *outputs)`"
)


@attrs.frozen
class Definition:
    name: str
    shape: Script | None
    compute: Script | None
    kernel: Script | None

    @staticmethod
    def read(cls: type) -> Definition:
        scripts: dict[str, Any] = {}
        for name in "shape", "compute", "kernel":
            if name in attrs.fields_dict(cls):
                raise ModelError(f"an attribute of {cls.__name__} cannot be called `{name}`: that is a method's name")
            method = scripts[name] = inspect.getattr_static(cls, name, None)
            if method is not None:
                if not isinstance(method, types.FunctionType):
                    raise ModelError(f"`{name}` of {cls.__name__} must be a plain method\n  hint: {_USAGE}")
                scripts[name] = Script(method)
                assert scripts[name].body  # which refuses other syntax now
        if scripts["compute"] and scripts["kernel"]:
            raise ModelError(f"{cls.__name__} has both `compute` and `kernel`\n  hint: {_USAGE}")
        kernel = scripts["kernel"]
        if not kernel and not scripts["compute"]:
            raise ModelError(f"{cls.__name__} has neither `compute` nor `kernel`\n  hint: {_USAGE}")
        if not scripts["shape"] and not (kernel and _returns_something(kernel)):
            raise ModelError(f"{cls.__name__} has no `shape`\n  hint: {_USAGE}")
        return Definition(cls.__name__, **scripts)

    @property
    def title(self) -> str:
        return snake_case(self.name)

    def admit(self, inputs: int) -> None:
        """Refuse a call with this number of inputs, if the operator does not take it."""
        script = self.shape or self.kernel
        assert script is not None
        if not _takes(script, inputs):
            names = ", ".join(map(str, list(script.signature.parameters.values())[1:]))
            raise ModelError(f"{self.name} takes the inputs ({names}), but is given {inputs}")

    def method(self, name: str, instance: Any, inputs: int, outputs: int = 0) -> Any:
        """A method, bound to `instance`, that will be called with this many inputs and outputs."""
        script = getattr(self, name)
        if not _takes(script, inputs + outputs + (name == "compute")):
            given = [_counted(inputs, "input"), *[_counted(outputs, "output")] * bool(outputs)]
            listed = ["`self`", *["the index"] * (name == "compute"), *given]
            raise script.error(f"`{name}` must take {', '.join(listed[:-1])} and {listed[-1]}", 1)
        return types.MethodType(script, instance)


def _returns_something(script: Script) -> bool:
    return any(isinstance(node, ast.Return) and node.value for statement in script.body for node in ast.walk(statement))


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _takes(script: Script, arguments: int) -> bool:
    try:
        script.signature.bind(*[None] * (1 + arguments))
    except TypeError:
        return False
    return True


def define(cls: Any) -> type:
    """Give a class a constructor for its annotated attributes, and check its methods."""
    if not isinstance(cls, type):
        raise ModelError(f"an operator must be a class, not a {type(cls).__name__}\n  hint: {_USAGE}")
    own_constructor = "__init__" in vars(cls)
    try:
        cls = attrs.define(cls, slots=False, eq=False)
    except ValueError:
        raise ModelError(f"in {cls.__name__}, attributes without a default must come first") from None
    cls.__dynvm_operator__ = Definition.read(cls)
    _read_helpers(cls)
    if not own_constructor:
        construct = cls.__init__

        @functools.wraps(construct)
        def checked(self: Any, *args: Any, **keywords: Any) -> None:
            try:
                inspect.signature(construct).bind(self, *args, **keywords)
            except TypeError as fault:
                name, names = type(self).__name__, ", ".join(attrs.fields_dict(cls))
                hint = f"give the attributes first and the inputs after, as in {name}({names})(x)"
                raise ModelError(f"cannot make {name}({names}): {fault}\n  hint: {hint}") from None
            construct(self, *args, **keywords)

        cls.__init__ = checked
    return cls


def _read_helpers(cls: type) -> None:
    """Take the source of the functions that the methods name now, while it is still what Python has loaded."""
    found = [member for member in vars(cls).values() if isinstance(member, types.FunctionType)]
    for function in found:
        source_file(function)
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        found += [each for each in named if isinstance(each, types.FunctionType) and each not in found]


def definition_of(cls: Any) -> Definition | None:
    if not isinstance(cls, type) or not hasattr(cls, "__dynvm_operator__"):
        return None
    return vars(cls).get("__dynvm_operator__") or Definition.read(cls)  # a subclass may have methods of its own


@attrs.frozen
class _Outline:
    """An input, as `dtype` sees it."""

    dtype: np.dtype
    ndim: int


def output_dtypes(instance: Any, inputs: list[Any], count: int) -> tuple[DType, ...]:
    """The dtype of each output. An input is None, or has a dtype of NumPy's or ours."""
    outlines = [x if x is None else _Outline(np.dtype(x.dtype.name), x.ndim) for x in inputs]
    given = rule = getattr(instance, "dtype", None)
    script = Script(rule.__func__) if isinstance(rule, types.MethodType) else None

    def refuse(problem: str, line: int = 1) -> DynvmError:
        return script.error(problem, line) if script else ModelError(problem)

    if script:
        try:
            given = script(instance, *outlines)
        except Exception as fault:
            trace, line, code = fault.__traceback__, 1, script.function.__code__
            while trace:
                line = trace.tb_lineno - code.co_firstlineno + 1 if trace.tb_frame.f_code is code else line
                trace = trace.tb_next
            kind = ModelError if isinstance(fault, AssertionError) else ScriptError
            raise kind(str(refuse(str(fault) or "an assertion fails", line))) from None
    elif rule is None:
        given = next((x.dtype for x in outlines if x), None)
        if given is None:
            raise ModelError(f"{type(instance).__name__} has no inputs, so it needs a `dtype`")
    each = given if isinstance(given, tuple) else (given,) * count
    if len(each) != count:
        raise refuse(f"`dtype` gives {_counted(len(each), 'dtype')}, but `shape` gives {_counted(count, 'shape')}")
    for spelled in each:
        try:
            IN_SCRIPTS[np.dtype("void" if spelled is None else spelled).name]
        except (TypeError, KeyError):
            raise refuse(f"`dtype` gives {spelled!r}\n  hint: the dtypes are {', '.join(IN_SCRIPTS)}") from None
    return tuple(IN_SCRIPTS[np.dtype(spelled).name] for spelled in each)
