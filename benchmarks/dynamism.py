"""What it costs that sizes are unknown at compile time, and what a call costs.

python -m benchmarks.dynamism
"""

import statistics
import time
from typing import Any

import numpy as np
import onnx

import dynvm
from benchmarks import workloads
from benchmarks.compare import THREADS, TURNS, in_turns, open_onnxruntime
from benchmarks.workloads import Feed, normal

rng = np.random.default_rng(0)


def machine(model: Any) -> dynvm.VirtualMachine:
    return dynvm.VirtualMachine(dynvm.compile(model), threads=THREADS)


def sentences(batch: int, length: int) -> Feed:
    ids = rng.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def unseen_shapes(vm: dynvm.VirtualMachine) -> None:
    def seconds(feed: Feed) -> float:
        start = time.perf_counter()
        vm.run(feed)
        return time.perf_counter() - start

    feeds = (sentences(1, length) for length in rng.permutation(np.arange(8, 128, 3)))
    ratios = [seconds(feed) / statistics.median(seconds(feed) for _ in range(5)) for feed in feeds]
    print(
        f"| minilm, first call at an unseen length / a repeated one (median of 40) | {statistics.median(ratios):.2f} |"
    )


def fixed_length(vm: dynvm.VirtualMachine, length: int) -> None:
    model = onnx.load(workloads.model_path("minilm"))
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, (1, length)):
            dim.dim_value = size
    general, special = in_turns([vm.run, machine(model).run], sentences(1, length), 3 * TURNS)
    print(f"| minilm at length {length}, compiled for any / for just that | {general / special:.2f} |")


def one_operator() -> None:
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    model, feed = onnx.parser.parse_model(text).SerializeToString(), {"x": normal(rng, 8)}

    def hundred(run: Any) -> Any:  # the clock would take as long as one call
        return lambda feed: [run(feed) and None for _ in range(100)]

    ours, theirs = (1e4 * t for t in in_turns([hundred(machine(model).run), hundred(open_onnxruntime(model))], feed))
    print(f"| a call of one operator, dynvm / ONNX Runtime ({ours:.2f} and {theirs:.1f} µs) | {ours / theirs:.2f} |")


LINEAR = {
    "router": lambda n: {"x": normal(rng, n, 4096, 64)},
    "argwhere": lambda n: {"x": normal(rng, 8 * n, 1024, 1024), "floor": np.array(2.3, np.float32)},
    "topk": lambda n: {"x": normal(rng, 8, 200_000 * n), "k": np.array([50])},
    "lstm": lambda n: {"x": normal(rng, 100 * n, 1, 300), "h0": normal(rng, 1, 512), "c0": normal(rng, 1, 512)},
    "minilm": lambda n: sentences(2 * n, 64),
}


def tenfold(name: str, first: int = 1) -> None:
    vm, feeds = machine(workloads.model_path(name)), [LINEAR[name](n) for n in (first, 10 * first)]
    small, large = in_turns([lambda _, feed=feed: vm.run(feed) for feed in feeds], None)
    little, much = (dynvm.profile(vm, feed, seconds=0).peak_bytes for feed in feeds)
    given = sum(array.nbytes for array in feeds[0].values()) / 1e6
    print(f"| {name}, ten times {given:.2g} MB of input: time, and memory | {large / small:.1f}, {much / little:.1f} |")


def main() -> None:
    print("| what | ratio |\n| --- | ---: |")
    vm = machine(workloads.model_path("minilm"))
    unseen_shapes(vm)
    for length in 16, 128:
        fixed_length(vm, length)
    one_operator()
    for name in LINEAR:
        tenfold(name)
    tenfold("topk", 10)  # it is bound by reading, and only its smallest input fits in the cache


if __name__ == "__main__":
    main()
