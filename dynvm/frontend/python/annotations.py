"""Reads the annotations of functions and records, and ties the dims that they name to sizes.

What is read is an `Annotation`: an `ObjectType`, but for arrays and tuples, which keep the dims that they name. Inside
lists and functions no dim may be named.
"""

from __future__ import annotations

import collections.abc
import contextvars
import dataclasses
import inspect
import sys
import typing
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs

from dynvm.errors import ModelError
from dynvm.frontend.python.dtypes import ArraySpec, ElementType
from dynvm.frontend.python.integers import Dim
from dynvm.frontend.python.records import Record, family_of, variants_of
from dynvm.ir import sizes
from dynvm.ir.graph import TensorType, Type
from dynvm.ir.objects import BoxType, FunctionType, IntType, ListType, ObjectType, RecordType, TupleType, Variant
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.ops.builder import require

_FORMS = "dv.float32[n, 4] and the like, int, bool, tuple[...], list[...], Callable[[...], ...] or a dv.Record"


@attrs.frozen
class TupleSpec:
    items: tuple[Annotation, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))})"


Annotation: TypeAlias = ArraySpec | TupleSpec | ObjectType


@attrs.define
class Family:
    """A type of record. The position of a variant is its tag."""

    base: type[Record]
    classes: list[type[Record]]
    fields: list[dict[str, Annotation]] = attrs.Factory(list)

    def variants(self) -> tuple[Variant, ...]:
        pairs = zip(self.classes, self.fields)
        return tuple(Variant(cls.__name__, tuple(own), tuple(map(erased, own.values()))) for cls, own in pairs)


families: contextvars.ContextVar[dict[str, Family]] = contextvars.ContextVar("families")  # of the model being traced


def record_type(cls: type[Record]) -> RecordType:
    base = family_of(cls)
    known = families.get()
    if base.__name__ not in known:
        taken = {variant.__name__ for other in known.values() for variant in other.classes}
        known[base.__name__] = family = Family(base, variants_of(base))
        if twice := sorted(taken.intersection(variant.__name__ for variant in family.classes)):
            raise ModelError(f"two records are named {twice[0]}")
        family.fields = list(map(_fields, family.classes))
    if known[base.__name__].base is not base:
        raise ModelError(f"two records are named {base.__name__}")
    return RecordType(base.__name__)


def _fields(cls: type[Record]) -> dict[str, Annotation]:
    assert dataclasses.is_dataclass(cls)
    base = family_of(cls)
    scope = vars(sys.modules.get(cls.__module__, sys)) | cls._scope | {base.__name__: base}
    return {f.name: read(f.type, scope, f"the field {cls.__name__}.{f.name}") for f in dataclasses.fields(cls)}


def read(given: object, scope: dict[str, object], what: str) -> Annotation:
    """`scope` has the names for an annotation that is written as text."""
    if isinstance(given, str | typing.ForwardRef):
        text = given if isinstance(given, str) else given.__forward_arg__
        try:
            return read(eval(text, dict(scope)), scope, what)  # the user's own source, as `typing` would
        except (NameError, SyntaxError, TypeError, AttributeError) as fault:
            raise ModelError(f"cannot read the annotation of {what}, {text}: {fault}") from None
    origin, args = typing.get_origin(given), typing.get_args(given)
    if isinstance(given, ArraySpec):
        return given
    if given is int or given is bool:
        return IntType(given is bool)
    if origin is tuple and ... not in args:
        return TupleSpec(tuple(read(arg, scope, what) for arg in args))
    if origin is list and len(args) == 1:
        return ListType(_unnamed(read(args[0], scope, what), what))
    if origin is collections.abc.Callable and args and isinstance(args[0], list):
        *params, result = (_unnamed(read(arg, scope, what), what) for arg in (*args[0], args[1]))
        return FunctionType(tuple(params), result)
    if inspect.isclass(given) and not origin and issubclass(given, Record) and given is not Record:
        if given is not family_of(given):
            raise ModelError(f"{what} is annotated with a variant\n  hint: write {family_of(given).__name__}")
        return record_type(given)
    if given is float or isinstance(given, ElementType):
        dtype = "float32" if given is float else given
        raise ModelError(f"the annotation of {what} needs a dtype and a shape\n  hint: dv.{dtype}[()] has rank 0")
    raise ModelError(f"{what} cannot be a {getattr(given, '__name__', given)}\n  hint: annotate it with {_FORMS}")


