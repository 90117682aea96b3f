"""Users' schedules on a GPU."""

import numpy as np
import pytest

from dynvm import DataError, DynvmError, InputError, ScheduleError, ShapeError
from dynvm import kernels as dk
from dynvm import lang as dv
from tests.support import CUDA, GPU, assert_same, noise
from tests.te.random_schedules import check_random_schedule

n, m, k = dv.dim("n"), dv.dim("m"), dv.dim("k")


@pytest.mark.parametrize("seed", range(3))
def test_random_steps_are_refused_or_keep_the_result(seed):
    assert check_random_schedule(seed, GPU)["built"]


def test_a_product_goes_through_shared_memory_and_registers():
    a, b = dk.placeholder((n, k), name="a"), dk.placeholder((k, m), name="b")
    c = a @ b
    s = dk.Schedule(c)
    (block_i, i), (block_j, j) = (s[c].split(axis, 8) for axis in s[c].axes)
    (thread_i, i), (thread_j, j) = s[c].split(i, 2), s[c].split(j, 2)
    s[c].reorder(block_i, block_j, thread_i, thread_j, i, j)
    thread = s[c].fuse(thread_i, thread_j)
    for loop, to in (block_i, "block"), (block_j, "block"), (thread, "thread"):
        s[c].bind(loop, to)
    sums = s.cache_write(c, thread)
    outer, inner = sums.split(sums.reduce_axes[0], 5)
    sums.reorder(outer, inner, *sums.axes)
    s.cache_read(s.cache_read(a, outer, "shared"), inner)
    s.cache_read(b, outer, "shared")
    text = dk.lower(s, [a, b, c])
    for line in "a_shared = shared([8, 5]", "b_shared = shared([5, 8]", "a_shared_local = allocate([2, 1]":
        assert line in text
    kernel = dk.build(s, [a, b, c], GPU.removesuffix("-emulated"), device=GPU)
    for rows, depth, columns in (8, 5, 8), (13, 11, 19), (1, 1, 1), (3, 0, 2), (0, 4, 4):
        x, w, out = noise(rows, depth), noise(depth, columns), np.empty((rows, columns), np.float32)
        kernel(x, w, out)
        assert_same(out, x @ w)


def test_no_read_of_shared_memory_is_hoisted_above_its_barrier():
    x = dk.placeholder((n,), name="x")
    out = dk.compute((n, 4), lambda i, j: x[i] + j)
    s, result = dk.Schedule(out), np.empty((3, 4), np.float32)
    s[out].bind(s[out].axes[1], "thread")
    s.cache_read(x, s[out].axes[0], "shared")
    dk.build(s, [x, out], GPU.removesuffix("-emulated"), device=GPU)(noise(3), result)
    assert_same(result, noise(3)[:, None] + np.arange(4, dtype=np.float32))


def test_threads_share_a_reduction_and_report_a_bad_index():
    x, picks, r = dk.placeholder((m,), name="x"), dk.placeholder((n, k), "int64", "picks"), dk.reduce_axis(k)
    sums = dk.compute((n,), lambda i: dk.sum(x[picks[i, r]], r) + 1)
    s = dk.Schedule(sums)
    outer, inner = s[sums].split(r, 64)
    s[sums].reorder(inner, outer)
    s[sums].bind(inner, "thread")
    s[sums].bind(s[sums].axes[0], "block")
    kernel, out = dk.build(s, [x, picks, sums], GPU.removesuffix("-emulated"), device=GPU), np.empty(3, np.float32)
    for length in 0, 5, 200:
        chosen = noise(3, length, dtype=np.uint8).astype(np.int64)
        kernel(noise(20), chosen, out)
        assert_same(out, noise(20)[chosen].sum(1) + 1)
    with pytest.raises(DataError, match=r"the index \[20\] is out of range for x\[20\]"):
        kernel(noise(20), np.full((3, 2), 20), out)


@pytest.mark.parametrize("device", ["cpu", CUDA, "opencl"])
def test_each_mistake_in_building_a_convolution_has_its_own_message(device):
    def refused(kind, message, action):
        with pytest.raises(kind, match=message) as caught:
            action()
        assert "\n  at test_schedules.py, line" in str(caught.value)

    target = device.removesuffix("-emulated")
    data, weights = dk.placeholder((1, 3, 32, 32), name="data"), dk.placeholder((1, 3, 5, 5), name="kernel")
    refused(DynvmError, "dilation.* 0", lambda: dv.conv2d(data, weights, dilation=0))
    conv = dv.conv2d(data, weights)
    out = dv.relu(conv)
    s, args = dk.Schedule(out), [data, weights, out]
    batch, _, rows, columns = s[conv].axes
    if target == "cpu":
        s[conv].parallel(rows)
        s[conv].vectorize(columns)
    else:
        s[conv].bind(rows, "block")
        s[conv].bind(batch, "thread")  # of extent 1
        s[conv].bind(columns, "thread")
    refused(ScheduleError, "the output relu is missing from the arguments", lambda: dk.build(s, args[:2], target))
    if target != "cpu":  # a CPU can run the plain loops
        refused(ScheduleError, "relu is not scheduled for a GPU", lambda: dk.build(s, args, target, device=device))
        s[out].auto()
    kernel, x, w = dk.build(s, args, target, device=device), noise(1, 3, 32, 32), noise(1, 3, 5, 5)
    large, result = np.empty((1, 1, 32, 32), np.float32), np.empty((1, 1, 28, 28), np.float32)
    refused(InputError, "takes 3 arrays, but was given 2(?s:.*)pass data, kernel, relu", lambda: kernel(x, large))
    refused(ShapeError, r"'relu' has shape \[1, 1, 28, 28\], but .* \[1, 1, 32, 32\]", lambda: kernel(x, w, large))
    kernel(x, w, result)
    patches = np.lib.stride_tricks.sliding_window_view(x, (5, 5), axis=(2, 3))
    assert_same(result, np.maximum(np.einsum("nchwij,fcij->nfhw", patches, w), 0))
