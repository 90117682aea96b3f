import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm.errors import DynvmError, ShapeError
from tests.support import assert_same, compiled, machine, model, noise, oracle, sizes


@functools.cache
def both(centred, filtered):
    proto = model(f"""g (float[?, ?, ?] boxes, float[?, ?, ?] scores, int64[1] limit, float[1] overlap,
        float[1] floor) => (int64[?, 3] kept) {{
        kept = NonMaxSuppression<center_point_box = {centred}>(
            boxes, scores, limit, overlap{", floor" * filtered}) }}""")
    return machine(proto).run, oracle(proto)


def feed(boxes, scores, limit=10, overlap=0.5, floor=0.0):
    thresholds = {"overlap": np.float32([overlap]), "floor": np.float32([floor])}
    return {"boxes": boxes, "scores": scores, "limit": np.array([limit]), **thresholds}


@pytest.mark.parametrize("centred, filtered", [(0, True), (0, False), (1, True)])
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), sizes | st.just(500)),
    limit=st.sampled_from([2**63 - 1, 3, 1, 0, -1]),
    overlap=st.sampled_from([0.3, 0.6, 0, 1]),
    floor=st.sampled_from([0, -1, 9]),
)
def test_boxes_are_kept_as_onnx_runtime_keeps_them(centred, filtered, shape, limit, overlap, floor):
    boxes = noise(shape[0], shape[2], 4)
    given_ = feed(abs(boxes) if centred else boxes, noise(*shape).round(1), limit, overlap, floor)
    ours, theirs = both(centred, filtered)
    # ONNX Runtime reserves room for the limit.
    assert_same(ours(given_), theirs(given_ | {"limit": np.array([min(limit, 1000)])}))


def test_boxes_without_area_suppress_nothing():
    given_ = feed(np.zeros((1, 3, 4), np.float32), np.ones((1, 1, 3), np.float32))
    assert_same(both(0, True)[0](given_), [np.array([[0, 0, 0], [0, 0, 1], [0, 0, 2]])])


def test_no_limit_keeps_nothing():
    vm = compiled(
        "g (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[] y) { y = NonMaxSuppression(boxes, scores) }"
    )
    assert vm(noise(1, 5, 4), noise(1, 1, 5)).shape == (0, 3)


def test_bad_arguments_are_named():
    with pytest.raises(ShapeError, match=r"the boxes \[1, 5, 4\] and the scores \[1, 1, 6\] do not fit"):
        both(0, True)[0](feed(noise(1, 5, 4), noise(1, 1, 6)))
    with pytest.raises(DynvmError, match="must lie between 0 and 1"):
        both(0, True)[0](feed(noise(1, 5, 4), noise(1, 1, 5), overlap=1.5))


def test_boxes_and_scores_that_are_not_finite_give_distinct_boxes_in_range():
    vm = compiled(
        """g (float[1, n, 4] boxes, float[1, 2, n] scores) => (int64[?, 3] kept)
        <int64[1] most = {50}, float[1] overlap = {0.4}> { kept = NonMaxSuppression(boxes, scores, most, overlap) }"""
    )
    rng, odd = np.random.default_rng(0), np.float32([np.nan, np.inf, -np.inf, 0, 1, 2, 3e38])
    for n in 1, 9, 300:
        kept = vm(boxes := rng.choice(odd, (1, n, 4)), scores := rng.choice(odd, (1, 2, n)))
        assert len(np.unique(kept, axis=0)) == len(kept) <= 100 and ((kept >= 0) & (kept < [1, 2, n])).all()
        assert_same(vm(boxes, scores), kept)
