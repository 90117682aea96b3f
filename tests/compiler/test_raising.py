"""Canonicalising, raising and expanding, as IR text before and after."""

import functools

import pytest

from dynvm.compiler.passes.expansion import expand_composites
from dynvm.compiler.passes.failing import can_fail
from dynvm.compiler.passes.selection import select_patterns
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.compiler.raising.canonical import canonicalise
from dynvm.compiler.raising.patterns import raise_composites
from dynvm.cpu.detection import host
from dynvm.targets.attention import is_plain_attention
from dynvm.targets.cpu.attention.choosing import select_attention
from tests.compiler.texts import parsed, rewrites


def tidied(step):
    return lambda function: remove_dead_code(eliminate_common_subexpressions(step(function)))


def test_numbers_go_last_and_only_exact_divisions_become_products():
    rewrites(
        tidied(canonicalise),
        """
        def main(x: float32[4]):
            three: float32[()] = Constant(array=array(float32[()], (3.0,)))
            eight: float32[()] = Constant(array=array(float32[()], (8.0,)))
            a: float32[4] = Map(three, x, function='add')
            b: float32[4] = Map(a, eight, function='div')
            y: float32[4] = Map(b, three, function='div')
            return {'y': y}
        """,
        """
        def main(x: float32[4]):
            three: float32[()] = Constant(array=array(float32[()], (3.0,)))
            a: float32[4] = Map(x, three, function='add')
            eighth: float32[()] = Constant(array=array(float32[()], (0.125,)))
            b: float32[4] = Map(a, eighth, function='mul')
            y: float32[4] = Map(b, three, function='div')
            return {'y': y}
        """,
    )


def test_round_trips_cancel_only_if_they_lose_nothing():
    rewrites(
        tidied(canonicalise),
        """
        def main(x: float32[4, 1]):
            flat: float32[4] = Reshape(x, extents=(4,))
            column: float32[4, 1] = Reshape(flat, extents=(4, 1))
            double: float64[4, 1] = Cast(column, to=float64)
            single: float32[4, 1] = Cast(double, to=float32)
            whole: int32[4, 1] = Cast(single, to=int32)
            y: float32[4, 1] = Cast(whole, to=float32)
            return {'y': y}
        """,
        """
        def main(x: float32[4, 1]):
            whole: int32[4, 1] = Cast(x, to=int32)
            y: float32[4, 1] = Cast(whole, to=float32)
            return {'y': y}
        """,
    )


CAUSAL_ATTENTION = """
    def main(q: float32[s, 8], k: float32[8, s], v: float32[s, 5]):
        define(s)
        keys: int64[s] = Iota(count=s, element=int64)
        rows: int64[s, 1] = Reshape(keys, extents=(s, 1))
        seen: bool[s, s] = Map(keys, rows, function='le')
        never: float32[()] = Constant(array=array(float32[()], (-inf,)))
        raw: float32[s, s] = MatMul(q, k)
        scores: float32[s, s] = Map(seen, raw, never, function='where')
        peak: float32[s, 1] = Reduce(scores, combine='max', axes=(1,))
        lower: float32[s, s] = Map(scores, peak, function='sub')
        powers: float32[s, s] = Map(lower, function='exp')
        total: float32[s, 1] = Reduce(powers, combine='add', axes=(1,))
        weights: float32[s, s] = Map(powers, total, function='div')
        y: float32[s, 5] = MatMul(weights, v)
        return {'y': y}
    """


def test_attention_is_raised_with_its_causal_mask_as_a_test_of_positions():
    rewrites(
        tidied(raise_composites),
        CAUSAL_ATTENTION,
        """
        def main(q: float32[s, 8], k: float32[8, s], v: float32[s, 5]):
            define(s)
            keys: int64[s] = Iota(count=s, element=int64)
            rows: int64[s, 1] = Reshape(keys, extents=(s, 1))
            y: float32[s, 5] = Attention(q, k, v, keys, rows, extents=(s, s), score=ScoreMap('where', (
                ScoreMap('le', (ScoreInput(0), ScoreInput(1))), RawScore(), ScoreConstant(-inf, float32))))
            return {'y': y}
        """,
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{'y': y}", "{'y': y, 'weights': weights}"),
        ("combine='max'", "combine='min'"),
        (
            "float32[s, 1] = Reduce(powers, combine='add', axes=(1,))",
            "float32[1, s] = Reduce(powers, combine='add', axes=(0,))",
        ),
    ],
    ids=["the weights are needed", "no maximum", "a sum of columns"],
)
def test_what_only_resembles_attention_stays(old, new):
    text = CAUSAL_ATTENTION.replace(old, new)
    rewrites(raise_composites, text, text)


LAYER_NORM = """
    def main(x: float32[n, 4]):
        define(n)
        quarter: float32[()] = Constant(array=array(float32[()], (0.25,)))
        epsilon: float32[()] = Constant(array=array(float32[()], (0.5,)))
        total: float32[n, 1] = Reduce(x, combine='add', axes=(1,))
        mean: float32[n, 1] = Map(total, quarter, function='mul')
        centred: float32[n, 4] = Map(x, mean, function='sub')
        squares: float32[n, 4] = Map(centred, centred, function='mul')
        energy: float32[n, 1] = Reduce(squares, combine='add', axes=(1,))
        variance: float32[n, 1] = Map(energy, quarter, function='mul')
        padded: float32[n, 1] = Map(variance, epsilon, function='add')
        root: float32[n, 1] = Map(padded, function='sqrt')
        y: float32[n, 4] = Map(centred, root, function='div')
        return {'y': y}
    """


