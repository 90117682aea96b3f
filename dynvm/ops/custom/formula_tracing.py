"""Traces a user's `compute`, which is hybrid script for one element, into a `Formula`.

Fusion moves a formula's reads, so none is trusted: each that is not provably in range happens under its check.
"""

from __future__ import annotations

import ast
import functools
import itertools
import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from dynvm.errors import ShapeError
from dynvm.hybrid import gpu, intrinsics
from dynvm.hybrid.evaluator import UNDEFINED, UNREACHABLE, Exit, assigned_names
from dynvm.hybrid.intrinsics import Range
from dynvm.hybrid.tensors import KernelTensor
from dynvm.hybrid.user import CheckedTensor, Conditions, UserLowering, counter_below
from dynvm.hybrid.values import described, is_dynamic, is_number
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, bool_, int64
from dynvm.ir.exprs import Choose, Const, Expr, Integer, Op, Scalar, Var, as_expr, cast, var_of, walk
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import as_index
from dynvm.ir.messages import Message
from dynvm.ir.sizes import MAX_DIM, Shape, Size, Symbol
from dynvm.ops.custom.definitions import Method
from dynvm.ops.custom.knowledge import Knowledge
from dynvm.ops.lowered.parameters import Parameters
from dynvm.te.compute import Reduce
from dynvm.te.formula import Formula, depth_of, operand, symbolic_index
from dynvm.te.safety import only_if

T = TypeVar("T")
# A loop of up to this many iterations is written out, so that it may do more than accumulate. A 5 by 5 stencil fits.
_UNROLLED = 32
# The longest chain of operations in a formula. Lowering recurses along it, and must stay within Python's limit.
_DEEPEST = 200
_ACCUMULATING = "write `total += ...` or `top = max(top, ...)` with terms that do not use those, or write a `kernel`"


def _unconditional_operands(node: Expr) -> tuple[Expr, ...]:
    """The operands that are evaluated whenever `node` is. A size holds no choice, so its own are left out."""
    if node.size is not None:
        return ()
    return node.args[:1] if isinstance(node, Choose | Reduce) else node.args


def _always_evaluated(root: Expr, but_inside: Container[Expr] = ()) -> list[Expr]:
    """The choices that are made whenever `root` is evaluated."""
    seen = {root: None}  # A dict keeps the order.
    pending = [root]
    for node in pending:
        for arg in () if node in but_inside else _unconditional_operands(node):
            if arg not in seen:
                seen[arg] = None
                pending.append(arg)
    return [node for node in seen if isinstance(node, Choose)]


def _choice(test: Expr, a: Expr, b: Expr) -> Expr:
    if all(isinstance(node, (Const, Var, Op)) for node in walk([a, b])):
        return exprs.select(test, a, b)
    # What both paths need is computed with the test. Or else each `if` in a row would double the code.
    needed = set(_always_evaluated(b))
    for shared in filter(needed.__contains__, _always_evaluated(a, but_inside=needed)):
        test = Op("select", bool_, (as_expr(True), test, cast(shared, bool_)))
    return Choose(test, a, b)


def _accumulated(value: Expr, var: Var) -> tuple[str, Expr] | None:
    """The operation and the term, if `value` is `var` combined with a term on every path."""
    users: set[Expr] = {var}
    for node in walk([value]):
        if not users.isdisjoint(node.args):
            users.add(node)
    names = {node.name for node in users if isinstance(node, Op)} - {"select"}
    combine, *others = {"add" if name == "sub" else name for name in names} or {"add"}
    if others or combine not in exprs.ASSOCIATIVE or value not in users:
        return None
    terms: dict[Expr, Expr] = {var: exprs.identity(combine, var.dtype)}
    for node in walk([value], lambda node: node in users and node is not var):
        inside = [arg in users for arg in node.args]
        is_choice = isinstance(node, Choose) or (isinstance(node, Op) and node.name == "select")
        if is_choice and inside != [False, True, True]:
            return None
        if not is_choice and (not isinstance(node, Op) or all(inside) or (node.name == "sub" and inside[1])):
            return None
        terms[node] = node.with_args(tuple(terms.get(arg, arg) for arg in node.args))
    return combine, terms[value]


class _Sweep(NamedTuple):
    counter: Var
    extent: Expr


