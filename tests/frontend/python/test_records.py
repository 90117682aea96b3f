from __future__ import annotations

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynvm
from dynvm import lang as dv
from tests.frontend.python.models import machine, refused
from tests.support import assert_same, noise

n = dv.dim("n")


class Term(dv.Record):
    pass


class Number(Term):
    value: int


class Minus(Term):
    of: Term


class Sum(Term):
    left: Term
    right: Term


class Many(Term):
    terms: list[Term]


terms = st.recursive(
    st.builds(Number, st.integers(-3, 3)),
    lambda inner: st.builds(Minus, inner) | st.builds(Sum, inner, inner) | st.builds(Many, st.lists(inner, max_size=3)),
)


def value_of(term):
    match term:
        case Number(value):
            return value
        case Minus(of):
            return -value_of(of)
    return sum(map(value_of, term.terms if isinstance(term, Many) else (term.left, term.right)))


@dv.function
def evaluate(term: Term) -> int:
    match term:
        case Number(value):
            return value
        case Minus(of):
            return -evaluate(of)
        case Sum(left, right):
            return evaluate(left) + evaluate(right)
    return dv.for_loop(term.terms.length, lambda i, total: total + evaluate(term.terms[i]), 0)


def simplified(term, recur):
    match term:
        case Minus(of):
            match recur(of):  # on the result of a call
                case Minus(inner):
                    return inner
                case Number(value):
                    return Number(-value)
                case other:
                    return Minus(other)
        case Sum(Minus(a), Minus(b)):
            return Minus(Sum(recur(a), recur(b)))
        case Sum(left=left, right=right):
            return Sum(recur(left), recur(right))
    return term


@dv.function
def simplify(term: Term) -> Term:
    return simplified(term, simplify)


def in_python(term):
    return simplified(term, in_python)


@given(term=terms)
def test_match_does_what_it_does_in_python(term):
    vm = machine(evaluate, simplify)
    assert vm(term) == value_of(term)
    assert vm["simplify"](term) == in_python(term)


@dv.function
def nest(depth: int, shared: bool):
    return dv.for_loop(depth, lambda i, t: dv.cond(shared, lambda: Sum(t, t), lambda: Minus(t)), Number(7))


@dv.function
def innermost(term: Term) -> int:
    match term:
        case Minus(inner) | Sum(inner, _):
            return innermost(inner)
    return term.value


def test_records_nest_deeper_than_any_stack_and_shared_ones_cross_once():
    vm = machine(nest, innermost)
    assert vm["innermost"](vm(300_000, False)) == 7
    doubled = vm(200, True)
    assert doubled.left is doubled.right and vm["innermost"](doubled) == 7


def test_a_field_that_the_variant_lacks_is_an_error_at_its_line():
    with pytest.raises(dynvm.ShapeError, match=r"is a Many, which has no field 'value'\n.*return term.value"):
        machine(nest, innermost)["innermost"](Minus(Many([])))


class Found(dv.Record):
    boxes: dv.float32[n, 4]
    scores: dv.float32[n]
    source: tuple[int, dv.int32[()]]


@dv.function
def confident(found: Found, floor: dv.float32[()]) -> Found:
    keep = found.scores > floor
    return Found(found.boxes[keep], found.scores[keep], found.source)


def test_a_record_of_arrays_ties_its_sizes():
    boxes, scores = noise(9, 4), noise(18)[::2]
    kept = machine(confident)(Found(boxes, scores, (3, 4)), 0)
    assert type(kept) is Found and type(kept.source) is tuple
    assert_same([kept.boxes, kept.scores, kept.source], [boxes[scores > 0], scores[scores > 0], (3, np.int32(4))])
    with pytest.raises(dynvm.ShapeError, match=r"axis 0 of Found.scores is 2, not n = 9"):
        machine(confident)(Found(boxes, scores[:2], (3, 4)), 0)


def looped():
    term = Minus(None)
    object.__setattr__(term, "of", term)
    return term


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (3, "input 'term' is int, but must be Number or Minus or Sum or Many"),
        (Sum(Number(1), Many([Number(1), Number(0.5)])), r"'term'.right.terms\[1\].value is float, but must be an int"),
        (Many(Number(1)), "'term'.terms is a sequence, so it must be a list"),
        (Number(2**63), "does not fit in 64 bits"),
        (type("Number", (), {})(), "lacks the field value"),
        (looped(), "contains itself"),
    ],
    ids=range(6),
)
def test_a_bad_record_is_named_by_its_path(term, message):
    with pytest.raises(dynvm.InputError, match=message):
        machine(evaluate, simplify)(term)


def test_a_saved_model_needs_no_classes_of_the_users(tmp_path):
    dynvm.compile(simplify).save(path := tmp_path / "terms.dvm")
    script = f"""import sys, dynvm
executable = dynvm.load({str(path)!r})
Minus, Number = executable.records["Minus"], executable.records["Number"]
print(dynvm.VirtualMachine(executable)(Minus(Number(2))), "dynvm.lang" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Number(value=-2) False\n"
    own = dataclasses.make_dataclass("Number", ["value"])
    assert dynvm.VirtualMachine(dynvm.load(path, records=[own]))(Minus(own(2))) == own(-2)
    with pytest.raises(dynvm.InputError, match="no record named Found"):
        dynvm.load(path, records=[Found])


def incomplete(term):
    match term:
        case Number(value):
            return value


def unrolled(term):
    return unrolled(term.of) if isinstance(term, Minus) else 0


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        (incomplete, "every path must return a value", "case Number"),
        (unrolled, "a function that recurs needs @dv.function", "return unrolled"),
        (lambda term: term.middle, "no variant of Term has a field 'middle'", "(lambda"),
        (lambda term: term == Number(1), "records cannot be compared", "(lambda"),
        (lambda term: evaluate(Minus(1)), "Minus.of must be Term, but is 1", "(lambda"),
    ],
)
def test_mistakes_point_at_their_line(body, message, line):
    @dv.function
    def model(term: Term):
        return body(term)

    assert refused(model, message).startswith(line)


def value_or_zero(term):
    return term.value if isinstance(term, Number) else 0


def test_a_match_after_a_condition_that_a_later_check_decides():
    @dv.function
    def model(x: dv.float32[n], term: Term):
        return dv.cond(n > 0, lambda: 1, lambda: 2), x[0], value_or_zero(term)

    assert tuple(machine(model)([7], Number(3))) == (1, 7, 3)


def test_a_match_on_an_item_of_a_list_that_was_just_made():
    @dv.function
    def model(terms: list[Term], at: int):
        match ([Number(1)] + terms.without(0) + [Minus(terms[0])])[at]:
            case Number(value):
                return value
        return 0

    assert [machine(model)([Number(2), Number(3)], at) for at in range(3)] == [1, 3, 0]
