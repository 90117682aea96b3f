"""The versions of standard operators that were replaced by opset 7.

A node has been checked against the schema of its own version, so a converter that serves several may take the
attributes of them all. `consumed_inputs` told Caffe2 which inputs it could overwrite, and changes no result.
"""

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.onnx import protos
from dynvm.frontend.onnx.converters import (
    casts,
    concatenation,
    linear_algebra,
    normalisation,
    padding,
    pooling,
    randomness,
    resizing,
    shapes,
)
from dynvm.frontend.onnx.records import Converted
from dynvm.frontend.onnx.registry import CONVERTERS, converts_before, one_of
from dynvm.frontend.onnx.shape_arguments import exactly
from dynvm.ir.dtypes import bool_, int64
from dynvm.ops import activations, views
from dynvm.ops import elementwise as ew
from dynvm.ops.axes import checked_axes, with_entries
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.conditions import broadcastable
from dynvm.ops.normalisation import mean_and_variance
from dynvm.ops.operands import as_rows, spatial_rank

# Attributes that change no result


def _ignore_before(replaced_in: int, op_type: str, ignored: str) -> None:
    today = CONVERTERS[op_type]

    @converts_before(replaced_in, op_type, also=[*today.parameters, ignored])
    def convert(*inputs: Tensor | None, **attributes: object) -> Converted:
        return today.function(*inputs, **{name: value for name, value in attributes.items() if name != ignored})


for _op_type in "Abs Ceil Exp Floor Log Max Mean Min Neg Reciprocal Sqrt Sum".split():
    _ignore_before(6, _op_type, "consumed_inputs")
for _op_type in "Elu HardSigmoid InstanceNormalization LeakyRelu Relu Sigmoid Tanh".split():
    _ignore_before(6, _op_type, "consumed_inputs")
for _op_type in "GRU LSTM RNN".split():
    _ignore_before(7, _op_type, "output_sequence")  # It only said whether the first output could be left out.


# Broadcasting before it was NumPy's


def _lined_up(b: Tensor, a: Tensor, axis: int) -> Tensor:
    """`b` with its first axis at `axis` of `a`."""
    if b.size == 1:
        return views.with_shape(b, ())
    first = axis + a.ndim if axis < 0 else axis
    if not 0 <= first <= a.ndim - b.ndim:
        raise ShapeError(f"cannot line {list(b.shape)} up with {list(a.shape)} from axis {axis} on")
    return views.with_shape(b, b.shape + (1,) * (a.ndim - first - b.ndim))


def _broadcast_from_an_axis(op_type: str) -> None:
    @converts_before(7, op_type)
    def convert(
        a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None, consumed_inputs: Sequence[int] = ()
    ) -> Converted:
        """Without `broadcast` the shapes should be equal, but exporters left it out where NumPy's rule applies."""
        if broadcast:
            b = broadcastable(b if axis is None else _lined_up(b, a, axis), a.shape)
        return CONVERTERS[op_type].function(a, b)


for _op_type in "Add Sub Mul Div Pow And Or Xor Equal Greater Less".split():
    _broadcast_from_an_axis(_op_type)


@converts_before(7, "PRelu")
def prelu(x: Tensor, slope: Tensor, *, consumed_inputs: Sequence[int] = ()) -> Tensor:
    """A vector has a slope for each channel."""
    if slope.ndim == 1 and x.ndim > 2:
        slope = _lined_up(slope, x, 1)
    return activations.leaky_relu(x, broadcastable(slope, x.shape, "the slope "))


