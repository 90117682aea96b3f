"""Puts a program's kernels and weights on a device."""

import contextlib
import ctypes
import functools
import threading
import weakref
from typing import Any

import attrs
import numpy as np

from dynvm.bytecode.program import Program
from dynvm.cpu import machine_code
from dynvm.cpu.target import Target, host
from dynvm.errors import DeviceError, DynvmError, UnsupportedError
from dynvm.gpu.driver import FUNCTIONS, Driver, libcuda
from dynvm.ir.structs import ctype, layout
from dynvm.vm.runtime import runtime

TARGETS = {"cpu": "cpu", "cuda": "cuda", "cuda-emulated": "cuda"}  # that each device runs


@attrs.frozen(eq=False)
class Installed:
    """Addresses for the native machine, which are valid as long as this object lives."""

    device: int
    kernels: list[int]
    weights: int
    driver: Driver | None
    kept: Any


_lock = threading.Lock()
_installed: weakref.WeakKeyDictionary[Program, dict[str, Installed]] = weakref.WeakKeyDictionary()


def install(program: Program, device: Any) -> Installed:
    """Every VM of one program and device shares the result."""
    device = program.target if device is None else device
    if not isinstance(device, str) or TARGETS.get(device) != program.target:
        fitting = " or ".join(repr(name) for name, target in TARGETS.items() if target == program.target)
        raise UnsupportedError(
            f"device {device!r} cannot run this executable, which is for {program.target!r}\n  hint: use {fitting}"
        )
    with _lock:
        known = _installed.setdefault(program, {})
        if device not in known:
            known[device] = _on_cpu(program) if device == "cpu" else _on_gpu(program, *open_gpu(device))
        return known[device]


def _on_cpu(program: Program) -> Installed:
    native = Target(*program.machine).runs_on(host())
    code = {
        k.symbol: k.machine_code if native else machine_code.cached_object(k.bitcode, host()) for k in program.kernels
    }
    library: Any = machine_code.Library(code.values(), code) if code else None
    weights = np.frombuffer(program.weights, np.uint8)
    return Installed(
        runtime().host, [library[k.symbol] for k in program.kernels], weights.ctypes.data, None, (library, weights)
    )


@functools.cache
def emulator() -> Any:
    from dynvm.gpu.emulator.driver import EmulatedDriver

    return EmulatedDriver()


@functools.cache
def open_gpu(device: str) -> tuple[Driver, int]:
    """The driver, and the native device, which both last as long as the process."""
    from dynvm.vm.cuda import Cuda  # with all of hybrid script, which a run on the CPU does not need

    driver = Driver(libcuda() if device == "cuda" else emulator().address)
    table = ctype(Cuda)(
        context=driver.context, **{name: driver.address(name) for name in layout(Cuda) if name in FUNCTIONS}
    )
    return driver, runtime().open_cuda(table, driver)


def _on_gpu(program: Program, driver: Driver, device: int) -> Installed:
    from dynvm.vm.cuda import Launch

    needed = divmod(int(program.machine[1].removeprefix("sm_")), 10)
    if driver.capability < needed:
        found, least = (".".join(map(str, capability)) for capability in (driver.capability, needed))
        raise DeviceError(f"the GPU has compute capability {found}, but {least} is needed\n  hint: compile for 'cpu'")
    held: list[tuple[str, int]] = []
    launches: list[Any] = []
    try:
        for kernel in program.kernels:
            held.append(("cuModuleUnload", module := driver.get("cuModuleLoadData", kernel.machine_code)))
            function = driver.get("cuModuleGetFunction", module, kernel.symbol.encode())
            launches.append(
                ctype(Launch)(function, kernel.threads, kernel.buffers, kernel.sizes, bool(kernel.messages))
            )
        held.append(("cuMemFree_v2", weights := driver.get("cuMemAlloc_v2", max(len(program.weights), 1))))
        if len(program.weights):
            driver.call(
                "cuMemcpyHtoD_v2", weights, np.frombuffer(program.weights, np.uint8).ctypes.data, len(program.weights)
            )
    except DynvmError:
        _let_go(driver, held)
        raise
    installed = Installed(device, list(map(ctypes.addressof, launches)), weights, driver, launches)
    weakref.finalize(installed, _let_go, driver, held).atexit = False
    return installed


def _let_go(driver: Driver, held: list[tuple[str, int]]) -> None:
    for name, handle in held:
        with contextlib.suppress(DynvmError):  # a GPU that has failed refuses everything
            driver.call(name, handle)
