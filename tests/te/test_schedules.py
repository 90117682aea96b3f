"""Users' schedules: the loops that they give, the steps that they refuse, and the kernels that they build."""

import runpy
import types
from pathlib import Path

import numpy as np
import pytest

import dynvm
from dynvm import InputError, ScheduleError, ShapeError
from dynvm import kernels as dk
from dynvm import lang as dv
from tests.support import assert_same, launches, noise
from tests.te.random_schedules import check_random_schedule

n, m = dv.dim("n"), dv.dim("m")


@pytest.mark.parametrize("seed", range(36))
def test_random_steps_are_refused_or_keep_the_result(seed):
    assert check_random_schedule(seed)["built"]


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "schedule.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("as NumPy finds") == 6 and "conv2d = allocate([1, 4, 1, 16], float32)" in printed


def test_an_output_cannot_be_inlined_but_its_producer_can():
    x = dk.placeholder((n, 1), name="x")
    first = dv.relu(x)
    second = dv.leaky_relu(first, 0.3)
    s = dk.Schedule(second)
    with pytest.raises(ScheduleError) as caught:
        s[second].compute_inline()
    problem, place, hint = str(caught.value).split("\n")
    assert problem == "cannot inline leaky_relu: it is an output, so all of it must be stored"
    assert place.startswith("  at test_schedules.py, line") and place.endswith("s[second].compute_inline()")
    assert hint == "  hint: its producer, relu, is the one that can be inlined"
    s[first].compute_inline()
    assert dk.lower(s, [x, second]).count("for ") == 1
    kernel, out = dk.build(s, [x, second]), np.empty((7, 1), np.float32)
    kernel(noise(7, 1), out)
    assert_same(out, np.maximum(noise(7, 1), 0))
    assert len(launches(kernel.executable)) == 1


def test_a_stage_at_a_loop_covers_only_what_is_read_there():
    x = dk.placeholder((n + 2,), name="x")
    squares = dk.compute((n + 2,), lambda i: x[i] * x[i], "squares")
    sums = dk.compute((n,), lambda j: squares[j] + squares[j + 2], "sums")
    s = dk.Schedule(sums)
    s[squares].compute_at(s[sums].split(s[sums].axes[0], 8)[0])
    assert dk.lower(s, [x, sums]).split("\n") == [
        "def main(x: float32[n + 2], sums: float32[n]):",
        "    if 0 < n:",
        "        squares = allocate([10], float32)",
        "        for j_outer in range((n + 7) // 8):",
        "            for i in range(min(10, n + 2 - 8 * j_outer)):",
        "                squares[i] = x[8 * j_outer + i] * x[8 * j_outer + i]",
        "            for j_inner in range(min(8, n - 8 * j_outer)):",
        "                sums[8 * j_outer + j_inner] = squares[j_inner] + squares[j_inner + 2]",
    ]


