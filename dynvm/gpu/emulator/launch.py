"""Compiling a translated kernel for the host, running it, and putting its fault into words."""

import ctypes
import functools

import attrs
import numpy as np

from dynvm.cpu import machine_code
from dynvm.cpu.detection import host
from dynvm.gpu.emulator import checks, scheduler, traffic
from dynvm.gpu.emulator.errors import DriverError, Result
from dynvm.gpu.emulator.memory import POISON, Memory
from dynvm.gpu.emulator.state import MOST_SHARED, MOST_THREADS, WARP, Access, Fault, State
from dynvm.gpu.emulator.thread import next_shared_address
from dynvm.gpu.emulator.translate import Kernel
from dynvm.system import cache

_RUNTIME = ["launch", "advance", *checks.NAMES]


def _object(source: str, optimise: bool) -> bytes:
    key = cache.digest("emulator", machine_code.TOOLCHAIN, repr(host()), source)
    return cache.cached(key, lambda: machine_code.to_object(machine_code.to_bitcode(source), host(), optimise))


@functools.cache
def _runtime() -> machine_code.Library:
    return machine_code.Library([_object(checks.source() + scheduler.SOURCE, optimise=True)], _RUNTIME)


@functools.cache
def _helper(name: str, source: str) -> machine_code.Library:
    return machine_code.Library([_object(source, optimise=True)], [name], {"fault": _runtime()["fault"]})


@functools.cache
def _counting_checks() -> machine_code.Library:
    imports = {f"uncounted_{name}": _runtime()[name] for name in traffic.COUNTED} | {"fault": _runtime()["fault"]}
    return machine_code.Library([_object(traffic.source(), optimise=False)], traffic.COUNTED, imports)


class _SharedMemory:
    """That of the running block, with the stamps that `checks` keeps for it."""

    def __init__(self, kernel: Kernel, dynamic_size: int) -> None:
        self.variables = dict(kernel.shared)  # the address and size of each
        self.dynamic_address = 0
        if dynamic := kernel.dynamic_shared:
            self.dynamic_address = next_shared_address(kernel.shared, attrs.evolve(dynamic, size=dynamic_size))
            self.variables[dynamic.name] = self.dynamic_address, dynamic_size
        self.size = max((start + size for start, size in self.variables.values()), default=0)
        self.data = np.empty(self.size, np.uint8)
        self.writers, self.readers, self.copies = np.empty((3, self.size), np.int32)
        self.fresh_writers = np.full(self.size, checks.GAP, np.int32)
        for start, size in self.variables.values():
            self.fresh_writers[start : start + size] = checks.UNWRITTEN

    def describe(self, address: int) -> str:
        variables = self.variables
        if not variables:
            return f"address {address}, in a kernel with no shared memory"
        name = min(variables, key=lambda n: max(variables[n][0] - address, address - sum(variables[n])))
        return f"offset {address - variables[name][0]} of {name} ({variables[name][1]} bytes)"


