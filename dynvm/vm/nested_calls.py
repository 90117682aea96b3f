"""`vm(...)` for a model whose arguments and result are nested, as a PyTorch module's are."""

from collections.abc import Iterator, Mapping, Sequence

from dynvm.errors import InputError
from dynvm.ir.nesting import Nesting


def flatten(args: tuple[object, ...], kwargs: dict[str, object], parameters: Nesting) -> dict[str, object]:
    """The feed. A keyword that is no parameter is taken for the name of an input, such as a state."""
    names = list(map(str, parameters.keys))
    if len(args) > len(names):
        raise InputError(f"{len(args)} arguments given, but the model takes {', '.join(map(repr, names)) or 'none'}")
    given = dict(zip(names, args))
    if twice := [name for name in kwargs if name in given]:
        raise InputError(f"argument {twice[0]!r} is given both by position and by name")
    given |= kwargs
    feed: dict[str, object] = {}
    for name, nesting in zip(names, parameters.items):
        if name in given:
            feed.update(_leaves(given.pop(name), nesting, name))
    return feed | given


def _leaves(given: object, nesting: Nesting, path: str) -> Iterator[tuple[str, object]]:
    if nesting.kind == "leaf":
        yield str(nesting.value), given
    elif nesting.kind == "constant":
        if repr(given) != repr(nesting.value):  # This tells 1 from 1.0 and True, and matches NaN.
            raise InputError(f"argument {path} must be {nesting.value!r}, as it was when the model was exported")
    else:
        keys = nesting.keys or range(len(nesting.items))
        for key, item, inner in zip(keys, _items(given, nesting, path), nesting.items):
            yield from _leaves(item, inner, f"{path}[{key!r}]")


def _items(given: object, nesting: Nesting, path: str) -> Sequence[object]:
    if nesting.kind != "dict":
        if not isinstance(given, tuple | list) or len(given) != len(nesting.items):
            raise InputError(f"argument {path} must be a {nesting.kind} of {len(nesting.items)} items")
        return given
    if isinstance(given, Mapping):
        if given.keys() == set(nesting.keys):
            return [given[key] for key in nesting.keys]
    elif all(hasattr(given, str(key)) for key in nesting.keys):  # as a dataclass has them
        return [getattr(given, str(key)) for key in nesting.keys]
    raise InputError(f"argument {path} must be a dict with the keys {', '.join(map(repr, nesting.keys))}")


def unflatten(outputs: Mapping[str, object], nesting: Nesting) -> object:
    if nesting.kind == "leaf":
        return outputs[str(nesting.value)]
    if nesting.kind == "constant":
        return nesting.value
    items = [unflatten(outputs, item) for item in nesting.items]
    if nesting.kind == "dict":
        return dict(zip(nesting.keys, items))
    return items if nesting.kind == "list" else tuple(items)
