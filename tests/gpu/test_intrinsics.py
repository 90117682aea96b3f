"""The CUDA target's own intrinsics, in the form that is stored and in that for later GPUs."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest

from dynvm.compiler.target import PLACEHOLDER
from dynvm.errors import UnsupportedError
from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.gpu.cuda.capabilities import specialised
from dynvm.hybrid.gpu import barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import buffer
from dynvm.ir import loops
from dynvm.ir.dtypes import bfloat16, dtype_of, float16, float32, int8, pointer_to, uint32
from dynvm.ir.exprs import Var, select
from dynvm.targets.cuda.target import CudaTarget
from tests.gpu.emulated import Device
from tests.support import assemble, noise

both_forms = pytest.mark.parametrize("capability", [(7, 5), (9, 0)])


def built(kernel, arrays, *args):
    pointers = [Var(f"buffer{n}", pointer_to(dtype_of(array.dtype))) for n, array in enumerate(arrays)]
    body = lower_script(kernel, *(buffer(pointer, array.shape) for pointer, array in zip(pointers, arrays)), *args)
    return CudaTarget().build_kernel(loops.Procedure(PLACEHOLDER, tuple(pointers), body), "tested")


def last_array_after(kernel, arrays, *args, capability=(7, 5)):
    made = built(kernel, arrays, *args)
    assert assemble(made.machine_code, "sm_{}{}".format(*capability))
    status_and_site = [np.zeros(8, np.int64)] * 2
    run = functools.partial(Device().run, threads=made.threads, name=made.symbol)
    return run(specialised(made.machine_code, capability).decode(), *arrays, *status_and_site)[len(arrays) - 1]


@script
def one_product(a, b, out, dtype):
    """The rows of `a` and the columns of `b` are 8 words each."""
    for _ in blocks(1):
        for lane in threads(32):
            left, right, sums = shared((16, 8), uint32), shared((8, 8), uint32), allocate((4,), out.dtype)
            cuda.start_copy(left, (lane // 2, lane % 2 * 4), a, (lane // 2, lane % 2 * 4), lane // 2 != 5)
            cuda.commit_copies()
            at = lane // 4, lane % 4 * 2
            cuda.store_vector(right, at, cuda.load_vector(b, at, uint32, 2))
            cuda.wait_for_copies()
            barrier()
            for n in range(4):
                sums[n] = 1
            these = cuda.load_matrices(left, (lane % 16, lane // 16 * 4))
            cuda.mma(sums, these, cuda.load_matrices(right, (lane % 8, lane // 8 % 2 * 4), 2), dtype)
            for n in range(4):
                out[lane // 4 + n // 2 * 8, lane % 4 * 2 + n % 2] = sums[n]


@both_forms
@pytest.mark.parametrize("dtype", [float16, bfloat16, int8], ids=str)
def test_tensor_cores_multiply(dtype, capability):
    depth, wide = 32 // dtype.itemsize, np.int32 if dtype is int8 else np.float32
    a, b = (noise(rows, depth, dtype=np.int8).astype(dtype.numpy) for rows in (16, 8))
    a = a.view(np.uint8) if dtype is int8 else a
    arrays = a.view(np.uint32), b.view(np.uint32), np.zeros((16, 8), wide)
    expected = a.astype(wide) @ b.astype(wide).T + 1
    expected[5] = 1
    np.testing.assert_array_equal(last_array_after(one_product, arrays, dtype, capability=capability), expected)


@script
def round_trip(x, out, dtype):
    for _ in blocks(1):
        for lane in threads(32):
            out[0, lane], out[1, lane] = cuda.unpack(cuda.pack(x[lane], -x[lane], dtype), dtype)
            out[2, lane] = cuda.widen(cuda.narrow(x[lane], dtype), dtype)
            out[3, lane] = cuda.fast_exp2(x[lane])


@both_forms
@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_conversions_round_to_even(dtype, capability):
    x, step = noise(32), float(ml_dtypes.finfo(dtype.numpy).eps)
    x[:9] = np.nan, np.inf, 0, 1 + step / 2, 1 + 3 * step / 2, 65520, 3.4e38, 1e-7, 1e-40
    out = last_array_after(round_trip, (x, np.zeros((4, 32), np.float32)), dtype, capability=capability)
    with np.errstate(over="ignore"):
        rounded = x.astype(dtype.numpy).astype(np.float32)
        np.testing.assert_array_equal(out[:3], [rounded, -rounded, rounded])
        np.testing.assert_allclose(out[3], np.exp2(x), rtol=1e-6)


@script
def through_pointers(a, b, which, out):
    for _ in blocks(1):
        for lane in threads(32):
            chosen = select(which[0] > 0, a[0].args[0], b[0].args[0] + 8)
            out[lane] = buffer(chosen + which[0], (32,))[lane]


def test_a_chosen_pointer_is_still_known_to_be_global():
    a, b = noise(40), noise(40, seed=1)
    for which, expected in (3, a[3:35]), (-2, b[6:38]):
        arrays = a, b, np.array([which]), np.zeros(32, np.float32)
        np.testing.assert_array_equal(last_array_after(through_pointers, arrays), expected)
    ptx = built(through_pointers, arrays).machine_code
    assert set(re.findall(rb"\b(?:ld|st)\.(\w+)", ptx)) == {b"param", b"global"} and b".maxntid 32," in ptx


@script
def sharing(out, count):
    for _ in blocks(1):
        for lane in threads(32):
            first, second = shared((1,), float32), shared((count,), float32)
            out[lane] = first[0] + second[lane]


def test_more_shared_memory_than_a_block_has_is_refused():
    assert assemble(built(sharing, [noise(32)], 12284).machine_code, "sm_75")
    with pytest.raises(UnsupportedError, match="tested needs 49,168 bytes of shared memory, but a block has 49,152"):
        built(sharing, [noise(32)], 12285)
