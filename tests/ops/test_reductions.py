import itertools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dynvm.errors import ShapeError
from tests.support import assert_same, compiled, machine, model, noise, oracle, sizes, small_sizes

shapes = st.tuples(small_sizes, sizes, sizes)
filled = st.tuples(small_sizes, sizes.filter(bool), sizes.filter(bool))
DTYPES = {"float": np.float32, "double": np.float64, "int32": np.int32, "int64": np.int64, "uint8": np.uint8}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def reduction(call, axes, kind="float"):
    constant = f"<int64[{len(axes)}] axes = {{{', '.join(map(str, axes))}}}>"
    return compiled(f"g ({kind}[a, b, c] x) => ({kind}[] y) {constant} {{ y = {call}(x, axes) }}", 20)


def unary(call, kind="float", opset=18):
    return compiled(f"g ({kind}[a, b, c] x) => (float[] y) {{ y = {call}(x) }}", opset)


@pytest.mark.parametrize("axes", [each for n in (1, 2, 3) for each in itertools.combinations((0, -2, 2), n)], ids=str)
@given(shape=shapes)
def test_sums_over_any_axes(axes, shape):
    x = noise(*shape, dtype=np.int8).astype(np.float32)
    assert_same(reduction("ReduceSum<keepdims = 0>", axes)(x), x.sum(axes), 0)


@pytest.mark.parametrize("kind", [*DTYPES, "bool"])
@pytest.mark.parametrize("op, axis", [("Max", 2), ("Min", 1), ("Min", 2)])
@given(shape=shapes)
@example(shape=(2, 0, 0))
def test_extremes_notice_nan_and_start_from_the_identity(kind, op, axis, shape):
    x = noise(*shape, dtype=DTYPES.get(kind, bool))
    if x.dtype.kind == "f":
        x[x > 2] = np.nan
    limits = {"f": (-np.inf, np.inf), "b": (False, True)}.get(x.dtype.kind) or (
        np.iinfo(x.dtype).min,
        np.iinfo(x.dtype).max,
    )
    expected = getattr(np, op.lower())(x, axis, keepdims=True, initial=limits[op == "Min"])
    assert_same(reduction(f"Reduce{op}", [axis], kind)(x), expected, 0)


COMPOSED = {
    "Mean": lambda x, axis: x.sum(axis) / max(x.shape[axis], 1),
    "Prod": np.prod,
    "L1": lambda x, axis: np.abs(x).sum(axis),
    "L2": lambda x, axis: np.sqrt((x * x).sum(axis)),
    "SumSquare": lambda x, axis: (x * x).sum(axis),
    "LogSum": lambda x, axis: np.log(x.sum(axis)),
    "LogSumExp": np.logaddexp.reduce,
}


@pytest.mark.parametrize("op", COMPOSED)
@pytest.mark.parametrize("axis", [1, -1])
@given(shape=shapes)
def test_composed_reductions(op, axis, shape):
    x = 1 + noise(*shape) / 8
    assert_same(reduction(f"Reduce{op}<keepdims = 0>", [axis])(x), COMPOSED[op](x, axis))


def test_log_sum_exp_survives_large_and_infinite_terms():
    x = np.float32([[[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-np.inf, 3]]])
    assert_same(reduction("ReduceLogSumExp<keepdims = 0>", [-1])(x), np.logaddexp.reduce(x, -1))


def test_a_mean_of_integers_survives_a_sum_that_would_not_fit():
    x = np.int32([[[2**31 - 1, 2**31 - 1], [-7, 0]]])
    assert_same(reduction("ReduceMean<keepdims = 0>", [2], "int32")(x), np.int32([[2**31 - 1, -3]]))


def test_no_axes_means_all_or_none():
    x = noise(2, 3, 4)
    assert_same(unary("ReduceSumSquare")(x), (x * x).sum(keepdims=True))
    assert_same(unary("ReduceSumSquare<noop_with_empty_axes = 1>")(x), x * x)
    assert_same(compiled("g (float x) => (float y) { y = ReduceMean(x) }")(np.float32(3)), np.float32(3))


