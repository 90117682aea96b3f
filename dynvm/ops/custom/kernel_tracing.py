"""Traces a user's `kernel`, or a shape function that scans data, into a `Program`."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from dynvm.errors import ShapeError
from dynvm.hybrid import gpu, intrinsics
from dynvm.hybrid.evaluator import Exit
from dynvm.hybrid.intrinsics import AtMost, Range
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.hybrid.user import CheckedTensor, UserLowering
from dynvm.hybrid.values import described
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import dtype_of, int64, pointer_to
from dynvm.ir.exprs import Const, Expr, Load, Var, as_expr, cast, var_of, walk
from dynvm.ir.graph import TensorType
from dynvm.ir.messages import Message
from dynvm.ir.sizes import MAX_DIM, Shape, Size, Symbol
from dynvm.ops.custom.code import Parameters
from dynvm.ops.custom.kernels import MOST_THREADS, Program
from dynvm.ops.custom.knowledge import Knowledge
from dynvm.ops.custom.proving import without_proved_checks
from dynvm.ops.custom.shapes import bound_of, counted, has_several, map_result, shapes_in, unfit_size

_MOST_SHARED = 40 << 10  # bytes, which leaves some of a block's 48 KiB for reductions


class Tracer(UserLowering):
    """Lowers one function of a user's. A subclass says what it may return."""

    def __init__(self, parameters: Parameters, checked: bool) -> None:
        super().__init__()
        self.parameters, self.checked = parameters, checked
        self.inputs: list[Var] = []
        self.outputs: dict[Var, TensorType] = {}
        self.element_counts: set[Size] = set()  # of the inputs and outputs
        self.places: dict[Var, str] = {}
        self.refusal = ""
        self.branches = 0  # that are open round the present statement
        self.threads: int | None = None  # in a block of the present "block" loop
        self.shared_bytes = 0
        self.special[intrinsics.output_tensor] = self.output_tensor
        for function in gpu.CALLS:
            self.special[function] = functools.partial(self.on_gpu, function, self.special[function])

    def input(self, kind: TensorType | None) -> KernelTensor | None:
        if kind is None:
            return None
        self.inputs.append(Var("input", pointer_to(kind.dtype)))
        self.element_counts.add(sizes.product(kind.shape))
        return CheckedTensor(buffer(self.inputs[-1], kind.shape, writable=False), self)

    def output(self, kind: TensorType) -> KernelTensor:
        self.outputs[pointer := Var("output", pointer_to(kind.dtype))] = kind
        self.element_counts.add(sizes.product(kind.shape))
        return CheckedTensor(buffer(pointer, kind.shape), self)

    def program(self) -> Program:
        buffers = (*self.inputs, *self.outputs)
        known = Knowledge(self.parameters.symbols, self.parameters.margins, self.inputs)
        body = without_proved_checks(tuple(self.body), known)
        return Program.of(buffers, self.parameters.symbols, body, self.places, self.refusal)

    # Checks

    def require(self, condition: Any, message: Message) -> None:
        if condition is False and not (self.open_loops or self.branches):
            if not any(isinstance(stmt, loops.Return) for stmt in loops.statements(self.body)):
                raise ShapeError(str(self.placed(message)))
        if condition is not True:
            super().require(condition, self.placed(message))

    def access(self, conditions: list[tuple[Any, Message]], element: Callable[[], Any]) -> Any:
        for condition, message in conditions:
            if self.checked or isinstance(condition, Const):  # a check that cannot pass costs nothing
                self.let("checked", exprs.guard(condition, 0, message))
        return element()

    def put(self, owner: Any, key: Any, value: Any, attribute: bool) -> None:
        if isinstance(owner, KernelTensor) and not attribute:
            if isinstance(value, (KernelTensor, tuple)) or value is None:
                raise TypeError(f"an element must be a number, not {described(value)}")
        super().put(owner, key, value, attribute)

    # Memory

    def allocate(self, shape: tuple[Any, ...], dtype: Any, shared: bool = False) -> KernelTensor:
        extents, kinds = self.shape_of(shape, self.element_counts), [kind for _, kind in self.open_loops]
        if shared:
            if "block" not in kinds or not all(isinstance(extent, int) for extent in extents):
                raise self.refuse('shared memory needs a fixed shape, and a `bind("block", ...)` loop round it')
            self.shared_bytes += dtype_of(dtype).numpy.itemsize * int(sizes.product(extents))
            if self.shared_bytes > _MOST_SHARED:
                raise self.refuse(f"a block can share {_MOST_SHARED:,} bytes, but needs {self.shared_bytes:,}")
            if "thread" in kinds:
                raise self.refuse("declare shared memory in the block's loop, before the loop over its threads")
        tensor = super().allocate(extents, dtype, shared)
        self.places[self.body[-1].var] = self.frame.script.place(self.frame.line, True)  # type: ignore[attr-defined]
        return CheckedTensor(tensor, self)

    def output_tensor(self, shape: tuple[Any, ...], dtype: Any) -> KernelTensor:
        raise self.refuse("this operator has a `shape`, so its kernel gets its outputs as arguments")

    def on_gpu(self, function: Any, lower: Callable[..., Any], *args: Any) -> Any:
        name, kinds = function.__name__, [kind for _, kind in self.open_loops]
        if name.startswith("atomic_"):
            if len(args) < 3 or not isinstance(args[0], CheckedTensor):
                raise TypeError(f"`{name}` takes a tensor, an index and a number")
            tensor = args[0].unchecked
            index, conditions = self.limits(tensor, args[1])
            tensor.store(index, 0)  # which refuses an input
            values = (self.convert(value, tensor.dtype, "the tensor") for value in args[2:])
            return self.access(conditions, lambda: lower(tensor, index, *values))
        if "thread" not in kinds or (self.threads or 0) % gpu.WARP:
            raise self.refuse(
                f'`{name}` needs a `bind("thread", n)` loop round it, where n is a multiple of {gpu.WARP}'
            )
        hint = "on any target, threads can exchange values through `shared` from one loop over them to the next"
        problem = f"`{name}` needs a GPU, but the target is the CPU\n  hint: {hint}"
        self.refusal = self.refusal or str(self.refuse(problem))
        return lower(*args)

    # Control flow

    def fork(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        self.branches += 1
        merged = super().fork(condition, then, otherwise)
        self.branches -= 1
        return merged

    def loop(self, node: ast.For | ast.While, over: Range | None) -> Exit | None:
        kinds = [kind for _, kind in self.open_loops]
        if over and over.kind == "block":
            if kinds:
                raise self.refuse("a loop over blocks cannot be inside another loop")
            self.threads, self.shared_bytes = None, 0
        elif over and over.kind == "thread":
            if kinds[:1] != ["block"] or set(kinds[1:]) - {"serial"}:
                raise self.refuse("a loop over threads must be inside one over blocks, with only serial loops between")
            if not isinstance(over.stop, int) or not 0 < over.stop <= MOST_THREADS:
                raise self.refuse(f"a block needs a fixed number of threads, from 1 to {MOST_THREADS}")
            if self.threads not in (None, over.stop):
                raise self.refuse(f"this block has {self.threads} threads in an earlier loop, not {over.stop}")
            self.threads = over.stop
        super().loop(node, over)
        made = next(stmt for stmt in reversed(self.body) if stmt.bodies)
        if isinstance(made, loops.For) and made.kind != "serial" and _updates_one_place(made):
            self.frame.line = node.lineno
            hint = "use `range`, or `atomic_add`"
            raise self.refuse(
                f"the iterations of this loop are not independent: all update one element\n  hint: {hint}"
            )
        return None

    def sweep(self, combine: str, extent: Any, term: Callable[[Size], Any]) -> Any:
        index = Symbol("r", upper=extent - 1 if sizes.is_size(extent) else MAX_DIM)
        self.open_loops.append((self.frame.depth, "serial"))
        body, value = self.capture(lambda: as_expr(term(index)))
        self.open_loops.pop()
        total = self.let("total", exprs.identity(combine, value.dtype), mutable=True)
        plain = all(isinstance(stmt, (loops.Let, loops.Assign, loops.If)) for stmt in loops.statements(body))
        body.append(loops.Assign(total, exprs.op(combine, total, value)))
        self.body.append(loops.For(var_of(index), cast(extent, int64), tuple(body), "vectorize" if plain else "serial"))
        return self.keep("total", total)


def _updates_one_place(loop: loops.For) -> bool:
    """Whether every iteration reads and writes the same element, as `out[0] += x[i]` does."""
    if isinstance(loop.extent, Const) and loop.extent.value <= 1:
        return False
    inner = loops.variables_bound([loop]) | {stmt.var for stmt in loops.outer_assignments(loop.body)}

    def is_fixed(pointer: Expr, index: Expr) -> bool:
        return pointer not in inner and not any(node in inner or isinstance(node, Load) for node in walk([index]))

    def same(a: Expr, b: Expr) -> bool:
        return a is b or (isinstance(a, Const) and isinstance(b, Const) and a.value == b.value)

    stores = [stmt for stmt in loop.body if isinstance(stmt, loops.Store) and is_fixed(stmt.pointer, stmt.index)]
    loads = [(store, node) for store in stores for node in walk([store.value]) if isinstance(node, Load)]
    return any(load.args[0] is store.pointer and same(load.args[1], store.index) for store, load in loads)


class KernelTracer(Tracer):
    """For a kernel that is given its outputs. It returns a count for each of `bounds`, which go to a last output."""

    def run(self, function: Any, inputs: list[TensorType | None], outputs: list[TensorType], bounds: Shape) -> Program:
        tensors, self.bounds = [*map(self.input, inputs), *map(self.output, outputs)], bounds
        self.counts = self.output(TensorType(int64, (len(bounds),))) if bounds else None
        self.call(function, *tensors)
        return self.program()

    def emit_return(self, value: Any) -> None:
        if self.counts:
            for position, (count, bound) in enumerate(zip(counts_in(value, len(self.bounds)), self.bounds)):
                count = self.keep("count", self.integer(count, "a count"))
                self.require(self.below(count, bound + 1), miscounted(count, bound))
                self.body.append(self.counts.store(position, count))
        super().emit_return(None if self.counts else value)


def counts_in(value: Any, wanted: int) -> tuple[Any, ...]:
    counts = () if value is None else value if isinstance(value, tuple) else (value,)
    if len(counts) != wanted:
        problem = f"the kernel must return one count for each `at_most` in the shape: {wanted}, not {len(counts)}"
        raise TypeError(f"{problem}\n  hint: outputs that have one length share one, as in `n = at_most(x.size)`")
    return counts


def miscounted(count: Any, bound: Any) -> Message:
    return Message.of("the kernel reports a count of ", count, ", which is not from 0 to its bound of ", bound)


class MakingTracer(Tracer):
    """For a kernel that makes its outputs with `output_tensor` and returns them."""

    def run(self, function: Any, inputs: list[TensorType | None]) -> Program:
        self.made: list[KernelTensor] = []
        self.returned: Any = None  # the position of the output, or a tuple of them
        self.conditions: list[tuple[Size, Message]] = []  # to check before the outputs are allocated
        self.call(function, *map(self.input, inputs))
        return self.program()

    def output_tensor(self, shape: tuple[Any, ...], dtype: Any) -> KernelTensor:
        if self.open_loops or self.branches:
            raise self.refuse("`output_tensor` cannot be under a loop or a condition that is decided at run time")
        if isinstance(shape, tuple) and not all(self.parameters.decide(self.integer(s, "a size")) for s in shape):
            hint = "define `shape`, which may scan the data or give `at_most`"
            raise self.refuse(f"the shape of an `output_tensor` can depend only on sizes\n  hint: {hint}")
        for size in shape if isinstance(shape, tuple) else self.shape_of(shape):
            self.conditions.append((sizes.less_equal(0, size), self.placed("an axis cannot have a size of ", size)))
        self.made.append(self.output(TensorType(dtype_of(dtype), tuple(size * 1 for size in shape))))
        self.parameters.note_tensor(self.made[-1].shape)
        return self.made[-1]

    def emit_return(self, value: Any) -> None:
        tensors = value if isinstance(value, tuple) else (value,)
        if not tensors or not all(any(tensor is made for made in self.made) for tensor in tensors):
            problem = f"without a `shape`, a kernel must return what `output_tensor` gave it, not {described(value)}"
            raise self.refuse(f"{problem}\n  hint: or define `shape(self, ...)`, and take the outputs as arguments")
        returned = tuple(map(self.made.index, value)) if isinstance(value, tuple) else self.made.index(value)
        if self.returned not in (None, returned):
            raise self.refuse("every `return` must give the same outputs")
        self.returned = returned
        super().emit_return(None)


class ScanTracer(Tracer):
    """For a shape function that reads data. It stores all its sizes in a row, and its reads are always checked."""

    def run(self, function: Any, inputs: list[TensorType | None]) -> Program:
        tensors, self.row_pointer = list(map(self.input, inputs)), Var("sizes", pointer_to(int64))
        self.returns: list[Any] = []
        self.call(function, *tensors)
        if not self.returns:
            raise function.__func__.error("an assertion of this shape function fails for every input", 1)
        self.outputs[self.row_pointer] = TensorType(int64, (len(flattened(self.returns[0])),))
        return self.program()

    def output_tensor(self, shape: tuple[Any, ...], dtype: Any) -> KernelTensor:
        return self.allocate(shape, dtype)

    def emit_return(self, value: Any) -> None:
        result = map_result(_listed(value), lambda size: self.keep("size", self.integer(size, "a size")))
        if self.returns and _form(result) != _form(self.returns[0]):
            raise self.refuse("every `return` must give shapes of the same rank, with `at_most` in the same places")
        self.returns.append(result)
        axes = (axis for shape in shapes_in(result) for axis in range(len(shape)))
        for position, (axis, size) in enumerate(zip(axes, flattened(result))):
            self.require(self.below(size, MAX_DIM + 1), unfit_size(size, axis))
            self.body.append(loops.Store(self.row_pointer, as_expr(position), cast(size, int64)))
        super().emit_return(None)


def _listed(value: Any) -> Any:
    """A shape may be returned as a vector."""
    if isinstance(value, tuple):
        return tuple(map(_listed, value))
    return tuple(value) if isinstance(value, KernelTensor) and value.ndim == 1 and value.dtype is int64 else value


def flattened(result: Any) -> list[Any]:
    return [bound_of(size) for shape in shapes_in(result) for size in shape]


def _form(result: Any) -> Any:
    numbers = {id(each): number for number, each in enumerate(counted(result))}
    shapes = [[numbers[id(s)] if isinstance(s, AtMost) else None for s in shape] for shape in shapes_in(result)]
    return has_several(result), shapes
