"""What is known of operators that spares building one for every combination of its operands' ranks.

An operator that is not listed here still takes variants (`ops/ranks.py`), and is built for each case in turn.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dynvm.frontend.onnx.records import OnnxNode
from dynvm.ir import sizes
from dynvm.ops import ranks
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.ranks import Unranked

Inputs: TypeAlias = list[Tensor | None]
Convert: TypeAlias = Callable[[Inputs], list[Tensor]]

# These broadcast all their operands.
_BROADCASTING = frozenset(
    """Add Sub Mul Div Pow Mod Sum Min Max Mean Equal Less LessOrEqual Greater GreaterOrEqual Where And Or Xor BitShift
    BitwiseAnd BitwiseOr BitwiseXor""".split()
)
# These treat each element of their first operand by itself.
_ELEMENTWISE = frozenset(
    """Neg Abs Sign Reciprocal Erf Floor Ceil Round IsNaN IsInf Not BitwiseNot Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin
    Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Sigmoid Softplus Relu Softsign Mish HardSwish LeakyRelu Elu Selu Celu
    HardSigmoid ThresholdedRelu Gelu Shrink Swish Cast CastLike BitCast Clip Dropout""".split()
)
# These work on their first operand from the attribute `axis` on, and leave the earlier axes alone.
# Each has its default.
_ALONG_AN_AXIS = {"LayerNormalization": -1, "RMSNormalization": -1, "TopK": -1, "ArgMax": 0, "ArgMin": 0, "Split": 0}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")

# By position, the operands that are lists or single numbers, which mean the same at rank 0 as at rank 1.
_VECTORS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "TopK", "Trilu", "CumSum"), (1,)),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "OneHot", "Compress", "CenterCropPad", "Upsample"), (1,)),
    **dict.fromkeys(("Clip", "Dropout", "InstanceNormalization", "GroupNormalization", "Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Conv", "ConvTranspose", "SequenceInsert"), (2,)),
    **dict.fromkeys(("Pad", "Resize", "STFT"), (1, 2, 3)),
    "ConstantOfShape": (0,),
    "ConvInteger": (2, 3),
    "QLinearConv": (1, 2, 4, 5, 6, 7, 8),
    "QLinearMatMul": (6, 7),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
    "NonMaxSuppression": (2, 3, 4),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
}
# The operands whose rank is 0 or 1, where that may make a difference.
_AT_MOST_VECTORS: dict[str, Sequence[int]] = {
    "BatchNormalization": (1, 2, 3, 4),
    "MatMulInteger": (2,),
    "QLinearMatMul": (1, 2),
}
# These put their operands in a list.
_BOXING = ("SequenceConstruct", "SequenceInsert", "Optional")


def convert_variants(call: OnnxNode, inputs: Inputs, convert: Convert) -> list[Tensor]:
    """The outputs of `call`, some of whose `inputs` are variants."""
    op_type = call.op_type
    inputs = [x and _restricted(op_type, position, x) for position, x in enumerate(inputs)]
    given = [x for x in inputs if x is not None]
    first, *others = inputs
    if op_type in _BOXING:
        return convert([x and ranks.boxed(x) for x in inputs])
    if op_type == "Squeeze" and first and not others and "axes" not in call.attributes:
        return convert([ranks.padded(first)])
    if op_type == "Concat":
        return convert([*_of_one_rank(given)])
    if op_type in _BROADCASTING and "axis" not in call.attributes:  # Old opsets line operands up at an axis.
        return _on_padded(inputs, range(len(inputs)), convert)
    if op_type == "MatMul":
        return _matrix_product(given, convert)
    if op_type == "Gather" and call.attributes.get("axis", 0) == 0 and not isinstance(first, Unranked):
        return _on_padded(inputs, [1], convert)
    if isinstance(first, Unranked) and (touched := _trailing_axes_touched(call, others)) is not None:
        return _on_padded([ranks.within(first, touched), *others], [0], convert)
    return convert(inputs)


def _restricted(op_type: str, position: int, x: Tensor) -> Tensor:
    if op_type == "If" or (op_type == "Loop" and position < 2):
        return ranks.padded(x)  # A condition or a limit is one element of any rank.
    if position in _VECTORS.get(op_type, ()) or (op_type.startswith("Reduce") and position == 1):
        return ranks.padded(ranks.within(x, highest=1))
    return ranks.within(x, highest=1) if position in _AT_MOST_VECTORS.get(op_type, ()) else x


def _trailing_axes_touched(call: OnnxNode, others: Inputs) -> int | None:
    """If the operator leaves the leading axes of its first operand alone, how many others it needs."""
    op_type, attributes = call.op_type, call.attributes
    axes: object = None
    if op_type in _ELEMENTWISE:
        return 0
    if op_type in ("QuantizeLinear", "DequantizeLinear"):
        per_tensor = all(x is None or (not isinstance(x, Unranked) and x.ndim == 0) for x in others)
        return 0 if per_tensor else None
    if op_type in _ALONG_AN_AXIS:
        axes = [attributes.get("axis", _ALONG_AN_AXIS[op_type])]
    elif op_type in _SOFTMAXES:
        opset = attributes["opset"]
        axes = [attributes.get("axis", -1 if isinstance(opset, int) and opset >= 13 else 1)]
    elif op_type.startswith("Reduce"):
        axes = others[0].known if others and others[0] else attributes.get("axes")
    if isinstance(axes, Sequence) and axes and all(isinstance(axis, int) and axis < 0 for axis in axes):
        return -int(min(axes))
    return None


def _on_padded(inputs: Inputs, aligned: Sequence[int], convert: Convert) -> list[Tensor]:
    """Build the operator once. The operands at the positions `aligned` are lined up at their last axes."""
    variants = {at: Unranked.of(x) for at, x in enumerate(inputs) if at in aligned and x is not None}
    outputs = convert([variants[at].padded if at in variants else x for at, x in enumerate(inputs)])
    rank = sizes.maximum(*(x.tag for x in variants.values()))
    lowest = max(x.cases[0] for x in variants.values())
    cases = sorted({case for x in variants.values() for case in x.cases if case >= lowest})

    def restored(output: Tensor) -> Tensor:
        added = output.ndim - cases[-1]
        return Unranked(output, rank + added, (case + added for case in cases)).narrowed()

    return list(map(restored, outputs))


def _matrix_product(operands: list[Tensor], convert: Convert) -> list[Tensor]:
    """A vector is no matrix with a leading one, since the product lacks that axis. Before a plain matrix it is."""
    a, b = (ranks.within(x, 1) for x in operands)
    if not isinstance(b, Unranked) and b.ndim == 2:
        return _on_padded([a, b], [0], convert)
    for x in map(Unranked.of, (a, b)):
        if x.cases == (1,):
            return convert([a, b])
        if x.cases[0] == 1:
            raise ranks.UndecidedCaseError(current().facts.simplify(x.tag), 1)
    return _on_padded([a, b], [0, 1], convert)


def _of_one_rank(operands: list[Tensor]) -> list[Tensor]:
    """The operands with one tag, so that deciding it for one decides it for all."""
    if not any(isinstance(x, Unranked) for x in operands):
        return operands
    variants = list(map(Unranked.of, operands))
    rank = min(variants, key=lambda x: len(x.cases)).tag
    for x in variants:
        require(sizes.equal(x.tag, rank), "the operands differ in rank: ", x.tag, " versus ", rank)
    cases = set.intersection(*(set(x.cases) for x in variants))
    return [Unranked(x.padded, rank, cases).narrowed() for x in variants]
