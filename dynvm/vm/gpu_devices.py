"""Puts a program's kernels and weights on a CUDA or OpenCL device. A run on the CPU never imports this."""

import contextlib
import ctypes
import functools
import weakref

import numpy as np

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import Kernel, Program
from dynvm.gpu.opencl import driver as opencl
from dynvm.gpu.opencl.building import Wanted, build
from dynvm.ir.structs import ctype, layout
from dynvm.vm.cuda.loading import OpenedGpu, open_gpu
from dynvm.vm.installed import Installed
from dynvm.vm.runtime import runtime
from dynvm.vm.state import LoadedKernel

_MOST_ITEMS = 1 << 30  # in one OpenCL launch, since some devices count them in 32 bits


def choose(target: str, device: str) -> OpenedGpu | opencl.Device:
    return opencl.choose(device.partition(":")[2]) if target == "opencl" else open_gpu(device)


@functools.cache
def _open_opencl(device: opencl.Device) -> tuple[int, int]:
    """The context, and the native device, which both last as long as the process."""
    from dynvm.vm.opencl import OpenCL

    context = opencl.create("clCreateContext", None, 1, ctypes.byref(ctypes.c_void_p(device.handle)), None, None)
    queue = opencl.create("clCreateCommandQueue", context, device.handle, 0)
    functions = {name: opencl.address(name) for name in layout(OpenCL) if name in opencl.FUNCTIONS}
    table = ctype(OpenCL)(context=context, queue=queue, most_items=_MOST_ITEMS, **functions)
    return context, runtime().open_device("opencl", table)


def install(program: Program, device: OpenedGpu | opencl.Device) -> Installed:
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
