"""Pipelines with their NumPy results, and random steps to schedule them. The data are small integers, so exact."""

import collections
import contextlib
import random

import numpy as np

from dynvm import ScheduleError
from dynvm import kernels as dk
from dynvm import lang as dv


def windows(x, size, axis):
    if x.shape[axis] < size:
        return np.zeros([0 if at == axis else n for at, n in enumerate(x.shape)] + [size], x.dtype)
    return np.lib.stride_tricks.sliding_window_view(x, size, axis)


def product(n, m, k):
    a, b, r = dk.placeholder((n, k), name="a"), dk.placeholder((k, m), name="b"), dk.reduce_axis(k)
    doubled = dk.compute((n, k), lambda i, j: a[i, j] * 2 + j, "doubled")
    c = dk.compute((n, m), lambda i, j: dk.sum(doubled[i, r] * b[r, j], r) + i, "c")
    out = dv.relu(c)
    return [a, b], [out], lambda a, b: [np.maximum((a * 2 + np.arange(len(b))) @ b + np.arange(len(a))[:, None], 0)]


def blur(n, m, k):
    x, r = dk.placeholder((n + 2, m + 2), "int32", "x"), dk.reduce_axis(3)
    squares = dk.compute(x.shape, lambda i, j: x[i, j] * x[i, j], "squares")
    across = dk.compute((n + 2, m), lambda i, j: squares[i, j] + 2 * squares[i, j + 1] - squares[i, j + 2], "across")
    down = dk.compute((n, m), lambda i, j: dk.max(across[i + r, j], r) - squares[i + 1, j + 1], "down")

    def expected(x):
        s = x * x
        return [windows(s[:, :-2] + 2 * s[:, 1:-1] - s[:, 2:], 3, 0).max(-1) - s[1:-1, 1:-1]]

    return [x], [down], expected


