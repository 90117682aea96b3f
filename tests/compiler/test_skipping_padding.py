"""Padding is left out where it can reach no result, and the results stay the same for every mask."""

import functools
import re

import numpy as np
import onnx
import pytest

import dynvm
from dynvm.compiler import pipeline
from dynvm.compiler.padding.packing import skip_padding
from dynvm.compiler.passes.broadcasts import decide_broadcasts
from dynvm.compiler.passes.expansion import expand_composites
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.passes.slices import push_slices_up
from dynvm.compiler.passes.view_chains import transpose_without_merging
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.graph import all_nodes
from dynvm.ir.graph_text import format_function
from dynvm.targets.cpu.target import CpuTarget
from tests.compiler.texts import parsed, rewrites
from tests.support import model, noise, oracle

WORDS, WIDTH = 20, 8
NAN_WORD, INFINITE_WORD = 0, 1


def spelled_out(masking):
    return f"""
        q4# = Reshape(q#, by_head)  k4# = Reshape(k#, by_head)  v4# = Reshape(v#, by_head)
        qt# = Transpose<perm = [0, 2, 1, 3]>(q4#)  kt# = Transpose<perm = [0, 2, 3, 1]>(k4#)
        vt# = Transpose<perm = [0, 2, 1, 3]>(v4#)  raw# = MatMul(qt#, kt#)  s# = Mul(raw#, half)
        {masking}  p# = Softmax(masked#)  mixed# = MatMul(p#, vt#)
        turned# = Transpose<perm = [0, 2, 1, 3]>(mixed#)  a# = Reshape(turned#, joined)"""


ATTENTIONS = {
    "-10000": spelled_out("bias# = Mul(absent, mild)  masked# = Add(s#, bias#)"),
    "lowest": spelled_out("bias# = Mul(absent, lowest)  masked# = Add(s#, bias#)"),
    "-inf": spelled_out("masked# = Where(flags4, s#, minus_infinity)"),
    "by query": spelled_out("""queries# = Transpose<perm = [0, 1, 3, 2]>(flags4)  both# = And(flags4, queries#)
        masked# = Where(both#, s#, lowest)"""),
    "MultiHeadAttention": 'a# = com.microsoft.MultiHeadAttention<num_heads = 2>(q#, k#, v#, "", mask32)',
    "fused": "a# = com.microsoft.Attention<num_heads = 2>(x#, wqkv, bqkv, mask32)",
}
HEADS = {
    "first": "y = Gather<axis = 1>(x2, zero)",
    "sum": "weighted = Mul(x2, weights3)  y = ReduceSum(weighted, axis_1)",
    "where": "flags3 = Unsqueeze(flags, axis_2)  kept = Where(flags3, x2, lowest)  y = ReduceSum(kept, axis_1)",
    "product": "row = Unsqueeze(weights, axis_1)  y = MatMul(row, x2)",
    "last": """at = ArgMax<axis = 1, select_last_index = 1>(mask32)  y = GatherND<batch_dims = 1>(x2, at)""",
    "all": "y = Identity(x2)",
    "unmasked sum": "y = ReduceSum(x2, axis_1)",
}
# Its second product takes rows with the batch merged into them, as a `Gemm` does.
LAYER = """
    q# = MatMul(x#, wq)  k# = MatMul(x#, wk)  v# = MatMul(x#, wv)  {attention}
    rows# = Reshape(a#, as_rows)  o# = Gemm(rows#, wo, beta)  shape# = Shape(a#)
    back# = Reshape<allowzero = 1>(o#, shape#)
    f# = Relu(back#)  sum# = Add(f#, x#)  {output} = LayerNormalization(sum#, gamma, beta)
"""


