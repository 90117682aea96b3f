"""The operators between the narrow dtypes, which are only stored, and those that kernels compute in."""

from dynvm.errors import ModelError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import encodings, exprs
from dynvm.ir.dtypes import DType, HasDType, bool_
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, operator
from dynvm.shape_funcs.symbolic import Operand


class Conversion(FormulaOp):
    """An operator that gives each element of its input another dtype."""

    takes_narrow = True
    takes_strings = False

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return self


@operator
class Decode(Conversion):
    """From a narrow dtype to its wide one, exactly."""

    source: DType

    def dtype(self, *inputs: HasDType) -> DType:
        return self.source.wide

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: encodings.decode(x[index], self.source)


@operator
class Encode(Conversion):
    """To a narrow integer from an integer, or to a narrow float from float32 or float64."""

    to: DType
    saturate: bool = False
    rounding: str = "nearest"

    def dtype(self, *inputs: HasDType) -> DType:
        return self.to

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: encodings.encode(x[index], self.to, self.saturate, self.rounding)


@operator
class Reinterpret(Conversion):
    """The same bits, as another dtype. A bool has eight, and is true unless all are 0."""

    to: DType

    def dtype(self, *inputs: HasDType) -> DType:
        have, want = (8 if dtype is bool_ else dtype.bits for dtype in (inputs[0].dtype, self.to))
        if have != want:
            raise ModelError(f"cannot read the {have} bits of {inputs[0].dtype} as the {want} of {self.to}")
        return self.to

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        convert = exprs.bitcast if x.dtype.is_float or out.dtype.is_float else exprs.cast
        return lambda *index: convert(x[index], out.dtype)
