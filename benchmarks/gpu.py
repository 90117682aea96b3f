"""Runs the tests that matter most on a real GPU, then races PyTorch there and prints a Markdown table.

    python -m benchmarks.gpu [MODEL ...] [--output FILE]

It needs the dev extra and a CUDA build of PyTorch, and no network. Each row has a process of its own, so that a fault
or a hang costs only its cells. The processes compile side by side, and then are timed one at a time.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu_models import ROWS

CORES = len(os.sched_getaffinity(0))
COMPILED = ["default", "reduce-overhead"]  # the modes of torch.compile; the second replays CUDA graphs

# The GPU's own tests, less those that never reach the hardware, and then a sample of the operator properties.
# Each stage has the arguments of pytest, and how many of its tests there are for each one that runs.
STAGES = {
    "The GPU's own tests": (["tests/gpu", "-k", "not emulator and not opencl and not test_code"], 1),
    "A sample of the operators' tests": (["-m", "portable"], 8),
}
REHEARSED_ONE_IN = 16

# When each step must be over, as a share of the whole time. Timing takes a second or two for each row.
TESTS_END, COMPILING_ENDS = 0.4, 0.8

HEADING = """
| model | input | dynvm, µs | eager, µs | compiled, µs | compiled to graphs, µs | over eager | over the fastest \
| launches | waits | bandwidth |
| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |"""

LEGEND = """
The inputs and outputs of both are on the GPU, but for topk's `k`. A time is the median of calls that each last until
their results are complete. PyTorch runs eagerly, under `torch.compile` for these very shapes, and under its mode
"reduce-overhead"; TF32 is off. The ratios are PyTorch's time over dynvm's. Launches and waits are dynvm's, for one
call, and its bandwidth is a share of what a copy within the GPU reaches. A dash failed, disagreed or was not run."""


class Worker:
    """A process that holds the `Race` of one row. After any failure, a fresh one takes its place."""

    def __init__(self, name: str, rehearse: bool) -> None:
        self.name, self.rehearse = name, rehearse
        self.process: Any = None

    def ask(self, end: float, method: str, *arguments: Any) -> Any:
        """What the race's `method` returns, or None if it fails or has not returned by the time `end`."""
        problem = "there is no time left"
        if time.monotonic() < end:
            if self.process is None:
                self.pipe, theirs = multiprocessing.Pipe()
                spawning = multiprocessing.get_context("spawn")
                self.process = spawning.Process(target=serve, args=(theirs, self.name, self.rehearse))
                self.process.start()
                theirs.close()
            try:
                self.pipe.send((method, arguments))
                if self.pipe.poll(max(end - time.monotonic(), 0)):
                    answer, problem = self.pipe.recv()
                    if not problem:
                        return answer
            except (EOFError, OSError):
                problem = "its process died"
            self.close()
        print(f"{self.name}: {' '.join([method, *arguments])}: {problem}", file=sys.stderr, flush=True)
        return None

    def close(self) -> None:
        if self.process is not None:
            signal_group(self.process.pid, signal.SIGKILL)
            self.process.kill()  # It may not have made its group yet.
            self.process.join()
            self.process = None


def serve(pipe: Connection, name: str, rehearse: bool) -> None:
    os.setpgrp()  # The compilers that this starts must end with it.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other rows already fill the cores.
    race = None
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                from benchmarks.gpu_race import Race

                race = race or Race(ROWS[name], rehearse)
                pipe.send((getattr(race, method)(*arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc(limit=-3)[-2000:]))


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


def run_tests(arguments: list[str], device: str, end: float) -> str:
    """Whether they "passed", "failed" or "ran out of time"."""
    if time.monotonic() >= end:
        return "ran out of time"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(CORES, 16))]
    environment = os.environ | {"DYNVM_TEST_DEVICE": device}
    tests = subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], process_group=0)
    try:
        return "failed" if tests.wait(end - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # pytest then reports the failures so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(5)
        return "ran out of time"
    finally:
        signal_group(tests.pid, signal.SIGKILL)
        tests.wait()


def prepare(workers: list[Worker], modes: list[str], end: float) -> dict[str, list[str]]:
    """Compile everything, dynvm's models first. For each row, this gives the contestants that are ready."""
    ready: dict[str, list[str]] = {worker.name: ["eager"] for worker in workers}

    def compile_all(worker: Worker, contestants: list[str]) -> None:
        ready[worker.name] += [each for each in contestants if worker.ask(end, "prepare", each)]

    # With a core for each row, none needs to wait until all of dynvm's models are compiled.
    rounds = [["dynvm", *modes]] if len(workers) <= CORES else [["dynvm"], modes]
    for contestants in rounds:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(compile_all, workers, [contestants] * len(workers)))
    return ready


