"""What the adapters for GPUs share.

A kernel there cannot stop a call. It records a failed check in a status block on the device, which is looked
at whenever the host has had to wait anyway.
"""

from dynvm.hybrid.script import script
from dynvm.ir.messages import MAX_VALUES
from dynvm.ir.structs import Pointer
from dynvm.vm.objects import fail, fail_with
from dynvm.vm.state import DEVICE_FAILED, INTERRUPTED, KERNEL_FAILED, RUNNING, Execution

STATUS_BYTES = 8 * (2 + MAX_VALUES)  # the site of the launch, or 0; the message; its values


@script
def note(call: Execution, result: int) -> None:
    """Fail the call if `result`, from the driver, is an error."""
    if result:
        fail_with(call, DEVICE_FAILED, result)


@script
def report_status(call: Execution, status: Pointer[int]) -> None:
    """Fail the call if this copy of the status block holds a failed check."""
    if call.outcome.status == RUNNING and status[0]:
        fail(call, KERNEL_FAILED, status[1], status + 2, MAX_VALUES)
        call.outcome.pc, call.outcome.member = (status[0] & 0xFFFFFFFF) - 1, status[0] >> 32


@script
def count_launch(call: Execution) -> None:
    if call.machine.trace:
        call.machine.trace.launches += 1


@script
def count_wait(call: Execution) -> None:
    if call.machine.trace:
        call.machine.trace.waits += 1


@script
def conclude(call: Execution, result: int) -> bool:
    """Take the `result` of waiting for the device, and tell if it was reported. An error explains any other."""
    reported = result != 0 and call.outcome.status != INTERRUPTED
    if reported:
        call.outcome.status, call.outcome.message = DEVICE_FAILED, result
    return reported
