"""The VM as users hold it: it calls the native entry and explains failures."""

import ctypes
import operator
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dynvm.bytecode import opcodes
from dynvm.bytecode.executable import Executable, program_of
from dynvm.bytecode.program import Program
from dynvm.errors import DataError, DynvmError, InputError, ResourceError, ShapeError, located
from dynvm.ir import dtypes
from dynvm.ir.messages import Message
from dynvm.ir.structs import ctype
from dynvm.vm import devices, feeds, state
from dynvm.vm.device_arrays import OnDevice, exposed
from dynvm.vm.runtime import runtime

_MOST_THREADS = 1024


class VirtualMachine:
    """Runs an executable on inputs of any size. Python threads may share one.

    `device` is "cpu", "cuda" or "cuda-emulated", by default the executable's target. `threads` defaults to the
    processors that this process may use. `memory_limit` caps, in bytes, the working memory and outputs of one run.
    """

    def __init__(
        self,
        executable: Executable,
        *,
        threads: int | None = None,
        device: str | None = None,
        memory_limit: int | None = None,
    ) -> None:
        if not isinstance(executable, Executable):
            raise InputError(f"expected what dynvm.compile or dynvm.load gives, not {type(executable).__name__}")
        self._program = program = program_of(executable)
        self._installed = installed = devices.install(program, device)
        self._kept: list[Any] = []  # all that the native machine points at
        self._memory_limit = 0 if memory_limit is None else _positive("memory_limit", memory_limit, 1 << 62)
        bytecode = program.bytecode
        self._machine = ctype(state.Machine)(
            code=self._table(bytecode.code, np.int32),
            constants=self._table(bytecode.constants),
            constant_count=len(bytecode.constants),
            int_count=bytecode.int_count,
            ref_count=len(bytecode.ref_kinds),
            most_arguments=max([len(program.outputs), *(2 * (k.buffers + k.sizes + 2) for k in program.kernels)]),
            kernels=self._table(installed.kernels),
            weights=installed.weights,
            device=installed.device,
            host=runtime().host,
            device_array=id(OnDevice),
            threads=_positive("threads", _processors() if threads is None else threads, _MOST_THREADS),
            memory_limit=self._memory_limit,
            entropy=int.from_bytes(os.urandom(7)),
            input_count=len(program.inputs),
            inputs=self._table([self._port(position) for position in range(len(program.inputs))]),
            descriptors=self._table([id(_DESCRIPTORS.get(code)) for code in range(max(_DESCRIPTORS) + 1)]),
        )
        self._enter = runtime().entry(ctypes.addressof(self._machine))

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order, for inputs given by name. They belong to the caller."""
        result = self._enter(feed) if type(feed) is dict else False
        if type(result) is not list:
            driver = self._installed.driver
            result = result or self._enter(feeds.normalise(feed, self._program, driver))
            if type(result) is not list:
                raise self._explain(ctype(state.Failure).from_buffer_copy(result))
            return exposed(result, driver) if driver else result
        return result

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """`run` as a Python call. A single output comes bare, and several as a tuple."""
        outputs = self.run(feeds.by_name(args, kwargs, self._program))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _table(self, items: Any, dtype: Any = np.int64) -> int:
        self._kept.append(np.array(items, dtype))
        return self._kept[-1].ctypes.data

    def _port(self, position: int) -> int:
        spec = self._program.inputs[position]
        dtype, shape = dtypes.BY_NAME[spec.dtype], [size if isinstance(size, int) else -1 for size in spec.shape or ()]
        port = ctype(state.Port)(
            id(spec.name),
            id(dtype.numpy.type),
            dtype.code,
            -1 if spec.shape is None else len(shape),
            self._table(shape),
        )
        port.depth, port.optional = len(spec.containers), spec.containers[:1] == ("optional",)
        self._kept.append(port)
        return ctypes.addressof(port)

    def _explain(self, failure: Any) -> DynvmError:
        program: Program = self._program
        origins = dict(program.bytecode.origins).get(failure.pc, ("",))
        place, values = origins[-1], tuple(failure.values[: failure.count])
        match failure.status:
            case state.CHECK_FAILED:
                return ShapeError(located(str(Message(program.bytecode.messages[failure.message], values)), place))
            case state.KERNEL_FAILED:
                kernel = program.kernels[opcodes.decode(program.bytecode.code)[failure.pc].operands[0]]
                pieces, culprit = kernel.messages[failure.message]
                return DataError(
                    located(
                        str(Message(pieces, values[: len(pieces) - 1])), place if culprit is None else origins[culprit]
                    )
                )
            case state.DEVICE_FAILED if self._installed.driver:
                return self._installed.driver.error(failure.message, "a run")
            case state.OVERFLOWED:
                return ShapeError(located("a size is too large: its arithmetic overflows 64 bits", place))
            case state.OVER_LIMIT:
                problem = f"{failure.message:,} more bytes would exceed the memory_limit of {self._memory_limit:,}"
                return ResourceError(located(problem, place))
        where = " on the GPU\n  hint: free some of its memory, or use smaller inputs" if self._installed.driver else ""
        return ResourceError(located(f"out of memory: cannot allocate {failure.message:,} bytes{where}", place))


_DESCRIPTORS = {dtype.code: dtype.numpy for dtype in dtypes.ALL}


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _positive(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}")
    return min(operator.index(value), most)
