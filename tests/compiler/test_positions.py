"""Masks that are computed from positions alone."""

import numpy as np
import pytest

import dynvm
from dynvm.bytecode.executable import program_of
from dynvm.errors import DataError
from tests.support import assert_same, compiled, model, noise, oracle

POSITIONS = """<int64 zero = {0}, int64 one = {1}, int64[1] start = {0}, int64[1] next = {1}, int64[1] end = {-1},
                int64[1] far = {1000000000000000000}> {
    shape = Shape(x)  count = Squeeze(shape)  at = Range(zero, count, one)"""


@pytest.mark.parametrize("lead, is_constant", [(1, True), (2, False)])
def test_the_numbers_of_packed_sequences(lead, is_constant):
    """A sequence begins wherever a position is not one more than the last. Only a `lead` of 2 makes the first so."""
    graph = f"""g (float[n] x) => (int64[n] y) {POSITIONS}
        first = Slice(at, start, next)  before = Sub(first, lead)  all = Concat<axis = 0>(before, at)
        later = Slice(all, next, far)  earlier = Slice(all, start, end)  step = Sub(later, earlier)
        same = Equal(step, one)  jumps = Not(same)  counted = Cast<to = 7>(jumps)  sequence = CumSum(counted, zero)
        y = Gather(sequence, at) }}"""
    proto = model(graph, lead=np.int64(lead))
    executable = dynvm.compile(proto)
    assert any("cum_sum" in kernel.title for kernel in program_of(executable).kernels) != is_constant
    for length in 0, 1, 2, 9:
        assert_same(dynvm.VirtualMachine(executable)(noise(length)), np.full(length, lead - 1))


def test_a_gather_that_may_be_out_of_range_keeps_its_check():
    vm = compiled(f"""g (float[n] x) => (int64[n] y) {POSITIONS}
        zeros = Sub(at, at)  shifted = Add(at, one)  y = Gather(zeros, shifted) }}""")
    with pytest.raises(DataError, match="index 3 is out of range"):
        vm(noise(3))


@pytest.mark.parametrize("comparison", ["LessOrEqual", "Less"])
def test_a_query_that_sees_no_key_still_gives_zeros(comparison):
    graph = f"""g (float[n] x, float[1, 1, n, 4] q) => (float[1, 1, n, 4] y) {POSITIONS}
        column = Unsqueeze(at, next)  mask = {comparison}(at, column)  y = Attention(q, q, q, mask) }}"""
    proto, feed = model(graph, opset=23), {"x": noise(6), "q": noise(1, 1, 6, 4)}
    (y,) = dynvm.VirtualMachine(dynvm.compile(proto)).run(feed)
    assert_same(y[0, 0, 1:], oracle(proto)(feed)[0][0, 0, 1:])
    assert_same(y[0, 0, 0], feed["q"][0, 0, 0] * (comparison == "LessOrEqual"))
