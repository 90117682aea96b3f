"""Checks many random graphs: `python -m tests.fuzz.running --count 5000 --first 0`, or `make fuzz`.

Even seeds are graphs in the IR, and odd ones ONNX. They run in a worker, so that a crash or a hang is one more failure.
"""

import argparse
import collections
import faulthandler
import gc
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.fuzz.comparisons import KINDS

_PATIENCE = 120  # seconds for one graph
_LIFETIME = 2000  # graphs for one worker, which keeps all the code that it loads


def graph_of(seed, keep=None):
    return KINDS["onnx" if seed % 2 else "typed"][0](seed, keep)


def attempt(seed, keep=None, gpu=False):
    """The comparisons that were made, and what went wrong, if anything."""
    try:
        return KINDS["onnx" if seed % 2 else "typed"][1](graph_of(seed, keep), gpu), None
    except Exception:
        return set(), traceback.format_exc(-4)


def report(seed, gpu, failure, attempt=attempt):
    """The failure of a graph from which no step can be dropped."""
    try:
        keep = graph_of(seed).kept
        while smaller := next(
            (
                (fewer, problem)
                for fewer in ([n for n in keep if n != dropped] for dropped in reversed(keep))
                if (problem := attempt(seed, fewer, gpu)[1])
            ),
            None,
        ):
            keep, failure = smaller
        graph = graph_of(seed, keep)
    except Exception:
        return f"seed {seed} cannot be built:\n{traceback.format_exc(-4)}"
    again = f"make fuzz FIRST={seed} COUNT=1 GPU_EVERY={int(gpu)}"
    return f"seed {seed} ({again}), shrunk to steps {keep}: {', '.join(graph.steps)}\n{graph.text()}\n{failure}"


def _start_worker():
    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(50_000)


def _watched(*args):
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    try:
        return attempt(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    def __init__(self, task=_watched):
        self.task, self.pool = task, None

    def attempt(self, *args):
        context = multiprocessing.get_context("spawn")
        self.pool = self.pool or ProcessPoolExecutor(1, context, _start_worker, max_tasks_per_child=_LIFETIME)
        try:
            return self.pool.submit(self.task, *args).result()
        except BrokenProcessPool:
            self.close()
            return set(), "the process crashed or hung"

    def close(self):
        if self.pool:
            self.pool.shutdown()
        self.pool = None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--gpu-every", type=int, default=75, help="try every nth on the GPU too; 0 for none")
    options = parser.parse_args()
    os.environ["DYNVM_VERIFY"] = "1"
    worker, totals, failed = Worker(), collections.Counter(), []
    try:
        for done, seed in enumerate(range(options.first, options.first + options.count), 1):
            gpu = options.gpu_every > 0 and seed % options.gpu_every == 0
            made, failure = worker.attempt(seed, None, gpu)
            totals.update(made)
            if failure:
                failed.append(seed)
                print(f"FAILED {report(seed, gpu, failure, worker.attempt)}", flush=True)
            if done % 100 == 0 or done == options.count:
                print(f"{done} graphs, {len(failed)} failed; passed: {dict(sorted(totals.items()))}", flush=True)
    finally:
        worker.close()
    return f"failed seeds: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
