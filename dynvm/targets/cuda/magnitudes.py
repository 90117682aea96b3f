"""Proves how large the finite elements of each tensor can be, whatever the inputs are.

Proofs start from narrow dtypes, constants, bounded functions and normalisations, so most of a transformer has one.
"""

import math
from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.dtypes import DType, bfloat16, float16, string
from dynvm.ir.graph import Constant, Function, Node, TensorType, Value, all_nodes, applies
from dynvm.ir.sizes import Size, bounds, product
from dynvm.ops.attention import Attention
from dynvm.ops.block_weights import BlockFormat, BlockQuantisedMatMul, DequantiseBlocks
from dynvm.ops.convolution import Conv
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.gelu import Gelu
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Conversion, Decode, Encode
from dynvm.ops.normalisation import Normalise
from dynvm.ops.primitive import Primitive
from dynvm.ops.rotary import Rotate
from dynvm.ops.sources import Reshape
from dynvm.targets.cuda.products.provenance import MOVES

_WITHIN_ONE = ("tanh", "erf", "sigmoid", "sin", "cos")
_ROUNDING = 1.01  # more than any rounding adds


class _Bound(NamedTuple):
    peak: float
    typical: float = math.inf  # of the root mean square along the last axis


def largest(dtype: DType) -> float:
    return 65504 if dtype is float16 else max(-dtype.lowest, dtype.highest)


def _times(*factors: float) -> float:
    return 0 if 0 in factors else math.prod(factors)


def _most(count: Size) -> float:
    return float(min(bounds(count)[1], 1 << 63))


class Magnitudes:
    def __init__(self, function: Function, graph: DefUse) -> None:
        self._graph = graph
        self._found: dict[Value, _Bound] = {}
        for node in all_nodes(function.body):
            gives_one_tensor = len(node.outputs) == 1 and isinstance(node.outputs[0].type, TensorType)
            if gives_one_tensor and (bound := self._of_node(node)):
                peak = min(bound.peak, largest(node.outputs[0].dtype))
                self._found[node.outputs[0]] = _Bound(peak, min(bound.typical, peak))

    def peak(self, value: Value) -> float:
        return self._of(value).peak

    def _of(self, value: Value) -> _Bound:
        return self._found.get(value) or _Bound(largest(value.dtype), largest(value.dtype))

    def _of_node(self, node: Node) -> _Bound | None:
        op = node.op
        out = node.outputs[0]
        if isinstance(op, Constant):
            data = op.array.data
            if not data.size or out.dtype is string or (out.dtype.is_narrow and not out.dtype.is_half):
                return None
            peak = max(-float(data.min()), float(data.max()))
            return None if math.isnan(peak) else _Bound(peak)
        if isinstance(op, Decode) or (isinstance(op, Cast) and out.dtype.kind in ("float", "int")):
            return self._of(node.inputs[0])
        if op in (Encode(float16), Encode(bfloat16)):
            return _Bound(*(each * _ROUNDING for each in self._of(node.inputs[0])))
        if isinstance(op, Reshape) and out.shape[-1:] == node.inputs[0].shape[-1:]:
            return self._of(node.inputs[0])
        if isinstance(op, DequantiseBlocks):
            return _Bound(self._weight_peak(op.format, node.inputs))
        if isinstance(op, BlockQuantisedMatMul):
            weight = self._weight_peak(op.format, node.inputs[1:])
            return _Bound(_times(_ROUNDING, op.format.depth, self._of(node.inputs[0]).typical, weight))
        if isinstance(op, MOVES) or (isinstance(op, Primitive) and op.takes_narrow and not isinstance(op, Conversion)):
            return _Bound(max(self.peak(x) for x in node.inputs if x.dtype is out.dtype))
        if applies(node, Map):
            return self._of_formula(node)
        if isinstance(op, Attention):  # Each result is a weighted mean of the values.
            return _Bound(self.peak(node.inputs[2]))
        if isinstance(op, Gelu):  # It multiplies by a factor between 0 and 1.
            return self._of(node.inputs[0])
        if isinstance(op, Rotate):
            x, cos, sin = map(self.peak, node.inputs)
            return _Bound(_times(x, max(cos + sin, 1)))
        if isinstance(op, Normalise):
            return _of_normalised(op, node.outputs[0])
        if isinstance(op, Conv):
            terms = product(node.inputs[1].shape[:-1])
            return _Bound(_times(_ROUNDING, _most(terms), *map(self.peak, node.inputs)))
        return self._of_product(node) if op == MatMul() else None

    def _of_formula(self, node: Node[Map]) -> _Bound | None:
        function = node.op.function
        a = self._of(node.inputs[0])
        b = self._of(node.inputs[-1])
        last = self._graph.number(node.inputs[-1])  # if that operand is a constant
        if function in _WITHIN_ONE:
            return _Bound(1)
        if function == "and" and last is not None and last >= 0:
            return _Bound(last)
        if node.inputs[0].dtype.kind not in ("float", "int"):  # a small unsigned difference may wrap
            return None
        if function in ("neg", "abs"):
            return a
        if function in ("add", "sub"):
            return _Bound(a.peak + b.peak, a.typical + b.typical)
        if function in ("min", "max"):
            return _Bound(max(a.peak, b.peak), a.typical + b.typical)
        if function == "mul":
            return _Bound(_times(a.peak, b.peak), min(_times(a.typical, b.peak), _times(a.peak, b.typical)))
        if function == "div" and last and math.isfinite(last):
            return _Bound(a.peak / abs(last), a.typical / abs(last))
        return None

    def _weight_peak(self, form: BlockFormat, parts: tuple[Value, ...]) -> float:
        _, scales, *zeros = parts
        float_zeros = sum(self.peak(part) for part in zeros if part.dtype.is_float)
        return _times(2**form.bits + float_zeros, self.peak(scales))

    def _of_product(self, node: Node) -> _Bound:
        a, b = node.inputs
        return _Bound(_times(_ROUNDING, _most(a.shape[-1]), self._of(a).typical, self.peak(b)))


def _of_normalised(op: Normalise, result: Value) -> _Bound | None:
    """The mean square is at most 1, so no element can exceed the root of their number."""
    if not op.epsilon >= 0:
        return None
    count = product(result.shape[axis] for axis in op.axes)
    is_by_row = op.axes == (result.ndim - 1,)
    return _Bound(_ROUNDING * math.sqrt(_most(count)), _ROUNDING if is_by_row else math.inf)