class Launcher:
    """Runs one kernel, which it compiles when it first has to. One launch runs at a time."""

    def __init__(self, kernel: Kernel, memory: Memory) -> None:
        self.kernel, self._memory = kernel, memory
        self._libraries: dict[bool, machine_code.Library] = {}

    def _library(self, count: bool) -> machine_code.Library:
        """Counting links the same code to other checks, so a launch that does not count pays nothing for it."""
        if count not in self._libraries:
            source = self.kernel.source
            imports = {name: _runtime()[name] for name in _RUNTIME if f"@{name}(" in source}
            imports |= {name: _helper(name, text)[name] for name, text in self.kernel.helpers.items()}
            if count:
                imports |= {name: _counting_checks()[name] for name in traffic.COUNTED if name in imports}
            self._libraries[count] = machine_code.Library([_object(source, optimise=False)], ["kernel"], imports)
        return self._libraries[count]

    def check(self, threads: int, dynamic_shared: int = 0) -> None:
        """Refuse a block that a GPU would refuse to launch."""
        kernel = self.kernel
        least, most = kernel.least_threads, min(MOST_THREADS, kernel.most_threads)
        if not least <= threads <= most:
            allowed = f"exactly {most}" if least == most else f"{least} to {most}"
            problem = f"kernel {kernel.name} cannot have blocks of {threads} threads: it takes {allowed}"
            raise DriverError(Result.CUDA_ERROR_INVALID_VALUE, problem)
        shared = dynamic_shared + sum(size for _, size in kernel.shared.values())
        if shared > MOST_SHARED:
            problem = f"kernel {kernel.name} cannot have {shared} bytes of shared memory: the most is {MOST_SHARED}"
            raise DriverError(Result.CUDA_ERROR_INVALID_VALUE, problem)

    def run(
        self, blocks: int, threads: int, arguments: bytes, dynamic_shared: int = 0, count: bool = False
    ) -> traffic.Traffic | None:
        """With `count`, give what the launch's accesses to memory would cost on a GPU."""
        self.check(threads, dynamic_shared)
        kernel = self.kernel
        frames = np.full(threads * kernel.frame_size, POISON, np.uint8)
        shared = _SharedMemory(kernel, dynamic_shared)
        counter = traffic.Counter(kernel.sites) if count else None
        state = State(
            kernel=self._library(count)["kernel"],
            arguments=np.frombuffer(arguments, np.uint8).ctypes.data,
            allocations=self._memory.table.ctypes.data,
            frames=frames.ctypes.data,
            frame_size=kernel.frame_size,
            local_size=kernel.local_size,
            shared=shared.data.ctypes.data,
            shared_size=shared.size,
            dynamic_shared=shared.dynamic_address,
            writers=shared.writers.ctypes.data,
            readers=shared.readers.ctypes.data,
            fresh_writers=shared.fresh_writers.ctypes.data,
            copies=shared.copies.ctypes.data,
            log=ctypes.addressof(counter.log) if counter else 0,
            blocks=blocks,
            threads=threads,
        )
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_runtime()["launch"])(ctypes.addressof(state))
        if state.fault:
            result, problem = self._diagnose(state, shared)
            line = f", PTX line {kernel.sites[state.site].line}" if state.site else ""
            place = f"kernel {kernel.name}, block {state.block}, thread {state.thread}{line}"
            raise DriverError(result, f"{place}: {problem}")
        return counter.total() if counter else None

    def _diagnose(self, state: State, shared: _SharedMemory) -> tuple[Result, str]:
        illegal, failed = Result.CUDA_ERROR_ILLEGAL_ADDRESS, Result.CUDA_ERROR_LAUNCH_FAILED
        fault, address, offset = Fault(state.fault), state.detail, ctypes.c_int64(state.detail).value
        kind = self.kernel.sites[state.site].access
        access = f"{('read', 'write', 'atomic update')[kind]} of {state.size} bytes"
        touched = slice(address, address + state.size)
        if fault == Fault.HAZARD and checks.GAP in shared.writers[touched]:
            fault = Fault.SHARED_BOUNDS
        match fault:
            case Fault.GLOBAL_BOUNDS:
                return illegal, f"out-of-bounds global {access} at {self._memory.describe(address)}"
            case Fault.SHARED_BOUNDS:
                return illegal, f"out-of-bounds shared {access} at {shared.describe(offset)}"
            case Fault.LOCAL_BOUNDS:
                return illegal, f"out-of-bounds local {access} at offset {offset} of {state.local_size} bytes"
            case Fault.MISALIGNED:
                place = self._memory.describe(address) if address >> 32 else f"shared or local address {address}"
                return Result.CUDA_ERROR_MISALIGNED_ADDRESS, f"misaligned {access} at {place}"
            case Fault.HAZARD:
                hazard = _hazard(state, kind, shared.writers[touched].tolist(), shared.readers[touched].tolist())
                return failed, f"shared {access} at {shared.describe(offset)} {hazard}"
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
            case Fault.PARTIAL_WARP:
                return failed, f"{self._doing(state.points[state.thread])}, which needs a warp of {WARP} threads"
            case Fault.LONG_SOURCE:
                return failed, f"asynchronous copy of {state.size} bytes from a source of {address}"
            case Fault.UNCOUNTED:
                return Result.CUDA_ERROR_UNKNOWN, "the counting of accesses was interrupted, or ran out of memory"

    def _divergence(self, state: State, other: int) -> str:
        return f"{self._doing(state.points[state.thread])}, while thread {other} {self._doing(state.points[other])}"

    def _doing(self, point: int) -> str:
        if point == 0:
            return "has returned"
        return f"waits at {self.kernel.stops[point]}"


def _hazard(state: State, access: Access, writers: list[int], readers: list[int]) -> str:
    if checks.IN_FLIGHT in writers:
        return "races with an asynchronous copy: a wait is missing"
    for stamps, deed in ((writers, "write"), ([] if access == Access.READ else readers, "read")):
        for stamp in stamps:
            other = stamp % checks.EPOCH
            is_settled = stamp < state.barrier_epoch or state.warp_epoch <= stamp < state.epoch or stamp == state.stamp
            if not is_settled and not (access == Access.ATOMIC and other == checks.ATOMICS):
                rivals = {checks.SEVERAL: "other threads' reads", checks.ATOMICS: "an atomic update"}
                return f"races with {rivals.get(other, f'a {deed} by thread {other}')}: a barrier is missing"
    return "is of uninitialised memory"
