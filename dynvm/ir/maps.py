"""Maps, which exist only among a model's inputs and outputs. Inside the model, each is the tensor of its values."""

from dynvm.ir.frozen import Frozen


class MapLayout(Frozen):
    """How the elements of a tensor stand for a map, or its rows for a sequence of maps.

    Position `i` of the last axis holds the value for `keys[i]`. A map that is fed may lack a key, whose value is then
    zero, and may have others, which are left out. Without `keys`, it gives all its values in the order of their keys.
    """

    key_dtype: str  # "int64" or "string"
    keys: tuple[int | str, ...] | None
    is_sequence: bool = False
