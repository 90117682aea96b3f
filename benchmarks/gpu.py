"""Runs the GPU tests on a real GPU, then times dynvm beside PyTorch there. It needs no network.

    python -m benchmarks.gpu             in an environment with the dev extra and a CUDA build of PyTorch
    python -m benchmarks.gpu --no-tests  only times
    python -m benchmarks.gpu --rehearse  checks the same comparisons on the emulator, at small sizes, and times nothing

Inputs and outputs stay on the GPU for both, but for topk's `k`. A call is timed until its results are complete.
Bandwidth is given as a share of what a copy within the GPU reaches.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import onnx
import torch

import dynvm
from benchmarks.compare import check
from benchmarks.gpu_models import CASES, Case


def seconds(run: Callable[[], Any]) -> float:
    times: list[float] = []
    end = time.perf_counter() + 1
    while len(times) < 10 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def copy_bandwidth() -> float:
    source, target = torch.zeros(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def compare(name: str, case: Case, bandwidth: float | None) -> None:
    """Without a `bandwidth`, this is a rehearsal."""
    model, feed, where = case.model(), case.feed(small=not bandwidth), "cuda" if bandwidth else "cpu"
    vm = dynvm.VirtualMachine(dynvm.compile(model, "cuda"), device="cuda" if bandwidth else "cuda-emulated")
    arrays = feed | {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    tensors = {key: torch.tensor(array, device="cpu" if key == "k" else where) for key, array in arrays.items()}
    given = {key: tensors[key] if tensors[key].is_cuda else feed[key] for key in feed}
    ours = [torch.from_dlpack(output).cpu().numpy() for output in vm.run(given)]
    theirs = [output.cpu().numpy() for output in case.peer(torch, **tensors)]
    compared = 1 if name == "topk" else len(ours)  # PyTorch breaks ties in no fixed order
    check(ours[:compared], theirs[:compared], 2e-4)
    if not bandwidth:
        return print(f"| {name} | agrees | | | |")
    own, peer = seconds(lambda: vm.run(given)), seconds(lambda: case.peer(torch, **tensors))
    share = f"{case.bytes_moved(feed, ours) / own / bandwidth:.0%}" if case.bytes_moved else ""
    print(f"| {name} | {own * 1e3:.4g} | {peer * 1e3:.4g} | {peer / own:.2f} | {share} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    failed, bandwidth, options = 0, None, parser.parse_args()
    if not options.rehearse:
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU; --rehearse needs none")
        pytest = [sys.executable, "-m", "pytest", "-q", "-n", str(min(os.cpu_count() or 1, 12))]
        for chosen in [] if options.no_tests else [["tests/gpu"], ["-m", "portable", "--one-in", "2"]]:
            failed |= subprocess.run(pytest + chosen, env=os.environ | {"DYNVM_TEST_DEVICE": "cuda"}).returncode
        bandwidth = copy_bandwidth()
        print(f"{torch.cuda.get_device_name()}, copying at {bandwidth / 1e9:.0f} GB/s")
    print("| model | dynvm, ms | PyTorch, ms | ratio | bandwidth |\n| --- | ---: | ---: | ---: | ---: |")
    for name, case in CASES.items():
        compare(name, case, bandwidth)
    sys.exit(failed)


if __name__ == "__main__":
    main()