def measure(worker: Worker, ready: list[str], end: float) -> tuple[str, bool]:
    """A row of the table, and whether dynvm gave the right results."""
    contestants = ["dynvm", "eager", *COMPILED]
    times = [worker.ask(end, "seconds", each) if each in ready else None for each in contestants]
    ours, eager, *compiled = times
    fastest = min(filter(None, [eager, *compiled]), default=None)
    launches, waits = (ours and worker.ask(end, "launches_and_waits")) or ("-", "-")
    floor = ours and ROWS[worker.name].bytes_moved and worker.ask(end, "seconds_to_copy")
    cells = [
        worker.name,
        worker.ask(end, "shape") or "-",
        *(f"{seconds * 1e6:,.1f}" if seconds else "-" for seconds in times),
        *(f"{theirs / ours:.2f}" if ours and theirs else "-" for theirs in (eager, fastest)),
        launches,
        waits,
        f"{floor / ours:.0%}" if floor else "",
    ]
    return f"| {' | '.join(map(str, cells))} |", ours is not None


def show_kernels(worker: Worker, ready: list[str], end: float) -> None:
    for contestant in "dynvm", "eager":
        if contestant in ready and (kernels := worker.ask(end, "kernel_times", contestant)):
            total = sum(microseconds for _, microseconds in kernels)
            print(f"\n{worker.name}, {contestant}: {len(kernels)} kernels and copies take {total:.1f} µs")
            print("\n".join(f"{microseconds:9.1f}  {title}" for title, microseconds in kernels), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"the start of any of: {', '.join(ROWS)}")
    parser.add_argument("--output", type=Path, default=os.devnull, metavar="FILE", help="write the table here too")
    parser.add_argument("--seconds", type=float, default=540, help="stop by then, with what is measured (540)")
    parser.add_argument("--no-tests", action="store_true", help="only race")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--kernels", action="store_true", help="show each kernel's time on the device, for both")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator and PyTorch's CPU, at small sizes")
    options = parser.parse_args()
    for model in options.models:
        if not any(name.startswith(model) for name in ROWS):
            parser.error(f"there is no model {model!r}; there are {', '.join(ROWS)}")
    return options


def race(options: argparse.Namespace, workers: list[Worker]) -> bool:
    """Whether no test failed and dynvm finished every row."""
    start = time.monotonic()
    tests_end, compiling_ends, end = (start + share * options.seconds for share in (TESTS_END, COMPILING_ENDS, 1))

    def write(text: str) -> None:
        print(text, flush=True)
        with options.output.open("a", encoding="utf-8") as file:
            print(text, file=file)

    if not (machine := workers[0].ask(end, "machine")):
        return False
    options.output.write_text("")
    write(f"{machine}\n")
    all_is_well = True
    for title, (arguments, one_in) in ({} if options.no_tests else STAGES).items():
        device, sample = ("cuda-emulated", one_in * REHEARSED_ONE_IN) if options.rehearse else ("cuda", one_in)
        outcome = run_tests([*arguments, "--one-in", str(sample)], device, tests_end)
        write(f"- {title} {outcome}.")
        all_is_well &= outcome != "failed"
    ready = prepare(workers, [] if options.no_compile else COMPILED, compiling_ends)
    write(HEADING)
    for worker in workers:
        # A row that hangs must leave time for the others.
        row, is_right = measure(worker, ready[worker.name], min(end, time.monotonic() + options.seconds / 10))
        write(row)
        all_is_well &= is_right
    write(LEGEND)
    # This comes last because the profiler leaves a process's launches slower.
    for worker in workers if options.kernels else []:
        show_kernels(worker, ready[worker.name], end)
    print(f"\nThat took {time.monotonic() - start:.0f} s.")
    return all_is_well


def main() -> None:
    options = parse_options()
    workers = [Worker(name, options.rehearse) for name in ROWS if name.startswith(tuple(options.models) or "")]
    try:
        sys.exit(0 if race(options, workers) else 1)
    finally:
        for worker in workers:
            worker.close()


if __name__ == "__main__":
    main()
