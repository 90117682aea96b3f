"""Statements by which one thread works on several elements of a formula at once, and holds them in registers.

The work goes in *stages*, each a short loop over the thread's elements that the compiler unrolls. Loads have the first
stages to themselves, so that they are all under way before any is waited for. What one stage computes and a later one
needs is held in a local array, so nothing is loaded or computed twice.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import const_range
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DType, bool_, pointer_to, stored_as, uint16, uint32
from dynvm.ir.exprs import Choose, Expr, Guard, Load, Op, Var, as_expr, cast, is_plain, size_of, var_of, walk
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.te.placer import Level, Placer

# Beyond these, the compiler would not unroll a stage, or the registers would not hold what is loaded.
_MOST_OPERATIONS, _MOST_HELD = 120, 64


@attrs.frozen
class Elements:
    """A thread's elements: `turns` runs of `run` neighbours. `turn` and `within` stand for any one of them."""

    turns: int
    run: int
    turn: Size
    within: Size
    has_run: Size = 1  # the condition that the run at `turn` is inside the tensor, or starts there
    has_element: Size = 1  # the further condition for the element at `within`, where the last run may be short

    @staticmethod
    def of(turns: int, run: int) -> Elements:
        counters = (Symbol(name, upper=count - 1) if count > 1 else 0 for name, count in (("turn", turns), ("at", run)))
        return Elements(turns, run, *counters)

    def at(self, size: Size, within: int) -> Size:
        return sizes.substitute(size, {self.within: within})

    def step(self, load: Expr) -> Size | None:
        """How far apart the elements are that `load` reads for one run, if they may be an aligned vector."""
        position = size_of(load.args[1]) if isinstance(load, Load) and self.run > 1 else None
        if position is None or not is_plain(position):
            return None
        first = self.at(position, 0)
        step = self.at(position, 1) - first
        is_aligned = all(factor % self.run == 0 for factor in sizes.terms_of(first).values())
        is_even = position == first + step * self.within
        return step if is_aligned and is_even and sizes.bounds(step) in ((0, 1), (1, 1)) else None


def longest_run(value: Expr, index: Shape, output: KernelTensor | None) -> int:
    """How many neighbours make a vector in the widest tensor that is streamed. `value` is the element at `index`.

    What is broadcast along the first axis, such as a bias, stays in the cache, and may take several vectors.
    """
    outermost, placer = set([as_expr(at) for at in index if at != 0][:1]), Placer()
    streamed: list[Any] = [node for node in walk([value]) if isinstance(node, Load) and outermost <= placer.free(node)]
    widths = [x.dtype.itemsize for x in (*streamed, output) if x is not None]
    return cuda.VECTOR_BYTES // max(widths, default=cuda.VECTOR_BYTES)


