"""`OrtValue`: an input or output that stays where it is, on the CPU or on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from dynvm.errors import InputError
from dynvm.ir import dtypes
from dynvm.ort import buffers
from dynvm.ort.buffers import Buffer, ElementType, Place
from dynvm.ort.descriptions import tensor_type
from dynvm.ort.errors import restating
from dynvm.ort.missing import Partial
from dynvm.vm.device_arrays import DeviceArray


class OrtValue(Partial):
    """A tensor on the CPU or on a GPU. An output may also be a sequence, a map, or an optional without a value."""

    def __init__(self, data: object, declared_type: str = "") -> None:
        self._data = data
        self._declared_type = declared_type  # of an output

    @classmethod
    @restating(RuntimeError)
    def ortvalue_from_numpy(cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0) -> Self:
        """On the CPU it shares the array's memory, if that is contiguous. On "cuda" it is a copy."""
        return cls(buffers.moved(_contiguous(numpy_obj), buffers.place_named(device_type, device_id)))

    @classmethod
    @restating(RuntimeError)
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> Self:
        """The array's memory, read as another type of the same width, such as bfloat16."""
        array, dtype = _contiguous(data), buffers.dtype_named(onnx_element_type)
        if dtype.itemsize != array.itemsize:
            raise InputError(f"an array of {array.dtype} cannot be read as {dtype}, which has another width")
        return cls(array.view(dtype))

    @classmethod
    @restating(RuntimeError)
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        """A new tensor, whose elements are yet to be set. The type is NumPy's, or ONNX's number for it."""
        place = buffers.place_named(device_type, device_id)
        return cls(buffers.allocate(shape, buffers.dtype_named(element_type), place))

    @classmethod
    @restating(RuntimeError)
    def from_dlpack(cls, data: object, /) -> Self:
        """Shares the memory of another library's tensor, or of a DLPack capsule."""
        return cls(buffers.from_capsule(data.__dlpack__() if hasattr(data, "__dlpack__") else data))

    def numpy(self) -> np.ndarray:
        """The tensor's own memory on the CPU, and a copy from a GPU."""
        return buffers.on_host(self._tensor())

    @restating(RuntimeError)
    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Copy in an array or an `OrtValue` of the same type and size. The address stays the same."""
        target = self._tensor()
        source = data._tensor() if isinstance(data, OrtValue) else _contiguous(data)
        if (
            isinstance(source, np.ndarray)
            and source.nbytes == buffers.bytes_in(target)
            and source.dtype == target.dtype
        ):
            source = source.reshape(target.shape)
        buffers.need_fit(source, target, "the update")
        buffers.copy(source, target)

    def shape(self) -> list[int]:
        """The tensor's sizes."""
        return list(self._tensor().shape)

    def data_type(self) -> str:
        """A text such as "tensor(float)"."""
        return tensor_type(self._dtype()) if self.is_tensor() else self._declared_type

    def element_type(self) -> int:
        """ONNX's number for the type of the tensor's elements."""
        return self._dtype().code

    def tensor_size_in_bytes(self) -> int:
        """The length of the tensor's memory."""
        return buffers.bytes_in(self._tensor())

    def data_ptr(self) -> int:
        """The address of the tensor's memory, or 0 if it is empty."""
        return buffers.address_of(self._tensor()) if self.tensor_size_in_bytes() else 0

    def device_name(self) -> str:
        """Either "cpu" or "cuda"."""
        return "cuda" if isinstance(self._data, DeviceArray) else "cpu"

    def has_value(self) -> bool:
        """False for an optional without a value, and for an output that no run has given yet."""
        return self._data is not None

    def is_tensor(self) -> bool:
        """Whether it holds one tensor."""
        return isinstance(self._data, Buffer)

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a sequence of tensors."""
        return self.has_value() and "seq(tensor" in self._declared_type

    def is_sparse_tensor(self) -> bool:
        """Always False."""
        return False

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        tensor = self._tensor()
        return tensor.__dlpack__(stream=stream) if isinstance(tensor, DeviceArray) else tensor.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    def _tensor(self) -> Buffer:
        if isinstance(self._data, Buffer):
            return self._data
        with restating(RuntimeError):
            raise InputError(f"the OrtValue holds {self.data_type() if self.has_value() else 'nothing'}, not a tensor")

    def _dtype(self) -> dtypes.DType:
        return dtypes.NUMERIC.get(self._tensor().dtype.name, dtypes.string)

    def _as_input(self, place: Place) -> object:
        """What a VM that runs at `place` takes for it."""
        return self._data if buffers.place_of(self._data) in (None, place) else self.numpy()


def need_value(given: object, what: str) -> OrtValue:
    if not isinstance(given, OrtValue):
        kind = type(given)
        raise InputError(f"{what} must be dynvm.ort's OrtValue, not {kind.__module__}.{kind.__name__}")
    return given


def _contiguous(array: object) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise InputError(f"expected a NumPy array, not {type(array).__name__}")
    return np.require(array, buffers.dtype_named(array.dtype), ["C", "A", "E"])
