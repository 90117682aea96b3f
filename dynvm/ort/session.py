"""`InferenceSession`: a VM, and what ONNX Runtime would tell of its model."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dynvm.errors import DeviceError, InputError, ResourceError, UnsupportedError
from dynvm.ort.compiling import compiled
from dynvm.ort.descriptions import ModelMetadata, NodeArg
from dynvm.ort.missing import Partial
from dynvm.ort.options import RunOptions, SessionOptions
from dynvm.ort.providers import CPU, open_device, requested
from dynvm.system.shielding import shielded
from dynvm.vm.devices import target_of
from dynvm.vm.machine import VirtualMachine, terminable

_Providers = Sequence[str | tuple[str, Mapping[str, object]]] | None
_ProviderOptions = Sequence[Mapping[str, object]] | None


class InferenceSession(Partial):
    """`InferenceSession(path_or_bytes, sess_options=None, providers=None, provider_options=None)` compiles an ONNX
    model, or takes it from the cache. Python threads may share it.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: _Providers = None,
        provider_options: _ProviderOptions = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise InputError(f"a model must be a path or bytes, not {type(path_or_bytes).__name__}")
        _need_ours("sess_options", sess_options, SessionOptions)
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._options = sess_options or SessionOptions()
        self._choose(requested(providers, provider_options))

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs that are named, in that order, or all of them if none is. An input that is None is left out."""
        positions = [] if output_names is None else self._positions_of(output_names)
        _need_ours("run_options", run_options, RunOptions)
        machine = self._machine
        if run_options is not None:
            if run_options.terminate:
                raise ResourceError("the run was not started, since its RunOptions have `terminate` set")
            machine = terminable(machine, run_options._terminate_word)
        if isinstance(input_feed, Mapping):
            input_feed = {name: value for name, value in input_feed.items() if value is not None}
        outputs = machine.run(input_feed)
        return [outputs[position] for position in positions] or outputs

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer."""
        return list(self._description.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have one, and so may be left out."""
        return list(self._description.initializers)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs. Their shapes are as declared, completed or corrected by what the compiler proved."""
        return list(self._description.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says of itself."""
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        """The options that the session was given."""
        return self._options

    def get_providers(self) -> list[str]:
        """The first is where the whole model runs. The CPU's is always the last."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each of the providers, the options that are in effect."""
        return {self._provider: {"device_id": self._device.partition(":")[2] or "0"}} | {CPU: {}}

    def set_providers(self, providers: _Providers = None, provider_options: _ProviderOptions = None) -> None:
        """Move to the first of these providers that can run the model."""
        self._choose(requested(providers, provider_options))

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Does nothing either."""

    def end_profiling(self) -> str:
        """The empty name, since no profile is written."""
        return ""

    def _choose(self, providers: dict[str, Mapping[str, object]]) -> None:
        problem = None
        for provider, options in providers.items():
            if provider == CPU:
                break
            try:
                return self._start(provider, options)
            except (DeviceError, UnsupportedError) as error:
                problem = type(error)(f"{provider} cannot be used: {error}")
                warnings.warn(str(problem), stacklevel=3)
        if problem and self._options._entries.get("session.disable_cpu_ep_fallback") == "1":
            raise problem
        return self._start(CPU, {})

    @shielded()
    def _start(self, provider: str, options: Mapping[str, object]) -> None:
        device, threads = open_device(provider, options), self._options.intra_op_num_threads
        executable, description = compiled(self._source, target_of(device), self._options._dims)
        self._machine = VirtualMachine(executable, device=device, threads=None if threads in (0, -1) else threads)
        self._provider, self._device, self._description = provider, device, description
        self._positions = {output.name: position for position, output in enumerate(description.outputs)}

    def _positions_of(self, names: Iterable[str] | None) -> list[int]:
        if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
            raise InputError(f"output_names must be a list of names, or None, not {type(names).__name__}")
        positions = []
        for name in names:
            if not isinstance(name, str) or name not in self._positions:
                known = ", ".join(map(repr, self._positions))
                raise InputError(f"unknown output {name!r}\n  hint: the model's outputs are {known}")
            positions.append(self._positions[name])
        return positions


def _need_ours(name: str, options: object, wanted: type) -> None:
    if options is not None and not isinstance(options, wanted):
        kind = type(options)
        raise InputError(f"{name} must be dynvm.ort's {wanted.__name__}, not {kind.__module__}.{kind.__name__}")
