"""Times dynvm beside ONNX Runtime, after checking that they agree, and prints a Markdown table.

    python -m benchmarks.compare [NAME ...]

Both get two threads, and take turns so that a drift in the machine's speed reaches both. Between turns the threads
of the one that has finished are given time to stop spinning. A figure is the median over turns of a turn's median.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

import dynvm
from benchmarks import workloads

THREADS, TURNS, TURN_SECONDS, REST_SECONDS = 2, 7, 0.15, 0.08


def open_peer(path: str) -> Callable[[workloads.Feed], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def check(actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        scale = np.abs(theirs).max(initial=1e-2) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, strict=True)


def turn(run: Callable[[workloads.Feed], Any], feed: workloads.Feed) -> float:
    time.sleep(REST_SECONDS)
    run(feed)
    times: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(name: str) -> list[float]:
    """Print the rows of one workload, and give their ratios."""
    path = str(workloads.model_path(name))
    with tempfile.TemporaryDirectory() as os.environ["DYNVM_CACHE_DIR"]:
        start = time.perf_counter()
        executable = dynvm.compile(path)
        compiling = f"{time.perf_counter() - start:.1f}"
        engines = dynvm.VirtualMachine(executable, threads=THREADS).run, open_peer(path)
    ratios = []
    for feed in workloads.feeds(name):
        check(*(run(feed) for run in engines), workloads.WORKLOADS[name].tolerance)
        turns = [[turn(run, feed) for run in engines] for _ in range(TURNS)]
        ours, theirs = (1e3 * statistics.median(column) for column in zip(*turns))
        ratios.append(theirs / ours)
        shape = "x".join(map(str, next(iter(feed.values())).shape))
        print(f"| {name} | {compiling} | {shape} | {ours:.4g} | {theirs:.4g} | {ratios[-1]:.2f} |", flush=True)
        compiling = ""
    return ratios


def main(names: list[str]) -> None:
    if unknown := set(names) - set(workloads.WORKLOADS):
        sys.exit(f"no such workload: {', '.join(unknown)}; there are {', '.join(workloads.WORKLOADS)}")
    print("| workload | compile, s | first input | dynvm, ms | ONNX Runtime, ms | ratio |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    groups: dict[str, list[float]] = {}
    for name in names or workloads.WORKLOADS:
        groups.setdefault(workloads.WORKLOADS[name].group, []).extend(compare(name))
    for group, ratios in groups.items():
        print(f"\n{group}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
