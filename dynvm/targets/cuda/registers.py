"""Statements by which one thread works on several elements of a formula at once, and holds them in registers.

The work goes in *stages*, each a short loop over the thread's elements that the compiler unrolls. Loads have the first
stages to themselves, so that they are all under way before any is waited for. What one stage computes and a later one
needs is held in a local array, so nothing is loaded or computed twice.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import const_range
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.script import Script, script
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DType, bool_, pointer_to, stored_as, uint16, uint32
from dynvm.ir.exprs import Choose, Expr, Guard, Load, Op, Var, as_expr, cast, is_plain, size_of, var_of, walk
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.te.placer import Level, Placer

_MOST_OPERATIONS = 120  # in a formula: an estimate of where the compiler stops unrolling a stage
_MOST_HELD = 64  # words that a thread loads, which leaves half of its 128 registers to compute with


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
        turn = Symbol("turn", upper=turns - 1) if turns > 1 else 0
        within = Symbol("at", upper=run - 1) if run > 1 else 0
        return Elements(turns, run, turn, within)

    def at(self, size: Size, within: int) -> Size:
        """`size` for the element at this place in a run."""
        return sizes.substitute(size, {self.within: within})

    def step(self, load: Expr) -> Size | None:
        """How far apart the elements are that `load` reads for one run, if they may be an aligned vector."""
        position = size_of(load.args[1]) if isinstance(load, Load) and self.run > 1 else None
        if position is None or not is_plain(position):
            return None
        first = self.at(position, 0)
        step = self.at(position, 1) - first
        is_aligned = all(factor % self.run == 0 for factor in sizes.terms_of(first).values())
        is_evenly_spaced = position == first + step * self.within
        return step if is_aligned and is_evenly_spaced and sizes.bounds(step) in ((0, 1), (1, 1)) else None


def longest_run(value: Expr, index: Shape, output: KernelTensor | None) -> int:
    """How many neighbours make a vector in the widest tensor that is streamed. `value` is the element at `index`.

    What is broadcast along the first axis, such as a bias, stays in the cache, and may take several vectors.
    """
    outermost = set([as_expr(at) for at in index if at != 0][:1])
    placer = Placer()
    streamed = [node for node in walk([value]) if isinstance(node, Load) and outermost <= placer.free(node)]
    widths = [load.dtype.itemsize for load in streamed]
    if output is not None:
        widths.append(output.dtype.itemsize)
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
        self.elements = elements
        self.values = values
        self.placer = Placer()
        self.counters = [var_of(each) for each in (elements.turn, elements.within) if isinstance(each, Symbol)]
        self.loads = self._loads_by_depth(set(totals))
        self.to_hold = self._needed_again()
        self.held: dict[Expr, Expr] = {}  # for each of those that has been computed, its element in a local array

    @property
    def body(self) -> list[loops.Stmt]:
        return self.placer.levels[-1].body

    @property
    def fits(self) -> bool:
        """Whether the local arrays can be expected to stay in registers."""
        operations = sum(1 for node in walk(self.values, lambda node: node.size is None) if isinstance(node, Op))
        words = sum(sizes.ceildiv(load.dtype.itemsize, 4) for level in self.loads for load in level)
        return operations <= _MOST_OPERATIONS and words * self.elements.turns * self.elements.run <= _MOST_HELD

    def varies(self, node: Expr) -> bool:
        """Whether it differs between the elements of a thread."""
        return not self.placer.free(node).isdisjoint(self.counters)

    def _loads_by_depth(self, totals: set[Var]) -> list[list[Expr]]:
        """First those that need no other, and then those whose addresses come from them. A choice may hide loads."""
        depths: dict[Expr, int] = {}
        levels: list[list[Expr]] = []
        for node in always_evaluated(self.values, self.varies):
            depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0)
            if isinstance(node, Load | Choose) and _can_be_held(node) and totals.isdisjoint(self.placer.free(node)):
                if depths[node] == len(levels):
                    levels.append([])
                levels[depths[node]].append(node)
                depths[node] += 1
        return levels

    def _needed_again(self) -> set[Expr]:
        """The nodes that one stage computes and a later one uses."""
        earlier: set[Expr] = set()
        to_hold: set[Expr] = set()

        def is_new(node: Expr) -> bool:
            if node in earlier and _can_be_held(node):
                to_hold.add(node)
                return False
            return self.varies(node)

        for roots in (*self.loads, *([value] for value in self.values)):
            earlier.update(always_evaluated(roots, is_new))
        return to_hold

    # Statements

    def load(self) -> None:
        for level in self.loads:
            steps = {load: step for load in level if (step := self.elements.step(load)) is not None}
            if scalars := [load for load in level if load not in steps]:
                self.body.extend(self._stage(scalars))
            if steps:
                self._load_vectors(steps)

    def _load_vectors(self, steps: dict[Expr, Size]) -> None:
        """Only the run can tell whether a caller's buffer is aligned, or whether an axis is broadcast."""
        elements = self.elements
        one_by_one = self._stage(list(steps))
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
        """The VM aligns the storage of `output`. But that may be a part of a cache, whose runs need not be vectors."""
        place = output[index]
        if self.elements.step(place) != 1:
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

    def _first(self, position: Expr) -> Size:
        """The `position` of the first element of a run."""
        assert position.size is not None
        return self.elements.at(position.size, 0)

    def _local(self, like: Expr) -> Load:
        """The present element of a new local array."""
        elements = self.elements
        array = Var("held", pointer_to(like.dtype))
        self.placer.levels[0].body.append(loops.Allocate(array, as_expr(elements.turns * elements.run)))
        return Load(array, elements.turn * elements.run + elements.within)

    def _run_of(self, local: Expr) -> KernelTensor:
        return buffer(local.args[0], (self.elements.turns, self.elements.run))[self.elements.turn]

    def _stage(self, roots: list[Expr], use: Callable[[Expr], loops.Stmt] | None = None) -> loops.Body:
        """The loops that compute `roots`, and `use` the first. What is the same for all elements goes before them."""
        elements = self.elements
        placer = self.placer
        fresh = [node for node in always_evaluated(roots, lambda node: node not in self.held) if node in self.to_hold]
        replaced = _replacing(self.held, [*roots, *fresh])
        placer.levels += [Level(counter) for counter in self.counters]
        for node in fresh:
            value = placer.place(replaced[node])
            self.held[node] = self._local(node)
            self.body.append(_store(self.held[node], value))
        body: Sequence[loops.Stmt] = [use(placer.place(replaced[roots[0]]))] if use else []
        if elements.run > 1:
            inside = _provided(elements.has_element, [*placer.levels.pop().body, *body])
            body = [loops.For(self.counters[-1], as_expr(elements.run), inside)]
        if elements.turns > 1:
            body = [*placer.levels.pop().body, *body]
        return self._each_run(body)

    def _each_run(self, body: Sequence[loops.Stmt]) -> loops.Body:
        inside = _provided(self.elements.has_run, body)
        if self.elements.turns == 1:
            return inside
        return (loops.For(self.counters[0], as_expr(self.elements.turns), inside),)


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


