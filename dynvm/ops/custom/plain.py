"""Runs a user's operator as plain Python on NumPy arrays: what the compiled operator is meant to compute."""

from __future__ import annotations

from typing import Any

import numpy as np

from dynvm.errors import DataError, InputError, ShapeError, located
from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.values import described
from dynvm.ir.dtypes import IN_SCRIPTS
from dynvm.ir.graph import TensorType
from dynvm.ops.custom.building import refuse_formula
from dynvm.ops.custom.definitions import Definition, definition_of, output_dtypes
from dynvm.ops.custom.kernel_tracing import counts_in, miscounted
from dynvm.ops.custom.shapes import bound_of, counted, has_several, shapes_in, unfit_size


def run_plain(instance: Any, *arrays: Any, fill: int = 0) -> Any:
    """The output, or a tuple of them. An exception in the user's code is left as it is, for a debugger.

    Outputs start as `fill`, so two runs show which elements a kernel leaves unwritten.
    """
    definition = definition_of(type(instance))
    assert definition is not None
    definition.admit(len(arrays))
    inputs = [array if array is None else _read_only(array) for array in arrays]
    if definition.shape is None:
        return definition.method("kernel", instance, len(inputs))(*inputs)
    result = plain_shapes(instance, *inputs)
    shapes = shapes_in(result)
    dtypes = output_dtypes(instance, inputs, len(shapes))
    kinds = [TensorType(dtype, tuple(int(bound_of(size)) for size in shape)) for dtype, shape in zip(dtypes, shapes)]
    outputs = [np.full(kind.shape, fill, kind.dtype.numpy) for kind in kinds]
    if definition.compute:
        refuse_formula(definition, result, kinds)
        _fill(definition, instance, inputs, outputs, has_several(result))
    else:
        counts = _counts(
            definition, definition.method("kernel", instance, len(inputs), len(outputs))(*inputs, *outputs), result
        )
        cuts = (
            tuple(slice(counts[id(size)] if isinstance(size, AtMost) else None) for size in shape) for shape in shapes
        )
        outputs = [output[*cut, ...].copy() for output, cut in zip(outputs, cuts)]
    return tuple(outputs) if has_several(result) else outputs[0]


def plain_shapes(instance: Any, *inputs: Any) -> Any:
    """What the shape function returns, once it is known to be well formed."""
    definition: Any = definition_of(type(instance))
    result = _listed(definition.method("shape", instance, len(inputs))(*inputs))
    try:
        shapes = shapes_in(result)
    except TypeError as fault:
        raise definition.shape.error(str(fault), 1) from None
    for shape in shapes:
        for axis, size in enumerate(int(bound_of(size)) for size in shape):
            if size < 0:
                raise ShapeError(located(str(unfit_size(size, axis)), definition.shape.place(1)))
    return result


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.int64:
        return tuple(value.tolist())
    return tuple(map(_listed, value)) if isinstance(value, tuple) else value


def _read_only(array: Any) -> np.ndarray:
    view = np.asarray(array, order="C").view()
    if view.dtype.name not in IN_SCRIPTS:
        raise InputError(f"an input cannot have the dtype {view.dtype}\n  hint: the dtypes are {', '.join(IN_SCRIPTS)}")
    view.flags.writeable = False
    return view


def _fill(definition: Definition, instance: Any, inputs: list[Any], outputs: list[np.ndarray], several: bool) -> None:
    compute = definition.method("compute", instance, len(inputs))
    for index in np.ndindex(outputs[0].shape):
        given = compute(index, *inputs)
        values = given if several and isinstance(given, tuple) else (given,)
        if len(values) != len(outputs) or not all(isinstance(value, (int, float, np.generic)) for value in values):
            raise compute.error(f"`compute` must return a number for each output, not {described(given)}", 1)
        for output, value in zip(outputs, values):
            output[index] = value


def _counts(definition: Definition, returned: Any, result: Any) -> dict[int, int]:
    kernel: Any = definition.kernel
    bounds = counted(result)
    if not bounds and returned is not None:
        raise kernel.error("a kernel writes its outputs and returns nothing", 1)
    try:
        counts = counts_in(returned, len(bounds))
    except TypeError as fault:
        raise kernel.error(str(fault), 1) from None
    for count, each in zip(counts, bounds):
        if not isinstance(count, (int, np.integer, np.bool_)):
            raise kernel.error(f"a count must be an integer, not {described(count)}", 1)
        if not 0 <= count <= each.bound:
            raise DataError(located(str(miscounted(int(count), int(each.bound))), kernel.place(1)))
    return {id(each): int(count) for count, each in zip(counts, bounds)}
