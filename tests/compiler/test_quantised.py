"""The passes for quantised graphs: as IR text, and on models against arithmetic in NumPy."""

import numpy as np
import pytest

import dynvm
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.compiler.pipeline import optimise, passes
from dynvm.compiler.raising.levels import keep_levels
from dynvm.compiler.raising.quantised import raise_integer_convolutions, raise_integer_products
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.graph import Fused
from dynvm.ops.quantised_products import MOST_EXACT_TERMS
from dynvm.targets.cpu.target import CpuTarget
from tests.compiler.texts import rewrites
from tests.quantised import (
    assert_within_a_step,
    floats_of,
    in_integers,
    levels,
    levels_of,
    long,
    operators_after_raising,
)
from tests.support import assert_same, machine, model, noise, oracle

F = np.float32


def tidily(step):
    return lambda function: remove_dead_code(eliminate_common_subexpressions(step(function)))


def test_dequantising_sinks_below_views_and_takes_its_scales_along():
    rewrites(
        tidily(keep_levels),
        """
        def main(q: uint8[2, 3], s: float32[3], z: uint8[()]):
            x: float32[2, 3] = Dequantise(q, s, z)
            y: float32[3, 2] = Transpose(x, order=(1, 0))
            return {'y': y}
        """,
        """
        def main(q: uint8[2, 3], s: float32[3], z: uint8[()]):
            row: float32[1, 3] = Reshape(s, extents=(1, 3))
            column: float32[3, 1] = Transpose(row, order=(1, 0))
            moved: uint8[3, 2] = Transpose(q, order=(1, 0))
            y: float32[3, 2] = Dequantise(moved, column, z)
            return {'y': y}
        """,
    )


def test_quantising_rises_above_a_concat():
    rewrites(
        tidily(keep_levels),
        """
        def main(a: float32[2], b: float32[3], s: float32[()], z: uint8[()]):
            x: float32[5] = Concat(a, b, axis=0)
            y: uint8[5] = Quantise(x, s, z)
            return {'y': y}
        """,
        """
        def main(a: float32[2], b: float32[3], s: float32[()], z: uint8[()]):
            p: uint8[2] = Quantise(a, s, z)
            q: uint8[3] = Quantise(b, s, z)
            y: uint8[5] = Concat(p, q, axis=0)
            return {'y': y}
        """,
    )


def test_a_convolution_of_bytes_is_raised():
    conv = "strides=(1,), dilations=(1,), before=(0,), extents=(4,)"
    rewrites(
        tidily(raise_integer_convolutions),
        f"""
        def main(q: uint8[1, 4, 2], w: int8[1, 2, 3], s: float32[()], t: float32[3], z: uint8[()], v: int8[3]):
            x: float32[1, 4, 2] = Dequantise(q, s, z)
            f: float32[1, 2, 3] = Dequantise(w, t, v)
            y: float32[1, 4, 3] = Conv(x, f, {conv})
            return {{'y': y}}
        """,
        f"""
        def main(q: uint8[1, 4, 2], w: int8[1, 2, 3], s: float32[()], t: float32[3], z: uint8[()], v: int8[3]):
            sums: int32[1, 4, 3] = ByteConv(q, w, z, v, conv=Conv({conv}))
            wide: float32[1, 4, 3] = Cast(sums, to=float32)
            factor: float32[3] = Map(s, t, function='mul')
            y: float32[1, 4, 3] = Map(wide, factor, function='mul')
            return {{'y': y}}
        """,
    )


@pytest.mark.parametrize(("depth", "scales"), [(4, "4, 1"), (MOST_EXACT_TERMS + 1, "3")])
def test_a_product_stays_in_floats_if_a_scale_varies_within_a_sum_or_that_may_overflow(depth, scales):
    text = f"""
        def main(a: uint8[2, {depth}], b: uint8[{depth}, 3], s: float32[()], t: float32[{scales}], z: uint8[()]):
            x: float32[2, {depth}] = Dequantise(a, s, z)
            w: float32[{depth}, 3] = Dequantise(b, t, z)
            y: float32[2, 3] = MatMul(x, w)
            return {{'y': y}}
        """
    rewrites(raise_integer_products, text, text)


@pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=long)])
def test_each_spelling_of_a_product(dtype):
    """The weights are transposed, made by a constant QuantizeLinear, split into heads, or cut from larger ones."""
    s, z, u = F(0.02), np.array(100, dtype), F(0.3)
    w, t, v = levels(12, 20, dtype=dtype), np.abs(noise(12)) / 100 + F(0.001), levels(12, dtype=dtype)
    raw, bias = noise(20, 12) / 4, noise(12, dtype=np.int32) * 500
    proto = model(
        f"""g (float[m, 20] x) => ({dtype}[] gemm, float[] learnt, float[] heads, float[] cut) {{
            q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
            f = DequantizeLinear<axis = 0>(w, t, v) c = DequantizeLinear<axis = 0>(bias, st)
            sum = Gemm<transB = 1>(a, f, c) positive = Relu(sum) gemm = QuantizeLinear(positive, u, z)
            rq = QuantizeLinear(raw, t, v) r = DequantizeLinear(rq, t, v) learnt = MatMul(a, r)
            three = Reshape(f, by_head) turned = Transpose<perm = [0, 2, 1]>(three) heads = MatMul(a, turned)
            part = Slice(f, first, last) cut = Gemm<transB = 1>(a, part) }}""",
        **{"s": s, "z": z, "u": u, "w": w, "t": t, "v": v, "raw": raw, "bias": bias, "st": s * t},
        **{"by_head": [3, 4, 20], "first": [2], "last": [9]},
    )
    assert in_integers(proto) == 4
    vm, f = machine(proto), floats_of(w, t[:, None], v[:, None])
    for rows in 0, 1, 23:
        x = noise(rows, 20)
        a = floats_of(levels_of(x, s, z), s, z)
        gemm, *floats = vm(x)
        assert_within_a_step(gemm, levels_of(np.maximum(a @ f.T + bias * s * t, 0), u, z))
        expected = [a @ floats_of(levels_of(raw, t, v), t, v), a @ f.reshape(3, 4, 20).mT, a @ f[2:9].T]
        assert_same(floats, [each.astype(F) for each in expected], 1e-6)


def test_a_product_of_activations_is_exact_or_else_too_long_for_integers():
    proto = model(
        """g (uint8[m, k] p, int8[k, n] q) => (float[] y) {
            a = DequantizeLinear(p, one) b = DequantizeLinear(q, one, z) y = MatMul(a, b) }""",
        one=F(1),
        z=np.int8(127),
    )
    assert in_integers(proto) == 0
    assert {"ByteMatMul", "If"} <= set(operators_after_raising(proto))
    vm = machine(proto)
    p, q = levels(5, 37), levels(37, 9, dtype="int8")
    assert_same(vm(p, q), (floats_of(p, 1, 0) @ floats_of(q, 1, 127)).astype(F), 0)
    for depth in 0, MOST_EXACT_TERMS, MOST_EXACT_TERMS + 1:
        y = vm(np.full((1, depth), 255, np.uint8), np.full((depth, 2), -128, np.int8))
        assert_same(y, np.full((1, 2), -(255**2) * depth, F), 1e-5)


def test_bytes_are_moved_without_becoming_floats():
    s, z, table = F(0.1), np.int8(-7), levels(500, 4, dtype="int8")
    proto = model(
        """g (int8[1, 2, n, 4] q, int64[k] ids) => (int8[] y, float[] rows) {
            x = DequantizeLinear(q, s, z) padded = Pad(x, pads)
            pq = QuantizeLinear(padded, s, z) px = DequantizeLinear(pq, s, z)
            peaks = MaxPool<kernel_shape = [1, 2]>(px) both = Concat<axis = 1>(peaks, x)
            turned = Transpose<perm = [0, 1, 3, 2]>(both) y = QuantizeLinear(turned, s, z)
            floats = DequantizeLinear<axis = 0>(table, steps) rows = Gather(floats, ids) }""",
        **{"s": s, "z": z, "table": table, "steps": noise(500), "pads": [0, 0, 0, 1, 0, 0, 0, 0]},
    )
    q, ids = levels(1, 2, 5, 4, dtype="int8"), np.int64([499, 0, -2])
    padded = np.pad(q, [(0, 0)] * 3 + [(1, 0)], constant_values=z)
    peaks = np.maximum(padded[..., 1:], padded[..., :-1])
    expected = [np.concatenate([peaks, q], 1).mT, table[ids] * noise(500)[ids, None]]
    assert_same(machine(proto)(q, ids), expected, 0)
    names = operators_after_raising(proto)
    assert (names.count("Dequantise"), names.count("Quantise")) == (1, 1)  # of the gathered rows, and of the padding
    assert names.index("Take") < names.index("Dequantise")


