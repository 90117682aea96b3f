"""Gives each large matrix product a second way to run: by the device's BLAS, where that is installed.

The library fuses nothing, so its way has a kernel of its own for the epilogue. Which way to go is decided when the
model runs. The library is given only sizes that the host knows.
"""

from typing import TypeVar

import attrs

from dynvm.bytecode.opcodes import HAS_BLAS
from dynvm.compiler.launch_nodes import Counted, Either, Group, LibraryProduct, Setting
from dynvm.compiler.passes.fusion import fuse_block
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, float64
from dynvm.ir.graph import Block, Function, Fused, Node, TensorType, Value, map_sizes
from dynvm.ir.sizes import Shape, Size, Symbol, product
from dynvm.ops.sources import Reshape
from dynvm.targets.gpu.matmul import DenseProduct

# The multiplications from which the library gains more than it loses, by ending the CUDA graph and by leaving the
# epilogue to another kernel. The faster the arithmetic, the more it takes. These are estimates.
_LARGE = {float64: 1 << 25, float32: 1 << 27}
_LARGE_ON_TENSOR_CORES = 1 << 30
_FEW_ROWS = 32  # Up to this, streaming the weights takes the time, and our own kernel should do that as quickly.

_Item = TypeVar("_Item")


def _dimensions(step: Node) -> Shape:
    """Of a product that `_fits_library`: how many matrices, and their rows, columns and depth."""
    a, b = step.inputs
    *batch, rows, columns = step.outputs[0].shape
    if b.ndim == 2:  # All of `a` meets one matrix, so its batch is just more rows.
        return 1, product(batch) * rows, columns, a.shape[-1]
    return product(batch), rows, columns, a.shape[-1]


def _fits_library(step: Node) -> Size:
    """The condition that it has terms to sum, and that neither operand is broadcast, unless `b` is one matrix."""
    a, b = step.inputs
    conditions = [sizes.less(0, a.shape[-1])]
    if b.ndim != 2:
        matrices = product(step.outputs[0].shape[:-2])
        conditions += [sizes.equal(product(operand.shape[:-2]), matrices) for operand in (a, b)]
    return sizes.minimum(*conditions)


def offer_products_to_blas(function: Function) -> Function:
    return attrs.evolve(function, body=_rewritten(function.body))


def _rewritten(block: Block) -> Block:
    nodes: list[Node] = []
    for node in block.nodes:
        if isinstance(node.op, Fused | Group):
            nodes += _with_choice(node)
        else:
            nodes.append(attrs.evolve(node, blocks=tuple(map(_rewritten, node.blocks))))
    return attrs.evolve(block, nodes=tuple(nodes))


def _with_choice(node: Node) -> list[Node]:
    """A kernel or a group of them, as a choice between the library and itself, if the library may ever be better."""
    members = node.blocks[0].nodes if isinstance(node.op, Group) else (node,)
    products = [step for step in map(_product_in, members) if step is not None]
    if len(products) < len(members):
        return [node]
    counts = [count for member in members if isinstance(member.op, Counted) for count in member.op.counts]
    # The library is used only once the host has waited for the counts, and each then equals its lower bound.
    exact: dict[Symbol, Size] = {count.symbol: count.low for count in counts}
    multiplications: Size = 0
    fits = []
    for step in products:
        matrices, rows, columns, depth = (sizes.substitute(size, exact) for size in _dimensions(step))
        multiplications += matrices * sizes.select(sizes.less(_FEW_ROWS, rows), rows, 0) * columns * depth
        fits.append(sizes.substitute(_fits_library(step), exact))
    operand = products[0].inputs[0].dtype
    is_large = sizes.less_equal(len(members) * _LARGE.get(operand, _LARGE_ON_TENSOR_CORES), multiplications)
    has_blas = Symbol("has_blas", upper=1)
    condition = sizes.minimum(has_blas, is_large, *fits, *(count.waited for count in counts))
    if condition == 0:
        return [node]
    ways = _by_library(members, exact), _by_kernel(node, members)
    return [
        Node(Setting(HAS_BLAS), (), (), (has_blas,), origin=node.origin),
        Node(Either(condition), (), node.outputs, (), ways, node.origin),
    ]


def _product_in(kernel: Node) -> Node | None:
    """The step of a fused kernel that the library can do, if any."""
    if isinstance(kernel.op, Counted) and any(offset != 0 for offset in kernel.op.offsets):
        return None
    return next((step for step in kernel.blocks[0].nodes if isinstance(step.op, DenseProduct)), None)


def _by_kernel(node: Node, members: tuple[Node, ...]) -> Block:
    """The node as it was, giving values of its own."""
    renamed = tuple(attrs.evolve(each, outputs=tuple(Value(x.type, x.name) for x in each.outputs)) for each in members)
    outputs = tuple(output for member in renamed for output in member.outputs)
    if isinstance(node.op, Group):
        renamed = (attrs.evolve(node, outputs=outputs, blocks=(Block((), renamed, outputs),)),)
    return Block((), renamed, outputs)


def _by_library(members: tuple[Node, ...], exact: dict[Symbol, Size]) -> Block:
    """The members' steps, fused again round products that take no part in that."""
    nodes: list[Node] = []
    results: list[Value] = []

    def on_host(item: _Item) -> _Item:
        return map_sizes(item, lambda size: sizes.substitute(size, exact))

    for member in members:
        (block,) = member.blocks
        values: dict[Value, Value] = {}  # for each of the block's, the one that takes its place
        for param, given in zip(block.params, member.inputs):
            values[param] = given
            kind = on_host(param.tensor_type)
            if kind != given.type:
                values[param] = Value(kind, given.name)
                nodes.append(Node(_Retype(kind.shape), (given,), (values[param],), origin=member.origin))
        for step in block.nodes:
            op = on_host(step.op)
            values.update((output, Value(on_host(output.type), output.name)) for output in step.outputs)
            inputs = tuple(values[value] for value in step.inputs)
            outputs = tuple(values[value] for value in step.outputs)
            copy = Node(op, inputs, outputs, origin=step.origin)
            if isinstance(op, DenseProduct):
                copy = attrs.evolve(copy, op=LibraryProduct(_dimensions(copy), op.transposed))
            nodes.append(copy)
        results += [values[result] for result in block.results]
    return fuse_block(Block((), tuple(nodes), tuple(results)), {}, stage=False)


class _Retype(Reshape):
    """A view under sizes that the host has, which no kernel may see through."""

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return False
