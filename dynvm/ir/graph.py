"""The graph IR: a model as blocks of nodes over tensors whose ranks are static and whose sizes are symbolic.

A value is defined once, by a block's parameter list or a node, and is visible to the later nodes of that block and
the blocks inside them. So is a symbol, which a block or node lists in `defines`. An operator is a frozen `attrs`
instance; its attributes may hold sizes. The operators here give a program its structure; those that compute are
in `dynvm.ops`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeGuard, TypeVar, overload

import attrs
import numpy as np

from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, dtype_held_by
from dynvm.ir.frozen import Frozen
from dynvm.ir.maps import MapLayout
from dynvm.ir.messages import Message
from dynvm.ir.nesting import CallNesting
from dynvm.ir.objects import BoxType, ObjectType, Records
from dynvm.ir.sizes import Shape, Size, SizeExpr, Symbol
from dynvm.ir.states import State


@attrs.frozen
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def boxed(self) -> BoxType:
        return BoxType(self.dtype, tuple(size if isinstance(size, int) else None for size in self.shape))


Type: TypeAlias = TensorType | ObjectType


@attrs.frozen(eq=False)
class Value:
    """A tensor or an object. The properties are for code that knows that it has a tensor."""

    type: Type
    name: str = ""

    @property
    def tensor_type(self) -> TensorType:
        assert isinstance(self.type, TensorType), f"{self.name} is no tensor, but {self.type}"
        return self.type

    @property
    def dtype(self) -> DType:
        return self.tensor_type.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor_type.shape

    @property
    def ndim(self) -> int:
        return self.tensor_type.ndim

    @property
    def size(self) -> Size:
        return self.tensor_type.size

    @property
    def nbytes(self) -> Size:
        return self.tensor_type.nbytes


class Operator:
    has_effect: ClassVar[bool] = False  # whether a node must run even if nothing uses its outputs

    @property
    def title(self) -> str:
        """The name of its results, and its part of a kernel's title."""
        return type(self).__name__.lower()


if TYPE_CHECKING:
    import typing_extensions

    # A plain `Node` is a `Node[Operator]`. Python 3.11 cannot give a default at run time.
    Op = typing_extensions.TypeVar("Op", bound=Operator, covariant=True, default=Operator)
else:
    Op = TypeVar("Op")
SomeOp = TypeVar("SomeOp", bound=Operator)


@attrs.frozen(eq=False)
class Node(Generic[Op]):
    op: Op
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    defines: tuple[Symbol, ...] = ()
    blocks: tuple[Block, ...] = ()
    origin: str = ""  # the place in the user's model, for errors

    @functools.cached_property
    def _symbols(self) -> frozenset[Symbol]:
        """Many passes ask this of every node, and most nodes go through most passes unchanged."""
        used = list(sizes_in(self.op))
        for value in self.inputs + self.outputs:
            if isinstance(value.type, TensorType):
                used += [size for size in value.type.shape if not isinstance(size, int)]
        return sizes.symbols_of(used)


def applies(node: Node | None, kind: type[SomeOp]) -> TypeGuard[Node[SomeOp]]:
    """Whether there is a node and its operator is of this class, in a form that type checkers understand."""
    return node is not None and isinstance(node.op, kind)


@attrs.frozen(eq=False)
class Block:
    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    defines: tuple[Symbol, ...] = ()


@attrs.frozen(eq=False)
class Function:
    """Each symbol that `body` defines is one axis of one parameter. `defaults` are for inputs that may be left out.

    `in_halves` has, by origin, the nodes that the model declares in a 16-bit float, though they compute in float32.
    `vocabulary` has the string of each code. Without one, a tensor of strings is fed and returned as its codes.
    `input_maps` and `output_maps` have, by name, the tensors that stand for maps.
    `state` has the inputs that a stream feeds from outputs.
    `updates` has, for each input that the model changes in place, the output that is its new value.
    `nesting` is for a model whose Python call takes or gives containers.
    """

    body: Block
    output_names: tuple[str, ...]
    defaults: dict[str, Array] = attrs.Factory(dict)
    in_halves: dict[str, DType] = attrs.Factory(dict)
    vocabulary: tuple[str, ...] = ()
    input_maps: dict[str, MapLayout] = attrs.Factory(dict)
    output_maps: dict[str, MapLayout] = attrs.Factory(dict)
    state: tuple[State, ...] = ()
    updates: dict[str, str] = attrs.Factory(dict)
    nesting: CallNesting | None = None