def _unnamed(annotation: Annotation, what: str) -> ObjectType:
    arrays = [leaf for leaf in leaves(annotation) if isinstance(leaf, ArraySpec)]
    if sizes.symbols_of(size for array in arrays for size in array.shape if size is not None):
        raise ModelError(f"{what} names a dim inside a list or a Callable\n  hint: write None for a size that varies")
    return erased(annotation)


def leaves(annotation: Annotation) -> list[Annotation]:
    """What is inside all the tuples."""
    if isinstance(annotation, TupleType | TupleSpec):
        return [leaf for item in annotation.items for leaf in leaves(item)]
    return [annotation]


def erased(annotation: Annotation) -> ObjectType:
    """The `ObjectType`, which forgets the dims."""
    if isinstance(annotation, TupleSpec):
        return TupleType(tuple(map(erased, annotation.items)))
    if isinstance(annotation, ArraySpec):
        return BoxType(annotation.dtype, tuple(size if isinstance(size, int) else None for size in annotation.shape))
    return annotation


def as_spec(annotation: Annotation) -> Annotation:
    """The same annotation, with an array or a tuple in the form that can name dims."""
    if isinstance(annotation, BoxType):
        return ArraySpec(annotation.dtype, annotation.extents or ())
    return TupleSpec(annotation.items) if isinstance(annotation, TupleType) else annotation


class Dims:
    """The sizes that dims stand for in one call or record. An axis that is just a dim binds it, and others are checked.

    `outer` are those of an enclosing function, which count unless a parameter binds them anew.
    """

    def __init__(self, outer: Mapping[Symbol, Size] | None = None) -> None:
        self.sizes: dict[Symbol, Size] = {}
        self._outer = dict(outer or {})
        self._expected: list[tuple[Shape, ArraySpec, str]] = []

    def expect(self, shape: Shape, spec: ArraySpec, what: str) -> None:
        self._expected.append((shape, spec, what))

    def settle(self) -> None:
        """Bind and check all that is expected."""
        for shape, spec, what in self._expected:
            for axis, (size, dim) in enumerate(zip(shape, spec.shape)):
                if isinstance(dim, Dim) and dim not in self.sizes:
                    if any(other.name == dim.name for other in self.sizes):
                        raise ModelError(f"two dims with different bounds are named {dim}\n  hint: use one for both")
                    self.sizes[dim] = size
                    label = f"axis {axis} of {what} is "
                    require(sizes.less_equal(dim.lo, size), label, size, f", but {dim} must be at least {dim.lo}")
                    if dim.hi < sizes.MAX_DIM:
                        require(sizes.less_equal(size, dim.hi), label, size, f", but {dim} must be at most {dim.hi}")
        self.sizes = self._outer | self.sizes
        for shape, spec, what in self._expected:
            for axis, (size, template) in enumerate(zip(shape, spec.shape)):
                if template is not None:
                    wanted = self._bound(template, what)
                    named = "" if isinstance(template, int) else f"{template} = "
                    require(sizes.equal(size, wanted), f"axis {axis} of {what} is ", size, f", not {named}", wanted)
        self._expected = []

    def _bound(self, template: Size, what: str) -> Size:
        if missing := sorted(dim.name for dim in sizes.symbols_of([template]) if dim not in self.sizes):
            raise ModelError(f"{what} has the size {template}, but no axis is just {missing[0]}")
        return sizes.substitute(template, self.sizes)

    def types(self, annotations: Sequence[Annotation], trusted: bool) -> tuple[list[Type], list[Symbol]]:
        """Types for values that are so annotated, and the symbols that those need.

        Unless the values are `trusted` to have been checked, the symbols leave out the bounds of their dims.
        """
        specs = list(map(as_spec, annotations))
        known = dict(self.sizes)
        fresh: list[Symbol] = []

        def symbol(name: str, lo: int = 0, hi: int = sizes.MAX_DIM) -> Symbol:
            fresh.append(Symbol(name, lo, hi))
            return fresh[-1]

        def extent(template: Size | None) -> Size:
            if template is None or not sizes.symbols_of([template]) <= known.keys():
                return symbol("size")
            return sizes.substitute(template, known)

        for dim in (dim for spec in specs if isinstance(spec, ArraySpec) for dim in spec.shape):
            if isinstance(dim, Dim) and dim not in known:
                known[dim] = symbol(dim.name, dim.lo, dim.hi) if trusted else symbol(dim.name)
        return [
            TensorType(spec.dtype, tuple(map(extent, spec.shape))) if isinstance(spec, ArraySpec) else erased(spec)
            for spec in specs
        ], fresh
