"""One model on dynvm and on PyTorch, with the same inputs: the measurements behind a row of `benchmarks.gpu`.

A contestant is "dynvm", "eager", or a mode of `torch.compile`. None is timed before its results agree with eager's.
"""

import functools
import importlib.util
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torch._dynamo
from torch.profiler import ProfilerActivity, profile

import dynvm
from benchmarks.compare import check
from benchmarks.gpu_models import Case

Run = Callable[[], Sequence[torch.Tensor]]


class Race:
    def __init__(self, case: Case, rehearse: bool) -> None:
        if not rehearse and not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU; --rehearse needs none")
        torch.set_float32_matmul_precision("highest")
        self.case, self.rehearse, self.device = case, rehearse, "cpu" if rehearse else "cuda"
        self.synchronise = torch.get_device_module(self.device).synchronize
        self.model, self.feed = case.model(), case.feed(small=rehearse)
        self.weights = {
            each.name: self._tensor(onnx.numpy_helper.to_array(each)) for each in self.model.graph.initializer
        }
        # PyTorch takes the `k` of topk as a Python integer, so both get it on the host.
        self.inputs = {name: array.item() if name == "k" else self._tensor(array) for name, array in self.feed.items()}
        self.our_inputs = self.feed | {name: x for name, x in self.inputs.items() if torch.is_tensor(x) and x.is_cuda}
        self.runs: dict[str, Run] = {}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    @functools.cached_property
    def executable(self) -> dynvm.Executable:
        return dynvm.compile(self.model, "cuda")

    @functools.cached_property
    def vm(self) -> dynvm.VirtualMachine:
        return dynvm.VirtualMachine(self.executable, device="cuda-emulated" if self.rehearse else "cuda")

    def _run_of(self, contestant: str) -> Run:
        if contestant in self.runs:
            return self.runs[contestant]
        if contestant == "dynvm":
            vm, feed = self.vm, self.our_inputs
            return lambda: [torch.from_dlpack(output) for output in vm.run(feed)]
        peer = self.case.peer(torch, **self.weights)
        if contestant != "eager":
            for weight in self.weights.values():
                torch._dynamo.mark_static_address(weight)  # As with a module's parameters, no graph copies it.
            peer = torch.compile(peer, mode=contestant, dynamic=False)
        self.runs[contestant] = functools.partial(peer, *self.inputs.values())
        return self.runs[contestant]

    def _results(self, contestant: str) -> list[np.ndarray]:
        return [output.cpu().numpy() for output in self._run_of(contestant)()]

    def machine(self) -> str:
        software = (
            f"PyTorch {torch.__version__}{'' if importlib.util.find_spec('torchvision') else ' with no torchvision'}"
        )
        try:
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            driver = subprocess.check_output(query, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError, IndexError):
            driver = "unknown"
        gpu = "A rehearsal on the emulator, whose times mean nothing" if self.rehearse else torch.cuda.get_device_name()
        return f"{gpu}, driver {driver}, {software}"

    def shape(self) -> str:
        largest = max(self.feed.values(), key=np.size)
        return "x".join(map(str, largest.shape)) + (f", k={self.inputs['k']}" if "k" in self.inputs else "")

    @torch.inference_mode()
    def prepare(self, contestant: str) -> bool:
        """Compile. PyTorch does that in its first call, and records its graphs in the next two."""
        run = self._run_of(contestant)
        for _ in range(0 if contestant == "dynvm" else 3):
            run()
        self.synchronise()
        return True

    @torch.inference_mode()
    def seconds(self, contestant: str) -> float:
        compared = slice(self.case.outputs_compared)
        check(self._results(contestant)[compared], self._results("eager")[compared], self.case.tolerance)
        return self._median_seconds(self._run_of(contestant))

    def _median_seconds(self, run: Callable[[], Any]) -> float:
        """The first half of the calls only warm the caches and raise the GPU's clock."""
        times: list[float] = []
        fewest, end = (2, 0.0) if self.rehearse else (20, time.perf_counter() + 0.5)
        while len(times) < fewest or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            self.synchronise()
            times.append(time.perf_counter() - start)
        return statistics.median(times[len(times) // 2 :])

    def launches_and_waits(self) -> tuple[int, int]:
        report = dynvm.profile(self.vm, self.our_inputs, seconds=0)
        return report.launches, report.waits

    def seconds_to_copy(self) -> float:
        """How long the bytes that the model must read and write take, at the speed of a large copy."""
        assert self.case.bytes_moved
        source, target = torch.zeros(2, 1 << (10 if self.rehearse else 28), device=self.device)
        seconds_per_byte = self._median_seconds(lambda: target.copy_(source)) / (2 * source.nbytes)
        return self.case.bytes_moved(self.feed, self._results("eager")) * seconds_per_byte

    @torch.inference_mode()
    def kernel_times(self, contestant: str) -> list[tuple[str, float]]:
        """Each kernel or copy of a call, in order, with its median microseconds on the device."""
        run, calls, kind = self._run_of(contestant), 1 if self.rehearse else 10, self.device.upper()
        titles = {kernel.symbol: kernel.title for kernel in self.vm._program.kernels} if contestant == "dynvm" else {}
        with profile(activities=[getattr(ProfilerActivity, kind)]) as seen:
            for _ in range(calls):
                run()
                self.synchronise()
        events = [event for event in seen.events() if event.device_type.name == kind]
        events.sort(key=lambda event: event.time_range.start)
        each = len(events) // calls
        return [
            (
                titles.get(events[n].name, events[n].name)[:100],
                statistics.median(event.time_range.elapsed_us() for event in events[n::each]),
            )
            for n in range(each)
        ]
