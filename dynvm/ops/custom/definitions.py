"""The class that defines an operator: its attributes and methods, and whether a call fits them."""

from __future__ import annotations

import ast
import functools
import inspect
import traceback
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

import attrs
import numpy as np

from dynvm.errors import DynvmError, ModelError, ScriptError
from dynvm.hybrid.script import Script, source_file
from dynvm.ir.dtypes import NUMERIC, DType
from dynvm.ops.primitive import snake_case
from dynvm.shape_funcs.results import OutputShapes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_DEFINITION = "__dynvm_operator__"  # the attribute under which a user's class keeps its `Definition`
_USAGE = (
    "define `shape(self, *inputs)`, and either `compute(self, index, *inputs)` or `kernel(self, *inputs, *outputs)`"
)


MethodName: TypeAlias = Literal["shape", "compute", "kernel"]
T = TypeVar("T")


@attrs.frozen
class Method:
    """One of an operator's scripts, with the instance that it is called on."""

    script: Script
    instance: object

    @property
    def bound(self) -> types.MethodType:
        return types.MethodType(self.script, self.instance)

    @property
    def place(self) -> str:
        return self.script.place(1)

    def error(self, problem: str) -> ScriptError:
        """A mistake in the method as a whole, which is shown at its first line."""
        return self.script.error(problem, 1)


@attrs.frozen
class Definition:
    name: str
    shape: Script | None
    compute: Script | None
    kernel: Script | None

    @staticmethod
    def read(cls: type) -> Definition:
        scripts: dict[str, Script | None] = {}
        for name in "shape", "compute", "kernel":
            if name in _fields(cls):
                raise ModelError(f"an attribute of {cls.__name__} cannot be called `{name}`: that is a method's name")
            method = inspect.getattr_static(cls, name, None)
            scripts[name] = None
            if method is not None:
                if not isinstance(method, types.FunctionType):
                    raise ModelError(f"`{name}` of {cls.__name__} must be a plain method\n  hint: {_USAGE}")
                scripts[name] = script = Script(method)
                assert script.body  # Parsing it now refuses other syntax at the definition.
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

    def admit_formula(self, shapes: OutputShapes) -> None:
        """Refuse shapes that `compute` cannot fill."""
        assert self.compute is not None
        if shapes.counts:
            raise self.compute.error("`compute` cannot report the count of an `at_most`: write a `kernel`", 1)
        if len(set(shapes.bounds)) > 1:
            raise self.compute.error("the outputs of `compute` must have one shape: write a `kernel`", 1)

    def method(self, name: MethodName, instance: object, inputs: int, outputs: int = 0) -> Method:
        """A method of `instance` that will be called with this many inputs and outputs."""
        script = {"shape": self.shape, "compute": self.compute, "kernel": self.kernel}[name]
        assert script is not None
        indices = 1 if name == "compute" else 0
        if not _takes(script, indices + inputs + outputs):
            wanted = ["`self`", "the index"] if indices else ["`self`"]
            wanted.append(_counted(inputs, "input"))
            if outputs:
                wanted.append(_counted(outputs, "output"))
            raise script.error(f"`{name}` must take {', '.join(wanted[:-1])} and {wanted[-1]}", 1)
        return Method(script, instance)


def _returns_something(script: Script) -> bool:
    return any(isinstance(node, ast.Return) and node.value for statement in script.body for node in ast.walk(statement))


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _takes(script: Script, arguments: int) -> bool:
    try:
        script.signature.bind(*[None] * (1 + arguments))
    except TypeError:
        return False
    return True


