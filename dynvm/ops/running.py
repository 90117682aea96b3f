"""Running sums and products."""

from typing import Any, ClassVar

import attrs

from dynvm.hybrid.intrinsics import cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, product
from dynvm.ir.summing import BLOCK, carry
from dynvm.ops import elementwise as ew
from dynvm.ops.primitive import Access, ScriptOp, common_dtype, operator
from dynvm.shape_funcs.symbolic import Operand


@attrs.frozen
class Running(ScriptOp):
    """Running totals along `axis`. An `exclusive` total leaves out its own element."""

    combine: ClassVar[str]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype(self.title.replace("_", ""), *inputs, kinds=ew.NUMBERS)

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def scan_line(self, terms: Any, totals: Any, i: Any, j: Any) -> None:
        total, length = cast(0 if self.combine == "add" else 1, terms.dtype), terms.shape[1]
        for step in range(length):
            at = length - 1 - step if self.reverse else step
            before = total
            total = total + terms[i, at, j] if self.combine == "add" else total * terms[i, at, j]
            totals[i, at, j] = before if self.exclusive else total

    @script
    def sum_line_in_blocks(self, terms: Any, totals: Any, i: Any, j: Any) -> None:
        kept, recent, length = cast(0, terms.dtype), cast(0, terms.dtype), terms.shape[1]
        for first in range(0, length, BLOCK):
            if first > 0:
                kept, recent = carry(kept, recent)
            for step in range(first, min(first + BLOCK, length)):
                at = length - 1 - step if self.reverse else step
                before = recent
                recent = recent + terms[i, at, j]
                totals[i, at, j] = kept + (before if self.exclusive else recent)

    @script
    def kernel(self, x: KernelTensor, out: KernelTensor) -> None:
        outer, length, inner = product(x.shape[: self.axis]), x.shape[self.axis], product(x.shape[self.axis + 1 :])
        terms, totals = x.reshape(outer, length, inner), out.reshape(outer, length, inner)
        for i in parallel(outer, cost=length * (inner // 4 + 3)):
            if self.combine == "add" and x.dtype.is_float and length > BLOCK:
                for j in vectorize(inner):
                    self.sum_line_in_blocks(terms, totals, i, j)
            else:
                for j in vectorize(inner):
                    self.scan_line(terms, totals, i, j)


@operator
class CumSum(Running):
    combine = "add"


@operator
class CumProd(Running):
    combine = "mul"
