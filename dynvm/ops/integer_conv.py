"""The exact convolution of 8-bit images with 8-bit weights, in int32."""

from dynvm.errors import ModelError
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import DType, HasDType, int8, int32, uint8
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.composite import CompositeOp
from dynvm.ops.convolution import Conv, Geometry, checked_bias, conv_for, filters_last
from dynvm.ops.operands import stretchable
from dynvm.ops.primitive import operator
from dynvm.shape_funcs.symbolic import Operand


@operator
class ByteConv(CompositeOp):
    """`conv` of `x - x_zero` with `weights - w_zero`, so that the padding stands for the zero point. Sums wrap.

    `x` and `weights` are each int8 or uint8, with channels last. `x_zero` is a scalar, and `w_zero` has an entry for
    each filter. A zero point has the dtype of what it is subtracted from.
    """

    conv: Conv

    def dtype(self, *inputs: HasDType) -> DType:
        x, weights, x_zero, w_zero = inputs
        for levels, zero in (x, x_zero), (weights, w_zero):
            if levels.dtype not in (int8, uint8) or zero.dtype is not levels.dtype:
                raise ModelError(
                    "an integer convolution takes int8 or uint8, with zero points of the same type, "
                    f"not {levels.dtype} with {zero.dtype}"
                )
        return int32

    @script
    def shape(self, x: Operand, weights: Operand, x_zero: Operand, w_zero: Operand) -> Shape:
        filters = weights.shape[-1]
        assert w_zero.shape[0] == filters, f"there are {w_zero.shape[0]} zero points for {filters} filters"
        return self.conv.shape(x, weights)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return self.conv.flops(out, *inputs)

    def decompose(self, x: Tensor, weights: Tensor, x_zero: Tensor, w_zero: Tensor) -> Tensor:
        return apply(self.conv, _centred(x, x_zero), _centred(weights, w_zero))


def _centred(levels: Tensor, zero: Tensor) -> Tensor:
    return ew.subtract(ew.cast(levels, int32), ew.cast(zero, int32))


def integer_conv(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    geometry: Geometry,
    bias: Tensor | None = None,
) -> Tensor:
    """Of `x[batch, channels, *image] - x_zero` with `weights[filters, channels // groups, *window] - w_zero`.

    `x_zero` is one number. `w_zero` is one number or one for each filter. The `bias` and the result are int32.
    """
    filters = weights.shape[0]
    x_zero = constant(0, x.dtype) if x_zero is None else views.reshape(x_zero, ())
    w_zero = views.flat(constant(0, weights.dtype) if w_zero is None else w_zero)
    w_zero = views.expand(stretchable(w_zero, "the zero point of the weights", filters), (filters,))
    op = ByteConv(conv_for(x, weights, geometry))
    y = apply(op, views.move_axis(x, 1, -1), filters_last(weights), x_zero, w_zero)
    if bias is not None:
        y = ew.add(y, checked_bias(bias, filters))
    return views.move_axis(y, -1, 1)
