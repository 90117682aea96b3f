"""The `Estimate` of an ONNX node's outputs, from those of its inputs. A node that has no rule is not judged."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from dynvm.testing import estimates as es
from dynvm.testing import graphs, windows
from dynvm.testing.estimates import Estimate

_Rule: TypeAlias = Callable[..., Estimate | list[Estimate]]
SomeRule = TypeVar("SomeRule", bound=_Rule)
_RULES: dict[str, _Rule] = {}
_FLOATS = ("float16", "bfloat16", "float32", "float64")


@attrs.define(slots=False)
class Step:
    node: onnx.NodeProto
    opset: int

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return graphs.attributes(self.node)

    @functools.cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        names = [name and f"x{at}" for at, name in enumerate(self.node.input)]
        node = graphs.renamed(self.node, {})
        node.input[:] = names
        inputs = [onnx.ValueInfoProto(name=name) for name in names if name]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        return ReferenceEvaluator(onnx.helper.make_graph([node], "step", inputs, outputs), opsets={"": self.opset})

    def run(self, *arrays: Any) -> list[np.ndarray]:
        """By `onnx.reference`, which raises errors of every class for what it cannot do."""
        try:
            feed = {f"x{at}": np.asarray(x) for at, x in enumerate(arrays) if x is not None}
            return [np.asarray(y) for y in self._evaluator.run(None, feed)]
        except Exception as error:
            raise NotImplementedError from error

    def bound_to(self, *rest: Estimate | None) -> Callable[..., np.ndarray]:
        """The node as a function of its first inputs. The `rest`, such as axes, must be beyond doubt."""
        values = _sure(*rest)
        return lambda *first: self.run(*first, *values)[0]

    def estimate(self, inputs: list[Estimate | None]) -> list[Estimate]:
        """It raises `NotImplementedError` if nothing can be said."""
        op, present = self.node.op_type, [x for x in inputs if x]
        if self.node.domain not in ("", "ai.onnx") or self.opset < 7:
            raise NotImplementedError
        if any(x.dtype.name not in _FLOATS and x.dtype.kind not in "biu" for x in present):
            raise NotImplementedError
        if op in _OF_INTEGERS and not present[0].is_float:
            return _exactly(self, *inputs)
        if op not in _RULES or (op not in _OF_ANY_TYPE and not present[0].is_float):
            raise NotImplementedError
        made = _RULES[op](self, *inputs)
        return made if isinstance(made, list) else [made]


def _rule(names: str) -> Callable[[SomeRule], SomeRule]:
    def register(function: SomeRule) -> SomeRule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _sure(*inputs: Estimate | None) -> list[Any]:
    if not all(x is None or x.is_sure for x in inputs):
        raise NotImplementedError
    return [x and x.value for x in inputs]


# Moving and choosing

_SOURCES = "Constant ConstantOfShape Not And Or Xor NonZero"
_MOVES = """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Expand Tile Gather GatherND Compress Trilu
    DepthToSpace SpaceToDepth Concat Pad"""
_OF_INTEGERS = {"Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Equal", "Less", "Greater", "Range"}
_OF_ANY_TYPE = {*_SOURCES.split(), *_MOVES.split(), "Shape", "Size", "Where", "Cast"}


@_rule(_SOURCES)
def _exactly(step: Step, *inputs: Estimate | None) -> list[Estimate]:
    return list(map(es.given, step.run(*_sure(*inputs))))


@_rule("Shape Size")
def _measure(step: Step, x: Estimate) -> Estimate:
    return es.given(step.run(x.value)[0])


@_rule(_MOVES)
def _move(step: Step, *inputs: Any) -> list[Estimate]:
    count = len(inputs) if step.node.op_type == "Concat" else 1
    moved, rest = inputs[:count], _sure(*inputs[count:])
    values = step.run(*(x.value for x in moved), *rest)
    is_whole = all(x.is_whole for x in moved)
    if step.node.op_type == "Pad":
        if step.settings.get("value") or min(step.settings.get("pads") or rest[0], default=0) < 0:
            raise NotImplementedError
        rest, is_whole = [rest[0], np.zeros(()), *rest[2:]][: len(rest)] if rest else [], False
    slacks = step.run(*(x.slack for x in moved), *rest)
    return [Estimate(value, slack, moved[0].dtype, is_whole) for value, slack in zip(values, slacks)]


@_rule("Where")
def _where(step: Step, condition: Estimate, a: Estimate, b: Estimate) -> Estimate:
    slack = np.where(condition.value, a.slack, b.slack) + condition.slack
    is_whole = a.is_whole and b.is_whole and condition.is_sure
    return Estimate(np.where(condition.value, a.value, b.value), slack, a.dtype, is_whole)


@_rule("Equal Less LessOrEqual Greater GreaterOrEqual")
def _compare(step: Step, a: Estimate, b: Estimate) -> Estimate:
    leeway = a.leeway + b.leeway
    is_clear = (leeway == 0) | (np.abs(a.value - b.value) > leeway)
    return Estimate(step.run(a.value, b.value)[0], np.where(is_clear, 0, np.inf), np.dtype(bool))


@_rule("Cast")
def _cast(step: Step, x: Estimate) -> Estimate:
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(step.settings["to"]))
    if dtype.name in _FLOATS:
        x = es.stored(x, x.dtype) if x.is_float else x
        value = x.value.astype(np.float64)
        if x.is_sure and np.array_equal(value.astype(dtype), value):
            return es.given(value.astype(dtype))
        return es.stored(es.rounded(value, x.slack + es.STEP * np.abs(value), dtype), dtype)
    if x.is_float or dtype.kind not in "biu":
        raise NotImplementedError
    return Estimate(x.value.astype(dtype), x.slack, dtype)


@_rule("Max Min Clip")
def _limit(step: Step, *inputs: Any) -> Estimate:
    x, *rest = inputs
    y = es.chosen(step.bound_to(*rest), x) if step.node.op_type == "Clip" else es.chosen(step.bound_to(), *inputs)
    is_open = np.isinf(sum(each.slack for each in inputs if each))
    is_whole = y.is_whole and step.node.op_type != "Clip"
    return Estimate(y.value, np.where(is_open, np.inf, y.slack), y.dtype, is_whole)


@_rule("ReduceMax ReduceMin")
def _extreme(step: Step, x: Estimate, *axes: Estimate | None) -> Estimate:
    return es.chosen(step.bound_to(*axes), x)


@_rule("MaxPool")
def _max_pool(step: Step, x: Estimate) -> Estimate:
    return es.chosen(functools.partial(windows.largest, step.settings), x)


# Functions of one element


@_rule("Neg Abs Relu Floor Ceil Round Sign")
def _unrounded(step: Step, x: Estimate) -> Estimate:
    return attrs.evolve(es.mapped(step.bound_to(), x, step=0), is_whole=x.is_whole)


@_rule("Sqrt Reciprocal Exp LeakyRelu Softsign Pow")
def _relative(step: Step, x: Estimate, *exponent: Estimate) -> Estimate:
    return es.mapped(step.bound_to(*exponent), x)


@_rule("Tanh Sigmoid Erf Log Softplus Elu Selu HardSigmoid")
def _approximated(step: Step, x: Estimate) -> Estimate:
    return es.mapped(step.bound_to(), x, 2 * es.FLOOR)


@_rule("HardSwish")
def _hard_swish(step: Step, x: Estimate) -> Estimate:
    return es.multiply(x, es.mapped(lambda v: np.clip(v / 6 + 0.5, 0, 1), x, es.FLOOR))


# Sums


@_rule("Add Sum")
def _add(step: Step, *inputs: Estimate) -> Estimate:
    return es.add(*inputs)


@_rule("Sub")
def _subtract(step: Step, a: Estimate, b: Estimate) -> Estimate:
    return es.add(a, es.negate(b))


@_rule("Mul")
def _multiply(step: Step, a: Estimate, b: Estimate) -> Estimate:
    return es.multiply(a, b)


@_rule("Div")
def _divide(step: Step, a: Estimate, b: Estimate) -> Estimate:
    return es.multiply(a, es.mapped(np.reciprocal, b))


@_rule("ReduceSum")
def _reduce_sum(step: Step, x: Estimate, *axes: Estimate | None) -> Estimate:
    return es.summed(step.bound_to(*axes), x)


@_rule("ReduceMean")
def _reduce_mean(step: Step, x: Estimate, *axes: Estimate | None) -> Estimate:
    overflows = not np.abs(x.value[np.isfinite(x.value)]).sum() < np.finfo(np.float32).max
    if overflows or not x.value.size:
        raise NotImplementedError
    return es.summed(step.bound_to(*axes), x, keeps_whole=False)


@_rule("CumSum")
def _running_sum(step: Step, x: Estimate, axis: Estimate) -> Estimate:
    return es.summed(step.bound_to(axis), x)


@_rule("GlobalAveragePool")
def _global_average(step: Step, x: Estimate) -> Estimate:
    return es.mean(x, tuple(range(2, x.value.ndim)))


@_rule("AveragePool")
def _average_pool(step: Step, x: Estimate) -> Estimate:
    return es.summed(functools.partial(windows.average, step.settings), x, keeps_whole=False)


@_rule("MatMul")
def _product(step: Step, a: Estimate, b: Estimate) -> Estimate:
    return es.summed(np.matmul, a, b)


@_rule("Gemm")
def _gemm(step: Step, a: Estimate, b: Estimate, c: Estimate | None = None) -> Estimate:
    get = step.settings.get
    y = es.summed(lambda p, q: (p.T if get("transA") else p) @ (q.T if get("transB") else q), a, b)
    y = es.multiply(y, es.given(get("alpha", 1.0)))
    return es.add(y, es.multiply(c, es.given(get("beta", 1.0)))) if c else y


@_rule("Conv ConvTranspose")
def _convolution(step: Step, *inputs: Estimate | None) -> Estimate:
    function = windows.convolve if step.node.op_type == "Conv" else windows.spread
    weights = inputs[1]
    assert weights is not None
    if not np.isfinite(weights.value + weights.slack).all():
        raise NotImplementedError  # padding may or may not be multiplied by such a weight
    return es.summed(functools.partial(function, step.settings), *filter(None, inputs))


@_rule("Softmax LogSoftmax")
def _softmax(step: Step, x: Estimate) -> Estimate:
    axis = step.settings.get("axis", -1 if step.opset >= 13 else 1) % x.value.ndim
    axes = (axis,) if step.opset >= 13 else tuple(range(axis, x.value.ndim))
    if step.node.op_type == "Softmax":
        return es.softmax(x, axes)
    logs = es.log_softmax(x, axes)
    return es.rounded(logs.value, logs.slack, x.dtype)


def _by_channel(vector: Estimate, x: Estimate) -> Estimate:
    shape = (-1, *[1] * (x.value.ndim - 2))
    return attrs.evolve(vector, value=vector.value.reshape(shape), slack=vector.slack.reshape(shape))


@_rule("LayerNormalization RMSNormalization")
def _layer_norm(step: Step, x: Estimate, gain: Estimate, bias: Estimate | None = None) -> Estimate:
    axes = tuple(range(step.settings.get("axis", -1) % x.value.ndim, x.value.ndim))
    y = es.normalised(x, axes, step.settings.get("epsilon", 1e-5), step.node.op_type == "LayerNormalization")
    return es.add(es.multiply(y, gain), *filter(None, [bias]))


@_rule("InstanceNormalization")
def _instance_norm(step: Step, x: Estimate, gain: Estimate, bias: Estimate) -> Estimate:
    y = es.normalised(x, tuple(range(2, x.value.ndim)), step.settings.get("epsilon", 1e-5))
    return es.add(es.multiply(y, _by_channel(gain, x)), _by_channel(bias, x))


@_rule("BatchNormalization")
def _batch_norm(step: Step, x: Estimate, *vectors: Estimate) -> Estimate:
    if step.settings.get("training_mode") or len(step.node.output) > 1 or vectors[0].value.ndim != 1:
        raise NotImplementedError
    gain, bias, centre, variance = (_by_channel(vector, x) for vector in vectors)
    factor = es.mapped(lambda v: v**-0.5, es.add(variance, es.given(step.settings.get("epsilon", 1e-5))))
    return es.add(es.multiply(es.add(x, es.negate(centre)), es.multiply(factor, gain)), bias)