def edges(n, m, k):
    """Reads that are clamped, padded, reversed, strided and wrapped."""
    x = dk.placeholder((n, m), name="x")
    p = dk.compute((n, m), lambda i, j: x[i, j] + i - j, "p")
    q = dk.compute((n, m), lambda i, j: p[dk.maximum(i - 1, 0), j] + p[dk.minimum(i + 1, n - 1), m - 1 - j], "q")
    t = dk.compute((n, m + 2), lambda i, j: dk.if_then_else((j >= 1) & (j <= m), q[i, j - 1], -1), "t")
    out = dk.compute((m // 2 + 1, 2 * n), lambda j, i: t[i // 2, 2 * j] - t[i // 2, j % 2], "out")

    def expected(x):
        i, j = map(np.arange, x.shape)
        p = x + i[:, None] - j
        q = p[np.maximum(i - 1, 0)] + p[np.minimum(i + 1, len(x) - 1), ::-1]
        t, half = np.pad(q, ((0, 0), (1, 1)), constant_values=-1).repeat(2, 0), np.arange(len(j) // 2 + 1)
        return [(t[:, 2 * half] - t[:, half % 2]).T]

    return [x], [out], expected


def convolution(n, m, k):
    x, w = dk.placeholder((1, 2, n + 1, m + 1), name="x"), dk.placeholder((3, 2, 3, 2), name="w")
    bias = np.arange(3, dtype=np.float32)
    out = dv.relu(dv.conv2d(-x, w, bias, stride=(1, 2), padding=1))

    def expected(x, w):
        patches = windows(windows(np.pad(-x, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3, 2), 2, 3)[:, :, :, ::2]
        return [np.maximum(np.einsum("nchwij,fcij->nfhw", patches, w) + bias[:, None, None], 0)]

    return [x, w], [out], expected


def statistics(n, m, k):
    """Two outputs, a reduction of a reduction, one that is not a stage's own, and one of varying length."""
    x = dk.placeholder((n, m, k), "int64", "x")
    r, t = dk.reduce_axis(m), dk.reduce_axis(k, name="t")
    shifted = dk.compute((n, m, k), lambda i, j, c: x[i, j, c] - dk.sum(x[i, j, t], t), "shifted")
    running = dk.compute((n, m), lambda i, j: dk.sum(shifted[i, u := dk.reduce_axis(j + 1), t], [u, t]), "running")
    rows = dk.compute((n,), lambda i: dk.sum(running[i, r], r).astype("float32") * 2, "rows")
    whole = dk.compute((), lambda: dk.sum(rows[u := dk.reduce_axis(n)], u), "whole")

    def expected(x):
        rows = (x - x.sum(-1, keepdims=True)).sum(-1).cumsum(1).sum(1) * 2
        return [rows, rows.sum()]

    return [x], [rows, whole], expected


def lookup(n, m, k):
    x, picks = dk.placeholder((n + 1, m), name="x"), dk.placeholder((k,), "int64", "picks")
    table, r = x * 3, dk.reduce_axis(k)
    rows = dk.compute((k,), lambda i: abs(picks[i]) % (n + 1), "rows")
    picked = dk.compute((k, m), lambda i, j: table[rows[i], j] + table[0, j], "picked")
    out = dk.compute((m,), lambda j: dk.sum(picked[r, j] * (picks[r] > 0), r), "out")
    return [x, picks], [out], lambda x, picks: [((x[abs(picks) % len(x)] + x[0]) * 3).T @ (picks > 0)]


PIPELINES = [product, blur, edges, convolution, statistics, lookup]
_SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 13, 17]


def _step(s, rng, on_gpu):
    """Take one step, which need make no sense."""
    stage, other = rng.choice(s.stages), rng.choice(s.stages)
    stage = s.stages[-1] if rng.random() < 0.3 else stage
    later = rng.choice(s.stages[s.stages.index(stage) :][1:] or [stage])
    loops = stage.loops or other.loops or [None]
    loop, at = rng.choice(loops), rng.randrange(len(loops))
    memory = rng.choice(["local", "shared", "shared"]) if on_gpu else "local"
    steps = {
        "split": (6, lambda: stage.split(loop, rng.choice([0, 1, 2, 2, 3, 4, 4, 5, 8, 32]))),
        "parts": (1, lambda: stage.split(loop, parts=rng.choice([0, 1, 2, 3]))),
        "fuse": (3, lambda: stage.fuse(*loops[at : at + rng.choice([2, 2, 3])])),
        "reorder": (4, lambda: stage.reorder(*rng.sample(list(loops), rng.randint(1, len(loops))))),
        "vectorize": (2, lambda: stage.vectorize(rng.choice([loop, loops[-1]]))),
        "unroll": (1, lambda: stage.unroll(loop)),
        "parallel": (0 if on_gpu else 2, lambda: stage.parallel(loop)),
        "block": (2 * on_gpu, lambda: stage.bind(loop, "block")),
        "thread": (3 * on_gpu, lambda: stage.bind(loop, "thread")),
        "threads": (3 * on_gpu, lambda: stage.bind(stage.split(loop, rng.choice([2, 3, 4, 32]))[1], "thread")),
        "inline": (1, stage.compute_inline),
        "compute_at": (8, lambda: stage.compute_at(rng.choice(later.loops or loops), memory)),
        "cache_read": (3, lambda: s.cache_read(rng.choice([*s._plan.stages]), loop, memory)),
        "cache_write": (1, lambda: s.cache_write(stage, loop, memory)),
        "auto": (0.2, stage.auto),
    }
    (name,) = rng.choices(list(steps), [weight for weight, _ in steps.values()])
    try:
        steps[name][1]()
    except ScheduleError as refusal:
        assert ": " in str(refusal) and "random_schedules.py, line" in str(refusal)
        return "refused"
    return name


def _tile(s, rng, on_gpu):
    """Begin as a person would, since chance alone seldom nests stages deeply or puts barriers inside threads."""
    last = s.stages[-1]
    tiles = [last.split(axis, rng.choice([2, 3, 4])) for axis in last.axes[-2:]]
    last.reorder(*(loop for level in zip(*tiles) for loop in level))
    for outer, inner in tiles * on_gpu:
        for loop, to in (outer, "block"), (inner, "thread"):
            if rng.random() < 0.8:
                last.bind(loop, to)
    for stage in s.stages[-2::-1]:
        for _ in range(6):
            loops = [loop for host in s.stages[s.stages.index(stage) + 1 :] for loop in host.loops] or [None]
            with contextlib.suppress(ScheduleError):
                stage.compute_at(rng.choice(loops), rng.choice(["local", "shared"][: 1 + on_gpu]))
                break


def _finish_for_gpu(s):
    """Bind something in each stage that has to have a bound loop."""
    for stage in s.stages[::-1]:
        for to in "block", "thread":
            for loop in stage.loops[::-1] if to == "thread" else stage.loops:
                placed = s._plan.placed.get(stage)
                if placed and not any(axis.kind in ("block", "thread") for axis in placed.nest.axes):
                    with contextlib.suppress(ScheduleError):
                        stage.bind(loop, to)


def check_random_schedule(seed, device="cpu"):
    """Schedule a pipeline at random and run it at several sizes. Count what became of the steps."""
    rng, on_gpu = random.Random(seed), device != "cpu"
    fixed = [rng.choice(_SIZES[rng.random() < 0.9 :]) if rng.random() < 0.4 + 0.3 * on_gpu else None for _ in "nmk"]
    dims = [dv.dim(name, max=rng.choice([None, 17])) if n is None else n for name, n in zip("nmk", fixed)]
    pipeline = PIPELINES[seed % len(PIPELINES)]
    inputs, outputs, expected = pipeline(*dims)
    s = dk.Schedule(outputs)
    if rng.random() < 0.5 + 0.3 * on_gpu:
        _tile(s, rng, on_gpu)
    counts = collections.Counter(_step(s, rng, on_gpu) for _ in range(rng.randint(3, 30)))
    if on_gpu:
        _finish_for_gpu(s)
    text = dk.lower(s, inputs + outputs)
    counts.update(["barriers"] * ("barrier()" in text))
    try:
        kernel = dk.build(s, inputs + outputs, device.removesuffix("-emulated"), device=device, threads=2)
    except ScheduleError as refusal:
        assert on_gpu, refusal
        return counts + collections.Counter(["not built"])
    for _ in range(5):
        sizes = [rng.choice(_SIZES) if n is None else n for n in fixed]
        data = np.random.default_rng(seed)
        arrays = [data.integers(-4, 5, x.shape).astype(x.dtype) for x in pipeline(*sizes)[0]]
        wanted = expected(*arrays)
        results = [np.full(np.shape(each), 99, y.dtype) for each, y in zip(wanted, outputs)]
        kernel(*arrays, *results)
        for result, each in zip(results, wanted):
            np.testing.assert_array_equal(result, each, f"seed {seed}, sizes {sizes}\n{text}")
    return counts + collections.Counter(["built"])
