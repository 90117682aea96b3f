"""How much work several processes get done between them, when each has as many threads as there are cores.

python -m benchmarks.crowding
"""

import multiprocessing
import time
from typing import Any

import dynvm
from benchmarks import workloads
from benchmarks.compare import THREADS, open_onnxruntime

SECONDS = 2


def open_dynvm(model: Any) -> Any:
    return dynvm.VirtualMachine(dynvm.compile(model), threads=THREADS).run


def serve(open_engine: Any, name: str, together: Any, counts: Any) -> None:
    run, feed = open_engine(str(workloads.model_path(name))), workloads.feeds(name)[1]
    run(feed)
    together.wait()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() < start + SECONDS:
        run(feed)
        calls += 1
    counts.put(calls / (time.perf_counter() - start))


def calls_per_second(open_engine: Any, name: str, processes: int) -> float:
    context = multiprocessing.get_context("spawn")
    together, counts = context.Barrier(processes), context.Queue()
    for _ in range(processes):
        context.Process(target=serve, args=(open_engine, name, together, counts)).start()
    return sum(counts.get(timeout=120) for _ in range(processes))


def main() -> None:
    print("| workload | calls a second, in four processes / in one | ONNX Runtime |\n| --- | ---: | ---: |")
    for name in "lstm", "moe", "minilm":
        ours, theirs = (
            calls_per_second(engine, name, 4) / calls_per_second(engine, name, 1)
            for engine in (open_dynvm, open_onnxruntime)
        )
        print(f"| {name} | {ours:.2f} | {theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
