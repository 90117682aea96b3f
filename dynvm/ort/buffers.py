"""Contiguous tensors in the host's memory or a GPU's: making them, viewing an address as one, and copying them.

Every copy is over when its function returns.
"""

from __future__ import annotations

import contextlib
import math
import operator
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, SupportsIndex, TypeAlias

import numpy as np

from dynvm.errors import DynvmError, InputError, ResourceError, ShapeError, UnsupportedError
from dynvm.ir import dtypes
from dynvm.ort.providers import gpu_driver
from dynvm.vm import dlpack
from dynvm.vm.device_arrays import DeviceArray, OnDevice

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from dynvm.gpu.cuda.driver import Driver

Buffer: TypeAlias = np.ndarray | DeviceArray
Place: TypeAlias = "Driver | None"  # a GPU's driver, or None for the host
ElementType: TypeAlias = "DTypeLike | int"  # NumPy's, or the number that ONNX gives it


def place_named(device_type: str, device_id: int) -> Place:
    if device_type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the device type must be 'cpu' or 'cuda', not {device_type!r}")
    return gpu_driver(device_id) if device_type == "cuda" else None


def place_of(buffer: object) -> Place:
    return buffer._driver if isinstance(buffer, DeviceArray) else None


def address_of(buffer: Buffer) -> int:
    return (buffer._memory if isinstance(buffer, DeviceArray) else buffer).ctypes.data


def bytes_in(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * buffer.dtype.itemsize


def dtype_named(element_type: ElementType) -> np.dtype:
    """Types of under a byte are refused, since ONNX Runtime packs them and dynvm does not."""
    found = None
    with contextlib.suppress(KeyError, TypeError):
        if isinstance(element_type, int):
            found = dtypes.BY_CODE[element_type]
        elif element_type is not None:
            found = dtypes.NUMERIC[np.dtype(element_type).name]
    if found is None or found is dtypes.string or (found.is_narrow and found.bits < 8):
        raise UnsupportedError(f"a buffer holds numbers of whole bytes, and cannot have the type {element_type!r}")
    return found.numpy


def _sizes(shape: Iterable[SupportsIndex]) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        sizes = tuple(map(operator.index, shape))
        if min(sizes, default=0) >= 0 and math.prod(filter(None, sizes)) < 1 << 59:
            return sizes
    raise InputError(f"a shape must be a list of sizes, not {shape!r}")


def allocate(shape: Iterable[SupportsIndex], dtype: np.dtype, place: Place) -> Buffer:
    sizes = _sizes(shape)
    length = math.prod(sizes) * dtype.itemsize
    if place is not None:
        block = _GpuBlock(place, length)
        return at_address(block.address, sizes, dtype, place, block)
    try:
        return np.zeros(sizes, dtype)
    except MemoryError:
        raise ResourceError(f"out of memory: cannot allocate {length:,} bytes") from None


class _GpuBlock:
    def __init__(self, driver: Driver, length: int) -> None:
        self.address = driver.get("cuMemAlloc_v2", max(length, 1))
        weakref.finalize(self, _free, driver, self.address).atexit = False


def _free(driver: Driver, address: int) -> None:
    with contextlib.suppress(DynvmError):  # A GPU that has failed refuses everything.
        driver.call("cuMemFree_v2", address)


def at_address(
    address: int, shape: Iterable[SupportsIndex], dtype: np.dtype, place: Place, owner: object = None
) -> Buffer:
    """A view of memory that `owner`, or else the caller, keeps alive. An empty one may have any address."""
    sizes = _sizes(shape)
    if not isinstance(address, SupportsIndex):
        raise InputError(f"a buffer's address must be an integer, not {type(address).__name__}")
    address = operator.index(address)
    if math.prod(sizes):
        if not 0 < address < 1 << 64 or address % dtype.itemsize:
            raise InputError(f"{address:#x} cannot be the address of a buffer of {dtype}")
        if place is not None and place.owner_of(address) != place.ordinal:
            raise InputError(f"the address {address:#x} is not in the memory of GPU {place.ordinal}")
    array = np.asarray(dlpack.Described(owner, address, dtype, sizes, None, writable=True))
    if place is None:
        return array.view(dtype)
    memory = array.view(dtype, OnDevice)
    memory.stream = 0
    return DeviceArray(memory, place)


def from_capsule(capsule: object) -> Buffer:
    """A view of the memory that a DLPack capsule describes."""
    try:
        tensor = dlpack.tensor_in(capsule)
        array = np.asarray(described := dlpack.unpacked(capsule))
    except (TypeError, ValueError) as error:
        raise InputError(f"the tensor cannot be shared: {error}") from None
    if not array.flags.c_contiguous:
        raise InputError("only a contiguous tensor can be shared")
    is_on_gpu = tensor.device_type in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    if not is_on_gpu and tensor.device_type not in dlpack.HOST:
        raise UnsupportedError("the tensor is on a device that dynvm cannot read")
    place = gpu_driver(tensor.device_id) if is_on_gpu else None
    return at_address(array.ctypes.data, array.shape, described.dtype, place, capsule)


def need_fit(source: Buffer, target: Buffer, what: str) -> None:
    """`what` names the source."""
    if source.dtype != target.dtype:
        raise InputError(f"{what} is {source.dtype}, but its buffer is {target.dtype}")
    if source.shape != target.shape:
        raise ShapeError(f"{what} has shape {list(source.shape)}, but its buffer has {list(target.shape)}")
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise InputError(f"the buffer of {what} is read-only")


def copy(source: Buffer, target: Buffer) -> None:
    """They must fit."""
    origin, destination = place_of(source), place_of(target)
    if isinstance(source, np.ndarray) and isinstance(target, np.ndarray):
        np.copyto(target, source)
    elif origin is None:
        _transfer("cuMemcpyHtoDAsync_v2", np.require(source, requirements="C"), target)
    elif destination is None:
        _transfer("cuMemcpyDtoHAsync_v2", source, target)
    elif origin is destination and abs(address_of(source) - address_of(target)) >= bytes_in(target):
        _transfer("cuMemcpyDtoDAsync_v2", source, target)
    else:  # They overlap, or are on two GPUs.
        copy(on_host(source), target)


def _transfer(function: str, source: Buffer, target: Buffer) -> None:
    on_gpu = source if isinstance(source, DeviceArray) else target
    assert isinstance(on_gpu, DeviceArray)
    driver, stream = on_gpu._driver, on_gpu._memory.stream
    if length := bytes_in(target):
        driver.call(function, address_of(target), address_of(source), length, stream)
        driver.call("cuStreamSynchronize", stream)


def on_host(buffer: Buffer) -> np.ndarray:
    return buffer.numpy() if isinstance(buffer, DeviceArray) else buffer


def moved(buffer: Buffer, place: Place) -> Buffer:
    """The buffer itself if it is there already, or else a copy."""
    if place_of(buffer) is place:
        return buffer
    target = allocate(buffer.shape, dtype_named(buffer.dtype), place)
    copy(buffer, target)
    return target
