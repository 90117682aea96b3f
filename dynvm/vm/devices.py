"""Puts a program's kernels and weights on a device."""

import contextlib
import ctypes
import functools
import re
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import numpy as np

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import Kernel, Program
from dynvm.cpu import machine_code
from dynvm.cpu.detection import host
from dynvm.cpu.processor import Processor
from dynvm.errors import DynvmError, UnsupportedError
from dynvm.gpu.cuda.driver import Driver
from dynvm.gpu.opencl import driver as opencl
from dynvm.gpu.opencl.building import Wanted, build
from dynvm.ir.structs import ctype, layout
from dynvm.vm.cuda.loading import OpenedGpu, open_gpu
from dynvm.vm.runtime import runtime
from dynvm.vm.state import LoadedKernel

if TYPE_CHECKING:
    from dynvm.gpu.emulator.driver import EmulatedDriver

TARGETS = {"cpu": "cpu", "cuda": "cuda", "cuda-emulated": "cuda", "opencl": "opencl"}  # that each device runs
_MOST_ITEMS = 1 << 30  # in one OpenCL launch, since some devices count them in 32 bits


@attrs.frozen(eq=False)
class Installed:
    """Addresses for the native machine, which are valid as long as this object lives."""

    device: int
    kernels: list[int]
    weights: int
    driver: Driver | None = None  # for arrays in a CUDA GPU's memory
    error: Callable[[int, str], DynvmError] | None = None  # explains a GPU's result
    kept: object = None  # whatever owns the memory at those addresses
    has_blas: bool = False
    emulator: "EmulatedDriver | None" = None  # if that stands in for the driver


_lock = threading.Lock()
_installed: weakref.WeakKeyDictionary[Program, dict[str | OpenedGpu | opencl.Device, Installed]] = (
    weakref.WeakKeyDictionary()
)


def target_of(device: object) -> str:
    """What must be compiled for to run on `device`."""
    name = re.sub(r"(?s)(?<=^opencl):.*|(?<=^cuda):[0-9]+$|(?<=^cuda-emulated):[0-9]+$", "", str(device))
    if not isinstance(device, str) or name not in TARGETS:
        known = ", ".join(map(repr, [*TARGETS, "cuda:INDEX"]))
        raise UnsupportedError(f"the device {device!r} is not known\n  hint: use {known}, or 'opencl:INDEX_OR_NAME'")
    return TARGETS[name]


def install(program: Program, device: str | None) -> Installed:
    """Every VM of one program and device shares the result."""
    device = program.target if device is None else device
    if target_of(device) != program.target:
        fitting = " or ".join(repr(name) for name, target in TARGETS.items() if target == program.target)
        raise UnsupportedError(
            f"device {device!r} cannot run this executable, which is for {program.target!r}\n  hint: use {fitting}"
        )
    with _lock:
        known = _installed.setdefault(program, {})
        chosen = _choose(program.target, device)
        if chosen not in known:
            known[chosen] = _on_cpu(program) if isinstance(chosen, str) else _on_gpu(program, chosen)
        return known[chosen]


def _choose(target: str, device: str) -> str | OpenedGpu | opencl.Device:
    """A GPU has several names, so it is known by its object. The CPU is known by its one name."""
    if target == "opencl":
        return opencl.choose(device.partition(":")[2])
    return open_gpu(device) if target == "cuda" else device


def _on_cpu(program: Program) -> Installed:
    native = Processor(*program.machine).runs_on(host())
    code = {
        k.symbol: k.machine_code if native else machine_code.cached_object(k.bitcode, host()) for k in program.kernels
    }
    library = machine_code.Library(code.values(), code) if code else None
    addresses = [] if library is None else [library[k.symbol] for k in program.kernels]
    weights = np.frombuffer(program.weights, np.uint8)
    return Installed(runtime().host, addresses, weights.ctypes.data, kept=(library, weights))


@functools.cache
def _open_opencl(device: opencl.Device) -> tuple[int, int]:
    """The context, and the native device, which both last as long as the process."""
    from dynvm.vm.opencl import OpenCL

    context = opencl.create("clCreateContext", None, 1, ctypes.byref(ctypes.c_void_p(device.handle)), None, None)
    queue = opencl.create("clCreateCommandQueue", context, device.handle, 0)
    functions = {name: opencl.address(name) for name in layout(OpenCL) if name in opencl.FUNCTIONS}
    table = ctype(OpenCL)(context=context, queue=queue, most_items=_MOST_ITEMS, **functions)
    return context, runtime().open_device("opencl", table)


def _on_gpu(program: Program, device: OpenedGpu | opencl.Device) -> Installed:
    with contextlib.ExitStack() as held:
        installed = (
            _on_cuda(program, device, held) if isinstance(device, OpenedGpu) else _on_opencl(program, device, held)
        )
        weakref.finalize(installed, held.pop_all().close).atexit = False
    return installed


def _launch(kernel: Kernel, function: int, threads: int) -> ctypes.Structure:
    return ctype(LoadedKernel)(function, threads, kernel.buffers, kernel.sizes, bool(kernel.messages))


def _on_cuda(program: Program, gpu: OpenedGpu, held: contextlib.ExitStack) -> Installed:
    launches, weights = gpu.load(program, held)
    addresses = list(map(ctypes.addressof, launches))
    has_blas = gpu.offers_blas(program)
    return Installed(gpu.device, addresses, weights, gpu.driver, gpu.error, launches, has_blas, gpu.emulator)


def _on_opencl(program: Program, chosen: opencl.Device, held: contextlib.ExitStack) -> Installed:
    context, device = _open_opencl(chosen)
    origins = dict(program.bytecode.origins)
    invoked = opcodes.decode(program.bytecode.code).items()
    places = {each.operands[0]: origins.get(pc, ("",))[-1] for pc, each in invoked if each.opcode is opcodes.INVOKE}
    wanted = {
        k.symbol: Wanted(
            k.machine_code.decode(),
            k.threads,
            2 * k.buffers + k.sizes + 2,
            f"{k.title}, at {places[number]}," if places.get(number) else k.title,
        )
        for number, k in enumerate(program.kernels)
    }
    built = build(wanted, chosen, context, held)
    data = np.frombuffer(program.weights if len(program.weights) else b"\0", np.uint8)
    flags = opencl.CONSTANTS["CL_MEM_READ_WRITE"] | opencl.CONSTANTS["CL_MEM_COPY_HOST_PTR"]
    weights = opencl.create("clCreateBuffer", context, flags, data.size, data.ctypes.data)
    held.callback(opencl.attempt, "clReleaseMemObject", weights)
    launches = [_launch(kernel, *built[kernel.symbol]) for kernel in program.kernels]
    return Installed(device, list(map(ctypes.addressof, launches)), weights, None, opencl.error, launches)
