"""Reads the text that `sizes.format_size` writes. Python's parser finds the syntax; nothing is executed."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping

from dynvm.ir import sizes
from dynvm.ir.sizes import Size

ARITHMETIC: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: sizes.floordiv,
    ast.LtE: sizes.less_equal,
    ast.Eq: sizes.equal,
}


def parse_size(text: str, names: Mapping[str, Size]) -> Size:
    """With integers for all the `names`, that is its value."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return names[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return ARITHMETIC[type(sign)](read(left), read(right))
            case ast.Call(ast.Name(name), args):
                return sizes.FUNCTIONS[name](*map(read, args))
        raise ValueError(f"`{text}` is no size")

    return read(_tree(text))


@functools.lru_cache(4096)
def _tree(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
