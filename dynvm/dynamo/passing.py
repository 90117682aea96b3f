"""Passes tensors to the VM and back, without copying them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.tensors import dtype_for, tensor_from
from dynvm.vm.device_arrays import DeviceArray

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)  # the floats that PyTorch itself exchanges with it
_BITS = {1: torch.uint8, 2: torch.uint16}


def device_for(examples: Sequence[object]) -> str:
    """The VM's device. A graph on a GPU may have tensors on the CPU too."""
    others = {str(x.device) for x in examples if isinstance(x, torch.Tensor) and not x.is_cpu}
    if len(others) > 1 or not all(name.startswith("cuda") for name in others):
        raise UnsupportedError(f"a graph must be on the CPU or on one CUDA GPU, not on {' and '.join(sorted(others))}")
    return others.pop() if others else "cpu"


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype not in _IN_NUMPY


def argument_passer(example: object) -> Callable[..., object]:
    """What turns an argument like this one into an input of the VM."""
    if not isinstance(example, torch.Tensor):
        return np.array
    if not example.is_cpu:
        return torch.Tensor.contiguous
    if _is_narrow(example.dtype):
        bits, ours = _BITS[example.dtype.itemsize], dtype_for(example.dtype).numpy
        return lambda tensor: tensor.detach().resolve_neg().view(bits).numpy().view(ours)
    if example.requires_grad or example.is_neg():
        return functools.partial(torch.Tensor.numpy, force=True)
    return torch.Tensor.numpy


def result_passer(example: object, device: str) -> Callable[..., object]:
    """What turns an output of a VM on `device` into a result like this one."""
    if not isinstance(example, torch.Tensor):
        return lambda array: _as_tensor(array).item()
    if device != "cpu":
        place = example.device
        return lambda array: _as_tensor(array).to(place)
    return _as_tensor if _is_narrow(example.dtype) else torch.from_numpy


def _as_tensor(array: np.ndarray | DeviceArray) -> torch.Tensor:
    return torch.from_dlpack(array) if isinstance(array, DeviceArray) else tensor_from(array)


def span(tensor: torch.Tensor) -> range:
    """The addresses from its first element to its last."""
    start = tensor.const_data_ptr()
    if tensor.is_contiguous():
        return range(start, start + tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(start, start + (last + 1) * tensor.itemsize)
