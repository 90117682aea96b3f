"""Simplifies integer and bool tensors that are computed from positions and sizes alone.

Exporters build a mask from ranges, gathers of ranges, differences and running sums, and most of that comes to a
constant or to a position again. The pass evaluates each operator's own formula at a symbolic index. Where it can prove
that every element is one number, or the position along one axis, the tensor becomes a broadcast, which costs nothing.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, bool_, int32, int64
from dynvm.ir.exprs import DataIndex, Expr
from dynvm.ir.graph import Constant, Function, Node, TensorType, Value, applies, evolved, rewrite_nodes
from dynvm.ir.indexing import NotSymbolicError, as_size
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.ops.attention import Attention
from dynvm.ops.creation import Iota, Range
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.formulas import output_of
from dynvm.ops.indexing import Gather
from dynvm.ops.primitive import FormulaOp
from dynvm.ops.running import CumSum
from dynvm.ops.scores import ScoreInput
from dynvm.ops.sources import Reshape, Sizes
from dynvm.ops.views import Concat, Expand, Remap

_DTYPES = (bool_, int32, int64)
_ONLY_MOVING = Iota | Range | Sizes | Remap | Reshape | Concat
_COMPUTING = Map | Cast | Gather
# A formula is evaluated through all the nodes before it, so a longer chain than this is not followed.
_DEEPEST = 16
# Each axis of unknown size doubles the cases of a proof.
_MOST_AXES = 4


class _Known(NamedTuple):
    elements: KernelTensor
    depth: int


class _Simple(NamedTuple):
    """Each element is `number`, or else its position along `axis`."""

    number: int = 0
    axis: int | None = None


def simplify_positions(function: Function) -> Function:
    known: dict[Value, _Known] = {}
    simple: dict[Value, _Simple] = {}

    def rewrite(node: Node) -> list[Node]:
        if applies(node, Attention) and isinstance(node.op.sees, ScoreInput):
            mask = known.get(node.inputs[3 + node.op.sees.position])
            is_needless = mask is not None and _shows_first_key(mask.elements)
            return Replacement(node).finish(evolved(node.op, sees=None), *node.inputs) if is_needless else [node]
        if len(node.outputs) != 1 or not isinstance(kind := node.outputs[0].type, TensorType):
            return [node]
        if kind.dtype not in _DTYPES or node.defines or kind.size == 0:
            return [node]
        (output,) = node.outputs
        form = None
        if applies(node, CumSum) and simple.get(node.inputs[0]) == _Simple(0):
            form = _Simple(0)
        elif found := _evaluated(node, known):
            known[output] = found
            form = _simple_form(found.elements) if isinstance(node.op, _COMPUTING) and kind.shape else None
        if form is not None:
            simple[output] = form
            known[output] = _Known(_elements_of(form, kind), 0)
            return _broadcast(node, form)
        if node.op == Map("and") and kind.dtype is bool_:
            for condition, other in node.inputs, node.inputs[::-1]:
                if simple.get(other) == _Simple(1):
                    return Replacement(node).finish(Expand(kind.shape), condition)
        return [node]

    return rewrite_nodes(function, rewrite)


def _evaluated(node: Node, known: dict[Value, _Known]) -> _Known | None:
    """The node's output as a formula, if its inputs are."""
    kind = node.outputs[0].tensor_type
    if applies(node, Constant):
        return _Known(output_of(node.op, kind, []), 0) if kind.size == 1 else None
    if not applies(node, FormulaOp) or not isinstance(node.op, _ONLY_MOVING | _COMPUTING):
        return None
    if not all(value in known for value in node.inputs):
        return None
    inputs = [known[value] for value in node.inputs]
    depth = 1 + max((each.depth for each in inputs), default=0)
    return _Known(output_of(node.op, kind, [each.elements for each in inputs]), depth) if depth <= _DEEPEST else None


def _elements_of(form: _Simple, kind: TensorType) -> KernelTensor:
    return KernelTensor(kind.shape, kind.dtype, lambda *index: form.number if form.axis is None else index[form.axis])


