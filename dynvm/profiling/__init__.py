"""`dynvm.bench` and `dynvm.profile`: how long a run takes, and where the time goes."""

import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import Program
from dynvm.errors import InputError
from dynvm.explaining.units import in_bytes, in_seconds
from dynvm.ir import dtypes
from dynvm.ir.size_text import parse_size
from dynvm.profiling.gpu_costs import KernelCosts, emulated_costs
from dynvm.system.files import save
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.observing import Event, Observation, Observer

_COMPUTING = (opcodes.INVOKE, opcodes.MATMUL)
_ALLOCATING = (opcodes.ALLOCATE, opcodes.RESERVE)
_COPYING = (opcodes.COPY, opcodes.BRING, opcodes.READ)
_MOST_RUNS = 200  # of a profile
_WARM_RUNS = 3  # The first finds how much memory it needs to stage copies, and the second builds the graphs.


@attrs.frozen
class Timing:
    """Seconds for one call: the `first`, and then the `median`, `fastest` and 90th percentile of `runs` more."""

    first: float
    median: float
    fastest: float
    percentile_90: float
    runs: int

    def __str__(self) -> str:
        first, median, fastest, slow = map(in_seconds, attrs.astuple(self)[:4])
        return f"median {median}, fastest {fastest}, 90% within {slow}, of {self.runs:,} runs; the first took {first}"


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
    costs: KernelCosts | None = None  # on the emulated GPU