def define(cls: type[T]) -> type[T]:
    """Give a class a constructor for its annotated attributes, and check its methods."""
    if not isinstance(cls, type):
        raise ModelError(f"an operator must be a class, not a {type(cls).__name__}\n  hint: {_USAGE}")
    own_constructor = "__init__" in vars(cls)
    try:
        cls = attrs.define(cls, slots=False, eq=False)
    except ValueError:
        raise ModelError(f"in {cls.__name__}, attributes without a default must come first") from None
    setattr(cls, _DEFINITION, Definition.read(cls))
    _read_helpers(cls)
    if not own_constructor:
        construct = cls.__init__
        fields = _fields(cls).values()

        @functools.wraps(construct)
        def checked(self: T, *args: object, **keywords: object) -> None:
            try:
                inspect.signature(construct).bind(self, *args, **keywords)
            except TypeError as fault:
                name = type(self).__name__
                names = ", ".join(field.name for field in fields)
                hint = f"give the attributes first and the inputs after, as in {name}({names})(x)"
                raise ModelError(f"cannot make {name}({names}): {fault}\n  hint: {hint}") from None
            construct(self, *args, **keywords)

        add_methods(cls, __init__=checked)
    return cls


def add_methods(cls: type, **methods: Callable[..., object]) -> None:
    for name, method in methods.items():
        setattr(cls, name, method)


def _fields(cls: type) -> dict[str, attrs.Attribute[object]]:
    return attrs.fields_dict(cls)


def _read_helpers(cls: type) -> None:
    """Take the source of the functions that the methods name now, while it is still what Python has loaded."""
    found = [member for member in vars(cls).values() if isinstance(member, types.FunctionType)]
    for function in found:
        source_file(function)
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        found += [each for each in named if isinstance(each, types.FunctionType) and each not in found]


def definition_of(cls: object) -> Definition | None:
    """None unless `cls` is a user's operator, or a subclass of one."""
    if not isinstance(cls, type) or not any(_DEFINITION in vars(base) for base in cls.__mro__):
        return None
    return vars(cls).get(_DEFINITION) or Definition.read(cls)  # A subclass may have methods of its own.


@attrs.frozen
class InputOutline:
    """An input, as `dtype` sees it."""

    dtype: np.dtype
    ndim: int


def output_dtypes(instance: object, inputs: Sequence[InputOutline | None], count: int) -> tuple[DType, ...]:
    """The dtype of each of `count` outputs. None is an absent input."""
    rule = getattr(instance, "dtype", None)  # A user may give a value, a method or nothing.
    script = Script(rule.__func__) if isinstance(rule, types.MethodType) else None

    def refuse(problem: str) -> DynvmError:
        return script.error(problem, 1) if script else ModelError(problem)

    if script:
        given = _call_dtype_method(script, instance, inputs)
    elif rule is not None:
        given = rule
    elif present := [x for x in inputs if x]:
        given = present[0].dtype
    else:
        raise ModelError(f"{type(instance).__name__} has no inputs, so it needs a `dtype`")
    spellings = given if isinstance(given, tuple) else (given,) * count
    if len(spellings) != count:
        raise refuse(f"`dtype` gives {_counted(len(spellings), 'dtype')}, but `shape` gives {_counted(count, 'shape')}")
    dtypes = []
    for spelled in spellings:
        if (dtype := _dtype_spelled(spelled)) is None:
            raise refuse(f"`dtype` gives {spelled!r}\n  hint: the dtypes are {', '.join(NUMERIC)}")
        dtypes.append(dtype)
    return tuple(dtypes)


def _dtype_spelled(spelled: DTypeLike) -> DType | None:
    if spelled is None:  # NumPy would take it for float64.
        return None
    if isinstance(spelled, str) and spelled in NUMERIC:  # NumPy does not know the names of the narrow ones.
        return NUMERIC[spelled]
    try:
        return NUMERIC.get(np.dtype(spelled).name)
    except TypeError:
        return None


def _call_dtype_method(
    script: Script, instance: object, inputs: Sequence[InputOutline | None]
) -> DTypeLike | tuple[DTypeLike, ...]:
    """It runs as plain Python. Whatever it raises is reported at its own line."""
    try:
        return script(instance, *inputs)
    except Exception as fault:
        code = script.function.__code__
        line = 1
        for frame, line_in_file in traceback.walk_tb(fault.__traceback__):
            if frame.f_code is code:
                line = line_in_file - code.co_firstlineno + 1
        kind = ModelError if isinstance(fault, AssertionError) else ScriptError
        raise kind(str(script.error(str(fault) or "an assertion fails", line))) from None
