"""The options of a session and of a run, with ONNX Runtime's names and defaults."""

import ctypes
import enum
from typing import SupportsIndex

import attrs

from dynvm.errors import InputError
from dynvm.ort.missing import Partial


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and ignored: dynvm always optimises."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and ignored: kernels run one after another, each on all the threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted and ignored: the compiler chooses the order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@attrs.define(eq=False, kw_only=True)
class _Options(Partial):
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = attrs.field(factory=dict, init=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"the {type(self).__name__} have no entry {key!r}")
        return self._entries[key]


@attrs.define(eq=False, kw_only=True)
class SessionOptions(_Options):
    """It has all of ONNX Runtime's attributes. Only `intra_op_num_threads` has an effect, as the VM's `threads`."""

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
    _dims: dict[str, int] = attrs.field(factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Pin the inputs' dimensions of this name, if there are any."""
        if not isinstance(name, str) or not isinstance(size, SupportsIndex) or size < 0:
            raise InputError(f"an override takes a dimension's name and its size, not {name!r} and {size!r}")
        self._dims[name] = int(size)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Only "session.disable_cpu_ep_fallback" has an effect: if it is "1", a GPU that cannot be used is an error."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that was added."""
        return self._entry(key)


def _tell_runs(options: "RunOptions", _: object, terminate: bool) -> bool:
    options._terminate_word.value = bool(terminate)
    return terminate


@attrs.define(eq=False, kw_only=True)
class RunOptions(_Options):
    """It has all of ONNX Runtime's attributes. Only `terminate` has an effect: it stops the runs that use these."""

    only_execute_path_to_fetches: bool = False
    terminate: bool = attrs.field(default=False, on_setattr=_tell_runs)
    _terminate_word: ctypes.c_int64 = attrs.field(factory=ctypes.c_int64, init=False, repr=False)  # which runs watch

    def add_run_config_entry(self, key: str, value: str) -> None:
        """No entry has an effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value that was added."""
        return self._entry(key)
