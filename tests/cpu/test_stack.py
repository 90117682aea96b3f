import subprocess
import sys

import numpy as np

from dynvm.hybrid.intrinsics import allocate, unroll
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from tests.hybrid.running import RunScript, machine_of
from tests.reliability.processes import ROOT

COUNT = 40  # of 32 KB each


@script
def many_buffers(at, out):
    for k in unroll(COUNT):
        buffer = allocate((4096,), int64)
        for i in range(4096):
            buffer[i] = i * k
        out[k] = buffer[at[k]]


def test_much_scratch_of_a_fixed_size_fits_a_small_stack():
    done = subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout == f"{[k * k for k in range(COUNT)]}\n", done.stderr


if __name__ == "__main__":
    import threading

    vm, at = machine_of(RunScript(many_buffers), *[(np.int64, (None,))] * 2), np.arange(COUNT)
    threading.stack_size(512 << 10)  # as macOS gives its threads
    thread = threading.Thread(target=lambda: print(vm(at, at).tolist()))
    thread.start()
    thread.join()
