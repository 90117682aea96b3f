"""The graph IR as text. It is a subset of Python's syntax, and `graph_parser` reads it back.

    def main(x: float32[n, 4]):
        define(n)
        y: int64[found, 2] = ArgWhere(x, by_axis=False, define=(at_most(found, 4 * n),), at='node "nonzero"')
        return {'y': y}

A node with blocks is a `with` statement that holds one `def block` for each. Several outputs are annotated on
lines of their own, above the node.
"""

import base64

import attrs
import numpy as np

from dynvm.ir import dtypes, objects, sizes
from dynvm.ir.frozen import Frozen
from dynvm.ir.graph import OPERATORS, Array, Block, Function, Node, Operator, TensorType, Value, attributes_of
from dynvm.ir.messages import Message
from dynvm.ir.names import Names
from dynvm.ir.sizes import SizeExpr, Symbol

_WORDS = ("define", "at_most", "between", "array", "message", "box", "block", "named", "default", "inf", "nan")
_INLINE_ELEMENTS = 16


def format_function(function: Function, weights: bool = True, origins: bool = True) -> str:
    """Without `weights`, the data of large constants is left out and reads back as zeros."""
    printer = _Printer(weights, origins)
    printer.block("main", function.body, "", function)
    return "\n".join(printer.lines) + "\n"


@attrs.define
class _Printer:
    weights: bool
    origins: bool
    lines: list[str] = attrs.Factory(list)
    names: Names = attrs.Factory(
        lambda: Names([*_WORDS, *OPERATORS, *objects.CLASSES, *dtypes.BY_NAME, *sizes.FUNCTIONS])
    )

    def name(self, thing: Value | Symbol) -> str:
        return self.names(thing, thing.name)

    def block(self, title: str, block: Block, indent: str, function: Function | None = None) -> None:
        params = ", ".join(map(self.annotated, block.params))
        self.lines.append(f"{indent}def {title}({params}):")
        indent += "    "
        if block.defines:
            self.lines.append(f"{indent}define({', '.join(map(self.definition, block.defines))})")
        for param in block.params if function else ():
            if self.name(param) != param.name:
                self.lines.append(f"{indent}named({self.name(param)}, {param.name!r})")
            if function and param.name in function.defaults:
                self.lines.append(f"{indent}default({self.name(param)}, {self.item(function.defaults[param.name])})")
        for node in block.nodes:
            self.node(node, indent)
        results = list(map(self.name, block.results))
        if function:
            pairs = ", ".join(f"{name!r}: {result}" for name, result in zip(function.output_names, results))
            self.lines.append(f"{indent}return {{{pairs}}}")
        else:
            self.lines.append(f"{indent}return {', '.join(results)}".rstrip())

    def node(self, node: Node, indent: str) -> None:
        arguments = [*map(self.name, node.inputs), *self.attributes(node.op)]
        if node.defines:
            arguments.append(f"define={_tuple(list(map(self.definition, node.defines)))}")
        if node.origin and self.origins:
            arguments.append(f"at={node.origin!r}")
        call = f"{type(node.op).__name__}({', '.join(arguments)})"
        if len(node.outputs) == 1 and not node.blocks:
            self.lines.append(f"{indent}{self.annotated(node.outputs[0])} = {call}")
            return
        self.lines.extend(indent + self.annotated(output) for output in node.outputs)
        targets = ", ".join(map(self.name, node.outputs))
        if node.blocks:
            self.lines.append(f"{indent}with {call}{targets and f' as [{targets}]'}:")
            for block in node.blocks:
                self.block("block", block, indent + "    ")
        else:
            self.lines.append(f"{indent}{targets and targets + ' = '}{call}")

    def annotated(self, value: Value) -> str:
        return f"{self.name(value)}: {self.item(value.type)}"

    def definition(self, symbol: Symbol) -> str:
        name, upper = self.name(symbol), self.item(symbol.upper)
        if symbol.lo:
            return f"between({name}, {symbol.lo}, {upper})"
        return name if symbol.upper == sizes.MAX_DIM else f"at_most({name}, {upper})"

    def attributes(self, op: object) -> list[str]:
        return [f"{name}={self.item(value)}" for name, value in attributes_of(op).items()]

    def item(self, item: object) -> str:
        match item:
            case SizeExpr():
                return sizes.format_size(item, self.name)
            case tuple():
                return _tuple(list(map(self.item, item)))
            case TensorType(dtype, shape):
                return f"{dtype}[{', '.join(map(self.item, shape)) or '()'}]"
            case Message():
                return f"message({', '.join(self.item(part) for part in item.parts if part != '')})"
            case Operator():
                return f"{type(item).__name__}({', '.join(self.attributes(item))})"
            case Array():
                return f"array({self.item(item.type)}{self.data(item.data)})"
        if (attrs.has(type(item)) or isinstance(item, Frozen)) and not isinstance(item, dtypes.DType):
            return f"{type(item).__name__}({', '.join(self.attributes(item))})"
        return repr(item)

    def data(self, data: np.ndarray) -> str:
        if data.dtype == dtypes.string.numpy:
            data = data.view(dtypes.string.storage.numpy)
        if data.size <= _INLINE_ELEMENTS:
            return f", {_tuple([str(element) for element in data.flat])}"
        return f", {base64.b64encode(data.tobytes()).decode()!r}" if self.weights else ""


def _tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
