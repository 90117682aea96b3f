"""Builds graph IR, typing each node as it is added.

Small integer tensors whose contents are sizes are computed on the spot, by the operators' own formulas, so a
model's shape arithmetic leaves no kernels. Nodes go to the builder that is `active`.

An operator that computes on a narrow dtype is built on the wide one, between conversions. Within one node of the
user's model, the next operator takes the wide result, so that only what the node gives is rounded. With `Halves`, so
do later nodes, and a rounding that nothing needs is dead code.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, overload

import attrs
import numpy as np

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.tensors import buffer
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float32, int64, pointer_to, string, uint64
from dynvm.ir.exprs import Var
from dynvm.ir.facts import Facts
from dynvm.ir.graph import (
    Array,
    Block,
    Check,
    Constant,
    Define,
    Draw,
    Node,
    Operator,
    Read,
    TensorType,
    Type,
    Value,
    attributes_of,
    map_sizes,
    sizes_in,
)
from dynvm.ir.indexing import NotSymbolicError
from dynvm.ir.messages import Message
from dynvm.ir.objects import innermost
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.ops.folding import Folded, Unwrapped, fixed_shape, fold, unwrapped
from dynvm.ops.narrow import Conversion, Decode, Encode
from dynvm.ops.primitive import FormulaOp, Primitive
from dynvm.ops.sources import Reshape, ScanShape, Sizes
from dynvm.shape_funcs.results import Extent, OutputShapes
from dynvm.shape_funcs.scanning import ShapeScanner
from dynvm.shape_funcs.symbolic import NeedsDataError, Operand, evaluate
from dynvm.system import cache

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

T = TypeVar("T")

# The most elements in a tensor that is held in registers. NumPy allows 64 axes, so any shape fits.
MOST_ELEMENTS = 64
_HEAVIEST = 4000  # a size that weighs more gets a symbol, or chains of operators would make it grow without bound
_MISSING = object()
ONLY_LABELS = "\n  hint: strings can be compared, mapped and moved, but nothing looks inside one or orders them"
_active: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


def current() -> Builder:
    return _active.get()


def active_builder() -> Builder | None:
    return _active.get(None)


@attrs.frozen(eq=False)
class Tensor:
    """A value of the graph that is being built, and the operator that gave it, if any.

    `if_unwrapped` are the elements as sizes, for integers that a kernel computes only because some may wrap.
    """

    value: Value
    op: Operator | None = None
    inputs: tuple[Tensor, ...] = ()
    if_unwrapped: tuple[Folded, ...] | None = None

    @property
    def dtype(self) -> DType:
        return innermost(self.value.type).dtype

    @property
    def _type(self) -> TensorType:
        if not isinstance(self.value.type, TensorType):
            raise ModelError("expected a tensor, but found a sequence or an optional")
        return self.value.type

    @property
    def shape(self) -> Shape:
        return current().facts.simplify_shape(self._type.shape)

    @property
    def ndim(self) -> int:
        return self._type.ndim

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def data(self) -> np.ndarray | None:
        """The contents, if they are constant."""
        return self.op.array.data if isinstance(self.op, Constant) else None

    @property
    def holds_sizes(self) -> bool:
        """Whether the elements are known as sizes, without reading them from memory."""
        small = self.data is not None and self.data.size <= MOST_ELEMENTS and not self.dtype.is_float
        return (small and not self.dtype.is_narrow and self.dtype is not string) or isinstance(self.op, Sizes)

    @property
    def known(self) -> Shape | None:
        """The elements, if it `holds_sizes`."""
        if isinstance(self.op, Sizes):
            return current().facts.simplify_shape(self.op.values)
        return tuple(map(int, self.data.flat)) if self.data is not None and self.holds_sizes else None

    @property
    def folded(self) -> tuple[Folded, ...] | None:
        """The elements, if a shape can use them without reading them from memory."""
        if self.if_unwrapped is None:
            return self.known
        simplify = current().facts.simplify
        return tuple(
            x._replace(size=simplify(x.size)) if isinstance(x, Unwrapped) else simplify(x) for x in self.if_unwrapped
        )


Outputs: TypeAlias = Tensor | tuple[Tensor, ...]


class SeveralOutputs(Protocol):
    """An operator whose `dtype` gives a tuple, so that applying it gives one too."""

    @property
    def dtype(self) -> Callable[..., tuple[DType, ...]]: ...


@attrs.frozen
class Halves:
    """For a model whose 16-bit floats stay in float32 from node to node. All its builders share one."""

    unrounded: dict[Value, Tensor] = attrs.Factory(dict)
    declared: dict[str, DType] = attrs.Factory(dict)  # by origin, the dtype of each node's first output

    def declare(self, origin: str, dtype: DType) -> None:
        """Nodes may share a name, and then none may be taken for narrower than it is."""
        if self.declared.setdefault(origin, dtype) is not dtype:
            self.declared[origin] = float32


class UndecidedError(Exception):
    """What to build depends on `condition`: build both ways, each in a branch that knows it."""

    def __init__(self, condition: Size) -> None:
        self.condition = condition


class Builder:
    """One block. It sees what its `parent` built before it was made."""

    def __init__(self, parent: Builder | None = None, halves: Halves | None = None) -> None:
        self.parent = parent
        self.halves: Halves | None = parent.halves if parent else halves
        self.nodes: list[Node] = []
        self.facts: Facts = Facts(parent.facts if parent else None)
        self.origin: str = parent.origin if parent else ""
        # The type of each entry follows from its key, which only the callers of `once` know.
        self._built: ChainMap[Hashable, Any] = parent._built.new_child() if parent else ChainMap()
        self._unrounded: dict[Value, Tensor] = {}  # for the narrow values that the current node has computed

    @contextlib.contextmanager
    def active(self, origin: str = "") -> Iterator[Builder]:
        self.origin = origin
        token = _active.set(self)
        self._unrounded = {}
        try:
            yield self
        finally:
            _active.reset(token)

    def branch(self, condition: Size) -> Builder:
        """A builder for a block that runs only if `condition` holds."""
        inner = Builder(self)
        inner.learn(condition)
        return inner

    def adopt(self, inner: Builder) -> None:
        """Continue with a branch that has turned out to be the only one."""
        self.nodes += inner.nodes
        self.facts = inner.facts
        self._built.update(inner._built.maps[0])

    def block(self, results: list[Tensor], params: tuple[Value, ...] = (), defines: tuple[Symbol, ...] = ()) -> Block:
        return Block(params, tuple(self.nodes), tuple(result.value for result in results), defines)

    def add(
        self,
        op: Operator,
        inputs: Sequence[Tensor],
        types: Iterable[Type],
        defines: Iterable[Symbol] = (),
        blocks: Iterable[Block] = (),
    ) -> tuple[Tensor, ...]:
        """Append a node as it is given."""
        outputs = tuple(Value(kind, op.title) for kind in types)
        self.nodes.append(Node(op, tuple(x.value for x in inputs), outputs, tuple(defines), tuple(blocks), self.origin))
        return tuple(Tensor(output, op, tuple(inputs)) for output in outputs)

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gives, unless it was already built under this key."""
        # Keys are slow to hash, and `ChainMap` would do so three times.
        for built in self._built.maps:
            if (found := built.get(key, _MISSING)) is not _MISSING:
                return found
        self._built[key] = result = build()
        return result

    # Conditions

    def learn(self, condition: Size) -> None:
        self.facts.assume(condition)
        if not isinstance(left := self.facts.simplify(condition), int):
            self._built[left] = True
            self._built[1 - left] = False

    def truth(self, condition: Size) -> bool | None:
        condition = self.facts.simplify(condition)
        return bool(condition) if isinstance(condition, int) else self._built.get(condition)

    def decide(self, condition: Size) -> bool:
        if (known := self.truth(condition)) is None:
            raise UndecidedError(self.facts.simplify(condition))
        return known

    def require(self, condition: Size, *message: object) -> None:
        """Fail now if `condition` cannot hold, or else at run time if it does not."""
        if (known := self.truth(condition)) is not True:
            text = Message.of(*message).map(self.facts.simplify)
            if known is False:
                raise ShapeError(str(text))
            self.add(Check(self.facts.simplify(condition), text), (), ())
            self.learn(condition)

    # Sizes

    def constant(self, array: Array) -> Tensor:
        return self.once(Constant(array), lambda: self.add(Constant(array), (), [array.type])[0])

    def compact(self, size: Size) -> Size:
        """`size` simplified, or a symbol for it if it has grown unwieldy."""
        size = self.facts.simplify(size)
        if sizes.weight(size) <= _HEAVIEST:
            return size
        return self.facts.simplify(self.once(Define(size), lambda: self.define(size)))

    def define(self, size: Size) -> Symbol:
        symbol = Symbol("size", *sizes.bounds(size))
        self.add(Define(size), (), (), [symbol])
        return symbol

    def from_sizes(self, values: Shape, shape: tuple[int, ...], dtype: DType = int64) -> Tensor:
        values = tuple(map(self.compact, values))
        if all(isinstance(value, int) for value in values):
            return self.constant(Array(np.array(values, dtype.numpy).reshape(shape)))
        if dtype.is_narrow:
            return self.narrow(self.from_sizes(values, shape, dtype.wide), dtype)
        op = Sizes(values, shape, dtype)
        return self.once(op, lambda: self.add(op, (), [TensorType(dtype, shape)])[0])

    def elements(self, x: Tensor) -> Shape:
        """The elements of a small integer tensor as sizes, read at run time if need be. They saturate."""
        if x.dtype.is_float or x.dtype.is_narrow or x.dtype is string:
            raise ShapeError(f"sizes and indices must be integers, not {x.dtype}")
        if x.data is not None:
            return tuple(max(-sizes.MAX_VALUE, min(int(element), sizes.MAX_VALUE)) for element in x.data.flat)
        if (folded := x.folded) is not None:
            for check in (check for element in folded for check in unwrapped(element).checks):
                self.require(check.condition, check.message)
            return self.facts.simplify_shape(tuple(unwrapped(element).size for element in folded))
        count = x.size
        if not isinstance(count, int) or count > MOST_ELEMENTS:
            raise UnsupportedError(f"a list of sizes or axes needs a fixed length up to {MOST_ELEMENTS}, not {count}")

        def read() -> Shape:
            lo = max(x.dtype.lowest, -sizes.MAX_VALUE)
            hi = min(x.dtype.highest, sizes.MAX_VALUE)
            symbols = tuple(Symbol(x.value.name or "read", lo, hi) for _ in range(count))
            fixed = x if x.value.size == count else self.apply(Reshape(x.shape), x)
            self.add(Read(), [fixed], (), symbols)
            return symbols

        elements = list(self.once((Read, x.value), read))
        if x.ndim == 1 and isinstance(x.op, Primitive) and x.op.joins_inputs:
            # What is known of a part stays known, as are the batch and the channels among the sizes of a resize.
            start: Size = 0
            for part in x.inputs:
                if isinstance(start, int) and part.known is not None:
                    elements[start : start + len(part.known)] = self.elements(part)
                start += part.size
        return self.facts.simplify_shape(tuple(elements))

    def infer(self, function: Callable[..., T], *args: Hashable) -> T:
        """What a script gives for sizes and shapes. Its assertions become checks. Equal layers ask only once."""
        return map_sizes(self.once((function, *args), lambda: self._evaluate(function, *args)), self.compact)

    def _evaluate(self, function: Callable[..., T], *args: object) -> T:
        result, checks = evaluate(function, *args)
        for condition, message in checks:
            self.require(condition, message)
        return map_sizes(result, self.compact)

    # Operators

    @overload
    def apply(self, op: SeveralOutputs, *inputs: Tensor) -> tuple[Tensor, ...]: ...
    @overload
    def apply(self, op: Primitive, *inputs: Tensor) -> Tensor: ...
    def apply(self, op: Primitive | SeveralOutputs, *inputs: Tensor) -> Outputs:
        """The output of `op`, or a tuple if it has several. An equal node is built only once."""
        assert isinstance(op, Primitive)
        op = map_sizes(op, self.facts.simplify)
        if not op.takes_strings and any(x.dtype is string for x in inputs):
            raise UnsupportedError(f"{op.title} cannot take strings{ONLY_LABELS}")
        dtypes = op.dtype(*inputs)
        results = dtypes if isinstance(dtypes, tuple) else (dtypes,)
        if string in results and not op.takes_strings:
            raise UnsupportedError(f"{op.title} cannot give strings{ONLY_LABELS}")
        if not op.takes_narrow and any(dtype.is_narrow for dtype in (*results, *(x.dtype for x in inputs))):
            wide = self._apply_wide(op, inputs)
            return tuple(map(self.narrow, wide, results)) if isinstance(wide, tuple) else self.narrow(wide, results[0])
        output = self.once((op, *(x.value for x in inputs)), lambda: self._apply(op, inputs, dtypes))
        if not isinstance(op, Conversion) and any(map(self.unrounded, inputs)):
            # Both forms are moved, so that a narrow cache that only grows and leaves the model is never converted.
            wide = self._apply_wide(op, inputs)
            assert isinstance(output, Tensor) and isinstance(wide, Tensor)
            self._unrounded_of(output.dtype)[output.value] = wide
        return output

    def _apply_wide(self, op: Primitive, inputs: tuple[Tensor, ...]) -> Outputs:
        """As `apply`, with the wide form of each dtype among the inputs and the attributes."""
        op = type(op)(*(each.wide if isinstance(each, DType) else each for each in attributes_of(op).values()))
        return self.apply(op, *map(self.widen, inputs))

    def _unrounded_of(self, dtype: DType) -> dict[Value, Tensor]:
        return self.halves.unrounded if self.halves and dtype.is_half else self._unrounded

    def unrounded(self, x: Tensor) -> Tensor | None:
        """The wide result that operators take in place of `x`, if there is one."""
        return self._unrounded_of(x.dtype).get(x.value) if isinstance(x.value.type, TensorType) else None

    def settle(self, x: Tensor) -> Tensor:
        """`x`, which `narrow` has just given, with its rounding kept for all that follows."""
        del self._unrounded_of(x.dtype)[x.value]
        return x

    def widen(self, x: Tensor) -> Tensor:
        """`x` in the dtype that operators compute in."""
        if not x.dtype.is_narrow:
            return x
        if x.data is not None and x.data.size <= MOST_ELEMENTS:  # shape functions may need the contents
            return self.constant(Array(x.data.astype(x.dtype.wide.numpy)))
        return self.unrounded(x) or self.apply(Decode(x.dtype), x)

    def narrow(self, x: Tensor, dtype: DType, exact: Tensor | None = None) -> Tensor:
        """`x`, which is of `dtype.wide`, as a step towards a result of `dtype`. That is `exact` or `x`, rounded."""
        if not dtype.is_narrow:
            return x
        # Not shared with an equal one of an earlier node, whose rounding must stay.
        (rounded,) = self.add(Encode(dtype), [exact or x], [TensorType(dtype, x.shape)])
        self._unrounded_of(dtype)[rounded.value] = x
        return rounded

    def _apply(self, op: Primitive, inputs: tuple[Tensor, ...], dtypes: DType | tuple[DType, ...]) -> Outputs:
        try:
            shapes = self._shapes(op, inputs, several=isinstance(dtypes, tuple))
        except NeedsDataError:
            shapes = self._scanned_shapes(op, inputs).shapes
        counts: dict[AtMost, Symbol] = {}

        def size(given: Extent) -> Size:
            if not isinstance(given, AtMost):
                return given * 1  # This turns a bool into an integer.
            return counts.setdefault(given, Symbol(op.title, upper=self.facts.simplify(given.bound)))

        each_dtype = dtypes if isinstance(dtypes, tuple) else (dtypes,)
        types = [TensorType(dtype, tuple(map(size, shape))) for dtype, shape in zip(each_dtype, shapes, strict=True)]
        if isinstance(dtypes, tuple):
            return self.add(op, inputs, types, counts.values())
        (out,) = types
        folded = self._fold(op, inputs, out)
        if folded is not None:
            exact = tuple(element for element in folded if not isinstance(element, Unwrapped))
            if len(exact) == len(folded):
                return self.from_sizes(exact, fixed_shape(out), out.dtype)
        (output,) = self.add(op, inputs, types, counts.values())
        return attrs.evolve(output, if_unwrapped=folded)

    def _scanned_shapes(self, op: Primitive, inputs: tuple[Tensor, ...]) -> OutputShapes:
        """The scan is lowered here only to learn the form of its result. Its kernel is lowered again after fusion."""
        types = tuple(TensorType(x.dtype.wide, x.shape) for x in inputs)
        scanner = ShapeScanner()
        scanner.scan(op.shape, [buffer(Var("operand", pointer_to(kind.dtype)), kind.shape) for kind in types])
        row = self.apply(ScanShape(op, scanner.row_length), *inputs)
        known = {symbol: symbol for symbol in sizes.symbols_of(sizes_in((op, types)))}
        return self.read_scanned_shapes(op.title, row, scanner, known)

    def read_scanned_shapes(
        self, title: str, row: Tensor, scanner: ShapeScanner, known: Mapping[Symbol, Size]
    ) -> OutputShapes:
        """The shapes that the kernel of `scanner` has left in `row`. `known` is as `ShapeScanner.shapes` takes it."""

        def read() -> tuple[Symbol, ...]:
            symbols = tuple(Symbol(title) for _ in range(scanner.row_length))
            if symbols:
                self.add(Read(), [row], (), symbols)
            return symbols

        return scanner.shapes(self.once((ShapeScanner, row.value), read), known).map(self.compact)

    def _shapes(self, op: Primitive, inputs: tuple[Tensor, ...], several: bool) -> tuple[tuple[Extent, ...], ...]:
        """Each output's shape. Unless the shape function reads elements, it holds for all inputs of these types."""
        key = (type(op), op, *((x.shape, x.dtype) for x in inputs))
        read: list[Tensor] = []

        def contents(x: Tensor) -> Shape:
            read.append(x)
            return self._contents(x)

        if key in self._built:
            return map_sizes(self._built[key], self.compact)
        operands = (Operand(x.shape, x.dtype, functools.partial(contents, x)) for x in inputs)
        result = self._evaluate(op.shape, *operands)
        shapes = result if several else (result,)
        if not read:
            self._built[key] = shapes
        return shapes

    def _contents(self, x: Tensor) -> Shape:
        """The elements for a shape function. Those of a small constant may be floats."""
        if x.dtype.is_float and x.data is not None and x.data.size <= MOST_ELEMENTS:
            return tuple(x.data.ravel().tolist())
        if x.dtype.is_float or not isinstance(x.size, int) or x.size > MOST_ELEMENTS:
            raise NeedsDataError
        return self.elements(x)

    def _fold(self, op: Primitive, inputs: tuple[Tensor, ...], out: TensorType) -> tuple[Folded, ...] | None:
        """The output's elements as sizes, if the inputs are sizes and the formula is arithmetic."""
        if not isinstance(op, FormulaOp) or out.dtype.is_float or out.dtype.is_narrow or out.dtype in (uint64, string):
            return None
        if not all(isinstance(size, int) for size in out.shape) or out.size > MOST_ELEMENTS:
            return None
        operands = []
        for x in inputs:
            if (elements := x.folded) is None or x.dtype is uint64:
                return None
            operands.append((x.value.tensor_type, elements))
        try:
            results, checks = fold(op, out, operands, self.truth)
        except NotSymbolicError:
            return None
        for check in checks:
            self.require(check.condition, check.message)
        return tuple(x._replace(size=self.compact(x.size)) if isinstance(x, Unwrapped) else x for x in results)


