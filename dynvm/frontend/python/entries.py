"""Turns decorated functions into a module of the graph IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dynvm.errors import DynvmError, InputError, ModelError, located
from dynvm.frontend.limits import Limits
from dynvm.frontend.python.annotations import Annotation, Dims, Family, erased, families
from dynvm.frontend.python.call_stack import Calls, calls, current_calls
from dynvm.frontend.python.forks import explore
from dynvm.frontend.python.functions import Declaration, Function, RecursError, call, closure_of
from dynvm.frontend.python.replay import unrepeated
from dynvm.frontend.python.tracing import setting
from dynvm.frontend.python.values import pack, unpack
from dynvm.hybrid.script import signature_of
from dynvm.ir import graph, objects
from dynvm.ir.graph import Module
from dynvm.ir.objects import BoxType, FunctionType, IntType
from dynvm.ops.builder import Builder, Tensor
from dynvm.vm.feeds import as_array
from dynvm.vm.structures import as_integer


def import_functions(model: Any, dims: Mapping[str, int | tuple[int, int]] | None = None) -> tuple[Module, list[type]]:
    """The module for one function, a list of them, or a dict that names them; and the classes of its records."""
    given = [model] if callable(model) else model
    limits = Limits(dims)
    functions = list(given.values() if isinstance(given, Mapping) else given)
    if not functions or not all(isinstance(function, Function) for function in functions):
        raise InputError("a model in Python is a function decorated with @dv.function, or a list or dict of those")
    names = list(given) if isinstance(given, Mapping) else [f.__name__.replace("<lambda>", "main") for f in functions]
    if len(set(names)) < len(names) or not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise InputError(f"the entries need identifiers that differ as their names, not {names}\n  hint: pass a dict")
    with setting(families, dict[str, Family]()) as known, setting(calls, Calls(closure_of)):
        entries = {name: _function_entry(each.declaration(), limits) for name, each in zip(names, functions)}
        limits.need_all_used()
        records = {name: family.variants() for name, family in known.items()}
        outputs = (value.type for entry in entries.values() for value in entry.body.results)
        for kind in objects.reachable([kind for kind in outputs if not isinstance(kind, graph.TensorType)], records):
            if isinstance(kind, FunctionType):
                entries[str(kind)] = _applier(kind)
    return Module(entries, records), [cls for family in known.values() for cls in family.classes]


def _function_entry(declared: Declaration, limits: Limits) -> graph.Function:
    declared.need_annotations("is an entry")
    state = current_calls()
    while True:
        try:
            return _entry(declared.annotated, lambda args: call(declared, args, "input {!r}"), limits, declared)
        except RecursError as found:
            state.recursive.add(found.code)
        except RecursionError:
            problem = "tracing recurs without end\n  hint: a function that calls itself needs @dv.function"
            raise ModelError(located(problem, declared.place)) from None
        except DynvmError as error:
            error.args = (located(str(error), declared.place),)
            raise


def _applier(kind: FunctionType) -> graph.Function:
    """The entry through which Python calls a closure. Its one output is the whole result."""

    def apply(args: dict[str, Any]) -> object:
        closure, *rest = args.values()
        return (closure(*rest),)

    return _entry(
        {"function": kind} | {f"argument_{at}": param for at, param in enumerate(kind.params, 1)}, apply, Limits()
    )


def _entry(
    params: Mapping[str, Annotation],
    body: Callable[[dict[str, object]], object],
    limits: Limits,
    declared: Declaration | None = None,
) -> graph.Function:
    kinds, _ = Dims().types(list(params.values()), trusted=False)
    with Builder().active() as builder, unrepeated():
        values, symbols = limits.inputs(list(zip(params, kinds)), builder)
        outputs = _named(explore(lambda: body({value.name: unpack(Tensor(value)) for value in values})))
        block = builder.block([pack(output) for output in outputs.values()], values, symbols)
    return graph.Function(block, tuple(outputs), _defaults(declared) if declared else {})


def _named(result: object) -> dict[str, object]:
    if result is None:
        raise ModelError("the function returns nothing")
    if isinstance(result, dict):
        return {str(name): item for name, item in result.items()}
    if not isinstance(result, tuple):
        return {"output": result}
    return dict(zip(getattr(result, "_fields", (f"output_{at}" for at in range(len(result)))), result))


def _defaults(declared: Declaration) -> dict[str, graph.Array]:
    found = {}
    for name, param in signature_of(declared.python).parameters.items():
        if param.default is param.empty:
            continue
        try:
            if isinstance(kind := erased(declared.annotated[name]), IntType):
                data = np.array(as_integer(param.default, kind), bool if kind.boolean else np.int64)
            elif isinstance(kind, BoxType):
                data = as_array(param.default, kind, None).copy()
            else:
                raise InputError("is no array or integer, as that of an entry must be")
        except DynvmError as error:
            raise ModelError(f"the default of {name} {error}") from None
        found[name] = graph.Array(data)
    return found
