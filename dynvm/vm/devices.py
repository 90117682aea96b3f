"""Puts a program's kernels and weights on a device."""

import re
import threading
import weakref

import numpy as np

from dynvm.bytecode.program import Kernel, Program, Subroutine, subroutines_of
from dynvm.cpu import machine_code
from dynvm.cpu.detection import host
from dynvm.cpu.processor import Processor
from dynvm.errors import UnsupportedError
from dynvm.vm.installed import Installed
from dynvm.vm.runtime import runtime

TARGETS = {"cpu": "cpu", "cuda": "cuda", "cuda-emulated": "cuda", "opencl": "opencl"}  # that each device runs
_lock = threading.Lock()
# For each program, by device. A GPU has several names, so it is known by its object.
_installed: weakref.WeakKeyDictionary[Program, dict[object, Installed]] = weakref.WeakKeyDictionary()


def target_of(device: object) -> str:
    """What must be compiled for to run on `device`."""
    name = str(device)
    if ":" in name:
        name = re.sub(r"(?s)(?<=^opencl):.*|(?<=^cuda):[0-9]+$|(?<=^cuda-emulated):[0-9]+$", "", name)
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
        if device == "cpu":
            if device not in known:
                known[device] = _on_cpu(program)
            return known[device]
        from dynvm.vm import gpu_devices

        gpu = gpu_devices.choose(program.target, device)
        if gpu not in known:
            known[gpu] = gpu_devices.install(program, gpu)
        return known[gpu]


def _on_cpu(program: Program) -> Installed:
    native = Processor(*program.machine).runs_on(host())
    parts: list[Subroutine | Kernel] = [*subroutines_of(program.kernels), *program.kernels]
    code = {k.symbol: k.machine_code if native else machine_code.cached_object(k.bitcode, host()) for k in parts}
    library = machine_code.Library(code.values(), code) if code else None
    addresses = [] if library is None else [library[k.symbol] for k in program.kernels]
    weights = np.frombuffer(program.weights, np.uint8)
    return Installed(runtime().host, addresses, weights.ctypes.data, kept=(library, weights))
