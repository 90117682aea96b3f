"""Tensor expressions and their schedules: `from dynvm import kernels as dk`. The names here are its whole interface."""

from dynvm.frontend.python.building import Kernel, build, lower
from dynvm.frontend.python.formulas import compute, max, min, placeholder, reduce_axis, sum
from dynvm.frontend.python.scalars import (
    cast,
    ceil,
    cos,
    erf,
    exp,
    floor,
    if_then_else,
    log,
    maximum,
    minimum,
    power,
    sin,
    sqrt,
    tanh,
)
from dynvm.frontend.python.schedules import Schedule, Stage
from dynvm.te.stages import Loop

__all__ = [
    "Kernel",
    "Loop",
    "Schedule",
    "Stage",
    "build",
    "cast",
    "ceil",
    "compute",
    "cos",
    "erf",
    "exp",
    "floor",
    "if_then_else",
    "log",
    "lower",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "power",
    "reduce_axis",
    "sin",
    "sqrt",
    "sum",
    "tanh",
]