def test_attention_takes_in_the_quantising_of_its_scores_and_weights():
    def through(name, scale, zero):
        return f"{name}q = QuantizeLinear({name}, {scale}, {zero}) {name}f = DequantizeLinear({name}q, {scale}, {zero})"

    s, t, u, z, bottom = F(1 / 32), F(1 / 8), F(1 / 255), np.int8(5), np.int8(-128)
    proto = model(
        f"""g (float[2, n, 8] q, float[2, n, 8] k, float[2, n, 8] v, float[n] mask) => (float[] y) {{
            turned = Transpose<perm = [0, 2, 1]>(k)
            {through("q", "s", "z")} {through("turned", "s", "z")} {through("v", "s", "z")}
            scores = MatMul(qf, turnedf) {through("scores", "t", "z")} masked = Add(scoresf, mask)
            weights = Softmax(masked) {through("weights", "u", "bottom")} y = MatMul(weightsf, vf) }}""",
        **{"s": s, "t": t, "u": u, "z": z, "bottom": bottom},
    )
    assert "Attention" in operators_after_raising(proto)
    vm = machine(proto)

    def rounded(x, scale, zero):
        return floats_of(levels_of(x, scale, zero), scale, zero)

    for n in 2, 19:
        q, k, v = (noise(2, n, 8, seed=seed) for seed in range(3))
        mask = np.where(np.arange(n) == 1, -np.inf, 0).astype(F)
        powers = np.exp(rounded(rounded(q, s, z) @ rounded(k, s, z).mT, t, z) + mask)
        expected = rounded(powers / powers.sum(-1, keepdims=True), u, bottom) @ rounded(v, s, z)
        assert_same(vm(q, k, v, mask), expected.astype(F))


@long
@pytest.mark.parametrize("op", ["Conv<pads = [1, 1, 0, 1]>", "ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1]>"])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_are_exact(op, groups):
    """With scales that are powers of two, floats hold these sums exactly, and so are an oracle."""
    is_transposed = "Transpose" in op
    w = levels(4, 6 // groups, 3, 2, dtype="int8") if is_transposed else levels(6, 4 // groups, 3, 2, dtype="int8")
    count = w.shape[is_transposed]
    steps, zeros = np.exp2(-np.arange(count, dtype=F)), noise(count, dtype=np.int8)
    op = op.replace("<", f"<group = {groups}, ")
    proto = model(
        f"""g (int8[n, 4, h, w] q) => (float[] y) {{
            x = DequantizeLinear(q, s, z) f = DequantizeLinear<axis = {int(is_transposed)}>(filters, steps, zeros)
            y = {op}(x, f) }}""",
        **{"s": F(0.25), "z": np.int8(-9), "filters": w, "steps": steps, "zeros": zeros},
    )
    assert in_integers(proto) > 0
    feed = {"q": levels(2, 4, 5, 7, dtype="int8")}
    assert_same(machine(proto).run(feed), oracle(proto)(feed), 0)


def test_a_first_convolution_is_requantised_within_a_step():
    s, z, u = F(0.02), np.int8(-9), F(0.37)
    w, t, bias = levels(5, 3, 1, 1, dtype="int8"), np.abs(noise(5)) / 10 + F(0.01), noise(5)
    proto = model(
        """g (float[n, 3, h, w] x) => (int8[] y) {
            q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) f = DequantizeLinear<axis = 0>(filters, t)
            sums = Conv(a, f, bias) y = QuantizeLinear(sums, u, z) }""",
        **{"s": s, "z": z, "u": u, "filters": w, "t": t, "bias": bias},
    )
    *before_fusion, _, _ = passes(CpuTarget())
    chosen = {type(node.op).__name__ for node in optimise(import_onnx(proto), before_fusion).body.nodes}
    assert {"InterleavePlanes", "MultiplyAdd"} <= chosen
    vm, filters = machine(proto), floats_of(w[..., 0, 0], t[:, None], 0)
    for x in noise(2, 3, 70, 61), noise(0, 3, 2, 2):
        sums = np.einsum("nchw,fc->nfhw", floats_of(levels_of(x, s, z), s, z), filters)
        assert_within_a_step(vm(x), levels_of(sums + bias[:, None, None], u, z))


def test_a_gathered_table_stays_in_bytes_in_the_file(tmp_path):
    graph = "g (int64[k] ids) => (float[] y) { floats = DequantizeLinear(table, s) y = Gather(floats, ids) }"
    table = levels(1000, 64)
    dynvm.compile(model(graph, table=table, s=F(0.5))).save(tmp_path / "table.dvm")
    assert (tmp_path / "table.dvm").stat().st_size < 2 * table.nbytes


def test_a_product_that_cannot_join_its_reader_stores_bytes():
    """Only one of the two products can have the sum as its epilogue."""
    proto = model(
        """g (uint8[m, 8] q) => (float[] y) {
            x = DequantizeLinear(q, s) f = DequantizeLinear(v, s) h = DequantizeLinear(w, s)
            a = MatMul(x, f) aq = QuantizeLinear(a, s) af = DequantizeLinear(aq, s)
            b = MatMul(x, h) bq = QuantizeLinear(b, s) bf = DequantizeLinear(bq, s) y = Add(af, bf) }""",
        s=F(0.01),
        v=levels(8, 8, dtype="int8"),
        w=levels(8, 8, dtype="int8", seed=1),
    )
    fused = optimise(import_onnx(proto), passes(CpuTarget()))
    stored = [node.outputs[0].dtype.name for node in fused.body.nodes if isinstance(node.op, Fused)]
    assert stored[-2:] == ["uint8", "float32"]
