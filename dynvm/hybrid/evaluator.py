"""The partial evaluator that every compiled use of hybrid script shares.

It runs a script's syntax tree. What is known now is plain Python; a subclass says what it means to compute with,
branch on, and loop over a value that is known only at run time.
"""

from __future__ import annotations

import ast
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from dynvm.errors import ScriptError
from dynvm.hybrid.intrinsics import Range
from dynvm.hybrid.script import Script, unbind
from dynvm.hybrid.values import is_dynamic
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_
from dynvm.ir.exprs import Expr, Var
from dynvm.ir.messages import Message

OPERATORS: dict[type, Callable[..., object]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.LShift: operator.lshift},
    **{ast.RShift: operator.rshift, ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
}
ON_SIZES: dict[Callable[..., object], Callable[..., sizes.Size]] = {
    **{plain: plain for plain in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    operator.neg: operator.neg,
    operator.eq: sizes.equal,
    operator.ne: lambda a, b: 1 - sizes.equal(a, b),
    operator.lt: sizes.less,
    operator.le: sizes.less_equal,
    operator.gt: lambda a, b: sizes.less(b, a),
    operator.ge: lambda a, b: sizes.less_equal(b, a),
    min: sizes.minimum,
    max: sizes.maximum,
    abs: lambda a: sizes.maximum(a, -a),
}
UNDEFINED = object()  # of a name that a path does not bind
UNREACHABLE = object()  # what a path gives that never gets to its end


@attrs.frozen(eq=False)
class Exit:
    """Why a block stopped early: "return" with a value, "break", "continue", or "gone" by a jump at run time."""

    how: str
    value: Any = None


GONE = Exit("gone")


@attrs.define(eq=False)
class ScriptFrame:
    script: Script
    names: dict[str, Any]
    depth: int  # of calls
    line: int = 1
    unrolling: bool = False  # whether the innermost loop runs at compile time


def assigned_names(body: Iterable[ast.AST]) -> list[str]:
    return list(dict.fromkeys(name for part in body for name in _stored_by(part)))


@functools.cache
def _stored_by(part: ast.AST) -> tuple[str, ...]:
    return tuple(node.id for node in ast.walk(part) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))


@functools.cache
def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


@functools.cache
def _is_quiet(node: ast.expr) -> bool:
    """Whether it is one value, and calls nothing that could change another."""
    return not any(isinstance(part, ast.Call | ast.Starred) for part in ast.walk(node))


