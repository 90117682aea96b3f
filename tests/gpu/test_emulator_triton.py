"""PTX that Triton wrote gives NumPy's results on the emulator, which so cannot merely share our own mistakes."""

import functools
import os
import re

import numpy as np
import pytest

from tests.gpu.emulated import Device, to_bfloat16, widened

if not os.environ.get("DYNVM_TEST_LONG"):
    pytest.skip("run `make test-triton`", allow_module_level=True)

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


@pytest.fixture(autouse=True)
def private_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@triton.jit
def product(a, b, c, m, n, k, TILE: tl.constexpr, STEP: tl.constexpr, TRANSPOSED: tl.constexpr):
    across = tl.cdiv(n, TILE)
    rows = tl.program_id(0) // across * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, k, STEP):
        depths = start + tl.arange(0, STEP)
        left = tl.load(a + rows * k + depths[None, :], (rows < m) & (depths[None, :] < k), 0)
        places = columns * k + depths[:, None] if TRANSPOSED else depths[:, None] * n + columns
        right = tl.load(b + places, (columns < n) & (depths[:, None] < k), 0)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def attention(q, k, v, out, length, TILE: tl.constexpr, WIDTH: tl.constexpr):
    rows, features = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + rows * WIDTH + features)
    top, weight = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, length, TILE):
        places = (start + tl.arange(0, TILE)[:, None]) * WIDTH + features
        scores = tl.dot(queries, tl.trans(tl.load(k + places)))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(shares.to(queries.dtype), tl.load(v + places), total * fading[:, None])
        top, weight = new_top, weight * fading + tl.sum(shares, 1)
    tl.store(out + rows * WIDTH + features, (total / weight[:, None]).to(queries.dtype))


def compiled(function, types, constants, warps, unaligned=()):
    """The PTX for `sm_80`, and a function that runs it on arrays and integers and gives the arrays."""
    names = function.arg_names
    signature = dict(zip(names, types)) | dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types)) if names[i] not in unaligned}
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": warps, "num_stages": 3})
    ptx, metadata = kernel.asm["ptx"], kernel.metadata
    run = functools.partial(Device().run, ptx, threads=32 * warps, name=metadata.name, shared=metadata.shared)
    scratch = 0, 0  # two pointers that Triton adds, and that these kernels do not use
    return ptx, lambda *arguments, blocks: run(*arguments, *scratch, blocks=blocks)


def sample(kind, *shape):
    """An array as it is stored, and its exact values."""
    random = np.random.default_rng(shape)
    if kind == "i8":
        stored = random.integers(-128, 128, shape, np.int8)
        return stored, stored.astype(np.int64)
    values = random.standard_normal(shape)
    stored = to_bfloat16(values) if kind == "bf16" else values.astype(np.float16)
    return stored, widened(stored)


@pytest.mark.parametrize("tile, step, warps, transposed", [(32, 32, 2, False), (64, 64, 4, True), (16, 32, 1, True)])
@pytest.mark.parametrize("kind", ["fp16", "bf16", "i8"])
def test_a_product(kind, tile, step, warps, transposed):
    types = [f"*{kind}", f"*{kind}", "*i32" if kind == "i8" else "*fp32", "i32", "i32", "i32"]
    constants = {"TILE": tile, "STEP": step, "TRANSPOSED": transposed}
    ptx, run = compiled(product, types, constants, warps, unaligned=["m"])
    assert all(re.search(rf"\b{each}\b", ptx) for each in ("mma.sync", "ldmatrix", "cp.async"))
    for m, n, k in (1, 16, 16), (70, 80, 272):
        (a, left), (b, right) = sample(kind, m, k), sample(kind, k, n)
        c = np.zeros((m, n), np.int32 if kind == "i8" else np.float32)
        got = run(a, b.T.copy() if transposed else b, c, m, n, k, blocks=-(-m // tile) * -(-n // tile))[2]
        np.testing.assert_allclose(got, left @ right, rtol=0, atol=0 if kind == "i8" else 1e-4)


@pytest.mark.parametrize("kind, tolerance", [("fp16", 2e-3), ("bf16", 2e-2)])
def test_attention_which_feeds_one_product_to_the_next(kind, tolerance):
    ptx, run = compiled(attention, [f"*{kind}"] * 4 + ["i32"], {"TILE": 32, "WIDTH": 32}, warps=2)
    assert "16x2.f32" in ptx and "ex2.approx" in ptx
    stored, (q, k, v) = sample(kind, 3, 96, 32)
    got = run(*stored, np.zeros_like(stored[0]), 96, blocks=3)[3]
    shares = np.exp2(q @ k.T)
    np.testing.assert_allclose(widened(got), shares @ v / shares.sum(1, keepdims=True), rtol=0, atol=tolerance)
