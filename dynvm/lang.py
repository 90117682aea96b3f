"""Models in Python: `from dynvm import lang as dv`. The names here are its whole public interface."""

from dynvm.frontend.python.arrays import Array
from dynvm.frontend.python.dtypes import (
    bool_,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from dynvm.frontend.python.elementwise import exp, matmul, maximum, minimum, sqrt, tanh, where
from dynvm.frontend.python.integers import Int, dim
from dynvm.frontend.python.networks import conv2d, leaky_relu, relu, sigmoid, softmax

__all__ = [
    "Array",
    "Int",
    "bool_",
    "conv2d",
    "dim",
    "exp",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "leaky_relu",
    "matmul",
    "maximum",
    "minimum",
    "relu",
    "sigmoid",
    "softmax",
    "sqrt",
    "tanh",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "where",
]
