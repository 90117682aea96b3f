"""Long sums of floats, whose error does not grow with their length.

A running total rounds each term to its own last place, so after millions of terms little of the next one is left. A
long sum is therefore taken in blocks. Between two, the *recent* sum moves into a total that is *kept* aside, and what
that addition rounds away starts the next block. Only the additions within a block lose anything.

Blocks depend on nothing but the length, so a result is the same on any number of threads.
"""

import math
from collections import Counter

import attrs

from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Const, Expr, Var, size_of, walk

BLOCK = 128  # additions, one after another
# A product has many sums to move between blocks, and little else to wait for, so its blocks are longer.
PRODUCT_BLOCK = 512


def carry(kept: Expr, recent: Expr) -> tuple[Expr, Expr]:
    """The sum of the two, and exactly what rounding took from it (Knuth's two-sum), which is 0 unless it is finite."""
    total = kept + recent
    moved = total - kept
    lost = (kept - (total - moved)) + (recent - moved)
    return total, exprs.select(abs(lost) < math.inf, lost, 0)


def product_is_short(terms: sizes.Size) -> bool:
    """Whether a product's sum of so many terms is sure to need no blocks. Two are not worth their code."""
    return sizes.provably_le(terms, 2 * PRODUCT_BLOCK)


def sum_in_blocks(body: loops.Body, lanes: int) -> loops.Body:
    """`body`, with each loop cut into blocks that may add many floats to a variable and does not otherwise use it.

    A vectorized loop has a sum in each of so many `lanes`.
    """
    return _rewritten(body, lanes)[0]


def _rewritten(body: loops.Body, lanes: int) -> tuple[loops.Body, Counter[Var]]:
    """The new body, and the most times in a row that it assigns each float variable from outside it."""
    result: list[loops.Stmt] = []
    chains: Counter[Var] = Counter()
    for stmt in body:
        match stmt:
            case loops.For():
                statements, inner = _rewritten_loop(stmt, lanes)
                result += statements
                chains += inner
            case loops.If(condition):
                (then, first), (otherwise, second) = _rewritten(stmt.then, lanes), _rewritten(stmt.otherwise, lanes)
                result.append(loops.If(condition, then, otherwise))
                chains += first | second
            case loops.Assign(var) if var.dtype.is_float:
                result.append(stmt)
                chains[var] += 1
            case _:
                result.append(stmt)
    for stmt in body:
        if isinstance(stmt, loops.Let):
            del chains[stmt.var]
    return tuple(result), chains


def _rewritten_loop(loop: loops.For, lanes: int) -> tuple[loops.Body, Counter[Var]]:
    width = lanes if loop.kind == "vectorize" else 1
    body, chains = _rewritten(loop.body, lanes // width)  # a loop inside a vectorized one has no lanes of its own
    steps = -(-_most_iterations(loop) // width)
    whole = Counter({var: chain * steps for var, chain in chains.items()})
    sums = [var for var, chain in whole.items() if chain > BLOCK and _only_adds_to(var, loop.body)]
    if not sums or steps == 1 or loop.kind not in ("serial", "vectorize"):
        return (attrs.evolve(loop, body=body),), whole
    length = max(BLOCK // max(chains[var] for var in sums), 1) * width
    return _in_blocks(attrs.evolve(loop, body=body), sums, length, width > 1), whole


def _most_iterations(loop: loops.For) -> int:
    extent = size_of(loop.extent)
    most = int64.highest if extent is None else sizes.bounds(extent)[1]
    return most if loop.var.size is None else min(most, sizes.bounds(loop.var.size)[1] + 1)


def _only_adds_to(var: Var, body: loops.Body) -> bool:
    """Whether `body` runs to its end, and nothing in it can tell that part of `var` has been put aside."""
    for stmt in loops.statements(body):
        if isinstance(stmt, loops.Break | loops.Continue):
            return False
        if isinstance(stmt, loops.Assign) and stmt.var is var:
            contribution = loops.contribution(stmt)
            if contribution is None or contribution[0] != "add":
                return False
        elif any(node is var for node in walk(stmt.operands)):
            return False
    return True


def _in_blocks(loop: loops.For, sums: list[Var], length: int, in_lanes: bool) -> loops.Body:
    kept = {var: Var("kept", var.dtype, mutable=True) for var in sums}
    carries: list[loops.Stmt] = []
    for var in sums:
        total, lost = carry(kept[var], var)
        rest = Var("lost", var.dtype)
        carries += [loops.Let(rest, lost), loops.Assign(kept[var], total), loops.Assign(var, rest)]

    def part(first: Expr, extent: Expr) -> loops.For:
        step = Var("step", int64)
        return loops.For(step, extent, (loops.Let(loop.var, first + step), *loop.body), loop.kind)

    count, block, full = Var("count", int64), Var("block", int64), Const(length, int64)
    blocks: loops.Body
    if in_lanes:
        # The last block has its own copy of the body. Its tail's mask then need not be worked out anew for each row.
        known: Expr = count
        whole = exprs.op("div", exprs.op("max", count, 0), length)
        if isinstance(loop.extent, Const):
            known, whole = loop.extent, Const(loop.extent.value // length, int64)
        blocks = (
            loops.For(block, whole, (part(block * length, full), *carries)),
            part(whole * length, known - whole * length),
        )
    else:
        extent = exprs.op("min", count - block * length, full)
        each = loops.If(block > 0, tuple(carries)), part(block * length, extent)
        blocks = (loops.For(block, exprs.op("div", count + (length - 1), length), each),)
    return (
        loops.Let(count, loop.extent),
        *(loops.Let(kept[var], Const(0, var.dtype)) for var in sums),
        *blocks,
        *(loops.Assign(var, var + kept[var]) for var in sums),
    )
