"""Arrays in a CUDA GPU's memory, which go in and come out without a copy."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from dynvm.errors import DynvmError, InputError
from dynvm.vm import dlpack
from dynvm.vm.dlpack import LEGACY_STREAM
from dynvm.vm.state import NO_STREAM

if TYPE_CHECKING:
    from dynvm.gpu.cuda.driver import Driver

_UNORDERED = -1  # the stream by which a consumer says that it will see to the order itself


class OnDevice(np.ndarray):
    """How the native entry takes and gives device memory. Its data pointer is the GPU's: never read its elements.

    `stream` is the one in whose order its owner fills and reuses it. If that is not known, the memory is ready for the
    default stream, and a call waits until it is done with it.
    """

    stream: int = NO_STREAM

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"


class DeviceArray:
    """An output on the GPU. PyTorch, CuPy and JAX take it without a copy, by DLPack or `__cuda_array_interface__`.

    The run that fills it may still be under way. Each way of reading it waits for that as needed.
    """

    def __init__(self, memory: OnDevice, driver: Driver) -> None:
        self._memory, self._driver = memory, driver
        self.shape, self.dtype = memory.shape, memory.dtype
        self._has_left_its_stream = False

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        self._driver.call("cuStreamSynchronize", self._memory.stream)  # since some consumers ignore "stream"
        address = self._memory.ctypes.data if self._memory.size else 0
        if self._memory.stream:
            self._leave_stream()
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (address, False), "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        memory = self._memory
        if copy or (dl_device is not None and dl_device != self.__dlpack_device__()):
            raise BufferError("this array can only be shared on its GPU; .numpy() gives a copy")
        if (stream or LEGACY_STREAM) != (memory.stream or LEGACY_STREAM):
            if stream == _UNORDERED:
                self._driver.call("cuStreamSynchronize", memory.stream)  # It cannot know which stream to wait for.
            else:
                self._driver.order(memory.stream, stream or 0)
            self._leave_stream()
        is_bfloat = self.dtype.kind == "V" and self.dtype.name == "bfloat16"  # which NumPy will not export
        capsule = (memory.view(np.uint16) if is_bfloat else memory).__dlpack__()
        tensor = dlpack.tensor_in(capsule)
        tensor.device_type, tensor.device_id = dlpack.CUDA, self._driver.ordinal
        if is_bfloat:
            tensor.code = dlpack.BFLOAT
        return capsule

    def _leave_stream(self) -> None:
        """Another stream may still be reading the memory when it is dropped, so wait before it is used again."""
        if not self._has_left_its_stream:
            self._has_left_its_stream = True
            weakref.finalize(self._memory, _wait_for_all, self._driver).atexit = False

    def numpy(self) -> np.ndarray:
        """A copy in the host's memory."""
        memory = self._memory
        copy = np.empty(self.shape, self.dtype)
        if copy.size:
            self._driver.call("cuMemcpyDtoHAsync_v2", copy.ctypes.data, memory.ctypes.data, copy.nbytes, memory.stream)
            self._driver.call("cuStreamSynchronize", memory.stream)
        return copy

    def __repr__(self) -> str:
        return f"<dynvm.DeviceArray: {self.dtype}{list(self.shape)}>"


def _wait_for_all(driver: Driver) -> None:
    with contextlib.suppress(DynvmError):  # The next run reports it.
        driver.call("cuCtxSynchronize")


def is_on_device(given: object) -> bool:
    if hasattr(given, "__dlpack_device__"):
        return given.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return hasattr(given, "__cuda_array_interface__")


def on_device(given: object, driver: Driver | None) -> OnDevice:
    """The memory of an array that `is_on_device`. An error's message continues a sentence about the input."""
    if driver is None:
        raise InputError("is on a GPU, but the VM does not run on CUDA\n  hint: compile for 'cuda', or copy it")
    if isinstance(given, DeviceArray) and given._driver is driver:
        return given._memory
    try:
        described, stream = (_by_dlpack if hasattr(given, "__dlpack_device__") else _by_interface)(given, driver)
        array = np.asarray(described).view(described.dtype, OnDevice)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot be shared: {error}") from None
    if array.size:
        _require_own(driver.owner_of(array.ctypes.data), driver)
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        raise InputError("is on the GPU, so it must be contiguous\n  hint: use .contiguous() or the like")
    array.stream = stream
    return array


def _require_own(ordinal: int | None, driver: Driver) -> None:
    if ordinal is None:
        raise InputError("claims to be on a GPU, but the driver does not know its address")
    if ordinal != driver.ordinal:
        hint = f"move it, or make the VM with device='cuda:{ordinal}'"
        raise InputError(f"is on GPU {ordinal}, but the VM runs on GPU {driver.ordinal}\n  hint: {hint}")


def _by_dlpack(given: Any, driver: Driver) -> tuple[dlpack.Described, int]:
    kind, ordinal = given.__dlpack_device__()
    if kind == dlpack.CUDA:
        _require_own(ordinal, driver)
    described, stream = dlpack.on_gpu(given, driver.ordinal)
    return described, NO_STREAM if stream is None else stream


def _by_interface(given: Any, driver: Driver) -> tuple[dlpack.Described, int]:
    fields = given.__cuda_array_interface__
    if fields.get("mask") is not None:
        raise TypeError("it has a mask")
    if fields.get("stream") not in (None, LEGACY_STREAM):
        driver.call("cuStreamSynchronize", fields["stream"])
    layout = fields["typestr"], tuple(fields["shape"]), fields.get("strides")
    return dlpack.Described(given, fields["data"][0], *layout), NO_STREAM


def unwrapped(feed: dict[str, object], driver: Driver) -> dict[str, object]:
    """The feed with the memory of our own arrays, which is what the native entry takes."""
    return {name: x._memory if type(x) is DeviceArray and x._driver is driver else x for name, x in feed.items()}


def exposed(array: np.ndarray, driver: Driver | None) -> np.ndarray | DeviceArray:
    """An array from the native entry, in the form that users get."""
    return DeviceArray(array, driver) if driver and isinstance(array, OnDevice) else array
