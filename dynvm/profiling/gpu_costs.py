"""What each kernel of a run would cost on a GPU, as far as the emulator and NVIDIA's assembler can tell without one."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from dynvm.bytecode import opcodes
from dynvm.errors import UnsupportedError
from dynvm.gpu.cuda.assembler import assemble
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.observing import Event, Observer

_ARCHITECTURE = "sm_80"  # which the emulator has


@attrs.frozen
class KernelCosts:
    """The first four are sums over the accesses of warps. The last two are None without the cuda extra."""

    sectors: int  # of 32 bytes, touched in global memory
    least_sectors: int  # that could have held the bytes of each access
    wavefronts: int  # passes through shared memory
    bank_conflicts: int  # those of them that only conflicts made necessary
    registers: int | None = None  # of each thread
    spill_bytes: int | None = None

    def __str__(self) -> str:
        parts = [f"{self.sectors:,} sectors, of at least {self.least_sectors:,}"]
        if self.wavefronts:
            parts.append(f"{self.bank_conflicts:,} bank conflicts in {self.wavefronts:,} wavefronts")
        if self.registers is not None:
            parts.append(f"{self.registers} registers, {self.spill_bytes} bytes spilt")
        return "; ".join(parts)


def emulated_costs(
    vm: VirtualMachine, observer: Observer, feed: Mapping[str, Any], key_of: Callable[[Event], Any]
) -> dict[Any, KernelCosts]:
    """Run once more, and sum the costs of the launches that have one key. On any other device there are none."""
    if (emulator := vm._installed.emulator) is None:
        return {}
    with emulator.counting() as counted:
        events = observer.run(feed).events
    launches = iter(counted)  # The runtime's own copies are among them.
    totals: dict[Any, Any] = {}
    for event in events:
        instruction = observer.instructions[event.pc]
        if instruction.opcode is opcodes.INVOKE and event.ints[-1] > 0:
            symbol = vm._program.kernels[instruction.operands[0]].symbol
            traffic = next(traffic for name, traffic in launches if name == symbol)
            key = key_of(event)
            totals[key] = totals[key] + traffic if key in totals else traffic
    return {key: _costs(traffic, vm._program.kernels[key[0]].machine_code) for key, traffic in totals.items()}


def _costs(traffic: Any, ptx: bytes) -> KernelCosts:
    try:
        resources = assemble(ptx, _ARCHITECTURE)
    except UnsupportedError:
        return KernelCosts(**attrs.asdict(traffic))
    return KernelCosts(**attrs.asdict(traffic), registers=resources.registers, spill_bytes=resources.spill_bytes)
