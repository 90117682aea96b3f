"""Runs that would take minutes are stopped inside one kernel, so these tests end only if that works."""

import signal
import threading

import numpy as np
import pytest

import dynvm
from dynvm import ort
from tests.support import assert_same, model, noise

# The rows are made as they are summed, so the work is quadratic and the memory linear.
PAIRS = model(
    "g (float[n, 1] a, float[m] b) => (float[n, 1] y) { p = Mul(a, b) s = Sin(p) y = ReduceSum(s, at) }", at=[1]
)
HUGE = {"a": np.ones((1 << 20, 1), np.float32), "b": np.ones(1 << 18, np.float32)}


def assert_works(run):
    a, b = noise(300, 1), noise(40)
    assert_same(run({"a": a, "b": b}), [np.sin(a * b).sum(1, keepdims=True)])


@pytest.fixture(scope="module")
def pairs():
    return dynvm.compile(PAIRS)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_timeout_stops_a_kernel(pairs, threads):
    vm = dynvm.VirtualMachine(pairs, threads=threads)
    with pytest.raises(dynvm.ResourceError, match="took over its timeout"):
        vm.run(HUGE, timeout=0.02)
    assert_works(vm.run)


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_kernel(pairs, threads):
    vm, before = dynvm.VirtualMachine(pairs, threads=threads), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            vm.run(HUGE)
    finally:
        signal.signal(signal.SIGINT, before)
    assert_works(vm.run)


@pytest.mark.parametrize("threads", [1, 3])
def test_terminate_stops_only_the_runs_that_were_given_it(threads):
    session = ort.InferenceSession(PAIRS.SerializeToString(), ort.SessionOptions(intra_op_num_threads=threads))
    options = ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(dynvm.ResourceError, match="`terminate` set"):
        session.run(None, HUGE, options)
    assert_works(lambda feed: session.run(None, feed, ort.RunOptions()))
    options.terminate = False
    assert_works(lambda feed: session.run(None, feed, options))


def test_a_timeout_stops_a_kernel_that_has_no_tasks():
    graph = (
        "g (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[?, 3] y) { y = NonMaxSuppression(boxes, scores, k) }"
    )
    vm = dynvm.VirtualMachine(dynvm.compile(model(graph, k=[1 << 30])))
    apart = np.arange(1 << 21, dtype=np.float32)[None, :, None] * 2 + np.float32([0, 0, 1, 1])
    with pytest.raises(dynvm.ResourceError, match="took over its timeout"):
        vm.run({"boxes": apart, "scores": np.ones((1, 1, 1 << 21), np.float32)}, timeout=0.3)
    assert vm(apart[:, :3], [[[1, 3, 2]]])[:, 2].tolist() == [1, 2, 0]
