"""The assembler's figures, and that the emulator refuses the instructions that the assembler does."""

import pytest

from dynvm.errors import DeviceError
from dynvm.gpu.cuda.assembler import Resources, assemble
from tests.gpu.emulated import Device, Failure, kernel


def test_shared_memory_and_the_stack_are_reported():
    body = """.shared .b8 s[1200]; .local .b8 l[400]; mov.u32 %r0, s; mov.u32 %r1, l;
        add.u32 %r2, %r1, %b; add.u32 %r1, %r1, %t;
        st.local.u8 [%r1], 1; ld.local.u8 %r3, [%r2]; st.shared.u8 [%r0], %r3;"""
    used = assemble(kernel(body).encode(), "sm_75")
    assert (used.shared_bytes, used.stack_bytes, used.spill_bytes) == (1200, 400, 0)


def test_values_that_do_not_fit_in_registers_are_spilled():
    loads = "".join(f"ld.volatile.global.u32 %v{n}, [%a0+{4 * n}];" for n in range(100))
    stores = "".join(f"st.volatile.global.u32 [%a0], %v{n};" for n in range(100))
    free, bound = (
        assemble(kernel(f".reg .b32 %v<100>; {loads} {stores}", directives=limit).encode(), "sm_90")
        for limit in ("", ".maxntid 1024")
    )
    assert free.registers > 100 and free.spill_bytes == 0 and free.fits(512) and not free.fits(1024)
    assert bound.registers <= 64 and bound.stack_bytes >= bound.spill_bytes >= 4 * 36 and bound.fits(1024)


def test_a_division_is_not_charged_for_as_a_call_to_another_module():
    ptx = kernel("div.s64 %d0, %a1, %i; st.u64 [%a0], %d0;", 2)
    assert assemble(ptx.encode(), "sm_80").registers < 24  # which is the least that such a call takes


@pytest.mark.parametrize(
    "registers, threads, fits", [(128, 512, True), (129, 512, False), (168, 384, True), (169, 288, False)]
)
def test_registers_come_in_eights_and_warps_in_fours(registers, threads, fits):
    assert Resources(registers, 0, 0, 0).fits(threads) == fits


FOUR, TWO = "{%r0, %r1, %r2, %r3}", "{%r4, %r5}"


@pytest.mark.parametrize(
    "text, first",
    [
        (f"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {FOUR}, {TWO}, {{%r6}}, {FOUR}", 75),
        (f"mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {FOUR}, {TWO}, {{%r6}}, {FOUR}", 80),
        (f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {FOUR}, {FOUR}, {TWO}, {FOUR}", 80),
        (f"mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {TWO}, {{%r6}}, {{%r6}}, {TWO}", 75),
        (f"mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {FOUR}, {TWO}, {{%r6}}, {FOUR}", 80),
        (f"ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {TWO}, [%r0]", 75),
        ("movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1", 75),
        ("cp.async.ca.shared.global [%r0], [%a0], 4", 80),
        ("cp.async.commit_group", 80),
        ("cp.async.wait_group 1", 80),
        ("cp.async.wait_all", 80),
        ("cvt.rz.f16.f32 %h0, %f0", 75),
        ("cvt.rn.f16x2.f32 %r0, %f0, %f1", 80),
        ("cvt.rn.bf16.f32 %h0, %f0", 80),
        ("cvt.f32.bf16 %f0, %h0", 80),
        ("fma.rn.f16x2 %r0, %r1, %r2, %r3", 75),
        ("fma.rn.bf16x2 %r0, %r1, %r2, %r3", 80),
        ("add.bf16x2 %r0, %r1, %r2", 90),
        ("neg.bf16 %h0, %h1", 80),
        ("max.f16x2 %r0, %r1, %r2", 80),
        ("max.NaN.f32 %f0, %f1, %f2", 80),
        ("ex2.approx.f16x2 %r0, %r1", 75),
    ],
)
def test_an_instruction_is_refused_before_the_target_that_brought_it(text, first):
    device, ptx = Device(), kernel(f"{text};", target=first)
    assert device.load(ptx) and assemble(ptx.encode(), "sm_90").registers
    if earlier := {80: 75, 90: 80}.get(first):
        ptx = kernel(f"{text};", target=earlier)
        with pytest.raises(Failure, match=f"it needs sm_{first}, but the module's target is sm_{earlier}"):
            device.load(ptx)
        with pytest.raises(DeviceError, match=rf"does not assemble for sm_90: .*requires \.target sm_{first}"):
            assemble(ptx.encode(), "sm_90")
