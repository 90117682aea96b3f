"""The CPU's product of 8-bit matrices: the same tiles as for floats, on words of four bytes along the inner axis."""

from typing import Any

from dynvm.cpu.target import Target
from dynvm.hybrid import tensors
from dynvm.hybrid.script import script
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int32
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Size, ceildiv
from dynvm.ops.primitive import Primitive, operator
from dynvm.ops.views import Transpose
from dynvm.tuning.matmul import multiply_tiled, tile_for
from dynvm.tuning.nodes import Nodes


@operator
class FillWords(Primitive):
    """Rows of bytes, padded with zeros to whole words."""

    @script
    def shape(self, x: Any) -> Any:
        return x.shape[:-1] + (4 * ceildiv(x.shape[-1], 4),)

    def compute(self, out: TensorType, x: tensors.Tensor) -> Any:
        return lambda *at: exprs.choose(sizes.less(at[-1], x.shape[-1]), lambda: x[at], lambda: exprs.cast(0, x.dtype))


@operator
class AsWords(Primitive):
    """Rows of bytes, viewed as rows of words."""

    def dtype(self, *inputs: Any) -> DType:
        return int32

    @script
    def shape(self, x: Any) -> Any:
        return x.shape[:-1] + (x.shape[-1] // 4,)

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        return 0


def tune_byte_matmul(node: Node, constant: list[bool], target: Target) -> list[Node]:
    (a, b), nodes = node.inputs, Nodes(node)
    if 0 in b.type.shape:
        return [node]

    def words(x: Value) -> Value:
        return nodes.add(AsWords(), x if x.type.shape[-1] % 4 == 0 else nodes.add(FillWords(), x))

    flip = Transpose((*range(b.type.ndim - 2), b.type.ndim - 1, b.type.ndim - 2))
    tile = tile_for(b.type.shape[-1], 32, target, of_bytes=True)
    return multiply_tiled(nodes, tile, words(a), nodes.add(flip, words(nodes.add(flip, b))), constant[1])
