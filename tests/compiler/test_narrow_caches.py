"""Attention reads a cache of 16-bit floats as it is stored."""

from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.raising.narrow_caches import read_caches_narrow
from tests.compiler.texts import rewrites

STEP = """
    def main(q: float32[1, 4], k: float32[4, 6], past: float16[5, 4], new: float32[4], other: float32[4]):
        rounded: float16[4] = Encode({stored}, to=float16)
        narrow_row: float16[1, 4] = Reshape(rounded, extents=(1, 4))
        present: float16[6, 4] = Concat(past, narrow_row, axis=0)
        {values}
        y: float32[1, 4] = Attention(q, k, v, extents=(1, 6), score=RawScore())
        return {{'y': y, 'present': present}}
"""
JOINED_AGAIN = """wide_past: float32[5, 4] = Decode(past, source=float16)
        row: float32[1, 4] = Reshape(new, extents=(1, 4))
        v: float32[6, 4] = Concat(wide_past, row, axis=0)"""


def tidied(function):
    return remove_dead_code(read_caches_narrow(function))


def test_a_cache_is_not_joined_again_in_float32():
    after = STEP.format(stored="new", values="v: float32[6, 4] = Decode(present, source=float16)")
    rewrites(tidied, STEP.format(stored="new", values=JOINED_AGAIN), after)


def test_a_cache_with_other_rows_is_not_taken_for_it():
    text = STEP.format(stored="other", values=JOINED_AGAIN)
    rewrites(tidied, text, text)
