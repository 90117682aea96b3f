"""Attention on CUDA: where it is found, and that its kernels give what the unfused graph gives."""

import functools

import ml_dtypes
import numpy as np
import pytest

import dynvm
from benchmarks import gpu_models
from dynvm.bytecode.executable import program_of
from dynvm.compiler import pipeline
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.gpu.cuda.assembler import assemble
from dynvm.ir.graph import Fused
from dynvm.targets.cuda.target import CudaTarget
from dynvm.targets.opencl.target import OpenCLTarget
from tests.gpu.foreign import Foreign
from tests.support import CUDA, assert_same, model, noise, oracle

# As PyTorch exports it: q and k are scaled first, and two heads share their keys through an Expand.
GROUPED = """g (float[b, s, 4, 12] q, float[b, 2, 1, t, 12] k, float[b, 2, 1, t, 5] v, float[?, 1, ?, ?] mask)
    => (float[b, s, 4, 5] y)
    <float root = {0.5}, int64[5] twice = {1, 1, 2, 1, 1}, int64[1] four = {4}> {
    batch = Shape<end = 1>(k) k_rest = Shape<start = 3>(k) v_rest = Shape<start = 3>(v)
    k_shape = Concat<axis = 0>(batch, four, k_rest) v_shape = Concat<axis = 0>(batch, four, v_rest)
    k2 = Expand(k, twice) keys = Reshape<allowzero = 1>(k2, k_shape)
    v2 = Expand(v, twice) values = Reshape<allowzero = 1>(v2, v_shape)
    qt = Transpose<perm = [0, 2, 1, 3]>(q) kt = Transpose<perm = [0, 1, 3, 2]>(keys)
    qs = Mul(qt, root) ks = Mul(kt, root) raw = MatMul(qs, ks) scores = Add(raw, mask) p = Softmax(scores)
    mixed = MatMul(p, values) y = Transpose<perm = [0, 2, 1, 3]>(mixed) }"""
HALF = """g (float16[2, s, 56] q, float16[2, t, 56] k, float16[2, t, 56] v, float16[s, t] mask)
    => (float16[2, s, 56] y) {
    kt = Transpose<perm = [0, 2, 1]>(k) raw = MatMul(q, kt) scaled = Div(raw, five) scores = Add(scaled, mask)
    p = Softmax(scores) nan = IsNaN(p) kept = Where(nan, zero, p) y = MatMul(kept, v) }"""
# Queries and keys: none of either, one query with three chunks, several with one, and more than a tile of each.
SIZES = (0, 3), (1, 0), (5, 0), (1, 1), (1, 70), (6, 300), (2, 3), (67, 75), (17, 128)


def titles(proto, target=None):
    """Those of the operators that get kernels, without compiling any."""
    function = pipeline.optimise(import_onnx(proto), pipeline.passes(target or CudaTarget()))
    fused = (node.blocks[0].nodes for node in function.body.nodes if isinstance(node.op, Fused))
    return ["+".join(node.op.title for node in nodes if node.inputs) for nodes in fused]


def only_attention(proto, on_tensor_cores):
    executable = dynvm.compile(proto, target="cuda")
    kernels = program_of(executable).kernels
    assert all(kernel.title.endswith(("attend_chunks", "tiled_attention")) for kernel in kernels)
    assert (b"mma.sync" in kernels[-1].machine_code) == on_tensor_cores
    assert not any(assemble(kernel.machine_code, "sm_90").spill_bytes for kernel in kernels)
    return dynvm.VirtualMachine(executable, device=CUDA)


def attended(scores, v):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return weights / weights.sum(-1, keepdims=True) @ v


@functools.cache
def grouped():
    return only_attention(model(GROUPED), False)


def grouped_feed(rows, keys, mask=None):
    mask = noise(2, 1, rows, keys) if mask is None else mask
    return {"q": noise(2, rows, 4, 12), "k": noise(2, 2, 1, keys, 12), "v": noise(2, 2, 1, keys, 5), "mask": mask}


def grouped_by_numpy(q, k, v, mask):
    keys, values = (np.repeat(x[:, :, 0], 2, 1).astype(np.float64) for x in (k, v))
    return attended(q.swapaxes(1, 2) @ keys.swapaxes(2, 3) / 4 + mask, values).swapaxes(1, 2).astype(np.float32)


@pytest.mark.parametrize(("rows", "keys"), SIZES)
def test_float32_at_every_size(rows, keys):
    for mask in None, noise(1, 1, 1, keys), noise(2, 1, rows, 1):
        feed = grouped_feed(rows, keys, mask)
        assert_same(grouped().run(feed), [grouped_by_numpy(**feed)])


@pytest.mark.parametrize("rows", [5, 20], ids=["split", "tiled"])
def test_hidden_rows_and_nan_reach_what_they_do_unfused(rows):
    feed = grouped_feed(rows, 100)
    feed["mask"][:, :, 0] = -np.inf  # NaN
    feed["mask"][:, :, 1] = np.finfo(np.float32).min  # the mean of the values
    feed["mask"][:, :, 2, :70] = -np.inf
    feed["mask"][:, :, 3, 40] = np.inf
    feed["q"][0, 4, 1, 7] = feed["k"][1, 0, 0, 99, 0] = feed["v"][0, 1, 0, 3, 2] = np.nan
    (expected,) = oracle(model(GROUPED))(feed)
    assert np.isfinite(expected[0, 1:3, :2]).all()
    assert_same(grouped().run(feed), [expected])