def product():
    p = types.SimpleNamespace(a=dk.placeholder((n, 64), name="a"), b=dk.placeholder((64, m), name="b"))
    p.r = dk.reduce_axis(64)
    p.p = dk.compute((n, 64), lambda u, v: p.a[u, v] + 1, "p")
    p.c = dk.compute((n, m), lambda i, j: dk.sum(p.p[i, p.r] * p.b[p.r, j], p.r) > p.p[i, 0], "c")
    p.out = dk.compute((n, m), lambda y, x: p.c[y, x] * p.p[y, 1], "out")
    p.s = dk.Schedule(p.out)
    p.P, p.C, p.OUT = p.s.stages
    (p.i, p.j), (p.y, p.x), p.args = p.C.axes, p.OUT.axes, [p.a, p.b, p.out]
    return p


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda p: p.C.split(p.i, 0), "cannot split i of c: the factor must be from 1"),
        (lambda p: p.C.split(p.i, n), "as a fixed integer, not n"),
        (lambda p: p.C.split(p.y, 2), "y is a loop of out"),
        (lambda p: p.C.split(0, 2), "expected a loop, not 0"),
        (lambda p: [p.C.split(p.i, 2), p.C.unroll(p.i)], "replaced i: the loops of c are now i_outer, i_inner, j, r"),
        (lambda p: p.C.fuse(p.j, p.i), "directly inside the one before"),
        (lambda p: p.C.fuse(p.j, p.r), "a reduction loop cannot be one loop with"),
        (lambda p: p.C.reorder(p.i, p.i), "i is named twice"),
        (lambda p: p.C.reorder(p.r, p.j), "partial results of float32 in bool"),
        (lambda p: p.C.vectorize(p.i), "the vectorized loop i would have j inside it"),
        (lambda p: [p.OUT.vectorize(p.x), p.OUT.reorder(p.x, p.y)], "would have y inside it"),
        (lambda p: [p.OUT.vectorize(p.x), p.OUT.split(p.x, 4)], "x is already vectorized"),
        (lambda p: p.C.unroll(p.j), "needs a fixed extent, but j runs m times"),
        (lambda p: p.C.unroll(p.C.split(p.j, 300)[1]), "300 copies"),
        (lambda p: p.C.parallel(p.r), "r is a reduction loop"),
        (lambda p: [p.C.parallel(p.i), p.C.parallel(p.j)], "i and j cannot both be parallel"),
        (lambda p: [p.C.parallel(p.i), p.C.bind(p.j, "block")], "one kernel cannot be for both targets"),
        (lambda p: p.C.bind(p.i, "threadIdx.x"), "'block' or 'thread', not 'threadIdx.x'"),
        (lambda p: p.C.bind(p.i, "thread"), "a fixed number of threads, up to 1024, but c would need n"),
        (lambda p: p.C.bind(p.C.split(p.r, 5)[1], "thread"), "a multiple of 32 threads"),
        (lambda p: p.P.compute_at(p.i), "out reads p outside the loop i of c"),
        (lambda p: p.C.compute_at(p.P.axes[0]), "nothing inside the loop u of p reads c"),
        (lambda p: p.C.compute_at(p.y, "shared"), r"\[1, m\] elements of c at the loop y may not fit"),
        (lambda p: p.C.compute_at(p.y, "global"), "the memories are 'local' and 'shared'"),
        (lambda p: p.OUT.compute_at(p.i), "it is an output"),
        (lambda p: [p.C.compute_at(p.y), p.OUT.split(p.y, 2)], "c is computed at y"),
        (lambda p: [p.C.compute_at(p.x), p.OUT.vectorize(p.x)], "c would be computed inside the vectorized loop x"),
        (lambda p: [p.C.compute_at(p.x), p.C.bind(p.i, "block")], "c is computed inside out"),
        (lambda p: [p.C.compute_inline(), p.C.split(p.i, 2)], "c is inlined"),
        (lambda p: [p.C.split(p.i, 2), p.C.compute_inline()], "it has been scheduled"),
        (lambda p: [p.C.auto(), p.C.split(p.i, 2)], "c has the default schedule"),
        (lambda p: [p.C.split(p.r, 2), p.s.cache_write(p.c, p.j)], "must be left as they began"),
        (lambda p: p.s.cache_read(p.a, p.i), "nothing inside the loop i of c reads a"),
        (lambda p: p.s[p.a], "a is an input"),
        (lambda p: p.s[dv.exp(p.a)], "this exp is no part of the schedule for out"),
        (lambda p: dk.lower(p.s, [p.a, p.out]), "the placeholder b is missing"),
        (lambda p: dk.lower(p.s, [*p.args, p.a]), "a is in the arguments twice"),
        (lambda p: [p.C.compute_inline(), dk.lower(p.s, [*p.args, p.c])], "c is inlined, so it is never stored"),
        (lambda p: [p.C.bind(p.i, "block"), dk.build(p.s, p.args)], "the loop i of c is bound to blocks, which needs"),
        (lambda p: [p.P.parallel(p.P.axes[0]), dk.build(p.s, p.args, "cuda")], "parallel, which needs a CPU"),
        (lambda p: dk.build(dk.Schedule(z := dk.compute((n,), abs)), [z]), "the dim n cannot be told from"),
    ],
)
def test_an_illegal_step_gives_its_reason_and_its_line(steps, reason):
    with pytest.raises(ScheduleError, match=reason) as caught:
        steps(product())
    assert "\n  at test_schedules.py, line" in str(caught.value)


def test_the_lanes_of_a_reduction_cannot_store_even_one_element():
    y = dk.placeholder((1, n)) @ dk.placeholder((n, 1))
    stage = dk.Schedule(y)[y]
    stage.reorder(*stage.reduce_axes, stage.axes[1])
    with pytest.raises(ScheduleError, match="the vectorized loop r would have i1 inside it"):
        stage.vectorize(stage.reduce_axes[0])


def test_a_kernel_checks_its_sizes_and_can_be_saved(tmp_path):
    few = dv.dim("few", min=1, max=8)
    x, y = dk.placeholder((2 * few,), name="x"), dk.placeholder((few,), name="y")
    pairs = dk.compute((few,), lambda i: x[2 * i] + x[2 * i + 1], "pairs")
    out = pairs * y
    s = dk.Schedule(out)
    s[out].auto()
    kernel, results = dk.build(s, [out, x, y, pairs]), np.zeros((2, 2), np.float32)
    kernel(results[:, 0], [1, 2, 3, 4], [2, 3], results[:, 1])
    assert results.tolist() == [[6, 3], [21, 7]]
    with pytest.raises(ShapeError, match=r"input 'x' has shape \[3\], but must have \[2 \* few\], which is \[4\]"):
        kernel(results[0], [1, 2, 3], [2, 3], results[1])
    with pytest.raises(ShapeError, match="the inputs make few 9, but it must be from 1 to 8"):
        kernel(results[0], noise(18), noise(9), results[1])
    with pytest.raises(InputError, match="output 'pairs' is float32, but the array for it is float64"):
        kernel(results[0], noise(4), noise(2), np.zeros(2))
    kernel.executable.save(tmp_path / "pairs.dvm")
    loaded = dynvm.VirtualMachine(dynvm.load(tmp_path / "pairs.dvm"))
    assert [each.tolist() for each in loaded([1, 2], [5])] == [[15], [3]]
