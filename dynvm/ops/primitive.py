"""What an operator that computes has to say about itself."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, dataclass_transform

import attrs

from dynvm.errors import ModelError, ShapeError
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.exprs import Scalar, Var
from dynvm.ir.graph import Operator, SomeOp, TensorType, register
from dynvm.ir.loops import Body
from dynvm.ir.sizes import Size

T = TypeVar("T")
ElementAt: TypeAlias = Callable[..., Scalar]  # from an index, with one argument for each axis, to that element


class Access(enum.Enum):
    """How an operator reads an input, which decides what may be fused into it."""

    ELEMENTWISE = enum.auto()  # at the output's index, with broadcasting
    ROWS = enum.auto()  # the whole last axis, for the output's one element in that row
    ONCE = enum.auto()  # no more elements than it has
    REPEATED = enum.auto()  # any element, many times
    STORED = enum.auto()  # it must be in memory


class Primitive(Operator):
    """An operator that computes. It is a `FormulaOp`, a `ScriptOp`, a `LoweredOp` or a `TwoPhaseOp`, or else a view.

    `shape(self, *inputs)` is hybrid script and gives the output's shape, or a tuple of them if `dtype` does.
    """

    takes_epilogue: ClassVar[bool] = False  # whether its kernel stores each element once, and never reads it back
    # Whether its epilogue may overwrite an operand. A kernel that stores some elements twice would read its own result.
    reads_before_storing: ClassVar[bool] = False
    updates_first: ClassVar[bool] = False  # whether its kernel's output starts as a copy of its first input
    has_ragged_loops: ClassVar[bool] = False  # whether the data gives the length of its reduction, row by row
    joins_inputs: ClassVar[bool] = False  # whether a vector that it gives is its inputs, one after another
    always_folds: ClassVar[bool] = False  # whether constant inputs are folded however much larger the output is
    never_folds: ClassVar[bool] = False  # whether it widens weights that are to stay narrow

    if TYPE_CHECKING:
        shape: ClassVar[Callable[..., Any]]  # Whether it gives one shape or several depends on `dtype`.

    @property
    def title(self) -> str:
        return snake_case(type(self).__name__)

    @property
    def has_loops(self) -> bool:
        """Whether `compute` reduces."""
        return False

    @property
    def column_axis(self) -> int | None:
        """For a product of its first input's rows with weights: the axis of each other input that has the columns."""
        return None

    @property
    def runs_on_host(self) -> bool:
        """Whether a CPU can compute it, as folding constants needs."""
        return True

    @property
    def takes_narrow(self) -> bool:
        """Whether it works on the bits of a narrow dtype, as one that only moves elements does."""
        return False

    @property
    def takes_strings(self) -> bool:
        """Whether it works on the codes of strings, which it may only move."""
        return self.takes_narrow

    def dtype(self, *inputs: HasDType) -> DType | tuple[DType, ...]:
        return inputs[0].dtype

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.REPEATED

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        """Whether an element costs only index arithmetic, so that every reader may as well compute it."""
        return False

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        """About how much arithmetic it takes, for a profile."""
        if not inputs or self.is_free(out, *inputs):
            return 0
        return out.size if isinstance(self, FormulaOp) and not self.has_loops else inputs[0].size

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        """The position in the first input from which the output already lies in memory, if it does."""
        return None

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        """The same operator for tensors in another layout, whose axis `i` is axis `order[i]` of these, if there is one.

        That goes for the outputs, and for each input that has their rank or is read elementwise.
        """
        return None


class FormulaOp(Primitive):
    """A regular operator: each element has a formula, so it fuses with its neighbours and any target can schedule it.

    `compute(self, out, *inputs)` gives the function from an index to that element of the output, of type `out`.
    """

    if TYPE_CHECKING:
        compute: ClassVar[Callable[..., ElementAt]]


class ScriptOp(Primitive):
    """An irregular operator. `kernel(self, *inputs, *outputs)` is hybrid script and fills the outputs.

    If the shape holds `at_most`, the kernel gets outputs as large as the bounds, and after them a scalar for each
    count, in which to store it. A GPU that has no rule for the operator maps the kernel's loops to its threads.
    """

    if TYPE_CHECKING:
        kernel: ClassVar[Callable[..., None]]

    def lower(self, *tensors: KernelTensor) -> Body:
        """The kernel as loop IR, given the inputs and then the outputs."""
        return lower_script(self.kernel, *tensors)


class LoweredOp(Primitive):
    """An operator whose kernel is loop IR already. It reports counts as a `ScriptOp` does."""

    sums_in_blocks: bool = False  # whether the target may regroup its long sums, as it does those of a `ScriptOp`

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def statements(self, pointers: list[Var]) -> Body:
        """The kernel, given the buffers of the inputs and then of the outputs."""
        raise NotImplementedError


class TwoPhaseOp(Primitive):
    """An operator whose shape holds `at_most`, and that counts first so that it need not allocate for the bound."""

    def phases(self, out: TensorType, x: TensorType) -> tuple[Primitive, Primitive]:
        """An operator whose last output is the count, and one that fills `out` from the first one's other outputs."""
        raise NotImplementedError


def snake_case(name: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name).lstrip("_")


def reordered(items: tuple[T, ...], order: tuple[int, ...]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


@dataclass_transform(frozen_default=True)
def operator(cls: type[SomeOp]) -> type[SomeOp]:
    """Declare an operator. Its annotated names are its attributes."""
    return register(attrs.frozen(cls))


def common_dtype(what: str, *inputs: HasDType, kinds: str = "bool int uint float string") -> DType:
    """The one dtype of `inputs`, which must be of one of `kinds`."""
    dtype = inputs[0].dtype
    if any(other.dtype is not dtype for other in inputs):
        raise ModelError(f"{what} needs inputs of one dtype, but has {', '.join(str(x.dtype) for x in inputs)}")
    if dtype.kind not in kinds.split():
        raise ModelError(f"{what} cannot take {dtype}")
    return dtype


def axis_of(axis: int, rank: int) -> int:
    """`axis`, counted from the end if negative."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Collection[int], rank: int) -> tuple[int, ...]:
    found = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {list(axes)} name one axis twice")
    return found
