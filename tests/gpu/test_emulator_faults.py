"""Each mistake that the emulator looks for is planted, and must be reported in words that locate it."""

import numpy as np
import pytest

from dynvm.gpu.emulator import checks, scheduler
from tests.gpu.emulated import Device, Failure, kernel

SHARED = ".shared .align 4 .b8 s[256]; .shared .align 4 .b8 next[8]; mad.lo.u32 %r0, %t, 4, s; mov.u32 %r7, next;"
FIRST = "setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, 63;"
READY = "st.shared.u32 [%r0], 1; bar.sync 0;"
COPY = "cp.async.ca.shared.global [%r0], [%a0], 4;"
IN_FLIGHT = "of 4 bytes at offset 0 of s (256 bytes) races with an asynchronous copy: a wait is missing"
WARP_BARRIER = "bar.warp.sync -1;"


@pytest.fixture(scope="module")
def device():
    return Device()


def run(device, body, blocks=1):
    return device.run(kernel(f"{SHARED} {FIRST} {body}", target=80), np.zeros(64, np.int32), blocks=blocks, threads=64)[
        0
    ]


def at(thread, problem, result="LAUNCH_FAILED", line=", PTX line 2"):
    return f"{result}: kernel k, block 0, thread {thread}{line}: {problem}"


def outside(thread, problem):
    return at(thread, f"out-of-bounds {problem}", "ILLEGAL_ADDRESS")


def race(thread, access, other):
    return at(
        thread, f"shared {access} of 4 bytes at offset 0 of s (256 bytes) races with {other}: a barrier is missing"
    )


def diverged(thread, problem):
    return at(thread, problem, line="")


