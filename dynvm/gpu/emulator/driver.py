"""The part of the CUDA driver API that dynvm calls, as C functions with the signatures of `cuda.h`.

Work in the stream is put off until a call that synchronises, so a missing synchronisation reads stale data here as it
would on a GPU. A fault is reported once, and launches are dropped until then. Unlike a GPU, it then works again.
"""

import collections
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

import attrs
import numpy as np

from dynvm.gpu.emulator import ptx
from dynvm.gpu.emulator.errors import DriverError, Result
from dynvm.gpu.emulator.launch import Launcher
from dynvm.gpu.emulator.memory import Memory, host_view
from dynvm.gpu.emulator.state import MOST_THREADS, WARP
from dynvm.gpu.emulator.translate import Kernel, translate

_VERSION = 13000
_CONTEXT = 0xC0DE0
_MOST_BLOCKS = 2**31 - 1
_MOST_QUEUED = 4096
_MOST_STAGED = 256 << 20  # bytes that wait in the stream on their way to the device

# By their numbers in `CUdevice_attribute`.
_ATTRIBUTES = {
    1: MOST_THREADS,  # MAX_THREADS_PER_BLOCK
    2: MOST_THREADS,  # MAX_BLOCK_DIM_X
    5: _MOST_BLOCKS,  # MAX_GRID_DIM_X
    8: 48 << 10,  # MAX_SHARED_MEMORY_PER_BLOCK
    10: WARP,  # WARP_SIZE
    16: 1,  # MULTIPROCESSOR_COUNT
    75: 7,  # COMPUTE_CAPABILITY_MAJOR
    76: 5,  # COMPUTE_CAPABILITY_MINOR
}


@attrs.frozen
class _Export:
    method: Callable[..., None]
    parameters: tuple[Any, ...]
    needs: str  # "nothing", "init" or "context"


_EXPORTS: dict[str, _Export] = {}


def _export(name: str, *parameters: Any, needs: str = "context") -> Callable[[Callable[..., None]], Any]:
    def register(method: Callable[..., None]) -> Callable[..., None]:
        _EXPORTS[name] = _Export(method, parameters, needs)
        return method

    return register


@attrs.frozen
class _Module:
    functions: dict[str, int]
    variables: dict[str, int]


@functools.lru_cache(maxsize=256)
def _kernels(text: bytes) -> list[Kernel]:
    module = ptx.parse(text.decode(errors="replace"))
    return [translate(module, function) for function in module.functions.values() if function.is_kernel]


def _require(holds: object, problem: str, result: Result = Result.CUDA_ERROR_INVALID_VALUE) -> None:
    if not holds:
        raise DriverError(result, problem)


def _give(out: Any, value: Any) -> None:
    _require(out, "the pointer for the result is null")
    out[0] = value


