"""What NVIDIA's own assembler makes of a kernel's PTX. It needs the `cuda` extra, but no GPU or driver."""

import json
import re
from collections.abc import Callable
from typing import Any

import attrs

from dynvm import cache
from dynvm.errors import DeviceError, UnsupportedError
from dynvm.gpu.cuda.capabilities import specialised

_REGISTER_FILE = 65536


@attrs.frozen
class Resources:
    registers: int  # of each thread
    spill_bytes: int  # that the code stores in local memory for want of registers
    stack_bytes: int  # of each thread: its spills, and the arrays that could not be kept in registers
    shared_bytes: int  # of each block, not counting dynamic shared memory

    def fits(self, threads: int) -> bool:
        """Whether a multiprocessor has the registers for a block. If it does not, the launch fails.

        A thread gets registers in eights. The file is in four parts, so a block is charged for warps in fours.
        """
        return -(-self.registers // 8) * 8 * -(-threads // 128) * 128 <= _REGISTER_FILE


def assemble(ptx: bytes, architecture: str) -> Resources:
    """What the one kernel in `ptx` takes on a GPU such as "sm_90", in the form that would be loaded there."""
    try:
        from cuda.bindings import nvjitlink

        version = nvjitlink.version()
    except (ImportError, RuntimeError) as error:
        problem = f"assembling PTX needs dynvm's cuda extra: {error}"
        raise UnsupportedError(f"{problem}\n  hint: in dynvm's folder, run pip install '.[cuda]'") from None
    ptx = specialised(ptx, divmod(int(architecture.removeprefix("sm_")), 10))

    def build() -> bytes:
        return json.dumps(attrs.asdict(_resources(_report(nvjitlink, ptx, architecture)))).encode()

    return Resources(**json.loads(cache.cached(cache.digest("resources", repr(version), architecture, ptx), build)))


def _report(nvjitlink: Any, ptx: bytes, architecture: str) -> str:
    options = [f"-arch={architecture}", "-Xptxas=-v", "-no-cache"]  # What comes from the driver's cache has no report.
    handle = nvjitlink.create(len(options), options)

    def log(size: Callable[[Any], int], read: Callable[[Any, bytearray], None]) -> str:
        text = bytearray(size(handle))
        read(handle, text)
        return text.rstrip(b"\0").decode(errors="replace")

    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(handle)
        return log(nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        problem = log(nvjitlink.get_error_log_size, nvjitlink.get_error_log).partition("\n")[0] or str(error)
        raise DeviceError(f"the PTX does not assemble for {architecture}: {' '.join(problem.split())}") from None
    finally:
        nvjitlink.destroy(handle)


def _resources(report: str) -> Resources:
    """The report has figures for the kernel and for each function that it calls. It leaves out unused shared memory."""

    def figures(unit: str) -> list[int]:
        return [int(number) for number in re.findall(rf"(\d+) {unit}", report)]

    if not figures("registers"):
        raise DeviceError("the assembler found no kernel in the PTX")
    return Resources(
        registers=max(figures("registers")),
        spill_bytes=sum(figures("bytes spill stores")),
        stack_bytes=sum(figures("bytes stack frame")),
        shared_bytes=sum(figures("bytes smem")),
    )
