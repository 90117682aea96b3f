"""Finds the sizes nearest to those wished for that satisfy a model's conditions.

Variables are settled in order. Each condition is evaluated, on all the candidates at once, when its last variable is
reached, and a dead end goes back to the latest variable that had a part in it.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_MOST_STEPS = 400
_REACH = 4200  # every value this near to the lowest is a candidate


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, 0, a // np.where(b == 0, 1, b))


_OPERATIONS: dict[type | str, Callable[..., np.ndarray]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: _divide},
    **{ast.LtE: lambda a, b: (a <= b) * 1, ast.Eq: lambda a, b: (a == b) * 1},
    **{"min": np.minimum, "max": np.maximum, "broadcast": lambda a, b: np.where(a == 1, b, a)},
}


def _evaluate(node: ast.expr, values: Mapping[str, Any]) -> Any:
    """As `parse_size` on integers, but on arrays of them."""
    match node:
        case ast.Constant(int(value)):
            return np.int64(min(value, (1 << 63) - 1))
        case ast.Name(name):
            return values[name]
        case ast.UnaryOp(_, operand):
            return -_evaluate(operand, values)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _OPERATIONS[type(sign)](_evaluate(left, values), _evaluate(right, values))
        case ast.Call(ast.Name(name), args):
            found = [_evaluate(arg, values) for arg in args]
            return np.where(*found) if name == "select" else functools.reduce(_OPERATIONS[name], found)
    raise AssertionError(f"`{ast.unparse(node)}` is no size")


def _conjuncts(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "min":
        return [part for arg in node.args for part in _conjuncts(arg)]
    return [node]


def names_in(text: str | ast.expr) -> set[str]:
    nodes = list(ast.walk(ast.parse(text, mode="eval") if isinstance(text, str) else text))
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in called}


def numbers_in(texts: Iterable[str]) -> set[int]:
    nodes = (node for text in texts for node in ast.walk(ast.parse(text, mode="eval")))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, int)}


class _NotEmpty(ast.NodeTransformer):
    """Resolves each choice that asks only whether a size is 0, for one that is not."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Name("select"), [ast.Compare(ast.Constant(1), [ast.LtE()]), chosen, _]):
                return chosen
        return node


def usual_equalities(conditions: Iterable[str]) -> Iterator[str]:
    """The equalities that `conditions` ask for unless a size is 0, as those of `Concat` do.

    A solver that knew only the conditions would meet them by leaving inputs empty, which tests little.
    """
    for text in conditions:
        for part in _conjuncts(ast.parse(text, mode="eval").body):
            match part:
                case ast.Call(ast.Name("max"), [ast.Compare(ops=[ast.Eq()]), ast.Compare(ops=[ast.Eq()])] as either):
                    others = [each for each in either if not re.fullmatch(r".* == 0|0 == .*", ast.unparse(each))]
                    if len(others) == 1:
                        yield ast.unparse(_NotEmpty().visit(others[0]))


class Solver:
    """`ranges` has the lowest and highest value of each variable."""

    def __init__(self, ranges: Mapping[str, tuple[int, int]], conditions: Iterable[str]) -> None:
        self._ranges, self._order, conditions = ranges, list(ranges), list(dict.fromkeys(conditions))
        self._numbers = [n + step for n in numbers_in(conditions) if _REACH < n < 1 << 24 for step in (-1, 0, 1)]
        self._due: dict[str, list[tuple[ast.expr, set[str]]]] = {name: [] for name in ranges}
        for part in (part for text in conditions for part in _conjuncts(ast.parse(text, mode="eval").body)):
            if names := names_in(part):
                self._due[max(names, key=self._order.index)].append((part, names))
        self._involved = {name: set().union(*(names for _, names in due)) - {name} for name, due in self._due.items()}
        self._valid = functools.lru_cache(512)(self._valid_values)

    def solve(self, wishes: Mapping[str, int], fixed: Mapping[str, int]) -> dict[str, int] | None:
        values, left, blamed = dict[str, int](), dict[str, list[int]](), dict[str, set[str]]()
        at = 0
        for _ in range(_MOST_STEPS + len(self._order)):
            if at == len(self._order):
                return values
            if (name := self._order[at]) not in left:
                left[name] = self._nearest(name, values, wishes.get(name, 1), fixed)
                blamed[name] = set(self._involved[name])
            if left[name]:
                values[name], at = left[name].pop(), at + 1
                continue
            if not (culprits := blamed[name]):
                return None
            at = max(map(self._order.index, culprits))
            blamed[self._order[at]] |= culprits - {self._order[at]}
            for later in self._order[at + 1 :]:
                left.pop(later, None)
        return None

    def _nearest(self, name: str, values: Mapping[str, int], wish: int, fixed: Mapping[str, int]) -> list[int]:
        """The values to try, from last to first."""
        known = tuple((other, values[other]) for other in sorted(self._involved[name]))
        if name in fixed:
            return self._passing(name, dict(known), np.array([fixed[name]])).tolist()
        valid = self._valid(name, known)
        if not self._range(name).start <= wish < self._range(name).stop:
            valid = np.append(valid, self._passing(name, dict(known), np.array([wish])))
        if len(valid) and wish % 3 and wish > 2 * valid.max() + 2:  # or most would land on the highest
            wish = int(valid[wish % len(valid)])
        ranked = valid[np.argsort(np.abs(valid - wish), kind="stable")]
        # A few neighbours, and then ever further ones, since what fails at a value often fails all round it.
        picks = [*range(min(len(ranked), 34)), *(at for at in (48 << step for step in range(7)) if at < len(ranked))]
        return ranked[picks[::-1]].tolist()

    def _range(self, name: str) -> range:
        lo, hi = self._ranges[name]
        start = max(lo, min(hi, 0) - 8)
        return range(start, min(hi, start + _REACH) + 1)

    def _valid_values(self, name: str, known: tuple[tuple[str, int], ...]) -> np.ndarray:
        near = self._range(name)
        candidates = np.union1d(
            np.arange(near.start, near.stop), np.array([*self._numbers, *(v for _, v in known)], int)
        )
        return self._passing(name, dict(known), candidates)

    def _passing(self, name: str, known: Mapping[str, int], candidates: np.ndarray) -> np.ndarray:
        lo, hi = self._ranges[name]
        candidates = candidates[(lo <= candidates) & (candidates <= hi)]
        with np.errstate(over="ignore"):
            for condition, _ in self._due[name]:
                candidates = candidates[_evaluate(condition, {**known, name: candidates}) != 0]
        return candidates
