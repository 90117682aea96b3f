"""Turns what a model computes with into values of the graph, and back: lists, tuples, records and functions too."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.python.annotations import (
    Annotation,
    Dims,
    TupleSpec,
    as_spec,
    erased,
    families,
    leaves,
    read,
    record_type,
)
from dynvm.frontend.python.arrays import Array, IntLike, as_tensor, is_weak, weak_type
from dynvm.frontend.python.call_stack import current_calls
from dynvm.frontend.python.dtypes import ArraySpec, result_type
from dynvm.frontend.python.integers import Int, as_size, described, from_size
from dynvm.frontend.python.records import Record, UndecidedRecord
from dynvm.frontend.python.replay import ForkError, once
from dynvm.frontend.python.tracing import Traced, refusal, traced, user_line
from dynvm.ir import graph, sizes
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import BoxType, FunctionType, IntType, ListType, ObjectType, RecordType, TupleType, common
from dynvm.ir.sizes import Size
from dynvm.ops import lists, objects
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.looping import Step, loop
from dynvm.ops.sequences import join_items


class Handle(Traced):
    """A run-time object."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor

    @property
    def type(self) -> ObjectType:
        kind = self.tensor.value.type
        assert not isinstance(kind, TensorType)
        return kind

    def use(self) -> Tensor:
        self.check_scope()
        return self.tensor

    def __repr__(self) -> str:
        return f"<{self.tensor.value.type}>"


@Sequence.register  # or else `case [a, b]` would quietly fail to match
class List(Handle):
    """A list whose length is known only at run time. It never changes: `items + [x]` makes a longer one, cheaply."""

    what = "list"

    @staticmethod
    @traced
    def empty(item: object) -> List:
        """An empty list for items of this type. Plain `[]` will do wherever the type can be inferred."""
        kind = read(types.GenericAlias(list, (item,)), {}, "the list")
        assert isinstance(kind, ListType)
        return List(lists.empty(kind))

    @property
    @traced
    def length(self) -> int | Int:
        """The number of items."""
        return from_size(lists.length(self.use()))

    @traced
    def __getitem__(self, at: IntLike | slice) -> Any:
        if isinstance(at, slice):
            raise ModelError("a list cannot be sliced\n  hint: use items.without, or dv.for_loop")
        return unpack(lists.item(self.use(), as_size(at, "a position in a list")))

    @traced
    def inserted(self, at: IntLike, item: object) -> List:
        """The list with `item` put before position `at`."""
        return List(lists.insert(self.use(), pack(item), as_size(at, "a position in a list")))

    @traced
    def without(self, at: IntLike = -1) -> List:
        """The list without the item at position `at`."""
        return List(lists.erase(self.use(), as_size(at, "a position in a list")))

    @traced
    def __add__(self, other: object) -> List:
        items = self.use()
        if isinstance(other, List):
            tail = other.use()

            def grow(at: Size, state: list[Tensor]) -> Step:
                return Step([lists.insert(state[0], lists.item(tail, at))])

            key = List, items.value, tail.value
            return List(current().once(key, lambda: loop(lists.length(tail), [items], grow, idle=[]).state[0]))
        if not isinstance(other, list):
            raise ModelError(f"a list can be added only to a list, not {described(other)}")
        for item in other:
            items = lists.insert(items, pack(item))
        return List(items)

    def __radd__(self, other: object) -> List:
        return traced(lambda: List(pack(other)) + self)() if isinstance(other, list) else NotImplemented

    def joined(self, axis: int, stacked: bool) -> Array:
        kind = self.type
        assert isinstance(kind, ListType)
        if not isinstance(kind.item, BoxType) and lists.length(self.use()) != 0:
            raise ModelError(f"only arrays can be joined, not {kind.item}")
        return Array(join_items(self.use(), axis, stacked))

    def __len__(self) -> int:
        raise refusal(
            "Python cannot count, test or iterate over this list: its length is not known until run time",
            "use items.length, with dv.for_loop or dv.cond",
        )

    __iter__ = __len__

    def __eq__(self, other: object) -> bool:
        raise refusal("lists cannot be compared in a model", "compare items.length, or the items one by one")

    def append(self, *args: object) -> None:
        raise refusal("a list cannot be changed in place", "use items + [x], items.inserted or items.without")

    __setitem__ = __delitem__ = extend = insert = pop = append


