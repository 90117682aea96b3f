"""Interval arithmetic on sizes, against their values at every point."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from dynvm.ir import sizes
from dynvm.ir.sizes import Symbol
from dynvm.ir.spans import Span, Spans

COUNT, LOW, HIGH, OTHER = Symbol("count"), Symbol("low"), Symbol("high"), Symbol("other", -9, 9)
FUNCTIONS = [
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, sizes.floordiv, sizes.minimum, sizes.maximum),
    *(sizes.less_equal, sizes.equal, lambda a, b: sizes.select(sizes.less(a, 3), a, b)),
]
expressions = st.recursive(
    st.sampled_from([COUNT, COUNT, OTHER, 2, 3, -2]),
    lambda inner: st.builds(lambda function, a, b: function(a, b), st.sampled_from(FUNCTIONS), inner, inner),
    max_leaves=6,
)


@settings(max_examples=150)
@given(expressions)
def test_a_span_holds_every_value_and_is_exact_for_one(size):
    span = Spans({COUNT: Span(LOW, HIGH)}).of(size)
    for (low, high), other in itertools.product([(0, 0), (0, 5), (2, 4), (3, 3)], [-3, 0, 4]):
        least, most = (sizes.substitute(end, {LOW: low, HIGH: high, OTHER: other}) for end in span)
        values = [sizes.substitute(size, {COUNT: count, OTHER: other}) for count in range(low, high + 1)]
        assert least <= min(values) and max(values) <= most
        assert low < high or least == most


def test_saturating_keeps_a_huge_size_within_a_register():
    most = Spans({COUNT: Span(0, HIGH)}, saturating=True).most(COUNT * COUNT * COUNT * 8)
    assert sizes.substitute(most, {HIGH: 10}) == 8000
    assert 1 << 28 <= sizes.substitute(most, {HIGH: 1 << 40}) < 1 << 62
