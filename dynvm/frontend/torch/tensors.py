"""PyTorch's dtypes and tensors as dynvm's."""

import numpy as np
import torch

from dynvm.errors import ModelError, UnsupportedError
from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Array

_DTYPES = {getattr(torch, name): dtype for name, dtype in dtypes.NUMERIC.items() if hasattr(torch, name)}
_TORCH_DTYPES = {dtype: theirs for theirs, dtype in _DTYPES.items()}


def dtype_for(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the dtype {dtype} is not supported")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    return _TORCH_DTYPES[dtype]


def dtype_of(tensor: torch.Tensor) -> DType:
    """That of a tensor, which may be fake and must be dense."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not supported")
    return dtype_for(tensor.dtype)


def tensor_from(array: np.ndarray) -> torch.Tensor:
    """A tensor that shares the array's memory. PyTorch takes no narrow floats from NumPy, so they cross as integers."""
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


class Weights:
    """Views of a program's tensors. Nothing is copied here, since an executable gets a copy of all its weights."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[object, ...], Array] = {}

    def array(self, tensor: torch.Tensor) -> Array:
        """Tied parameters give one array."""
        dtype = dtype_of(tensor)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnsupportedError(f"weights of the class {type(tensor).__name__} are not supported")
        if tensor.is_meta:
            raise ModelError("a weight is on the meta device, and so has no values")
        key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), dtype, tensor.is_neg()
        if key not in self._arrays:
            dense = tensor.detach().resolve_neg().cpu().contiguous()
            # PyTorch gives NumPy no narrow floats but float16, so the elements cross as bytes.
            raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
            self._arrays[key] = Array(raw.view(dtype.numpy).reshape(tensor.shape))
        return self._arrays[key]
