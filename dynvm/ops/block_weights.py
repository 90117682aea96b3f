"""Block-quantised weights, which stay packed in the file and in memory.

A matrix of weights is up to three tensors. Each has a row for each column of the product, so matrices of one format
are joined by concatenating each tensor along its first axis:

    levels   uint8[columns, bytes]      unsigned integers of a few bits, lowest bits first
    scales   float[columns, blocks]     one for each block of levels, in a float of 16 bits or more
    zeros    uint8[columns, bytes]      the zero point of each block, packed as the levels are
             or float[columns, blocks]  or in the dtype of the scales. Without them it is the middle level.

A weight is `(level - zero) * scale`.
"""

from typing import NamedTuple

import numpy as np

from dynvm.errors import ModelError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import encodings, exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64, uint8
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Operator, TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant, require
from dynvm.ops.composite import CompositeOp
from dynvm.ops.indexing import take
from dynvm.ops.matmul import MatMul, matmul
from dynvm.ops.operands import bounded, plus, positive, shaped, widened
from dynvm.ops.packing import bit_field, bit_fields, pack_fields, take_fields
from dynvm.ops.padding import pad
from dynvm.ops.primitive import ElementAt, FormulaOp, common_dtype, operator
from dynvm.shape_funcs.symbolic import Operand


@operator
class BlockFormat(Operator):
    """How the weights of one column are stored. It is an `Operator` only so that IR text can hold it."""

    depth: int  # weights in a column. The last block may have fewer than the others.
    block: int  # levels that share a scale
    bits: int  # in a level: 2, 4 or 8
    scale: DType

    @property
    def blocks(self) -> int:
        return ceildiv(self.depth, self.block)

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def bytes_for(self, levels: int) -> int:
        return ceildiv(levels * self.bits, 8)

    def widen(self, stored: Expr) -> Expr:
        """A scale or a float zero point, from the bits that a kernel loads."""
        return encodings.decode(stored, self.scale) if self.scale.is_narrow else stored

    @script
    def columns_of(self, levels: Operand, scales: Operand, *zeros: Operand) -> Size:
        """How many columns these weights have. It checks that the parts fit."""
        columns = levels.shape[0]
        assert levels.shape[1] >= self.bytes_for(self.depth), f"the levels {levels.shape} are too few"
        assert scales.shape == (columns, self.blocks), f"the scales {scales.shape} do not fit the levels"
        for given in zeros:
            assert given.shape[0] == columns, f"the zero points {given.shape} do not fit the levels"
        return columns


class _ReadsBlocks:
    """What the operators share whose scales may be narrow floats, which they widen themselves."""

    takes_narrow = True
    takes_strings = False


@operator
class DequantiseBlocks(_ReadsBlocks, FormulaOp):
    """The weights as `[columns, depth]`. Each reader computes those that it needs, so they are never all stored."""

    format: BlockFormat
    never_folds = True

    def dtype(self, *inputs: HasDType) -> DType:
        return self.format.scale.wide

    @script
    def shape(self, *weights: Operand) -> Shape:
        return self.format.columns_of(*weights), self.format.depth

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return True

    def compute(self, out: TensorType, levels: KernelTensor, scales: KernelTensor, *zeros: KernelTensor) -> ElementAt:
        form = self.format

        def zero(column: Size, block: Size) -> Expr:
            if not zeros:
                return exprs.cast(form.middle, out.dtype)
            if zeros[0].dtype is uint8:
                return exprs.cast(bit_field(zeros[0][column], block, form.bits), out.dtype)
            return form.widen(zeros[0][column, block])

        def element(column: Size, k: Size) -> Expr:
            block = k // form.block
            level = exprs.cast(bit_field(levels[column], k, form.bits), out.dtype)
            return (level - zero(column, block)) * form.widen(scales[column, block])

        return element


@operator
class BlockQuantisedMatMul(_ReadsBlocks, CompositeOp):
    """Rows `[..., depth]` times weights, which are its other inputs. It gives `[..., columns]`.

    If it `may_quantise_rows`, a kernel may first round each block of a row to the nearest multiples of its largest
    magnitude over 127, and multiply in integers.
    """

    format: BlockFormat
    may_quantise_rows: bool = False
    flops = MatMul.flops
    column_axis = 0

    @script
    def shape(self, a: Operand, *weights: Operand) -> Shape:
        depth = self.format.depth
        assert a.shape[-1] == depth, f"cannot multiply {a.shape} by weights that have {depth} rows"
        return (*a.shape[:-1], self.format.columns_of(*weights))

    def decompose(self, a: Tensor, *weights: Tensor) -> Tensor:
        return matmul(a, views.transpose(apply(DequantiseBlocks(self.format), *weights), (1, 0)))