class _NoFieldError(ModelError, AttributeError):
    pass


class _RecordHandle(Handle):
    what = "record"


class AnyVariant(UndecidedRecord):
    """A record whose variant may be known only at run time. Its public names are all fields."""

    def __init__(self, tensor: Tensor) -> None:
        kind = tensor.value.type
        assert isinstance(kind, RecordType)
        self._handle = _RecordHandle(tensor)
        self._family = families.get()[kind.name]

    def _conditions(self) -> dict[type[Record], Size]:
        """For each variant that it may be, whether it is."""
        classes = self._family.classes
        tag = objects.tag_of(self._handle.use(), len(classes))
        found = {cls: sizes.equal(tag, number) for number, cls in enumerate(classes)}
        return {cls: holds for cls, holds in found.items() if current().truth(holds) is not False}

    def _is_variant_of(self, cls: type) -> bool:
        if issubclass(self._family.base, cls) or not issubclass(cls, self._family.base):
            return issubclass(self._family.base, cls)
        possible = self._conditions()
        fitting = [holds for variant, holds in possible.items() if issubclass(variant, cls)]
        if 0 < len(fitting) < len(possible):
            raise ForkError(fitting[0])
        return bool(fitting)

    def __getattr__(self, name: str) -> Any:
        family = self._family
        having = [cls for cls, own in zip(family.classes, family.fields) if name in own or hasattr(cls, name)]
        if not having or name.startswith("__"):
            raise _NoFieldError(f"no variant of {family.base.__name__} has a field {name!r}\n  at {user_line()}")
        return getattr(traced(self._instance)(having, name), name)

    def _instance(self, having: list[type[Record]], name: str) -> Record:
        for cls, holds in self._conditions().items():
            if cls not in having:
                require(1 - holds, f"this record is a {cls.__name__}, which has no field {name!r}")
        (cls, holds), *others = self._conditions().items()
        if others:
            raise ForkError(holds)
        tag = self._family.classes.index(cls)
        declared = self._family.fields[tag]
        dims = Dims()
        items = objects.fields(self._handle.use(), list(map(erased, declared.values())), tag)
        instance = object.__new__(cls)
        for (field, annotation), item in zip(declared.items(), items):
            value = unpack(item)
            pack(value, annotation, dims, f"{cls.__name__}.{field}")
            object.__setattr__(instance, field, value)
        dims.settle()
        return instance

    def __eq__(self, other: object) -> bool:
        raise refusal("records cannot be compared in a model", "use match or isinstance, and compare their fields")

    def __repr__(self) -> str:
        return repr(self._handle)


class FunctionValue(Handle):
    """A function that is known only at run time."""

    what = "function"

    @traced
    def __call__(self, *args: object) -> Any:
        kind = self.tensor.value.type
        assert isinstance(kind, FunctionType)
        if len(args) != len(kind.params):
            raise ModelError(f"a function of type {kind} is given {len(args)} arguments")
        given = [pack(arg, own, what=f"argument {at}") for at, (arg, own) in enumerate(zip(args, kind.params), 1)]
        return call_closure(self.use, given, kind.result, Dims())


def call_closure(closure: Callable[[], Tensor], args: list[Tensor], result: Annotation, dims: Dims) -> Any:
    """Add a call of the routine that `closure` gives, and give what it returns."""

    def build() -> tuple[Tensor, ...]:
        kinds, symbols = dims.types(leaves(result), trusted=True)
        return current().add(graph.Call(), [closure(), *args], kinds, symbols)

    def gathered(annotation: Annotation) -> object:
        if isinstance(annotation, TupleType | TupleSpec):
            return tuple(map(gathered, annotation.items))
        return unpack(next(results))

    results = iter(once(build))
    return gathered(result)


def unpack(x: Tensor) -> Any:
    """What the user's code sees of a value of the graph."""
    match kind := x.value.type:
        case TensorType():
            return Array(x)
        case IntType(boolean):
            return from_size(objects.unwrap(x), boolean)
        case TupleType(items):
            return tuple(map(unpack, objects.fields(x, items)))
        case FunctionType():
            return FunctionValue(x)
    return AnyVariant(x) if isinstance(kind, RecordType) else List(x)


