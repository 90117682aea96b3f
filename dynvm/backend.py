"""ONNX's standard backend interface. This module can be passed wherever an `onnx.backend.base.Backend` is expected."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from dynvm import api
from dynvm.bytecode.executable import Executable
from dynvm.errors import DeviceError, DynvmError, InputError
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.frontend.onnx.reader import NEWEST_OPSET
from dynvm.gpu.cuda.driver import Driver, libcuda
from dynvm.vm.machine import VirtualMachine

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


class _Prepared(BackendRep):
    def __init__(self, executable: Executable, machine: VirtualMachine) -> None:
        self._machine = machine
        self._inputs = executable.inputs
        self._outputs = namedtupledict("Outputs", [spec.name for spec in executable.outputs])

    def run(self, inputs: object, **kwargs: object) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [spec.name for spec in self._inputs if spec.default is None or len(given) == len(self._inputs)]
            if len(given) > len(names):
                raise InputError(f"{len(given)} inputs given, but the model takes {names}")
            inputs = dict(zip(names, given))
        return self._outputs(*self._machine.run(inputs))


def supports_device(device: str) -> bool:
    """True for "CPU", and for "CUDA" if this machine has an NVIDIA GPU."""
    if _TARGETS.get(device) == "cuda":
        try:
            Driver(libcuda())
        except DynvmError:
            return False
    return device in _TARGETS


def is_compatible(
    model: object, device: str = "CPU", *, operators: Mapping[str, type] | None = None, **kwargs: object
) -> bool:
    """Whether `prepare` accepts the model and the device. It compiles no kernel."""
    try:
        import_onnx(model, operators)
    except DynvmError:
        return False
    return supports_device(device)


def prepare(
    model: object,
    device: str = "CPU",
    *,
    operators: Mapping[str, type] | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    **kwargs: object,
) -> BackendRep:
    """Compile a model. The result's `run` takes a dict, a list or one array, and gives a tuple that names index too.

    A list may leave out all the inputs that have initializers. Other keywords are ignored, since ONNX's test runner
    passes its own.
    """
    if device not in _TARGETS:
        raise DeviceError(f"the device {device!r} is not available\n  hint: the devices are 'CPU' and 'CUDA'")
    executable = api.compile(model, _TARGETS[device], operators=operators)
    return _Prepared(executable, VirtualMachine(executable, threads=threads, memory_limit=memory_limit))


def run_model(model: object, inputs: object, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """`prepare`, and one run."""
    return prepare(model, device, **kwargs).run(inputs)


def _declared(name: str, value: np.ndarray | list[np.ndarray]) -> onnx.ValueInfoProto:
    is_sequence = isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)
    if is_sequence and not value:
        raise InputError(f"input {name!r} is an empty list, which has no dtype\n  hint: declare it in a model")
    array = np.asarray(value[0] if is_sequence else value)
    code = onnx.TensorProto.STRING if array.dtype.kind in "OSU" else helper.np_dtype_to_tensor_dtype(array.dtype)
    if is_sequence:
        return helper.make_tensor_sequence_value_info(name, code, [None] * array.ndim)
    return helper.make_tensor_value_info(name, code, array.shape)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node, by default under the newest opset, on a dict or on a list with a value for each named input."""
    names = list(filter(None, node.input))
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise InputError(f"{len(inputs)} inputs given, but the node takes {names}")
        inputs = dict(zip(names, inputs))
    declared = [_declared(name, value) for name, value in inputs.items()]
    graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=n) for n in node.output if n])
    opset = helper.make_opsetid("", opset_version or NEWEST_OPSET)
    return run_model(helper.make_model(graph, opset_imports=[opset]), inputs, device, **kwargs)
