"""Restates an ONNX file so that its large tensors stay where they are: as external data, in that same file.

Parsing a file whole would hold its weights three times: as bytes, as a message and as arrays. This reads just enough
of protobuf's wire format to find them. Whatever it does not expect is copied as it is, for the parser to judge.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.descriptor import Descriptor

from dynvm.frontend.onnx import protos
from dynvm.system.mappings import FEWEST_BYTES

_VARINT, _DELIMITED = 0, 2  # two of the wire types
_FIXED_LENGTHS = {1: 8, 5: 4}  # in bytes, for the other two
_LONGEST_HEAD = 20  # bytes, for a field's key and its length
_MOST_NESTING = 100  # The parser refuses more.
# The fields of each message that lead to dense tensors.
_LEADS = {
    "ModelProto": ("graph",),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g"),
}
_TENSOR = protos.TensorProto
_SAY_WHERE = (_TENSOR.SEGMENT_FIELD_NUMBER, _TENSOR.EXTERNAL_DATA_FIELD_NUMBER)


class _Field(NamedTuple):
    """It starts with its key. Only a delimited field has contents: for any other they start at its end."""

    number: int
    start: int
    contents: int
    end: int

    @property
    def is_large(self) -> bool:
        return self.end - self.contents >= FEWEST_BYTES


def without_weights(file: BinaryIO, name: str) -> bytes:
    """The serialised model in `file`, whose large tensors refer to their bytes in the file called `name`."""
    size = file.seek(0, os.SEEK_END)
    try:
        return _restated(file, name, protos.ModelProto.DESCRIPTOR, 0, size, depth=0)
    except ValueError:
        return _read(file, 0, size)


def _restated(file: BinaryIO, name: str, kind: Descriptor, start: int, end: int, depth: int) -> bytes:
    if depth > _MOST_NESTING:
        raise ValueError("the messages nest too deeply")
    if kind.name == "TensorProto":
        return _restated_tensor(file, name, start, end)
    leads = {field.number: field.message_type for field in kind.fields if field.name in _LEADS[kind.name]}
    pieces = []
    copied_to = start
    for field in list(_fields(file, start, end)):
        if field.is_large and (inner_kind := leads.get(field.number)):
            inner = _restated(file, name, inner_kind, field.contents, field.end, depth + 1)
            key = field.number << 3 | _DELIMITED
            pieces += [_read(file, copied_to, field.start), _encoded(key), _encoded(len(inner)), inner]
            copied_to = field.end
    return b"".join([*pieces, _read(file, copied_to, end)])


def _restated_tensor(file: BinaryIO, name: str, start: int, end: int) -> bytes:
    fields = []
    for field in _fields(file, start, end):
        if field.number in _SAY_WHERE or field.number == _TENSOR.STRING_DATA_FIELD_NUMBER:
            return _read(file, start, end)
        fields.append(field)
    raw = [field for field in fields if field.number == _TENSOR.RAW_DATA_FIELD_NUMBER]
    if len(raw) != 1 or not raw[0].is_large:
        return _read(file, start, end)
    (data,) = raw
    place = {"location": name, "offset": str(data.contents), "length": str(data.end - data.contents)}
    entries = [protos.StringStringEntryProto(key=key, value=value) for key, value in place.items()]
    # Fields that come later are merged into the message, and take the place of earlier ones.
    reference = _TENSOR(data_location=_TENSOR.EXTERNAL, external_data=entries).SerializeToString()
    return _read(file, start, data.start) + _read(file, data.end, end) + reference


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        head = _read(file, start, start + _LONGEST_HEAD)
        key, used = _decoded(head, 0)
        number, wire_type = divmod(key, 8)
        length = 0
        if wire_type == _DELIMITED:
            length, used = _decoded(head, used)
        elif wire_type == _VARINT:
            _, used = _decoded(head, used)
        elif wire_type in _FIXED_LENGTHS:
            used += _FIXED_LENGTHS[wire_type]
        else:
            raise ValueError("a field has an unknown wire type")
        field = _Field(number, start, start + used, start + used + length)
        if field.end > end:
            raise ValueError("a field runs past the end of its message")
        yield field
        start = field.end


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _decoded(data: bytes, start: int) -> tuple[int, int]:
    """The varint at `start`, and where it ends. Each byte holds seven bits, and says whether more follow."""
    value = 0
    for count, byte in enumerate(data[start:]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("a varint does not end")


def _encoded(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])
