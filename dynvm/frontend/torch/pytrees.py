"""PyTorch's trees of arguments and results as plain tuples, lists and dicts."""

import collections
from collections.abc import Callable

from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec

from dynvm.ir.nesting import Key, Nesting

Path = tuple[Key, ...]
MakeLeaf = Callable[[Path], Nesting]  # called for each leaf in order


def keys_in(context: object, count: int) -> tuple[Key, ...]:
    """The keys of a container's `count` items, if its context has them.

    Dicts and Hugging Face's outputs have just those, and dataclasses and default dicts have them among other things.
    """
    for keys in (context, *context) if isinstance(context, list | tuple) else ():
        if isinstance(keys, list | tuple) and len(keys) == count and all(type(key) in (str, int) for key in keys):
            return tuple(keys)
    return ()


def nesting_of(spec: TreeSpec, make_leaf: MakeLeaf, path: Path = ()) -> Nesting:
    if spec.is_leaf():
        return make_leaf(path)
    children = spec.children()
    if spec.type is collections.namedtuple:
        kind, keys = "tuple", spec.context._fields
    elif (keys := keys_in(spec.context, len(children))) or (spec.type is dict and not children):
        kind = "dict"
    else:
        kind = "list" if spec.type is list else "tuple"
    items = (nesting_of(child, make_leaf, (*path, key)) for key, child in zip(keys or range(len(children)), children))
    return Nesting(kind, keys=keys, items=tuple(items))


def parameters_of(program: ExportedProgram, make_leaf: MakeLeaf) -> Nesting:
    """The arguments as one dict, by the names of the module's parameters."""
    positional, named = nesting_of(program.call_spec.in_spec, make_leaf).items
    declared = program.module_call_graph[0].signature.forward_arg_names or ()
    names = [name for name in declared if name not in named.keys]
    if len(names) != len(positional.items):
        names = [f"args_{position}" for position in range(len(positional.items))]
    return Nesting("dict", keys=(*names, *named.keys), items=positional.items + named.items)
