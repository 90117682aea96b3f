"""Sectors and bank conflicts, on kernels whose figures can be worked out by hand."""

import numpy as np
import pytest

from dynvm.gpu.emulator import ptx, traffic
from dynvm.gpu.emulator.errors import DriverError
from dynvm.gpu.emulator.launch import Launcher
from dynvm.gpu.emulator.memory import Memory
from dynvm.gpu.emulator.traffic import Traffic
from dynvm.gpu.emulator.translate import translate
from tests.gpu.emulated import kernel

LANE = np.arange(32)
PAIR, QUAD = "{%r0, %r1}", "{%r0, %r1, %r2, %r3}"

# Each thread reads its offset, which costs 4 sectors a warp. A negative one makes it sit the access out.
OFFSETS = """mad.lo.u64 %d0, %i, 4, %a1; ld.global.s32 %r7, [%d0]; setp.ge.s32 %p0, %r7, 0;
    cvt.u64.u32 %d0, %r7; add.u64 %d0, %d0, %a0;"""
# Shared memory must be written before it is read, which costs 32 wavefronts.
SHARED = f""".shared .align 16 .b8 s[4096]; mov.u32 %r6, s; mad.lo.u32 %r5, %t, 16, %r6; add.u32 %r7, %r7, %r6;
    {"".join(f"st.shared.v4.u32 [%r5+{512 * n}], {{0, 0, 0, 0}};" for n in range(8))} bar.sync 0;"""


