"""Decides broadcasts from the checks on the inputs.

A model may add tensors whose lengths come from two inputs, and then reshape the sum by one of those lengths and a -1.
The -1 is then a quotient, such as `12 * broadcast(a, b) // b`, and only a later check shows that it must be 12. The
builder has typed the nodes by then, so this pass goes back over them.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from dynvm.ir import sizes
from dynvm.ir.facts import Facts
from dynvm.ir.graph import Block, Check, Function, Node, Value, map_sizes, symbols_used
from dynvm.ir.sizes import Apply, Size, SizeExpr


def decide_broadcasts(function: Function) -> Function:
    """The checks at the entry stay as they are, since the rest relies on them."""
    body = function.body
    ops = itertools.takewhile(lambda op: isinstance(op, Check), (node.op for node in body.nodes))
    conditions = [op.condition for op in ops if isinstance(op, Check)]
    decided: dict[SizeExpr, Size] = {}
    for atom in dict.fromkeys(atom for condition in conditions for atom in _divided_broadcasts(condition)):
        operand = next((size for size in atom.args if _is_never_stretched(size, atom, conditions)), None)
        if operand is not None:
            decided[atom] = operand
    if not decided:
        return function
    rest = _substituted(attrs.evolve(body, nodes=body.nodes[len(conditions) :]), decided)
    return attrs.evolve(function, body=attrs.evolve(rest, nodes=body.nodes[: len(conditions)] + rest.nodes))


def _functions_in(size: Size) -> list[Apply]:
    return [atom for monomial in sizes.terms_of(size) for atom in monomial if isinstance(atom, Apply)]


def _divided_broadcasts(size: Size) -> Iterator[Apply]:
    """The broadcasts that are divided by another unknown size, at any depth."""
    for atom in _functions_in(size):
        if atom.function == "floordiv" and not isinstance(atom.args[1], int):
            yield from (inner for inner in _functions_in(atom.args[0]) if inner.function == "broadcast")
        for operand in atom.args:
            yield from _divided_broadcasts(operand)


def _is_never_stretched(operand: Size, broadcast: Apply, conditions: Sequence[Size]) -> bool:
    """An operand differs from the broadcast only if it is 1. So it is enough that the broadcast is then 1 too."""
    facts = Facts()
    facts.assume(sizes.equal(operand, 1))
    for condition in conditions:
        facts.assume(condition)
    return facts.simplify(broadcast) == 1


def _substituted(body: Block, decided: Mapping[SizeExpr, Size]) -> Block:
    symbols = sizes.symbols_of(decided)
    memo: dict[SizeExpr, Size] = {}
    retyped: dict[Value, Value] = {value: value for value in body.params}

    def change(size: Size) -> Size:
        return sizes.substitute(size, decided, memo)

    def values(old: tuple[Value, ...]) -> tuple[Value, ...]:
        for value in old:
            if value not in retyped:
                kind = map_sizes(value.type, change)
                retyped[value] = value if kind == value.type else Value(kind, value.name)
        return tuple(retyped[value] for value in old)

    def node(old: Node) -> Node:
        if not old.blocks and symbols.isdisjoint(symbols_used(old)):
            return old
        op, blocks = map_sizes(old.op, change), tuple(map(block, old.blocks))
        return attrs.evolve(old, op=op, inputs=values(old.inputs), outputs=values(old.outputs), blocks=blocks)

    def block(old: Block) -> Block:
        return Block(values(old.params), tuple(map(node, old.nodes)), values(old.results), old.defines)

    return block(body)
