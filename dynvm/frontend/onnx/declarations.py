"""Declared types. Only those of a model's inputs are relied on, since the VM checks each input against them."""

from dynvm.errors import ModelError, UnsupportedError, located
from dynvm.frontend.onnx import protos
from dynvm.frontend.onnx.records import Name
from dynvm.frontend.onnx.registry import dtype_for
from dynvm.ir import sizes
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import BoxType, ListType, Nothing, ObjectType
from dynvm.ir.sizes import Size, Symbol

_NESTINGS = (("sequence",), ("optional",), ("optional", "sequence"))


def list_type(declared: protos.TypeProto, containers: tuple[str, ...] = (), empty: bool = False) -> ListType:
    """The type of a declared list. Sizes inside are not fixed, whatever is declared: files often give the first's."""
    while (which := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers = (*containers, which.removesuffix("_type"))
        declared = getattr(declared, which).elem_type
    if which != "tensor_type" or containers not in _NESTINGS:
        raise UnsupportedError("only tensors, sequences of them, optionals of either, and maps are supported")
    tensor = declared.tensor_type
    dtype = dtype_for(tensor.elem_type)
    item: ObjectType
    if tensor.HasField("shape"):
        item = BoxType(dtype, (None,) * len(tensor.shape.dim))
    else:
        item = Nothing(dtype) if empty else BoxType(dtype)
    outermost, *inner = containers
    for container in reversed(inner):
        item = ListType(item, container == "optional")
    return ListType(item, outermost == "optional")


def input_type(name: Name, rank: int | None = None) -> TensorType | BoxType | ListType:
    """Every unknown size gets a symbol of its own: files give one name to sizes that differ.

    `rank` is for a tensor that declares none, if it has been found.
    """
    if not isinstance(name.text, str):
        raise ModelError(f"the name of input {name.text!r} is not UTF-8")
    assert name.declared is not None
    is_tensor = name.declared.WhichOneof("value") == "tensor_type"
    try:
        return _tensor_type(name, name.declared.tensor_type, rank) if is_tensor else list_type(name.declared)
    except UnsupportedError as error:
        raise UnsupportedError(located(str(error), f"input {name.text!r}")) from None


def _tensor_type(name: Name, declared: protos.TypeProto.Tensor, rank: int | None) -> TensorType | BoxType:
    dtype = dtype_for(declared.elem_type)
    if not declared.HasField("shape"):
        if name.array:
            return name.array.type
        if rank is None:
            return BoxType(dtype)
        return TensorType(dtype, tuple(Symbol(f"{name.text}_{axis}") for axis in range(rank)))

    def size(axis: int, dim: protos.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value") and dim.dim_value > sizes.MAX_DIM:
            raise ModelError(f"axis {axis} of input {name.text!r} is too long: {dim.dim_value}")
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return Symbol(str(dim.dim_param) or f"{name.text}_{axis}")

    return TensorType(dtype, tuple(size(axis, dim) for axis, dim in enumerate(declared.shape.dim)))