def _broadcast(node: Node, form: _Simple) -> list[Node]:
    (output,) = node.outputs
    nodes = Replacement(node)
    if form.axis is None:
        source = nodes.constant(np.array(form.number, output.dtype.numpy))
    else:
        shape = tuple(size if axis == form.axis else 1 for axis, size in enumerate(output.shape))
        source = nodes.add(Reshape(shape), nodes.add(Iota(output.shape[form.axis], output.dtype)))
    return nodes.finish(Expand(output.shape), source)


# Proofs


class _Element(NamedTuple):
    """An element is `size`, if all of `conditions` hold: those that its formula checks, and that nothing wraps."""

    size: Size
    conditions: list[Size]


def _as_element(expr: Expr) -> _Element:
    conditions: list[Size] = []

    def must_fit(size: Size, dtype: DType) -> None:
        conditions.extend([sizes.less_equal(dtype.lowest, size), sizes.less_equal(size, dtype.highest)])

    def resolved(size: Size) -> Size:
        """`size` with each index that a gather has read replaced by its own formula."""
        read = [symbol for symbol in sizes.symbols_of([size]) if isinstance(symbol, DataIndex)]
        return sizes.substitute(size, {symbol: converted(exprs.as_expr(symbol)) for symbol in read})

    def converted(expr: Expr) -> Size:
        return resolved(as_size(expr, lambda condition, _: conditions.append(resolved(condition)), must_fit))

    return _Element(converted(expr), conditions)


def _symbolic_index(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else Symbol("i", upper=size - 1) for size in shape)


def _cases(tensor: KernelTensor, index: Shape) -> Iterator[dict[Symbol, Size]]:
    """Substitutions that together cover every element: each position is 0, or else one more than some other.

    That settles the comparisons with the start of an axis, such as those of a sequence that was shifted by one.
    """
    symbols = sizes.symbols_of(tensor.shape)
    not_zero = (each for each in symbols if each.lo == 0 and sizes.substitute(tensor.size, {each: 0}) == 0)
    lengths: dict[Symbol, Size] = {each: Symbol(each.name, upper=max(each.hi - 1, 0)) + 1 for each in not_zero}
    positions = [at for at in index if isinstance(at, Symbol)]
    later = [Symbol("j", upper=sizes.substitute(at.upper, lengths) - 1) + 1 for at in positions]
    for chosen in itertools.product(*((at, 0) for at in later)):
        yield lengths | dict(zip(positions, chosen))


def _always_equal(tensor: KernelTensor, index: Shape, element: _Element, expected: Size) -> bool:
    claims = [sizes.equal(element.size, expected), *element.conditions]
    return all(sizes.substitute(claim, case) == 1 for case in _cases(tensor, index) for claim in claims)


def _element_at(tensor: KernelTensor, index: Shape) -> _Element | None:
    if sum(isinstance(at, Symbol) for at in index) > _MOST_AXES:
        return None
    try:
        return _as_element(tensor[index])
    except NotSymbolicError:
        return None


def _simple_form(tensor: KernelTensor) -> _Simple | None:
    index = _symbolic_index(tensor.shape)
    element = _element_at(tensor, index)
    if element is None:
        return None
    case = next(_cases(tensor, index))
    typical = sizes.substitute(element.size, case)
    if isinstance(typical, int):
        return _Simple(typical) if _always_equal(tensor, index, element, typical) else None
    for axis, at in enumerate(index):
        if isinstance(at, Symbol) and case[at] == typical and _always_equal(tensor, index, element, at):
            return _Simple(axis=axis)
    return None


def _shows_first_key(mask: KernelTensor) -> bool:
    """Whether every query sees the first key, as under a causal mask. With no keys, attention gives zeros anyway."""
    index = (*_symbolic_index(mask.shape[:-1]), 0) if mask.shape else ()
    element = _element_at(mask, index)
    return element is not None and _always_equal(mask, index, element, 1)
