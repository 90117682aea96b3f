"""Layout propagation and scale folding, as IR text before and after."""

from dynvm.compiler.passes.layout import carry_layout
from dynvm.compiler.passes.scales import fold_scales
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from tests.compiler.texts import rewrites

GEOMETRY = "strides=(1,), dilations=(1,), before=(0,), extents=(8,), groups=1"


def layout(function):
    return remove_dead_code(eliminate_common_subexpressions(carry_layout(function)))


def scales(function):
    return remove_dead_code(fold_scales(function))


def test_channels_stay_last_between_two_convolutions():
    rewrites(
        layout,
        f"""
        def main(x: float32[1, 8, 2], w: float32[1, 2, 2], bias: float32[2, 1]):
            first: float32[1, 8, 2] = Conv(x, w, {GEOMETRY})
            by_channel: float32[1, 2, 8] = Transpose(first, order=(0, 2, 1))
            biased: float32[1, 2, 8] = Map(by_channel, bias, function='add')
            by_place: float32[1, 8, 2] = Transpose(biased, order=(0, 2, 1))
            y: float32[1, 8, 2] = Conv(by_place, w, {GEOMETRY})
            return {{'y': y}}
        """,
        f"""
        def main(x: float32[1, 8, 2], w: float32[1, 2, 2], bias: float32[2, 1]):
            first: float32[1, 8, 2] = Conv(x, w, {GEOMETRY})
            full_rank: float32[1, 2, 1] = Reshape(bias, extents=(1, 2, 1))
            last: float32[1, 1, 2] = Transpose(full_rank, order=(0, 2, 1))
            biased: float32[1, 8, 2] = Map(first, last, function='add')
            y: float32[1, 8, 2] = Conv(biased, w, {GEOMETRY})
            return {{'y': y}}
        """,
    )


def test_a_transpose_sinks_past_a_reduction_and_stops_at_a_reshape():
    rewrites(
        layout,
        f"""
        def main(x: float32[1, 8, 2], w: float32[1, 2, 2]):
            conv: float32[1, 8, 2] = Conv(x, w, {GEOMETRY})
            by_channel: float32[1, 2, 8] = Transpose(conv, order=(0, 2, 1))
            pooled: float32[1, 2, 1] = Reduce(by_channel, combine='add', axes=(2,))
            y: float32[2] = Reshape(pooled, extents=(2,))
            return {{'y': y}}
        """,
        f"""
        def main(x: float32[1, 8, 2], w: float32[1, 2, 2]):
            conv: float32[1, 8, 2] = Conv(x, w, {GEOMETRY})
            pooled: float32[1, 1, 2] = Reduce(conv, combine='add', axes=(1,))
            by_channel: float32[1, 2, 1] = Transpose(pooled, order=(0, 2, 1))
            y: float32[2] = Reshape(by_channel, extents=(2,))
            return {{'y': y}}
        """,
    )


CONSTANTS = """
            w: float32[1, 1, 2] = Constant(array=array(float32[1, 1, 2], (1.0, 2.0)))
            bias: float32[2] = Constant(array=array(float32[2], (3.0, 4.0)))
            factor: float32[2] = Constant(array=array(float32[2], (5.0, 6.0)))"""
SCALED = f"""
        def main(x: float32[1, 8, 1]):{CONSTANTS}
            conv: float32[1, 8, 2] = Conv(x, w, {GEOMETRY})
            biased: float32[1, 8, 2] = Map(conv, bias, function='add')
            y: float32[1, 8, 2] = Map(factor, biased, function='mul')
            return {{'y': y%s}}
        """


def test_a_factor_for_each_channel_moves_into_the_weights_and_the_bias():
    rewrites(
        scales,
        SCALED % "",
        f"""
        def main(x: float32[1, 8, 1]):{CONSTANTS}
            scaled_w: float32[1, 1, 2] = Map(w, factor, function='mul')
            conv: float32[1, 8, 2] = Conv(x, scaled_w, {GEOMETRY})
            scaled_bias: float32[2] = Map(bias, factor, function='mul')
            y: float32[1, 8, 2] = Map(conv, scaled_bias, function='add')
            return {{'y': y}}
        """,
    )


def test_a_convolution_whose_result_is_also_needed_unscaled_is_not_repeated():
    text = SCALED % ", 'unscaled': biased"
    rewrites(scales, text, text)
