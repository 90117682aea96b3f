import subprocess
import sys

import pytest

# Leaves the address space as a large library such as CUDA does: its first free pages lie gigabytes apart.
FRAGMENTED = """
import ctypes, mmap
import numpy as np
import dynvm
from tests.support import model

executable = dynvm.compile(model("g (float[n] x) => (float[n] y) { y = Exp(x) }"))
dynvm.VirtualMachine(dynvm.compile(model("g (float[n] x) => (float[n] y) { y = Neg(x) }")))
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))
gap, holes = 5 << 30, 8
start = reserve(gap * holes)
for size in 1 << 24, 1 << 18, mmap.PAGESIZE:
    while reserve(size) > start:
        pass
for hole in range(holes):
    libc.munmap(ctypes.c_size_t(start + hole * gap + mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE))
x = np.arange(20, dtype=np.float32)
np.testing.assert_allclose(dynvm.VirtualMachine(executable)(x), np.exp(x), rtol=1e-6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_links_when_free_pages_lie_far_apart():
    done = subprocess.run([sys.executable, "-c", FRAGMENTED], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
