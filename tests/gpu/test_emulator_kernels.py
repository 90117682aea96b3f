"""PTX as Numba and libdevice write it."""

import math

import numpy as np
import pytest

from dynvm.gpu.cuda.numba_cuda import to_ptx
from dynvm.gpu.machines import CudaGpu
from dynvm.ir import dtypes
from tests.gpu.emulated import Device, Failure

pytest.importorskip("numba_cuda")

UNARY = {name: getattr(np, name) for name in "exp log log1p expm1 tanh sin cos tan sinh cosh floor ceil rint".split()}
UNARY |= {f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
UNARY["erf"] = np.vectorize(math.erf)
BINARY = {"pow": np.power, "fmod": np.fmod}


def run(source, *arrays, **geometry):
    pointers = [dtypes.pointer_to(array.dtype) for array in arrays]
    return Device().run(to_ptx(source, "k", pointers, CudaGpu()).decode(), *arrays, **geometry)


@pytest.mark.parametrize("dtype, suffix", [(np.float32, "f"), (np.float64, "")])
def test_libdevice_agrees_with_numpy(dtype, suffix):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    special = [0, 0.5, 1, 2, 3, np.inf, np.nan, info.max, info.tiny, info.tiny / 8]
    sizes = np.concatenate([special, random.uniform(0, 4, 600), 10 ** random.uniform(-30, 30, 400)]).astype(dtype)
    x = np.concatenate([sizes, -sizes])
    y = random.permutation(x)
    calls = [f"{name}{suffix}(x[i])" for name in UNARY] + [f"{name}{suffix}(x[i], y[i])" for name in BINARY]
    stores = "".join(f"    out[{row * len(x)} + i] = libdevice.{call}\n" for row, call in enumerate(calls))
    source = f"def k(x, y, out):\n    i = cuda.blockIdx.x\n{stores}"
    out = run(source, x, y, np.zeros((len(calls), len(x)), dtype), blocks=len(x))[2]
    for (name, function), got in zip((UNARY | BINARY).items(), out):
        with np.errstate(all="ignore"):
            wanted = function(*(v.astype(float) for v in (x, y)[: 1 + (name in BINARY)])).astype(dtype)
        np.testing.assert_allclose(got, wanted, rtol=4 * info.eps, atol=4 * info.smallest_subnormal, err_msg=name)


TILED = """
def k(a, b, c):
    left, right = cuda.shared.array((16, 16), float32), cuda.shared.array((16, 16), float32)
    y, x = cuda.threadIdx.x // 16, cuda.threadIdx.x % 16
    row, column = cuda.blockIdx.x // 4 * 16 + y, cuda.blockIdx.x % 4 * 16 + x
    total = float32(0)
    for start in range(0, 64, 16):
        left[y, x], right[y, x] = a[row * 64 + start + x], b[(start + y) * 64 + column]
        cuda.syncthreads()  # filled
        for i in range(16):
            total += left[y, i] * right[i, x]
        cuda.syncthreads()  # used
    c[row * 64 + column] = total
"""


def test_a_tiled_product():
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 64, 64)).astype(np.float32)
    np.testing.assert_array_equal(run(TILED, a, b, c, blocks=16, threads=256)[2], a @ b)


@pytest.mark.parametrize("barrier, problem", [("filled", "uninitialised"), ("used", "a barrier is missing")])
def test_a_tiled_product_needs_both_barriers(barrier, problem):
    source = TILED.replace(f"cuda.syncthreads()  # {barrier}", "")
    with pytest.raises(Failure, match=problem):
        run(source, *np.ones((3, 64, 64), np.float32), blocks=16, threads=256)


def test_a_sum_by_shuffles_through_local_memory():
    source = """
def k(x, out):
    mine = cuda.local.array(5, float64)
    for i in range(5):
        mine[(i + cuda.threadIdx.x) % 5] = x[cuda.threadIdx.x * 5 + i]
    total = mine[0] + mine[1] + mine[2] + mine[3] + mine[4]
    for step in range(5):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, 1 << step)
    out[cuda.threadIdx.x] = total
"""
    x = np.arange(320.0)
    np.testing.assert_array_equal(run(source, x, np.zeros(64), threads=64)[1], x.reshape(2, -1).sum(1).repeat(32))