def always_evaluated(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda node: True) -> list[Expr]:
    """As `walk`, but not into the arms of a choice."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found and enter(node):
            for arg in node.args[:1] if isinstance(node, Choose) else node.args:
                visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


class Stages:
    """`values` are what the stages after the loads compute, in order. A later one may use a fold of an earlier one."""

    def __init__(self, elements: Elements, values: Sequence[Expr], totals: Iterable[Var] = ()) -> None:
        self.elements, self.values, self.placer = elements, values, Placer()
        self.counters = [var_of(each) for each in (elements.turn, elements.within) if isinstance(each, Symbol)]
        self.loads = self._loads_by_depth(set(totals))
        self.wanted = self._needed_again()
        self.held: dict[Expr, Expr] = {}  # for each of those that has been computed, its element in a local array

    @property
    def body(self) -> list[loops.Stmt]:
        return self.placer.levels[-1].body

    @property
    def fits(self) -> bool:
        operations = sum(1 for node in walk(self.values, lambda node: node.size is None) if isinstance(node, Op))
        words = sum(sizes.ceildiv(load.dtype.itemsize, 4) for level in self.loads for load in level)
        return operations <= _MOST_OPERATIONS and words * self.elements.turns * self.elements.run <= _MOST_HELD

    def varies(self, node: Expr) -> bool:
        return not self.placer.free(node).isdisjoint(self.counters)

    def _loads_by_depth(self, totals: set[Var]) -> list[list[Expr]]:
        """First those that need no other, and then those whose addresses come from them. A choice may hide loads."""
        depths: dict[Expr, int] = {}
        levels: list[list[Expr]] = []
        for node in always_evaluated(self.values, self.varies):
            depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0)
            if isinstance(node, Load | Choose) and _can_be_held(node) and totals.isdisjoint(self.placer.free(node)):
                levels += [[]] if depths[node] == len(levels) else []
                levels[depths[node]].append(node)
                depths[node] += 1
        return levels

    def _needed_again(self) -> set[Expr]:
        earlier: set[Expr] = set()
        wanted: set[Expr] = set()

        def is_new(node: Expr) -> bool:
            if node in earlier and _can_be_held(node):
                wanted.add(node)
                return False
            return self.varies(node)

        for roots in (*self.loads, *([value] for value in self.values)):
            earlier.update(always_evaluated(roots, is_new))
        return wanted

    # Statements

    def load(self) -> None:
        for level in self.loads:
            steps = {load: step for load in level if (step := self.elements.step(load)) is not None}
            if narrow := [load for load in level if load not in steps]:
                self.body.extend(self._stage(narrow))
            if steps:
                self._load_vectors(steps)

    def _load_vectors(self, steps: dict[Expr, Size]) -> None:
        """Only the run can tell whether a caller's buffer is aligned, or whether an axis is broadcast."""
        elements, one_by_one = self.elements, self._stage(list(steps))
        conditions = [cast(each, bool_) for each in dict.fromkeys([self._is_whole_run, *steps.values()]) if each != 1]
        reads: list[loops.Stmt] = []
        for load in steps:
            source = buffer(load.args[0], (sizes.MAX_DIM,))
            conditions.append(cuda.is_aligned(source, min(elements.run * load.dtype.itemsize, cuda.VECTOR_BYTES)))
            reads += _script(_read_run, source, self._first(load.args[1]), self._run_of(self.held[load]))
        self.body.append(loops.If(functools.reduce(operator.and_, conditions), self._each_run(reads), one_by_one))

    def fold(self, combine: str, value: Expr) -> Var:
        """The variable that then holds the fold of the thread's own elements of `value`."""
        total = Var("part", value.dtype, mutable=True)
        self.body.append(loops.Let(total, exprs.identity(combine, value.dtype)))
        self.body.extend(self._stage([value], lambda term: loops.Assign(total, exprs.op(combine, total, term))))
        return total

    def store(self, value: Expr, output: KernelTensor, index: Shape) -> None:
        """The runs of `output` are aligned vectors, since the VM allocates it."""
        place = output[index]
        if self.elements.run == 1:
            self.body.extend(self._stage([value], lambda element: output.store(index, element)))
            return
        result = self._local(value)
        self.body.extend(self._stage([value], lambda element: _store(result, element)))
        target = buffer(place.args[0], (sizes.MAX_DIM,))
        whole = self._each_run(_script(_write_run, target, self._first(place.args[1]), self._run_of(result)))
        if self._is_whole_run == 1:
            self.body.extend(whole)
        else:
            one_by_one = self._stage([result], lambda element: output.store(index, element))
            self.body.append(loops.If(cast(self._is_whole_run, bool_), whole, one_by_one))

    @property
    def _is_whole_run(self) -> Size:
        return self.elements.at(self.elements.has_element, self.elements.run - 1)

    def _first(self, position: Any) -> Size:
        return self.elements.at(position.size, 0)

    def _local(self, like: Expr) -> Load:
        """The present element of a new local array."""
        elements, array = self.elements, Var("held", pointer_to(like.dtype))
        self.placer.levels[0].body.append(loops.Allocate(array, as_expr(elements.turns * elements.run)))
        return Load(array, elements.turn * elements.run + elements.within)

    def _run_of(self, local: Expr) -> KernelTensor:
        return buffer(local.args[0], (self.elements.turns, self.elements.run))[self.elements.turn]

    def _stage(self, roots: list[Expr], use: Callable[[Expr], loops.Stmt] | None = None) -> loops.Body:
        """The loops that compute `roots`, and `use` the first. What is the same for all elements goes before them."""
        elements, placer = self.elements, self.placer
        fresh = [node for node in always_evaluated(roots, lambda node: node not in self.held) if node in self.wanted]
        replaced = _replacing(self.held, [*roots, *fresh])
        placer.levels += [Level(counter) for counter in self.counters]
        for node in fresh:
            value, self.held[node] = placer.place(replaced[node]), self._local(node)
            self.body.append(_store(self.held[node], value))
        last = [use(placer.place(replaced[roots[0]]))] if use else []
        body: Sequence[loops.Stmt] = last
        if elements.run > 1:
            inside = _provided(elements.has_element, [*placer.levels.pop().body, *body])
            body = [loops.For(self.counters[-1], as_expr(elements.run), inside)]
        return self._each_run([*placer.levels.pop().body, *body] if elements.turns > 1 else body)

    def _each_run(self, body: Sequence[loops.Stmt]) -> loops.Body:
        inside = _provided(self.elements.has_run, body)
        return (
            (loops.For(self.counters[0], as_expr(self.elements.turns), inside),) if self.elements.turns > 1 else inside
        )


