"""What `dynvm.profile` gives, and how it is shown."""

import json
import os
from pathlib import Path

import attrs

from dynvm.explaining.units import in_bytes, in_seconds
from dynvm.profiling.gpu_costs import KernelCosts
from dynvm.system.files import save


@attrs.frozen
class KernelTime:
    """One kernel at one set of sizes, summed over its `calls` in a run. `flops` and `bytes` are estimates."""

    title: str
    nodes: tuple[str, ...]
    shapes: str
    calls: int
    seconds: float
    flops: int
    bytes: int
    serial_seconds: float  # On the CPU, the part of `seconds` that no number of threads would share.
    most_threads: int | None  # On the CPU, how many threads the other part has work for.
    costs: KernelCosts | None = None  # on the emulated GPU


@attrs.frozen
class Profile:
    """A typical run. Of its `seconds`, what the kernels, allocations and copies leave is the VM's `overhead`."""

    seconds: float
    serial_seconds: float  # what more threads would not shorten: all but the kernels' parallel loops
    kernels: tuple[KernelTime, ...]  # the slowest first
    allocations: int
    allocation_seconds: float
    copy_seconds: float
    overhead: float
    peak_bytes: int
    launches: int  # On a GPU, the calls to its driver that launch work in a warm run. A graph is one.
    waits: int  # the times that the host then waits for the GPU, a blocking copy included
    _spans: tuple[dict[str, object], ...] = attrs.field(repr=False)

    def table(self, rows: int = 25) -> str:
        lines = [f"{'share':>6} {'time':>9} {'calls':>6} {'GFLOP/s':>8} {'GB/s':>6} {'threads':>7}  kernel"]
        for kernel in self.kernels[:rows]:
            lines += self._kernel_lines(kernel)
        if rest := self.kernels[rows:]:
            seconds = sum(kernel.seconds for kernel in rest)
            calls = sum(kernel.calls for kernel in rest)
            lines.append(self._line(seconds, calls, f"{len(rest)} other kernels"))
        lines += [
            self._line(
                self.allocation_seconds, self.allocations, f"allocations, peaking at {in_bytes(self.peak_bytes)}"
            ),
            self._line(self.copy_seconds, "", "copies and reads"),
            self._line(self.overhead, "", "the VM itself, with the cost of measuring"),
            self._line(self.seconds, "", "in all"),
            self._line(self.serial_seconds, "", "of that is serial, however many threads there are"),
        ]
        if self.launches or self.waits:
            lines.append(f"launches a run: {self.launches}; waits: {self.waits}")
        return "\n".join(lines)

    __str__ = table

    def _line(self, seconds: float, calls: int | str, what: str, rates: str = "") -> str:
        return f"{seconds / self.seconds:6.1%} {in_seconds(seconds):>9} {calls:>6} {rates:23}  {what}"

    def _kernel_lines(self, kernel: KernelTime) -> list[str]:
        nanoseconds = max(kernel.seconds * 1e9, 1)
        rates = f"{kernel.flops / nanoseconds:8.1f} {kernel.bytes / nanoseconds:6.1f} {kernel.most_threads or '':>7}"
        lines = [self._line(kernel.seconds, kernel.calls, f"{kernel.title}  {kernel.shapes}", rates)]
        indent = " " * 50  # to the last column
        if kernel.nodes:
            more = f", and {len(kernel.nodes) - 1} more" if len(kernel.nodes) > 1 else ""
            lines.append(f"{indent}at {kernel.nodes[0]}{more}")
        if kernel.costs:
            lines.append(f"{indent}{kernel.costs}")
        return lines

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write one run in the Trace Event format, which Perfetto and Chrome open."""
        save(Path(path), [json.dumps({"traceEvents": self._spans}).encode()])
