"""Times dynvm beside ONNX Runtime and OpenVINO, after checking that they agree, and prints a Markdown table.

    python -m benchmarks.compare [NAME ...] [--chart FILE.svg]

Each gets two threads, and they take turns so that a drift in the machine's speed reaches all. Between turns the threads
of the one that has finished are given time to stop spinning. A figure is the median over turns of a turn's median, and
a ratio is the faster peer's time over dynvm's. A peer that fails or disagrees is left out.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import dynvm
from benchmarks import chart, workloads

THREADS, TURNS, TURN_SECONDS, REST_SECONDS = 2, 5, 0.12, 0.08
Run = Callable[[Any], Any]


def open_onnxruntime(model: str | bytes, exact: bool = False) -> Run:
    """Unless it is `exact`, its 8-bit products saturate on processors that lack VNNI, which is faster but no oracle."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def open_openvino(path: str) -> Run:
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # its converter would send telemetry
    import openvino

    config = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


def check(actual: Any, expected: Any, tolerance: float) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        scale = np.abs(theirs).max(initial=1e-2) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, strict=True)


def turn(run: Run, feed: Any) -> float:
    time.sleep(REST_SECONDS)
    run(feed)
    times: list[float] = []
    end = time.perf_counter() + TURN_SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(runs: list[Run], feed: Any, turns: int = TURNS) -> list[float]:
    """The seconds that each takes."""
    return list(map(statistics.median, zip(*([turn(run, feed) for run in runs] for _ in range(turns)))))


def compare(name: str) -> list[float]:
    """Print the rows of one workload, and give their ratios."""
    path, feeds, tolerance = str(workloads.model_path(name)), workloads.feeds(name), workloads.ALL[name].tolerance
    with tempfile.TemporaryDirectory() as os.environ["DYNVM_CACHE_DIR"]:
        start = time.perf_counter()
        executable = dynvm.compile(path)
        compiling = f"{time.perf_counter() - start:.1f}"
        runs = [dynvm.VirtualMachine(executable, threads=THREADS).run, open_onnxruntime(path)]
    oracle = open_onnxruntime(path, exact=True) if workloads.ALL[name].group == "quantised" else runs[1]
    expected = list(map(oracle, feeds))
    for feed, outputs in zip(feeds, expected):
        check(runs[0](feed), outputs, tolerance)
    try:
        other = open_openvino(path)
        for feed, outputs in zip(feeds, expected):
            check(other(feed), outputs, tolerance)
        runs.append(other)
    except (RuntimeError, AssertionError, ValueError):
        pass
    ratios = []
    for feed in feeds:
        ours, *theirs = times = in_turns(runs, feed)
        ratios.append(min(theirs) / ours)
        cells = " | ".join([*(f"{1e3 * seconds:.4g}" for seconds in times), "fails"][:3])
        shape = "x".join(map(str, next(iter(feed.values())).shape))
        print(f"| {name if compiling else ''} | {compiling} | {shape} | {cells} | {ratios[-1]:.2f} |", flush=True)
        compiling = ""
    return ratios


def main(names: list[str], picture: Path | None = None) -> None:
    if unknown := set(names) - set(workloads.ALL):
        sys.exit(f"no such workload: {', '.join(unknown)}; there are {', '.join(workloads.ALL)}")
    print("| workload | compile, s | first input | dynvm, ms | ONNX Runtime, ms | OpenVINO, ms | ratio |")
    print("| --- | ---: | --- | ---: | ---: | ---: | ---: |")
    ratios = {name: compare(name) for name in names or workloads.ALL}
    for group in dict.fromkeys(workloads.ALL[name].group for name in ratios):
        own = [ratio for name in ratios if workloads.ALL[name].group == group for ratio in ratios[name]]
        print(f"\n{group}: geometric mean {statistics.geometric_mean(own):.2f}, worst {min(own):.2f}")
    if picture:
        picture.write_text(chart.draw(ratios), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    main(options.names, options.chart)
