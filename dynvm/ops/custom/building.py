"""Adds a call of a user's operator to the graph."""

from __future__ import annotations

import contextlib
import contextvars
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from dynvm.errors import UnsupportedError
from dynvm.hybrid.values import holds_run_time_values
from dynvm.ir.dtypes import int64, string
from dynvm.ir.graph import TensorType
from dynvm.ops.builder import ONLY_LABELS, Tensor, apply, current
from dynvm.ops.custom.definitions import Definition, InputOutline, Method, MethodName, definition_of, output_dtypes
from dynvm.ops.custom.formula_tracing import trace_formulas
from dynvm.ops.custom.kernel_tracing import KernelTracer, MakingTracer, ScanTracer
from dynvm.ops.custom.shapes import on_symbols
from dynvm.ops.formulas import Compute
from dynvm.ops.lowered.kernels import LoopKernel
from dynvm.ops.lowered.parameters import Parameters
from dynvm.shape_funcs.results import OutputShapes

T = TypeVar("T")
_checked = contextvars.ContextVar("checked", default=True)


@contextlib.contextmanager
def checking(checked: bool) -> Iterator[None]:
    """Whether the kernels of the operators that are called meanwhile check their indices."""
    token = _checked.set(checked)
    try:
        yield
    finally:
        _checked.reset(token)


def with_attributes(instance: T, change: Callable[[object], object]) -> T:
    changed = copy.copy(instance)
    vars(changed).update({name: change(value) for name, value in vars(instance).items()})
    return changed


def apply_custom(instance: object, inputs: Sequence[Tensor | None]) -> Tensor | tuple[Tensor, ...]:
    """The output of a user's operator, or a tuple if its shape function gives several. None is an absent input.

    As a built-in operator does, it computes on the wide form of a narrow dtype, and a narrow output is rounded after.
    """
    builder = current()
    definition = definition_of(type(instance))
    assert definition is not None
    definition.admit(len(inputs))
    if any(x and x.dtype is string for x in inputs):
        raise UnsupportedError(f"{type(instance).__name__} cannot take strings{ONLY_LABELS}")
    wide_inputs = [x and builder.widen(x) for x in inputs]
    if definition.shape is None:
        return _Application(definition, instance, wide_inputs).made_outputs()
    shapes, conditions = on_symbols(definition.method("shape", instance, len(inputs)), wide_inputs)
    if shapes is None:
        shapes = _Application(definition, instance, wide_inputs).scanned_shapes()
    # This is made only now, so that its sizes are simplified by all that the shape function has proved.
    application = _Application(definition, instance, wide_inputs)
    for condition in conditions:
        application.parameters.note_condition(condition, builder.facts.simplify)
    outlines = [InputOutline(x.dtype.numpy, x.ndim) if x else None for x in inputs]
    dtypes = output_dtypes(instance, outlines, len(shapes.shapes))
    kinds = [TensorType(dtype.wide, shape) for dtype, shape in zip(dtypes, shapes.bounds)]
    wide_outputs = application.formulas(shapes, kinds) if definition.compute else application.kernel(shapes, kinds)
    outputs = tuple(map(builder.narrow, wide_outputs, dtypes))
    return outputs if shapes.several else outputs[0]


class _Application:
    """One of an operator's methods, lowered for the inputs of one call. It sees their sizes as `parameters`."""

    def __init__(self, definition: Definition, instance: object, inputs: Sequence[Tensor | None]) -> None:
        self.definition = definition
        self.parameters = Parameters()
        self.given = [x for x in inputs if x]
        self.types = [self._abstract_type(TensorType(x.dtype, x.shape)) if x else None for x in inputs]
        self.instance = with_attributes(instance, self._abstract_attribute)

    def _abstract(self, item: T) -> T:
        return self.parameters.abstract(item, current().facts.simplify)

    def _abstract_attribute(self, value: object) -> object:
        return self._abstract(value) if holds_run_time_values(value) else value

    def _abstract_type(self, kind: TensorType) -> TensorType:
        """The type of an input or an output, as the operator's code sees it."""
        abstract = self._abstract(kind)
        self.parameters.note_tensor(abstract.shape)
        return abstract

    def _method(self, name: MethodName, outputs: int = 0) -> Method:
        return self.definition.method(name, self.instance, len(self.types), outputs)

    def scanned_shapes(self) -> OutputShapes:
        tracer = ScanTracer(self.parameters, checked=True)
        code = tracer.run(self._method("shape"), self.types)
        row_type = TensorType(int64, (tracer.row_length,))
        op = LoopKernel(f"{self.definition.title}_shape", code, self.parameters.values, (row_type,))
        (row,) = apply(op, *self.given)
        return current().read_scanned_shapes(self.definition.title, row, tracer, self.parameters.meanings)

    def formulas(self, shapes: OutputShapes, kinds: list[TensorType]) -> tuple[Tensor, ...]:
        self.definition.admit_formula(shapes)
        outputs = [self._abstract_type(kind) for kind in kinds]
        formulas = trace_formulas(self._method("compute"), self.types, outputs, shapes.several, self.parameters)
        operand_shapes = [x.shape for x in self.given]
        ops = [Compute.of(self.definition.title, each, self.parameters.values, operand_shapes) for each in formulas]
        return tuple(apply(op, *self.given) for op in ops)

    def kernel(self, shapes: OutputShapes, kinds: list[TensorType]) -> tuple[Tensor, ...]:
        tracer = KernelTracer(self.parameters, _checked.get())
        outputs = [self._abstract_type(kind) for kind in kinds]
        bounds = self._abstract(tuple(count.bound for count in shapes.counts))
        code = tracer.run(self._method("kernel", len(kinds)), self.types, outputs, bounds)
        op = LoopKernel(self.definition.title, code, self.parameters.values, tuple(kinds), shapes.count_numbers)
        return apply(op, *self.given)

    def made_outputs(self) -> Tensor | tuple[Tensor, ...]:
        """For a kernel that makes its outputs with `output_tensor`."""
        tracer = MakingTracer(self.parameters, _checked.get())
        method = self._method("kernel")
        code = tracer.run(method, self.types)
        if tracer.returned is None:
            raise method.error("an assertion of this kernel fails for every input")
        for condition, message in self.parameters.concrete(tuple(tracer.conditions)):
            current().require(condition, message)
        kinds = self.parameters.concrete(tuple(tracer.outputs.values()))
        outputs = apply(LoopKernel(self.definition.title, code, self.parameters.values, kinds), *self.given)
        if isinstance(tracer.returned, tuple):
            return tuple(outputs[position] for position in tracer.returned)
        return outputs[tracer.returned]
