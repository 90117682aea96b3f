"""Looking values up among a model's constant keys, which may be integers, floats or strings."""

import numpy as np

from dynvm.errors import ModelError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, float32, int32, int64, string
from dynvm.ir.exprs import Expr, select
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import strings
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.indexing import take
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, common_dtype, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import checked

# Integer keys get a table with an entry for every number in their range, unless that is over this many for each key.
_MOST_ENTRIES_PER_KEY = 16


class _Find(FormulaOp):
    """For each element of the first input, an int32 from the tables that follow it."""

    def dtype(self, *inputs: HasDType) -> DType:
        return int32

    @script
    def shape(self, x: Operand, *tables: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE if position == 0 else Access.STORED


@operator
class FindInRange(_Find):
    """`table[x - first]` for an integer from `first` to `last`, and for any other the entry after those."""

    first: int
    last: int

    def compute(self, out: TensorType, x: KernelTensor, table: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            value = x[index]
            is_inside = (value >= self.first) & (value <= self.last)
            return table[exprs.cast(select(is_inside, value - self.first, self.last - self.first + 1), int64)]

        return element


@operator
class FindInSorted(_Find):
    """The entry of `table` at the place of `x` among the rising `keys`, or the entry after those if it is none."""

    def compute(self, out: TensorType, x: KernelTensor, keys: KernelTensor, table: KernelTensor) -> ElementAt:
        count = keys.size
        assert isinstance(count, int) and count > 0

        def element(*index: Size) -> Expr:
            # The search takes the same steps for every value, so it has no branches.
            place, left = exprs.as_expr(0), count
            while left > 1:
                probe = place + left // 2
                place = select(keys[probe] <= x[index], probe, place)
                left -= left // 2
            return table[select(keys[place] == x[index], place, count)]

        return element


@operator
class Indicators(FormulaOp):
    """A new last axis of `count` floats, which are 1 at the place that an int32 gives and 0 elsewhere.

    The place `count` stands for an unknown category, and gives only zeros.
    """

    count: int

    def dtype(self, *inputs: HasDType) -> DType:
        return float32

    @script
    def shape(self, places: Operand) -> Shape:
        return (*places.shape, self.count)

    def compute(self, out: TensorType, places: KernelTensor) -> ElementAt:
        return lambda *index: exprs.cast(places[index[:-1]] == exprs.cast(index[-1], int32), float32)


@operator
class KnownCategories(FormulaOp):
    """Its input, checked to lie below `count`."""

    count: int

    @script
    def shape(self, places: Operand) -> Shape:
        return places.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def compute(self, out: TensorType, places: KernelTensor) -> ElementAt:
        problem = "a value is none of the encoder's categories\n  hint: with zeros=1 it is encoded as zeros"
        return lambda *index: checked(places[index] < self.count, places[index], problem)


def place_among(x: Tensor, keys: np.ndarray, last: bool = False) -> Tensor:
    """For each element, the place of the first or `last` key that equals it, or else `len(keys)`. NaN equals NaN.

    Exporters cast a column of floats to integers to look it up. A NaN there is a missing value, so it matches no key,
    although the cast makes 0 of it.
    """
    places = _search(x, keys, last)
    if isinstance(x.op, ew.Cast) and x.dtype.is_integer and x.inputs[0].dtype.is_float:
        return ew.where(ew.is_nan(x.inputs[0]), keys.size, places)
    return places


def _search(x: Tensor, keys: np.ndarray, last: bool) -> Tensor:
    if keys.dtype != x.dtype.numpy:
        raise ModelError(f"the input is {x.dtype}, but the keys are {constant(keys).dtype}")
    if x.dtype is string:
        x, keys = strings.codes(x), keys.view(string.storage.numpy)
    elif x.dtype.is_narrow or x.dtype.bits < 32:
        wide = float32 if x.dtype.is_float else int32
        x, keys = ew.cast(x, wide), keys.astype(wide.numpy)
    common_dtype("a lookup", x, kinds="int float")
    absent = keys.size
    distinct, places = np.unique(keys[::-1] if last else keys, return_index=True)
    places = absent - 1 - places if last else places
    if not absent:
        return apply(FindInSorted(), x, constant([0], x.dtype), constant([0, 0], int32))

    if not x.dtype.is_float:
        least, greatest = int(distinct[0]), int(distinct[-1])
        if greatest - least < _MOST_ENTRIES_PER_KEY * absent:
            table = np.full(greatest - least + 2, absent, np.int32)
            table[distinct - least] = places
            return apply(FindInRange(least, greatest), x, constant(table))
    found = apply(FindInSorted(), x, constant(distinct), constant(np.append(places, absent), int32))
    return ew.where(ew.is_nan(x), int(places[-1]), found) if np.isnan(distinct[-1]) else found


def map_values(x: Tensor, keys: np.ndarray, values: np.ndarray, default: np.ndarray) -> Tensor:
    """For each element, the value of the first key that equals it, or else the one element of `default`."""
    if keys.ndim != 1 or keys.shape != values.shape:
        raise ModelError(f"there are {keys.size} keys, but {values.size} values")
    if default.size != 1 or default.dtype != values.dtype:
        raise ModelError("the default must be one value, in the dtype of the others")
    return take(constant(np.concatenate([values, default.reshape(1)])), place_among(x, keys), 0)


def encode_one_hot(x: Tensor, categories: np.ndarray, allows_unknown: bool) -> Tensor:
    """Floats with a new last axis, which has an entry for each category. Numbers are first cut to integers."""
    places = place_among(x if x.dtype is string else ew.cast(x, int64), categories, last=True)
    if not allows_unknown:
        places = apply(KnownCategories(categories.size), places)
    return apply(Indicators(categories.size), places)
