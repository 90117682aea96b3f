"""State grows in place where its present is its past with more rows."""

import attrs

from dynvm.compiler.passes.growth import grow_state_in_place
from dynvm.ir.states import State
from tests.compiler.texts import parsed, rewrites

ROOM = "define=(at_most({}, 2305843009213693952),)"


def grown(function):
    return grow_state_in_place(attrs.evolve(function, state=(State("past", "present"),)))


def test_a_concat_writes_in_place_and_all_readers_get_windows():
    rewrites(
        grown,
        """
        def main(past: float32[p, 4], new: float32[n, 4]):
            define(p, n)
            present: float32[n + p, 4] = Concat(past, new, axis=0)
            y: float32[n + p, 4] = Map(present, function='neg')
            z: float32[p, 4] = Map(past, function='neg')
            return {'y': y, 'z': z, 'present': present}
        """,
        f"""
        def main(past: float32[p, 4], new: float32[n, 4]):
            define(p, n)
            opened: float32[room, 4] = OpenBuffer(state=0, axis=0, length=p, {ROOM.format("room")})
            old: float32[p, 4] = Window(opened, starts=(0, 0), steps=(1, 1), extents=(p, 4))
            grown: float32[room_1, 4] = GrowBuffer(
                state=0, axis=0, length=p, wanted=p + n, first=p, end=p + n, {ROOM.format("room_1")})
            written: float32[room_1, 4] = Overwrite(grown, new, axis=0, start=p)
            whole: float32[p + n, 4] = Window(written, starts=(0, 0), steps=(1, 1), extents=(p + n, 4))
            y: float32[p + n, 4] = Map(whole, function='neg')
            z: float32[p, 4] = Map(old, function='neg')
            present: float32[p + n, 4] = CloseBuffer(written)
            return {{'y': y, 'z': z, 'present': present}}
        """,
    )


def test_a_cache_that_is_joined_in_float32_grows_in_16_bits():
    rewrites(
        grown,
        """
        def main(past: float16[p, 4], new: float32[n, 4]):
            define(p, n)
            wide: float32[p, 4] = Decode(past, source=float16)
            y: float32[n + p, 4] = Concat(wide, new, axis=0)
            present: float16[n + p, 4] = Encode(y, to=float16)
            return {'y': y, 'present': present}
        """,
        f"""
        def main(past: float16[p, 4], new: float32[n, 4]):
            define(p, n)
            rounded: float16[n, 4] = Encode(new, to=float16)
            grown: float16[room, 4] = GrowBuffer(
                state=0, axis=0, length=p, wanted=p + n, first=p, end=p + n, {ROOM.format("room")})
            written: float16[room, 4] = Overwrite(grown, rounded, axis=0, start=p)
            whole: float16[p + n, 4] = Window(written, starts=(0, 0), steps=(1, 1), extents=(p + n, 4))
            y: float32[p + n, 4] = Decode(whole, source=float16)
            present: float16[p + n, 4] = CloseBuffer(written)
            return {{'y': y, 'present': present}}
        """,
    )


def test_rows_are_not_written_over_while_something_else_reads_them():
    text = """
        def main(past: float32[2, p], new: float32[2, 1], starts: int64[2]):
            define(p)
            present: float32[2, p] = Append(past, new, starts, axis=1, length=p)
            y: float32[2, p] = Map(present, past, function='sub')
            return {'y': y, 'present': present}
    """
    rewrites(grown, text, text)
    assert grown(parsed(text)).state == (State("past", "present"),)
