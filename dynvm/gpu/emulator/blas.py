"""Stands in for cuBLAS's matrix product, reading its arguments as cuBLAS's manual defines them."""

from typing import NamedTuple

import numpy as np

from dynvm.gpu.cuda.blas import CONSTANTS, ELEMENTS
from dynvm.gpu.emulator.memory import Memory
from dynvm.ir.dtypes import DType, float32, float64

_DTYPES = {CONSTANTS[name]: dtype for dtype, name in ELEMENTS.items()}


class Matrices(NamedTuple):
    """A stack of them, each stored by columns."""

    address: int
    element: int
    leading: int  # the distance between columns, in elements
    stride: int  # and between matrices

    def view(self, memory: Memory, count: int, rows: int, columns: int) -> np.ndarray:
        dtype = _DTYPES[self.element].numpy
        extent = (count - 1) * self.stride + (columns - 1) * self.leading + rows
        elements = memory.view(self.address, extent * dtype.itemsize).view(dtype)
        strides = [step * dtype.itemsize for step in (self.stride, 1, self.leading)]
        return np.ndarray((count, rows, columns), dtype, elements.view(np.uint8), 0, strides)


class Gemm(NamedTuple):
    """`c = op(a) @ op(b)`, where `op(a)` is `m` by `k` and `op(b)` is `k` by `n`."""

    turns_a: int
    turns_b: int
    m: int
    n: int
    k: int
    a: Matrices
    b: Matrices
    c: Matrices
    matrices: int
    sums: int

    @property
    def dtype(self) -> DType:
        return float64 if self.sums == CONSTANTS["CUBLAS_COMPUTE_64F"] else float32

    def _stored(self) -> list[tuple[Matrices, int, int]]:
        a_shape = (self.k, self.m) if self.turns_a else (self.m, self.k)
        b_shape = (self.n, self.k) if self.turns_b else (self.k, self.n)
        return [(self.a, *a_shape), (self.b, *b_shape), (self.c, self.m, self.n)]

    def is_valid(self) -> bool:
        operand, result = _DTYPES.get(self.a.element), _DTYPES.get(self.c.element)
        typed = operand and self.a.element == self.b.element and result is operand.wide is self.dtype
        sized = min(self.m, self.n, self.k, self.matrices) > 0
        return bool(typed) and sized and all(each.leading >= rows for each, rows, _ in self._stored())

    def run(self, memory: Memory) -> None:
        a, b, c = (each.view(memory, self.matrices, *shape) for each, *shape in self._stored())
        a, b = (x.mT if turned else x for x, turned in ((a, self.turns_a), (b, self.turns_b)))
        with np.errstate(all="ignore"):
            c[...] = a.astype(self.dtype.numpy) @ b.astype(self.dtype.numpy)
