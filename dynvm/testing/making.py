"""Makes a value of any type that an input can have: an array, an integer, a map, a list, a tuple or a record."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dynvm.bytecode.executable import Executable, program_of
from dynvm.errors import InputError
from dynvm.ir.dtypes import string
from dynvm.ir.maps import MapLayout
from dynvm.ir.objects import BoxType, IntType, ListType, Nothing, ObjectType, RecordType, TupleType
from dynvm.testing.filling import STYLES, Bounds, fill

Choose = Callable[[int], int]  # a number below the one given, where 0 is the plainest
MOST_PARTS = 24  # of a list or tree, before it is closed off
_STRANGERS = ("unknown", "another unknown", "étranger")  # strings that a model is unlikely to have
_STRANGE_KEY = 1 << 40
_SHARE_OF_KEYS = 0.7


class Maker:
    """Makes the values of one feed. A size that has no variable is `common`, or sometimes less if they are `varied`."""

    def __init__(
        self, executable: Executable, choose: Choose, rng: np.random.Generator, common: int, varied: bool
    ) -> None:
        self.families, self.classes = program_of(executable).records, executable.records
        self.choose, self.rng, self.common, self.varied = choose, rng, common, varied
        self.parts = MOST_PARTS
        self.texts = np.array([*program_of(executable).entries[0].vocabulary, *_STRANGERS], object)

    def array(self, kind: BoxType, extents: Iterable[int | None], bounds: Bounds) -> np.ndarray:
        shape = tuple(self.size() if size is None else size for size in extents)
        if kind.dtype is string:
            places = fill(STYLES[self.choose(len(STYLES))], self.rng, shape, np.dtype(int), (0, len(self.texts) - 1))
            return self.texts[places.ravel()].reshape(shape)
        wide = fill(STYLES[self.choose(len(STYLES))], self.rng, shape, kind.dtype.wide.numpy, bounds)
        with np.errstate(over="ignore"):
            return wide.astype(kind.dtype.numpy, copy=False)

    def mapping(self, layout: MapLayout, values: np.ndarray) -> dict[int | str, object]:
        """Where the model names the keys, some are left out, and there is one that it does not know."""
        if layout.keys is None:
            keys = self.rng.permutation(2 * len(values))[: len(values)]
            return dict(zip(keys.tolist(), values.tolist()))
        pairs = zip(layout.keys, values.tolist())
        kept = {key: value for key, value in pairs if self.rng.random() < _SHARE_OF_KEYS}
        stranger = _STRANGERS[0] if layout.key_dtype == "string" else _STRANGE_KEY
        return kept | {stranger: "" if values.dtype.kind == "O" else values.dtype.type(0).item()}

    def size(self) -> int:
        return self.choose(self.common + 1) if self.varied and self.choose(3) == 2 else self.common

    def value(self, kind: Any, bounds: Bounds, length: int | None = None) -> Any:
        self.parts -= 1
        match kind:
            case BoxType(_, extents):
                return self.array(kind, [None] if extents is None else extents, bounds)
            case IntType(boolean):
                style = STYLES[self.choose(len(STYLES))]
                return fill(style, self.rng, (), np.dtype(bool if boolean else np.int64), bounds).item()
            case TupleType(items):
                return tuple(self.value(item, bounds) for item in items)
            case ListType(item, optional):
                if length is None:
                    length = 0 if isinstance(item, Nothing) or self.parts <= 0 else self.choose(2 if optional else 5)
                made = [self.value(item, bounds) for _ in range(length)]
                return next(iter(made), None) if optional else made
        family = sorted(self.families[kind.name], key=lambda variant: self.depth(variant.types, {kind}))
        if self.depth(family[0].types, {kind}) == math.inf:
            raise InputError(f"every {kind} contains another, so none can be drawn")
        variant = family[self.choose(len(family)) if self.parts > 0 else 0]
        return self.classes[variant.name](*(self.value(each, bounds) for each in variant.types))

    def depth(self, kinds: Iterable[ObjectType], inside: set[RecordType]) -> float:
        """How deep records must nest in a value of these types."""
        depths = [0.0]
        for kind in kinds:
            if isinstance(kind, TupleType):
                depths.append(self.depth(kind.items, inside))
            elif isinstance(kind, RecordType):
                family = () if kind in inside else self.families[kind.name]
                depths.append(1 + min((self.depth(v.types, inside | {kind}) for v in family), default=math.inf))
        return max(depths)