def encoder(attention, head, key_scale=1.0):
    layers = (LAYER.format(attention=ATTENTIONS[attention], output=f"x{n + 1}").replace("#", str(n)) for n in (0, 1))
    graph = f"""g (int64[b, n] ids, int64[b, n] mask) => (float[] y) {{
        embedded = Gather(table, ids)  x0 = LayerNormalization(embedded, gamma, beta)
        weights = Cast<to = 1>(mask)  flags = Cast<to = 9>(mask)  mask32 = Cast<to = 6>(mask)
        weights3 = Unsqueeze(weights, axis_2)  weights4 = Unsqueeze(weights, axes_12)
        flags4 = Unsqueeze(flags, axes_12)  absent = Sub(one, weights4)
        {"".join(layers)}  {HEADS[head]}
    }}"""
    table = noise(WORDS, WIDTH)
    table[NAN_WORD, 3], table[INFINITE_WORD, 3] = np.nan, np.inf
    weights = {name: noise(WIDTH, WIDTH, seed=seed) / 2 for seed, name in enumerate(["wq", "wk", "wv", "wo"])}
    weights["wk"] *= key_scale
    weights |= {"wqkv": noise(WIDTH, 3 * WIDTH) / 2, "bqkv": noise(3 * WIDTH), "table": table}
    weights |= {"gamma": noise(WIDTH, seed=1), "beta": noise(WIDTH, seed=2)}
    numbers = {"one": 1, "half": 0.5, "mild": -10000, "lowest": np.finfo(np.float32).min, "minus_infinity": -np.inf}
    lists = {"by_head": [0, 0, 2, WIDTH // 2], "joined": [0, 0, WIDTH], "as_rows": [-1, WIDTH], "zero": 0}
    lists |= {"axis_1": [1], "axis_2": [2], "axes_12": [1, 2]}
    proto = model(graph, **weights, **lists, **{name: np.float32(value) for name, value in numbers.items()})
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


@functools.cache
def machines(*arguments):
    proto = encoder(*arguments)
    return dynvm.VirtualMachine(dynvm.compile(proto), threads=2), oracle(proto)


def feed_for(mask):
    return {"ids": np.random.default_rng(0).integers(2, WORDS, mask.shape), "mask": np.ascontiguousarray(mask)}


def padded(*lengths):
    return (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)


def feeds(weighs_keys):
    rng = np.random.default_rng(0)
    for mask in padded(9, 4, 1), padded(33, 70, 0, 2), padded(5, 5), padded(1), padded(1, 0):
        masks = [mask, mask[:, ::-1], mask * rng.integers(0, 2, mask.shape), mask * 0]
        yield from map(feed_for, [*masks, mask * rng.integers(-1, 4, mask.shape)] if weighs_keys else masks)
    for word in NAN_WORD, INFINITE_WORD:
        feed = feed_for(padded(6, 2, 3))
        feed["ids"][1, -1] = word
        yield feed


def tokens_computed(vm, feed):
    (spans,) = (kernel for kernel in dynvm.profile(vm, feed, seconds=0).kernels if "packed_attention" in kernel.title)
    return int(spans.shapes.split("-> ")[1].split("x")[1])


def assert_agrees(vm, expected, feed, tolerance=1e-4):
    np.testing.assert_allclose(vm.run(feed)[0], expected(feed)[0], tolerance, tolerance, err_msg=str(feed))


@pytest.mark.parametrize(("attention", "head"), [("lowest", "sum"), ("-inf", "last"), ("-10000", "first")])
def test_every_mask_gives_what_onnx_runtime_gives(attention, head):
    vm, expected = machines(attention, head)
    # Scores are rounded to a thousandth if a mask adds -10000 to them all.
    for feed in feeds(weighs_keys=True):
        assert_agrees(vm, expected, feed, 1e-2 if attention == "-10000" else 1e-4)
    assert tokens_computed(vm, feed_for(padded(9, 4, 1))) == 14


def test_only_what_a_mask_really_removes_is_left_out():
    vm, _ = machines("-10000", "first")
    assert tokens_computed(vm, feed_for(np.array([[0, 0, 1, 1, 0], [1, 0, 1, 0, 0]]))) == 4 + 3
    assert tokens_computed(vm, feed_for(padded(5, 0, 2))) == 5 + 5 + 2


def test_a_bad_index_in_the_padding_is_still_refused():
    vm, _ = machines("lowest", "sum")
    feed = feed_for(padded(6, 2))
    feed["ids"][1, -1] = WORDS
    with pytest.raises(dynvm.DataError, match="out of range"):
        vm.run(feed)


def test_padding_is_kept_if_a_score_could_outweigh_the_mask():
    vm, expected = machines("-10000", "first", 1e5)
    feed = feed_for(padded(9, 4, 1))
    assert tokens_computed(vm, feed) == 27
    assert_agrees(vm, expected, feed)


def after_skipping(proto):
    steps = pipeline.passes(CpuTarget())
    return pipeline.optimise(import_onnx(proto), steps[: steps.index(skip_padding) + 1])


def is_packed(proto):
    return any(node.op.title == "packed_attention" for node in all_nodes(after_skipping(proto).body))


@pytest.mark.parametrize(("attention", "head"), [("fused", "where"), ("MultiHeadAttention", "product")])
def test_other_spellings_are_packed_too(attention, head):
    assert is_packed(encoder(attention, head))


@pytest.mark.parametrize("head", ["all", "unmasked sum"])
def test_padding_that_reaches_a_result_is_computed(head):
    assert not is_packed(encoder("lowest", head))


def test_padding_is_computed_if_it_could_overflow():
    assert not is_packed(encoder("lowest", "sum", 1e30))


def test_packed_attention_means_its_decomposition():
    proto = encoder("by query", "product")
    function = expand_composites(after_skipping(proto))
    vm = dynvm.VirtualMachine(pipeline.compile_function(function, CpuTarget()))
    for mask in padded(5, 5), padded(9, 4, 1), padded(3, 2)[:, ::-1]:
        assert_agrees(vm, oracle(proto), feed_for(mask))


SCORE = "ScoreMap(function='add', operands=(RawScore(), ScoreInput(position=0)))"
FIRST_TOKEN = f"""
    def main(x: float32[2, 5, 4], k: float32[2, 4, 5], bias: float32[2, 5, 5], w: float32[4, 4]):
        q: float32[2, 5, 4] = MatMul(x, w)
        a: float32[2, 5, 4] = Attention(q, k, x, bias, extents=(2, 5, 5), score={SCORE})
        y: float32[2, 1, 4] = Window(a, starts=(0, 0, 0), steps=(1, 1, 1), extents=(2, 1, 4))
        return {{'y': y}}
    """


def test_the_region_is_packed_once_and_padded_where_it_ends():
    text = format_function(remove_dead_code(skip_padding(parsed(FIRST_TOKEN))), origins=False)
    _, packed = re.sub(r"find_spans\w*", "tokens", text).split("FindSpans")
    lines = [line.split("(")[0].split(": ")[1] for line in packed.splitlines() if "float32[" in line.split(" = ")[0]]
    assert [line for line in lines if "Reshape" not in line and "Transpose" not in line] == [
        "float32[tokens, 4] = TakeRows",
        "float32[1, tokens, 4] = MatMul",
        "float32[tokens, 4] = TakeRows",
        "float32[1, tokens, 4] = PackedAttention",
        "float32[2, 5, 4] = TakeRows",
        "float32[2, 1, 4] = Window",
    ]


def test_a_slice_of_queries_moves_above_attention():
    rewrites(
        lambda function: remove_dead_code(push_slices_up(function)),
        FIRST_TOKEN,
        f"""
        def main(x: float32[2, 5, 4], k: float32[2, 4, 5], bias: float32[2, 5, 5], w: float32[4, 4]):
            first: float32[2, 1, 4] = Window(x, starts=(0, 0, 0), steps=(1, 1, 1), extents=(2, 1, 4))
            q: float32[2, 1, 4] = MatMul(first, w)
            row: float32[2, 1, 5] = Window(bias, starts=(0, 0, 0), steps=(1, 1, 1), extents=(2, 1, 5))
            a: float32[2, 1, 4] = Attention(q, k, x, row, extents=(2, 1, 5), score={SCORE})
            y: float32[2, 1, 4] = Reshape(a, extents=(2, 1, 4))
            return {{'y': y}}
        """,
    )


def test_keys_are_transposed_without_merging_the_heads():
    rewrites(
        lambda function: remove_dead_code(transpose_without_merging(function)),
        """
        def main(k: float32[2, 3, 5, 4]):
            merged: float32[6, 5, 4] = Reshape(k, extents=(6, 5, 4))
            turned: float32[6, 4, 5] = Transpose(merged, order=(0, 2, 1))
            y: float32[2, 3, 4, 5] = Reshape(turned, extents=(2, 3, 4, 5))
            return {'y': y}
        """,
        """
        def main(k: float32[2, 3, 5, 4]):
            y: float32[2, 3, 4, 5] = Transpose(k, order=(0, 1, 3, 2))
            return {'y': y}
        """,
    )


@pytest.mark.parametrize(("heads", "is_decided"), [("(6 * broadcast(m, n)) // (2 * n) == 3", True), ("n == n", False)])
def test_a_later_check_decides_a_broadcast(heads, is_decided):
    text = f"""
        def main(x: float32[m, 6], z: float32[n, 6]):
            define(m, n)
            Check(condition=(1 <= (6 * broadcast(m, n)) // (2 * n)), message=message('no heads'))
            Check(condition=({heads}), message=message('other heads'))
            y: float32[broadcast(m, n), 6] = Map(x, z, function='add')
            return {{'y': y}}
        """
    body = decide_broadcasts(parsed(text)).body
    assert (body.results[0].shape == body.params[1].shape) == is_decided
