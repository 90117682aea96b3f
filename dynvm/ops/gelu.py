"""The Gaussian error linear unit."""

import math

from dynvm.hybrid.script import script
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.composite import CompositeOp
from dynvm.ops.primitive import Access, Primitive, common_dtype, operator
from dynvm.shape_funcs.symbolic import Operand


@operator
class Gelu(CompositeOp):
    """`x / 2 * (1 + function(scale * (x + cubic * x**3)))`, where `function` is "erf" or "tanh".

    The constants are attributes because a model that spells GELU out may have rounded them, and it means its own.
    """

    function: str
    scale: float
    cubic: float

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("gelu", *inputs, kinds=ew.FLOATS)

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return self

    def decompose(self, x: Tensor) -> Tensor:
        inner = x
        if self.cubic:
            cube = ew.multiply(ew.multiply(x, x), x)
            inner = ew.add(x, ew.multiply(cube, self.cubic))
        step = ew.MATH[self.function](ew.multiply(inner, self.scale))
        return ew.multiply(ew.multiply(x, 0.5), ew.add(step, 1))


EXACT_GELU = Gelu("erf", math.sqrt(0.5), 0.0)
APPROXIMATE_GELU = Gelu("tanh", math.sqrt(2 / math.pi), 0.044715)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    return apply(APPROXIMATE_GELU if approximate else EXACT_GELU, x)