@pytest.mark.parametrize("kind", ["float", "int64", "uint8"])
@pytest.mark.parametrize("op, axis, last", [("Max", -1, 0), ("Min", 1, 0), ("Max", 1, 1), ("Min", 2, 1)])
@given(shape=filled)
def test_arg_extremes_break_ties_as_asked(kind, op, axis, last, shape):
    x, find = noise(*shape, dtype=np.int8).astype(DTYPES[kind]), getattr(np, f"arg{op.lower()}")
    if kind == "float":
        x[x == 7] = np.nan
    expected = shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
    assert_same(unary(f"Arg{op}<axis = {axis}, keepdims = 0, select_last_index = {last}>", kind)(x), expected)


def test_an_empty_axis_has_no_argmax():
    with pytest.raises(ShapeError, match=r"an empty axis has no argmax: axis 0 of \[0, 2, 3\]"):
        unary("ArgMax")(noise(0, 2, 3))


@pytest.mark.parametrize("axis", [0, 1, -1])
@given(shape=shapes)
def test_softmax(axis, shape):
    x = noise(*shape) * 30
    x[x < -50], x[x > 90] = -np.inf, np.nan
    logs = (x - np.logaddexp.reduce(x.astype(np.float64), axis, keepdims=True)).astype(np.float32)
    assert_same(unary(f"Softmax<axis = {axis}>")(x), np.exp(logs))
    assert_same(unary(f"LogSoftmax<axis = {axis}>")(x), logs)


def test_softmax_spans_the_trailing_axes_in_old_opsets():
    x = noise(2, 3, 4)
    assert_same(unary("Softmax", opset=11)(x), np.exp(x) / np.exp(x).sum((1, 2), keepdims=True))


@pytest.mark.parametrize("axes", [(2,), (1, 2)], ids=str)
@given(shape=filled)
def test_layer_normalisation(axes, shape):
    vm = compiled(f"""g (float[a, b, c] x, float[d] scale, float[e] bias)
    => (float[] y, float[] mean, float[] inverse) {{
        y, mean, inverse = LayerNormalization<axis = {axes[0]}>(x, scale, bias) }}""")
    x, scale, bias = noise(*shape) + 3, noise(shape[2]), noise(1)
    mean, inverse = x.mean(axes, keepdims=True), 1 / np.sqrt(x.var(axes, keepdims=True) + np.float32(1e-5))
    assert_same(vm(x, scale, bias), [(x - mean) * inverse * scale + bias, mean, inverse], 1e-4)


def test_rms_normalisation():
    proto = model("g (float[a, b] x, float[b] scale) => (float[a, b] y) { y = RMSNormalization(x, scale) }", 23)
    feed = {"x": noise(3, 37), "scale": noise(37)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))


@pytest.mark.parametrize("axis, exclusive, reverse", [(0, 0, 0), (1, 1, 0), (2, 0, 1), (-1, 1, 1), (1, 0, 1)])
@pytest.mark.parametrize("kind", ["float", "int64"])
@given(shape=shapes)
def test_cumsum(axis, exclusive, reverse, kind, shape):
    x = noise(*shape, dtype=np.int8).astype(DTYPES[kind])
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    vm = reduction(f"CumSum<exclusive = {exclusive}, reverse = {reverse}>", [axis], kind)
    assert_same(vm(x), sums - x if exclusive else sums, 0)


def test_running_products_go_in_order():
    vm = compiled("g (float[m, n] x, int64 axis) => (float[] y) { y = CumProd<reverse = 1>(x, axis) }", 26)
    for x in np.float32([[1e30, 1e30, 0]]), noise(3, 17), noise(0, 2), noise(2, 0):
        for axis in 0, 1:
            assert_same(vm(x, axis), np.flip(np.flip(x, axis).cumprod(axis), axis))
