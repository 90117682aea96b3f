"""Adds a call of a user's operator to the graph."""

from __future__ import annotations

import contextlib
import contextvars
import copy
from collections.abc import Callable, Iterator
from typing import Any

from dynvm.errors import ScriptError, UnsupportedError
from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.values import holds_run_time_values
from dynvm.ir import sizes
from dynvm.ir.graph import Read, TensorType
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.builder import Tensor, apply, current
from dynvm.ops.custom.code import Parameters
from dynvm.ops.custom.definitions import Definition, definition_of, output_dtypes
from dynvm.ops.custom.formula_tracing import trace_formulas
from dynvm.ops.custom.formulas import CustomFormula
from dynvm.ops.custom.kernel_tracing import KernelTracer, MakingTracer, ScanTracer, Tracer, flattened
from dynvm.ops.custom.kernels import CustomKernel, Program
from dynvm.ops.custom.shapes import bound_of, counted, has_several, map_result, on_symbols, shapes_in
from dynvm.ops.views import Window

_checked = contextvars.ContextVar("checked", default=True)


@contextlib.contextmanager
def checking(checked: bool) -> Iterator[None]:
    """Whether the kernels of the operators that are called meanwhile check their indices."""
    token = _checked.set(checked)
    try:
        yield
    finally:
        _checked.reset(token)


def with_attributes(instance: Any, change: Callable[[Any], Any]) -> Any:
    changed = copy.copy(instance)
    vars(changed).update({name: change(value) for name, value in vars(instance).items()})
    return changed


def apply_custom(instance: Any, inputs: list[Tensor | None]) -> Any:
    """The output of a user's operator, or a tuple if its shape function gives several. None is an absent input."""
    definition = definition_of(type(instance))
    assert definition is not None
    definition.admit(len(inputs))
    if narrow := [x.dtype for x in inputs if x and x.dtype.is_narrow]:
        raise UnsupportedError(f"{definition.title} cannot take {narrow[0]}\n  hint: cast it to {narrow[0].wide} first")
    if definition.shape is None:
        return _Call(definition, instance, inputs).made_outputs()
    result, conditions = on_symbols(definition.method("shape", instance, len(inputs)), inputs)
    if result is None:
        result = _Call(definition, instance, inputs).scanned_shapes()
    call = _Call(definition, instance, inputs)  # anew, with all that the shape function has proved
    for condition in conditions:
        call.parameters.note_condition(condition, current().facts.simplify)
    dtypes = output_dtypes(instance, inputs, len(shapes_in(result)))
    kinds = [TensorType(dtype, tuple(map(bound_of, shape))) for dtype, shape in zip(dtypes, shapes_in(result))]
    outputs = call.formulas(result, kinds) if definition.compute else call.kernel(result, kinds)
    return outputs if has_several(result) else outputs[0]


