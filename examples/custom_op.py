"""Run-length encoding as a new operator, whose output length depends on the data.

    python examples/custom_op.py

One definition runs as plain Python, on the CPU and on an emulated GPU, from a saved file.
"""

import tempfile
from pathlib import Path

import numpy as np

import dynvm
from dynvm import lang as dv
from dynvm.script import at_most


@dv.operator
class RunLengths:
    """The value and the length of each run of equal elements."""

    def dtype(self, x):
        return x.dtype, dv.int64

    def shape(self, x):
        assert x.ndim == 1, "run-length encoding needs a vector"
        runs = at_most(x.size)
        return (runs,), (runs,)

    def kernel(self, x, values, lengths):
        runs = 0
        for i in range(x.size):
            if i == 0 or x[i] != x[i - 1]:
                values[runs], lengths[runs] = x[i], 0
                runs += 1
            lengths[runs - 1] += 1
        return runs


@dv.function
def encode(x: dv.int32[None]):
    return RunLengths()(x)


def with_numpy(x):
    starts = np.flatnonzero(np.diff(x, prepend=x[:1] - 1))
    return x[starts], np.diff(starts, append=len(x))


def main():
    rng = np.random.default_rng(0)
    samples = [rng.integers(0, kinds, size, np.int32) for size, kinds in [(0, 1), (1, 1), (12, 2), (500, 1), (5000, 3)]]
    runners = {"plain Python": RunLengths()}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for target, device in ("cpu", "cpu"), ("cuda", "cuda-emulated"):
            path = Path(folder) / f"{target}.dvm"
            dynvm.compile(encode, target=target).save(path)
            runners[device] = dynvm.VirtualMachine(dynvm.load(path), device=device)
        for name, run in runners.items():
            for x in samples:
                for actual, expected in zip(run(x), with_numpy(x), strict=True):
                    np.testing.assert_array_equal(actual, expected, strict=True)
            print(f"{name}: {[len(run(x)[0]) for x in samples]} runs, as NumPy finds")


if __name__ == "__main__":
    main()