@pytest.mark.parametrize(
    "body, message",
    [
        (
            "mad.lo.u64 %d0, %i, 4, %a0; st.global.u32 [%d0+4], 1;",
            outside(63, "global write of 4 bytes at offset 256 of an allocation of 256 bytes"),
        ),
        ("ld.u8 %r1, [%a0+-1];", outside(0, "global read of 1 bytes at offset -1 of an allocation of 256 bytes")),
        (
            "atom.global.add.u64 %d0, [8], 1;",
            outside(0, "global atomic update of 8 bytes at address 0x8, which is not device memory"),
        ),
        ("st.shared.u32 [%r0+4], 1;", outside(63, "shared write of 4 bytes at offset 256 of s (256 bytes)")),
        ("ld.shared.u32 %r1, [next+8];", outside(0, "shared read of 4 bytes at offset 8 of next (8 bytes)")),
        ("ld.shared.u32 %r1, [s+-400];", outside(0, "shared read of 4 bytes at offset -400 of s (256 bytes)")),
        (
            ".local .align 4 .b8 l[12]; cvta.local.u64 %d0, l; st.u32 [%d0+12], 1;",
            outside(0, "local write of 4 bytes at offset 12 of 12 bytes"),
        ),
        (
            "ld.global.v2.u64 {%d0, %d1}, [%a0+8];",
            at(0, "misaligned read of 16 bytes at offset 8 of an allocation of 256 bytes", "MISALIGNED_ADDRESS"),
        ),
        (
            "st.shared.u64 [s], 1;",
            at(0, "misaligned write of 8 bytes at shared or local address 4", "MISALIGNED_ADDRESS"),
        ),
        (
            "st.shared.u16 [%r0], 1; bar.sync 0; ld.shared.u32 %r1, [%r0];",
            at(0, "shared read of 4 bytes at offset 0 of s (256 bytes) is of uninitialised memory"),
        ),
        (
            "red.shared.add.u32 [s], 1;",
            at(0, "shared atomic update of 4 bytes at offset 0 of s (256 bytes) is of uninitialised memory"),
        ),
        ("st.shared.u32 [%r0], 1; ld.shared.u32 %r1, [s];", race(1, "read", "a write by thread 0")),
        ("st.shared.u32 [s], %t;", race(1, "write", "a write by thread 0")),
        (f"{READY} @%p0 ld.shared.u32 %r1, [s]; @%p1 st.shared.u32 [s], 1;", race(63, "write", "a read by thread 0")),
        (f"{READY} ld.shared.u32 %r1, [s]; @%p1 st.shared.u32 [s], 1;", race(63, "write", "other threads' reads")),
        ("@%p0 st.shared.u32 [s], 0; red.shared.add.u32 [s], 1;", race(1, "atomic update", "a write by thread 0")),
        (f"{READY} red.shared.add.u32 [s], 1; @%p1 ld.shared.u32 %r1, [s];", race(63, "read", "an atomic update")),
        (
            "@%p0 st.shared.u32 [s], 1; shfl.sync.bfly.b32 %r1, %t, 1, 31, -1; ld.shared.u32 %r1, [s];",
            race(1, "read", "a write by thread 0"),
        ),
        ("@%p1 ret; bar.sync 0;", diverged(63, "has returned, while thread 0 waits at the barrier on PTX line 2")),
        (
            "@%p1 bar.sync 0;\n@!%p1 bar.sync 0;",
            diverged(63, "waits at the barrier on PTX line 2, while thread 0 waits at the barrier on PTX line 3"),
        ),
        (
            "@!%p1 vote.sync.ballot.b32 %r1, %p0, -1;",
            diverged(32, "waits at the shuffle or vote on PTX line 2, while thread 63 has returned"),
        ),
        (
            "shfl.sync.idx.b32 %r1, %t, 0, 31, 1;",
            diverged(0, "waits at the shuffle or vote on PTX line 2 with the mask 0x1, which is not the lanes there"),
        ),
        ("@%p0 shfl.sync.idx.b32 %r1, %t, 9, 31, 1;", at(0, "shuffle from lane 9, which takes no part in it")),
        ("@%p1 trap;", at(63, "trap")),
        (f"{COPY} cp.async.commit_group; bar.sync 0; ld.shared.u32 %r1, [%r0];", at(0, f"shared read {IN_FLIGHT}")),
        (f"{COPY} cp.async.wait_group 0; ld.shared.u32 %r1, [%r0];", at(0, f"shared read {IN_FLIGHT}")),
        (f"{COPY} cp.async.commit_group; cp.async.wait_group 1; {COPY}", at(0, f"shared write {IN_FLIGHT}")),
        (f"{COPY} bar.sync 0; cp.async.wait_all; ld.shared.u32 %r1, [s];", race(1, "read", "a write by thread 0")),
        (
            f"{READY} @%p0 ld.shared.u32 %r1, [s]; @%p1 cp.async.ca.shared.global [s], [%a0], 4;",
            race(63, "write", "a read by thread 0"),
        ),
        ("cp.async.ca.shared.global [%r0], [%a0], 4, 5;", at(0, "asynchronous copy of 4 bytes from a source of 5")),
        (
            "cp.async.ca.shared.global [%r0], [%a0+256], 4, 2;",
            outside(0, "global read of 1 bytes at offset 257 of an allocation of 256 bytes"),
        ),
        (
            "cp.async.ca.shared.global [%r0], [%a0+2], 4;",
            at(0, "misaligned read of 4 bytes at offset 2 of an allocation of 256 bytes", "MISALIGNED_ADDRESS"),
        ),
        (
            f"st.shared.u32 [%r0], 1; {WARP_BARRIER} ld.shared.u32 %r1, [s];",
            race(32, "read", "a write by thread 0"),
        ),
        (
            f"{READY} ld.shared.u32 %r1, [s]; {WARP_BARRIER} @%p1 st.shared.u32 [s], 1;",
            race(63, "write", "other threads' reads"),
        ),
        (
            "@!%p1 movmatrix.sync.aligned.m8n8.trans.b16 %r1, %r1;",
            diverged(32, "waits at the matrix transpose on PTX line 2, while thread 63 has returned"),
        ),
    ],
)
def test_a_fault_is_described_and_the_device_recovers(device, body, message):
    with pytest.raises(Failure) as failure:
        run(device, body)
    assert str(failure.value) == message
    assert run(device, f"{READY} ld.shared.u32 %r1, [s]; red.add.u32 [%a0], %r1;")[0] == 64


def test_a_block_does_not_inherit_shared_memory(device):
    body = "setp.ne.u32 %p2, %b, 1; @%p2 st.shared.u32 [%r0], 1; bar.sync 0; ld.shared.u32 %r1, [%r0];"
    with pytest.raises(Failure, match=r"block 1, thread 0.*uninitialised"):
        run(device, body, blocks=3)


def test_hazards_are_still_told_apart_after_very_many_barriers(device):
    rounds = scheduler.LAST_EPOCH // checks.EPOCH + 2
    body = f"""{SHARED} st.shared.u32 [%r0], 1; mov.u32 %r1, {rounds};
        again: bar.sync 0; ld.shared.u32 %r2, [s+4]; sub.u32 %r1, %r1, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra again;
        ld.shared.u32 %r2, [s+8];"""
    with pytest.raises(Failure, match=r"offset 8 of s .* uninitialised"):
        device.run(kernel(body), np.zeros(1), threads=2)


