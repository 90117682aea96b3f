"""The options of a session and of a run, with ONNX Runtime's names and defaults."""

import ctypes
import enum
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsIndex

import numpy as np

from dynvm.errors import InputError
from dynvm.ort import entries
from dynvm.ort.edits import Edits
from dynvm.ort.errors import restating
from dynvm.ort.missing import MissingError, Partial
from dynvm.ort.providers import requested
from dynvm.ort.values import OrtValue, need_value


class GraphOptimizationLevel(enum.IntEnum):
    """A hint: dynvm always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """A hint: kernels run one after another, each on all the threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """A hint: the compiler chooses the order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options(Partial):
    """A class gives the attributes their defaults, and no other public one can be set."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def __init__(self, **attributes: object) -> None:
        self._entries: dict[str, str] = {}
        for name, value in attributes.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise MissingError(f"{type(self).__name__}.{name}")
        super().__setattr__(name, value)

    @restating(RuntimeError)
    def _add_entry(self, key: str, value: str) -> None:
        entries.need_supported_entry(key, value)
        self._entries[key] = value

    @restating(RuntimeError)
    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"the {type(self).__name__} have no entry {key!r}")
        return self._entries[key]


class SessionOptions(_Options):
    """It has all of ONNX Runtime's attributes. [Switching](switching.md#options) says what each does."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def __init__(self, **attributes: object) -> None:
        self._dims: dict[str, int] = {}
        self._edits = Edits()
        self._providers: dict[str, dict[str, str]] = {}
        super().__init__(**attributes)

    @property
    def _data_folder(self) -> Path | None:
        folder = self._entries.get(entries.DATA_FOLDER)
        return Path(folder).absolute() if folder else None

    @restating()
    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Pin the inputs' dimensions of this name, if there are any."""
        _need_override(name, size)
        self._dims[name] = int(size)

    @restating()
    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Pin the inputs' dimensions that have this denotation, such as "DATA_BATCH"."""
        _need_override(denotation, size)
        self._edits.denoted_sizes[denotation.lower()] = int(size)

    @restating(RuntimeError)
    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replace the initializer of this name, if there is one. The value is read when a session is made."""
        _add_once(self._edits.initializers, name, need_value(value, f"the initializer {name!r}").numpy())

    @restating(RuntimeError)
    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supply initializers whose data the model keeps in other files. Those files are then not read for them."""
        if len(names) != len(values):
            raise InputError(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values):
            _add_once(self._edits.external_initializers, name, need_value(value, f"the initializer {name!r}").numpy())

    @restating(RuntimeError)
    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes | bytearray | memoryview], lengths: Sequence[int]
    ) -> None:
        """Supply the contents of the model's files of external data."""
        if not len(names) == len(buffers) == len(lengths):
            raise InputError("each file needs a name, a buffer and a length")
        for name, buffer, length in zip(names, buffers, lengths):
            data = np.frombuffer(buffer, np.uint8)
            if not 0 <= length <= data.size:
                raise InputError(f"the buffer of {name!r} has {data.size:,} bytes, not {length:,}")
            _add_once(self._edits.files, os.fspath(Path(name)), data[:length])

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        """Add to the providers of sessions that are given none."""
        self._providers |= requested([(provider_name, provider_options)], None)

    def has_providers(self) -> bool:
        """Whether any was added."""
        return bool(self._providers)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """One that dynvm cannot honour is refused."""
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """The value that was added."""
        return self._entry(key)


def _need_override(name: object, size: object) -> None:
    if not isinstance(name, str) or not isinstance(size, SupportsIndex) or size.__index__() < 0:
        raise InputError(f"an override takes a dimension's name and its size, not {name!r} and {size!r}")


def _add_once(arrays: dict[str, np.ndarray], name: str, array: np.ndarray) -> None:
    if not isinstance(name, str):
        raise InputError(f"a name must be a string, not {name!r}")
    if name in arrays:
        raise InputError(f"{name!r} has been added already")
    arrays[name] = array


class RunOptions(_Options):
    """It has all of ONNX Runtime's attributes. Setting `terminate`, from any thread, stops the runs that use these."""

    only_execute_path_to_fetches: bool = False

    def __init__(self, **attributes: object) -> None:
        self._terminate_word = ctypes.c_int64()  # which runs watch
        super().__init__(**attributes)

    @property
    def terminate(self) -> bool:
        return bool(self._terminate_word.value)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate_word.value = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """One that dynvm cannot honour is refused."""
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """The value that was added."""
        return self._entry(key)