def _can_be_held(node: Expr) -> bool:
    """Index arithmetic is cheaper to repeat. A checked index is repeated too, so that a load can tell if it failed."""
    if isinstance(node, Load):
        return True
    outside_loads = walk([node], lambda part: not isinstance(part, Load))
    return node.size is None and bool(node.args) and not any(isinstance(part, Guard) for part in outside_loads)


def _replacing(held: dict[Expr, Expr], roots: list[Expr]) -> dict[Expr, Expr]:
    """What each node under `roots` becomes, once those that are `held` are read from there."""
    replaced = dict(held)
    for node in walk(roots, lambda node: node not in held):
        args = tuple(replaced[arg] for arg in node.args)
        replaced[node] = node if all(new is old for new, old in zip(args, node.args)) else node.with_args(args)
    return replaced


def _store(place: Expr, value: Expr) -> loops.Stmt:
    pointer, position = place.args
    return loops.Store(pointer, position, value)


def _provided(condition: Size, body: Sequence[loops.Stmt]) -> loops.Body:
    return tuple(body) if condition == 1 else (loops.If(cast(condition, bool_), tuple(body)),)


def _script(function: Any, *args: Any) -> list[loops.Stmt]:
    return [stmt for stmt in lower_script(function, *args) if not isinstance(stmt, loops.Return)]


@script
def _read_run(source: Any, first: Any, run: Any) -> None:
    count, carrier = min(run.shape[0], cuda.VECTOR_BYTES // run.dtype.itemsize), _carrier(run)
    per_word = carrier.itemsize // run.dtype.itemsize
    for start in const_range(0, run.shape[0], count):
        words = cuda.load_vector(source, (first + start,), carrier, count // per_word)
        for at in const_range(count):
            run[start + at] = _part(words[at // per_word], at % per_word, run.dtype)


@script
def _write_run(target: Any, first: Any, run: Any) -> None:
    cuda.store_vector(target, (first,), _words(run))


def _carrier(run: KernelTensor) -> DType:
    """What a vector is made of. Narrow elements travel in words, or NVVM would split the vector."""
    return run.dtype if run.dtype.itemsize >= 4 else uint32 if run.size * run.dtype.itemsize >= 4 else uint16


def _part(word: Expr, at: int, dtype: DType) -> Expr:
    return cast(cast(word >> 8 * dtype.itemsize * at if at else word, stored_as(dtype)), dtype)


def _words(run: KernelTensor) -> tuple[Expr, ...]:
    if (carrier := _carrier(run)) is run.dtype:
        return tuple(run)
    bits, per_word = 8 * run.dtype.itemsize, carrier.itemsize // run.dtype.itemsize
    parts = [(cast(element, carrier) & (1 << bits) - 1) << at % per_word * bits for at, element in enumerate(run)]
    return tuple(functools.reduce(operator.or_, parts[at : at + per_word]) for at in range(0, len(parts), per_word))


def kernel_of(blocks: Size, threads: int, work: Callable[[Symbol, Symbol], Sequence[loops.Stmt]]) -> loops.Body:
    """The loops of a kernel, round the `work` for a block's number and a thread's."""
    block, thread = Symbol("block", upper=blocks - 1), Symbol("thread", upper=threads - 1)
    team = loops.For(var_of(thread), as_expr(threads), tuple(work(block, thread)), "thread")
    return (loops.For(var_of(block), as_expr(blocks), (team,), "block"),)