class _Call:
    def __init__(self, definition: Definition, instance: Any, inputs: list[Tensor | None]) -> None:
        self.definition, self.parameters = definition, Parameters()
        self.given = [x for x in inputs if x]
        self.types: list[Any] = [x and self.tensor_type(TensorType(x.dtype, x.shape)) for x in inputs]
        self.instance = with_attributes(instance, lambda v: self.abstract(v) if holds_run_time_values(v) else v)

    def abstract(self, item: Any) -> Any:
        return self.parameters.abstract(item, current().facts.simplify)

    def tensor_type(self, kind: TensorType) -> TensorType:
        """The type of an input or an output, as the operator's code sees it."""
        abstract = self.abstract(kind)
        self.parameters.note_tensor(abstract.shape)
        return abstract

    def method(self, name: str, outputs: int = 0) -> Any:
        return self.definition.method(name, self.instance, len(self.types), outputs)

    def run(self, name: str, program: Program, tracer: Tracer) -> tuple[Tensor, ...]:
        results = self.parameters.concrete(tuple(tracer.outputs.values()))
        return apply(CustomKernel(name, program, self.parameters.values, results), *self.given)

    def read(self, row: Tensor, bounds: list[Size]) -> tuple[Symbol, ...]:
        """The elements of `row`, which its kernel has checked against `bounds`."""

        def define() -> tuple[Symbol, ...]:
            symbols = tuple(Symbol(self.definition.title, upper=bound) for bound in bounds)
            current().add(Read(), [row], (), symbols)
            return symbols

        return current().once((_Call, row.value), define)

    def scanned_shapes(self) -> Any:
        tracer = ScanTracer(self.parameters, checked=True)
        program = tracer.run(self.method("shape"), self.types)
        (row,) = self.run(f"{self.definition.title}_shape", program, tracer)
        columns = list(zip(*map(flattened, tracer.returns)))
        symbols = self.read(row, [sizes.MAX_DIM] * len(columns)) if columns else ()
        # A size that needs no data stays what it is, and one that is given twice is one size.
        shared: dict[tuple[int, ...], Size] = {}
        found = []
        for column, symbol in zip(columns, symbols):
            fixed = all(map(self.parameters.decide, column)) and len(set(column)) == 1
            found.append(
                self.parameters.concrete(column[0]) if fixed else shared.setdefault((*map(id, column),), symbol)
            )
        first, sizes_found = tracer.returns[0], iter(found)
        bounds: dict[int, AtMost] = {}

        def size(given: Any, value: Size) -> Any:
            return bounds.setdefault(id(given), AtMost(value)) if isinstance(given, AtMost) else value

        shapes = tuple(tuple(size(given, next(sizes_found)) for given in shape) for shape in shapes_in(first))
        return map_result(shapes if has_several(first) else shapes[0], current().compact)

    def formulas(self, result: Any, kinds: list[TensorType]) -> tuple[Tensor, ...]:
        refuse_formula(self.definition, result, kinds)
        outputs = list(map(self.tensor_type, kinds))
        formulas = trace_formulas(self.method("compute"), self.types, outputs, has_several(result), self.parameters)
        ops = (
            CustomFormula(self.definition.title, f, self.parameters.values, kind) for f, kind in zip(formulas, kinds)
        )
        return tuple(apply(op, *self.given) for op in ops)

    def kernel(self, result: Any, kinds: list[TensorType]) -> tuple[Tensor, ...]:
        tracer, bounds = KernelTracer(self.parameters, _checked.get()), tuple(each.bound for each in counted(result))
        outputs, limits = list(map(self.tensor_type, kinds)), self.abstract(bounds)
        program = tracer.run(self.method("kernel", len(kinds)), self.types, outputs, limits)
        roomy = self.run(self.definition.title, program, tracer)
        counts = dict(zip(map(id, counted(result)), self.read(roomy[-1], list(bounds)) if bounds else ()))

        def cut(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
            extents = tuple(counts[id(size)] if isinstance(size, AtMost) else size for size in shape)
            return x if extents == shape else apply(Window((0,) * len(shape), (1,) * len(shape), extents), x)

        return tuple(map(cut, roomy, shapes_in(result)))

    def made_outputs(self) -> Any:
        tracer = MakingTracer(self.parameters, _checked.get())
        program = tracer.run(self.method("kernel"), self.types)
        if tracer.returned is None:
            raise self.method("kernel").error("an assertion of this kernel fails for every input", 1)
        for condition, message in self.parameters.concrete(tuple(tracer.conditions)):
            current().require(condition, message)
        outputs, returned = self.run(self.definition.title, program, tracer), tracer.returned
        return tuple(outputs[position] for position in returned) if isinstance(returned, tuple) else outputs[returned]


def refuse_formula(definition: Definition, result: Any, kinds: list[Any]) -> None:
    """Refuse shapes that `compute` cannot fill."""
    assert definition.compute is not None
    problem: ScriptError | None = None
    if counted(result):
        problem = definition.compute.error("`compute` cannot report the count of an `at_most`: write a `kernel`", 1)
    elif any(kind.shape != kinds[0].shape for kind in kinds):
        problem = definition.compute.error("the outputs of `compute` must have one shape: write a `kernel`", 1)
    if problem:
        raise problem
