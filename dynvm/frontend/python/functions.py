"""`@dv.function`, and calls.

A call is traced in place, so that it fuses with what surrounds it. A function becomes a routine of its own only if it
recurs or is kept as a value. That it recurs is found out by tracing, which then starts again.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import linecache
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from dynvm.errors import DynvmError, ModelError, located
from dynvm.frontend.python.annotations import Annotation, Dims, erased, read
from dynvm.frontend.python.call_stack import calls, current_calls
from dynvm.frontend.python.forks import blamed, explore
from dynvm.frontend.python.pinning import pinned
from dynvm.frontend.python.tracing import Traced, bindings, setting, traced
from dynvm.frontend.python.values import call_closure, pack, unpack
from dynvm.hybrid.script import signature_of
from dynvm.ir import graph
from dynvm.ir.graph import Value
from dynvm.ir.objects import FunctionType, Nothing, TupleType
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops import objects
from dynvm.ops.builder import Builder, Tensor, current

_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_MOST_NESTED = 8  # calls of one function that cannot be a routine, such as a helper that is given lambdas


class RecursError(BaseException):
    """Not a failure: tracing must start again, with this function as a routine."""

    def __init__(self, code: types.CodeType) -> None:
        self.code = code


@attrs.frozen
class Declaration:
    """A function of Python with its annotations read. They are None where it has none."""

    python: Callable[..., object]
    name: str
    params: Mapping[str, Annotation | None]
    result: Annotation | None
    outer: Mapping[Symbol, Size]  # the dims of the function that it was defined in
    place: str

    @property
    def annotated(self) -> dict[str, Annotation]:
        """The parameters that have annotations."""
        return {name: annotation for name, annotation in self.params.items() if annotation is not None}

    @property
    def type(self) -> FunctionType | None:
        """None if a parameter has no annotation."""
        if len(self.annotated) < len(self.params):
            return None
        result = Nothing() if self.result is None else erased(self.result)
        return FunctionType(tuple(map(erased, self.annotated.values())), result)

    def need_annotations(self, because: str, result: bool = False) -> None:
        missing = [f"the parameter {name}" for name, annotation in self.params.items() if annotation is None]
        if missing or (result and self.result is None):
            problem = f"{[*missing, 'the result'][0]} of {self.name} needs an annotation, since the function {because}"
            raise ModelError(located(problem, self.place))

    def packed(self, args: Mapping[str, object], word: str) -> tuple[dict[str, Tensor], Dims]:
        """The arguments that have annotations, checked against them."""
        dims = Dims(self.outer)
        found = {name: pack(args[name], kind, dims, word.format(name)) for name, kind in self.annotated.items()}
        dims.settle()
        return found, dims

    def run(self, args: Mapping[str, object], word: str = "", inline: bool = False) -> object:
        """Trace the body, in the current block."""
        given, dims = self.packed(args, word or f"the argument {{}} of {self.name}")
        plain = {name: pinned(arg) for name, arg in args.items() if name not in given}

        def body() -> object:
            call = inspect.BoundArguments(signature_of(self.python), plain | {n: unpack(x) for n, x in given.items()})
            with setting(bindings, dims.sizes):
                result = pinned(self.python(*call.args, **call.kwargs))
            if self.result is None:
                return result
            with blamed(self.place):
                own = Dims()
                own.sizes = dict(dims.sizes)
                packed = pack(result, self.result, own, f"the result of {self.name}")
                own.settle()
                return unpack(packed)

        return explore(body, inline)

    def closure(self) -> Tensor:
        """Trace the function as a routine of its own. Each parameter must have an annotation."""
        outer = current()
        state = current_calls()
        kind = self.type
        assert kind is not None
        kinds, symbols = Dims().types(list(self.annotated.values()), trusted=False)
        own = Tensor(Value(kind, self.name))
        params = [Tensor(Value(param, name)) for param, name in zip(kinds, self.params)]
        declared_result = None if self.result is None else erased(self.result)
        inner = Builder(outer)
        before = dict(state.open)
        state.open[self.python] = own
        try:
            with inner.active(self.place), blamed(self.place):
                result = pack(self.run(dict(zip(self.params, map(unpack, params)))), declared_result)
                kind = kind.replace(result=declared_result or objects.held(result))
                results = _taken_apart(result)
        finally:
            state.open = before
        block = inner.block(results, tuple(x.value for x in (own, *params)), tuple(symbols))
        return outer.add(graph.MakeClosure(self.name), (), [kind], blocks=[block])[0]


def _taken_apart(result: Tensor) -> list[Tensor]:
    """A routine returns the items of a tuple one by one, as a branch does."""
    if not isinstance(kind := result.value.type, TupleType):
        return [result]
    return [leaf for item in objects.fields(result, kind.items) for leaf in _taken_apart(item)]


class Function(abc.ABC):
    """A function for `dynvm.compile`, or for other such functions to call."""

    def __init__(self, python: Callable[..., object], scope: dict[str, object], outer: Mapping[Symbol, Size]) -> None:
        functools.update_wrapper(self, python)
        with contextlib.suppress(NameError):  # Python 3.14 would evaluate them later, when a name may mean another size
            inspect.get_annotations(python)
        self._python, self._scope, self._outer = python, scope, outer

    def __get__(self, instance: object, owner: type) -> Function:
        if instance is None:
            return self
        bound = type(self)(types.MethodType(self._python, instance), self._scope, self._outer)
        getattr(instance, "__dict__", {})[self._python.__name__] = bound  # which keeps what a direct call compiles
        return bound

    def declaration(self) -> Declaration:
        python = self._python
        signature = signature_of(python)
        name = python.__name__.strip("<>")
        place = _first_line(python)
        scope = inspect.unwrap(python).__globals__ | self._scope

        def annotation(given: object, what: str) -> Annotation | None:
            try:
                return None if given is signature.empty else read(given, scope, f"{what} of {name}")
            except DynvmError as error:
                raise type(error)(located(str(error), place)) from None

        params = {
            p.name: None if p.kind in _STARRED else annotation(p.annotation, f"the parameter {p.name}")
            for p in signature.parameters.values()
        }
        return Declaration(
            python, name, params, annotation(signature.return_annotation, "the result"), self._outer, place
        )

    def __call__(self, *args: object, **keywords: object) -> Any:
        if calls.get() is not None:
            return self._traced(*args, **keywords)
        if any(isinstance(arg, Traced) for arg in (*args, *keywords.values())):
            return self._python(*args, **keywords)  # on placeholders
        return self._run(*args, **keywords)

    @abc.abstractmethod
    def _run(self, /, *args: object, **keywords: object) -> object:
        """A call on NumPy arrays, outside any model. It needs the compiler, so `dynvm.api` defines it."""

    @traced
    def _traced(self, /, *args: object, **keywords: object) -> object:
        declared = self.declaration()
        try:
            bound = signature_of(self._python).bind(*args, **keywords)
        except TypeError as fault:
            raise ModelError(f"cannot call {declared.name}: {fault}") from None
        bound.apply_defaults()
        return call(declared, bound.arguments)


def call(declared: Declaration, args: Mapping[str, object], word: str = "") -> object:
    """Call a function from the model being traced. `word` names an argument in errors, with `{}` for its name."""
    state = current_calls()
    python = declared.python
    own = state.open.get(python)
    if python.__code__ in state.recursive:
        declared.need_annotations("recurs", result=True)
        given, dims = declared.packed(args, word or f"the argument {{}} of {declared.name}")
        assert declared.result is not None
        return call_closure(lambda: own or declared.closure(), list(given.values()), declared.result, dims)
    generic = any(annotation is None for annotation in declared.params.values())
    if python in state.open and not (generic and state.nested.count(python) < _MOST_NESTED):
        raise RecursError(python.__code__)
    before = state.open, state.nested
    state.open, state.nested = state.open | {python: None}, [*state.nested, python]
    try:
        return declared.run(args, word, inline=True)
    finally:
        state.open, state.nested = before


def _first_line(python: Callable[..., object]) -> str:
    code = python.__code__
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    skipped, text = next(((at, line) for at, line in enumerate(lines) if not line.lstrip().startswith("@")), (0, ""))
    return f"{os.path.basename(code.co_filename)}, line {code.co_firstlineno + skipped}: {text.strip()}".rstrip(": ")


def closure_of(given: Callable[..., object], kind: FunctionType | None) -> Tensor:
    """`given` as a run-time value: of type `kind`, or else of the type that its annotations give."""
    state = current_calls()
    if kind is None and not isinstance(given, Function):
        raise ModelError("the type of this function is not known\n  hint: annotate it, and add @dv.function")
    if isinstance(given, Function):
        declared = given.declaration()
        if kind is None or kind == declared.type:
            declared.need_annotations("is kept as a value")
            if declared.python not in state.open:
                return declared.closure()
            if declared.python.__code__ not in state.recursive:
                raise RecursError(declared.python.__code__)
            declared.need_annotations("recurs", result=True)
            return state.open[declared.python] or declared.closure()
    assert kind
    names = [f"argument_{at}" for at in range(1, len(kind.params) + 1)]
    name = getattr(given, "__name__", "function")
    try:
        with contextlib.suppress(ValueError):  # some builtins have no signature
            signature_of(given).bind(*names)
    except TypeError as fault:
        raise ModelError(f"{name} is no function of type {kind}: {fault}") from None
    adapter: Any = lambda *args: given(*args)  # noqa: E731
    adapter.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names])
    params = dict(zip(names, kind.params))
    return Declaration(adapter, name.strip("<>"), params, kind.result, bindings.get({}), current().origin).closure()