def test_a_warp_barrier_still_orders_its_own_warp_alone_after_very_many(device):
    rounds = scheduler.LAST_EPOCH // checks.EPOCH + 2
    body = f"""{SHARED} st.shared.u32 [%r0], 1; setp.lt.u32 %p0, %t, 32; @%p0 ret; mov.u32 %r1, {rounds};
        again: {WARP_BARRIER} sub.u32 %r1, %r1, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra again;
        ld.shared.u32 %r2, [s+132]; ld.shared.u32 %r2, [s+8];"""
    with pytest.raises(Failure, match=r"thread 32, .* offset 8 of s .* races with a write by thread 2"):
        device.run(kernel(body), np.zeros(1), threads=34)


def test_a_matrix_needs_a_whole_warp(device):
    with pytest.raises(Failure, match="matrix transpose on PTX line 2, which needs a warp of 32 threads"):
        device.run(kernel("movmatrix.sync.aligned.m8n8.trans.b16 %r1, %t;"), np.zeros(1), threads=48)


def test_dynamic_shared_memory_has_the_size_that_the_launch_gives(device):
    body = f"{SHARED} {READY} st.shared.u32 [more+96], 2; ld.shared.u32 %r1, [s]; ld.shared.u32 %r2, [more+96];"
    ptx = kernel(f"{body} st.v2.u32 [%a0], {{%r1, %r2}};", before=".extern .shared .align 16 .b8 more[];")
    assert device.run(ptx, np.zeros(2, np.int32), shared=100)[0].tolist() == [1, 2]
    with pytest.raises(Failure, match=r"out-of-bounds shared write of 4 bytes at offset 96 of more \(96 bytes\)"):
        device.run(ptx, np.zeros(2, np.int32), shared=96)
    with pytest.raises(Failure, match="INVALID_VALUE: kernel k cannot have 49416 bytes of shared memory"):
        device.run(ptx, np.zeros(2, np.int32), shared=48 << 10)


@pytest.mark.parametrize(
    "directive, threads, allowed", [(".maxntid 16, 4, 1", 65, "1 to 64"), (".reqntid 64", 32, "exactly 64")]
)
def test_a_block_keeps_to_the_size_that_its_kernel_declares(device, directive, threads, allowed):
    function = device.load(kernel("", directives=directive))
    device.launch(function, 1, 64, 0)
    with pytest.raises(Failure, match=f"INVALID_VALUE: .* blocks of {threads} threads: it takes {allowed}"):
        device.launch(function, 1, threads, 0)


def test_freed_memory_cannot_be_used(device):
    address = device.allocate(8)
    device.cuMemFree_v2(address)
    device.allocate(8)
    device.launch(device.load(kernel("st.u32 [%a0], 1;")), 1, 1, address)
    with pytest.raises(Failure, match="at offset 0 of an allocation that was freed"):
        device.cuStreamSynchronize(None)


@pytest.mark.parametrize(
    "body, problem",
    [
        ("frobnicate.u32 %r0;", "kernel k, PTX line 2: `frobnicate.u32`: the emulator does not know this instruction"),
        ("add.sat.s32 %r0, 1, 2;", "does not know this instruction"),
        ("fma.rz.f64 %d0, %d0, %d0, %d0;", "does not know this instruction"),
        ("add.s32 %r0, 1;", "`add.s32`: its operands do not fit"),
        ("add.s32 %r0, %r99, 1;", "`%r99` is unknown"),
        ("mov.u32 3, %r0;", "`3` is not a register"),
        ("bra nowhere;", "`nowhere` is not a label"),
        ("call vprintf, ();", "the module does not define `vprintf`"),
        ("ld.param.u64 %d0, [p0+4];", "the access is outside p0"),
        (".shared .b8 s[50000]; mov.u32 %r0, s;", "at most 49152 bytes of shared memory"),
        (".texref t;", "cannot read the PTX at `.texref t`"),
        ("{", "cannot read the PTX at `the end`"),
    ],
)
def test_unknown_ptx_is_refused_when_it_is_loaded(device, body, problem):
    with pytest.raises(Failure, match="INVALID_PTX") as failure:
        device.load(kernel(body))
    assert problem in str(failure.value)
