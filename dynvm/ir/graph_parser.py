"""Reads the text that `graph_text` writes. Python's parser finds the syntax; nothing is executed."""

import ast
import base64
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dynvm.errors import ScriptError
from dynvm.ir import dtypes, objects, sizes
from dynvm.ir.graph import OPERATORS, Array, Block, Function, Node, TensorType, Value
from dynvm.ir.graph_verifier import verify_function
from dynvm.ir.messages import Message
from dynvm.ir.size_text import ARITHMETIC
from dynvm.ir.sizes import Symbol


def parse_function(text: str) -> Function:
    """The function that `text` spells. Its operators must have been imported."""
    parser = _Parser()
    try:
        (definition,) = ast.parse(text).body
        body = parser.block(definition)
        function = Function(body, parser.output_names, parser.defaults)
        verify_function(function)
    except SyntaxError as error:
        raise ScriptError(f"graph text, line {error.lineno}: {error.msg}") from None
    except KeyError as error:
        raise ScriptError(f"graph text, line {parser.line}: {error} is not defined") from None
    except (AssertionError, AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise ScriptError(f"graph text, line {parser.line}: {error}") from None
    return function


def _array(kind: TensorType, data: str | tuple[float, ...] | None = None) -> Array:
    dtype, shape = kind.dtype.numpy, tuple(map(operator.index, kind.shape))
    if data is None:
        return Array(np.zeros(shape, dtype))
    flat = np.frombuffer(base64.b64decode(data), dtype) if isinstance(data, str) else np.array(list(data), dtype)
    return Array(flat.reshape(shape))


def _call_to(name: str, node: ast.stmt) -> ast.Call | None:
    match node:
        case ast.Expr(ast.Call(ast.Name(called)) as call) if called == name:
            return call
    return None


class _Parser:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = {**dtypes.BY_NAME, "inf": math.inf, "nan": math.nan}
        self.functions: dict[str, Callable[..., object]] = {
            **sizes.FUNCTIONS,
            **OPERATORS,
            "array": _array,
            "message": Message.of,
        }
        self.functions |= objects.CLASSES
        self.output_names: tuple[str, ...] = ()
        self.defaults: dict[str, Array] = {}
        self.line = 1

    def block(self, definition: ast.stmt) -> Block:
        if not isinstance(definition, ast.FunctionDef) or not isinstance(definition.body[-1], ast.Return):
            raise ValueError("expected a `def` that ends in `return`")
        *statements, last = definition.body
        defines: tuple[Symbol, ...] = ()
        if statements and (call := _call_to("define", statements[0])):
            defines = self.define(call.args)
            del statements[0]
        renamed = {ast.unparse(c.args[0]): self.item(c.args[1]) for s in statements if (c := _call_to("named", s))}
        params = tuple(self.bind(a.arg, a.annotation, renamed.get(a.arg)) for a in definition.args.args)
        nodes: list[Node] = []
        annotations: dict[str, ast.expr] = {}
        for statement in statements:
            self.line = statement.lineno
            if call := _call_to("default", statement):
                self.defaults[self.item(call.args[0]).name] = self.item(call.args[1])
            elif not _call_to("named", statement):
                nodes += self.statement(statement, annotations)
        self.line = last.lineno
        assert isinstance(last, ast.Return)
        if isinstance(last.value, ast.Dict):
            self.output_names = tuple(map(self.item, last.value.keys))
            results = tuple(map(self.item, last.value.values))
        else:
            results = self.item(last.value) if last.value else ()
        return Block(params, tuple(nodes), results if isinstance(results, tuple) else (results,), defines)

    def statement(self, statement: ast.stmt, annotations: dict[str, ast.expr]) -> list[Node]:
        targets: list[Any] = []
        blocks = statement.body if isinstance(statement, ast.With) else []
        call: ast.expr | None
        match statement:
            case ast.AnnAssign(ast.Name(name) as target, annotation, call):
                annotations[name], targets = annotation, [target]
                if call is None:
                    return []
            case ast.Assign([ast.Tuple(targets)], call) | ast.With([ast.withitem(call, ast.List(targets))]):
                pass
            case ast.Expr(call) | ast.With([ast.withitem(call, None)]):
                pass
            case _:
                raise ValueError("expected a node")
        if not isinstance(call, ast.Call):
            raise ValueError("expected an operator")
        keywords: dict[str, Any] = {str(keyword.arg): keyword.value for keyword in call.keywords}
        inner = tuple(map(self.block, blocks))
        defines = self.define(keywords.pop("define").elts) if "define" in keywords else ()
        attributes = {name: self.item(value) for name, value in keywords.items()}
        origin = attributes.pop("at", "")
        op = OPERATORS[ast.unparse(call.func)](**attributes)
        inputs = tuple(map(self.item, call.args))
        outputs = tuple(self.bind(target.id, annotations[target.id]) for target in targets)
        return [Node(op, inputs, outputs, defines, inner, origin)]

    def bind(self, name: str, annotation: ast.expr | None, given_name: str | None = None) -> Value:
        kind = self.item(annotation)
        if not isinstance(kind, TensorType | objects.ObjectType):
            raise ValueError(f"{name} needs a type")
        self.scope[name] = value = Value(kind, name if given_name is None else given_name)
        return value

    def define(self, definitions: list[ast.expr]) -> tuple[Symbol, ...]:
        symbols = []
        for definition in definitions:
            match definition:
                case ast.Name(name):
                    symbols.append(Symbol(name))
                case ast.Call(ast.Name("at_most"), [ast.Name(name), upper]):
                    symbols.append(Symbol(name, 0, self.item(upper)))
                case ast.Call(ast.Name("between"), [ast.Name(name), lo, upper]):
                    symbols.append(Symbol(name, self.item(lo), self.item(upper)))
                case _:
                    raise ValueError("expected the definition of a symbol")
            self.scope[name] = symbols[-1]
        return tuple(symbols)

    def item(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.scope[name]
            case ast.Tuple(items):
                return tuple(map(self.item, items))
            case ast.UnaryOp(ast.USub(), operand):
                return -self.item(operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in ARITHMETIC:
                operands = self.item(left), self.item(right)
                if all(map(sizes.is_size, operands)):
                    return ARITHMETIC[type(sign)](*operands)
            case ast.Subscript(ast.Name(name), index):
                shape = self.item(index)
                return TensorType(dtypes.BY_NAME[name], shape if isinstance(shape, tuple) else (shape,))
            case ast.Call(ast.Name(name), args, keywords):
                named = {str(keyword.arg): self.item(keyword.value) for keyword in keywords}
                return self.functions[name](*map(self.item, args), **named)
        raise ValueError(f"cannot read `{ast.unparse(node) if node else ''}`")