def pack(
    value: object, annotation: Annotation | None = None, dims: Dims | None = None, what: str = "a value"
) -> Tensor:
    """`value` in the graph. It must fit the `annotation`, if there is one; `dims` are told of the shapes to expect."""
    own = dims or Dims()
    wanted = None if annotation is None else as_spec(annotation)
    packed = _pack(value._handle if isinstance(value, AnyVariant) else value, wanted, own, what)
    if packed is None:
        if annotation is None:
            raise ModelError(f"{described(value)} cannot be a run-time value of a model")
        found = value.tensor.value.type if isinstance(value, Handle) else described(value)
        raise ModelError(f"{what} must be {annotation}, but is {found}")
    if dims is None:
        own.settle()
    return packed


def _pack(value: object, wanted: Annotation | None, dims: Dims, what: str) -> Tensor | None:
    """None if `value` does not fit. Where nothing is `wanted`, the value decides its own type."""
    if isinstance(value, Handle):
        return value.use() if wanted is None or _covers(erased(wanted), value.type) else None
    if isinstance(wanted, ArraySpec):
        return _array(value, wanted, dims, what)
    if isinstance(value, int | Int) and isinstance(wanted, IntType | None):
        is_bool = weak_type(value) is bool
        kind = wanted or IntType(is_bool)
        return objects.wrap(as_size(value), kind) if is_bool or not kind.boolean else None
    if isinstance(value, Array | np.ndarray | np.generic | float) and isinstance(wanted, IntType | None):
        x = as_tensor(value)
        if wanted is None:
            return x
        fitting = x.dtype.kind == "bool" if wanted.boolean else not x.dtype.is_float
        return objects.wrap(as_size(Array(x)), wanted) if fitting and x.ndim == 0 else None
    if isinstance(value, tuple) and isinstance(wanted, TupleSpec | None):
        return _tuple(value, wanted, dims, what)
    if isinstance(value, list) and isinstance(wanted, ListType | None):
        item_type = wanted.item if wanted else None
        items = [pack(item, item_type, None, f"{what}[{at}]") for at, item in enumerate(value)]
        return objects.record(wanted, items) if wanted else lists.make("sequence", items)
    if isinstance(value, Record) and wanted in (None, family := record_type(type(value))):
        return _record(value, family)
    if callable(value) and not isinstance(value, type) and isinstance(wanted, FunctionType | None):
        return once(lambda: current_calls().closure_of(value, wanted))
    return None


def _tuple(value: tuple[object, ...], wanted: TupleSpec | None, dims: Dims, what: str) -> Tensor | None:
    kinds = wanted.items if wanted else (None,) * len(value)
    if len(kinds) != len(value):
        return None
    items = [pack(item, kind, dims, f"{what}[{at}]") for at, (item, kind) in enumerate(zip(value, kinds))]
    held = tuple(map(erased, wanted.items)) if wanted else tuple(map(objects.held, items))
    return objects.record(TupleType(held), items)


def _covers(wanted: ObjectType, given: ObjectType) -> bool:
    try:
        return common(wanted, given) == wanted
    except ModelError:
        return False


def _array(value: object, spec: ArraySpec, dims: Dims, what: str) -> Tensor | None:
    if not isinstance(value, Array | Int | np.ndarray | np.generic | int | float):
        return None
    adopts = is_weak(value) and result_type(weak_type(value)(), spec.dtype.numpy) == spec.dtype.numpy
    x = as_tensor(value, spec.dtype if adopts else None)
    if x.dtype is not spec.dtype:
        raise ModelError(f"{what} must be {spec}, but is {x.dtype}{list(x.shape)}\n  hint: use astype")
    if x.ndim != len(spec.shape):
        raise ShapeError(f"{what} must be {spec}, but has the shape {list(x.shape)}")
    dims.expect(x.shape, spec, what)
    return x


def _record(value: Record, kind: RecordType) -> Tensor:
    family = families.get()[kind.name]
    cls = type(value)
    dims = Dims()
    if cls not in family.classes:
        raise ModelError(f"this {cls.__name__} is none of {', '.join(each.__name__ for each in family.classes)}")
    tag = family.classes.index(cls)
    items = [
        pack(getattr(value, name), own, dims, f"{cls.__name__}.{name}") for name, own in family.fields[tag].items()
    ]
    dims.settle()
    return objects.record(kind, items, tag)
