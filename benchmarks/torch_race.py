"""Times PyTorch modules in dynvm beside eager PyTorch and Inductor, and prints a Markdown table.

    python -m benchmarks.torch_race [NAME ...] [--no-inductor]

The method is that of `benchmarks.compare`. A ratio is the faster peer's time over dynvm's. Inductor needs a C++
compiler, and is left out where it fails or disagrees.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import dynvm
from benchmarks.compare import THREADS, check, in_turns
from benchmarks.torch_workloads import WORKLOADS

TOLERANCE = 2e-4


def check_against(module: torch.nn.Module, run: Callable[..., Any], feeds: list[tuple[torch.Tensor, ...]]) -> None:
    for inputs in feeds:
        check(map(np.asarray, run(*inputs)), map(np.asarray, module(*inputs)), TOLERANCE)


def open_inductor(module: torch.nn.Module, feeds: list[tuple[torch.Tensor, ...]]) -> Callable[..., Any] | None:
    """With the settings that suit it best, or None."""
    compiled = torch.compile(module, dynamic=True, options={"freezing": True})
    try:
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
            check_against(module, compiled, feeds)
    except (RuntimeError, AssertionError):
        return None
    return compiled


def race(name: str, with_inductor: bool) -> list[list[float]]:
    """Print the rows of one workload, and give the two ratios of each."""
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = WORKLOADS[name]
    module, feeds = workload.module().eval(), [workload.inputs(*sizes) for sizes in workload.sizes]
    open_sizes = tuple((torch.export.Dim.AUTO,) * x.ndim for x in feeds[1])
    program = torch.export.export(module, feeds[1], dynamic_shapes=open_sizes)
    vm = dynvm.VirtualMachine(dynvm.compile(program), threads=THREADS)
    names = program.graph_signature.user_inputs

    def exported(*inputs: torch.Tensor) -> list[object]:
        return vm.run({name: x.numpy() for name, x in zip(names, inputs)})

    runs = [exported, torch.compile(module, backend="dynvm", dynamic=True)]
    for run in runs:
        check_against(module, run, feeds)
    runs.append(module)
    if with_inductor and (inductor := open_inductor(module, feeds)):
        runs.append(inductor)

    ratios = []
    for inputs in feeds:
        times = in_turns([lambda inputs, run=run: run(*inputs) for run in runs], inputs)
        ratios.append([min(times[2:]) / ours for ours in times[:2]])
        cells = [*(f"{1e3 * seconds:.4g}" for seconds in times), "none"][:4] + [f"{x:.2f}" for x in ratios[-1]]
        print(f"| {name} | {'x'.join(map(str, inputs[0].shape))} | {' | '.join(cells)} |", flush=True)
    return ratios


@torch.no_grad()
def main(names: list[str], with_inductor: bool) -> None:
    torch.set_num_threads(THREADS)
    print("| workload | first input | exported, ms | back end, ms | eager, ms | Inductor, ms | exported | back end |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    rows = [row for name in names or WORKLOADS for row in race(name, with_inductor)]
    print()
    for way, ratios in zip(("exported", "back end"), zip(*rows)):
        print(f"{way}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--no-inductor", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    main(options.names, not options.no_inductor)