def launch(body, offsets=LANE, blocks=1, count=True):
    module, memory = ptx.parse(kernel(body, 2, target=80)), Memory()
    addresses = [memory.allocate(1 << 16), memory.allocate(4 * len(offsets))]
    memory.view(addresses[1], 4 * len(offsets))[:] = np.asarray(offsets, np.int32).view(np.uint8)
    launcher = Launcher(translate(module, module.functions["k"]), memory)
    return launcher.run(blocks, len(offsets) // blocks, np.uint64(addresses).tobytes(), count=count)


def test_nothing_is_counted_unless_asked():
    assert launch(OFFSETS, count=False) is None
    assert launch(OFFSETS) + Traffic(1, 2, 3, 4) == Traffic(5, 6, 3, 4)


@pytest.mark.parametrize(
    "access, offsets, sectors, least",
    [
        ("ld.global.u32 %r0, [%d0]", 4 * LANE, 4, 4),
        ("ld.global.u32 %r0, [%d0]", 4 * (LANE * 7 % 32), 4, 4),
        ("ld.global.u32 %r0, [%d0]", 4 * LANE + 4, 5, 4),
        ("ld.global.u32 %r0, [%d0]", 8 * LANE, 8, 4),
        ("ld.global.u32 %r0, [%d0]", 400 * LANE, 32, 4),
        ("ld.global.u32 %r0, [%d0]", 0 * LANE, 1, 1),
        ("ld.global.u32 %r0, [%d0]", np.where(LANE < 9, 32 * LANE, -1), 9, 2),
        ("ld.u8 %r0, [%d0]", LANE, 1, 1),
        (f"st.global.v4.u32 [%d0], {QUAD}", 16 * LANE, 16, 16),
        ("red.global.add.u32 [%d0], 1", 64 * (LANE % 3), 3, 1),
    ],
)
def test_sectors(access, offsets, sectors, least):
    assert launch(f"{OFFSETS} @%p0 {access};", offsets) == Traffic(4 + sectors, 4 + least)


WORD, DOUBLE, WIDE = "ld.shared.u32 %r0, [%r7]", f"ld.shared.v2.u32 {PAIR}, [%r7]", f"ld.shared.v4.u32 {QUAD}, [%r7]"
MATRICES = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {QUAD}, [%r7]"


@pytest.mark.parametrize(
    "access, offsets, wavefronts, conflicts",
    [
        (WORD, 4 * LANE, 1, 0),
        (WORD, 0 * LANE, 1, 0),
        (WORD, 8 * LANE, 2, 1),
        (WORD, 128 * LANE, 32, 31),
        (WORD, 132 * LANE % 4096, 1, 0),
        (WORD, 128 * (LANE % 3), 3, 2),
        (WORD, np.where(LANE < 5, 128 * LANE, -1), 5, 4),
        ("ld.shared.u8 %r0, [%r7]", LANE, 1, 0),
        ("st.shared.u16 [%r7], 1", 64 * LANE, 16, 15),
        ("red.shared.add.u32 [%r7], 1", 4 * (LANE // 8), 8, 7),
        (DOUBLE, 8 * LANE, 2, 0),
        (DOUBLE, 16 * LANE, 4, 2),
        (DOUBLE, 8 * (LANE // 2), 1, 0),
        (DOUBLE, 8 * (LANE % 16), 2, 0),
        (WIDE, 16 * LANE, 4, 0),
        (WIDE, 0 * LANE, 2, 0),
        (WIDE, 16 * (LANE // 4 * 2 + LANE % 2), 2, 0),
        (WIDE, 16 * (LANE % 8), 4, 0),
        (WIDE, 64 * LANE, 16, 12),
        (WIDE, 80 * LANE, 4, 0),
        (f"st.shared.v4.u32 [%r7], {QUAD}", np.where(LANE < 8, 32 * LANE, -1), 2, 1),
        (MATRICES, 16 * LANE, 4, 0),
        (MATRICES, 0 * LANE, 4, 0),
        (MATRICES, 128 * LANE, 32, 28),
        (MATRICES, 128 * LANE + 16 * (LANE % 8), 4, 0),
        ("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r0}, [%r7]", 64 * LANE, 4, 3),
    ],
)
def test_wavefronts(access, offsets, wavefronts, conflicts):
    assert launch(f"{OFFSETS} {SHARED} @%p0 {access};", offsets) == Traffic(4, 4, 32 + wavefronts, conflicts)


def test_a_copy_touches_both_memories():
    body = f"{OFFSETS} {SHARED} cp.async.cg.shared.global [%r7], [%d0], 16; cp.async.wait_all;"
    assert launch(body, 32 * LANE) == Traffic(4 + 32, 4 + 16, 32 + 8, 4)


def test_a_generic_access_is_costed_in_the_space_of_each_lane():
    body = f"""{OFFSETS} {SHARED} .local .align 4 .b8 l[4]; cvta.local.u64 %d2, l;
        cvt.u64.u32 %d1, %r7; cvta.shared.u64 %d1, %d1; setp.lt.u32 %p1, %t, 3; setp.lt.u32 %p2, %t, 25;
        selp.b64 %d0, %d2, %d0, %p2; selp.b64 %d0, %d1, %d0, %p1; ld.u32 %r0, [%d0];"""
    assert launch(body, 128 * LANE) == Traffic(4 + 7, 4 + 1, 32 + 3, 2)


def test_warps_and_blocks_are_apart():
    assert launch(f"{OFFSETS} ld.global.u32 %r0, [%d0];", np.zeros(3 * 40), blocks=3) == Traffic(15 + 6, 15 + 6)


# Each thread goes round as often as its offset says, and the lanes read neighbouring words in each round.
LOOP = f"""{OFFSETS} and.b64 %d0, %i, 31; mad.lo.u64 %d0, %d0, 4, %a0;
    again: ld.global.u32 %r0, [%d0]; xor.b64 %d0, %d0, 128; sub.u32 %r7, %r7, 1; setp.gt.s32 %p0, %r7, 0;
    @%p0 bra again;"""


def test_the_rounds_of_a_loop_are_apart_however_many_there_are():
    assert launch(LOOP, 1 + LANE // 8) == Traffic(4 + 10, 4 + 10)
    sectors = 4 * (4 + 4 * 10_000)
    assert launch(LOOP, np.full(128, 10_000), blocks=2) == Traffic(sectors, sectors)


@pytest.mark.parametrize("meeting", ["bar.sync 0", "bar.warp.sync -1"])
def test_lanes_are_in_step_again_once_they_have_met(meeting):
    body = f"""mad.lo.u64 %d0, %i, 4, %a0; setp.lt.u32 %p0, %t, 4; mov.u32 %r1, 2;
        again: @%p0 ld.global.u32 %r0, [%d0]; {meeting}; add.u64 %d0, %d0, 128; setp.eq.u32 %p0, 0, 0;
        sub.u32 %r1, %r1, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra again;"""
    assert launch(body) == Traffic(1 + 4, 1 + 4)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_count_that_runs_out_of_memory_stops_the_launch(monkeypatch):
    def fail(self):
        raise MemoryError

    monkeypatch.setattr(traffic.Counter, "_grow", fail)
    with pytest.raises(DriverError, match="counting of accesses was interrupted, or ran out of memory"):
        launch(LOOP, np.full(32, 10_000))