class EmulatedDriver:
    """One device with `memory` bytes. Its functions stay valid as long as this object does."""

    def __init__(self, memory: int = 8 << 30) -> None:
        self.memory = memory
        self.launches = self.synchronisations = self.bytes_to_host = self.bytes_to_device = 0
        self._lock = threading.RLock()  # a finaliser may free memory in the middle of another call
        self._callbacks: dict[str, Any] = {}
        self._is_initialised = False
        self._current = _CurrentContext()
        self._heap = Memory()
        self._handles = itertools.count(0x1000, 0x10)
        self._modules: dict[int, _Module] = {}
        self._functions: dict[int, tuple[Launcher, bytes]] = {}  # with the addresses of the variables that each uses
        self._stream: collections.deque[Callable[[], object]] = collections.deque()
        self._staged = 0
        self._is_draining = False
        self._fault: BaseException | None = None
        self._problems: dict[int, str] = {}  # the latest for each result
        self._strings: dict[str, Any] = {}  # callers may keep what `cuGetErrorString` gave them

    def address(self, name: str) -> int:
        """Where the C function of this name is."""
        with self._lock:
            if name not in self._callbacks:
                export = _EXPORTS[name]
                signature = ctypes.CFUNCTYPE(c_int, *export.parameters)
                self._callbacks[name] = signature(functools.partial(self._call, name, export))
            return ctypes.cast(self._callbacks[name], c_void_p).value or 0

    def _call(self, name: str, export: _Export, *arguments: Any) -> int:
        try:
            with self._lock:
                if export.needs != "nothing":
                    _require(self._is_initialised, "cuInit was not called", Result.CUDA_ERROR_NOT_INITIALIZED)
                if export.needs == "context":
                    _require(self._current.get(), "this thread has no context", Result.CUDA_ERROR_INVALID_CONTEXT)
                export.method(self, *arguments)
            return Result.CUDA_SUCCESS
        except DriverError as error:
            result, problem = error.result, str(error)
        except BaseException as error:  # ctypes would print it and return an arbitrary result
            result, problem = Result.CUDA_ERROR_UNKNOWN, f"{name} was stopped by {error!r}"
        self._problems[result] = " ".join(problem.split())
        return result

    def _enqueue(self, stream: int | None, work: Callable[[], object]) -> None:
        _require(not stream, "the emulator has only stream 0", Result.CUDA_ERROR_INVALID_HANDLE)
        self._stream.append(work)
        if len(self._stream) > _MOST_QUEUED or self._staged > _MOST_STAGED:
            self._drain()

    def _drain(self) -> None:
        if self._is_draining:  # a finaliser has cut in, and what is under way must finish first
            return
        self._is_draining = True
        try:
            while self._stream:
                try:
                    self._stream.popleft()()
                except BaseException as error:
                    self._fault = self._fault or error
        finally:
            self._is_draining, self._staged = False, 0

    def _synchronise(self) -> None:
        self._drain()
        if self._fault and not self._is_draining:
            fault, self._fault = self._fault, None
            raise fault

    def _run(self, launcher: Launcher, blocks: int, threads: int, arguments: bytes, dynamic_shared: int) -> None:
        if not self._fault:
            launcher.run(blocks, threads, arguments, dynamic_shared)

    @_export("cuInit", c_uint, needs="nothing")
    def _init(self, flags: int) -> None:
        _require(flags == 0, "the flags must be 0")
        self._is_initialised = True

    @_export("cuDriverGetVersion", POINTER(c_int), needs="nothing")
    def _version(self, out: Any) -> None:
        _give(out, _VERSION)

    @_export("cuDeviceGetCount", POINTER(c_int), needs="init")
    def _device_count(self, out: Any) -> None:
        _give(out, 1)

    @_export("cuDeviceGet", POINTER(c_int), c_int, needs="init")
    def _device(self, out: Any, ordinal: int) -> None:
        _require_device(ordinal)
        _give(out, 0)

    @_export("cuDeviceGetAttribute", POINTER(c_int), c_int, c_int, needs="init")
    def _attribute(self, out: Any, attribute: int, device: int) -> None:
        _require_device(device)
        _require(attribute in _ATTRIBUTES, f"the emulator does not know attribute {attribute}")
        _give(out, _ATTRIBUTES[attribute])

    @_export("cuDevicePrimaryCtxRetain", POINTER(c_void_p), c_int, needs="init")
    def _retain_context(self, out: Any, device: int) -> None:
        _require_device(device)
        _give(out, _CONTEXT)

    @_export("cuCtxSetCurrent", c_void_p, needs="init")
    def _set_context(self, context: int | None) -> None:
        _require(context in (None, _CONTEXT), "there is no such context", Result.CUDA_ERROR_INVALID_CONTEXT)
        self._current.set(context)

    @_export("cuModuleLoadData", POINTER(c_void_p), c_char_p)
    def _load_module(self, out: Any, text: bytes | None) -> None:
        _require(out and text, "there is no PTX, or no place for the module")
        module = _Module({}, {})
        for kernel in _kernels(text):
            for variable in kernel.globals:
                if variable.name not in module.variables:
                    module.variables[variable.name] = address = self._heap.allocate(variable.size)
                    initial = variable.initial.ljust(variable.size, b"\0")
                    self._heap.view(address, variable.size)[:] = np.frombuffer(initial, np.uint8)
            addresses = np.array([module.variables[variable.name] for variable in kernel.globals], np.uint64)
            module.functions[kernel.name] = handle = next(self._handles)
            self._functions[handle] = Launcher(kernel, self._heap), addresses.tobytes()
        out[0] = handle = next(self._handles)
        self._modules[handle] = module

    def _module(self, handle: int) -> _Module:
        _require(handle in self._modules, "there is no such module", Result.CUDA_ERROR_INVALID_HANDLE)
        return self._modules[handle]

    @_export("cuModuleGetFunction", POINTER(c_void_p), c_void_p, c_char_p)
    def _function(self, out: Any, module: int, name: bytes | None) -> None:
        functions, wanted = self._module(module).functions, (name or b"").decode(errors="replace")
        _require(wanted in functions, f"the module has no kernel {wanted}", Result.CUDA_ERROR_NOT_FOUND)
        _give(out, functions[wanted])

    @_export("cuModuleUnload", c_void_p)
    def _unload_module(self, handle: int) -> None:
        module = self._module(handle)
        del self._modules[handle]
        for function in module.functions.values():
            del self._functions[function]
        for address in module.variables.values():  # launches in the stream may still use them
            self._enqueue(None, functools.partial(self._heap.free, address))

    @_export("cuMemAlloc_v2", POINTER(c_uint64), c_size_t)
    def _allocate(self, out: Any, size: int) -> None:
        _require(out and size, "cannot allocate 0 bytes" if out else "the pointer for the result is null")
        problem = f"out of memory: {size} bytes were asked for, and {self._heap.used} of {self.memory} are in use"
        _require(self._heap.used + size <= self.memory, problem, Result.CUDA_ERROR_OUT_OF_MEMORY)
        out[0] = self._heap.allocate(size)

    @_export("cuMemFree_v2", c_uint64)
    def _free(self, address: int) -> None:
        if address:
            self._enqueue(None, functools.partial(self._heap.free, address))
        self._synchronise()

    @_export("cuMemcpyHtoD_v2", c_uint64, c_void_p, c_size_t)
    def _to_device(self, target: int, source: int | None, size: int) -> None:
        if size:
            place, data = self._heap.view(target, size), host_view(source, size)
            self.bytes_to_device += size
            if self._stream or self._is_draining:
                self._staged += size
                self._enqueue(None, functools.partial(np.copyto, place, data.copy()))
            else:
                place[:] = data

    @_export("cuMemcpyDtoH_v2", c_void_p, c_uint64, c_size_t)
    def _to_host(self, target: int | None, source: int, size: int) -> None:
        self.synchronisations += 1
        self._synchronise()
        if size:
            data = self._heap.view(source, size)
            host_view(target, size)[:] = data
            self.bytes_to_host += size

    @_export("cuMemcpyDtoDAsync_v2", c_uint64, c_uint64, c_size_t, c_void_p)
    def _copy(self, target: int, source: int, size: int, stream: int | None) -> None:
        if size:
            place, data = self._heap.view(target, size), self._heap.view(source, size)
            _require(target == source or abs(target - source) >= size, "the source and the target of a copy overlap")
            self._enqueue(stream, functools.partial(np.copyto, place, data))

    @_export("cuMemsetD8Async", c_uint64, c_ubyte, c_size_t, c_void_p)
    def _fill(self, target: int, byte: int, size: int, stream: int | None) -> None:
        if size:
            self._enqueue(stream, functools.partial(self._heap.view(target, size).fill, byte))

    @_export("cuLaunchKernel", c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def _launch(self, function: int, *rest: Any) -> None:
        blocks, grid_y, grid_z, threads, block_y, block_z, dynamic_shared, stream, parameters, extra = rest
        _require(function in self._functions, "there is no such kernel", Result.CUDA_ERROR_INVALID_HANDLE)
        launcher, variables = self._functions[function]
        kernel = launcher.kernel
        _require(0 < blocks <= _MOST_BLOCKS, f"kernel {kernel.name} cannot have a grid of {blocks} blocks")
        launcher.check(threads, dynamic_shared)
        _require(grid_y == grid_z == block_y == block_z == 1, "the emulator has only one-dimensional launches")
        _require(not extra, "the emulator takes no `extra`")
        arguments = []
        for index, size in enumerate(kernel.parameter_sizes):
            _require(parameters and parameters[index], "a parameter of the kernel is missing")
            arguments.append(ctypes.string_at(parameters[index], size).ljust(8, b"\0"))
        packed = b"".join(arguments) + variables
        self._enqueue(stream, functools.partial(self._run, launcher, blocks, threads, packed, dynamic_shared))
        self.launches += 1

    @_export("cuStreamSynchronize", c_void_p)
    def _synchronise_stream(self, stream: int | None) -> None:
        _require(not stream, "the emulator has only stream 0", Result.CUDA_ERROR_INVALID_HANDLE)
        self.synchronisations += 1
        self._synchronise()

    @_export("cuGetErrorName", c_int, POINTER(c_void_p), needs="nothing")
    def _error_name(self, result: int, out: Any) -> None:
        self._give_string(out, result, lambda known: known.name)

    @_export("cuGetErrorString", c_int, POINTER(c_void_p), needs="nothing")
    def _error_string(self, result: int, out: Any) -> None:
        self._give_string(out, result, lambda known: self._problems.get(known, known.name if known else "no error"))

    def _give_string(self, out: Any, result: int, word: Callable[[Result], str]) -> None:
        _give(out, None)
        _require(result in list(Result), f"{result} is no result that the emulator gives")
        text = word(Result(result))
        out[0] = ctypes.addressof(self._strings.setdefault(text, ctypes.create_string_buffer(text.encode())))


def _require_device(device: int) -> None:
    _require(device == 0, f"there is no device {device}", Result.CUDA_ERROR_INVALID_DEVICE)


class _CurrentContext:
    """Each thread's context.

    `threading.local` forgets a thread that Python did not start whenever a callback returns, and thread identifiers
    are reused, so this uses the C library's thread-local storage.
    """

    def __init__(self) -> None:
        self._libc, self._key = ctypes.PyDLL(None), ctypes.c_ulong()
        self._libc.pthread_getspecific.restype = c_void_p
        if self._libc.pthread_key_create(ctypes.byref(self._key), None):
            raise MemoryError("no thread-local storage is left for another emulated driver")
        weakref.finalize(self, self._libc.pthread_key_delete, self._key).atexit = False

    def get(self) -> int | None:
        return self._libc.pthread_getspecific(self._key)

    def set(self, context: int | None) -> None:
        self._libc.pthread_setspecific(self._key, c_void_p(context))
