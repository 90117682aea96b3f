"""The discrete Fourier transform, in n log n steps for every length.

Signals are float64 of shape [2, length, batch]: the real parts, and then the imaginary ones. A fixed length whose
factors are small takes Stockham's passes directly. Any other becomes a convolution, by Bluestein's method, which is
done at a power of two.
"""

import math

from dynvm.ir import sizes
from dynvm.ir.dtypes import float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, constant, current, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.looping import Step, loop
from dynvm.ops.padding import pad
from dynvm.ops.views import concat, flip, narrow, with_shape

_RADICES = (4, 2, 3, 5, 7)
_MOST_BITS = 31  # in a length, whose square must fit an integer


def _real(size: Size) -> Tensor:
    return ew.cast(scalar(size), float64)


def _named(size: Size) -> Size:
    """A symbol for a sum of many terms, which products would otherwise multiply out."""
    return size if isinstance(size, int) else current().define(size)


def _power_of_two(exponent: Size) -> Size:
    return _named(1 + sum(sizes.less(bit, exponent) * (1 << bit) for bit in range(_MOST_BITS + 1)))


def _times(x: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    signs = with_shape(constant([-1, 1], float64), (2, *[1] * (x.ndim - 1)))
    return ew.add(ew.multiply(x, real), ew.multiply(ew.multiply(flip(x, [0]), imaginary), signs))


def _turned(x: Tensor, angle: Tensor) -> Tensor:
    return _times(x, ew.MATH["cos"](angle), ew.MATH["sin"](angle))


def _pass(x: Tensor, done: Size, radix: int, sign: int) -> Tensor:
    """From interleaved transforms of length `done` to ones that are `radix` times as long."""
    _, length, batch = x.shape
    rest = length // (done * radix) * batch
    parts = with_shape(x, (2, 1, done, radix * rest))
    grid = (radix - 1, radix, done, 1)
    frequency = ew.add(ew.multiply(positions(grid, 1), scalar(done)), positions(grid, 2))
    steps = ew.cast(ew.multiply(frequency, ew.add(positions(grid, 0), 1)), float64)
    angle = ew.divide(ew.multiply(steps, sign * 2 * math.pi), _real(done * radix))
    cos, sin = ew.MATH["cos"](angle), ew.MATH["sin"](angle)
    total = narrow(parts, 3, 0, rest)
    for part in range(1, radix):
        factor = (narrow(table, 0, part - 1, 1) for table in (cos, sin))
        total = ew.add(total, _times(narrow(parts, 3, part * rest, rest), *factor))
    return with_shape(total, x.shape)


def _radices(length: Size) -> list[int] | None:
    """The factors of a fixed length, if all are small."""
    found = []
    for radix in _RADICES:
        while isinstance(length, int) and length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _by_doubling(x: Tensor, bits: Size, sign: int) -> Tensor:
    """For a length of 2 to the power `bits`."""
    if isinstance(bits, int):
        return transform(x, sign)
    return loop(bits, [x], lambda bit, state: Step([_pass(state[0], _power_of_two(bit), 2, sign)])).state[0]


def _by_convolution(x: Tensor, sign: int) -> Tensor:
    length = x.shape[1]
    require(sizes.less(length, 1 << _MOST_BITS), "a Fourier transform of length ", length, " is too long")
    bits = _named(sum(sizes.less(1 << bit, 2 * length - 1) for bit in range(_MOST_BITS + 1)))
    padded = _power_of_two(bits)

    def chirp(at: Tensor) -> Tensor:
        """Whole turns are dropped in integers, where that is exact."""
        halves = ew.cast(ew.modulo(ew.multiply(at, at), scalar(2 * length)), float64)
        return ew.divide(ew.multiply(halves, sign * math.pi), _real(length))

    angle, at = chirp(positions((1, length, 1), 1)), positions((1, padded, 1), 1)
    wrapped = ew.negative(chirp(ew.minimum(at, ew.subtract(scalar(padded), at))))
    response = _by_doubling(concat([ew.MATH["cos"](wrapped), ew.MATH["sin"](wrapped)], 0), bits, -1)
    longer = pad(_turned(x, angle), (0, 0, 0), (0, padded - length, 0))
    spectrum = _by_doubling(with_shape(longer, (2, padded, x.shape[2])), bits, -1)
    convolved = _by_doubling(_times(spectrum, narrow(response, 0, 0, 1), narrow(response, 0, 1, 1)), bits, 1)
    return ew.divide(_turned(narrow(convolved, 1, 0, length), angle), _real(padded))


def transform(x: Tensor, sign: int) -> Tensor:
    """Entry `k` is the sum of `x[j] * exp(sign * 2πi * j * k / length)`. The length must be positive."""
    if (radices := _radices(x.shape[1])) is None:
        return _by_convolution(x, sign)
    for position, radix in enumerate(radices):
        x = _pass(x, math.prod(radices[:position]), radix, sign)
    return x