def _script(function: Script, *args: KernelTensor | Size) -> list[loops.Stmt]:
    """The statements of a script, to go among others."""
    return [stmt for stmt in lower_script(function, *args) if not isinstance(stmt, loops.Return)]


@script
def _read_run(source: KernelTensor, first: Size, run: KernelTensor) -> None:
    length = int(run.shape[0])
    count = min(length, cuda.VECTOR_BYTES // run.dtype.itemsize)
    carrier = _carrier(run)
    per_word = carrier.itemsize // run.dtype.itemsize
    for start in const_range(0, length, count):
        words = cuda.load_vector(source, (first + start,), carrier, count // per_word)
        for at in const_range(count):
            run[start + at] = _part(words[at // per_word], at % per_word, run.dtype)


@script
def _write_run(target: KernelTensor, first: Size, run: KernelTensor) -> None:
    cuda.store_vector(target, (first,), _words(run))


def _carrier(run: KernelTensor) -> DType:
    """What a vector is made of. Narrow elements travel in words, or NVVM would split the vector."""
    if run.dtype.itemsize >= 4:
        return run.dtype
    return uint32 if run.size * run.dtype.itemsize >= 4 else uint16


def _part(word: Expr, at: int, dtype: DType) -> Expr:
    """Element `at` of those that are packed in a word."""
    shifted = word >> (dtype.itemsize * 8 * at) if at > 0 else word
    return cast(cast(shifted, stored_as(dtype)), dtype)


def _words(run: KernelTensor) -> tuple[Expr, ...]:
    """The elements of a run, packed into the values of a vector."""
    carrier = _carrier(run)
    if carrier is run.dtype:
        return tuple(run)
    bits = 8 * run.dtype.itemsize
    per_word = carrier.itemsize // run.dtype.itemsize
    mask = (1 << bits) - 1
    parts = [(cast(element, carrier) & mask) << (at % per_word * bits) for at, element in enumerate(run)]
    return tuple(functools.reduce(operator.or_, parts[at : at + per_word]) for at in range(0, len(parts), per_word))


def kernel_of(blocks: Size, threads: int, work: Callable[[Symbol, Symbol], Sequence[loops.Stmt]]) -> loops.Body:
    """The loops of a kernel, round the `work` for a block's number and a thread's."""
    block = Symbol("block", upper=blocks - 1)
    thread = Symbol("thread", upper=threads - 1)
    each_thread = loops.For(var_of(thread), as_expr(threads), tuple(work(block, thread)), "thread")
    return (loops.For(var_of(block), as_expr(blocks), (each_thread,), "block"),)
