"""Compiling a translated kernel for the host, running it, and putting its fault into words."""

import ctypes
import functools

import numpy as np

from dynvm import cache
from dynvm.cpu import machine_code
from dynvm.cpu.target import host
from dynvm.gpu.emulator import checks, scheduler
from dynvm.gpu.emulator.errors import DriverError, Result
from dynvm.gpu.emulator.memory import POISON, Memory
from dynvm.gpu.emulator.state import WARP, Access, Fault, State
from dynvm.gpu.emulator.translate import Kernel


def _object(source: str, optimise: bool) -> bytes:
    key = cache.digest("emulator", machine_code.TOOLCHAIN, repr(host()), source)
    return cache.cached(key, lambda: machine_code.to_object(machine_code.to_bitcode(source), host(), optimise))


@functools.cache
def _runtime() -> machine_code.Library:
    return machine_code.Library([_object(checks.source() + scheduler.SOURCE, optimise=True)], ["launch", *checks.NAMES])


class Launcher:
    """Runs one kernel, which it compiles when it first has to. One launch runs at a time."""

    def __init__(self, kernel: Kernel, memory: Memory) -> None:
        self.kernel, self._memory = kernel, memory

    @functools.cached_property
    def _library(self) -> machine_code.Library:
        source = self.kernel.source
        imports = {name: _runtime()[name] for name in checks.NAMES if f"@{name}(" in source}
        return machine_code.Library([_object(source, optimise=False)], ["kernel"], imports)

    @functools.cached_property
    def _fresh_writers(self) -> np.ndarray:
        stamps = np.full(self.kernel.shared_size, checks.GAP, np.int32)
        for start, size in self.kernel.shared.values():
            stamps[start : start + size] = checks.UNWRITTEN
        return stamps

    def run(self, blocks: int, threads: int, arguments: bytes) -> None:
        kernel = self.kernel
        frames = np.full(threads * kernel.frame_size, POISON, np.uint8)
        shared = np.empty(kernel.shared_size, np.uint8)
        writers, readers = np.empty((2, kernel.shared_size), np.int32)
        state = State(
            kernel=self._library["kernel"],
            arguments=np.frombuffer(arguments, np.uint8).ctypes.data,
            allocations=self._memory.table.ctypes.data,
            frames=frames.ctypes.data,
            frame_size=kernel.frame_size,
            local_size=kernel.local_size,
            shared=shared.ctypes.data,
            shared_size=kernel.shared_size,
            writers=writers.ctypes.data,
            readers=readers.ctypes.data,
            fresh_writers=self._fresh_writers.ctypes.data,
            blocks=blocks,
            threads=threads,
        )
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_runtime()["launch"])(ctypes.addressof(state))
        if state.fault:
            result, problem = self._diagnose(state, writers, readers)
            line = f", PTX line {state.site >> 2}" if state.site else ""
            place = f"kernel {kernel.name}, block {state.block}, thread {state.thread}{line}"
            raise DriverError(result, f"{place}: {problem}")

    def _diagnose(self, state: State, writers: np.ndarray, readers: np.ndarray) -> tuple[Result, str]:
        illegal, failed = Result.CUDA_ERROR_ILLEGAL_ADDRESS, Result.CUDA_ERROR_LAUNCH_FAILED
        fault, address, offset = Fault(state.fault), state.detail, ctypes.c_int64(state.detail).value
        access = f"{('read', 'write', 'atomic update')[state.site & 3]} of {state.size} bytes"
        touched = slice(address, address + state.size)
        if fault == Fault.HAZARD and checks.GAP in writers[touched]:
            fault = Fault.SHARED_BOUNDS
        match fault:
            case Fault.GLOBAL_BOUNDS:
                return illegal, f"out-of-bounds global {access} at {self._memory.describe(address)}"
            case Fault.SHARED_BOUNDS:
                return illegal, f"out-of-bounds shared {access} at {self._shared_place(offset)}"
            case Fault.LOCAL_BOUNDS:
                return illegal, f"out-of-bounds local {access} at offset {offset} of {state.local_size} bytes"
            case Fault.MISALIGNED:
                place = self._memory.describe(address) if address >> 32 else f"shared or local address {address}"
                return Result.CUDA_ERROR_MISALIGNED_ADDRESS, f"misaligned {access} at {place}"
            case Fault.HAZARD:
                hazard = _hazard(state, writers[touched].tolist(), readers[touched].tolist())
                return failed, f"shared {access} at {self._shared_place(offset)} {hazard}"
            case Fault.BARRIER:
                return failed, self._divergence(state, 0)
            case Fault.WARP_DIVERGED:
                first, point = state.thread - state.thread % WARP, state.points[state.thread]
                mask = state.masks[state.thread % WARP]
                for other in range(first, min(first + WARP, state.threads)):
                    if mask >> (other - first) & 1 and state.points[other] != point:
                        return failed, self._divergence(state, other)
                return failed, f"{self._doing(point)} with the mask {mask % 2**32:#x}, which is not the lanes there"
            case Fault.ABSENT_LANE:
                return failed, f"shuffle from lane {address}, which takes no part in it"
            case Fault.TRAP:
                return failed, "trap"

    def _divergence(self, state: State, other: int) -> str:
        return f"{self._doing(state.points[state.thread])}, while thread {other} {self._doing(state.points[other])}"

    def _doing(self, point: int) -> str:
        if point == 0:
            return "has returned"
        return f"waits at the {'barrier' if point > 0 else 'shuffle or vote'} on PTX line {self.kernel.lines[point]}"

    def _shared_place(self, address: int) -> str:
        variables = self.kernel.shared
        if not variables:
            return f"address {address}, in a kernel with no shared memory"
        name = min(variables, key=lambda n: max(variables[n][0] - address, address - sum(variables[n])))
        return f"offset {address - variables[name][0]} of {name} ({variables[name][1]} bytes)"


def _hazard(state: State, writers: list[int], readers: list[int]) -> str:
    access = Access(state.site & 3)
    harmless = {state.stamp, state.epoch + checks.ATOMICS} if access == Access.ATOMIC else {state.stamp}
    for stamps, deed in ((writers, "write"), ([] if access == Access.READ else readers, "read")):
        for stamp in stamps:
            if stamp >= state.epoch and stamp not in harmless:
                other = stamp - state.epoch
                rivals = {checks.SEVERAL: "other threads' reads", checks.ATOMICS: "an atomic update"}
                return f"races with {rivals.get(other, f'a {deed} by thread {other}')}: a barrier is missing"
    return "is of uninitialised memory"
