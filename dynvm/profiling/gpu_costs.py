"""What each kernel of a run would cost on a GPU, as far as the emulator and NVIDIA's assembler can tell without one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from dynvm.errors import UnsupportedError
from dynvm.gpu.cuda.assembler import assemble
from dynvm.profiling.launches import KernelLaunch, Launch, launch_of
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.observing import Observer

if TYPE_CHECKING:
    from dynvm.gpu.emulator.traffic import Traffic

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


def emulated_costs(vm: VirtualMachine, observer: Observer, feed: Mapping[str, object]) -> dict[Launch, KernelCosts]:
    """Run once more, and sum the costs of the launches that are alike. On any other device there are none."""
    if (emulator := vm._installed.emulator) is None:
        return {}
    with emulator.counting() as counted:
        events = observer.run(feed).events
    launches = iter(counted)  # The runtime's own copies are among them.
    kernels = vm._program.kernels
    totals: dict[KernelLaunch, Traffic] = {}
    for event in events:
        launch = launch_of(observer.instructions[event.pc], event)
        # The last integer is the number of blocks, and without any the kernel is not launched.
        if isinstance(launch, KernelLaunch) and event.ints[-1] > 0:
            symbol = kernels[launch.kernel].symbol
            traffic = next(traffic for name, traffic in launches if name == symbol)
            totals[launch] = totals[launch] + traffic if launch in totals else traffic
    return {launch: _costs(traffic, kernels[launch.kernel].machine_code) for launch, traffic in totals.items()}


def _costs(traffic: "Traffic", ptx: bytes) -> KernelCosts:
    try:
        resources = assemble(ptx, _ARCHITECTURE)
    except UnsupportedError:
        return KernelCosts(**attrs.asdict(traffic))
    return KernelCosts(**attrs.asdict(traffic), registers=resources.registers, spill_bytes=resources.spill_bytes)
