"""Reads inputs from `.pb` files, alone or in a folder as ONNX's test data has them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from dynvm.bytecode.program import Spec
from dynvm.errors import FileError, InputError, ModelError, UnsupportedError
from dynvm.frontend.onnx.files import external_files, read_tensor
from dynvm.ir import vocabulary
from dynvm.ir.dtypes import string

_NUMBERED = re.compile(r"input_([0-9]+)\.pb")
_MESSAGES: dict[tuple[str, ...], Any] = {("sequence",): onnx.SequenceProto, ("optional",): onnx.OptionalProto}


def read_onnx_data(path: Path, name: str | None, specs: Sequence[Spec]) -> list[tuple[str, object]]:
    if not path.is_dir():
        return [_read_file(path, name, specs)]
    files = _numbered_files(path)
    if name is not None or not files:
        raise InputError(f"cannot use the folder {path}\n  hint: give one that holds input_0.pb, and no NAME=")
    return [_read_file(file, None, specs) for file in files]


def onnx_data_files(path: Path) -> Iterator[Path]:
    """All that `read_onnx_data` may read."""
    for file in _numbered_files(path) if path.is_dir() else [path]:
        yield file
        for message in onnx.TensorProto, *_MESSAGES.values():
            with contextlib.suppress(DecodeError):
                yield from (file.parent / name for name in external_files(message.FromString(file.read_bytes())))


def _numbered_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _NUMBERED.fullmatch(file.name))


def _read_file(path: Path, name: str | None, specs: Sequence[Spec]) -> tuple[str, object]:
    """Unless `name` says, it is for the input that it names itself; else input_N.pb is for the Nth that is required."""
    by_name, required = {spec.name: spec for spec in specs}, [spec.name for spec in specs if not spec.default]
    number = _NUMBERED.fullmatch(path.name)
    by_position = required[int(number[1])] if number and int(number[1]) < len(required) else None
    # A file does not say which message it holds.
    expected = by_name.get(name or by_position or "")
    message = _MESSAGES.get(expected.containers[:1] if expected else (), onnx.TensorProto)
    try:
        proto = message.FromString(path.read_bytes())
        # One message parses as another, with fields left over: a tensor would pass for an empty sequence.
        if not proto.data_type if message is onnx.TensorProto else len(UnknownFieldSet(proto)):
            raise DecodeError
        value = _value(proto, path)
    except DecodeError:
        raise FileError(f"{path} is not an ONNX {message.__name__}, or is damaged") from None
    except (ModelError, UnsupportedError) as error:
        raise FileError(f"cannot use {path}: {error}") from None
    if not (name := name or (proto.name if proto.name in by_name else by_position or proto.name)):
        raise InputError(f"{path} does not say which input it is for\n  hint: give NAME={path}")
    return name, value


def _value(proto: Any, path: Path) -> object:
    if isinstance(proto, onnx.SequenceProto):
        return [_value(item, path) for item in (*proto.tensor_values, *proto.sequence_values)]
    if isinstance(proto, onnx.OptionalProto):
        held = (getattr(proto, field) for field in ("tensor_value", "sequence_value") if proto.HasField(field))
        return next((_value(item, path) for item in held), None)
    with vocabulary.collecting() as codes:
        array = read_tensor(proto, path)
    if array.type.dtype is string:
        return np.array(list(codes), object)[array.data.ravel().view(string.storage.numpy)].reshape(array.data.shape)
    return array.data
