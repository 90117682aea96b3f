"""Keeps quantised tensors in their levels, by moving the conversions to and from floats past what only moves elements.

Dequantising sinks below views and gathers. Quantising rises above views, concats, padding and max pools, and cancels
where it meets a dequantising with the same scale and zero point. Every rewrite here is exact.

Signed bytes that the model computes are kept unsigned, which is how integer products take their rows. Otherwise a
tensor that feeds both a product and a residual add would be stored in both forms.
"""

from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.hybrid.tensors import axis_groups
from dynvm.ir.dtypes import int8, uint8
from dynvm.ir.graph import Constant, Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant, current
from dynvm.ops.composite import rebuilt
from dynvm.ops.convolution import PhaseWeights
from dynvm.ops.indexing import Gather, Take
from dynvm.ops.padding import Pad
from dynvm.ops.pooling import Pool
from dynvm.ops.quantisation import Dequantise, FlipSign, Quantise, Quantised, with_sign_of
from dynvm.ops.resampling import Magnify, Pick
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Expand, Remap, Transpose, Window

# Each element that these give is one of their first input's.
_MOVES = (Remap, Reshape, Gather, Magnify, Pick, PhaseWeights)
# Between these scales no level's value overflows or is subnormal, so quantising it gives the level back.
_LEAST_SCALE, _MOST_SCALE = 2.0**-100, 2.0**100


def keep_levels(function: Function) -> Function:
    if not any(isinstance(node.op, Quantise | Dequantise) for node in all_nodes(function.body)):
        return function
    return remove_dead_code(rewrite_nodes(function, _Levels(DefUse(function)).rewrite))


def as_tensor(value: Value, graph: DefUse) -> Tensor:
    """`value` for the builder, which may look at its elements if it is a constant."""
    node = graph.producer(value)
    return Tensor(value, node.op) if applies(node, Constant) else Tensor(value)


def has_all_levels(numbers: Quantised, floats: Value) -> bool:
    """Whether each of the `floats` has a level of its own, so that the scale and the zero point stretch nothing."""
    return _is_per_tensor(numbers) or numbers.levels.value.shape == floats.shape


class _Levels:
    """Rewrites the nodes of one function, in order, and remembers which floats are `known` by their levels."""

    def __init__(self, graph: DefUse) -> None:
        self.graph = graph
        self.known: dict[Value, Quantised] = {}
        self._unsigned: dict[Value, Tensor] = {}  # for a tensor of signed bytes, the same levels as unsigned ones

    def tensor(self, value: Value) -> Tensor:
        return as_tensor(value, self.graph)

    def rewrite(self, node: Node) -> list[Node]:
        if isinstance(node.op, Quantise):
            return rebuilt(node, lambda: self._quantise(node))
        if isinstance(node.op, Dequantise):
            return rebuilt(node, lambda: self._dequantise(node, self._operands(node)))
        if isinstance(node.op, FlipSign) and node.inputs[0] in self._unsigned:
            return rebuilt(node, lambda: self._unsigned[node.inputs[0]])
        source = self.known.get(node.inputs[0]) if isinstance(node.op, _MOVES) else None
        if source and (_is_per_tensor(source) or isinstance(node.op, Remap | Reshape | Take | PhaseWeights)):
            return rebuilt(node, lambda: self._dequantise(node, self._moved(source, node)))
        return [node]

    def _operands(self, node: Node) -> Quantised:
        levels, scale, zero = map(self.tensor, node.inputs)
        if levels.value in self._unsigned:
            levels, zero = self._unsigned[levels.value], with_sign_of(uint8, zero)
        return Quantised(levels, scale, zero)

    def _dequantise(self, node: Node, numbers: Quantised) -> Tensor:
        (output,) = node.outputs
        if has_all_levels(numbers, output):
            self.known[output] = numbers
        return current().add(Dequantise(), numbers, [output.type])[0]

    def _moved(self, source: Quantised, move: Node) -> Quantised:
        others = [self.tensor(value) for value in move.inputs[1:]]
        scale, zero = (_follow(part, move, others) for part in (source.scale, source.zero))
        return Quantised(_repeat(move, source.levels, *others), scale, zero)

    def _quantise(self, node: Node) -> Tensor:
        (output,) = node.outputs
        x, scale, zero = map(self.tensor, node.inputs)
        if zero.dtype is int8:
            zero = with_sign_of(uint8, zero)
        if scale.ndim == zero.ndim == 0:
            levels = self._levels_of(x.value, scale, zero)
        else:
            levels = _repeat(node, x, scale, zero, like=zero)
        if output.dtype is not int8:
            return levels
        self._unsigned[output] = levels
        return apply(FlipSign(), levels)

    def _levels_of(self, x: Value, scale: Tensor, zero: Tensor) -> Tensor:
        """`x` quantised with one scale and zero point, as early as that saves work."""
        if same := self._already_quantised(x, scale, zero):
            return same
        node = self.graph.source(x)
        if node and x not in self.known and self._commutes(node, scale, zero):
            return _repeat(node, *(self._levels_of(value, scale, zero) for value in node.inputs))
        return current().add(Quantise(), [self.tensor(x), scale, zero], [TensorType(zero.dtype, x.shape)])[0]

    def _commutes(self, node: Node, scale: Tensor, zero: Tensor) -> bool:
        """Whether the inputs of `node` had better be quantised than its output."""
        if isinstance(node.op, Transpose | Reshape | Concat):
            return True
        is_max_pool = isinstance(node.op, Pool) and node.op.statistic == "max"
        if is_max_pool or isinstance(node.op, Pad):
            return self._already_quantised(node.inputs[0], scale, zero) is not None
        return False

    def _already_quantised(self, x: Value, scale: Tensor, zero: Tensor) -> Tensor | None:
        """The levels that `x` is known by, if it has this scale and zero point, and the scale is positive."""
        source = self.known.get(x)
        if source is None or source.levels.dtype.bits != zero.dtype.bits:
            return None
        step, own_step, origin, own_origin = map(_number, (scale, source.scale, zero, source.zero))
        if step is None or step != own_step or not _LEAST_SCALE < step < _MOST_SCALE:
            return None
        if origin is None or own_origin is None or origin - zero.dtype.lowest != own_origin - source.zero.dtype.lowest:
            return None
        if source.levels.dtype is not zero.dtype and zero.dtype is not uint8:
            return None
        return with_sign_of(zero.dtype, source.levels)


