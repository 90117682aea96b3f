"""Operators that only move elements. Most cost nothing: they become index arithmetic, or views of storage."""

import itertools
from collections.abc import Sequence

from dynvm.errors import ShapeError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import ravel
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops.builder import Tensor, apply, current, require
from dynvm.ops.conditions import all_at_least
from dynvm.ops.primitive import (
    Access,
    ElementAt,
    FormulaOp,
    Primitive,
    axes_of,
    axis_of,
    common_dtype,
    operator,
    reordered,
)
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.common import broadcast_shapes, slice_span, with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to


class Remap(FormulaOp):
    """An operator whose every element is one of its input's, at an index that takes no division to find."""

    takes_narrow = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return True


@operator
class Transpose(Remap):
    order: tuple[int, ...]

    @script
    def shape(self, x: Operand) -> Shape:
        return tuple(x.shape[axis] for axis in self.order)

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        moved = [axis for axis in self.order if inputs[0].shape[axis] != 1]
        return 0 if moved == sorted(moved) else None

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: x[tuple(index[self.order.index(axis)] for axis in range(x.ndim))]


@operator
class Window(Remap):
    """On each axis, `extents` elements from `starts`, `steps` apart. They are known to be in range."""

    starts: Shape
    steps: Shape
    extents: Shape

    @script
    def shape(self, x: Operand) -> Shape:
        return self.extents

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        whole = inputs[0].shape
        cut = next((axis for axis, extent in enumerate(out.shape) if extent != 1), len(whole))
        contiguous = out.shape[cut + 1 :] == whole[cut + 1 :] and all(step == 1 for step in self.steps[cut:])
        return ravel(self.starts, whole) if contiguous else None

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return Window(*(reordered(each, order) for each in (self.starts, self.steps, self.extents)))

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: x[tuple(start + at * step for start, at, step in zip(self.starts, index, self.steps))]


@operator
class Expand(Remap):
    """Broadcast the input and `extents` against each other."""

    extents: Shape

    @script
    def shape(self, x: Operand) -> Shape:
        assert all(size >= 0 for size in self.extents), f"cannot expand to {self.extents}: a size is negative"
        return broadcast_shapes(x.shape, self.extents)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        stretched = broadcast_to(x, out.shape)
        return lambda *index: stretched[index]


@operator
class Concat(FormulaOp):
    axis: int
    joins_inputs = True
    takes_narrow = True

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("concat", *inputs)

    @script
    def shape(self, first: Operand, *others: Operand) -> Shape:
        for x in others:
            assert x.ndim == first.ndim, f"concat inputs differ in rank: {first.shape} and {x.shape}"
            for axis, (a, b) in enumerate(zip(first.shape, x.shape)):
                assert axis == self.axis or a == b, (
                    f"concat inputs {first.shape} and {x.shape} disagree on axis {axis}: {a} versus {b}"
                    f"\n  hint: every axis but axis {self.axis} must match"
                )
        return with_axis(first.shape, self.axis, sum(x.shape[self.axis] for x in (first, *others)))

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return Concat(order.index(self.axis))

    def compute(self, out: TensorType, *inputs: KernelTensor) -> ElementAt:
        def element(parts: Sequence[KernelTensor], index: Shape) -> exprs.Scalar:
            if len(parts) == 1:
                return parts[0][index]
            left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            at, cut = index[self.axis], sum(x.shape[self.axis] for x in left)
            later = with_axis(index, self.axis, at - cut)
            return exprs.choose(sizes.less(at, cut), lambda: element(left, index), lambda: element(right, later))

        return lambda *index: element(inputs, index)

    def slots(self, out: KernelTensor, inputs: Sequence[KernelTensor]) -> list[KernelTensor]:
        """Where in the output each input goes."""

        def slot(x: KernelTensor, start: Size) -> KernelTensor:
            return out.view(x.shape, lambda at: with_axis(at, self.axis, start + at[self.axis]))

        return list(map(slot, inputs, itertools.accumulate((x.shape[self.axis] for x in inputs), initial=0)))


