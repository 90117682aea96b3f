"""`dynvm.profile`: records the instructions of several runs, and says where the time of a typical one goes."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, TypeAlias

from dynvm.bytecode import opcodes
from dynvm.errors import InputError
from dynvm.profiling.gpu_costs import emulated_costs
from dynvm.profiling.launches import Launch, launch_of
from dynvm.profiling.report import KernelTime, Profile
from dynvm.profiling.timing import need_machine, repeat
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.observing import Event, Observation, Observer

_COMPUTING = (opcodes.INVOKE, opcodes.MATMUL)
_ALLOCATING = (opcodes.ALLOCATE, opcodes.RESERVE)
_COPYING = (opcodes.COPY, opcodes.BRING, opcodes.READ)
_MOST_RUNS = 200  # The times of each are kept, and this many are plenty for a median.
_WARM_RUNS = 3  # The first finds how much memory it needs to stage copies, and the second builds the graphs.

Activity: TypeAlias = Launch | Literal["allocate", "copy", "rest"]  # what a stretch of time is put down to


def profile_runs(vm: VirtualMachine, feed: Mapping[str, object], seconds: float) -> Profile:
    need_machine(vm)
    recorder = _Recorder(vm, feed)
    runs = repeat(recorder.run, seconds, _MOST_RUNS)[1:]  # The first run is cold.
    typical = {activity: statistics.median(run[activity] for run in runs if activity in run) for activity in runs[-1]}
    launches, waits = _driver_calls(vm, feed)
    kernels = recorder.kernel_times(typical)
    events = recorder.last.events
    total = max(sum(typical.values()), 1e-9)
    return Profile(
        seconds=total,
        serial_seconds=total - sum(kernel.seconds - kernel.serial_seconds for kernel in kernels.values()),
        kernels=tuple(sorted(kernels.values(), key=lambda kernel: -kernel.seconds)),
        allocations=sum(recorder.activity(event) == "allocate" for event in events),
        allocation_seconds=typical.get("allocate", 0.0),
        copy_seconds=typical.get("copy", 0.0),
        overhead=typical["rest"],
        peak_bytes=recorder.last.peak_bytes,
        launches=launches,
        waits=waits,
        spans=tuple(recorder.span(event, kernels) for event in events),
    )


class _Recorder:
    last: Observation  # of the latest run

    def __init__(self, vm: VirtualMachine, feed: Mapping[str, object]) -> None:
        self.vm = vm
        self.feed = feed
        self.observer = Observer(vm, [*_COMPUTING, *_ALLOCATING, *_COPYING])
        self.origins = dict(vm._program.bytecode.origins)

    def activity(self, event: Event) -> Activity:
        instruction = self.observer.instructions[event.pc]
        if launch := launch_of(instruction, event):
            return launch
        return "allocate" if instruction.opcode in _ALLOCATING else "copy"

    def run(self) -> dict[Activity, float]:
        """Record one run, and give the seconds of each activity."""
        self.vm.run(self.feed)  # so that the threads are awake, as they are when runs follow one another
        self.last = seen = self.observer.run(self.feed)
        if seen.error:
            raise seen.error
        if not seen.is_whole:
            raise InputError(f"the run is too long to profile, at over {len(seen.events):,} steps\n  hint: use less")
        times: dict[Activity, float] = defaultdict(float)
        times["rest"] = (seen.end - seen.start) / 1e9
        for event in seen.events:
            took = (event.end - event.start) / 1e9
            times[self.activity(event)] += took
            times["rest"] -= took
        return times

    def kernel_times(self, typical: Mapping[Activity, float]) -> dict[Activity, KernelTime]:
        """The launches of the latest run, with the `typical` time of each."""
        groups: dict[Launch, list[Event]] = defaultdict(list)
        for event in self.last.events:
            if launch := launch_of(self.observer.instructions[event.pc], event):
                groups[launch].append(event)
        costs = emulated_costs(self.vm, self.observer, self.feed)
        on_host = self.vm._program.target == "cpu"
        kernels: dict[Activity, KernelTime] = {}
        for launch, events in groups.items():
            work = launch.work(self.vm._program)
            nodes = dict.fromkeys(node for event in events for node in self.origins.get(event.pc, ()) if node)
            shared = sum(event.shared for event in events)
            shared_part = shared / max(sum(event.end - event.start for event in events), 1)
            kernels[launch] = KernelTime(
                title=work.title,
                nodes=tuple(nodes),
                shapes=work.shapes,
                calls=len(events),
                seconds=typical[launch],
                flops=len(events) * work.flops,
                bytes=len(events) * work.bytes,
                serial_seconds=typical[launch] * (1 - shared_part) if on_host else 0.0,
                most_threads=max(1, *(event.tasks for event in events)) if on_host else None,
                costs=costs.get(launch),
            )
        return kernels

    def span(self, event: Event, kernels: Mapping[Activity, KernelTime]) -> dict[str, object]:
        """An event of the latest run in the Trace Event format, which counts in microseconds."""
        name = self.observer.instructions[event.pc].opcode.name
        details = {"at": list(dict.fromkeys(self.origins.get(event.pc, ()))), "bytes in use": event.bytes_used}
        if kernel := kernels.get(self.activity(event)):
            name = kernel.title
            details["shapes"] = kernel.shapes
        start = (event.start - self.last.start) / 1e3
        duration = (event.end - event.start) / 1e3
        return {"name": name, "args": details, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": duration}


def _driver_calls(vm: VirtualMachine, feed: Mapping[str, object]) -> tuple[int, int]:
    """The launches and waits of a run that nothing else is recorded of, once its graphs are built."""
    if vm._program.target == "cpu":
        return 0, 0
    observer = Observer(vm)
    *_, seen = (observer.run(feed) for _ in range(_WARM_RUNS))
    return seen.launches, seen.waits