@pytest.mark.parametrize(("rows", "keys"), [(1, 66_000), (17, 6001)], ids=["split", "tiled"])
def test_sums_over_many_keys_do_not_drift(rows, keys):
    feed = {name: x[:1] for name, x in grouped_feed(rows, keys, np.zeros((1, 1, 1, keys), np.float32)).items()}
    feed["q"][:], feed["v"][:], feed["v"][..., : keys // 2, 1] = 0, 0.1, 0.7
    feed["mask"][..., [keys // 3, -2]] = 2, 3  # the peak rises in later blocks
    np.testing.assert_allclose(grouped().run(feed)[0], grouped_by_numpy(**feed), rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 20])
def test_inputs_need_not_be_aligned(rows):
    feed = grouped_feed(rows, 40)
    (y,) = grouped().run({name: Foreign(x) for name, x in feed.items()})
    assert_same(y.numpy(), grouped_by_numpy(**feed))


def test_float16_keeps_its_scores_in_float32():
    vm = only_attention(model(HALF, five=np.float16(5), zero=np.float16(0)), True)
    for rows, keys in SIZES:
        shapes = (2, rows, 56), (2, keys, 56), (2, keys, 56), (rows, keys)
        q, k, v, mask = (noise(*shape, dtype=np.float16, seed=n) for n, shape in enumerate(shapes))
        q[:, :1], k[..., 0] = -200 * np.eye(1, 56), 1  # the first query's scores are all -40
        mask[:1], mask[1:2] = -65504, -np.inf
        scores = q.astype(np.float64) @ k.swapaxes(1, 2) / 5 + mask
        assert_same(vm(q, k, v, mask), np.nan_to_num(attended(scores, v)).astype(np.float16), 2e-3)
    report = dynvm.profile(vm, {"q": q, "k": k, "v": v, "mask": mask})
    costs = [kernel.costs for kernel in report.kernels if kernel.costs]  # which only the emulator counts
    assert CUDA == "cuda" or [each.bank_conflicts for each in costs] == [0]


def test_the_attention_operator_in_bfloat16():
    graph = """g (bfloat16[1, 20, 40] q, bfloat16[1, t, 20] k, bfloat16[1, t, 20] v) => (bfloat16[1, 20, 40] y) {
        y = Attention<q_num_heads = 2, kv_num_heads = 1, softcap = 3.0>(q, k, v) }"""
    q, k, v = (noise(1, *shape).astype(ml_dtypes.bfloat16) for shape in ((20, 40), (70, 20), (70, 20)))
    y = dynvm.VirtualMachine(dynvm.compile(model(graph, 23), target="cuda"), device=CUDA)(q, k, v)
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    heads = (attended(3 * np.tanh(part @ k.swapaxes(1, 2) / 20**0.5 / 3), v) for part in np.split(q, 2, -1))
    assert_same(y.astype(np.float32), np.concatenate(list(heads), -1), 1e-2)


def plain(depth, between="scores = Identity(raw)"):
    return model(f"""g (float[2, s, {depth}] q, float[2, {depth}, t] k, float[2, t, 8] v) => (float[2, s, 8] y) {{
        raw = MatMul(q, k) {between} p = Softmax(scores) y = MatMul(p, v) }}""")


def test_a_rounding_that_is_asked_for_is_made_in_the_kernel():
    vm = only_attention(plain(8, "half = Cast<to = 10>(raw) scores = Cast<to = 1>(half)"), False)
    q, k, v = np.ones((2, 20, 8), np.float32), 256 + np.round(noise(2, 8, 30) * 4) / 16, noise(2, 30, 8)
    assert_same(vm(q, k, v), attended((q @ k).astype(np.float16).astype(np.float32), v))


def test_it_is_found_however_it_is_spelled():
    by_head = """g (float16[b, s, 32] q, float16[b, t, 32] k, float16[b, t, 32] v, bool[s, t] mask)
        => (float16[b, s, 32] y) {
        y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q, k, v, mask) }"""
    microsoft = model(
        """g (float[b, s, 32] q, float[b, t, 32] k, float[b, t, 32] v) => (float[b, s, 32] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v) }"""
    )
    microsoft.opset_import.add(domain="com.microsoft", version=1)
    for proto in model(by_head, 23), microsoft, plain(128), gpu_models.CASES["transformer"].model():
        found = titles(proto)
        assert sum(title.endswith("tiled_attention") for title in found) == 1 and "exp" not in "+".join(found).split(
            "+"
        )


@pytest.mark.parametrize(
    ("proto", "target"),
    [
        (plain(129), None),
        (plain("d"), None),
        (plain(8), OpenCLTarget()),
    ],
    ids=["a long head", "a head of unknown length", "OpenCL"],
)
def test_what_stays_unfused(proto, target):
    assert "attention" not in "".join(titles(proto, target))
