"""A fresh process that opens a saved model and runs its three inputs, beside one that does so in ONNX Runtime.

python -m benchmarks.start_up
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dynvm
from benchmarks import workloads
from benchmarks.compare import THREADS

OPENERS = (
    f"import dynvm; run = dynvm.VirtualMachine(dynvm.load(model), threads={THREADS}).run",
    f"import functools, onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = {THREADS}\n"
    "options.log_severity_level = 4; run = functools.partial(ort.InferenceSession(model, options).run, None)",
)
PROGRAM = """import re, sys, time, numpy
model, *feeds = sys.argv[1:]
{}
times = [(run(dict(numpy.load(feed))), time.time())[1] for feed in feeds]
print(times[0], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def fresh(opener: str, *paths: Path) -> tuple[float, float]:
    """Seconds to the first result, and the most megabytes resident."""
    start = time.time()
    first, kilobytes = subprocess.check_output([sys.executable, "-c", PROGRAM.format(opener), *paths]).split()
    return float(first) - start, int(kilobytes) / 1024


def main() -> None:
    print("| workload | first result, s | ONNX Runtime | peak memory, MB | ONNX Runtime |")
    print("| --- | ---: | ---: | ---: | ---: |")
    gains = []
    for name in workloads.WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            source, saved = workloads.model_path(name), Path(folder) / "model.dvm"
            dynvm.compile(source).save(saved)
            feeds = [Path(folder) / f"{number}.npz" for number in range(3)]
            for path, feed in zip(feeds, workloads.feeds(name)):
                np.savez(path, **feed)
            rounds = [
                [fresh(opener, model, *feeds) for opener, model in zip(OPENERS, (saved, source))] for _ in range(3)
            ]
        ours, theirs = np.median(rounds, 0)
        gains.append(theirs / ours)
        print(f"| {name} | {ours[0]:.2f} | {theirs[0]:.2f} | {ours[1]:.0f} | {theirs[1]:.0f} |", flush=True)
    print(
        "\nin the geometric mean, {:.2f}x as quick in 1/{:.2f} of the memory".format(
            *map(statistics.geometric_mean, zip(*gains))
        )
    )


if __name__ == "__main__":
    main()
