"""What a session tells of its model."""

import json
from types import SimpleNamespace

from dynvm.ir.dtypes import DType
from dynvm.ir.frozen import Frozen

VERSION = "1.32.0"  # of the ONNX Runtime whose interface this follows, since programs compare it with those
# ONNX's other names for types are ours without the underscore.
_TYPE_NAMES = {
    "float32": "float",
    "float64": "double",
    "float8_e8m0fnu": "float8e8m0",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float4_e2m1fn": "float4e2m1",
}


def tensor_type(dtype: DType) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name.replace('_', ''))})"


class NodeArg:
    """An input or output: its `name`, a `type` such as "tensor(float)", and a `shape` of sizes, names and None."""

    def __init__(self, name: str, type: str, shape: list[int | str | None]) -> None:
        self.name, self.type, self._shape = name, type, shape

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape)  # programs fill in the unknown sizes in place

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self._shape})"


class ModelMetadata(SimpleNamespace):
    """`producer_name`, `graph_name`, `graph_description`, `domain`, `description`, `version`, `custom_metadata_map`."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description(Frozen):
    inputs: list[NodeArg]
    initializers: list[NodeArg]  # the inputs that may be left out
    outputs: list[NodeArg]
    metadata: ModelMetadata

    def to_bytes(self) -> bytes:
        return json.dumps(list(self.as_dict().values()), default=vars).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Description":
        *sides, metadata = json.loads(data)
        inputs, initializers, outputs = ([NodeArg(*fields.values()) for fields in side] for side in sides)
        return cls(inputs, initializers, outputs, ModelMetadata(**metadata))