class _Tracer(UserLowering):
    """Emits no statements: every value is an expression, and assertions are put round the result."""

    def __init__(
        self, index: tuple[Symbol, ...], shape: Shape, dtypes: tuple[DType, ...], several: bool, parameters: Parameters
    ) -> None:
        super().__init__()
        self.dtypes = dtypes
        self.several = several  # whether the shape function gives a tuple of shapes
        self.known = Knowledge(parameters.symbols, parameters.margins, pure=True)
        # The loops round the present expression, and the conditions and assertions that hold there, outermost first.
        self.path: list[Expr | _Sweep] = [_Sweep(var_of(at), as_expr(extent)) for at, extent in zip(index, shape)]
        self.extents = [as_expr(extent) for extent in shape]  # of the loops round the present expression
        self.assertions: Conditions = []
        for function in intrinsics.allocate, intrinsics.output_tensor, gpu.shared, *gpu.CALLS:
            self.special[function] = functools.partial(self.needs_kernel, f"`{function.__name__}`")

    def needs_kernel(self, what: str, *args: object) -> NoReturn:
        raise self.refuse(f"`compute` gives one element, and cannot use {what}\n  hint: write a `kernel` instead")

    def keep(self, name: str, value: T) -> T:
        return value

    def size(self, value: Scalar, name: str, lo: int = 0, hi: int = MAX_DIM) -> Size:
        return as_index(value, hi + 1)

    def put(self, owner: object, key: object, value: object, attribute: bool) -> None:
        raise self.refuse("`compute` returns its element, and stores nothing")

    def require(self, condition: Scalar, message: Message) -> None:
        if condition is not True:
            self.assertions.append((cast(condition, bool_), self.placed(message)))
            self.path.append(cast(condition, bool_))

    def below(self, value: Scalar, stop: Size) -> Expr | bool:
        inside = super().below(value, stop)
        return inside if isinstance(inside, bool) or not self.proves(inside) else True

    def proves(self, condition: Expr) -> bool:
        """A read may be hoisted out of a loop whose counter it does not use, so such a loop proves nothing."""
        used = set(walk([condition]))
        for step in reversed(self.path):
            if isinstance(step, _Sweep) and step.counter in used:
                used.update(walk([step.extent]))
        known = self.known.branch()
        for step in self.path:
            if not isinstance(step, _Sweep):
                known.assume(known.truth(step).holding)
            elif step.counter in used:
                known = known.iteration(step.counter, step.extent)
        return known.truth(condition).failing is None

    def read(self, conditions: Conditions, element: Callable[[], Expr]) -> Expr:
        return self.provided(conditions, element())

    def row(self, owner: KernelTensor, index: tuple[Integer, ...], conditions: Conditions) -> KernelTensor:
        rest = owner[index]
        return KernelTensor(rest.shape, rest.dtype, lambda *at: self.provided(conditions, rest[at]))

    def provided(self, conditions: Conditions, value: Expr) -> Expr:
        for condition, message in reversed(conditions):
            value = only_if(condition, value, message, self.extents)
        return value

    def asserting(self, step: Expr | _Sweep, action: Callable[[], T]) -> tuple[T, Conditions]:
        """What `action` gives, under one more condition or in one more loop, and what it asserts."""
        outer = self.assertions, self.path
        self.assertions, self.path = [], [*self.path, step]
        result = action()
        inner = self.assertions
        self.assertions, self.path = outer
        return result, inner

    def fork(self, condition: Scalar, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
        test = cast(condition, bool_)
        a, first = self.asserting(test, then)
        b, second = self.asserting(~test, otherwise)
        self.assertions += [(Choose(test, holds, as_expr(True)), message) for holds, message in first]
        self.assertions += [(Choose(test, as_expr(True), holds), message) for holds, message in second]

        def merge(a: object, b: object) -> object:
            if a is b or b is UNREACHABLE:
                return a
            if a is UNREACHABLE:
                return b
            if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
                return tuple(map(merge, a, b))
            if not (is_number(a) and is_number(b)):
                return UNDEFINED
            return _choice(test, *exprs.unify(a, b))

        return merge(a, b)

    def swept(self, extent: Scalar, body: Callable[[Size], T]) -> tuple[Symbol, T, Conditions]:
        """The counter of a loop, what its body gives, and what that asserts."""
        index = counter_below("r", extent)
        self.extents.append(cast(extent, int64))
        value, assertions = self.asserting(_Sweep(var_of(index), self.extents[-1]), lambda: body(index))
        self.extents.pop()
        return index, value, assertions

    def total(self, combine: str, index: Symbol, extent: Scalar, term: Scalar, assertions: Conditions) -> Expr:
        self.extents.append(cast(extent, int64))
        checked_term = self.provided(assertions, as_expr(term))
        self.extents.pop()
        return Reduce(combine, index, extent, checked_term)

    def sweep(self, combine: str, extent: Scalar, term: Callable[[Size], Scalar]) -> Expr:
        index, value, assertions = self.swept(extent, term)
        return self.total(combine, index, extent, value, assertions)

    def loop(self, node: ast.For | ast.While, over: Range | None) -> Exit | None:
        """A short loop is unrolled. Any other must only accumulate, and becomes a reduction for each variable."""
        frame = self.frame
        names = frame.names
        refusal = self.refuse(f"in `compute`, a long or run-time loop can only accumulate\n  hint: {_ACCUMULATING}")
        if over is None or not isinstance(node, ast.For):
            raise refusal
        start, step, extent = self.trips(over)
        if not any(map(is_dynamic, (over.start, over.stop, over.step))) and extent <= _UNROLLED:
            return self.unroll(node, iter(over))
        counter = self.forget_counter(node)
        carried = [name for name in assigned_names(node.body) if name in names and name not in counter]
        before = {name: Var(name, as_expr(names[name]).dtype) for name in carried}

        def iteration(index: Size) -> dict[str, Expr]:
            frame.names = names | before
            self.store(node.target, self.operate(operator.add, start, self.operate(operator.mul, index, step)))
            if self.block(node.body):
                raise refusal
            return {name: self.convert(frame.names[name], var.dtype, f"`{name}`") for name, var in before.items()}

        index, after, assertions = self.swept(extent, iteration)
        frame.names = names
        for name, var in before.items():
            if after[name] is not var:
                if (found := _accumulated(after[name], var)) is None:
                    raise refusal
                total = self.total(found[0], index, extent, found[1], assertions)
                if not set(before.values()).isdisjoint(walk([total])):
                    raise refusal
                names[name] = exprs.op(found[0], cast(names[name], var.dtype), total)
        return None

    def uneven_exit(self) -> Exception:
        return self.refuse("`compute` cannot leave a loop under a run-time condition\n  hint: write a `kernel`")

    def jump(self, how: str, value: object = None) -> Exit:
        if how != "return" or self.frame.depth:
            return Exit(how, value)
        values = value if self.several and isinstance(value, tuple) else (value,)
        if len(values) != len(self.dtypes) or not all(map(is_number, values)):
            wanted = f"{len(self.dtypes)} numbers, one for each output" if self.several else "a number"
            raise self.refuse(f"`compute` must return {wanted}, not {described(value)}")
        return Exit(how, tuple(self.convert(v, dtype, "the output") for v, dtype in zip(values, self.dtypes)))


def trace_formulas(
    method: Method,
    inputs: Sequence[TensorType | None],
    outputs: Sequence[TensorType],
    several: bool,
    parameters: Parameters,
) -> list[Formula]:
    """A formula for each output. They have one shape."""
    shape = outputs[0].shape
    index = symbolic_index(shape)
    tracer = _Tracer(index, shape, tuple(kind.dtype for kind in outputs), several, parameters)
    positions = itertools.count()  # An absent input is no operand.
    tensors = [kind and CheckedTensor(operand(next(positions), kind.shape, kind.dtype), tracer) for kind in inputs]
    values = tracer.call(method.bound, index, *tensors)
    for holds, message in tracer.assertions:
        if isinstance(holds, Const) and not holds.value:
            raise ShapeError(str(message))
    if not isinstance(values, tuple):  # Each path has an assertion that fails.
        values = tuple(Const(0, kind.dtype) for kind in outputs)
    checked_values = [tracer.provided(tracer.assertions, value) for value in values]
    if max(map(depth_of, checked_values)) > _DEEPEST:
        hint = "use a `range` loop or `sum(...)` instead of unrolling, or write a `kernel`"
        raise method.error(f"this formula chains more than {_DEEPEST} operations\n  hint: {hint}")
    return [Formula(index, shape, value, parameters.symbols) for value in checked_values]
