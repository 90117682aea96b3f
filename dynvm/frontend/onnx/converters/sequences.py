"""Converters for sequences and optionals."""

import contextlib
from typing import Any

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.converters.control_flow import call_graph
from dynvm.frontend.onnx.declarations import list_type
from dynvm.frontend.onnx.reader import Graph
from dynvm.frontend.onnx.registry import converts, dtype_for
from dynvm.frontend.paths import Path
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float32
from dynvm.ir.objects import ListType, Nothing
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops import lists, reductions, views
from dynvm.ops.builder import Builder, Tensor, UndecidedError, current, only_element, require, scalar
from dynvm.ops.looping import Step, join_items, loop
from dynvm.ops.primitive import axis_of

converts("SequenceConstruct")(lambda *items: lists.make("sequence", items))
converts("SequenceLength")(lambda items: scalar(lists.length(items)))
converts("SequenceAt")(lambda items, at: lists.item(items, only_element(at)))
converts("SequenceInsert")(lambda items, new, at=None: lists.insert(items, new, at and only_element(at)))
converts("SequenceErase")(lambda items, at=None: lists.erase(items, -1 if at is None else only_element(at)))


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = float32.code) -> Tensor:
    return lists.empty(ListType(Nothing(dtype_for(dtype))))


@converts("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis = axis_of(axis, x.ndim)
    total, each = x.shape[axis], 1 if split is None or split.ndim else only_element(split)
    if split is not None and split.ndim:
        count, given = views.reshape(split, [-1]).size, only_element(reductions.reduce("add", split, range(split.ndim)))
        require(
            sizes.equal(given, total), f"cannot split axis {axis} of ", x.shape, " into parts that add up to ", given
        )
    else:
        require(sizes.less(0, each), "cannot split into parts of length ", each)
        count = sizes.ceildiv(total, each)
    # As in ONNX Runtime, `keepdims` also counts beside a `split` of 1, which is how PyTorch has exported `unbind`.
    drops_axis = not keepdims and (split is None or not split.ndim) and current().decide(sizes.equal(each, 1))

    def cut(counter: Size, state: list[Tensor]) -> Step:
        items, start = state[0], only_element(state[1])
        if split is None or not split.ndim:
            length = 1 if each == 1 or drops_axis else sizes.minimum(each, total - counter * each)
        else:
            length = only_element(views.narrow(split, 0, counter, 1))
            fits = sizes.minimum(sizes.less_equal(0, length), sizes.less_equal(start + length, total))
            require(fits, "a part of length ", length, " does not fit from ", start, " in an axis of size ", total)
        part = views.narrow(x, axis, start, length)
        part = views.squeeze(part, [axis]) if drops_axis else part
        return Step([lists.insert(items, part), scalar(start + length)])

    return loop(count, [sequence_empty(dtype=x.dtype.code), scalar(0)], cut, idle=[]).state[0]


@converts("ConcatFromSequence")
def concat_from_sequence(items: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    return join_items(items, axis, bool(new_axis))


@converts("SequenceMap")
def sequence_map(first: Tensor, *others: Tensor, body: Graph, path: Path) -> list[Tensor]:
    count, inputs = lists.length(first), (first, *others)
    for other in others:
        if lists.is_list(other, "sequence"):
            length = lists.length(other)
            require(sizes.equal(length, count), "the sequences differ in length: ", count, " versus ", length)

    def mapped(counter: Size) -> list[Tensor]:
        return call_graph(body, path, [lists.item(x, counter) if lists.is_list(x, "sequence") else x for x in inputs])

    # The body is built here only for its dtypes. What is wrong with it is for the loop to deal with.
    dtypes = [first.dtype] * len(body.outputs)
    with contextlib.suppress(ShapeError, UndecidedError), Builder(current()).active(current().origin):
        dtypes = [x.dtype for x in mapped(Symbol("counter"))]
    state = [sequence_empty(dtype=dtype.code) for dtype in dtypes]
    return list(loop(count, state, lambda at, state: Step(list(map(lists.insert, state, mapped(at)))), idle=[]).state)


@converts("Optional")
def optional(x: Tensor | None = None, *, type: Any = None) -> Tensor:
    if x is not None:
        return lists.as_optional(x)
    if type is None:
        raise ModelError("an empty optional needs a type")
    return lists.empty(list_type(type, ("optional",), empty=True))


@converts("OptionalHasElement")
def optional_has_element(x: Tensor | None = None) -> Tensor:
    return scalar(0 if x is None else lists.length(x) if lists.is_list(x, "optional") else 1, bool_)


@converts("OptionalGetElement")
def optional_get_element(x: Tensor) -> Tensor:
    if not lists.is_list(x, "optional"):
        return x
    require(lists.length(x), "the optional is empty")
    return lists.item(x, 0)
