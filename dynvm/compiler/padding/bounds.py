"""Bounds the values of a region from its weights, since the tokens that are left out cannot be looked at.

A mask does not quite remove a token. Zero times an infinity or a NaN is a NaN, and a score that is large enough
outweighs a mask of -10000. So leaving a token out is exact only if it would have been finite all the way, and its
scores in a known range. Normalisation makes that provable, since it bounds its result whatever it is given.
"""

import math

import attrs
import numpy as np

from dynvm.compiler.padding.demand import Region, operands_of
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir import sizes
from dynvm.ir.graph import Function, Node, TensorType, Value, applies, symbols_used
from dynvm.ir.sizes import Size
from dynvm.ops.attention import Attention
from dynvm.ops.block_weights import BlockQuantisedMatMul
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.gelu import Gelu
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.normalisation import Normalise
from dynvm.ops.operands import LARGEST
from dynvm.ops.quantisation import Dequantise
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Remap, Transpose, Window
from dynvm.system import mappings

# A larger bound counts as none. This leaves room for a normalisation to sum its row without overflow.
_HUGE = 1e30
# A smaller epsilon would not make up for the squares that underflow.
_LEAST_EPSILON = 1e-30
# What the region reads is checked against this at run time, unless a lower bound is known.
_ASSUMED = 65504.0
# A factor that covers the rounding of one operator, even to 16 bits.
_ROUNDING = 1.01


@attrs.frozen
class _Bound:
    """No element has a magnitude above `largest`. One may be NaN all the same, unless it `is_finite`."""

    largest: float
    is_finite: bool


