"""`IOBinding`: inputs and outputs that are tied to a session by name, and may lie in the caller's own buffers.

The VM reads the inputs where they lie. Outputs are copied to their buffers once the run has succeeded and all of them
are known to fit. So a buffer may be bound as both an input and an output, and a run that fails changes none.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from dynvm.errors import InputError
from dynvm.ort import buffers
from dynvm.ort.buffers import Buffer, ElementType, Place
from dynvm.ort.descriptions import Description, NodeArg
from dynvm.ort.errors import restating
from dynvm.ort.missing import Partial
from dynvm.ort.values import OrtValue, need_value


class _Session(Protocol):
    _description: Description
    _place: Place


class IOBinding(Partial):
    """What `InferenceSession.io_binding` gives. A buffer that is bound by its address must outlive the runs."""

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, object] = {}
        self._targets: dict[str, OrtValue | Place] = {}  # an output's buffer, or where each run is to make a new one
        self._outputs: dict[str, OrtValue] = {}

    @restating(RuntimeError)
    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        """Bind an input to a NumPy array."""
        self._bind_input(name, arr_on_cpu)

    @restating(RuntimeError)
    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind an input to the contiguous memory at an address, on "cpu" or "cuda"."""
        place = buffers.place_named(device_type, device_id)
        self._bind_input(name, buffers.at_address(buffer_ptr, shape, buffers.dtype_named(element_type), place))

    @restating(RuntimeError)
    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an input to an `OrtValue`."""
        self._bind_input(name, need_value(ortvalue, f"input {name!r}")._data)

    @restating(RuntimeError)
    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind an output to the memory at an address. Without one, each run makes a new value on that device."""
        place = buffers.place_named(device_type, device_id)
        if buffer_ptr is None:
            return self._bind_output(name, place)
        if element_type is None or shape is None:
            with restating(ValueError):
                raise InputError(f"output {name!r} has a buffer_ptr, so it needs an element_type and a shape")
        buffer = buffers.at_address(buffer_ptr, shape, buffers.dtype_named(element_type), place)
        return self._bind_output(name, OrtValue(buffer))

    @restating(RuntimeError)
    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an output to the memory of an `OrtValue`."""
        self._bind_output(name, need_value(ortvalue, f"output {name!r}"))

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the latest run, in the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[object]:
        """Copies of the same, in the form that `run` gives."""
        return [_host_copy(value._data) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        """Unbind all inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind all outputs."""
        self._targets.clear()
        self._outputs.clear()

    @restating(RuntimeError)
    def synchronize_inputs(self) -> None:
        """Wait for all the work of the session's GPU, on any stream."""
        if gpu := self._session._place:
            gpu.call("cuCtxSynchronize")

    def synchronize_outputs(self) -> None:
        """Has nothing to wait for: the outputs are complete when a run returns."""

    def _bind_input(self, name: str, data: object) -> None:
        description = self._session._description
        _need_among(name, [*description.inputs, *description.initializers], "input")
        # ONNX Runtime copies between devices when it binds, so programs are free to reuse such a buffer at once.
        is_elsewhere = isinstance(data, Buffer) and buffers.place_of(data) is not self._session._place
        self._inputs[name] = _host_copy(data) if is_elsewhere else data

    def _bind_output(self, name: str, target: OrtValue | Place) -> None:
        _need_among(name, self._session._description.outputs, "output")
        if isinstance(target, OrtValue) and not target.has_value():
            target = None
        self._targets[name] = target
        self._outputs[name] = target if isinstance(target, OrtValue) else OrtValue(None)

    def _deliver(self, results: Mapping[str, OrtValue]) -> None:
        """Put a run's results where they are bound."""
        copies = []
        outputs = dict(self._outputs)
        for name, target in self._targets.items():
            result = results[name]
            if isinstance(target, OrtValue):
                buffers.need_fit(result._tensor(), target._tensor(), f"output {name!r}")
                copies.append((result._tensor(), target._tensor()))
            elif result.is_tensor():
                outputs[name] = OrtValue(buffers.moved(result._tensor(), target))
            else:
                outputs[name] = result
        for source, buffer in copies:
            buffers.copy(source, buffer)
        self._outputs = outputs


def _need_among(name: str, known: Sequence[NodeArg], side: str) -> None:
    if not any(each.name == name for each in known):
        names = ", ".join(repr(each.name) for each in known)
        raise InputError(f"unknown {side} {name!r}\n  hint: the model's {side}s are {names}")


def _host_copy(data: object) -> object:
    if isinstance(data, list):
        return list(map(_host_copy, data))
    if isinstance(data, np.ndarray | dict):
        return data.copy()
    return buffers.on_host(data) if isinstance(data, Buffer) else data
