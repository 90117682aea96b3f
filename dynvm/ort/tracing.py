"""What `enable_profiling` does: it records each kernel of each run, and writes them as ONNX Runtime's JSON trace."""

import ctypes
import datetime
import json
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dynvm.bytecode import opcodes
from dynvm.profiling.launches import launch_of
from dynvm.system.files import save
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.observing import Event, Observer

_MOST_EVENTS = 1_000_000  # as in ONNX Runtime
_ORIGIN = re.compile(r'"(?P<name>(?:[^"\\]|\\.)*)" \((?P<op_type>[^()]+)\)')  # how the front end names a node
_Span = dict[str, object]


class Tracer:
    """Its runs take turns, so that each is timed alone. The trace is written by `end`, or else when it is dropped."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._zero = time.perf_counter_ns()
        self._spans: list[_Span] = []
        self._lock = threading.Lock()
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self.name = f"{prefix}_{stamp}.json"
        self._path = Path(self.name).absolute()
        self._write: Callable[[], object] | None = None

    def attach(self, machine: VirtualMachine, provider: str, started: int) -> None:
        """Trace this VM from now on. Making it began at `started`, by `time.perf_counter_ns`."""
        with self._lock:
            self._write = self._write or weakref.finalize(self, _write, self._path, self._spans)
            self._observer = Observer(machine, (opcodes.INVOKE, opcodes.MATMUL))
            self._program, self._provider = machine._program, provider
            self._origins = dict(self._program.bytecode.origins)
            self._add("Session", "session_initialization", started, time.perf_counter_ns(), {})

    def run(self, feed: Mapping[str, object], terminate: ctypes.c_int64 | None) -> list[Any]:
        with self._lock:
            started = time.perf_counter_ns()
            seen = self._observer.run(feed, terminate)
            ended = started + seen.end - seen.start
            for event in seen.events:
                self._add_kernel(event, started - seen.start)
            self._add("Session", "model_run", started, ended, {})
        if seen.error:
            raise seen.error
        assert seen.outputs is not None
        return seen.outputs

    def end(self) -> str:
        with self._lock:
            assert self._write
            self._write()
        return self.name

    def _add_kernel(self, event: Event, shift: int) -> None:
        """A kernel stands for all the nodes that were fused into it. `shift` leads from the VM's clock to ours."""
        launch = launch_of(self._observer.instructions[event.pc], event)
        assert launch
        work = launch.work(self._program)
        nodes = [node for origin in dict.fromkeys(self._origins.get(event.pc, ())) if (node := _ORIGIN.search(origin))]
        details = {
            "op_name": "+".join(dict.fromkeys(node["op_type"] for node in nodes)) or work.title,
            "provider": self._provider,
            "nodes": [node["name"] for node in nodes],
            "kernel": work.title,
            "shapes": work.shapes,
        }
        name = nodes[0]["name"] if nodes else work.title
        self._add("Node", f"{name}_kernel_time", event.start + shift, event.end + shift, details)

    def _add(self, category: str, name: str, start: int, end: int, details: Mapping[str, object]) -> None:
        if len(self._spans) < _MOST_EVENTS:
            times = {"ts": (start - self._zero) // 1000, "dur": round((end - start) / 1000)}
            owner = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._spans.append({"cat": category, "name": name, "ph": "X", **owner, **times, "args": details})


def _write(path: Path, spans: list[_Span]) -> None:
    lines = ",\n".join(map(json.dumps, spans))
    save(path, [f"[\n{lines}\n]\n".encode()])