class Bounds:
    """The bounds hold if no value among `assumed` has a NaN, or a magnitude above the number given for it."""

    def __init__(self, function: Function, region: Region) -> None:
        self.assumed: dict[Value, float] = {}
        self._graph = DefUse(function)
        self._region = region
        self._known: dict[Value, _Bound] = {}
        made = {node.outputs[0] for node in region.members}
        self._read = {value for node in region.members for value in operands_of(node)} - made
        for node in function.body.nodes:
            if node.inputs and len(node.outputs) == 1 and _holds_floats(node.outputs[0]):
                self._record(node.outputs[0], self._of_output(node))

    def is_finite(self, value: Value) -> bool:
        return self._bound(value).is_finite

    def largest_product(self, attention: Node[Attention]) -> float:
        """For any query and any key. It is rounded up, so that no processor's own rounding shows in the code."""
        q, k = attention.inputs[:2]
        depth = _most(q.shape[-1])
        product = self._length(q, -1, depth) * self._length(k, -2, depth) * _ROUNDING**2
        return _rounded_up(product) if product < _HUGE else math.inf

    # Elements

    def _bound(self, value: Value) -> _Bound:
        """Constants are read only when they are asked for, which spares the tables of embeddings."""
        if value not in self._known:
            array = self._graph.array(value)
            if not value.dtype.is_float:
                largest = float(max(-value.dtype.lowest, value.dtype.highest))
            else:
                largest = math.inf if array is None else _largest_in(array, value.dtype.is_half)
            self._record(value, _Bound(largest, is_finite=True))
        return self._known[value]

    def _record(self, value: Value, bound: _Bound) -> None:
        if not bound.largest <= _HUGE:
            bound = _Bound(math.inf, is_finite=False)
        if value in self._read and not bound.is_finite and not self._graph.is_constant(value):
            self.assumed[value] = min(_rounded_up(min(bound.largest, _ASSUMED)), _ASSUMED)
            bound = _Bound(self.assumed[value], is_finite=True)
        self._known[value] = bound

    def _largest(self, value: Value) -> float:
        return self._bound(value).largest

    def _of_output(self, node: Node) -> _Bound:
        largest = self._largest_output(node) * _ROUNDING
        # Only for the region's own attention does a check at run time see to it that every query has a key.
        if not largest <= _HUGE or (applies(node, Attention) and node not in self._region.members):
            return _Bound(largest, is_finite=False)
        return _Bound(largest, all(map(self.is_finite, operands_of(node))))

    def _largest_output(self, node: Node) -> float:
        """It is finite only for the operators that give no NaN for finite inputs."""
        x, *others = node.inputs
        largest = self._largest
        match node.op:
            case Remap() | Reshape() | Concat() | Cast() | Decode() | Gelu() | Map("neg" | "abs" | "min" | "max"):
                return max(map(largest, node.inputs))
            case Encode(to) if to.is_half and largest(x) <= LARGEST[to]:
                return largest(x)
            case Map("where"):
                return max(map(largest, others))
            case Map("add" | "sub"):
                return largest(x) + largest(others[0])
            case Map("mul"):
                return largest(x) * largest(others[0])
            case Map("div") if divisor := self._graph.number(others[0]):
                return largest(x) / abs(divisor)
            case Map("tanh" | "erf" | "sigmoid" | "sin" | "cos"):
                return 1
            case Map("softplus"):
                return largest(x) + 1
            case Dequantise():
                scale, zero = others
                return (largest(x) + largest(zero)) * largest(scale)
            case Normalise(axes, epsilon) if epsilon >= _LEAST_EPSILON:
                return math.sqrt(math.prod(_most(x.shape[axis]) for axis in axes))
            case MatMul():
                return _most(x.shape[-1]) * largest(x) * largest(others[0])
            case BlockQuantisedMatMul(form):
                _, scales, *zeros = others
                return form.depth * largest(x) * largest(scales) * (2**form.bits + sum(map(largest, zeros)))
            case Attention():
                return 2 * largest(others[1])  # Rounding can at most double a weight.
        return math.inf

    # Euclidean lengths, which bound the product of a query and a key far more tightly

    def _length(self, value: Value, axis: int, run: int) -> float:
        """For any `run` of elements along `axis` that starts at a multiple of its own size, as one head's do."""
        plain = math.sqrt(run) * self._largest(value)
        node = self._graph.producer(value)
        return min(plain, self._length_from(node, axis, run) * _ROUNDING) if node and node.inputs else plain

    def _length_from(self, node: Node, axis: int, run: int) -> float:
        x = node.inputs[0]
        match node.op:
            case Transpose(order):
                return self._length(x, order[axis] - x.ndim, run)
            case Reshape() if axis == -1 and x.ndim and x.shape[-1] % run == node.outputs[0].shape[-1] % run == 0:
                return self._length(x, axis, run)
            case Window(starts, steps) if steps[axis] == 1 and starts[axis] % run == 0:
                return self._length(x, axis, run)
            case Encode() | Decode() if self._largest(node.outputs[0]) < math.inf:
                return self._length(x, axis, run)
            case Normalise(axes) if axes == (x.ndim + axis,):
                return self._largest(node.outputs[0])  # That is the length of a whole row too.
            case Map("mul" | "add" as function) if step := self._with_constant(node):
                varying, constant = step
                length, other = self._length(varying, axis, run), float(np.abs(constant).max())
                return length * other if function == "mul" else length + other * math.sqrt(run)
            case MatMul() if axis == -1 and (weights := self._array(node.inputs[1])) is not None:
                return self._length_of_product(x, weights, run)
        return math.inf

    def _length_of_product(self, rows: Value, weights: np.ndarray, run: int) -> float:
        """The rows are usually `gain * normalised + offset`, and a few large gains matter less inside the weights."""
        if weights.ndim != 2 or weights.shape[1] % run or not weights.size:
            return math.inf
        depth = len(weights)
        rows, offset = self._without_step(rows, "add", neutral=0)
        rows, gain = self._without_step(rows, "mul", neutral=1)
        heads = weights.astype(np.float64).reshape(depth, -1, run).swapaxes(0, 1)
        scaled = heads * gain[:, None]
        grams = scaled.swapaxes(1, 2) @ scaled
        if not np.isfinite(grams).all():
            return math.inf
        singular_values = np.sqrt(np.abs(np.linalg.eigvalsh(grams)).max(axis=1))
        shifts = np.linalg.norm(offset @ heads, axis=1)
        return float((singular_values * self._length(rows, -1, depth) + shifts).max())

    def _without_step(self, value: Value, function: str, neutral: float) -> tuple[Value, np.ndarray]:
        """What `value` is made from by this function, and the constant row that it takes, if it is made so."""
        node = self._graph.producer(value)
        step = self._with_constant(node) if node and node.op == Map(function) else None
        source, row = step if step and step[1].ndim <= 1 else (value, np.array(neutral))
        return source, np.broadcast_to(row.astype(np.float64), _most(value.shape[-1]))

    def _with_constant(self, node: Node) -> tuple[Value, np.ndarray] | None:
        """Of two operands, the one that has the output's shape, and the elements of the other if that is constant."""
        for varying, other in node.inputs, node.inputs[::-1]:
            constant = self._array(other)
            if constant is not None and constant.size and varying.shape == node.outputs[0].shape:
                return varying, constant
        return None

    def _array(self, value: Value) -> np.ndarray | None:
        """The elements of a constant, which may be stored narrow, transposed or side by side with others."""
        node = self._graph.producer(value)
        if node is None or not isinstance(node.op, Decode | Transpose | Window):
            return self._graph.array(value)
        stored = None if symbols_used(node) else self._array(node.inputs[0])
        match node.op:
            case Transpose(order) if stored is not None:
                return stored.transpose(order)
            case Window(starts, steps, extents) if stored is not None:
                onwards = stored[tuple(slice(start, None, step) for start, step in zip(starts, steps))]
                return onwards[tuple(map(slice, extents))]
        return stored


def _holds_floats(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype.is_float


def _most(size: Size) -> int:
    return max(sizes.bounds(size)[1], 1)


def _rounded_up(number: float) -> float:
    fraction, exponent = math.frexp(number)
    return math.ldexp(math.ceil(fraction * 16) / 16, exponent)


def _largest_in(array: np.ndarray, is_half: bool) -> float:
    """The largest magnitude, which is NaN if any element is."""
    if not array.size:
        return 0.0
    if is_half:
        # NumPy compares 16-bit floats slowly. Their bits peak at the highest if signed, and at the lowest if not.
        ends = [np.asarray(array.view(bits).max()).view(array.dtype) for bits in (np.int16, np.uint16)]
    else:
        ends = [array.max(), array.min()]
    mappings.release(array)
    return float(np.abs(np.array(ends).astype(np.float64)).max())
