"""What the adapters for GPUs share.

A kernel there cannot stop a call. It records a failed check in the call's `status` block on the device, which is looked
at whenever the host has had to wait anyway.
"""

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import native, pointer_into
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.messages import MAX_VALUES
from dynvm.vm.objects import fail, fail_with, on_stack
from dynvm.vm.state import DEVICE_FAILED, INTERRUPTED, KERNEL_FAILED, RUNNING, Call

STATUS_BYTES = 8 * (2 + MAX_VALUES)  # the site of the launch, or 0; the message; its values


@script
def note(call: Call, result: int) -> None:
    """Fail the call if `result`, from the driver, is an error."""
    if result:
        fail_with(call, DEVICE_FAILED, result)


@native
def hear_kernels(call: Call) -> None:
    if call.unheard and call.outcome.status == RUNNING:
        call.unheard, status = 0, pointer_into(allocate((STATUS_BYTES // 8,), int64))
        call.machine.device.copy(call, on_stack(call, status), 0, call.status, 0, STATUS_BYTES)
        if call.outcome.status == RUNNING and status[0]:
            fail(call, KERNEL_FAILED, status[1], status + 2, MAX_VALUES)
            call.outcome.pc = status[0] - 1


@script
def conclude(call: Call, result: int) -> bool:
    """Take the `result` of waiting for the device, and tell if it was reported. An error explains any other."""
    reported = result != 0 and call.outcome.status != INTERRUPTED
    if reported:
        call.outcome.status, call.outcome.message = DEVICE_FAILED, result
    return reported
