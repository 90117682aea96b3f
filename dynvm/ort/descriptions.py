"""What a session tells of its model."""

import json

import attrs


@attrs.frozen(eq=False, repr=False)
class NodeArg:
    """An input or output: its `name`, a `type` such as "tensor(float)", and a `shape` of sizes, names and None."""

    name: str
    type: str
    _shape: list[int | str | None]

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape)  # programs fill in the unknown sizes in place

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self._shape})"


@attrs.define(eq=False)
class ModelMetadata:
    """`producer_name`, `graph_name`, `graph_description`, `domain`, `description`, `version`, `custom_metadata_map`."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@attrs.frozen
class Description:
    inputs: list[NodeArg]
    initializers: list[NodeArg]  # the inputs that may be left out
    outputs: list[NodeArg]
    metadata: ModelMetadata

    def to_bytes(self) -> bytes:
        return json.dumps(attrs.astuple(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Description":
        *sides, metadata = json.loads(data)
        inputs, initializers, outputs = ([NodeArg(*fields) for fields in side] for side in sides)
        return cls(inputs, initializers, outputs, ModelMetadata(*metadata))
