"""Runs a user's operator as plain Python on NumPy arrays: what the compiled operator is meant to compute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from dynvm.errors import DataError, InputError, ShapeError, located
from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.values import described
from dynvm.ir.dtypes import NUMERIC
from dynvm.ops.custom.definitions import InputOutline, Method, definition_of, output_dtypes
from dynvm.ops.custom.kernel_tracing import counts_in, miscounted
from dynvm.shape_funcs.results import OutputShapes, unfit_size

Inputs: TypeAlias = Sequence[np.ndarray | None]  # None is an absent input.


def run_plain(instance: object, *arrays: object, fill: int = 0) -> np.ndarray | tuple[np.ndarray, ...]:
    """The output, or a tuple of them. An exception in the user's code is left as it is, for a debugger.

    Outputs start as `fill`, so two runs show which elements a kernel leaves unwritten.
    """
    definition = definition_of(type(instance))
    assert definition is not None
    definition.admit(len(arrays))
    given = [None if array is None else np.asarray(array, order="C") for array in arrays]
    inputs = [None if array is None else _as_input(array) for array in given]
    if definition.shape is None:
        return definition.method("kernel", instance, len(inputs)).bound(*inputs)
    shapes = _shapes(definition.method("shape", instance, len(inputs)), inputs)
    outlines = [None if array is None else InputOutline(array.dtype, array.ndim) for array in given]
    dtypes = output_dtypes(instance, outlines, len(shapes.shapes))
    outputs = [np.full(shape, fill, dtype.wide.numpy) for dtype, shape in zip(dtypes, shapes.bounds)]
    if definition.compute:
        definition.admit_formula(shapes)
        _run_formula(definition.method("compute", instance, len(inputs)), inputs, outputs, shapes.several)
    else:
        outputs = _run_kernel(definition.method("kernel", instance, len(inputs), len(outputs)), inputs, outputs, shapes)
    rounded = tuple(output.astype(dtype.numpy) for output, dtype in zip(outputs, dtypes))
    return rounded if shapes.several else rounded[0]


def _as_input(array: np.ndarray) -> np.ndarray:
    """`array` as a script gets it: in a dtype that kernels compute in, and read-only."""
    if array.dtype.name not in NUMERIC:
        raise InputError(f"an input cannot have the dtype {array.dtype}\n  hint: the dtypes are {', '.join(NUMERIC)}")
    view = array.astype(NUMERIC[array.dtype.name].wide.numpy, copy=False).view()
    view.flags.writeable = False
    return view


def _shapes(method: Method, inputs: Inputs) -> OutputShapes:
    result = _with_vectors_listed(method.bound(*inputs))
    try:
        shapes = OutputShapes.of(result).map(int)
    except TypeError as fault:
        raise method.error(str(fault)) from None
    for shape in shapes.bounds:
        for axis, size in enumerate(shape):
            if size < 0:
                raise ShapeError(located(str(unfit_size(size, axis)), method.place))
    return shapes


def _with_vectors_listed(value: object) -> object:
    """A shape may be returned as a vector of int64."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.int64:
        return tuple(value.tolist())
    return tuple(map(_with_vectors_listed, value)) if isinstance(value, tuple) else value


def _run_formula(method: Method, inputs: Inputs, outputs: list[np.ndarray], several: bool) -> None:
    compute = method.bound
    for index in np.ndindex(outputs[0].shape):
        given = compute(index, *inputs)
        values = given if several and isinstance(given, tuple) else (given,)
        if len(values) != len(outputs) or not all(isinstance(value, (int, float, np.generic)) for value in values):
            raise method.error(f"`compute` must return a number for each output, not {described(given)}")
        for output, value in zip(outputs, values):
            output[index] = value


def _run_kernel(method: Method, inputs: Inputs, outputs: list[np.ndarray], shapes: OutputShapes) -> list[np.ndarray]:
    """The outputs, cut to the counts that the kernel returns."""
    returned = method.bound(*inputs, *outputs)
    if not shapes.counts and returned is not None:
        raise method.error("a kernel writes its outputs and returns nothing")
    try:
        reported = counts_in(returned, len(shapes.counts))
    except TypeError as fault:
        raise method.error(str(fault)) from None
    lengths: dict[AtMost, int] = {}
    for count, length in zip(shapes.counts, reported):
        if not isinstance(length, (int, np.integer, np.bool_)):
            raise method.error(f"a count must be an integer, not {described(length)}")
        lengths[count] = int(length)
        if not 0 <= lengths[count] <= count.bound:
            raise DataError(located(str(miscounted(lengths[count], count.bound)), method.place))
    kept = []
    for output, shape in zip(outputs, shapes.shapes):
        window = (slice(lengths[size] if isinstance(size, AtMost) else None) for size in shape)
        kept.append(output[*window, ...])
    return kept
