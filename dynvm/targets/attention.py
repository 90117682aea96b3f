"""What the kernels for `Attention` share on every target: their attributes, and storing the result as it is wanted."""

from collections.abc import Sequence
from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import View, apply_views, behind_views
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import encodings
from dynvm.ir.dtypes import DType, HasDType, bfloat16, float16, float32
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import Node, TensorType, Value, applies
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops.attention import Attention
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.primitive import ScriptOp, operator, reordered
from dynvm.ops.scores import Term, term_element
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to


@operator
class AttentionKernel(ScriptOp):
    """An `Attention` whose result has the shape `extents`, and is stored as a `result` and transposed by `order`.

    The inputs have `input_dtypes`. A kernel widens those that are 16-bit floats as it reads them.
    """

    input_dtypes: tuple[DType, ...]
    score: Term
    drops_nan: bool
    extents: Shape
    order: tuple[int, ...]
    result: DType

    def dtype(self, *inputs: HasDType) -> DType:
        return self.result

    @script
    def shape(self, *inputs: Operand) -> Shape:
        return reordered(self.extents, self.order)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        q, _, v = inputs[:3]
        keys, columns = v.shape[-2:]
        return 2 * product(self.extents[:-1]) * keys * (q.shape[-1] + columns)

    def widened(self, element: Expr, dtype: DType) -> Expr:
        """An element of an input of this dtype, as arithmetic takes it."""
        return encodings.decode(element, dtype) if dtype.is_narrow else element

    def adjusted(self, raw: Expr, extras: Sequence[KernelTensor], row: Integer, key: Integer) -> Expr:
        """The score of a query and a key whose product is `raw`."""
        elements = [self.widened(x[row, key], dtype) for x, dtype in zip(extras, self.input_dtypes[3:], strict=True)]
        return term_element(self.score, raw, elements)

    def broadcast(
        self, q: KernelTensor, k: KernelTensor, v: KernelTensor, *extras: KernelTensor
    ) -> tuple[KernelTensor, ...]:
        """The inputs, stretched to one batch."""
        *batch, rows, _ = self.extents
        depth = q.shape[-1]
        keys, columns = v.shape[-2:]
        return (
            broadcast_to(q, (*batch, rows, depth)),
            broadcast_to(k, (*batch, depth, keys)),
            broadcast_to(v, (*batch, keys, columns)),
            *(broadcast_to(x, (*batch, rows, keys)) for x in extras),
        )

    def untransposed(self, out: KernelTensor) -> KernelTensor:
        return out.view(self.extents, lambda at: reordered(at, self.order))


class AttentionSite(NamedTuple):
    """An `Attention`, and what follows it up to the node `last`.

    A kernel takes over a transpose by `order` and a rounding to `result`, which leaves the `views`.
    """

    attention: Node[Attention]
    last: Node
    order: tuple[int, ...]
    result: DType
    views: list[View]

    @property
    def extents(self) -> Shape:
        return self.attention.outputs[0].shape

    def replacement(self) -> Replacement:
        """Its nodes give the output of `last`, but errors and profiles name the attention."""
        return Replacement(Node(self.last.op, self.last.inputs, self.last.outputs, origin=self.attention.origin))

    def finish(self, nodes: Replacement, kernel: AttentionKernel, inputs: Sequence[Value]) -> list[Node]:
        if not self.views:
            return nodes.finish(kernel, *inputs)
        stored = nodes.add(kernel, *inputs, kind=TensorType(self.result, reordered(self.extents, self.order)))
        return nodes.finish(self.views[-1].op, apply_views(nodes, stored, self.views[:-1]))


def as_stored(value: Value, graph: DefUse, nodes: Replacement) -> Value:
    """The 16-bit floats that `value` was widened from, if any, and otherwise `value`."""
    source, views = behind_views(value, graph)
    decode = graph.producer(source)
    if applies(decode, Decode) and decode.op.source.is_half:
        return apply_views(nodes, decode.inputs[0], views)
    return value


def is_plain_attention(node: Node) -> bool:
    """Whether it is an `Attention` in the form that kernels take. One with `sees` expands to such a one."""
    return applies(node, Attention) and node.op.sees is None and node.outputs[0].dtype is float32


def _order_of_groups(shape: Shape, first: View, second: View) -> tuple[int, ...] | None:
    """If `first` merges the groups of heads in `shape`, the transpose `second` as it would be with them kept apart."""
    if len(shape) < 4 or not isinstance(second.op, Transpose) or not isinstance(first.op, Reshape):
        return None
    heads = len(shape) - 4
    if first.outputs[0].shape != (*shape[:heads], shape[heads] * shape[heads + 1], *shape[-2:]):
        return None
    old_axes = [*([axis] for axis in range(heads)), [heads, heads + 1], [heads + 2], [heads + 3]]
    return tuple(old for axis in second.op.order for old in old_axes[axis])


def attention_site(last: Node, graph: DefUse) -> AttentionSite | None:
    """The site that ends at `last`, which is an `Attention` or a transpose, reshape or rounding after one.

    A rule is tried at each of those nodes in turn. The longest site wins, since it makes the others dead code.
    """
    views: list[View] = []
    result = float32
    node: Node | None = last
    while node and not isinstance(node.op, Attention):
        if applies(node, Transpose):
            views.insert(0, node)
        elif applies(node, Reshape):
            views.insert(0, node)
        elif node.op in (Encode(float16), Encode(bfloat16)):
            result = node.outputs[0].dtype
        else:
            return None
        node = graph.source(node.inputs[0])
    if not applies(node, Attention):
        return None
    if len(views) > 1 and (order := _order_of_groups(node.outputs[0].shape, *views[:2])):
        merged = views[1].outputs[0]
        stored = Value(TensorType(merged.dtype, reordered(node.outputs[0].shape, order)))
        return AttentionSite(node, last, order, result, [Node(Reshape(merged.shape), (stored,), (merged,)), *views[2:]])
    if views and isinstance(transpose := views[0].op, Transpose):
        return AttentionSite(node, last, transpose.order, result, views[1:])
    return AttentionSite(node, last, tuple(range(node.outputs[0].ndim)), result, views)
