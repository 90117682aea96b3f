"""Describes a launch apart from its arguments, so that launches which differ only in those share one kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from dynvm.compiler.launch_nodes import Count, Counted, Group
from dynvm.compiler.lowering.kernel_specs import KernelSpec, Step, parameter
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Block, Node, Value, map_sizes
from dynvm.ir.sizes import Apply, Shape, Size, SizeExpr, Symbol


class Loaded(NamedTuple):
    """A count that a kernel loads, and clamps to the range that the host has allowed for."""

    symbol: Symbol
    dtype: DType
    low: Size
    high: Size


@attrs.frozen
class LaunchSpec:
    """A kernel and how it gets the parameters of its `recipe`. All symbols here are parameters.

    Its buffers are the recipe's inputs, then one for each of the `loaded` counts, then the outputs.
    """

    recipe: KernelSpec
    passed: tuple[Symbol, ...]  # the sizes that the host passes
    loaded: tuple[Loaded, ...] = ()
    derived: tuple[tuple[Symbol, Size], ...] = ()  # the recipe's other sizes, from those and the counts
    offsets: Shape = ()  # that it adds to its inputs, in elements
    # For a group: how many members it has, and for each buffer and then each size whether they differ on it.
    members: int = 1
    varying: tuple[bool, ...] = ()


class Buffer(NamedTuple):
    value: Value
    offset: Size = 0  # the part of a view's offset that the kernel adds, in elements


class NodeLaunch(NamedTuple):
    """One node's launch."""

    spec: LaunchSpec
    buffers: tuple[Buffer, ...]
    sizes: Shape
    meanings: dict[Symbol, SizeExpr]  # of the recipe's parameters
    counts: tuple[Count, ...]


def recipe_of(block: Block) -> tuple[KernelSpec, dict[Symbol, SizeExpr]]:
    """The recipe, and the size that each of its parameters stands for."""
    atoms: dict[SizeExpr, Symbol] = {}

    def stand_in(atom: SizeExpr) -> Symbol:
        return atoms.setdefault(atom, parameter(len(atoms), atom.lo >= 0))

    def abstract(item: Any) -> Any:
        return map_sizes(item, lambda size: sizes.map_atoms(size, stand_in))

    positions: dict[Value, int] = {param: position for position, param in enumerate(block.params)}
    params, steps = abstract(tuple(param.type for param in block.params)), []
    for node in block.nodes:
        inputs = tuple(positions[value] for value in node.inputs)
        steps.append(Step(abstract(node.op), inputs, abstract(tuple(value.type for value in node.outputs))))
        for output in node.outputs:
            positions[output] = len(positions)
    return KernelSpec(params, tuple(steps), tuple(atoms.values())), dict(zip(atoms.values(), atoms))


def specify(node: Node) -> NodeLaunch:
    """For a `Fused` node."""
    recipe, meanings = recipe_of(node.blocks[0])
    if not isinstance(node.op, Counted):
        buffers = tuple(map(Buffer, node.inputs + node.outputs))
        return NodeLaunch(LaunchSpec(recipe, recipe.sizes), buffers, tuple(meanings.values()), meanings, ())
    counts, taken = node.op.counts, len(meanings)
    pending = frozenset(count.symbol for count in counts)
    stand_ins = {count.symbol: parameter(taken + position, True) for position, count in enumerate(counts)}
    passed = {atom: symbol for symbol, atom in meanings.items() if atom.symbols.isdisjoint(pending)}

    def in_kernel(atom: SizeExpr) -> Size:
        """The host computes all that does not depend on a count."""
        if atom.symbols.isdisjoint(pending):
            return passed.setdefault(atom, parameter(taken + len(counts) + len(passed), atom.lo >= 0))
        if isinstance(atom, Apply):
            return sizes.FUNCTIONS[atom.function](*(sizes.map_atoms(arg, in_kernel) for arg in atom.args))
        assert isinstance(atom, Symbol)
        return stand_ins[atom]

    loaded = tuple(
        Loaded(stand_ins[count.symbol], tensor.dtype, in_kernel(count.low), in_kernel(count.high))
        for count, tensor in zip(counts, node.inputs[-len(counts) :])
    )
    derived = tuple((symbol, in_kernel(atom)) for symbol, atom in meanings.items() if atom not in passed)
    offsets = tuple(sizes.map_atoms(offset, in_kernel) for offset in node.op.offsets)
    spec = LaunchSpec(recipe, tuple(passed.values()), loaded, derived, offsets)
    viewed = (*map(Buffer, node.inputs, node.op.offsets), *map(Buffer, node.inputs[len(offsets) :] + node.outputs))
    return NodeLaunch(spec, viewed, tuple(passed), meanings, counts)


class Launch(NamedTuple):
    """What is passed to a kernel, but for the numbers of blocks, which only compiling it tells."""

    spec: LaunchSpec
    calls: list[NodeLaunch]
    buffers: tuple[Buffer, ...]
    sizes: Shape


def launch_of(node: Node) -> Launch:
    """For a `Fused` node or a `Group`. A group passes each argument once if it is shared, or else for each member."""
    if not isinstance(node.op, Group):
        call = specify(node)
        return Launch(call.spec, [call], call.buffers, call.sizes)
    calls = list(map(specify, node.blocks[0].nodes))
    assert all(call.spec == calls[0].spec for call in calls), "the members of a group differ in their kernels"
    buffers, passed = list(zip(*(call.buffers for call in calls))), list(zip(*(call.sizes for call in calls)))
    varying = tuple(len(set(column)) > 1 for column in buffers + passed)

    def flattened(columns: list[Any]) -> tuple[Any, ...]:
        return tuple(each for column in columns for each in (column if len(set(column)) > 1 else column[:1]))

    spec = attrs.evolve(calls[0].spec, members=len(calls), varying=varying)
    return Launch(spec, calls, flattened(buffers), flattened(passed))