class Evaluator:
    frame: ScriptFrame

    def __init__(self) -> None:
        self.special: dict[Callable[..., object], Callable[..., object]] = {
            min: functools.partial(self._extreme, min),
            max: functools.partial(self._extreme, max),
            abs: functools.partial(self.operate, abs),
            all: lambda items: self._short_circuit(True, (functools.partial(self.truth, i) for i in items), True),
            any: lambda items: self._short_circuit(False, (functools.partial(self.truth, i) for i in items), False),
            range: functools.partial(Range.over, "serial"),
        }

    # What a subclass decides

    def compute(self, operation: Callable[..., Any], *operands: Any) -> Any:
        """Apply one of Python's operators, some operand being dynamic."""
        raise NotImplementedError

    def fork(self, condition: Any, then: Callable[[], object], otherwise: Callable[[], object]) -> Any:
        """Evaluate both paths of a dynamic condition and merge what they give."""
        raise NotImplementedError

    def require(self, condition: Any, message: Message) -> None:
        raise NotImplementedError

    def loop(self, node: ast.For | ast.While, over: Range | None) -> Exit | None:
        raise NotImplementedError

    def decided(self, node: ast.If, body: list[ast.stmt]) -> Exit | None:
        """Run the path of an `if` whose condition is known now."""
        return self.block(body)

    def jump(self, how: str, value: object = None) -> Exit:
        return Exit(how, value)

    def uneven_exit(self) -> Exception:
        return self.refuse("a loop that is unrolled cannot be left under a condition known only at run time")

    def keep(self, name: str, value: object) -> Any:
        """`value` as it is now, fit to be remembered under a name."""
        return value

    def in_order(self, parts: Iterable[Callable[[], object]]) -> list[Any]:
        """What each part gives, as it was before the later ones ran."""
        return [part() for part in parts]

    def is_flag(self, value: Expr | sizes.SizeExpr) -> bool:
        """Whether a dynamic value is its own truth."""
        return value.dtype is bool_ if isinstance(value, Expr) else value.lo >= 0 and value.hi <= 1

    def assign(self, name: str, value: object) -> None:
        self.frame.names[name] = self.keep(name, value)

    def get(self, owner: Any, key: Any, attribute: bool) -> Any:
        return getattr(owner, key) if attribute else owner[key]

    def put(self, owner: Any, key: Any, value: Any, attribute: bool) -> None:
        raise TypeError(f"cannot assign into {type(owner).__name__}")

    # Calls

    def is_special(self, callee: object) -> bool:
        return callable(callee) and callee.__hash__ is not None and callee in self.special

    def call(self, callee: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_special(callee):
            return self.special[callee](*args, **kwargs)
        if (found := unbind(callee)) is None:
            return callee(*args, **kwargs)  # any other Python runs now, as a macro
        script, bound = found
        arguments = script.signature.bind(*bound, *args, **kwargs)
        arguments.apply_defaults()
        names = {name: self.keep(name, value) for name, value in arguments.arguments.items()}
        caller = getattr(self, "frame", None)
        self.frame = frame = ScriptFrame(script, names, caller.depth + 1 if caller else 0)
        try:
            ending = self.block(script.body)
        except (TypeError, ValueError, NameError, AttributeError, LookupError, ArithmeticError) as error:
            raise script.error(str(error), frame.line) from error
        except RecursionError:
            if caller:
                raise
            raise script.error("helpers are inlined, so their recursion must end at compile time", frame.line) from None
        finally:
            self.frame = caller  # type: ignore[assignment]
        assert ending is not None
        return UNREACHABLE if ending is GONE and caller else ending.value

    def refuse(self, problem: str) -> ScriptError:
        return self.frame.script.error(problem, self.frame.line)

    # Statements

    def block(self, body: list[ast.stmt]) -> Exit | None:
        for position, statement in enumerate(body):
            self.frame.line = statement.lineno
            if isinstance(statement, ast.If) and _returns(statement):
                # What follows is part of whichever branch does not return.
                return self.branch(statement, body[position + 1 :])
            if ending := self.statement(statement):
                return ending
        return None

    def statement(self, node: ast.stmt) -> Exit | None:
        match node:
            case ast.Assign(targets, value):
                result = self.value(value)
                if len(targets) > 1:  # the first store may change what the value is computed from
                    result = self.keep("value", result)
                for target in targets:
                    self.store(target, result)
            case ast.AnnAssign(target, _, given) if given:
                self.store(target, self.value(given))
            case ast.AugAssign(ast.Subscript(owner, key), sign, value):
                tensor, index = self.value(owner), self.value(key)
                index, old, change = self.in_order(
                    [lambda: index, lambda: self.get(tensor, index, False), lambda: self.value(value)]
                )
                self.put(tensor, index, self.operate(OPERATORS[type(sign)], old, change), False)
            case ast.AugAssign(target, sign, value):
                self.store(target, self.operate(OPERATORS[type(sign)], *self.values([target, value])))
            case ast.Expr(value):
                self.value(value)
            case ast.If():
                return self.branch(node, [])
            case ast.For():
                over = self.value(node.iter)
                return self.loop(node, over) if isinstance(over, Range) else self.unroll(node, iter(over))
            case ast.While():
                return self.loop(node, None)
            case ast.Assert(test, message):
                holds = self.condition(test)
                if holds is not True:
                    self.require(
                        holds, Message.of(self.value(message) if message else f"`{ast.unparse(test)}` is false")
                    )
                return GONE if holds is False else None
            case ast.Return(given):
                return self.jump("return", self.value(given) if given else None)
            case ast.Break() | ast.Continue():
                how = type(node).__name__.lower()
                return Exit(how) if self.frame.unrolling else self.jump(how)
        return None

    def unroll(self, node: ast.For | ast.While, items: Iterator[object]) -> Exit | None:
        frame = self.frame
        outer = frame.unrolling
        frame.unrolling = True
        self.forget_counter(node)
        try:
            for item in items:
                if isinstance(node, ast.For):
                    self.store(node.target, item)
                if (ending := self.block(node.body)) and ending.how != "continue":
                    return None if ending.how == "break" else ending
            return None
        finally:
            frame.unrolling = outer
            self.forget_counter(node)

    def forget_counter(self, node: ast.For | ast.While) -> list[str]:
        """A loop's variable belongs to that loop alone."""
        counter = assigned_names([node.target]) if isinstance(node, ast.For) else []
        for name in counter:
            earlier = self.frame.names.pop(name, None)
            if isinstance(earlier, Var) and earlier.mutable:
                raise self.refuse(f"`{name}` cannot both count this loop and be carried by an outer one")
        return counter

    def branch(self, node: ast.If, rest: list[ast.stmt]) -> Exit | None:
        condition = self.condition(node.test)
        if isinstance(condition, bool):
            return self.decided(node, (node.body if condition else node.orelse) + rest)
        frame = self.frame
        before = frame.names
        changed = assigned_names([node, *rest])
        endings = set()

        def path(body: list[ast.stmt]) -> object:
            frame.names = dict(before)
            ending = self.block(body + rest)
            if ending is GONE:
                return UNREACHABLE
            endings.add(ending.how if ending else None)
            return ending.value if ending else tuple(frame.names.get(name, UNDEFINED) for name in changed)

        merged = self.fork(condition, lambda: path(node.body), lambda: path(node.orelse))
        frame.names = before
        frame.line = node.lineno
        if not endings:
            return GONE
        if endings == {"return"}:
            return Exit("return", merged)
        if endings != {None}:
            raise self.uneven_exit()
        for name, value in zip(changed, merged):
            before[name] = value
            if value is UNDEFINED:
                del before[name]
        return None

    def store(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.assign(name, value)
            case ast.Tuple(parts):
                values = list(self.keep("item", tuple(value)))
                for position, part in enumerate(parts):
                    if isinstance(part, ast.Starred):
                        end = len(values) - (len(parts) - position - 1)
                        values[position:end] = [tuple(values[position:end])]
                for part, item in zip(parts, values, strict=True):
                    self.store(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript(owner, key):
                self.put(self.value(owner), self.value(key), value, False)
            case ast.Attribute(owner, name):
                self.put(self.value(owner), name, value, True)

    # Expressions

    def value(self, node: ast.expr) -> Any:
        # The commonest kinds come first, and without patterns, which are slow.
        if isinstance(node, ast.Name):
            names = self.frame.names
            return names[node.id] if node.id in names else self.frame.script.outer(node.id)
        if isinstance(node, ast.Attribute):
            return self.get(self.value(node.value), node.attr, True)
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.BinOp):
            return self.operate(OPERATORS[type(node.op)], *self.values([node.left, node.right]))
        if isinstance(node, ast.Subscript):
            return self.get(self.value(node.value), self.value(node.slice), False)
        match node:
            case ast.Call(callee, args, keywords):
                function = self.value(callee)
                positional = self.values(args)
                return self.call(function, *positional, **{str(k.arg): self.value(k.value) for k in keywords})
            case ast.Tuple(items):
                return self.values(items)
            case ast.Compare(left, signs, rights):
                return self._chain(lambda: self.value(left), signs, rights)
            case ast.UnaryOp(ast.Not(), operand):
                return self.operate(operator.eq, self.condition(operand), False)
            case ast.UnaryOp(sign, operand):
                return self.operate(OPERATORS[type(sign)], self.value(operand))
            case ast.BoolOp(sign, parts):
                return self._short_circuit(isinstance(sign, ast.And), (functools.partial(self.value, p) for p in parts))
            case ast.IfExp(test, then, otherwise):
                return self.choose(self.condition(test), lambda: self.value(then), lambda: self.value(otherwise))
            case ast.Slice(start, stop, step):
                return slice(*(part and self.value(part) for part in (start, stop, step)))
            case ast.GeneratorExp(item, clauses):
                outer = self.frame.names
                self.frame.names = dict(outer)
                generated = tuple(self._generate(item, clauses))
                self.frame.names = outer
                return generated
            case ast.FormattedValue(shown):
                return self.value(shown)
        assert isinstance(node, ast.JoinedStr), "an f-string is all else that `script` admits"
        return Message.of(*map(self.value, node.values))

    def values(self, nodes: list[ast.expr]) -> tuple[Any, ...]:
        if all(map(_is_quiet, nodes)):
            return tuple(map(self.value, nodes))

        def group(node: ast.expr) -> tuple[Any, ...]:
            return tuple(self.value(node.value)) if isinstance(node, ast.Starred) else (self.value(node),)

        return tuple(item for items in self.in_order(functools.partial(group, n) for n in nodes) for item in items)

    def condition(self, node: ast.expr) -> Any:
        """The truth of an expression. Here the operands of `and` and `or` need not share a type."""
        if isinstance(node, ast.BoolOp):
            parts = (functools.partial(self.condition, part) for part in node.values)
            return self.truth(self._short_circuit(isinstance(node.op, ast.And), parts))
        return self.truth(self.value(node))

    def operate(self, operation: Callable[..., Any], *operands: Any) -> Any:
        if operation in (operator.eq, operator.ne) and all(isinstance(operand, tuple) for operand in operands):
            same = len(operands[0]) == len(operands[1]) and self.special[all](
                self.operate(operator.eq, a, b) for a, b in zip(*operands)
            )
            return same if operation is operator.eq else self.operate(operator.eq, same, False)
        return self.compute(operation, *operands) if any(map(is_dynamic, operands)) else operation(*operands)

    def truth(self, value: object) -> Any:
        """A Python bool, or a dynamic condition."""
        value = self.compute(operator.ne, value, 0) if is_dynamic(value) else value
        return value if is_dynamic(value) else bool(value)

    def choose(self, condition: object, then: Callable[[], object], otherwise: Callable[[], object]) -> Any:
        condition = self.truth(condition)
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        return self.fork(condition, then, otherwise)

    def _short_circuit(self, conjunction: bool, parts: Iterator[Callable[[], object]], last: object = None) -> object:
        for part in parts:
            last = part()
            if is_dynamic(last) and not self.is_flag(last):
                last = self.keep("operand", last)
            condition = self.truth(last)
            if is_dynamic(condition):
                return self._undecided(conjunction, condition, last, parts)
            if condition != conjunction:
                break
        return last

    def _undecided(
        self, conjunction: bool, condition: Expr | sizes.SizeExpr, last: Any, parts: Iterator[Callable[[], object]]
    ) -> object:
        def stop() -> object:
            return not conjunction if self.is_flag(last) else last

        def rest() -> object:
            return self._short_circuit(conjunction, parts)

        if (following := next(parts, None)) is None:
            return last
        parts = itertools.chain([following], parts)
        return self.fork(condition, rest, stop) if conjunction else self.fork(condition, stop, rest)

    def _chain(self, first: Callable[[], object], signs: list[ast.cmpop], rights: list[ast.expr]) -> object:
        sign = signs[0]
        left, right = self.in_order([first, lambda: self.value(rights[0])])
        if isinstance(sign, (ast.Is, ast.IsNot)):
            result = (left is right) == isinstance(sign, ast.Is)
        elif isinstance(sign, (ast.In, ast.NotIn)):
            found = self.special[any](self.operate(operator.eq, left, item) for item in right)
            result = self.operate(operator.eq, found, isinstance(sign, ast.In))
        else:
            result = self.operate(OPERATORS[type(sign)], left, right)
        if len(signs) == 1:
            return result
        return self.choose(result, lambda: self._chain(lambda: right, signs[1:], rights[1:]), lambda: False)

    def _generate(self, item: ast.expr, clauses: list[ast.comprehension]) -> Iterator[object]:
        if not clauses:
            yield self.value(item)
            return
        for element in self.value(clauses[0].iter):
            for name in assigned_names([clauses[0].target]):
                self.frame.names.pop(name, None)
            self.store(clauses[0].target, element)
            if all(self.truth(self.value(test)) for test in clauses[0].ifs):
                yield from self._generate(item, clauses[1:])

    def _extreme(self, pick: Callable[..., object], *args: Any) -> object:
        return functools.reduce(functools.partial(self.operate, pick), args[0] if len(args) == 1 else args)
