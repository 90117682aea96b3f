"""Traces a user's `compute`, which is hybrid script for one element, into a `Formula`.

Fusion moves a formula's reads, so none is trusted: each that is not provably in range happens under its check.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from dynvm.errors import ShapeError
from dynvm.hybrid import gpu, intrinsics
from dynvm.hybrid.evaluator import UNDEFINED, UNREACHABLE, Exit, assigned_names
from dynvm.hybrid.intrinsics import Range
from dynvm.hybrid.tensors import KernelTensor
from dynvm.hybrid.user import CheckedTensor, UserLowering
from dynvm.hybrid.values import described, is_dynamic
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DType, bool_, int64
from dynvm.ir.exprs import Choose, Const, Expr, Op, Var, as_expr, cast, var_of, walk
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import as_index
from dynvm.ir.messages import Message
from dynvm.ir.sizes import MAX_DIM, Shape, Size, Symbol
from dynvm.ops.custom.code import Parameters, fingerprint
from dynvm.ops.custom.formulas import Element, Formula, eager_operands
from dynvm.ops.custom.knowledge import Knowledge
from dynvm.ops.primitive import Access
from dynvm.te.compute import Reduce

_UNROLLED = 32  # the most iterations of a loop that is written out
_DEEPEST = 200  # operations, each on the result of the one before
_ACCUMULATING = "write `total += ...` or `top = max(top, ...)` with terms that do not use those, or write a `kernel`"


def _always_evaluated(root: Expr, but_inside: Container[Expr] = ()) -> list[Expr]:
    """The choices that are made whenever `root` is evaluated."""
    seen, pending = {root: None}, [root]
    for node in pending:
        for arg in () if node in but_inside else eager_operands(node):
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
        is_choice = isinstance(node, Choose) or getattr(node, "name", "") == "select"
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
        self.dtypes, self.several = dtypes, several
        self.known = Knowledge(parameters.symbols, parameters.margins, pure=True)
        # The loops round the present expression, and the conditions and assertions that hold there, outermost first.
        self.path: list[Expr | _Sweep] = [_Sweep(var_of(at), as_expr(extent)) for at, extent in zip(index, shape)]
        self.extents: list[Any] = list(shape)  # of the loops round the present expression
        self.repeats: Size | None = 1
        self.assertions: list[tuple[Expr, Message]] = []
        for function in intrinsics.allocate, intrinsics.output_tensor, gpu.shared, *gpu.CALLS:
            self.special[function] = functools.partial(self.needs_kernel, f"`{function.__name__}`")

    def needs_kernel(self, what: str, *args: Any) -> Any:
        raise self.refuse(f"`compute` gives one element, and cannot use {what}\n  hint: write a `kernel` instead")

    def input(self, position: int, kind: TensorType) -> KernelTensor:
        elements = KernelTensor(kind.shape, kind.dtype, lambda *index: Element(kind, position, index, self.repeats))
        return CheckedTensor(elements, self)

    def keep(self, name: str, value: Any) -> Any:
        return value

    def size(self, value: Any, name: str, lo: int = 0, hi: int = MAX_DIM) -> Size:
        return as_index(value, hi + 1)

    def put(self, owner: Any, key: Any, value: Any, attribute: bool) -> None:
        raise self.refuse("`compute` returns its element, and stores nothing")

    def require(self, condition: Any, message: Message) -> None:
        if condition is not True:
            self.assertions.append((cast(condition, bool_), self.placed(message)))
            self.path.append(cast(condition, bool_))

    def below(self, value: Any, stop: Size) -> Any:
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

    def access(self, conditions: list[tuple[Any, Message]], element: Callable[[], Any]) -> Any:
        return self.provided(conditions, element())

    def row(self, owner: KernelTensor, index: tuple[Any, ...], conditions: list[tuple[Any, Message]]) -> KernelTensor:
        rest = owner[index]
        return KernelTensor(rest.shape, rest.dtype, lambda *at: self.provided(conditions, rest[at]))

    def provided(self, conditions: list[tuple[Any, Message]], value: Expr) -> Expr:
        # A check may be hoisted out of a loop that never runs, and must not fail then.
        empty = (self.operate(operator.le, extent, 0) for extent in self.extents)
        idle = functools.reduce(operator.or_, (as_expr(each) for each in empty if each is not False), as_expr(False))
        for condition, message in reversed(conditions):
            value = Choose(cast(condition, bool_), value, exprs.guard(idle, Const(0, value.dtype), message))
        return value

    def asserting(self, step: Expr | _Sweep, action: Callable[[], Any]) -> tuple[Any, list[tuple[Expr, Message]]]:
        """What `action` gives, under one more condition or in one more loop, and what it asserts."""
        outer = self.assertions, self.path
        self.assertions, self.path = [], [*self.path, step]
        result, inner = action(), self.assertions
        self.assertions, self.path = outer
        return result, inner

    def fork(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        test = cast(condition, bool_)
        (a, first), (b, second) = self.asserting(test, then), self.asserting(~test, otherwise)
        self.assertions += [(Choose(test, holds, as_expr(True)), message) for holds, message in first]
        self.assertions += [(Choose(test, as_expr(True), holds), message) for holds, message in second]

        def merge(a: Any, b: Any) -> Any:
            if a is b or b is UNREACHABLE:
                return a
            if a is UNREACHABLE:
                return b
            if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
                return tuple(map(merge, a, b))
            if not all(is_dynamic(value) or isinstance(value, (int, float)) for value in (a, b)):
                return UNDEFINED
            return _choice(test, *exprs.unify(a, b))

        return merge(a, b)

    def swept(self, extent: Any, body: Callable[[Size], Any]) -> tuple[Symbol, Any, list[tuple[Expr, Message]]]:
        """The counter of a loop, what its body gives, and what that asserts."""
        index, repeats = Symbol("r", upper=extent - 1 if sizes.is_size(extent) else MAX_DIM), self.repeats
        self.repeats = repeats * extent if repeats is not None and sizes.is_size(extent) else None
        self.extents.append(extent)
        value, assertions = self.asserting(_Sweep(var_of(index), cast(extent, int64)), lambda: body(index))
        self.extents.pop()
        self.repeats = repeats
        return index, value, assertions

    def total(self, combine: str, index: Symbol, extent: Any, term: Any, assertions: list[Any]) -> Expr:
        self.extents.append(extent)
        term = self.provided(assertions, as_expr(term))
        self.extents.pop()
        return Reduce(combine, index, extent, term)

    def sweep(self, combine: str, extent: Any, term: Callable[[Size], Any]) -> Any:
        index, value, assertions = self.swept(extent, term)
        return self.total(combine, index, extent, value, assertions)

    def loop(self, node: ast.For | ast.While, over: Range | None) -> Exit | None:
        """A short loop is unrolled. Any other must only accumulate, and becomes a reduction for each variable."""
        frame, names = self.frame, self.frame.names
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

    def jump(self, how: str, value: Any = None) -> Exit:
        if how != "return" or self.frame.depth:
            return Exit(how, value)
        values = value if self.several and isinstance(value, tuple) else (value,)
        if len(values) != len(self.dtypes) or not all(is_dynamic(v) or isinstance(v, (int, float)) for v in values):
            wanted = f"{len(self.dtypes)} numbers, one for each output" if self.several else "a number"
            raise self.refuse(f"`compute` must return {wanted}, not {described(value)}")
        return Exit(how, tuple(self.convert(v, dtype, "the output") for v, dtype in zip(values, self.dtypes)))


def trace_formulas(
    function: Any, inputs: list[TensorType | None], outputs: list[TensorType], several: bool, parameters: Parameters
) -> list[Formula]:
    """A formula for each output. They have one shape."""
    shape, given = outputs[0].shape, [kind for kind in inputs if kind]
    index = tuple(Symbol(f"i{axis}", upper=extent - 1) for axis, extent in enumerate(shape))
    tracer = _Tracer(index, shape, tuple(kind.dtype for kind in outputs), several, parameters)
    tensors = (tracer.input(*pair) for pair in enumerate(given))
    values = tracer.call(function, index, *(kind and next(tensors) for kind in inputs))
    for holds, message in tracer.assertions:
        if isinstance(holds, Const) and not holds.value:
            raise ShapeError(str(message))
    if not isinstance(values, tuple):  # each path has an assertion that fails
        values = tuple(Const(0, kind.dtype) for kind in outputs)
    formulas = []
    for value in values:
        value = tracer.provided(tracer.assertions, value)
        if (depth := _depth(value)) > _DEEPEST:
            hint = "use a `range` loop or `sum(...)` instead of unrolling, or write a `kernel`"
            raise function.error(f"this formula chains more than {_DEEPEST} operations\n  hint: {hint}", 1)
        key = fingerprint(map(var_of, (*parameters.symbols, *index)), (loops.Return(value),))
        reads = [node for node in walk([value]) if isinstance(node, Element)]
        accesses = tuple(
            _access([read for read in reads if read.position == position], kind, index, shape)
            for position, kind in enumerate(given)
        )
        if depth > _DEEPEST // 5:  # fusing a few of these would make one that is too deep
            accesses = (Access.REPEATED,) * len(given)
        formulas.append(Formula(key, accesses, value, index, parameters.symbols))
    return formulas


def _depth(value: Expr) -> int:
    depths: dict[Expr, int] = {}
    for node in walk([value]):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    return depths[value]


def _access(reads: list[Element], kind: TensorType, index: Shape, shape: Shape) -> Access:
    """How a formula reads one input."""
    if kind.shape == shape and all(tuple(at.size for at in read.args) == index for read in reads):
        return Access.ELEMENTWISE
    repeats = [read.repeats for read in reads if read.repeats is not None]
    once = len(repeats) == len(reads) and sizes.provably_le(sizes.product(shape) * sum(repeats), kind.size)
    return Access.ONCE if once else Access.REPEATED
