"""The emulated driver's devices, contexts, streams, events and memory."""

import functools
import itertools
from ctypes import POINTER, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import TypeVar

import attrs
import numpy as np

from dynvm.gpu.emulator.errors import Result
from dynvm.gpu.emulator.exports import Library, Pointer, export, give, require
from dynvm.gpu.emulator.memory import Memory, host_view
from dynvm.gpu.emulator.streams import Scheduler, Stream, Work

T = TypeVar("T")
_VERSION = 13000
_DEVICES = 2
_FIRST_CONTEXT = 0xC0DE0
_LEGACY_STREAM, _NON_BLOCKING = 1, 1
_MAJOR, _MINOR = 75, 76  # in `CUdevice_attribute`
_IS_MANAGED, _DEVICE_ORDINAL = 8, 9  # in `CUpointer_attribute`


@attrs.define
class _Event:
    stream: Stream | None = None
    position: int = 0


class Resources(Library):
    def __init__(self, memory: int, capability: tuple[int, int]) -> None:
        super().__init__()
        self.memory, self.capability = memory, capability
        self.waits = 0  # synchronisations, and copies that block
        self.bytes_to_host = self.bytes_to_device = 0  # by the driver's own copies
        self._heap, self._scheduler = Memory(), Scheduler()
        self._numbers = itertools.count(0x1000, 0x10)
        self._objects: dict[int, object] = {}  # by their handles
        self._default_streams = [Stream(device) for device in range(_DEVICES)]
        self._streams = list(self._default_streams)
        self._owners: dict[int, int | None] = {}  # the device of each allocation, or None if it is managed
        self._mapped: dict[int, int] = {}  # for each block of pinned host memory, its address on the device

    def _register(self, out: Pointer, thing: object) -> None:
        give(out, handle := next(self._numbers))
        self._objects[handle] = thing

    def _find(self, handle: int | None, kind: type[T]) -> T:
        found = self._objects.get(handle or 0)
        name = kind.__name__.strip("_").lower()
        require(isinstance(found, kind), f"there is no such {name}", Result.CUDA_ERROR_INVALID_HANDLE)
        assert isinstance(found, kind)
        return found

    def _destroy(self, handle: int, kind: type[T]) -> T:
        found = self._find(handle, kind)
        del self._objects[handle]
        return found

    def live(self, kind: type) -> int:
        """How many objects of this kind have been made and not destroyed."""
        return sum(isinstance(thing, kind) for thing in self._objects.values())

    # Devices and contexts

    @export("cuInit", c_uint, needs="nothing")
    def _init(self, flags: int) -> None:
        require(flags == 0, "the flags must be 0")
        self._is_initialised = True

    @export("cuDriverGetVersion", POINTER(c_int), needs="nothing")
    def _version(self, out: Pointer) -> None:
        give(out, _VERSION)

    @export("cuDeviceGetCount", POINTER(c_int), needs="init")
    def _device_count(self, out: Pointer) -> None:
        give(out, _DEVICES)

    @export("cuDeviceGet", POINTER(c_int), c_int, needs="init")
    def _get_device(self, out: Pointer, ordinal: int) -> None:
        _require_device(ordinal)
        give(out, ordinal)

    @export("cuDeviceGetAttribute", POINTER(c_int), c_int, c_int, needs="init")
    def _attribute(self, out: Pointer, attribute: int, device: int) -> None:
        _require_device(device)
        require(attribute in (_MAJOR, _MINOR), f"the emulator does not know attribute {attribute}")
        give(out, self.capability[attribute - _MAJOR])

    @export("cuDevicePrimaryCtxRetain", POINTER(c_void_p), c_int, needs="init")
    def _retain_context(self, out: Pointer, device: int) -> None:
        _require_device(device)
        give(out, _FIRST_CONTEXT + device)

    @export("cuCtxPushCurrent_v2", c_void_p, needs="init")
    def _push_context(self, context: int | None) -> None:
        device = (context or 0) - _FIRST_CONTEXT
        require(device in range(_DEVICES), "there is no such context", Result.CUDA_ERROR_INVALID_CONTEXT)
        self._contexts.push(device)

    @export("cuCtxPopCurrent_v2", POINTER(c_void_p))
    def _pop_context(self, out: Pointer) -> None:
        self._get_context(out)
        self._contexts.pop()

    @export("cuCtxGetCurrent", POINTER(c_void_p), needs="init")
    def _get_context(self, out: Pointer) -> None:
        device = self._contexts.top()
        give(out, None if device is None else _FIRST_CONTEXT + device)

    @export("cuCtxSynchronize")
    def _synchronise_context(self) -> None:
        self.waits += 1
        self._finish_all()

    def _finish_all(self) -> None:
        self._scheduler.synchronise([stream for stream in self._streams if stream.device == self._contexts.top()])

    def _require_current(self, device: int, what: str) -> None:
        problem = f"the {what} belongs to another context"
        require(device == self._contexts.top(), problem, Result.CUDA_ERROR_INVALID_HANDLE)

    # Streams and events

    def _stream(self, handle: int | None) -> Stream:
        if not handle or handle == _LEGACY_STREAM:
            return self._default_streams[self._contexts.top() or 0]
        stream = self._find(handle, Stream)
        self._require_current(stream.device, "stream")
        return stream

    def _enqueue(self, stream: int | None, work: Work, held: int = 0) -> None:
        self._scheduler.enqueue(self._stream(stream), work, held)

    @export("cuStreamCreate", POINTER(c_void_p), c_uint)
    def _create_stream(self, out: Pointer, flags: int) -> None:
        require(flags == _NON_BLOCKING, "the emulator's streams never wait for the default one")
        self._streams.append(Stream(self._contexts.top() or 0))
        self._register(out, self._streams[-1])

    @export("cuStreamSynchronize", c_void_p)
    def _synchronise_stream(self, stream: int | None) -> None:
        self.waits += 1
        self._scheduler.synchronise([self._stream(stream)])

    @export("cuEventCreate", POINTER(c_void_p), c_uint)
    def _create_event(self, out: Pointer, flags: int) -> None:
        self._register(out, _Event())

    @export("cuEventRecord", c_void_p, c_void_p)
    def _record_event(self, handle: int, stream: int | None) -> None:
        event = self._find(handle, _Event)
        event.stream = self._stream(stream)
        event.position = event.stream.given

    @export("cuStreamWaitEvent", c_void_p, c_void_p, c_uint)
    def _wait_for_event(self, stream: int | None, handle: int, flags: int) -> None:
        if (event := self._find(handle, _Event)).stream:
            self._scheduler.order(event.stream, event.position, self._stream(stream))

    @export("cuEventDestroy_v2", c_void_p)
    def _destroy_event(self, handle: int) -> None:
        self._destroy(handle, _Event)

    # Memory

    @export("cuMemAlloc_v2", POINTER(c_uint64), c_size_t)
    def _allocate(self, out: Pointer, size: int) -> None:
        require(out and size, "cannot allocate 0 bytes" if out else "the pointer for the result is null")
        problem = f"out of memory: {size} bytes were asked for, and {self._heap.used} of {self.memory} are in use"
        require(self._heap.used + size <= self.memory, problem, Result.CUDA_ERROR_OUT_OF_MEMORY)
        out[0] = self._heap.allocate(size)
        self._owners[out[0]] = self._contexts.top()

    @export("cuMemAllocManaged", POINTER(c_uint64), c_size_t, c_uint)
    def _allocate_managed(self, out: Pointer, size: int, flags: int) -> None:
        self._allocate(out, size)
        self._owners[out[0]] = None

    @export("cuMemFree_v2", c_uint64)
    def _free(self, address: int) -> None:
        if address:
            self._owners.pop(address, None)
            self._after_all(functools.partial(self._heap.free, address))
        self._finish_all()

    def _after_all(self, work: Work) -> None:
        """Do `work` once all that the device has been given is done."""
        default = self._stream(None)
        for stream in self._streams:
            if stream.queue and stream is not default:
                self._scheduler.order(stream, stream.given, default)
        self._scheduler.enqueue(default, work)

    @export("cuMemHostAlloc", POINTER(c_void_p), c_size_t, c_uint)
    def _allocate_pinned(self, out: Pointer, size: int, flags: int) -> None:
        address = self._heap.allocate(size)
        give(out, self._heap.view(address, size).ctypes.data)
        self._mapped[out[0]] = address

    @export("cuMemHostGetDevicePointer_v2", POINTER(c_uint64), c_void_p, c_uint)
    def _map_pinned(self, out: Pointer, host: int, flags: int) -> None:
        require(host in self._mapped, "the host memory is not pinned")
        give(out, self._mapped[host])

    @export("cuMemFreeHost", c_void_p)
    def _free_pinned(self, host: int) -> None:
        require(host in self._mapped, "the host memory is not pinned")
        self._heap.free(self._mapped.pop(host))

    @export("cuPointerGetAttribute", POINTER(c_int), c_int, c_uint64, needs="init")
    def _pointer_attribute(self, out: Pointer, attribute: int, address: int) -> None:
        require(attribute in (_IS_MANAGED, _DEVICE_ORDINAL), f"the emulator does not know attribute {attribute}")
        require(self._heap.start_of(address) in self._owners, f"{address:#x} is not device memory")
        owner = self._owners[self._heap.start_of(address)]
        give(out, int(owner is None) if attribute == _IS_MANAGED else owner or 0)

    @export("cuMemcpyHtoDAsync_v2", c_uint64, c_void_p, c_size_t, c_void_p)
    def _to_device_later(self, target: int, source: int | None, size: int, stream: int | None) -> None:
        if size:
            place, data = self._heap.view(target, size), host_view(source, size)
            self.bytes_to_device += size
            self._enqueue(stream, functools.partial(np.copyto, place, data.copy()), size)

    @export("cuMemcpyHtoD_v2", c_uint64, c_void_p, c_size_t)
    def _to_device(self, target: int, source: int | None, size: int) -> None:
        """As on a GPU, the source has been read when this returns, but the target may not have been written."""
        self.waits += 1
        self._to_device_later(target, source, size, None)

    @export("cuMemcpyDtoHAsync_v2", c_void_p, c_uint64, c_size_t, c_void_p)
    def _to_host_in_order(self, target: int | None, source: int, size: int, stream: int | None) -> None:
        """A copy to memory that is not pinned blocks."""
        self._synchronise_stream(stream)
        if size:
            data = self._heap.view(source, size)
            host_view(target, size)[:] = data
            self.bytes_to_host += size

    @export("cuMemcpyDtoH_v2", c_void_p, c_uint64, c_size_t)
    def _to_host(self, target: int | None, source: int, size: int) -> None:
        self._to_host_in_order(target, source, size, None)

    @export("cuMemcpyDtoDAsync_v2", c_uint64, c_uint64, c_size_t, c_void_p)
    def _within_device(self, target: int, source: int, size: int, stream: int | None) -> None:
        if size:
            require(abs(target - source) >= size, "the source and the target overlap")
            place, data = self._heap.view(target, size), self._heap.view(source, size)
            self._enqueue(stream, functools.partial(np.copyto, place, data))

    @export("cuMemsetD8Async", c_uint64, c_ubyte, c_size_t, c_void_p)
    def _fill(self, target: int, byte: int, size: int, stream: int | None) -> None:
        if size:
            self._enqueue(stream, functools.partial(self._heap.view(target, size).fill, byte))


def _require_device(device: int) -> None:
    require(device in range(_DEVICES), f"there is no device {device}", Result.CUDA_ERROR_INVALID_DEVICE)
