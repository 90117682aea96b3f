"""Attention reads keys and values that are neither repeated nor scaled."""

from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.raising.shared_heads import share_heads
from tests.compiler.texts import rewrites


def tidied(function):
    return remove_dead_code(share_heads(function))


REPEATED = """
    def main(q: float32[6, 1, 4], k: float32[{own}, 5, 4], v: float32[{own}, 5, 4], c: float32[()]):
        wide_k: float32[2, 3, 5, 4] = Expand(k, extents=(2, 3, 5, 4))
        wide_v: float32[2, 3, 5, 4] = Expand(v, extents=(2, 3, 5, 4))
        keys: float32[6, 5, 4] = Reshape(wide_k, extents=(6, 5, 4))
        values: float32[6, 5, 4] = Reshape(wide_v, extents=(6, 5, 4))
        turned: float32[6, 4, 5] = Transpose(keys, order=(0, 2, 1))
        {scaling}
        y: float32[6, 1, 4] = Attention(q, {keys}, values, extents=(6, 1, 5), score=RawScore())
        return {{'y': y}}
"""


def test_repeated_heads_become_groups_and_a_factor_moves_to_the_queries():
    rewrites(
        tidied,
        REPEATED.format(own="2, 1", scaling="scaled: float32[6, 4, 5] = Map(turned, c, function='mul')", keys="scaled"),
        """
        def main(q: float32[6, 1, 4], k: float32[2, 1, 5, 4], v: float32[2, 1, 5, 4], c: float32[()]):
            scaled: float32[6, 1, 4] = Map(q, c, function='mul')
            groups: float32[2, 3, 1, 4] = Reshape(scaled, extents=(2, 3, 1, 4))
            keys: float32[2, 5, 4] = Reshape(k, extents=(2, 5, 4))
            turned: float32[2, 4, 5] = Transpose(keys, order=(0, 2, 1))
            shared: float32[2, 1, 4, 5] = Reshape(turned, extents=(2, 1, 4, 5))
            by_group: float32[2, 3, 1, 4] = Attention(groups, shared, v, extents=(2, 3, 1, 5), score=RawScore())
            y: float32[6, 1, 4] = Reshape(by_group, extents=(6, 1, 4))
            return {'y': y}
        """,
    )


def test_heads_that_take_turns_are_no_groups():
    text = REPEATED.format(own="1, 3", scaling="", keys="turned")
    rewrites(tidied, text, text)
