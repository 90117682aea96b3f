"""Converters for codes that are packed into words, and for weights that are packed into blocks."""

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.ir.dtypes import bfloat16, float16, float32, float64, uint8, uint32
from dynvm.ops import elementwise as ew
from dynvm.ops import gguf, packing
from dynvm.ops.builder import Tensor, only_element
from dynvm.ops.packing import Grouping


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> Grouping:
    if radix is None and group_size is None and bits is not None and 1 <= bits <= 8:
        return Grouping(1 << bits)
    if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size < 63:
        if radix**group_size < 1 << 63:
            return Grouping(radix, group_size)
    raise ModelError("give either bits, from 1 to 8, or a radix from 2 to 256 and a group_size whose power fits int64")


@converts("Pack")
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = uint8.code,
) -> Tensor:
    one_of(x.dtype, "the input's dtype", uint8)
    word = one_of(dtype_for(output_type), "output_type", uint8, uint32)
    return packing.pack(x, _grouping(bits, radix, group_size), word, axis)


@converts("Unpack")
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    one_of(x.dtype, "the input's dtype", uint8, uint32)
    return packing.unpack(x, _grouping(bits, radix, group_size), only_element(count), axis)


@converts("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: list[int], output_dtype: int = float32.code) -> Tensor:
    one_of(x.dtype, "the input's dtype", uint8)
    dtype = one_of(dtype_for(output_dtype), "output_dtype", float32, float16, bfloat16, float64)
    one_of(format, "format", *(f"gguf:{name}" for name in gguf.FORMATS))
    return ew.cast(gguf.dequantise(x, format.removeprefix("gguf:"), shape), dtype)
