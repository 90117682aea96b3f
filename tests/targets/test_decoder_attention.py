"""Attention as exporters spell it for a decoder, where the CPU cuts the keys into chunks and skips the masked ones."""

import numpy as np
import pytest

import dynvm
from tests.support import assert_same, compiled, launches, model, noise

pytestmark = pytest.mark.portable

DECODER = """
g (float[B, 6, S, 20] q, float[B, 2, T, 20] k, float[B, 2, T, 20] v, float[B, 1, S, T] mask) => (float[?, ?, ?] y) {
    axis = Constant<value_ints = [2]>()
    copies = Constant<value_ints = [1, 1, 3, 1, 1]>()
    heads = Constant<value_ints = [0, 6, -1, 20]>()
    joined = Constant<value_ints = [0, 0, 120]>()
    factor = Constant<value_float = 0.25>()
    k1 = Unsqueeze(k, axis)
    v1 = Unsqueeze(v, axis)
    k2 = Expand(k1, copies)
    v2 = Expand(v1, copies)
    keys = Reshape(k2, heads)
    values = Reshape(v2, heads)
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)
    scaled = Mul(turned, factor)
    products = MatMul(q, scaled)
    scores = Add(products, mask)
    weights = Softmax(scores)
    mixed = MatMul(weights, values)
    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
    y = Reshape(by_token, joined)
}
"""
LOWEST = np.finfo(np.float32).min


def feed(queries, keys, fill=LOWEST, window=10**6):
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    mask = np.where((behind >= 0) & (behind < window), 0, fill).astype(np.float32)
    k, v = noise(2, 2, keys, 20, seed=1), noise(2, 2, keys, 20, seed=2)
    return {"q": noise(2, 6, queries, 20), "k": k.copy(), "v": v.copy(), "mask": np.tile(mask, (2, 1, 1, 1))}


def agrees(given):
    keys, values = (given[name].repeat(3, 1).astype(float) for name in "kv")
    with np.errstate(invalid="ignore"):
        scores = (given["q"] @ keys.swapaxes(2, 3) / 4 + given["mask"]).astype(np.float32).astype(float)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        expected = (weights / weights.sum(3, keepdims=True) @ values).swapaxes(1, 2).reshape(2, -1, 120)
    assert_same(compiled(DECODER).run(given)[0], expected.astype(np.float32))


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -10000])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 65), (1, 1100), (7, 530), (8, 8), (50, 50), (35, 600)])
def test_causal_masks_and_windows(queries, keys, fill):
    agrees(feed(queries, keys, fill))
    agrees(feed(queries, keys, fill, window=9))


@pytest.mark.parametrize("queries", [1, 40])
def test_what_a_mask_does_not_outweigh_still_counts(queries):
    for name, value in ("k", np.nan), ("v", np.nan), ("k", 1e7), ("v", 1e38):
        given = feed(queries, 600, -10000, window=9)
        given[name][0, 0, : 20 if name == "v" else 1, 3] = value
        agrees(given)
    for fill in LOWEST, -np.inf:
        given = feed(queries, 600, fill, window=9)
        given["mask"][0, 0, queries // 2] = fill  # This query sees nothing.
        given["mask"][1, 0, queries // 3, 0] = 0  # This one sees a key that its neighbours do not.
        agrees(given)


def test_no_copies_are_made_and_threads_change_no_bit():
    executable = dynvm.compile(model(DECODER))
    assert [title.split("+")[-1] for title in launches(executable)] == ["mul", "attention"]
    given = feed(1, 3000)
    one, three = (dynvm.VirtualMachine(executable, threads=threads).run(given)[0] for threads in (1, 3))
    np.testing.assert_array_equal(one, three)
