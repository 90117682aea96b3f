"""Converters for arithmetic, activations, reductions and normalisation."""

import functools
import math
from collections.abc import Callable
from typing import Any

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.frontend.onnx.shape_arguments import around, checked_axes, listed, named, without
from dynvm.ir import sizes
from dynvm.ir.dtypes import bfloat16, float16, float32, float64
from dynvm.ops import elementwise as ew
from dynvm.ops import reductions, views
from dynvm.ops.builder import Tensor, apply, only_element, require
from dynvm.ops.matmul import matmul
from dynvm.ops.primitive import axis_of, common_dtype

_LARGEST_FLOAT = (2 - 2**-23) * 2.0**127


def _variadic(combine: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(combine, inputs)


def _logical(bitwise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(*inputs: Tensor) -> Tensor:
        common_dtype("a logical operator", *inputs, kinds="bool")
        return bitwise(*inputs)

    return convert


def _rounding(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: ew.MATH[name](x) if x.dtype.is_float else x


def _in_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *rest: (
        function(x, *rest) if x.dtype.is_float else ew.cast(function(ew.cast(x, float64), *rest), x.dtype)
    )


_DIRECT: dict[str, Callable[..., Tensor]] = {
    **{name.capitalize(): ew.MATH[name] for name in ("sqrt", "exp", "expm1", "log", "log1p")},
    **{
        name.capitalize(): ew.MATH[name]
        for stem in ("sin", "cos", "tan")
        for name in (stem, f"a{stem}", f"{stem}h", f"a{stem}h")
    },
    **{name.capitalize(): _rounding(name) for name in ("floor", "ceil", "round")},
    **{"Add": ew.add, "Sub": ew.subtract, "Mul": ew.multiply, "Div": ew.divide, "Pow": ew.power},
    **{"Neg": ew.negative, "Abs": ew.absolute, "Sign": ew.sign, "IsNaN": ew.is_nan, "Where": ew.where},
    **{
        "And": _logical(ew.bit_and),
        "Or": _logical(ew.bit_or),
        "Xor": _logical(ew.bit_xor),
        "Not": _logical(ew.bit_not),
    },
    **{"BitwiseAnd": ew.bit_and, "BitwiseOr": ew.bit_or, "BitwiseXor": ew.bit_xor, "BitwiseNot": ew.bit_not},
    **{"Equal": ew.equal, "Less": ew.less, "LessOrEqual": ew.less_equal},
    **{"Greater": lambda a, b: ew.less(b, a), "GreaterOrEqual": lambda a, b: ew.less_equal(b, a)},
    **{"Sum": _variadic(ew.add), "Min": _variadic(ew.minimum), "Max": _variadic(ew.maximum)},
    **{"Sigmoid": ew.sigmoid, "Softplus": ew.softplus, "PRelu": ew.leaky_relu, "MatMul": matmul},
    "Erf": _in_floats(ew.erf),
    "Mean": lambda *inputs: ew.divide(functools.reduce(ew.add, inputs), len(inputs)),
    "Reciprocal": lambda x: ew.divide(1, x),
    "Relu": lambda x: ew.maximum(x, 0),
    "Softsign": lambda x: ew.divide(x, ew.add(ew.absolute(x), 1)),
    "Mish": lambda x: ew.multiply(x, ew.tanh(ew.softplus(x))),
}
for _op_type, _function in _DIRECT.items():
    converts(_op_type)(_function)


@converts("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return ew.remainder(a, b) if fmod else ew.modulo(a, b)


@converts("BitShift")
def bit_shift(a: Tensor, b: Tensor, *, direction: str) -> Tensor:
    return ew.shift_left(a, b) if one_of(direction, "direction", "LEFT", "RIGHT") == "LEFT" else ew.shift_right(a, b)


@converts("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    below, above = ew.equal(x, -math.inf), ew.equal(x, math.inf)
    return ew.bit_or(ew.bit_and(below, bool(detect_negative)), ew.bit_and(above, bool(detect_positive)))


@converts("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None, *, opset: int) -> Tensor:
    if opset < 11:  # the limits were attributes, which default to the range of float32
        return ew.clip(x, -_LARGEST_FLOAT if min is None else min, _LARGEST_FLOAT if max is None else max)
    return ew.clip(x, *(limit and views.reshape(limit, ()) for limit in (min, max)))


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ew.leaky_relu(x, alpha)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ew.where(ew.less(x, 0), ew.multiply(ew.subtract(ew.exp(x), 1), alpha), x)


@converts("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return ew.multiply(elu(x, alpha=alpha), gamma)


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ew.clip(ew.add(ew.multiply(x, alpha), beta), 0, 1)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return ew.multiply(x, hard_sigmoid(x, alpha=1 / 6))


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ew.where(ew.less(alpha, x), x, 0)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ew.gelu(x, one_of(approximate, "approximate", "none", "tanh") == "tanh")


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"the right operand of Gemm must be a matrix, not {list(b.shape)}")
    a = views.move_axis(a, -2, -1) if transA and a.ndim > 1 else a
    product = matmul(a, views.move_axis(b, 0, bool(transB)))
    terms = [(product, alpha)] if c is None or beta == 0 else [(product, alpha), (_stretched(c, product), beta)]
    dtype = common_dtype("Gemm", *(x for x, _ in terms))
    # Integers are scaled as floats if they cannot hold a factor, and only the sum is rounded.
    held = dtype.is_float or all(dtype.lowest <= factor <= dtype.highest and factor % 1 == 0 for _, factor in terms)
    terms = [(x if held else ew.cast(x, float64), factor) for x, factor in terms]
    return ew.cast(
        functools.reduce(ew.add, (x if factor == 1 else ew.multiply(x, factor) for x, factor in terms)), dtype
    )


def _stretched(x: Tensor, like: Tensor) -> Tensor:
    """`x`, checked to broadcast to the shape of `like` without enlarging it."""
    fits = (
        sizes.maximum(sizes.equal(own, full), sizes.equal(own, 1)) for own, full in zip(x.shape[::-1], like.shape[::-1])
    )
    require(sizes.minimum(int(x.ndim <= like.ndim), *fits), "cannot broadcast ", x.shape, " to ", like.shape)
    return x


def _reduction(op_type: str, fold: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @converts(op_type)
    def convert(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen: Any = () if axes is None else checked_axes(listed(axes, "axes", x.ndim), x.ndim)
        if len(chosen) == x.ndim or not (chosen or noop_with_empty_axes):
            chosen = range(x.ndim)
        if all(isinstance(axis, int) for axis in chosen):
            return fold(x, list(chosen), bool(keepdims))
        # Each axis is viewed as two, one kept and one reduced, of which one has size 1.
        pairs = [
            (sizes.select(gone, 1, n), sizes.select(gone, n, 1)) for gone, n in zip(named(chosen, x.ndim), x.shape)
        ]
        folded = fold(views.with_shape(x, sum(pairs, ())), list(range(1, 2 * x.ndim, 2)), False)
        return folded if keepdims else views.with_shape(folded, without(x.shape, chosen))


_sum = functools.partial(reductions.reduce, "add")
_reduction("ReduceSum", _sum)
_reduction("ReduceProd", functools.partial(reductions.reduce, "mul"))
_reduction("ReduceMax", functools.partial(reductions.reduce, "max"))
_reduction("ReduceMin", functools.partial(reductions.reduce, "min"))
_reduction("ReduceMean", reductions.mean)
_reduction("ReduceL1", lambda x, *how: _sum(ew.absolute(x), *how))
_reduction("ReduceSumSquare", lambda x, *how: _sum(ew.multiply(x, x), *how))
_reduction("ReduceL2", _in_floats(lambda x, *how: ew.sqrt(_sum(ew.multiply(x, x), *how))))
_reduction("ReduceLogSum", _in_floats(lambda x, *how: ew.log(_sum(x, *how))))
_reduction("ReduceLogSumExp", _in_floats(reductions.log_sum_exp))


def _arg_extreme(op_type: str, combine: str) -> None:
    @converts(op_type)
    def convert(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        return reductions.arg_extreme(combine, x, axis, bool(keepdims), bool(select_last_index))


_arg_extreme("ArgMax", "max")
_arg_extreme("ArgMin", "min")


def _running(op_type: str, scan: type[reductions.CumSum]) -> None:
    @converts(op_type)
    def convert(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        (along,) = checked_axes((only_element(axis),), x.ndim)
        if isinstance(along, int):
            return apply(scan(along, bool(exclusive), bool(reverse)), x)
        lines = views.with_shape(x, around(x.shape, along))
        return views.with_shape(apply(scan(1, bool(exclusive), bool(reverse)), lines), x.shape)


_running("CumSum", reductions.CumSum)
_running("CumProd", reductions.CumProd)


def _softmax(op_type: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @converts(op_type)
    def convert(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return views.with_shape(function(_rows(x, 1 if axis is None else axis), -1), x.shape)


_softmax("Softmax", reductions.softmax)
_softmax("LogSoftmax", reductions.log_softmax)
_softmax("Hardmax", reductions.hardmax)


def _rows(x: Tensor, axis: int) -> Tensor:
    """`x` with the axes from `axis` on made one."""
    axis = axis_of(axis, x.ndim)
    return views.with_shape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in the precision that statistics are to have at least."""
    wanted = dtype_for(one_of(stash_type, "stash_type", float32.code, float64.code, float16.code, bfloat16.code))
    return ew.cast(x, max(x.dtype, wanted, key=lambda dtype: dtype.bits))


@converts("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    normal, *statistics = reductions.standardise(_stashed(_rows(x, axis), stash_type), [-1], epsilon)
    y = ew.multiply(ew.cast(views.with_shape(normal, x.shape), x.dtype), _stretched(scale, x))
    shape = (*normal.shape[:-1], *[1] * (x.ndim - normal.ndim + 1))
    y = y if bias is None else ew.add(y, _stretched(bias, x))
    return [y, *(ew.cast(views.with_shape(each, shape), dtype_for(stash_type)) for each in statistics)]


@converts("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    rows = _stashed(_rows(x, axis), stash_type)
    inverse = ew.divide(1, ew.sqrt(ew.add(reductions.mean(ew.multiply(rows, rows), [-1]), epsilon)))
    return ew.multiply(
        ew.cast(views.with_shape(ew.multiply(rows, inverse), x.shape), scale.dtype), _stretched(scale, x)
    )