def constant(value: ArrayLike, dtype: DType | None = None) -> Tensor:
    if dtype is string and isinstance(value, int | float) and value:  # Zero is the empty string, as in padding.
        raise UnsupportedError(f"the operator needs the number {value!r}, but has strings{ONLY_LABELS}")
    return current().constant(Array(np.array(value, dtype.numpy if dtype else None)))


def scalar(value: Size, dtype: DType = int64) -> Tensor:
    """A size as a tensor of rank 0."""
    return current().from_sizes((value,), (), dtype)


def random_key(seed: float | None) -> Tensor:
    """An int64 of rank 0 that is new each time that it is computed."""
    key = Symbol("key", upper=sizes.MAX_VALUE)
    current().add(Draw(seed is not None), (), (), [key])
    return scalar(key + int(cache.digest(repr(seed))[:15], 16))


@overload
def apply(op: SeveralOutputs, *inputs: Tensor) -> tuple[Tensor, ...]: ...
@overload
def apply(op: Primitive, *inputs: Tensor) -> Tensor: ...
def apply(op: Primitive | SeveralOutputs, *inputs: Tensor) -> Outputs:
    return current().apply(op, *inputs)


def require(condition: Size, *message: object) -> None:
    current().require(condition, *message)


def condition_of(x: Tensor) -> Size:
    """Whether a tensor of one element is true."""
    return sizes.truth(only_element(x))


def only_element(x: Tensor) -> Size:
    require(sizes.equal(x.size, 1), "expected a single number, but its shape is ", x.shape)
    return current().elements(x if x.size == 1 else apply(Reshape(()), x))[0]
