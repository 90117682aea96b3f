"""Builds kernels from their source for one device, within its limits."""

import contextlib
import ctypes
import re
from collections.abc import Mapping
from typing import NamedTuple

from dynvm.errors import DeviceError
from dynvm.gpu.opencl import driver
from dynvm.gpu.opencl.driver import Device

_NEEDS = {
    "cl_khr_fp64": "float64\n  hint: export the model in float32",
    "cl_khr_int64_base_atomics": "atomic operations on 64 bits\n  hint: use a 32-bit dtype there if you can",
}
# A CPU keeps a work-group's private memory on one thread's stack, which may be 2 MiB, and overruns it unchecked.
_STACK_BYTES = 3 << 19


class Wanted(NamedTuple):
    source: str
    threads: int
    parameters: int
    shown: str  # in an error


class Built(NamedTuple):
    handle: int
    items: int  # in a work-group


def build(wanted: Mapping[str, Wanted], device: Device, context: int, held: contextlib.ExitStack) -> dict[str, Built]:
    """The kernels by their symbols. They last until `held` is closed."""
    for kernel in wanted.values():
        _admit(kernel, device)
    built: dict[str, Built] = {}
    limits = dict.fromkeys(wanted, device.most_items)
    while limits:  # a kernel that needs many registers may turn out to allow fewer work-items than its device
        groups = {symbol: _group(wanted[symbol].threads, most) for symbol, most in limits.items()}
        text = "".join(f"#define GROUP {n}\n{wanted[symbol].source}#undef GROUP\n" for symbol, n in groups.items())
        program, limits = _program(text, device, context, held), {}
        for symbol, items in groups.items():
            built[symbol] = Built(handle := driver.create("clCreateKernel", program, symbol.encode()), items)
            held.callback(driver.attempt, "clReleaseKernel", handle)
            allowed, local = (
                driver.ask_number("clGetKernelWorkGroupInfo", f"CL_KERNEL_{fact}_SIZE", handle, device.handle)
                for fact in ("WORK_GROUP", "LOCAL_MEM")
            )
            if local > device.local_bytes:
                lack = f"{local:,} bytes of local memory (it has {device.local_bytes:,})\n  hint: use smaller tiles"
                raise _refusal(wanted[symbol], device, lack)
            if 0 < allowed < items:
                limits[symbol] = allowed
    return built


def _admit(kernel: Wanted, device: Device) -> None:
    """Refuse a kernel whose source alone shows that the device cannot run it."""
    for extension in re.findall(r"^#pragma OPENCL EXTENSION (\w+)", kernel.source, re.MULTILINE):
        if extension not in device.extensions:
            raise _refusal(kernel, device, _NEEDS.get(extension, f"{extension}\n  hint: update its driver"))
    if 8 * kernel.parameters > device.parameter_bytes:
        raise _refusal(kernel, device, f"room for {kernel.parameters} parameters\n  hint: use fewer operands")
    private = re.search(r"^// private bytes in a work-group: (\d+)", kernel.source, re.MULTILINE)
    if private and device.kind == "CPU" and int(private[1]) > _STACK_BYTES:
        lack = f"{int(private[1]):,} bytes of private memory for one block\n  hint: use fewer threads or less scratch"
        raise _refusal(kernel, device, lack)


def _group(threads: int, most: int) -> int:
    """As large as is allowed, and no larger than the same number of turns needs."""
    return -(-threads // -(-threads // most))


def _program(text: str, device: Device, context: int, held: contextlib.ExitStack) -> int:
    program = driver.create("clCreateProgramWithSource", context, 1, ctypes.c_char_p(text.encode()), None)
    held.callback(driver.attempt, "clReleaseProgram", program)
    options = b"-cl-std=CL1.2 -w" + b" -cl-fp32-correctly-rounded-divide-sqrt" * device.rounds_division
    if result := driver.attempt("clBuildProgram", program, 0, None, options, None, None):
        log = driver.ask_text("clGetProgramBuildInfo", "CL_PROGRAM_BUILD_LOG", program, device.handle).splitlines()
        raise DeviceError(
            "\n  ".join([str(driver.error(result, f"building the kernels for {device.name!r}")), *log[:6]])
        )
    return program


def _refusal(kernel: Wanted, device: Device, lack: str) -> DeviceError:
    problem, _, hint = lack.partition("\n")
    return DeviceError(
        f"the OpenCL device {device.name!r} lacks {problem}, which the kernel {kernel.shown} needs"
        f"\n{hint}, choose another device, or compile for 'cpu'"
    )