@converts_before(7, "Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    """`c` is broadcast whether or not the node says so. Models from Caffe2 give whole images as the rows of `a`."""
    a = as_rows(a, 1) if a.ndim > 2 else a
    return linear_algebra.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


# Training and testing


@converts_before(7, "BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int | None = None,
    consumed_inputs: Sequence[int] = (),
) -> list[Tensor]:
    """Without `is_test`, the number of outputs gives the mode. Vectors are per channel, whatever `spatial` says."""
    trains = outputs > 1 if is_test is None else not is_test
    if trains and not spatial:
        raise UnsupportedError("spatial = 0 is not supported in training mode\n  hint: export the model for inference")
    results = normalisation.batch_normalization(
        *(x, scale, bias, mean, variance),
        outputs=outputs,
        epsilon=epsilon,
        momentum=momentum,
        spatial=spatial or scale.ndim == 1,
        training_mode=trains,
    )
    if outputs > 3:
        of_the_batch = mean_and_variance(x, [axis for axis in range(x.ndim) if axis != 1])
        results += map(views.flat, of_the_batch)
    return results


@converts_before(7, "Dropout")
def dropout(
    x: Tensor, *, opset: int, ratio: float = 0.5, is_test: int = 0, consumed_inputs: Sequence[int] = ()
) -> list[Tensor]:
    training = None if is_test or ratio == 0 else constant(True, bool_)
    y, mask = randomness.dropout(x, ratio, training, opset=opset)
    return [y, ew.cast(mask, x.dtype)]


# Arguments that had another name, type or default


def _integers(x: Tensor) -> Tensor:
    """Counts used to have the dtype of the data. A constant stays one, since a cast would hide it until run time."""
    return ew.cast(x, int64) if x.data is None else constant(x.data.astype(np.int64), int64)


@converts_before(6, "Cast")
def cast(x: Tensor, *, opset: int, to: str) -> Tensor:
    if to.upper() not in protos.TensorProto.DataType.keys():
        raise ModelError(f"to is {to!r}, which names no dtype")
    return casts.cast(x, opset=opset, to=protos.TensorProto.DataType.Value(to.upper()))


@converts_before(6, "Clip")
def clip(
    x: Tensor, *, min: float | None = None, max: float | None = None, consumed_inputs: Sequence[int] = ()
) -> Tensor:
    return ew.clip(x, min, max)


@converts_before(6, "Selu")
def selu(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507, consumed_inputs: Sequence[int] = ()) -> Tensor:
    return activations.selu(x, alpha, gamma)


@converts_before(4, "Concat")
def concat(*inputs: Tensor, axis: int = 1) -> Tensor:
    return concatenation.concat(*inputs, axis=axis)


@converts_before(5, "Reshape")
def reshape(x: Tensor, *, shape: Sequence[int] = (), consumed_inputs: Sequence[int] = ()) -> Tensor:
    return views.reshape(x, shape, zero_copies=True)


@converts_before(2, "Pad")
def pad(x: Tensor, *, paddings: list[int], mode: str = "constant", value: float = 0) -> Tensor:
    return padding.pad_(x, paddings, mode=mode, value=value)


@converts_before(2, "Split")
def split(
    x: Tensor, lengths: Tensor | None = None, *, outputs: int, axis: int = 0, split: list[int] | None = None
) -> list[Tensor]:
    return shapes.split(x, split if lengths is None else _integers(lengths), outputs=outputs, axis=axis)


@converts_before(6, "Tile")
def tile(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    axes = checked_axes(exactly(_integers(axis), "axes", 1), x.ndim)
    return views.tile(x, with_entries(axes, exactly(_integers(tiles), "tiles", 1), [1] * x.ndim))


@converts_before(7, "Upsample")
def upsample(x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Tensor:
    spatial_rank(x, 2)
    mode = one_of(mode, "mode", "nearest", "bilinear").removeprefix("bi")
    return resizing.upsample(x, [1, 1, height_scale, width_scale], mode=mode)


@converts_before(2, "LpPool", also=CONVERTERS["LpPool"].parameters)
def lp_pool(x: Tensor, *, p: float = 2, **attributes: Unpack[pooling.PoolAttributes]) -> Tensor:
    if "kernel_shape" not in attributes:  # which this version's schema allows, without giving it a meaning
        raise ModelError("attribute kernel_shape is missing")
    return pooling.lp_pool(x, p=p, **attributes)
