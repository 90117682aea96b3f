"""Evaluates a shape function on symbolic sizes, which makes it a type rule.

An undecided `if` becomes a select and an undecided `assert` a check. Both are left for the VM to compute.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from dynvm.errors import ShapeError
from dynvm.hybrid.evaluator import ON_SIZES, UNDEFINED, UNREACHABLE, Evaluator, Exit
from dynvm.hybrid.intrinsics import AtMost, Range, allocate, output_tensor
from dynvm.hybrid.tensors import ScriptTensor
from dynvm.hybrid.values import is_dynamic
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.exprs import Expr
from dynvm.ir.indexing import ravel
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Shape, Size


class NeedsDataError(Exception):
    """The shape function reads more of a tensor than symbols can stand for: it must be compiled and run."""


@attrs.frozen
class Operand(ScriptTensor):
    """A tensor as a shape function sees it. `elements` gives its contents as sizes, or raises `NeedsDataError`."""

    shape: Shape
    dtype: DType
    elements: Callable[[], Shape] = attrs.field(eq=False)

    def __getitem__(self, key: Size | Shape) -> Size:
        elements = self.elements()
        index = key if isinstance(key, tuple) else (key,)
        shape = self.shape
        if len(index) < self.ndim or any(map(is_dynamic, index + shape)):
            raise NeedsDataError
        if len(index) > self.ndim or not all(-size <= at < size for at, size in zip(index, shape)):
            raise IndexError(f"index {list(index)} is out of range for shape {list(shape)}")
        return elements[operator.index(ravel([at % size for at, size in zip(index, shape)], shape))]

    def __iter__(self) -> Iterator[Size]:
        if self.ndim > 1:
            raise NeedsDataError
        return iter(self.elements())


def evaluate(function: Callable[..., object], *args: object) -> tuple[Any, list[tuple[Size, Message]]]:
    """What the script `function` returns, and the conditions that must hold, in order, with their messages."""
    evaluator = Symbolic()
    result = evaluator.call(function, *args)
    if result is UNDEFINED:
        raise ShapeError("the rank of the result depends on sizes that are known only at run time")
    return result, evaluator.checks


class Symbolic(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.checks: list[tuple[Size, Message]] = []
        self.path: Size = 1  # the condition under which the present statement runs
        self.special[int] = lambda value: value if is_dynamic(value) else int(value)

    def call(self, callee: Any, *args: Any, **kwargs: Any) -> Any:
        # Scratch, and intrinsics such as `cast` and `sqrt`, exist only in compiled code.
        if (
            callee is allocate
            or callee is output_tensor
            or isinstance(result := super().call(callee, *args, **kwargs), Expr)
        ):
            raise NeedsDataError
        return result

    def compute(self, operation: Callable[..., object], *operands: object) -> Size:
        if operation not in ON_SIZES or not all(map(sizes.is_size, operands)):
            raise NeedsDataError
        return ON_SIZES[operation](*operands)

    def require(self, condition: Size, message: Message) -> None:
        condition = sizes.maximum(1 - self.path, condition * 1)
        if condition == 0:
            raise ShapeError(str(message))
        if condition != 1:
            self.checks.append((condition, message))

    def fork(self, condition: Size, then: Callable[[], object], otherwise: Callable[[], object]) -> Any:
        outer = self.path
        results = []
        for taken, path in (condition, then), (1 - condition, otherwise):
            self.path = sizes.minimum(outer, taken)
            results.append(path())
        self.path = outer
        return _merge(condition, {}, *results)

    def loop(self, node: ast.For | ast.While, over: Range | None) -> Exit | None:
        if over is None:
            assert isinstance(node, ast.While)
            return self.unroll(node, iter(functools.partial(self._continues, node), False))
        if any(map(is_dynamic, (over.start, over.stop, over.step))):
            raise NeedsDataError
        return self.unroll(node, iter(over))

    def _continues(self, node: ast.While) -> bool:
        if is_dynamic(again := self.condition(node.test)):
            raise NeedsDataError
        return again

    def uneven_exit(self) -> Exception:
        return NeedsDataError()


def _merge(condition: Size, bounds: dict[tuple[int, int], AtMost], a: object, b: object) -> Any:
    """`bounds` keeps one `at_most` that is used twice from becoming two."""
    if a is b or b is UNREACHABLE:
        return a
    if a is UNREACHABLE:
        return b
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(functools.partial(_merge, condition, bounds), a, b))
    if isinstance(a, AtMost) and isinstance(b, AtMost):
        return bounds.setdefault((id(a), id(b)), AtMost(_merge(condition, bounds, a.bound, b.bound)))
    if not (sizes.is_size(a) and sizes.is_size(b)):
        return UNDEFINED
    a, b = operator.mul(a, 1), operator.mul(b, 1)
    if all(lo >= 0 and hi <= 1 for lo, hi in map(sizes.bounds, (a, b))) and {a, b} & {0, 1}:
        # `and` and `or` keep the form from which facts are learnt.
        condition, a, b = (condition, a, b) if isinstance(b, int) else (1 - condition, b, a)
        return sizes.maximum(1 - condition, a) if b else sizes.minimum(condition, a)
    return sizes.select(condition, a, b)
