"""Tensors as kernels see them: a shape, and a way to read or write the element at an index.

A kernel cannot tell a buffer from a computation that was fused into it. That is all there is to fusion.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import DType, int64
from dynvm.ir.exprs import Expr, Integer, Load, Scalar, cast
from dynvm.ir.indexing import as_index, ravel, unravel
from dynvm.ir.sizes import Shape, Size

Index: TypeAlias = Integer | tuple[Integer, ...]


class ScriptTensor:
    """A tensor in a script that is being compiled: in a kernel, or in a shape function."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)


class KernelTensor(ScriptTensor):
    """Indexing follows NumPy, for integers only: fewer indices than axes give a tensor of the rest.

    Only a constant may be negative, and nothing is checked: an index that comes from data needs an `assert`.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        read: Callable[..., Scalar] | None,
        write: Callable[[Shape, Expr], loops.Stmt] | None = None,
    ) -> None:
        self.shape, self.dtype, self._read, self._write = shape, dtype, read, write
        self._elements: dict[Shape, Expr] = {}

    def _index(self, key: Index) -> Shape:
        key = key if isinstance(key, tuple) else (key,)
        if len(key) > self.ndim:
            raise IndexError(f"{len(key)} indices for a tensor of rank {self.ndim}")
        return tuple(map(_position, key, self.shape))

    def __iter__(self) -> Iterator[Any]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError("only an axis of fixed size can be unrolled: loop over a `range` instead")
        return (self[position] for position in range(self.shape[0]))

    def __getitem__(self, key: Index) -> Any:
        """An `Expr`, or a `KernelTensor` if there are fewer indices than axes."""
        index = self._index(key)
        if len(index) < self.ndim:
            return self.view(self.shape[len(index) :], lambda rest: index + rest)
        if self._read is None:
            raise TypeError("this output can only be written")
        if index not in self._elements:  # one node per element, so that its readers share the work
            self._elements[index] = cast(self._read(*index), self.dtype)
        return self._elements[index]

    if TYPE_CHECKING:

        def __setitem__(self, key: Index, value: Scalar) -> None:
            """Hybrid script turns this into a `store`."""

    def store(self, key: Index, value: Scalar) -> loops.Stmt:
        index = self._index(key)
        if self._write is None:
            raise TypeError("an input can only be read")
        if len(index) < self.ndim:
            raise IndexError(f"{len(index)} indices for a tensor of rank {self.ndim}")
        return self._write(index, cast(value, self.dtype))

    def view(self, shape: Shape, locate: Callable[[Shape], Shape]) -> KernelTensor:
        """The tensor whose element at an index is this one's at `locate(index)`."""
        return KernelTensor(
            shape, self.dtype, lambda *at: self[locate(at)], lambda at, value: self.store(locate(at), value)
        )

    def reshape(self, *shape: Size) -> KernelTensor:
        groups = axis_groups(self.shape, shape)

        def locate(index: Shape) -> Shape:
            return tuple(at for old, new in groups for at in unravel(ravel(index[new], shape[new]), self.shape[old]))

        return self.view(shape, locate)


def _position(at: Scalar, extent: Size) -> Size:
    if isinstance(at, sizes.SizeExpr):
        return at
    if isinstance(at, int):
        return at + extent if at < 0 else at
    if isinstance(at, float) or (isinstance(at, Expr) and at.dtype.is_float):
        raise TypeError("an index must be an integer")
    return as_index(at, extent)


def axis_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes of equal size into the shortest runs of axes that provably hold the same elements."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        for j in range(cuts[-1][1], len(new) + 1):
            if sizes.product(old[:i]) == sizes.product(new[:j]) or sizes.product(old[i:]) == sizes.product(new[j:]):
                cuts.append((i, j))
                break
    cuts.append((len(old), len(new)))
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in itertools.pairwise(cuts)]


def buffer(pointer: Expr, shape: Shape, writable: bool = True) -> KernelTensor:
    """The tensor stored at `pointer` in row-major order."""

    def write(index: Shape, value: Expr) -> loops.Stmt:
        return loops.Store(pointer, cast(ravel(index, shape), int64), value)

    return KernelTensor(
        shape, pointer.dtype.target, lambda *at: Load(pointer, ravel(at, shape)), write if writable else None
    )
