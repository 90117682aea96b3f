"""Tensors of strings, whose dtype is `dtypes.string`. They hold codes, as `ir/vocabulary.py` describes.

`constant(["cat", "dog"])` makes one. Operators that only move elements take them as they are (`take`, `where`, concat
and the views), `equal` compares them, and the builder refuses every other operator.

To look strings up, compare `codes(x)`, which is int32, with `code_of(key)` for each key, or index a table by it. Codes
are small and dense, but those of `x` have no upper bound: a string that the model lacks has one beyond all of its own.
"""

from collections.abc import Sequence

import numpy as np

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.graph import Array, TensorType
from dynvm.ir.vocabulary import code_of, coded
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, current
from dynvm.ops.narrow import Conversion
from dynvm.ops.primitive import ElementAt, common_dtype, operator

__all__ = ["code_of", "codes", "constant", "equal"]


@operator
class Codes(Conversion):
    """The code of each string. Two codes are equal if their strings are, and their order means nothing."""

    takes_strings = True

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("a lookup of strings", *inputs, kinds="string").storage

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: x[index]


def constant(texts: str | Sequence[str]) -> Tensor:
    """A scalar for one string, or else a vector."""
    return current().constant(Array(coded(np.array(texts, object))))


def codes(x: Tensor) -> Tensor:
    return apply(Codes(), x)


def equal(a: Tensor, b: Tensor) -> Tensor:
    common_dtype("a comparison", a, b)
    return ew.equal(codes(a), codes(b))
