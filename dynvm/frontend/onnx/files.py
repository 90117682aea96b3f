"""Reads ONNX files and the tensors in them."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from dynvm.errors import InputError, ModelError
from dynvm.frontend.onnx.registry import dtype_for
from dynvm.ir.graph import Array


def open_model(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder that holds its external data."""
    folder, label = None, "the data given"
    if isinstance(source, (str, os.PathLike)):
        path = Path(source)
        try:
            source, folder, label = path.read_bytes(), path.parent, str(path)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if isinstance(source, (bytes, bytearray, memoryview)):
        if bytes(source[:4]) == b"\x89DVM":
            raise ModelError(f"{label} is compiled already\n  hint: open it with dynvm.load")
        try:
            source = onnx.ModelProto.FromString(bytes(source))
        except DecodeError:
            raise ModelError(f"{label} is not an ONNX model, or is truncated") from None
    if not isinstance(source, onnx.ModelProto):
        raise InputError(f"a model must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not source.HasField("graph") or not source.opset_import:
        raise ModelError(f"{label} is not an ONNX model, or is truncated: it lacks a graph or an opset")
    return source, folder


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Path | None) -> Array:
    return Array(_dense(tensor, folder) if isinstance(tensor, onnx.TensorProto) else _sparse(tensor, folder))


def _sparse(tensor: onnx.SparseTensorProto, folder: Path | None) -> np.ndarray:
    """With its zeros filled in. The indices are positions in row-major order, or rows of coordinates."""
    values = _dense(tensor.values, folder)
    try:
        data = np.zeros(tuple(tensor.dims), values.dtype)
        if values.size:
            indices = _dense(tensor.indices, folder)
            if values.ndim != 1 or indices.shape not in (values.shape, (values.size, data.ndim)):
                raise ValueError(f"it has {list(values.shape)} values and {list(indices.shape)} indices")
            flat = indices.ndim == 1
            data.put(
                np.ravel_multi_index((indices,) if flat else tuple(indices.T), data.size if flat else data.shape),
                values,
            )
    except (ValueError, TypeError, MemoryError) as error:
        raise ModelError(
            f"the sparse tensor {tensor.values.name!r} cannot fill its shape {list(tensor.dims)}: {error}"
        ) from None
    return data


def _dense(tensor: onnx.TensorProto, folder: Path | None) -> np.ndarray:
    dtype = dtype_for(tensor.data_type)
    try:
        if any(size < 0 for size in tensor.dims):
            raise ValueError("a size is negative")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            data = onnx.numpy_helper.to_array(tensor)
        elif dtype.is_narrow and dtype.bits < 8:  # a file packs these
            raw = _external_bytes(tensor, folder, dtype.bits)
            data = onnx.numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=dtype.code, raw_data=raw))
        else:
            raw = _external_bytes(tensor, folder, 8 * np.dtype(dtype.numpy).itemsize)
            data = np.frombuffer(raw, dtype.numpy).reshape(tensor.dims)
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"the data of tensor {tensor.name!r} does not fit its shape {list(tensor.dims)}: {error}"
        ) from None
    return data


def _external_bytes(tensor: onnx.TensorProto, folder: Path | None, bits: int) -> bytes:
    """Without a `length`, as many as the shape needs at `bits` for each element."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    name = fields.get("location", "")
    if folder is None:
        raise ModelError(f"tensor {tensor.name!r} is stored in the file {name!r}\n  hint: give the model's path")
    # Judged by the name alone: model caches fill a folder with links to files elsewhere.
    if Path(name).is_absolute() or Path(os.path.normpath(name)).parts[:1] == ("..",):
        raise ModelError(f"tensor {tensor.name!r} is stored in {name!r}, which is outside the model's folder")
    try:
        with open(folder / name, "rb") as file:
            file.seek(int(fields.get("offset", 0)))
            length = int(fields.get("length", (math.prod(tensor.dims) * bits + 7) // 8))
            return file.read(min(length, os.fstat(file.fileno()).st_size))
    except OSError as error:
        raise ModelError(f"cannot read {folder / name}, which holds tensor {tensor.name!r}: {error.strerror}") from None
