"""Declared types. Only those of a model's inputs are relied on, since the VM checks each input against them."""

from typing import Any

from dynvm.errors import ModelError, UnsupportedError, located
from dynvm.frontend.onnx.reader import Name
from dynvm.frontend.onnx.registry import dtype_for
from dynvm.ir import sizes
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import BoxType, ListType, Nothing
from dynvm.ir.sizes import Size, Symbol

_NESTINGS = (("sequence",), ("optional",), ("optional", "sequence"))


def list_type(declared: Any, containers: tuple[str, ...] = (), empty: bool = False) -> ListType:
    """The type of a declared list. Sizes inside are not fixed, whatever is declared: files often give the first's."""
    while (which := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers, declared = (*containers, which.removesuffix("_type")), getattr(declared, which).elem_type
    if which != "tensor_type" or containers not in _NESTINGS:
        raise UnsupportedError("only tensors, sequences of them, and optionals of either are supported")
    tensor = declared.tensor_type
    kind: Any = (Nothing if empty else BoxType)(dtype_for(tensor.elem_type))
    if tensor.HasField("shape"):
        kind = BoxType(kind.dtype, (None,) * len(tensor.shape.dim))
    for container in reversed(containers):
        kind = ListType(kind, container == "optional")
    return kind


def input_type(name: Name) -> TensorType | ListType:
    """Every unknown size gets a symbol of its own: files give one name to sizes that differ."""
    if not isinstance(name.text, str):
        raise ModelError(f"the name of input {name.text!r} is not UTF-8")
    try:
        kind = _tensor_type(name) if name.declared.WhichOneof("value") == "tensor_type" else list_type(name.declared)
    except UnsupportedError as error:
        raise UnsupportedError(located(str(error), f"input {name.text!r}")) from None
    if kind is None:
        raise UnsupportedError(
            f"input {name.text!r} has no declared rank\n  hint: give it a shape; sizes may be unknown"
        )
    return kind


def _tensor_type(name: Name) -> TensorType | None:
    declared = name.declared.tensor_type
    dtype = dtype_for(declared.elem_type)
    if not declared.HasField("shape"):
        return name.array.type if name.array else None

    def size(axis: int, dim: Any) -> Size:
        if dim.HasField("dim_value") and dim.dim_value > sizes.MAX_DIM:
            raise ModelError(f"axis {axis} of input {name.text!r} is too long: {dim.dim_value}")
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return Symbol(str(dim.dim_param) or f"{name.text}_{axis}")

    return TensorType(dtype, tuple(size(axis, dim) for axis, dim in enumerate(declared.shape.dim)))