@attrs.frozen
class Profile:
    """A typical run. Of its `seconds`, what the kernels, allocations and copies leave is the VM's `overhead`."""

    seconds: float
    kernels: tuple[KernelTime, ...]  # the slowest first
    allocations: int
    allocation_seconds: float
    copy_seconds: float
    overhead: float
    peak_bytes: int
    launches: int  # On a GPU, the calls to its driver that launch work in a warm run. A graph is one.
    waits: int  # the times that the host then waits for the GPU, a blocking copy included
    _spans: tuple[dict[str, Any], ...] = attrs.field(repr=False)

    def table(self, rows: int = 25) -> str:
        lines = [f"{'share':>6} {'time':>9} {'calls':>6} {'GFLOP/s':>8} {'GB/s':>6}  kernel"]
        for each in self.kernels[:rows]:
            flops, moved = (work / max(each.seconds, 1e-9) / 1e9 for work in (each.flops, each.bytes))
            figures = f"{each.seconds / self.seconds:6.1%} {in_seconds(each.seconds):>9} {each.calls:6}"
            lines.append(f"{figures} {flops:8.1f} {moved:6.1f}  {each.title}  {each.shapes}")
            more = f", and {len(each.nodes) - 1} more" * (len(each.nodes) > 1)
            lines += [f"{'':42}at {node}{more}" for node in each.nodes[:1]]
            lines += [f"{'':42}{each.costs}"] if each.costs else []
        rest = self.kernels[rows:]
        others: list[tuple[float, Any, str]] = [
            (sum(each.seconds for each in rest), sum(each.calls for each in rest), f"{len(rest)} other kernels"),
            (self.allocation_seconds, self.allocations, f"allocations, peaking at {in_bytes(self.peak_bytes)}"),
            (self.copy_seconds, "", "copies and reads"),
            (self.overhead, "", "the VM itself, with the cost of measuring"),
            (self.seconds, "", "in all"),
        ]
        for seconds, calls, what in others[not rest :]:
            lines.append(f"{seconds / self.seconds:6.1%} {in_seconds(seconds):>9} {calls:>6} {'':15}  {what}")
        if self.launches or self.waits:
            lines.append(f"launches a run: {self.launches}; waits: {self.waits}")
        return "\n".join(lines)

    __str__ = table

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write one run in the Trace Event format, which Perfetto and Chrome open."""
        save(Path(path), [json.dumps({"traceEvents": self._spans}).encode()])


def _repeat(run: Callable[[], Any], seconds: float, most: int) -> list[Any]:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < float("inf"):
        raise InputError(f"seconds must be a number from 0 up, not {seconds!r}")
    results, end = [run()], time.perf_counter() + seconds
    while len(results) < 4 or (time.perf_counter() < end and len(results) <= most):
        results.append(run())
    return results


def _need_machine(vm: Any) -> None:
    if not isinstance(vm, VirtualMachine):
        raise InputError(f"expected a dynvm.VirtualMachine, not {type(vm).__name__}")


def time_runs(vm: VirtualMachine, feed: Mapping[str, Any], seconds: float) -> Timing:
    _need_machine(vm)

    def run() -> float:
        start = time.perf_counter()
        vm.run(feed)
        return time.perf_counter() - start

    first, *rest = _repeat(run, seconds, 10_000_000)
    return Timing(first, statistics.median(rest), min(rest), sorted(rest)[len(rest) * 9 // 10], len(rest))


def profile_runs(vm: VirtualMachine, feed: Mapping[str, Any], seconds: float) -> Profile:
    _need_machine(vm)
    observer = Observer(vm, [*_COMPUTING, *_ALLOCATING, *_COPYING])
    last: list[Observation] = []

    def key_of(event: Event) -> Any:
        instruction = observer.instructions[event.pc]
        if instruction.opcode not in _COMPUTING:
            return "allocate" if instruction.opcode in _ALLOCATING else "copy"
        if instruction.opcode is opcodes.MATMUL:
            return _LibraryCall(dtypes.BY_CODE[instruction.operands[1]].name, *event.ints[3:])
        kernel, buffers, _ = instruction.operands
        return kernel, *event.ints[len(buffers) // 2 :]

    def run() -> dict[Any, float]:
        vm.run(feed)  # so that the threads are awake, as they are when runs follow one another
        last[:] = [seen := observer.run(feed)]
        if seen.error:
            raise seen.error
        if not seen.is_whole:
            raise InputError(f"the run is too long to profile, at over {len(seen.events):,} steps\n  hint: use less")
        times: dict[Any, float] = defaultdict(float, {"rest": (seen.end - seen.start) / 1e9})
        for event in seen.events:
            times[key_of(event)] += (took := (event.end - event.start) / 1e9)
            times["rest"] -= took
        return times

    runs = _repeat(run, seconds, _MOST_RUNS)[1:]
    (seen,), groups = last, defaultdict(list)
    for event in seen.events:
        groups[key_of(event)].append(event)
    typical = defaultdict(float, {key: statistics.median(t[key] for t in runs if key in t) for key in runs[-1]})
    origins = dict(vm._program.bytecode.origins)
    launches, waits = _driver_calls(vm, feed)
    costs = emulated_costs(vm, observer, feed, key_of)
    kernels = {}
    for key, events in groups.items():
        if isinstance(key, tuple):
            title, shapes, flops, moved = key.work() if isinstance(key, _LibraryCall) else _work(vm._program, key)
            nodes = tuple(dict.fromkeys(node for event in events for node in origins.get(event.pc, ()) if node))
            totals = typical[key], len(events) * flops, len(events) * moved
            kernels[key] = KernelTime(title, nodes, shapes, len(events), *totals, costs.get(key))

    def span(event: Event) -> dict[str, Any]:
        kernel, times = kernels.get(key_of(event)), {"ts": event.start - seen.start, "dur": event.end - event.start}
        details = {"at": list(dict.fromkeys(origins.get(event.pc, ()))), "bytes in use": event.bytes_used}
        name = kernel.title if kernel else observer.instructions[event.pc].opcode.name
        place = {"ph": "X", "pid": 0, "tid": 0} | {key: nanoseconds / 1e3 for key, nanoseconds in times.items()}
        return {"name": name, "args": details | ({"shapes": kernel.shapes} if kernel else {}), **place}

    slowest_first = tuple(sorted(kernels.values(), key=lambda each: -each.seconds))
    others = len(groups["allocate"]), typical["allocate"], typical["copy"], typical["rest"], seen.peak_bytes
    spans = tuple(map(span, seen.events))
    return Profile(max(sum(typical.values()), 1e-9), slowest_first, *others, launches, waits, spans)


def _driver_calls(vm: VirtualMachine, feed: Mapping[str, Any]) -> tuple[int, int]:
    """The launches and waits of a run that nothing else is recorded of, once its graphs are built."""
    if vm._program.target == "cpu":
        return 0, 0
    observer = Observer(vm)
    *_, seen = (observer.run(feed) for _ in range(_WARM_RUNS))
    return seen.launches, seen.waits


class _LibraryCall(NamedTuple):
    dtype: str
    matrices: int
    rows: int
    columns: int
    depth: int

    def work(self) -> tuple[str, str, int, int]:
        dtype, (count, rows, columns, depth) = dtypes.BY_NAME[self.dtype], self[1:]
        stack = f"{count}x" if count > 1 else ""
        shapes = f"{stack}{rows}x{depth}, {stack}{depth}x{columns} -> {stack}{rows}x{columns}"
        moved = count * ((rows + columns) * depth * dtype.itemsize + rows * columns * dtype.wide.itemsize)
        return "cuBLAS", shapes, 2 * count * rows * columns * depth, moved


def _work(program: Program, key: tuple[int, ...]) -> tuple[str, str, int, int]:
    """A launch's title, shapes, arithmetic and bytes. A group's members are all taken to be like the first."""
    kernel, names = program.kernels[key[0]], {f"n{position}": size for position, size in enumerate(key[1:])}
    shapes = ["x".join(str(parse_size(size, names)) for size in shape) or "1" for shape in kernel.work.shapes]
    inputs = len(shapes) - kernel.work.outputs
    flops, moved = (kernel.members * int(parse_size(text, names)) for text in (kernel.work.flops, kernel.work.bytes))
    title = kernel.title if kernel.members == 1 else f"{kernel.members} of {kernel.title}"
    return title, f"{', '.join(shapes[:inputs])} -> {', '.join(shapes[inputs:])}".lstrip(), flops, moved
