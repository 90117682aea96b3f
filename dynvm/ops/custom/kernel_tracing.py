"""Traces a user's `kernel`, or a shape function that scans data, into `KernelCode`."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from dynvm.errors import ShapeError
from dynvm.hybrid import gpu, intrinsics
from dynvm.hybrid.evaluator import Exit
from dynvm.hybrid.intrinsics import Range
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.hybrid.user import CheckedTensor, Conditions, UserLowering, counter_below
from dynvm.hybrid.values import described, is_number
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DTypeLike, dtype_of, int64, pointer_to
from dynvm.ir.exprs import Const, Expr, Integer, Load, Scalar, Var, as_expr, cast, var_of, walk
from dynvm.ir.graph import TensorType
from dynvm.ir.messages import Message
from dynvm.ir.sizes import MAX_DIM, Shape, Size
from dynvm.ops.custom.definitions import Method
from dynvm.ops.custom.knowledge import Knowledge
from dynvm.ops.custom.proving import without_proved_checks
from dynvm.ops.lowered.kernels import MOST_THREADS, KernelCode
from dynvm.ops.lowered.parameters import Parameters
from dynvm.shape_funcs.scanning import ShapeScanner

T = TypeVar("T")
InputTypes: TypeAlias = Sequence[TensorType | None]  # None is an absent input.

_MOST_SHARED = 40 << 10  # bytes, which leaves some of a block's 48 KiB for reductions


class Tracer(UserLowering):
    """Lowers one function of a user's. A subclass says what it may return."""

    def __init__(self, parameters: Parameters, checked: bool) -> None:
        super().__init__()
        self.parameters = parameters
        self.checked = checked
        self.inputs: list[Var] = []
        self.outputs: dict[Var, TensorType] = {}
        self.element_counts: set[Size] = set()  # of the inputs and outputs
        self.places: dict[Var, str] = {}  # the line at which each piece of scratch is allocated
        self.refusal = ""  # why a CPU cannot run the kernel, if it cannot
        self.branches = 0  # that are open round the present statement
        self.threads: int | None = None  # in a block of the present "block" loop
        self.shared_bytes = 0
        self.special[intrinsics.output_tensor] = self.output_tensor
        for function in gpu.CALLS:
            self.special[function] = functools.partial(self.on_gpu, function.__name__, self.special[function])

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

    def code(self) -> KernelCode:
        buffers = (*self.inputs, *self.outputs)
        known = Knowledge(self.parameters.symbols, self.parameters.margins, self.inputs)
        body = without_proved_checks(tuple(self.body), known)
        return KernelCode(buffers, self.parameters.symbols, body, self.places, self.refusal)

    @property
    def open_loop_kinds(self) -> list[str]:
        return [kind for _, kind in self.open_loops]

    # Checks

    def require(self, condition: Scalar, message: Message) -> None:
        if condition is False and not (self.open_loops or self.branches):
            if not any(isinstance(stmt, loops.Return) for stmt in loops.statements(self.body)):
                raise ShapeError(str(self.placed(message)))
        if condition is not True:
            super().require(condition, self.placed(message))

    def access(self, conditions: Conditions, element: Callable[[], T]) -> T:
        for condition, message in conditions:
            if self.checked or isinstance(condition, Const):  # a check that cannot pass costs nothing
                self.let("checked", exprs.guard(condition, 0, message))
        return element()

    def put(self, owner: object, key: object, value: object, attribute: bool) -> None:
        if isinstance(owner, KernelTensor) and not attribute:
            if isinstance(value, (KernelTensor, tuple)) or value is None:
                raise TypeError(f"an element must be a number, not {described(value)}")
        super().put(owner, key, value, attribute)

    # Memory

    def allocate(self, shape: tuple[Integer, ...], dtype: DTypeLike, shared: bool = False) -> KernelTensor:
        extents = self.shape_of(shape, self.element_counts)
        kinds = self.open_loop_kinds
        if shared:
            if "block" not in kinds or not all(isinstance(extent, int) for extent in extents):
                raise self.refuse('shared memory needs a fixed shape, and a `bind("block", ...)` loop round it')
            self.shared_bytes += dtype_of(dtype).numpy.itemsize * int(sizes.product(extents))
            if self.shared_bytes > _MOST_SHARED:
                raise self.refuse(f"a block can share {_MOST_SHARED:,} bytes, but needs {self.shared_bytes:,}")
            if "thread" in kinds:
                raise self.refuse("declare shared memory in the block's loop, before the loop over its threads")
        tensor = super().allocate(extents, dtype, shared)
        allocation = self.body[-1]
        assert isinstance(allocation, loops.Allocate)
        self.places[allocation.var] = self.frame.script.place(self.frame.line, whole_path=True)
        return CheckedTensor(tensor, self)

    def output_tensor(self, shape: tuple[Integer, ...], dtype: DTypeLike) -> KernelTensor:
        raise self.refuse("this operator has a `shape`, so its kernel gets its outputs as arguments")

    def on_gpu(self, name: str, lower: Callable[..., object], *args: object) -> object:
        """A call of one of the functions in `hybrid.gpu`."""
        kinds = self.open_loop_kinds
        if name.startswith("atomic_"):
            if len(args) < 3 or not isinstance(args[0], CheckedTensor):
                raise TypeError(f"`{name}` takes a tensor, an index and a number")
            tensor = args[0].unchecked
            index, conditions = self.limits(tensor, args[1])
            tensor.store(index, 0)  # which refuses an input
            numbers = [value for value in args[2:] if is_number(value)]
            if len(numbers) < len(args[2:]):
                raise TypeError(f"`{name}` takes a tensor, an index and a number")
            values = (self.convert(value, tensor.dtype, "the tensor") for value in numbers)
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

    def fork(self, condition: Scalar, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
        self.branches += 1
        merged = super().fork(condition, then, otherwise)
        self.branches -= 1
        return merged

    def loop(self, node: ast.For | ast.While, over: Range | None) -> Exit | None:
        kinds = self.open_loop_kinds
        if over and over.kind == "block":
            if kinds:
                raise self.refuse("a loop over blocks cannot be inside another loop")
            self.threads = None
            self.shared_bytes = 0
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

    def sweep(self, combine: str, extent: Scalar, term: Callable[[Size], Scalar]) -> Expr:
        index = counter_below("r", extent)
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
    """For a kernel that is given its outputs. It returns a count for each of `bounds`, each in a further output."""

    def run(self, method: Method, inputs: InputTypes, outputs: Sequence[TensorType], bounds: Shape) -> KernelCode:
        tensors = [*map(self.input, inputs), *map(self.output, outputs)]
        self.bounds = bounds
        self.count_outputs = [self.output(TensorType(int64, ())) for _ in bounds]
        self.call(method.bound, *tensors)
        return self.code()

    def emit_return(self, value: object) -> None:
        if not self.bounds:
            return super().emit_return(value)
        for returned, bound, output in zip(counts_in(value, len(self.bounds)), self.bounds, self.count_outputs):
            count = self.keep("count", self.integer(returned, "a count"))
            self.require(self.below(count, bound + 1), miscounted(count, bound))
            self.body.append(output.store((), count))
        super().emit_return(None)


def counts_in(value: object, wanted: int) -> tuple[object, ...]:
    """The counts in what a kernel returns."""
    if isinstance(value, tuple):
        counts = value
    else:
        counts = () if value is None else (value,)
    if len(counts) != wanted:
        problem = f"the kernel must return one count for each `at_most` in the shape: {wanted}, not {len(counts)}"
        raise TypeError(f"{problem}\n  hint: outputs that have one length share one, as in `n = at_most(x.size)`")
    return counts


def miscounted(count: Integer, bound: Size) -> Message:
    return Message.of("the kernel reports a count of ", count, ", which is not from 0 to its bound of ", bound)


class MakingTracer(Tracer):
    """For a kernel that makes its outputs with `output_tensor` and returns them."""

    def run(self, method: Method, inputs: InputTypes) -> KernelCode:
        self.made: list[KernelTensor] = []
        self.returned: int | tuple[int, ...] | None = None  # the position of the output, or a tuple of them
        self.conditions: list[tuple[Size, Message]] = []  # to check before the outputs are allocated
        self.call(method.bound, *map(self.input, inputs))
        return self.code()

    def output_tensor(self, shape: tuple[Integer, ...], dtype: DTypeLike) -> KernelTensor:
        if self.open_loops or self.branches:
            raise self.refuse("`output_tensor` cannot be under a loop or a condition that is decided at run time")
        extents = tuple(map(self._size_before_run, shape)) if isinstance(shape, tuple) else self.shape_of(shape)
        for size in extents:
            self.conditions.append((sizes.less_equal(0, size), self.placed("an axis cannot have a size of ", size)))
        self.made.append(self.output(TensorType(dtype_of(dtype), extents)))
        self.parameters.note_tensor(self.made[-1].shape)
        return self.made[-1]

    def _size_before_run(self, given: object) -> Size:
        size = self.integer(given, "a size")
        if isinstance(size, Expr) or not self.parameters.determine(size):
            hint = "define `shape`, which may scan the data or give `at_most`"
            raise self.refuse(f"the shape of an `output_tensor` can depend only on sizes\n  hint: {hint}")
        return size

    def emit_return(self, value: object) -> None:
        tensors = value if isinstance(value, tuple) else (value,)
        positions = tuple(at for tensor in tensors for at, made in enumerate(self.made) if tensor is made)
        if not tensors or len(positions) < len(tensors):
            problem = f"without a `shape`, a kernel must return what `output_tensor` gave it, not {described(value)}"
            raise self.refuse(f"{problem}\n  hint: or define `shape(self, ...)`, and take the outputs as arguments")
        returned = positions if isinstance(value, tuple) else positions[0]
        if self.returned not in (None, returned):
            raise self.refuse("every `return` must give the same outputs")
        self.returned = returned
        super().emit_return(None)


class ScanTracer(Tracer, ShapeScanner):
    """For a shape function that reads data. Its reads are always checked."""

    def run(self, method: Method, inputs: InputTypes) -> KernelCode:
        self.scan(method.bound, [self.input(kind) for kind in inputs])
        if not self.returns:
            raise method.error("an assertion of this shape function fails for every input")
        self.outputs[self.row_pointer] = TensorType(int64, (self.row_length,))
        return self.code()

    def output_tensor(self, shape: tuple[Integer, ...], dtype: DTypeLike) -> KernelTensor:
        return self.allocate(shape, dtype)

    def is_valid_size(self, size: Size) -> Expr | bool:
        """A user's size may also be too large, which the proofs about its kernel's indices do not allow for."""
        return self.below(size, MAX_DIM + 1)
