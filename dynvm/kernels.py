"""Tensor expressions and their schedules: `from dynvm import kernels as dk`. The names here are its whole interface."""

from dynvm.api.schedules import Kernel, build, lower
from dynvm.frontend.kernels.formulas import compute, max, min, placeholder, reduce_axis, sum
from dynvm.frontend.kernels.scalars import (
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
from dynvm.frontend.kernels.schedules import Schedule, Stage
from dynvm.te.stages import StageLoop as Loop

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
