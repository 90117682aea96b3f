"""One definition of an operator gives one answer, and the same errors, on the CPU and on a GPU."""

import re

import numpy as np
import pytest

from dynvm import DataError, UnsupportedError, VirtualMachine
from dynvm import lang as dv
from dynvm.bytecode.executable import program_of
from dynvm.script import allocate, atomic_add, ballot, barrier, bind, parallel, popcount, shared, shuffle
from tests.custom.operators import CASES, Head, Histogram, Pick, Repeat, Shift, Zeros
from tests.custom.running import INTEGERS, MATRIX, VECTOR, agrees, executable_of, machine_of
from tests.support import GPU, assert_same, launches, noise

everywhere = pytest.mark.parametrize("device", ["cpu", GPU])


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_numpys_answer(name, device):
    op, expected, feeds = CASES[name]
    agrees(op, expected, *feeds, device=device, plain=device == "cpu")


@everywhere
@pytest.mark.parametrize("name", ["Softmax", "ReverseTiles"])
def test_leaving_out_the_checks_changes_no_answer(name, device):
    op, expected, feeds = CASES[name]
    agrees(op, expected, *feeds, device=device, checked=False, plain=False)


def test_parallel_loops_go_to_blocks_and_threads():
    def sources(name, kind):
        executable = executable_of(CASES[name][0], kind, device=GPU)
        return launches(executable), "\n".join(kernel.loops for kernel in program_of(executable).kernels)

    titles, text = sources("Flip", MATRIX)
    assert len(titles) == 1 and len(re.findall(r"^\s*for ", text, re.M)) == 2  # a thread for each element
    titles, text = sources("Softmax", MATRIX)
    assert len(titles) == 1 and "shuffle" in text  # a block for each row
    titles, text = sources("Repeat", INTEGERS)
    assert titles == ["repeat_shape", "repeat", "repeat", "repeat"] and "shuffle" in text


@everywhere
@pytest.mark.parametrize(
    ("op", "index", "line"),
    [
        (Shift(read=1), 5, r"kept\[i \+ self.scratch\] = x"),
        (Shift(scratch=-1), -1, r"kept\[i \+ self.scratch\] = x"),
        (Shift(write=1), 5, r"out\[i \+ self.write\] = kept"),
    ],
    ids=["read", "scratch", "write"],
)
def test_a_checked_access_names_the_index_the_size_and_the_line(op, index, line, device):
    vm = machine_of(op, VECTOR, device=device)
    message = rf"(?s)^index {index} is out of range for axis 0 of size 5\n  at .*\n  in operators.py, line \d+: {line}"
    with pytest.raises(DataError, match=message):
        vm(noise(5))
    assert vm(noise(0)).size == 0


@everywhere
def test_a_formula_is_always_checked(device):
    vm = machine_of(lambda x, at: Pick()(x * 2, at).sum(), VECTOR, INTEGERS, device=device)
    assert vm([1, 2, 3], [2, 0]) == 8
    for wrong in -1, 3, 1 << 40:
        with pytest.raises(DataError, match=rf"(?s)index {wrong} is out .* size 3.*: return x\[at\[index\]\]"):
            vm([1, 2, 3], [0, wrong])


@everywhere
def test_a_count_must_lie_within_its_bound(device):
    vm = machine_of(lambda x, n: Head()(x, n) + 1, VECTOR, INTEGERS, device=device)
    assert_same(vm([1, 2, 3], [2]), np.float32([2, 3]))
    for wrong in -1, 4:
        with pytest.raises(DataError, match=rf"(?s)count of {wrong}, .* bound of 3.*: return length\[0\]"):
            vm([1, 2, 3], [wrong])


@everywhere
def test_a_scan_is_checked(device):
    vm = machine_of(Zeros(), INTEGERS, device=device)
    assert_same(vm([1, 3]), np.zeros(3, np.int64))
    with pytest.raises(DataError, match=r"(?s)gives a size of -3 for axis 0.*: return \(lengths\["):
        vm([1, -3])
    with pytest.raises(DataError, match=r"(?s)index 9 is out of range for axis 0 of size 2.*: return \(lengths\["):
        vm([9, 3])


@everywhere
def test_nothing_runs_past_a_failed_assertion(device):
    with pytest.raises(DataError, match=r"(?s)there is no bin 1000000000.*: assert 0 <= x"):
        machine_of(Histogram(4), INTEGERS, device=device)([1, 10**9, 2])


@dv.operator
class WarpFacts:
    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        for row in bind("block", x.shape[0]):
            tile = shared((32,), x.dtype)
            for t in bind("thread", 32):
                tile[t] = x[row, t]
                barrier()
                out[row, t] = shuffle(tile[31 - t], t ^ 1) + popcount(ballot(x[row, t] > 0))


def test_threads_can_work_together_only_on_a_gpu():
    x, kind = noise(3, 32), dv.float32[None, 32]
    expected = x[:, ::-1][:, np.arange(32) ^ 1] + (x > 0).sum(1, keepdims=True).astype(np.float32)
    assert_same(machine_of(WarpFacts(), kind, device=GPU)(x), expected)
    assert_same(machine_of(lambda: WarpFacts()(x), device=GPU)(), expected)  # which the host cannot fold
    with pytest.raises(UnsupportedError, match=r"(?s)`barrier` needs a GPU, but the target is the CPU.*: barrier\(\)"):
        machine_of(WarpFacts(), kind)
    with pytest.raises(UnsupportedError, match="`barrier` needs a GPU, and cannot run as plain Python"):
        WarpFacts()(x)


@dv.operator
class CountOnes:
    def shape(self, x):
        return (x.shape[0],)

    def kernel(self, x, out):
        for i in parallel(x.shape[0]):
            bins = allocate((2,), x.dtype)
            bins[0], bins[1] = 0, 0
            for j in range(x.shape[1]):
                atomic_add(bins, x[i, j] % 2, 1)
            out[i] = bins[1]


@pytest.mark.parametrize("device", [GPU, "opencl"])
def test_an_iteration_may_update_its_own_scratch_atomically(device):
    executable = executable_of(CountOnes(), dv.int64[None, None], device=device)
    assert not any(b".local" in kernel.machine_code for kernel in program_of(executable).kernels)
    x = np.random.default_rng(0).integers(0, 9, (300, 7))
    assert_same(VirtualMachine(executable, device=device)(x), (x % 2).sum(1))


def test_scratch_on_a_gpu_is_sized_by_sizes():
    @dv.operator
    class Greedy:
        def shape(self, x):
            return x.shape

        def kernel(self, x, out):
            for i in parallel(x.size):
                room = allocate((x[i] + 1,), x.dtype)
                room[x[i]] = i
                out[i] = room[x[i]]

    assert_same(machine_of(Greedy(), INTEGERS)([5, 0]), np.arange(2))
    with pytest.raises(UnsupportedError, match=r"(?s)scratch cannot depend on data.*: room = allocate"):
        machine_of(Greedy(), INTEGERS, device=GPU)


@everywhere
def test_operators_work_inside_loops_and_branches(device):
    def function(counts):
        def step(_, state):
            return dv.cond(state.size < 30, lambda: Repeat()(state)[0] % 4, lambda: state[:5])

        return dv.for_loop(4, step, counts)

    expected = counts = np.array([3, 2, 3, 3, 1, 3, 3])
    for _ in range(4):
        expected = np.repeat(np.arange(len(expected)), expected) % 4 if expected.size < 30 else expected[:5]
    assert_same(machine_of(function, INTEGERS, device=device)(counts), expected)
