"""`InferenceSession`: a VM, and what ONNX Runtime would tell of its model."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dynvm.errors import DeviceError, DynvmError, InputError, ModelError, ResourceError, ShapeError, UnsupportedError
from dynvm.ort import entries
from dynvm.ort.binding import IOBinding
from dynvm.ort.compiling import compiled
from dynvm.ort.defaults import DEFAULTS, WARNING
from dynvm.ort.descriptions import ModelMetadata, NodeArg
from dynvm.ort.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile, restated, restating
from dynvm.ort.missing import Partial
from dynvm.ort.options import RunOptions, SessionOptions
from dynvm.ort.providers import CPU, ProviderOptions, Providers, need_deterministic, open_provider, requested
from dynvm.ort.values import OrtValue
from dynvm.system.shielding import shielded
from dynvm.vm.device_arrays import DeviceArray
from dynvm.vm.devices import target_of
from dynvm.vm.machine import VirtualMachine, seed_randomness, terminable

if TYPE_CHECKING:
    from dynvm.ort.background import Callback
    from dynvm.ort.tracing import Tracer


class InferenceSession(Partial):
    """`InferenceSession(path_or_bytes, sess_options=None, providers=None, provider_options=None)` compiles an ONNX
    model, or takes it from the cache. Python threads may share it.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            problem = f"a model must be a path or bytes, not {type(path_or_bytes).__name__}"
            raise restated(InputError(problem), InvalidArgument, TypeError)
        _need_ours("sess_options", sess_options, SessionOptions)
        if kwargs.get("read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL")) in (1, "1"):
            raise restated(UnsupportedError("options cannot be read from the model\n  hint: set them in sess_options"))
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._sess_options = options = sess_options or SessionOptions()
        self._enable_fallback = kwargs.get("enable_fallback", True) in (1, "1")
        self._tracer: Tracer | None = None
        self._profiling_start = 0
        try:
            wanted = requested(providers, provider_options)
        except InputError as error:
            if not self._enable_fallback:
                raise
            self._warn(f"{error}, so the CPU is used", stacklevel=2)
            wanted = {}
        self._choose(wanted or options._providers, starts_profiling=options.enable_profiling)
        if options.optimized_model_filepath:
            self._save_model()

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs that are named, in that order, or all of them if none is. An input that is None is left out."""
        outputs = self._run(self._positions_of(output_names), input_feed, run_options)
        return list(map(_on_host, outputs)) if self._place else outputs

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the outputs are `OrtValue`s, on the CPU."""
        positions = self._positions_of(output_names)
        outputs = self._run(positions, input_dict_ort_values, run_options)
        return self._values(positions, map(_on_host, outputs))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, object],
        callback: "Callback",
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread runs, and calls `callback(outputs, user_data, error)`; "" is no error."""
        from dynvm.ort import background

        if not callable(callback):
            raise restated(InputError(f"the callback cannot be called: it is {callback!r}"), InvalidArgument, TypeError)
        feed = dict(input_feed)
        if missing := self._missing_from(feed):
            raise restated(InputError(f"missing input {', '.join(missing)}"), InvalidArgument, ValueError)
        names = [self._description.outputs[position].name for position in self._positions_of(output_names)]
        background.start(lambda: self.run(names, feed, run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        """A new binding, with nothing bound."""
        return IOBinding(self)

    @restating(RuntimeError)
    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run on the bound inputs. The bound outputs are complete when it returns."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise restated(InputError("the binding must be one of this session's"), InvalidArgument, ValueError)
        if not (names := list(iobinding._targets)):
            raise InputError("no output is bound\n  hint: call bind_output")
        positions = self._positions_of(names)
        outputs = self._run(positions, iobinding._inputs, run_options)
        iobinding._deliver(dict(zip(names, self._values(positions, outputs))))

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
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The first is where the whole model runs. The CPU's is always the last."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each of the providers, the options that are in effect."""
        return {self._provider.name: dict(self._provider.options)} | {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Move to the first of these providers that can run the model."""
        self._choose(requested(providers, provider_options))

    def disable_fallback(self) -> None:
        """From now on, `set_providers` fails if the CPU is not in the list and no provider in it can be used."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        """Undo that. Either way, a run that fails is never tried again on another provider."""
        self._enable_fallback = True

    @restating()
    def end_profiling(self) -> str:
        """Write the trace and give its name, or "" if none is being recorded."""
        tracer, self._tracer = self._tracer, None
        return tracer.end() if tracer else ""

    def get_profiling_start_time_ns(self) -> int:
        """When the trace's clock started, in nanoseconds since the epoch, or 0 without `enable_profiling`."""
        return self._profiling_start

    def _warn(self, message: str, stacklevel: int) -> None:
        options = self._sess_options
        if (DEFAULTS.severity if options.log_severity_level < 0 else options.log_severity_level) <= WARNING:
            warnings.warn(f"{options.logid}: {message}" if options.logid else message, stacklevel=stacklevel + 1)

    def _choose(self, providers: Mapping[str, Mapping[str, str]], starts_profiling: bool = False) -> None:
        problem = None
        for name, options in providers.items():
            if name == CPU:
                break
            try:
                return self._start(name, options, starts_profiling)
            except (DeviceError, UnsupportedError) as error:
                problem = type(error)(f"{name} cannot be used: {error}")
                self._warn(str(problem), stacklevel=3)
        is_forbidden = self._sess_options._entries.get(entries.NO_CPU_FALLBACK) == "1"
        if problem and (is_forbidden or not (self._enable_fallback or CPU in providers)):
            raise restated(problem)
        return self._start(CPU, {}, starts_profiling)

    @restating()
    @shielded()
    def _start(self, name: str, provider_options: Mapping[str, str], starts_profiling: bool) -> None:
        options = self._sess_options
        provider = open_provider(name, provider_options)
        tracer = _new_tracer(options.profile_file_prefix) if starts_profiling else self._tracer
        started = time.perf_counter_ns()
        try:
            target = target_of(provider.device)
            executable, description = compiled(
                self._source, target, options._dims, options._edits, options._data_folder
            )
        except ModelError as error:
            raise self._load_error(error) from None
        if options.use_deterministic_compute:
            need_deterministic(executable)
        threads = None if options.intra_op_num_threads in (0, -1) else options.intra_op_num_threads
        machine = VirtualMachine(
            executable, device=provider.device, threads=threads, memory_limit=provider.memory_limit
        )
        if DEFAULTS.seed is not None:
            seed_randomness(machine, DEFAULTS.seed)
        if tracer:
            tracer.attach(machine, name, started)
            self._profiling_start = tracer.start_time_ns
        self._machine, self._description, self._tracer = machine, description, tracer
        self._provider, self._place = provider, provider.driver
        self._providers = list(dict.fromkeys([name, CPU]))
        self._positions = {output.name: position for position, output in enumerate(description.outputs)}

    def _load_error(self, error: ModelError) -> DynvmError:
        if isinstance(self._source, Path) and not os.path.exists(self._source):
            return restated(error, NoSuchFile)
        from dynvm.ort.editing import is_parsable

        return restated(error) if is_parsable(self._source) else restated(error, InvalidProtobuf, InvalidArgument)

    @restating()
    def _save_model(self) -> None:
        from dynvm.ort.editing import edited, save_model

        options = self._sess_options
        path = Path(options.optimized_model_filepath)
        data_name = options._entries.get(entries.SAVED_DATA_FILE, "")
        threshold = int(options._entries.get(entries.SAVED_DATA_THRESHOLD, 1024))
        save_model(edited(self._source, options._edits, options._data_folder), path, data_name, threshold)
        self._warn(f"{path} has the model's own nodes, since dynvm's optimisations have no form in ONNX", stacklevel=4)

    def _run(self, positions: list[int], feed: Mapping[str, object], options: RunOptions | None) -> list[Any]:
        """The outputs at those positions, or all of them. They are on the GPU if an input is."""
        try:
            if isinstance(feed, Mapping):
                feed = {
                    name: value._as_input(self._place) if type(value) is OrtValue else value
                    for name, value in feed.items()
                    if value is not None
                }
            terminate = None if options is None else self._checked(options, positions)._terminate_word
            if self._provider.user_stream and self._place:
                self._place.call("cuStreamSynchronize", self._provider.user_stream)
            if tracer := self._tracer:
                outputs = tracer.run(feed, terminate)
            else:
                outputs = (self._machine if terminate is None else terminable(self._machine, terminate)).run(feed)
            if self._place and any(isinstance(value, DeviceArray) for value in feed.values()):
                self._place.call("cuStreamSynchronize", None)  # The caller is free to reuse the inputs' memory.
        except DynvmError as error:
            raise self._run_error(error, feed) from None
        return [outputs[position] for position in positions] or outputs

    def _checked(self, options: RunOptions, positions: list[int]) -> RunOptions:
        _need_ours("run_options", options, RunOptions)
        if options.terminate:
            raise ResourceError("the run was not started, since its RunOptions have `terminate` set")
        if options.only_execute_path_to_fetches and 0 < len(set(positions)) < len(self._positions):
            problem = "only_execute_path_to_fetches cannot leave out outputs, since the model is compiled whole"
            raise UnsupportedError(f"{problem}\n  hint: cut the model with onnx.utils.extract_model")
        return options

    def _run_error(self, error: DynvmError, feed: Mapping[str, object]) -> DynvmError:
        if isinstance(error, InputError) and isinstance(feed, Mapping) and self._missing_from(feed):
            return restated(error, InvalidArgument, ValueError)
        if isinstance(error, ShapeError):
            declared = [*self._description.inputs, *self._description.initializers]
            tensors = (arg for arg in declared if arg.name in feed and arg.type.startswith("tensor"))
            fits = all(_has_shape(feed[arg.name], arg.shape) for arg in tensors)
            return restated(error, Fail if fits else InvalidArgument)
        return restated(error)

    def _missing_from(self, feed: Mapping[str, object]) -> list[str]:
        required = (arg.name for arg in self._description.inputs if not arg.type.startswith("optional"))
        return [name for name in required if name not in feed]

    def _values(self, positions: list[int], outputs: Iterable[object]) -> list[OrtValue]:
        declared = [self._description.outputs[position] for position in positions] or self._description.outputs
        return [OrtValue(output, arg.type) for output, arg in zip(outputs, declared)]

    def _positions_of(self, names: Iterable[str] | None) -> list[int]:
        if names is None:
            return []
        if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
            problem = f"output_names must be a list of names, or None, not {type(names).__name__}"
            raise restated(InputError(problem), InvalidArgument, TypeError)
        positions = []
        for name in names:
            if not isinstance(name, str) or name not in self._positions:
                known = ", ".join(map(repr, self._positions))
                raise restated(InputError(f"unknown output {name!r}\n  hint: the model's outputs are {known}"))
            positions.append(self._positions[name])
        return positions


def _new_tracer(prefix: str) -> "Tracer":
    from dynvm.ort.tracing import Tracer

    return Tracer(prefix)


def _on_host(output: object) -> object:
    if isinstance(output, list):
        return list(map(_on_host, output))
    return output.numpy() if isinstance(output, DeviceArray) else output


def _has_shape(value: Any, declared: list[int | str | None]) -> bool:
    """An empty shape is also how an unknown rank is described, so anything has it."""
    shape = np.shape(value)
    fixed = [(size, wanted) for size, wanted in zip(shape, declared) if isinstance(wanted, int)]
    return not declared or (len(shape) == len(declared) and all(size == wanted for size, wanted in fixed))


def _need_ours(name: str, options: object, wanted: type) -> None:
    if options is not None and not isinstance(options, wanted):
        kind = type(options)
        problem = f"{name} must be dynvm.ort's {wanted.__name__}, not {kind.__module__}.{kind.__name__}"
        raise restated(InputError(problem), InvalidArgument, TypeError)
