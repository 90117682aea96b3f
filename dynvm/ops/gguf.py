"""GGUF's blocks of quantised weights. The formats that need large codebooks are missing.

The numbers below are the offsets of the fields in each format's block, as ggml lays it out.
"""

import math
from collections.abc import Callable, Sequence

from dynvm.errors import ModelError
from dynvm.ir import dtypes, sizes
from dynvm.ir.dtypes import DType, float32, int8, int32, uint8
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.indexing import take
from dynvm.ops.narrow import Reinterpret
from dynvm.ops.operands import shaped
from dynvm.ops.packing import from_digits


class _Blocks:
    """Reads the field between two bytes of each GGUF block, as a row."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def bytes(self, start: int, stop: int, dtype: DType = uint8) -> Tensor:
        return ew.cast(apply(Reinterpret(dtype), views.narrow(self.data, 1, start, stop - start)), int32)

    def number(self, start: int, dtype: DType = dtypes.float16) -> Tensor:
        bits = from_digits(self.bytes(start, start + dtype.itemsize), 256, dtype.itemsize)
        return ew.cast(apply(Reinterpret(dtype), ew.cast(bits, dtypes.BY_NAME[f"uint{dtype.bits}"])), float32)

    def codes(self, start: int, stop: int, bits: int, run: int) -> Tensor:
        """Each `run` of bytes gives the lowest `bits` of them all, then the next `bits`, and so on."""
        runs = views.with_shape(self.bytes(start, stop), (self.data.shape[0], (stop - start) // run, 1, run))
        shifts = constant([[shift] for shift in range(0, 8, bits)], int32)
        return _flat(ew.bit_and(ew.shift_right(runs, shifts), (1 << bits) - 1))


def _flat(x: Tensor) -> Tensor:
    return views.with_shape(x, (x.shape[0], sizes.product(x.shape[1:])))


def _join(low: Tensor, high: Tensor, shift: int = 4) -> Tensor:
    return ew.bit_or(low, ew.shift_left(high, shift))


def _scaled(scales: Tensor, codes: Tensor, zero: int = 0, offsets: Tensor | None = None) -> Tensor:
    """`scales * (codes - zero) + offsets`, with each scale and offset for an equal run of codes."""
    rows, count = scales.shape
    runs = views.with_shape(ew.cast(ew.subtract(codes, zero), float32), (rows, count, codes.shape[1] // count))
    values = ew.multiply(views.unsqueeze(scales, [2]), runs)
    return _flat(values if offsets is None else ew.add(values, views.unsqueeze(offsets, [2])))


def _nonlinear(codes: Tensor) -> Tensor:
    levels = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
    return take(constant(levels, int32), codes, 0)


def _fp4(scales: Tensor, codes: Tensor) -> Tensor:
    """Twice float4_e2m1fn, times half the scale."""
    doubled = [0, 1, 2, 3, 4, 6, 8, 12]
    return _scaled(scales, take(constant(doubled + [-each for each in doubled], int32), codes, 0))


def _mxfp4(b: _Blocks) -> Tensor:
    halves = constant([2.0 ** (code - 128) for code in range(256)], float32)
    return _fp4(take(halves, b.bytes(0, 1), 0), b.codes(1, 17, 4, 16))


def _nvfp4(b: _Blocks) -> Tensor:
    """Its scales are float8_e4m3fn without a sign, and with 0 for NaN."""
    halves = []
    for code in range(128):
        exponent, fraction = divmod(code, 8)
        significand = fraction + 8 if exponent else fraction
        # The bias of 7, the fraction's 3 bits and the halving make 11.
        halves.append(math.ldexp(significand, max(exponent, 1) - 11))
    return _fp4(take(constant([*halves[:127], 0, *halves], float32), b.bytes(0, 4), 0), b.codes(4, 36, 4, 8))


def _q2_k(b: _Blocks) -> Tensor:
    scales, least = views.split(b.codes(0, 16, 4, 16), 1, [16, 16])
    return _scaled(_scaled(b.number(80), scales), b.codes(16, 80, 2, 32), 0, _scaled(ew.negative(b.number(82)), least))


def _q3_k(b: _Blocks) -> Tensor:
    scales = _scaled(b.number(108), _join(b.codes(96, 104, 4, 8), b.codes(104, 108, 2, 4)), 32)
    return _scaled(scales, _join(b.codes(32, 96, 2, 32), b.codes(0, 32, 1, 32), 2), 4)


def _with_six_bit_scales(b: _Blocks, codes: Tensor) -> Tensor:
    def eight(own: Tensor, shared: Tensor) -> Tensor:
        return views.concat([ew.bit_and(own, 63), _join(shared, ew.shift_right(own, 6))], 1)

    scales, least = map(eight, (b.bytes(4, 8), b.bytes(8, 12)), views.split(b.codes(12, 16, 4, 4), 1, [4, 4]))
    return _scaled(_scaled(b.number(0), scales), codes, 0, _scaled(ew.negative(b.number(2)), least))


def _q6_k(b: _Blocks) -> Tensor:
    codes = _join(b.codes(0, 128, 4, 64), b.codes(128, 192, 2, 32))
    return _scaled(_scaled(b.number(208), b.bytes(192, 208, int8)), codes, 32)


def _iq4_xs(b: _Blocks) -> Tensor:
    scales = _scaled(b.number(0), _join(b.codes(4, 8, 4, 1), b.codes(2, 4, 2, 1)), 32)
    return _scaled(scales, _nonlinear(b.codes(8, 136, 4, 16)))


def _tq1_0(b: _Blocks) -> Tensor:
    def trits(start: int, stop: int, count: int) -> Tensor:
        """A byte is a fraction of 256, whose digits in base 3 come highest first."""
        powers = constant([[3**place] for place in range(count)], int32)
        fractions = ew.bit_and(ew.multiply(views.unsqueeze(b.bytes(start, stop), [1]), powers), 255)
        return _flat(ew.shift_right(ew.multiply(fractions, 3), 8))

    return _scaled(b.number(52), views.concat([trits(0, 32, 5), trits(32, 48, 5), trits(48, 52, 4)], 1), 1)


# For each format, the elements and the bytes in a block, and how to decode them.
FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Tensor]]] = {
    "q1_0": (128, 18, lambda b: _scaled(b.number(0), ew.multiply(b.codes(2, 18, 1, 1), 2), 1)),
    "q2_0": (64, 18, lambda b: _scaled(b.number(0), b.codes(2, 18, 2, 1), 1)),
    "q4_0": (32, 18, lambda b: _scaled(b.number(0), b.codes(2, 18, 4, 16), 8)),
    "q4_1": (32, 20, lambda b: _scaled(b.number(0), b.codes(4, 20, 4, 16), 0, b.number(2))),
    "q5_0": (32, 22, lambda b: _scaled(b.number(0), _join(b.codes(6, 22, 4, 16), b.codes(2, 6, 1, 1)), 16)),
    "q5_1": (32, 24, lambda b: _scaled(b.number(0), _join(b.codes(8, 24, 4, 16), b.codes(4, 8, 1, 1)), 0, b.number(2))),
    "q8_0": (32, 34, lambda b: _scaled(b.number(0), b.bytes(2, 34, int8))),
    "q8_1": (32, 36, lambda b: _scaled(b.number(0), b.bytes(4, 36, int8))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, b.codes(16, 144, 4, 32))),
    "q5_k": (256, 176, lambda b: _with_six_bit_scales(b, _join(b.codes(48, 176, 4, 32), b.codes(16, 48, 1, 32)))),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(b.number(0, float32), b.bytes(4, 260, int8))),
    "iq4_nl": (32, 18, lambda b: _scaled(b.number(0), _nonlinear(b.codes(2, 18, 4, 16)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(b.number(64), b.codes(0, 64, 2, 32), 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


def dequantise(data: Tensor, name: str, shape: Sequence[int]) -> Tensor:
    """The float32 tensor of this `shape` that a vector of bytes holds in the format `name`."""
    elements, size, decode = FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ModelError(f"shape is {shape}, but needs sizes from 0 up, the last a multiple of {elements}")
    count = math.prod(shape) // elements
    blocks = views.with_shape(shaped(data, f"the data for {shape} in gguf:{name}", count * size), (count, size))
    return views.with_shape(decode(_Blocks(blocks)), shape)