@attrs.frozen(eq=False)
class Module:
    """The functions that a user can call, by name."""

    entries: dict[str, Function]
    records: Records = attrs.Factory(dict)


class Array:
    """Constant data. Small arrays are equal if their contents are; large ones only if they are the same array."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = np.asarray(data, order="C")
        self.type = TensorType(dtype_held_by(data), data.shape)
        self._key = (self.type, self.data.tobytes() if data.nbytes <= 1024 else id(self.data))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Array) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


OPERATORS: dict[str, type[Operator]] = {}


def register(cls: type[SomeOp]) -> type[SomeOp]:
    """Make an operator class known to the text form, by its name."""
    assert OPERATORS.setdefault(cls.__name__, cls) is cls, f"two operators are named {cls.__name__}"
    return cls


@register
@attrs.frozen
class Constant(Operator):
    array: Array


@register
@attrs.frozen
class Check(Operator):
    """Stop with a `ShapeError` unless `condition` holds. Later nodes may rely on it."""

    has_effect = True
    condition: Size
    message: Message


@register
@attrs.frozen
class Read(Operator):
    """Define one symbol for each element of a small integer tensor. Values saturate at `sizes.MAX_VALUE`."""


@register
@attrs.frozen
class Define(Operator):
    """Define a symbol that equals `size`."""

    size: Size


@register
@attrs.frozen
class If(Operator):
    """Run the first block or the second. Each symbol defined is an axis of an output on which the two differ."""

    condition: Size


@register
@attrs.frozen
class Loop(Operator):
    """Run the block up to `limit` times. Its last node is an `Iterate`.

    The inputs are the first state, which the block takes as its parameters and gives anew as its first results. Its
    other results are each joined along their first axis. The block defines its counter, then a symbol for each of
    `sizes`, the state that lives in registers. The node defines the number of trips, then the last values of `sizes`,
    and then the axes of joined outputs that only the iterations decide; those are 0 if there are none.
    """

    limit: Size
    sizes: Shape


@register
@attrs.frozen
class Iterate(Operator):
    """End an iteration: whether there may be another, and the next values of the loop's sizes."""

    has_effect = True
    condition: Size
    sizes: Shape


@register
@attrs.frozen
class MakeList(Operator):
    """A list or tuple of the inputs; or, with a `tag`, a record."""

    tag: int | None = None


@register
@attrs.frozen
class Tag(Operator):
    """Define the tag of a record."""


@register
@attrs.frozen
class Length(Operator):
    """Define the length of a list."""


@register
@attrs.frozen
class Item(Operator):
    """The item or field at a position that is known to be in range. Each symbol defined is one of its axes."""

    position: Size


@register
@attrs.frozen
class Splice(Operator):
    """The list with the second input inserted at a position that is in range; if there is none, without that item."""

    position: Size


@register
@attrs.frozen
class Draw(Operator):
    """Define a key for random numbers, new each time. If `seeded`, every VM draws the same series of keys."""

    seeded: bool


@register
@attrs.frozen
class Box(Operator):
    """Turn a tensor into a `BoxType`, so that branches can return tensors of different ranks."""


@register
@attrs.frozen
class Rank(Operator):
    """Define the rank of the tensor in a box."""


@register
@attrs.frozen
class Unbox(Operator):
    """The tensor in a box, whose `rank` is at most the output's, with leading ones. This defines all its axes."""

    rank: Size


@register
@attrs.frozen
class Wrap(Operator):
    """Turn a size into an `IntType`."""

    size: Size


@register
@attrs.frozen
class Unwrap(Operator):
    """Define the value of an `IntType`."""


@register
@attrs.frozen
class MakeClosure(Operator):
    """The block as a function, which keeps the outer values and symbols that it uses.

    The block's first parameter is the closure itself. Each symbol that it defines is an axis of another.
    """

    name: str


@register
@attrs.frozen
class Call(Operator):
    """Call the first input on the others. Each symbol defined is an axis of an output."""

    has_effect = True  # it may fail a check


@register
@attrs.frozen
class Fused(Operator):
    """Compute the block, whose parameters stand for the inputs, as one kernel."""


Holder = TypeVar("Holder")  # of sizes


