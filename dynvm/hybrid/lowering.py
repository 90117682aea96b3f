"""Lowers hybrid script to the loop IR.

A name normally stands for the value last assigned to it. While a run-time loop that assigns it is being lowered, it
is a mutable variable instead, and keeps its type.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard, TypeVar

from dynvm.hybrid import gpu, intrinsics
from dynvm.hybrid.costs import cycles
from dynvm.hybrid.evaluator import GONE, ON_SIZES, UNDEFINED, UNREACHABLE, Evaluator, Exit, assigned_names
from dynvm.hybrid.intrinsics import Range
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.hybrid.values import described, is_dynamic, is_integer, is_number
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DType, DTypeLike, bool_, dtype_of, int64, pointer_to
from dynvm.ir.exprs import Choose, Const, Expr, Integer, Load, Op, Scalar, Var, as_expr, cast, var_of, walk
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Symbol

T = TypeVar("T")
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_CONCURRENT = ("parallel", "block", "thread")


def lower_script(kernel: Callable[..., object], *args: object) -> loops.Body:
    """The statements of `kernel` called with `args`: tensors, sizes, and any Python values."""
    lowering = Lowering()
    lowering.call(kernel, *args)
    return tuple(lowering.body)


def _is_cell(value: object) -> TypeGuard[Var]:
    return isinstance(value, Var) and value.mutable


def _writes(stmt: loops.Stmt) -> bool:
    if isinstance(stmt, loops.Let):
        return exprs.is_atomic(stmt.value) or isinstance(stmt.value, loops.Call)
    return isinstance(stmt, loops.Store)


def _to_int(value: Scalar) -> Integer:
    if isinstance(value, Expr):
        return cast(value, int64)
    return value if isinstance(value, sizes.SizeExpr) else int(value)


class Lowering(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.body: list[loops.Stmt] = []
        self.open_loops: list[tuple[int, str]] = []  # for each, the depth of the call that it is in, and its kind
        self.final_statements: set[ast.stmt] = set()  # of vectorized loops
        self.special |= {intrinsics.allocate: self.allocate, intrinsics.prefetch: self.prefetch}
        self.special[intrinsics.prepare_store] = self.prepare_store
        self.special[intrinsics.thread_count] = self.thread_count
        self.special[intrinsics.call] = functools.partial(self.let, "called")
        self.special[gpu.shared] = functools.partial(self.allocate, shared=True)
        for function in gpu.CALLS:
            self.special[function] = lambda *args, function=function: self.let("got", function.lowered(*args))
        self.special[intrinsics.cast] = lambda value, dtype: cast(value, dtype_of(dtype))
        self.special[int] = _to_int
        for function in (*sizes.FUNCTIONS.values(), sizes.broadcastable):
            self.special[function] = functools.partial(self.on_sizes, function)

    def capture(self, action: Callable[[], T]) -> tuple[list[loops.Stmt], T]:
        """What `action` emits, and what it gives."""
        outer, self.body = self.body, []
        result = action()
        inner, self.body = self.body, outer
        return inner, result

    def let(self, name: str, value: Expr, mutable: bool = False) -> Var:
        var = Var(name, value.dtype, mutable)
        self.body.append(loops.Let(var, value))
        return var

    def convert(self, value: Scalar, dtype: DType, what: str) -> Expr:
        """`value` as a `dtype`, where that loses nothing that the author did not ask to lose."""
        literal = isinstance(value, int) or (isinstance(value, float) and dtype.is_float)
        if not literal and exprs.unify(value, Var("", dtype))[0].dtype is not dtype:
            raise TypeError(f"{what} is {dtype} but is given {as_expr(value).dtype}: cast it")
        return cast(value, dtype)

    # Values

    def compute(self, operation: Callable[..., Any], *operands: Any) -> Any:
        if operation in ON_SIZES and all(map(sizes.is_size, operands)):
            size = ON_SIZES[operation](*operands)
            if operation not in _COMPARISONS:
                return size
            if isinstance(size, int):
                return bool(size)
        first, last = operands[0], operands[-1]
        if operation is operator.ne and isinstance(first, Expr) and isinstance(last, int) and last == 0:
            result = cast(first, bool_)
        elif operation in (min, max, abs):
            result = exprs.op(operation.__name__, *operands)
        else:
            result = operation(*(as_expr(operand) if is_dynamic(operand) else operand for operand in operands))
        return result.value if isinstance(result, Const) and result.dtype is bool_ else result

    def keep(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple) and type(value) is tuple:
            return tuple(self.keep(name, item) for item in value)
        settled = not isinstance(value, Expr) or (isinstance(value, (Const, Var)) and not _is_cell(value))
        return value if settled else self.let(name, value)

    def in_order(self, parts: Iterable[Callable[[], object]]) -> list[Any]:
        # A load happens with the statement that uses it, which is too late if a later part's helper stores.
        marked = [(part(), len(self.body)) for part in parts]
        values = []
        for value, mark in reversed(marked):
            if mark < len(self.body) and any(map(_writes, loops.statements(self.body[mark:]))):
                self.body[mark:mark], value = self.capture(functools.partial(self.keep, "operand", value))
            values.append(value)
        return values[::-1]

    def assign(self, name: str, value: Any) -> None:
        cell = self.frame.names.get(name)
        if _is_cell(cell):
            self.body.append(loops.Assign(cell, self.convert(value, cell.dtype, f"`{name}`")))
        else:
            super().assign(name, value)

    def get(self, owner: Any, key: Any, attribute: bool) -> Any:
        indices = len(key) if isinstance(key, tuple) else 1
        if isinstance(owner, KernelTensor) and not attribute and indices < owner.ndim:
            # The view outlives this statement, so it must not see later changes to what its index reads.
            key = self.keep("index", key)
        return super().get(owner, key, attribute)

    def put(self, owner: Any, key: Any, value: Any, attribute: bool) -> None:
        if attribute or not isinstance(owner, KernelTensor):
            return super().put(owner, key, value, attribute)
        self.body.append(owner.store(key, self.convert(value, owner.dtype, "the tensor")))

    def allocate(self, shape: tuple[Integer, ...], dtype: DTypeLike, shared: bool = False) -> KernelTensor:
        extents = tuple(self.size(extent, "extent") for extent in shape)
        pointer = Var("scratch", pointer_to(dtype_of(dtype)))
        self.body.append(loops.Allocate(pointer, cast(sizes.product(extents), int64), shared))
        return buffer(pointer, extents)

    def prefetch(self, tensor: KernelTensor, *index: Integer) -> None:
        element = tensor[index]
        # An element may be stored narrower than it is read.
        while isinstance(element, exprs.Op) and all(isinstance(arg, exprs.Const) for arg in element.args[1:]):
            element = element.args[0]
        if isinstance(element, Load):
            self.body.append(loops.Prefetch(element.args[0] + element.args[1]))

    def prepare_store(self, tensor: KernelTensor, *index: Integer) -> None:
        if isinstance(store := tensor.store(index, 0), loops.Store):
            places = [(store.pointer, store.index), *(node.args for node in walk([store.value]) if type(node) is Load)]
            self.body += [loops.Prefetch(pointer + at) for pointer, at in places if at.size is not None]

    def thread_count(self) -> sizes.Size:
        return self.size(exprs.ExternCall("primitive.thread_count", int64, ()), "threads", lo=1)

    def on_sizes(self, function: Callable[..., sizes.Size], *args: Integer) -> sizes.Size:
        """Shape functions that scan data give these functions integers that they have read."""
        return function(*(self.size(arg, "size", int64.lowest, int64.highest) for arg in args))

    @staticmethod
    def integer(value: object, what: str) -> Integer:
        """`value` in int64, where the distance to another cannot wrap."""
        if not is_integer(value):
            raise TypeError(f"{what} must be an integer, not {described(value)}")
        return _to_int(value)

    def size(self, value: Scalar, name: str, lo: int = 0, hi: int = sizes.MAX_DIM) -> sizes.Size:
        """The present value of an integer, as a size."""
        if sizes.is_size(value):
            return value
        symbol = Symbol(name, lo, hi)
        self.body.append(loops.Let(var_of(symbol), self.convert(value, int64, "a size")))
        return symbol

    # Control flow

    def require(self, condition: Scalar, message: Message) -> None:
        self.let("checked", exprs.guard(condition, 0, message))

    def fork(self, condition: Scalar, then: Callable[[], object], otherwise: Callable[[], object]) -> Any:
        first, a = self.capture(then)
        second, b = self.capture(otherwise)
        test = cast(condition, bool_)
        straight = not first and not second  # Without statements, the paths merge into an expression.

        def merge(a: Any, b: Any) -> Any:
            if a is b:
                return a
            if a is UNDEFINED or b is UNDEFINED:
                return UNDEFINED
            live = [(body, value) for body, value in ((first, a), (second, b)) if value is not UNREACHABLE]
            values = [value for _, value in live]
            if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
                sides = [side if side is not UNREACHABLE else (side,) * len(values[0]) for side in (a, b)]
                return tuple(map(merge, *sides))
            if len(live) == 1 and (not is_dynamic(values[0]) or self._is_visible(values[0], live[0][0])):
                return values[0]
            if not all(map(is_number, values)):
                return UNDEFINED
            typed = exprs.unify(*values)
            if straight:
                lazy = any(not isinstance(part, (Const, Var, Op)) for part in walk(typed))
                return Choose(test, *typed) if lazy else exprs.select(test, *typed)
            cell = self.let("chosen", Const(0, typed[0].dtype), mutable=True)
            for (body, _), value in zip(live, typed):
                body.append(loops.Assign(cell, value))
            frozen.append(loops.Let(Var("chosen", cell.dtype), cell))
            return frozen[-1].var

        frozen: list[loops.Let] = []
        if straight and isinstance(a, tuple):
            test = self.keep("condition", test)  # the merged values may outlive this statement
        merged = merge(a, b)
        if not straight:
            self.body += [loops.If(test, tuple(first), tuple(second)), *frozen]
        return merged

    def decided(self, node: ast.If, body: list[ast.stmt]) -> Exit | None:
        if node not in self.final_statements:
            return self.block(body)
        # A final `if` promises that its body runs in order, so the back end must still see one.
        emitted, ending = self.capture(lambda: self.block(body))
        if emitted:
            self.body.append(loops.If(as_expr(True), tuple(emitted)))
        return ending

    @staticmethod
    def _is_visible(value: Scalar, body: list[loops.Stmt]) -> bool:
        return loops.variables_bound(body).isdisjoint(walk([as_expr(value)]))

    def jump(self, how: str, value: Any = None) -> Exit:
        if how != "return":
            if (kind := self.open_loops[-1][1]) != "serial":
                raise self.refuse(f"a `{kind}` loop has no `{how}`: put the rest of its body under an `if`")
            self.body.append(loops.Break() if how == "break" else loops.Continue())
        elif self.frame.depth == 0:
            for _, kind in self.open_loops:
                if kind in _CONCURRENT:
                    raise self.refuse(f"a kernel cannot return from inside a `{kind}` loop")
            self.emit_return(value)
        elif any(depth == self.frame.depth for depth, _ in self.open_loops):
            raise self.refuse("a helper cannot return from inside a loop: set a variable and `break`")
        else:
            return Exit(how, self.keep("result", value))
        return GONE

    def emit_return(self, value: object) -> None:
        if value is not None:
            raise self.refuse("a kernel writes its outputs and returns nothing")
        self.body.append(loops.Return())

    def loop(self, node: ast.For | ast.While, over: Range | None) -> Exit | None:
        frame = self.frame
        names = frame.names
        counter = self.forget_counter(node)
        changed = [name for name in assigned_names(node.body) if name not in counter]
        if over:
            start, step, extent = self.trips(over)
            cost = None if over.cost is None else cast(over.cost, int64)
        if over and over.kind in _CONCURRENT and (shared := [name for name in changed if name in names]):
            raise self.refuse(f"a {over.kind} loop cannot assign `{shared[0]}`, which is defined outside it")
        carried = [name for name in changed if name in names and not _is_cell(names[name])]
        for name in carried:
            if not is_number(names[name]):
                raise self.refuse(f"`{name}` is assigned in a loop, so it must be a number")
            names[name] = self.let(name, as_expr(names[name]), mutable=True)
        unrolling = frame.unrolling
        frame.names = dict(names)
        frame.unrolling = False
        self.open_loops.append((frame.depth, over.kind if over else "serial"))
        if over and isinstance(node, ast.For):
            if over.kind == "vectorize":
                self.final_statements.add(node.body[-1])
            index = Symbol("".join(counter), upper=extent - 1 if sizes.is_size(extent) else sizes.MAX_DIM)

            def iteration() -> None:
                self.store(node.target, self.operate(operator.add, start, self.operate(operator.mul, index, step)))
                self.block(node.body)

            body = tuple(self.capture(iteration)[0])
            if cost is None and over.kind == "parallel":
                cost = cycles(body, loops.variables_bound(body) | {var_of(index)})
            self.body.append(loops.For(var_of(index), cast(extent, int64), body, over.kind, cost))
        else:
            assert isinstance(node, ast.While)
            leave = ast.If(node.test, [], [ast.copy_location(ast.Break(), node)])
            body = tuple(self.capture(lambda: self.block([ast.copy_location(leave, node), *node.body]))[0])
            self.body.append(loops.Forever(body))
        self.open_loops.pop()
        frame.names = names
        frame.unrolling = unrolling
        for name in carried:
            names[name] = self.keep(name, names[name])
        return None

    def trips(self, over: Range) -> tuple[Any, Any, Any]:
        """The start and step of a loop, and its number of iterations, which may be negative."""
        limits = over.start, over.stop, over.step
        start, stop, step = self.keep("limit", tuple(self.integer(limit, "the limit of a range") for limit in limits))
        if isinstance(step, int) and step == 0:
            raise self.refuse("the step of a range cannot be 0")
        span = self.operate(operator.sub, stop, start)
        if isinstance(step, int) and step == 1:
            return start, step, span
        if sizes.is_size(span) and sizes.is_size(step) and sizes.provably_le(0, step):
            return start, step, sizes.ceildiv(span, step)
        backwards = self.operate(operator.floordiv, self.operate(operator.neg, span), step)
        return start, step, self.operate(operator.neg, backwards)
