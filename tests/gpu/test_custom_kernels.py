"""Any kernel of independent loops, branches and early returns does on a GPU what it does as plain Python."""

import random
import runpy
import textwrap

import numpy as np
import pytest

from tests.custom.running import INTEGERS, machine_of
from tests.support import GPU, assert_same

HEAD = """
from dynvm import lang as dv
from dynvm.script import *

@dv.operator
class Op:
    def shape(self, x):
        return x.shape, (2,)

    def kernel(self, x, out, last):
        n, s, kept = x.size, 1, allocate(x.shape, x.dtype)
        last[0], last[1] = 0, 0
        for i in parallel(n):
            out[i], kept[i] = x[i], i
"""
LEAVES = [
    "for i in parallel(n):\n    out[i] = kept[n - 1 - i] + s",
    "for i in vectorize(n):\n    kept[i] = out[(i + s) % n] * 3 % 17",
    "for i in vectorize(n):\n    s += out[i] % 3",
    "for i in vectorize(n):\n    if kept[i] % 2:\n        last[1] = i",
    "for i in parallel(min(n, s % 200)):\n    out[i] += 1",
    "for i in parallel(n):\n    atomic_add(last, i % 2, kept[i] % 5)",
    "s += atomic_add(last, 0, 2) % 3",
    "last[0] += s % 5\ns += last[0] % 3",
    "if s % 11 == 3:\n    return",
    "assert s > 0",
    "u = last[1]\nlast[1] = s % 9\nfor i in parallel(n):\n    kept[i] += u",
    "for i in parallel(min(n, 5)):\n    row, t = allocate((i + 1,), x.dtype), 0\n    for j in vectorize(i + 1):\n"
    "        row[j] = kept[j]\n    for j in vectorize(i + 1):\n        t = max(t, row[i - j])\n    out[i] = t",
]
HEADS = ["if s % 2:", "if n > 3:", "if last[0] % 3 == 0:", "for turn{} in range(2):", "for turn{} in range(s % 3):"]


def block(rng, depth):
    parts = []
    for _ in range(rng.randint(1, 3) if depth else 4):
        if depth == 2 or rng.random() < 0.65:
            parts.append(rng.choice(LEAVES))
            continue
        head = rng.choice(HEADS).format(depth)
        parts += [head, textwrap.indent(block(rng, depth + 1), "    ")]
        if head.startswith("if") and rng.random() < 0.5:
            parts += ["else:", textwrap.indent(block(rng, depth + 1), "    ")]
    return "\n".join(parts)


@pytest.mark.parametrize("seed", [5, 8, 12])
def test_a_random_kernel(tmp_path, seed):
    body = block(random.Random(seed), 0) + "\nlast[1] += s"
    (tmp_path / "user.py").write_text(HEAD + textwrap.indent(body, " " * 8) + "\n")
    op = runpy.run_path(str(tmp_path / "user.py"))["Op"]()
    for device in "cpu", GPU:
        vm = machine_of(op, INTEGERS, device=device)
        for size in 0, 1, 2, 7, 140:
            x = np.random.default_rng([seed, size]).integers(0, 20, size)
            assert_same(vm(x), op(x))
