"""The graph IR's verifier. In a well-formed function:

- every value and symbol is defined once in its scope, and used only there, after its definition;
- each symbol of the function is an axis of a parameter;
- blocks take and give values of the types that their node does;
- a symbol that an `If` or a `Call` defines is an axis of one of its outputs.
"""

from collections.abc import Iterable

from dynvm.ir import sizes
from dynvm.ir.graph import (
    Block,
    Call,
    Constant,
    Function,
    Fused,
    If,
    Iterate,
    Loop,
    MakeClosure,
    Node,
    Read,
    TensorType,
    Value,
    sizes_in,
    symbols_used,
)
from dynvm.ir.objects import BoxType, FunctionType, Nothing
from dynvm.ir.sizes import Size, Symbol


def verify_function(function: Function, after: str = "") -> None:
    """Raise `AssertionError` on the first fault. `after` names the pass to blame."""
    body = function.body
    try:
        assert len(function.output_names) == len(body.results), "results and their names differ in number"
        assert set(body.defines) <= _axes(body.params), "a symbol of the function is no axis of a parameter"
        _block(body, set())
    except AssertionError as fault:
        raise AssertionError(f"invalid graph IR{after and ' after ' + after}: {fault}") from None


def _axes(values: Iterable[Value]) -> set[Size]:
    return {size for value in values if isinstance(value.type, TensorType) for size in value.shape}


def _define(things: Iterable[Value | Symbol], scope: set[Value | Symbol]) -> None:
    for thing in things:
        assert thing not in scope, f"{thing.name or 'a value'} is defined twice"
        scope.add(thing)


def _use(things: Iterable[Value | Symbol], scope: set[Value | Symbol], user: str) -> None:
    for thing in things:
        assert thing in scope, f"{user} uses {thing.name or 'a value'} outside its scope"


def _block(block: Block, outer: set[Value | Symbol]) -> None:
    scope = set(outer)
    _define(block.defines + block.params, scope)
    _use(sizes.symbols_of(sizes_in(tuple(param.type for param in block.params))), scope, "a parameter")
    for node in block.nodes:
        user = f"{type(node.op).__name__} {node.origin}".strip()
        _use(node.inputs, scope, user)
        for inner in node.blocks:
            _block(inner, scope)
        _define(node.defines, scope)
        _use(symbols_used(node), scope, user)
        _define(node.outputs, scope)
        _structure(node, user)
    _use(block.results, scope, "a block's result")


def _alike(these: Iterable[Value], those: Iterable[Value]) -> bool:
    """Whether they agree in kind, dtype and rank. Their sizes may differ."""

    def outline(value: Value) -> tuple[object, ...]:
        kind = value.type
        if isinstance(kind, TensorType):
            return TensorType, kind.dtype, kind.ndim
        return type(kind), kind.dtype if isinstance(kind, BoxType | Nothing) else None

    return list(map(outline, these)) == list(map(outline, those))


def _structure(node: Node, user: str) -> None:
    match node.op:
        case Constant(array):
            assert [output.type for output in node.outputs] == [array.type], f"{user} differs from its data"
        case Read():
            assert sum(x.size for x in node.inputs) == len(node.defines), f"{user} needs one symbol per element"
            assert not any(x.dtype.is_float for x in node.inputs), f"{user} reads floats"
        case If():
            assert len(node.blocks) == 2, f"{user} needs two blocks"
            assert all(_alike(block.results, node.outputs) for block in node.blocks), f"the branches of {user} differ"
            assert set(node.defines) <= _axes(node.outputs), f"{user} defines a symbol that is no axis"
        case Loop():
            (block,) = node.blocks
            state = len(node.inputs)
            assert _alike(block.params, node.inputs) and _alike(block.results, node.outputs), f"{user} is mistyped"
            assert _alike(block.params, block.results[:state]), f"the state of {user} changes its type"
            last = block.nodes[-1].op
            assert isinstance(last, Iterate), f"{user} does not end in Iterate"
            assert len(block.defines) - 1 == len(node.op.sizes) == len(last.sizes) < len(node.defines), (
                f"the sizes of {user} are miscounted"
            )
        case MakeClosure():
            (block,) = node.blocks
            kind = node.outputs[0].type
            assert isinstance(kind, FunctionType) and len(block.params) == len(kind.params) + 1, f"{user} is mistyped"
            assert set(block.defines) <= _axes(block.params), f"a symbol of {user} is no axis of a parameter"
        case Call():
            kind = node.inputs[0].type
            assert isinstance(kind, FunctionType) and len(kind.params) + 1 == len(node.inputs), f"{user} is mistyped"
            assert set(node.defines) <= _axes(node.outputs), f"{user} defines a symbol that is no axis"
        case Fused():
            (block,) = node.blocks
            operands = node.inputs[: len(block.params)]  # The counts that it loads may follow.
            assert _alike(block.params, operands) and _alike(block.results, node.outputs), f"{user} is mistyped"