class BlockWeights(NamedTuple):
    format: BlockFormat
    levels: Tensor
    scales: Tensor
    zeros: Tensor | None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The inputs of an operator that takes these weights."""
        return (self.levels, self.scales) if self.zeros is None else (self.levels, self.scales, self.zeros)

    def dequantised(self) -> Tensor:
        return apply(DequantiseBlocks(self.format), *self.parts)


def stored_weights(
    levels: Tensor, scales: Tensor, zeros: Tensor | None, depth: int, columns: int, block: int, bits: int
) -> BlockWeights:
    """Weights whose parts are packed already, in whole blocks, but may have any shape."""
    common_dtype("the packed weights", levels, constant(0, uint8))
    form = BlockFormat(positive(depth, "K"), block, bits, common_dtype("the scales", scales, kinds=ew.FLOATS))

    def by_column(given: Tensor, what: str, width: int) -> Tensor:
        fits = sizes.equal(given.size, columns * width)
        require(fits, f"{what} has shape ", given.shape, f", but needs {columns} rows of {width}")
        return views.with_shape(given, (positive(columns, "N"), width))

    if zeros is not None and zeros.dtype is uint8:
        zeros = by_column(zeros, "zero_points", form.bytes_for(form.blocks))
    elif zeros is not None:
        common_dtype("scales and zero points that are not packed", scales, zeros)
        zeros = by_column(zeros, "zero_points", form.blocks)
    levels = by_column(levels, "B", form.bytes_for(form.blocks * block))
    return BlockWeights(form, levels, by_column(scales, "scales", form.blocks), zeros)


def packed_weights(levels: Tensor, scales: Tensor, zeros: Tensor, block: int, dtype: DType) -> BlockWeights:
    """Weights from levels `[columns, depth]` that fit the integer `dtype`. `zeros` broadcasts to `scales`."""
    columns, depth = levels.shape
    assert isinstance(columns, int) and isinstance(depth, int)
    form = BlockFormat(depth, block, dtype.bits, scales.dtype)

    def packed(codes: Tensor, count: int) -> Tensor:
        unsigned = ew.cast(ew.subtract(ew.cast(codes, int32), dtype.lowest), uint8)
        return pack_fields(unsigned, form.bits, form.bytes_for(count))

    packed_levels = packed(levels, form.blocks * block)
    if zeros.data is not None and zeros.ndim == 0:
        zero = int(zeros.data.item())
        if zero - dtype.lowest == form.middle:
            return BlockWeights(form, packed_levels, scales, None)
        zeros = constant(np.full((columns, form.blocks), zero, dtype.wide.numpy))
    return BlockWeights(form, packed_levels, scales, packed(views.expand(zeros, scales.shape), form.blocks))


def block_quantised_matmul(
    a: Tensor, weights: BlockWeights, bias: Tensor | None = None, groups: Tensor | None = None, rough: bool = False
) -> Tensor:
    """`a @ weights + bias`. If it may be `rough`, a kernel may quantise the rows.

    `groups` gives for each row of the weights the block whose scale and zero point it takes, in place of its own.
    """
    x, _, bias = widened(a, weights.scales, bias)
    if not x.ndim:
        raise ModelError("the left operand of a product needs at least rank 1")
    if groups is None:
        product = apply(BlockQuantisedMatMul(weights.format, rough), x, *weights.parts)
    else:
        product = _grouped_product(x, weights, groups)
    return ew.cast(plus(product, bias), a.dtype)


def _grouped_product(x: Tensor, weights: BlockWeights, groups: Tensor) -> Tensor:
    form = weights.format
    x = shaped(x, "A", *[None] * (x.ndim - 1), form.depth)
    common_dtype("g_idx", groups, kinds="int")
    require(sizes.less_equal(form.depth, groups.size), "g_idx has shape ", groups.shape, f", but K is {form.depth}")
    if groups.data is not None:
        return _sorted_product(x, weights, groups.data.ravel()[: form.depth])
    # Only the run knows the groups, so each weight looks up its own parameters.
    chosen = bounded(views.narrow(views.flat(groups), 0, 0, form.depth), "g_idx", form.blocks - 1)
    levels = ew.cast(views.narrow(bit_fields(weights.levels, form.bits), 1, 0, form.depth), x.dtype)
    if weights.zeros is None:
        centred = ew.subtract(levels, form.middle)
    else:
        zeros = bit_fields(weights.zeros, form.bits) if weights.zeros.dtype is uint8 else weights.zeros
        centred = ew.subtract(levels, ew.cast(take(zeros, chosen, 1), x.dtype))
    floats = ew.multiply(centred, ew.cast(take(weights.scales, chosen, 1), x.dtype))
    return matmul(x, views.transpose(floats, (1, 0)))


def _sorted_product(x: Tensor, weights: BlockWeights, groups: np.ndarray) -> Tensor:
    """The terms are sorted by group, which makes each group a block, or several. Zeros fill those that are not full."""
    form = weights.format
    if groups.min() < 0 or groups.max() >= form.blocks:
        problem = f"g_idx runs from {groups.min()} to {groups.max()}"
        raise ModelError(f"{problem}, but must lie between 0 and {form.blocks - 1}")
    if np.array_equal(groups, np.arange(form.depth) // form.block):
        return apply(BlockQuantisedMatMul(form), x, *weights.parts)
    members = [np.flatnonzero(groups == group) for group in range(form.blocks)]
    filler = form.depth  # the position of the zero that is appended to each row
    order = np.concatenate([np.pad(each, (0, -len(each) % form.block), constant_values=filler) for each in members])
    sources = groups[order[:: form.block]]  # the group of each new block

    def by_block(part: Tensor) -> Tensor:
        if part.dtype is uint8:
            return take_fields(part, sources, form.bits)
        return take(part, constant(sources, int64), 1)

    levels = take_fields(weights.levels, order % filler, form.bits)
    padded = pad(x, [0] * x.ndim, [0] * (x.ndim - 1) + [1]) if filler in order else x
    product = BlockQuantisedMatMul(BlockFormat(len(order), form.block, form.bits, form.scale))
    return apply(product, take(padded, constant(order, int64), -1), levels, *map(by_block, weights.parts[1:]))
