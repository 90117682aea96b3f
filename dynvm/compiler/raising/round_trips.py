"""Finds floats that are quantised only to be dequantised, which attention can do within its formulas."""

from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Node, Value, applies
from dynvm.ops.quantisation import Dequantise, Quantise
from dynvm.ops.scores import ScoreConstant, Term, mapped


class RoundTrip(NamedTuple):
    """Two `nodes` that round `floats` to a whole number of steps of `scale`, from `fewest` to `most`."""

    floats: Value
    nodes: tuple[Node, Node]
    scale: float
    fewest: float
    most: float

    def term(self, x: Term) -> Term:
        scale, fewest, most = (ScoreConstant(number, float32) for number in (self.scale, self.fewest, self.most))
        steps = mapped("round", mapped("div", x, scale))
        raised = mapped("where", mapped("lt", fewest, steps), steps, fewest)  # As in `Quantise`, NaN gives the fewest.
        return mapped("mul", mapped("min", raised, most), scale)


def round_trip(value: Value, graph: DefUse) -> RoundTrip | None:
    """The round trip that gives `value`, if it has one constant scale and zero point throughout."""
    back = graph.producer(value)
    there = graph.producer(back.inputs[0]) if applies(back, Dequantise) else None
    if back is None or not applies(there, Quantise) or there.inputs[0].shape != value.shape:
        return None
    scale, zero = map(graph.number, there.inputs[1:])
    if scale is None or zero is None or [scale, zero] != list(map(graph.number, back.inputs[1:])):
        return None
    dtype = there.outputs[0].dtype
    return RoundTrip(there.inputs[0], (there, back), scale, float(dtype.lowest - zero), float(dtype.highest - zero))
