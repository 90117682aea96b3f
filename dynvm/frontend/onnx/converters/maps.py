"""Converters for the operators that take or give a map. `frontend/onnx/maps.py` has given each node its `layout`."""

from collections.abc import Sequence

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.onnx.registry import ML_DOMAIN, converts, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, int64, string
from dynvm.ir.maps import MapLayout
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.builder import Tensor, constant, require

_CAST_TO = {"TO_FLOAT": float32, "TO_INT64": int64, "TO_STRING": string}


def _found(layout: MapLayout | None) -> MapLayout:
    if layout is None:
        raise UnsupportedError("a map must be an input or an output of the model, and cannot be used in a subgraph")
    return layout


def _row_of(values: Tensor, layout: MapLayout, wanted: Sequence[int | str]) -> Tensor:
    """The values of the keys that are `wanted`, as a matrix of one row."""
    if tuple(wanted) != layout.keys:
        position_of = {key: position for position, key in enumerate(layout.keys or ())}
        values = indexing.take(values, constant([position_of[key] for key in wanted], int64), 0)
    return views.unsqueeze(values, [0])


@converts(f"{ML_DOMAIN}.ZipMap")
def zip_map(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    layout: MapLayout | None = None,
) -> Tensor:
    _found(layout)
    if x.dtype is not float32:
        raise ModelError(f"ZipMap takes only float32, not {x.dtype}\n  hint: export the model with zipmap=False")
    if x.ndim not in (1, 2):
        raise ShapeError(f"ZipMap needs a vector or a matrix, but the shape is {list(x.shape)}")
    count = len(classlabels_int64s or classlabels_strings)
    require(sizes.equal(x.shape[-1], count), f"ZipMap has {count} labels, but the shape of its input is ", x.shape)
    return views.with_shape(x, (sizes.product(x.shape[:-1]), count))


@converts(f"{ML_DOMAIN}.DictVectorizer")
def dict_vectorizer(
    values: Tensor,
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
    layout: MapLayout | None = None,
) -> Tensor:
    return _row_of(values, _found(layout), int64_vocabulary or string_vocabulary)


@converts(f"{ML_DOMAIN}.CastMap")
def cast_map(
    values: Tensor,
    *,
    cast_to: str = "TO_FLOAT",
    map_form: str = "DENSE",
    max_map: int = 1,
    layout: MapLayout | None = None,
) -> Tensor:
    layout = _found(layout)
    dtype = _CAST_TO[one_of(cast_to, "cast_to", *_CAST_TO)]
    if one_of(map_form, "map_form", "DENSE", "SPARSE") == "DENSE":
        return ew.cast(views.unsqueeze(values, [0]), dtype)
    if dtype is string:
        raise UnsupportedError("a sparse CastMap to strings is not supported, since it spells zeros as text")
    return ew.cast(_row_of(values, layout, range(max_map)), dtype)
