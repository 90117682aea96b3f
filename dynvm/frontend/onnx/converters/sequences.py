"""Converters for sequences and optionals."""

import contextlib

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx import protos
from dynvm.frontend.onnx.declarations import list_type
from dynvm.frontend.onnx.records import Graph
from dynvm.frontend.onnx.registry import converts, dtype_for
from dynvm.frontend.onnx.subgraphs import CallBody, call_graph, loop_over
from dynvm.frontend.paths import Path
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float32
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops import lists, ranks, sequences
from dynvm.ops.builder import Builder, Tensor, current, only_element, require, scalar
from dynvm.ops.looping import Step

converts("SequenceConstruct")(lambda *items: lists.make("sequence", items))
converts("SequenceLength")(lambda items: scalar(lists.length(items)))
converts("SequenceAt")(lambda items, at: lists.item_or_box(items, only_element(at)))
converts("SequenceInsert")(lambda items, new, at=None: lists.insert(items, new, at and only_element(at)))
converts("SequenceErase")(lambda items, at=None: lists.erase(items, -1 if at is None else only_element(at)))


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = float32.code) -> Tensor:
    return lists.empty_sequence(dtype_for(dtype))


@converts("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    if split is not None and split.ndim:
        return sequences.split_by_lengths(x, axis, split)
    each = 1 if split is None else only_element(split)
    require(sizes.less(0, each), "cannot split into parts of length ", each)
    # As in ONNX Runtime, `keepdims` also counts beside a `split` of 1, which is how PyTorch has exported `unbind`.
    if not keepdims and current().decide(sizes.equal(each, 1)):
        return sequences.unbind(x, axis)
    return sequences.split_evenly(x, axis, each)


@converts("ConcatFromSequence")
def concat_from_sequence(items: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    return sequences.join_items(items, axis, bool(new_axis))


def _is_sequence(x: Tensor) -> bool:
    return not isinstance(x, ranks.Tagged) and lists.is_list(x, "sequence")


@converts("SequenceMap")
def sequence_map(first: Tensor, *others: Tensor, body: Graph, path: Path) -> list[Tensor]:
    count = lists.length(first)
    inputs = (first, *others)
    for other in others:
        if _is_sequence(other):
            length = lists.length(other)
            require(sizes.equal(length, count), "the sequences differ in length: ", count, " versus ", length)

    def operands(counter: Size) -> list[Tensor]:
        return [ranks.unboxed(lists.item_or_box(x, counter)) if _is_sequence(x) else x for x in inputs]

    # The body is built here only for its dtypes. What is wrong with it is for the loop to deal with.
    dtypes = [first.dtype] * len(body.outputs)
    with contextlib.suppress(ShapeError), Builder(current()).active(current().origin):
        dtypes = [x.dtype for x in call_graph(body, path, operands(Symbol("counter")))]
    state = [lists.empty_sequence(dtype) for dtype in dtypes]

    def iteration(counter: Size, results: list[Tensor], call: CallBody) -> Step:
        return Step([lists.insert(items, ranks.boxed(new)) for items, new in zip(results, call(operands(counter)))])

    return list(loop_over(body, path, count, state, iteration, idle=[]).state)


@converts("Optional")
def optional(x: Tensor | None = None, *, type: protos.TypeProto | None = None) -> Tensor:
    if x is not None:
        return lists.as_optional(x)
    if type is None:
        raise ModelError("an empty optional needs a type")
    return lists.empty(list_type(type, ("optional",), empty=True))


@converts("OptionalHasElement")
def optional_has_element(x: Tensor | None = None) -> Tensor:
    if x is None:
        return scalar(0, bool_)
    return scalar(lists.length(x) if lists.is_list(x, "optional") else 1, bool_)


@converts("OptionalGetElement")
def optional_get_element(x: Tensor) -> Tensor:
    if not lists.is_list(x, "optional"):
        return x
    require(lists.length(x), "the optional is empty")
    return lists.item_or_box(x, 0)
