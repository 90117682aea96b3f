"""Symbolic sizes against Python's integers. An expression is drawn as a tree, and computed both ways."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynvm.ir import sizes
from dynvm.ir.facts import Facts
from dynvm.ir.indexing import ravel, unravel
from dynvm.ir.sizes import Apply, Symbol

N, M, SIGNED = Symbol("n"), Symbol("m", 0, 3), Symbol("s", -3, 2)
COUNT = Symbol("count", upper=N)
SYMBOLS = (N, M, SIGNED, COUNT)
POINTS = [
    dict(zip(SYMBOLS, values))
    for values in itertools.product((0, 1, 2, 3, 8), range(4), (-3, -1, 0, 1, 2), (0, 1, 3, 8))
    if values[3] <= values[0]
]


def _broadcast(a, b):
    if min(a, b) < 0 or (a != b and 1 not in (a, b)):
        raise ArithmeticError
    return b if a == 1 else a


# Each is a pair: on sizes, and on integers.
COMPARISONS = [
    (sizes.less_equal, operator.le),
    (sizes.less, operator.lt),
    (sizes.equal, operator.eq),
    (lambda a, b: 1 - sizes.equal(a, b), operator.ne),
]
EXTREMES = [(sizes.minimum, min), (sizes.maximum, max)]
BINARY = [
    *((plain, plain) for plain in (operator.add, operator.sub, operator.mul)),
    (sizes.floordiv, operator.floordiv),
    (lambda a, b: a - b * sizes.floordiv(a, b), operator.mod),
    (sizes.broadcast, _broadcast),
    *EXTREMES,
    *COMPARISONS,
]
SELECT = (lambda c, a, b: sizes.select(sizes.truth(c), a, b), lambda c, a, b: a if c else b)

leaves = st.sampled_from([*SYMBOLS, *SYMBOLS, -2, -1, 0, 1, 2, 3, 4, 6])
trees = st.recursive(
    leaves,
    lambda t: st.tuples(st.sampled_from(BINARY), t, t) | st.tuples(st.just(SELECT), t, t, t),
    max_leaves=9,
)
conditions = st.recursive(
    st.tuples(st.sampled_from(COMPARISONS), trees, leaves),
    lambda c: st.tuples(st.sampled_from(EXTREMES), c, c),
    max_leaves=2,
)


def symbolic(tree):
    return tree[0][0](*map(symbolic, tree[1:])) if isinstance(tree, tuple) else tree


def plain(tree, point):
    return int(tree[0][1](*(plain(t, point) for t in tree[1:]))) if isinstance(tree, tuple) else point.get(tree, tree)


def table(*given_trees):
    """Each point at which every tree has a meaning, with their values."""
    for point in POINTS:
        try:
            yield point, *(plain(tree, point) for tree in given_trees)
        except ArithmeticError:
            continue


ON_INTEGERS = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "le": operator.le,
    "eq": operator.eq,
    "select": lambda c, a, b: a if c else b,
    "broadcast": lambda *args: next((arg for arg in args if arg != 1), 1),
}


def value(size, point):
    """Reads the canonical form, without simplifying."""
    if isinstance(size, (int, Symbol)):
        return point.get(size, size)
    if isinstance(size, Apply):
        return int(ON_INTEGERS[size.function](*(value(arg, point) for arg in size.args)))
    return sum(c * sizes.product(value(atom, point) for atom in m) for m, c in size.terms)


@settings(max_examples=400)
@given(trees)
def test_a_size_equals_the_integer_and_lies_in_its_bounds(tree):
    size = symbolic(tree)
    lo, hi = sizes.bounds(size)
    for point, expected in table(tree):
        assert lo <= value(size, point) == expected <= hi


@settings(max_examples=100)
@given(trees, st.sampled_from([M + 2, 2 * M, N // 2, 3]))
def test_substituting_in_steps_gives_the_integer(tree, replacement):
    size = sizes.substitute(symbolic(tree), {N: replacement})
    for point in POINTS[::3]:
        moved = point | {N: value(replacement, point)}
        if moved[COUNT] <= moved[N]:
            try:
                expected = plain(tree, moved)
            except ArithmeticError:
                continue
            assert sizes.substitute(size, point) == expected


@settings(max_examples=200)
@given(trees, trees)
def test_what_is_proved_is_true(a, b):
    proved = sizes.provably_le(symbolic(a), symbolic(b))
    assert not proved or all(x <= y for _, x, y in table(a, b))


@settings(max_examples=200)
@given(st.lists(conditions, min_size=1, max_size=3), trees)
def test_facts_change_no_value_where_they_hold(assumed, tree):
    facts = Facts()
    for condition in assumed:
        facts = Facts(facts)
        facts.assume(symbolic(condition))
    simplified = [facts.simplify(symbolic(each)) for each in (tree, *assumed)]
    for point, *expected in table(tree, *assumed):
        if all(expected[1:]):
            assert [value(size, point) for size in simplified] == expected


def test_facts_learn_equalities_and_keep_them_from_the_parent():
    outer, other = Facts(), Symbol("other")
    inner = Facts(outer)
    inner.assume(sizes.minimum(sizes.equal(other, 2 * N), sizes.equal(N, 5)))
    assert inner.simplify_shape((other, N)) == (10, 5)
    assert outer.simplify_shape((other, N)) == (other, N)


def test_a_product_that_is_not_zero_rules_out_the_empty_cases():
    past, facts = Symbol("past"), Facts()
    facts.assume(sizes.truth(N * M))
    assert facts.simplify(sizes.select(sizes.equal(N + past, 0), 3, N + past)) == N + past
    assert facts.simplify(sizes.broadcast(sizes.minimum(N + past, M), M)) == M
    undecided = sizes.equal(past, 0), sizes.equal(N + SIGNED, 0), sizes.broadcast(sizes.minimum(past, M), M)
    assert facts.simplify_shape(undecided) == undecided


def test_broadcasts_whose_product_is_that_of_their_operands_stretch_nothing():
    rows, columns = sizes.broadcast(N, Symbol("a")), sizes.broadcast(M, Symbol("b"))
    facts, may_be_empty = Facts(), Facts()
    facts.assume(sizes.truth(N * M))
    for each in facts, may_be_empty:
        each.assume(sizes.equal(rows * columns, N * M))
    assert facts.simplify_shape((rows, columns)) == (N, M)
    assert may_be_empty.simplify_shape((rows, columns)) == (rows, columns)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        ((N + 1) * (N - 1) - N * N, "-1"),
        ((6 * N + 4) // 2, "3 * n + 2"),
        (N // 2 // 3, "(n // 6)"),
        (N * M // M, "n"),
        (4 * (N // 4) + N % 4, "n"),
        (sizes.minimum(COUNT, N), "count"),
        (sizes.maximum(M, 3, SIGNED), "3"),
        (sizes.equal(2 * N, 7), "0"),
        (sizes.less(N, M) + sizes.less_equal(M, N), "1"),
        (sizes.broadcast(N, 1, sizes.broadcast(M, N)), "broadcast(n, m)"),
    ],
)
def test_canonical_forms(size, text):
    assert sizes.format_size(size) == text


def test_a_size_has_no_truth_value():
    with pytest.raises(TypeError, match="n \\+ 1 is not known until run time"):
        bool(N + 1)


extents = st.lists(st.sampled_from([1, 2, 3, N, M]), max_size=4).map(tuple)


@given(extents)
def test_ravel_undoes_unravel_symbolically(shape):
    flat = Symbol("flat", upper=sizes.product(shape) - 1)
    assert ravel(unravel(flat, shape), shape) == (0 if sizes.product(shape) == 1 else flat)


@given(extents)
def test_unravel_undoes_ravel_symbolically(shape):
    index = tuple(0 if extent == 1 else Symbol("i", upper=extent - 1) for extent in shape)
    assert unravel(ravel(index, shape), shape) == index


@given(extents)
def test_unravel_agrees_with_numpy(shape):
    flat, point = Symbol("flat", upper=sizes.product(shape) - 1), {N: 4, M: 3}
    index = unravel(flat, shape)
    for position, expected in enumerate(np.ndindex(*(value(extent, point) for extent in shape))):
        assert tuple(value(at, point | {flat: position}) for at in index) == expected