@pytest.mark.parametrize("centres", [True, False], ids=["layer", "RMS"])
def test_a_normalisation_is_raised(centres):
    rewrites(
        tidied(raise_composites),
        LAYER_NORM if centres else LAYER_NORM.replace("centred,", "x,"),
        f"""
        def main(x: float32[n, 4]):
            define(n)
            y: float32[n, 4] = Normalise(x, axes=(1,), epsilon=0.5, centres={centres})
            return {{'y': y}}
        """,
    )


def test_a_sum_over_another_count_is_no_mean():
    text = LAYER_NORM.replace("0.25", "0.2")
    rewrites(raise_composites, text, text)


def test_gelu_is_raised_with_the_constant_that_the_model_has():
    rewrites(
        tidied(raise_composites),
        """
        def main(x: float32[4]):
            scale: float32[()] = Constant(array=array(float32[()], (0.70703125,)))
            one: float32[()] = Constant(array=array(float32[()], (1.0,)))
            half: float32[()] = Constant(array=array(float32[()], (0.5,)))
            inner: float32[4] = Map(x, scale, function='mul')
            error: float32[4] = Map(inner, function='erf')
            step: float32[4] = Map(error, one, function='add')
            whole: float32[4] = Map(step, x, function='mul')
            y: float32[4] = Map(whole, half, function='mul')
            return {'y': y}
        """,
        """
        def main(x: float32[4]):
            y: float32[4] = Gelu(x, function='erf', scale=0.70703125, cubic=0.0)
            return {'y': y}
        """,
    )


MASKED = """
    def main(q: float32[3, 8], k: float32[8, 4], v: float32[4, 5], seen: bool[3, 4]):
        y: float32[3, 5] = Attention(q, k, v, seen, extents=(3, 4), score=RawScore(), sees=ScoreInput(0))
        return {'y': y}
    """


def test_expansion_stops_at_what_a_target_keeps():
    rewrites(
        functools.partial(expand_composites, keeps=is_plain_attention),
        MASKED,
        """
        def main(q: float32[3, 8], k: float32[8, 4], v: float32[4, 5], seen: bool[3, 4]):
            mixed: float32[3, 5] = Attention(q, k, v, seen, extents=(3, 4), score=RawScore())
            sees: bool[3, 1] = Reduce(seen, combine='max', axes=(1,))
            zero: float32[()] = Constant(array=array(float32[()], (0.0,)))
            y: float32[3, 5] = Map(sees, mixed, zero, function='where')
            return {'y': y}
        """,
    )


def test_attention_expands_to_two_products_and_a_softmax():
    rewrites(
        expand_composites,
        MASKED.replace(", sees=ScoreInput(0)", ""),
        """
        def main(q: float32[3, 8], k: float32[8, 4], v: float32[4, 5], seen: bool[3, 4]):
            raw: float32[3, 4] = MatMul(q, k)
            peak: float32[3, 1] = Reduce(raw, combine='larger', axes=(1,))
            lower: float32[3, 4] = Map(raw, peak, function='sub')
            powers: float32[3, 4] = Map(lower, function='exp')
            total: float32[3, 1] = Reduce(powers, combine='add', axes=(1,))
            one: float32[()] = Constant(array=array(float32[()], (1.0,)))
            inverse: float32[3, 1] = Map(one, total, function='div')
            weights: float32[3, 4] = Map(powers, inverse, function='mul')
            y: float32[3, 5] = MatMul(weights, v)
            return {'y': y}
        """,
    )


def test_a_big_operator_can_fail_only_if_one_of_its_parts_can():
    (safe,) = parsed(MASKED).body.nodes
    dividing = "ScoreMap('mul', (RawScore(), ScoreCast(float32, ScoreMap('div', (ScoreInput(0), ScoreInput(0))))))"
    text = MASKED.replace("bool", "int32").replace("RawScore(), sees=ScoreInput(0)", dividing)
    (unsafe,) = parsed(text).body.nodes
    assert not can_fail(safe) and can_fail(unsafe)


def test_the_kernel_takes_over_the_conversions_and_the_transpose_around_it():
    text = """
        def main(narrow: float16[3, 8], k: float32[8, 4], v: float32[4, 5]):
            q: float32[3, 8] = Decode(narrow, source=float16)
            mixed: float32[3, 5] = Attention(q, k, v, extents=(3, 4), score=RawScore())
            moved: float32[5, 3] = Transpose(mixed, order=(1, 0))
            y: float16[5, 3] = Encode(moved, to=float16)
            return {'y': y}
        """
    function = remove_dead_code(select_patterns(parsed(text), [select_attention], host()))
    (kernel,) = function.body.nodes
    assert kernel.inputs == function.body.params and kernel.op.order == (1, 0)