@overload
def map_sizes(item: SizeExpr, change: Callable[[Size], Size]) -> Size: ...
@overload
def map_sizes(item: Holder, change: Callable[[Size], Size]) -> Holder: ...
def map_sizes(item: object, change: Callable[[Size], Size]) -> object:
    """An operator, type or attribute with `change` applied to each symbolic size in it."""
    if isinstance(item, SizeExpr):
        return change(item)
    if isinstance(item, tuple):
        return tuple([part if isinstance(part, int) else map_sizes(part, change) for part in item])
    if isinstance(item, Message):
        return item.map(change)
    if isinstance(item, (Operator, TensorType)):
        return type(item)(*(map_sizes(part, change) for part in attributes_of(item).values()))
    return item


def attributes_of(item: Any) -> dict[str, Any]:
    """The fields of an operator or a type, by name."""
    if isinstance(item, Frozen):
        return item.as_dict()
    return {field.name: getattr(item, field.name) for field in item.__attrs_attrs__}


def evolved(op: SomeOp, **changes: object) -> SomeOp:
    """`attrs.evolve` for an operator, which type checkers do not know to be an `attrs` instance."""
    return type(op)(**attributes_of(op) | changes)


def sizes_in(item: object) -> Iterator[SizeExpr]:
    """The symbolic sizes in an operator, type or attribute."""
    if isinstance(item, SizeExpr):
        yield item
    elif isinstance(item, (tuple, Message)):
        for part in item.values if isinstance(item, Message) else item:
            if not isinstance(part, int):
                yield from sizes_in(part)
    elif isinstance(item, (Operator, TensorType)):
        for part in attributes_of(item).values():
            yield from sizes_in(part)


def symbols_used(node: Node) -> frozenset[Symbol]:
    """The symbols in the attributes and types of `node`, leaving out its blocks."""
    return node._symbols


def all_nodes(block: Block) -> Iterator[Node]:
    """Every node of `block`, at any depth, in order."""
    for node in block.nodes:
        yield node
        for inner in node.blocks:
            yield from all_nodes(inner)


def symbols_captured(block: Block) -> list[Symbol]:
    """The outer symbols that `block` uses, oldest first."""
    nodes = list(all_nodes(block))
    blocks = [block, *(inner for node in nodes for inner in node.blocks)]
    edges = tuple(value.type for each in blocks for value in each.params + each.results)
    used = sizes.symbols_of(sizes_in(edges)).union(*map(symbols_used, nodes))
    own = [each.defines for each in blocks] + [node.defines for node in nodes]
    return sorted(used.difference(*own), key=lambda symbol: symbol.key)


def values_used(node: Node) -> tuple[Value, ...]:
    """The inputs of `node`, and the outer values that its blocks capture."""
    used = dict.fromkeys(node.inputs)
    for block in node.blocks:
        own = {*block.params, *(output for inner in block.nodes for output in inner.outputs)}
        wanted = [*(value for inner in block.nodes for value in values_used(inner)), *block.results]
        used.update(dict.fromkeys(value for value in wanted if value not in own))
    return tuple(used)


def sizes_given_by(block: Block, node: Node[If]) -> dict[Symbol, Size]:
    """What each symbol that an `If` defines is, when this one of its blocks has run."""
    given: dict[Symbol, Size] = {}
    for output, result in zip(node.outputs, block.results):
        if isinstance(output.type, TensorType):
            for size, actual in zip(output.shape, result.shape):
                if isinstance(size, Symbol) and size in node.defines:
                    given[size] = actual
    return given


def rewrite_nodes(function: Function, rule: Callable[[Node], Iterable[Node]]) -> Function:
    """Replace each node, in order and at any depth, by nodes that define the same outputs."""
    return with_body(function, _rewritten(function.body, rule))


def _rewritten(block: Block, rule: Callable[[Node], Iterable[Node]]) -> Block:
    nodes: list[Node] = []
    for node in block.nodes:
        if node.blocks:
            node = with_blocks(node, tuple(_rewritten(inner, rule) for inner in node.blocks))
        nodes += rule(node)
    return with_nodes(block, tuple(nodes))


# These give back what they were given if nothing changes. So a pass with nothing to do returns the same function, and
# what is known about that need not be worked out again.


def with_body(function: Function, body: Block) -> Function:
    return function if body is function.body else attrs.evolve(function, body=body)


def with_nodes(block: Block, nodes: tuple[Node, ...]) -> Block:
    return block if nodes == block.nodes else attrs.evolve(block, nodes=nodes)


def with_blocks(node: Node, blocks: tuple[Block, ...]) -> Node:
    return node if blocks == node.blocks else attrs.evolve(node, blocks=blocks)
