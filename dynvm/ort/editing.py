"""Makes a session's edits to its model, and saves the result. It needs `onnx`, so only a first start imports it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from dynvm.errors import FileError, InputError, ModelError, UnsupportedError
from dynvm.frontend.onnx.files import ParsedModel, embed_external_data, external_fields, external_tensors, open_model
from dynvm.frontend.onnx.registry import dtype_for
from dynvm.ort.edits import Edits
from dynvm.system.files import file_beside, save

_ALIGNMENT = 64  # of tensors in a file of external data


def edited(source: Path | bytes, edits: Edits, data_folder: Path | None) -> ParsedModel:
    """`data_folder` has the external data of a model that is given as bytes."""
    model, path = open_model(source, weights_in_place=True)
    _supply_external(model.graph, edits.external_initializers)
    for tensor in _initializers(model.graph):
        if tensor.name in edits.initializers:
            _replace(tensor, edits.initializers[tensor.name])
    for tensor in external_tensors(model):
        _read_from_memory(tensor, edits.files)
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        if (size := edits.denoted_sizes.get(dim.denotation.lower())) is not None:
            if dim.HasField("dim_value") and dim.dim_value not in (-1, size):
                raise InputError(f"the size denoted {dim.denotation!r} is {dim.dim_value}, so it cannot be {size}")
            dim.dim_value = size
    return ParsedModel(model, path or (data_folder and data_folder / "model.onnx"))


def is_parsable(source: Path | bytes) -> bool:
    try:
        open_model(source, weights_in_place=True)
    except ModelError:
        return False
    return True


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Those of its branches and loops too."""
    pending = [graph]
    while pending:
        graph = pending.pop()
        yield from graph.initializer
        pending += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def _supply_external(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> None:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for name, array in arrays.items():
        if name not in tensors:
            raise ModelError(f"the model has no initializer {name!r}, which add_external_initializers was given")
        _replace(tensors[name], array)


def _replace(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    dtype = dtype_for(tensor.data_type)
    if (array.dtype.name, list(array.shape)) != (dtype.name, list(tensor.dims)):
        given = f"{array.dtype}{list(array.shape)}"
        raise ModelError(f"the initializer {tensor.name!r} is {dtype}{list(tensor.dims)}, but its new value is {given}")
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _read_from_memory(tensor: onnx.TensorProto, files: Mapping[str, np.ndarray]) -> None:
    fields = external_fields(tensor)
    data = files.get(str(Path(fields.get("location", ""))))
    if data is None:
        return
    dtype = dtype_for(tensor.data_type)
    bits = dtype.bits if dtype.is_narrow else 8 * dtype.itemsize
    offset, length = fields.get("offset", "0"), fields.get("length", str((int(np.prod(tensor.dims)) * bits + 7) // 8))
    if not (offset.isdecimal() and length.isdecimal()) or int(offset) + int(length) > data.size:
        raise ModelError(
            f"tensor {tensor.name!r} lies outside the {data.size:,} bytes given for {fields['location']!r}"
        )
    tensor.raw_data = data[int(offset) : int(offset) + int(length)].tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def save_model(parsed: ParsedModel, path: Path, data_name: str, threshold: int) -> None:
    """With a `data_name`, the initializers of at least `threshold` bytes go to that file, beside the model."""
    if path.suffix == ".ort":
        raise UnsupportedError(f"cannot write {path} in the .ort format\n  hint: use a name that ends in .onnx")
    embed_external_data(parsed.model, parsed.path)
    if data_name:
        if (data_path := file_beside(path, data_name)) is None:
            raise FileError(f"cannot write {data_name!r}, which is outside the folder of {path}")
        save(data_path, _moved_out(parsed.model.graph, data_name, threshold))
    try:
        save(path, [parsed.model.SerializeToString()])
    except EncodeError:
        raise FileError(f"cannot write {path}: it is over 2 GiB\n  hint: name a file for its initializers") from None


def _moved_out(graph: onnx.GraphProto, data_name: str, threshold: int) -> Iterator[bytes]:
    """The pieces of a file of external data. Each tensor is made to refer to its piece as that is given."""
    offset = 0
    for tensor in _initializers(graph):
        if (data := tensor.raw_data) and len(data) >= threshold:
            onnx.external_data_helper.set_external_data(tensor, data_name, offset, len(data))
            tensor.ClearField("raw_data")
            padding = bytes(-len(data) % _ALIGNMENT)
            offset += len(data) + len(padding)
            yield from (data, padding)
