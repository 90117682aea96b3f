"""A mixture-of-experts gate: divide, topk, cast, equal, then argwhere on a tensor of rank 3."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dynvm
from tests.support import DEVICE, assert_same, model, noise, sizes, small_sizes

GATE = """g (float[batch, tokens, experts] logits, float heat, int64[1] k, int32 expert) => (int64[?, 3] routed) {
    scaled = Div(logits, heat)
    best, chosen = TopK(scaled, k)
    narrow = Cast<to = 6>(chosen)
    mine = Equal(narrow, expert)
    by_axis = NonZero(mine)
    routed = Transpose(by_axis)
}"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "gate.dvm"
    dynvm.compile(model(GATE), DEVICE.removesuffix("-emulated")).save(path)
    return dynvm.VirtualMachine(dynvm.load(path), threads=2, device=DEVICE)


@given(batch=small_sizes, tokens=sizes, experts=st.integers(2, 70), k=st.integers(0, 2), expert=st.integers(0, 1))
@example(batch=4, tokens=2000, experts=8, k=2, expert=1)
def test_the_saved_gate_routes_any_number_of_tokens(gate, batch, tokens, experts, k, expert):
    logits = noise(batch, tokens, experts)
    expected = np.argwhere(np.argsort(-logits, kind="stable")[..., :k] == expert)
    assert_same(gate(logits, np.float32(0.5), np.array([k]), np.int32(expert)), expected)


def test_an_expert_may_get_no_token(gate):
    assert_same(gate(noise(2, 9, 4), np.float32(2), np.array([2]), np.int32(4)), np.zeros((0, 3), np.int64))