@script
def resolve_shape(shape: Shape, target: Shape, zero_copies: bool) -> Shape:
    """`target` with its -1 worked out and, if `zero_copies`, each 0 replaced by the size of that axis in `shape`."""
    problem = f"cannot reshape {shape} to {target}"
    assert all(size >= -1 for size in target), f"{problem}: a size is below -1"
    assert sum(int(size == -1) for size in target) <= 1, f"{problem}: only one size can be -1"
    if zero_copies:
        assert all(size != 0 for size in target[len(shape) :]), f"{problem}: a 0 has no size to copy"
        target = tuple(old if new == 0 else new for old, new in zip(shape, target)) + target[len(shape) :]
    total, given = product(shape), product(1 if size == -1 else size for size in target)
    if any(size == -1 for size in target):
        assert given != 0, f"{problem}: beside a size of 0, the -1 could be anything"
        assert total % given == 0, f"{problem}: {total} elements are no multiple of {given}"
    else:
        assert total == given, f"{problem}: {total} elements versus {given}"
    return tuple(total // given if size == -1 else size for size in target)


def with_shape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` under a shape that is known to hold as many elements."""
    if isinstance(x.op, Reshape):
        x = x.inputs[0]
    shape = current().facts.simplify_shape(tuple(shape))
    return x if x.value.shape == shape else apply(Reshape(shape), x)


def flat(x: Tensor) -> Tensor:
    return with_shape(x, [x.size])


def reshape(x: Tensor, target: Sequence[Size], zero_copies: bool = False) -> Tensor:
    return with_shape(x, current().infer(resolve_shape, x.shape, tuple(target), zero_copies))


def without_minus_one(shape: Shape, target: Sequence[Size]) -> Sequence[Size]:
    """`target` with its -1 filled in, if the other sizes that may be 0 cancel against those of `shape`.

    An empty batch then keeps the shape that any other has, as it does in ONNX Runtime under `allowzero`.
    """
    given, target = list(current().facts.simplify_shape(shape)), current().facts.simplify_shape(tuple(target))
    if target.count(-1) != 1:
        return target
    divisor = 1
    for size in target:
        if size != -1 and size in given:
            given.remove(size)
        elif isinstance(size, int) and (size > 0 or size == -1):
            divisor *= abs(size)
        else:
            return target
    rest = sizes.product(given)
    if not isinstance(rest, int) or rest == 0 or rest % divisor:
        return target
    return [rest // divisor if size == -1 else size for size in target]


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = axes_of(axes, x.ndim)
    for axis in axes:
        require(sizes.equal(x.shape[axis], 1), f"cannot squeeze axis {axis} of ", x.shape, ": its size is not 1")
    return with_shape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank, old = x.ndim + len(axes), iter(x.shape)
    axes = axes_of(axes, rank)
    return with_shape(x, [1 if axis in axes else next(old) for axis in range(rank)])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if len(order) != x.ndim:
        raise ShapeError(f"cannot transpose {list(x.shape)} by {list(order)}: the ranks differ")
    order = axes_of(order, x.ndim)
    if isinstance(x.op, Transpose):
        earlier = x.op.order
        order = tuple(earlier[axis] for axis in order)
        x = x.inputs[0]
    return x if order == tuple(range(x.ndim)) else apply(Transpose(order), x)


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(axis_of(target, x.ndim), order.pop(axis_of(source, x.ndim)))
    return transpose(x, order)


def window(x: Tensor, spans: dict[int, tuple[Size, Size, Size]]) -> Tensor:
    """For each axis in `spans`, the elements at a (start, step, count) that is known to be in range."""
    starts, steps, extents = (
        zip(*(spans.get(axis, (0, 1, size)) for axis, size in enumerate(x.shape))) if spans else ((), (), x.shape)
    )
    if extents == x.shape and all(step == 1 for step in steps):
        return x
    return apply(Window(starts, steps, extents), x)


def narrow(x: Tensor, axis: int, start: Size, count: Size) -> Tensor:
    return window(x, {axis: (start, 1, count)})


def pick(x: Tensor, axis: int, at: Size) -> Tensor:
    """The entry at a position that is known to be in range, without `axis`."""
    return squeeze(narrow(x, axis, at, 1), [axis])


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return window(x, {axis: (x.shape[axis] - 1, -1, x.shape[axis]) for axis in axes})


def slice_axes(x: Tensor, slices: dict[int, tuple[Size, Size, Size]]) -> Tensor:
    """For each axis in `slices`, the elements at a (start, stop, step) as Python would take them."""
    spans = {}
    for axis, (start, stop, step) in slices.items():
        first, count = current().infer(slice_span, x.shape[axis], start, stop, step)
        spans[axis] = first, 1 if count == 1 else step, count
    return window(x, spans)


def split(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    valid = sizes.minimum(sizes.equal(sum(lengths), x.shape[axis]), all_at_least(0, lengths))
    require(valid, f"cannot split axis {axis} of ", x.shape, " into ", lengths)
    return [narrow(x, axis, sum(lengths[:position]), length) for position, length in enumerate(lengths)]


def expand(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x if x.shape == tuple(shape) else apply(Expand(tuple(shape)), x)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_of(axis, parts[0].ndim)
    return apply(Concat(axis), *parts) if len(parts) > 1 else parts[0]


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    if len(repeats) != x.ndim:
        raise ShapeError(f"cannot tile {list(x.shape)} by {list(repeats)}: the ranks differ")
    require(all_at_least(0, repeats), "cannot tile by ", repeats, ": a count is negative")
    paired = [size for pair in zip(repeats, x.shape) for size in pair]
    copies = expand(unsqueeze(x, range(0, 2 * x.ndim, 2)), paired)
    return with_shape(copies, [count * size for count, size in zip(repeats, x.shape)])


def repeat(x: Tensor, times: Size, axis: int) -> Tensor:
    """Each entry along `axis`, `times` over in a row."""
    shape = x.shape
    copies = expand(unsqueeze(x, [axis + 1]), (*shape[: axis + 1], times, *shape[axis + 1 :]))
    return with_shape(copies, with_axis(shape, axis, shape[axis] * times))
