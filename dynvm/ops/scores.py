"""Formulas for one score of attention, which is a function of the product of a query and a key, and of further inputs.

Scaling, a soft cap and every kind of mask are such formulas. A kernel computes one in registers, so a mask that follows
from positions is never stored. No term has a narrow dtype: a narrow input counts as its wide one.
"""

from collections.abc import Callable, Iterator, Sequence

from dynvm.ir import encodings, exprs
from dynvm.ir.dtypes import DType
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Operator
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.primitive import operator

# For some functions, the positions of the operands in which they are monotonic.
_MONOTONIC_IN = dict.fromkeys(("add", "sub", "mul", "min", "max"), (0, 1)) | {
    "div": (0,),
    "neg": (0,),
    "tanh": (0,),
    "where": (1, 2),
}


class Term(Operator):
    """A node of a formula. It is an `Operator` only so that the text form can print and parse it."""


@operator
class RawScore(Term):
    """The product of the query and the key."""


@operator
class ScoreInput(Term):
    """The element, for this query and key, of one of the inputs that follow q, k and v."""

    position: int


@operator
class ScoreConstant(Term):
    value: float
    dtype: DType


@operator
class ScoreMap(Term):
    """What the `Map` of this `function` gives."""

    function: str
    operands: tuple[Term, ...]


@operator
class ScoreCast(Term):
    """A conversion. One to a narrow dtype only rounds: its result has the wide dtype."""

    to: DType
    operand: Term


def mapped(function: str, *operands: Term) -> ScoreMap:
    return ScoreMap(function, operands)


def rounding_term(rounding: DType | Term) -> Term:
    """The formula for a rounding, which may be given as the narrow dtype to round to."""
    return ScoreCast(rounding, RawScore()) if isinstance(rounding, DType) else rounding


def operands_of(term: Term) -> tuple[Term, ...]:
    match term:
        case ScoreMap(_, operands):
            return operands
        case ScoreCast(_, operand):
            return (operand,)
    return ()


def subterms(term: Term) -> Iterator[Term]:
    yield term
    for operand in operands_of(term):
        yield from subterms(operand)


def is_monotonic(term: Term) -> bool:
    """Whether it only ever rises, or only ever falls, as the product rises and the further inputs stay as they are."""
    reading = [position for position, operand in enumerate(operands_of(term)) if RawScore() in subterms(operand)]
    if len(reading) != 1:
        return not reading
    match term:
        case ScoreMap(function, operands):
            return reading[0] in _MONOTONIC_IN.get(function, ()) and is_monotonic(operands[reading[0]])
        case ScoreCast(to, operand):
            return to.is_float and is_monotonic(operand)
    return False


def rewrite_term(term: Term, rule: Callable[[Term], Term]) -> Term:
    """Apply `rule` to every subterm, innermost first."""
    match term:
        case ScoreMap(function, operands):
            term = ScoreMap(function, tuple(rewrite_term(operand, rule) for operand in operands))
        case ScoreCast(to, operand):
            term = ScoreCast(to, rewrite_term(operand, rule))
    return rule(term)


def build_term(term: Term, raw: Tensor | None, inputs: Sequence[Tensor]) -> Tensor:
    """The term for all queries and keys, as nodes of the graph."""
    operands = [build_term(operand, raw, inputs) for operand in operands_of(term)]
    match term:
        case ScoreInput(position):
            return inputs[position]
        case ScoreConstant(value, dtype):
            return constant(dtype.convert(value), dtype)
        case ScoreMap(function):
            return apply(ew.Map(function), *operands)
        case ScoreCast(to):
            return ew.rounded_to(operands[0], to)
    assert raw is not None, "this formula cannot read the product"
    return raw


def term_element(term: Term, raw: Expr | None, inputs: Sequence[Expr]) -> Expr:
    """The term for one query and key, as an expression in a kernel."""
    operands = [term_element(operand, raw, inputs) for operand in operands_of(term)]
    match term:
        case ScoreInput(position):
            return inputs[position]
        case ScoreConstant(value, dtype):
            return exprs.cast(value, dtype)
        case ScoreMap(function):
            return ew.formula(function)(*operands)
        case ScoreCast(to):
            return rounded_element(operands[0], to)
    assert raw is not None, "this formula cannot read the product"
    return raw


def rounded_element(x: Expr, dtype: DType) -> Expr:
    """What `elementwise.rounded_to` does to one element."""
    x = exprs.cast(x, dtype.wide)
    if not dtype.is_narrow:
        return x
    return encodings.decode(encodings.encode(x, dtype, False, "nearest"), dtype)