def _number(x: Tensor) -> float | None:
    return x.data.item() if x.data is not None and x.ndim == 0 else None


def _is_per_tensor(numbers: Quantised) -> bool:
    return numbers.scale.ndim == numbers.zero.ndim == 0


def _repeat(node: Node, *inputs: Tensor, like: Tensor | None = None) -> Tensor:
    """The operator of `node` on other inputs. Its output has the dtype of `like`, or else of the first of them."""
    kind = TensorType((like or inputs[0]).dtype, node.outputs[0].shape)
    return current().add(node.op, inputs, [kind])[0]


def _follow(part: Tensor, move: Node, indices: list[Tensor]) -> Tensor:
    """A scale or a zero point that broadcasts against the input of `move`, made to broadcast against its output."""
    if part.ndim == 0 or isinstance(move.op, Expand):
        return part
    old, new = move.inputs[0].shape, move.outputs[0].shape
    if 0 in new:  # There is no element to scale, and the axes of an empty reshape cannot be told apart.
        return constant(1, part.dtype)
    part = views.with_shape(part, (1,) * (len(old) - part.ndim) + part.shape)
    varying = [axis for axis, size in enumerate(part.shape) if size != 1]
    match move.op:
        case Transpose(order):
            return views.transpose(part, order)
        case Window(starts, steps, extents):
            spans = {axis: (starts[axis], steps[axis], extents[axis]) for axis in varying}
            return views.window(_stretched(part, varying, old), spans)
        case Take(axis) if axis in varying:
            return apply(move.op, _stretched(part, varying, old), *indices)
        case Take(axis):
            return views.with_shape(part, (*part.shape[:axis], *[1] * indices[0].ndim, *part.shape[axis + 1 :]))
        case Reshape():
            return _reshaped(part, varying, old, new)
        case PhaseWeights() if varying == [1]:  # The filters of a group, which become the last axis.
            return views.flat(part)
    return _repeat(move, views.expand(part, old))


def _stretched(part: Tensor, axes: list[int], shape: Shape) -> Tensor:
    """`part` with the sizes of `shape` on these axes."""
    return views.expand(part, [size if axis in axes else 1 for axis, size in enumerate(shape)])


def _reshaped(part: Tensor, varying: list[int], old: Shape, new: Shape) -> Tensor:
    """It varies along every axis that is split from, or merged with, one along which it did."""
    whole_axes: list[int] = []
    shape: list[Size] = []
    for before, after in axis_groups(old, new):
        axes = range(len(old))[before]
        if any(axis in varying for axis in axes):
            whole_axes += axes
            shape += new[after]
        else:
            shape += [1] * len(new[after])
    return views.with_shape(_stretched(part, whole_axes, old), shape)
