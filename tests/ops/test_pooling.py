import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.ops.pooling import Pool
from tests.support import assert_same, compiled, model, noise, oracle

WINDOWS = [
    (1, "kernel_shape = [3]"),
    (1, "kernel_shape = [12], strides = [5], pads = [3, 4]"),
    (1, "kernel_shape = [2], strides = [3], pads = [1, 1], ceil_mode = 1"),
    (2, "kernel_shape = [2, 2], strides = [2, 2]"),
    (2, "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 1, 2], ceil_mode = 1"),
    (2, "kernel_shape = [3, 2], dilations = [2, 3], pads = [1, 1, 2, 0]"),
    (2, 'kernel_shape = [5, 4], strides = [2, 3], auto_pad = "SAME_UPPER"'),
    (2, 'kernel_shape = [2, 3], strides = [1, 2], auto_pad = "SAME_LOWER"'),
    (3, 'kernel_shape = [2, 1, 3], strides = [2, 2, 1], auto_pad = "VALID"'),
]


def text(rank, call, outputs="float[] y", dtype="float"):
    names = ", ".join(output.split()[1] for output in outputs.split(", "))
    return f"g ({dtype}[{', '.join('abcde'[: rank + 2])}] x) => ({outputs}) {{ {names} = {call}(x) }}"


@functools.cache
def reference(graph):
    return oracle(model(graph, 19))


def agree(graph, x):
    assert_same(compiled(graph, 19).run({"x": x}), reference(graph)({"x": x}))


def shapes(rank):
    length = st.sampled_from([5, 6, 7, 8, 9, 16, 17, 18, 35] if rank < 3 else [3, 4, 5, 18])
    return st.tuples(st.integers(0, 2), st.integers(1, 3), *[length] * rank)


@pytest.mark.parametrize(("rank", "window"), WINDOWS)
@pytest.mark.parametrize("call", ["MaxPool<{}>", "AveragePool<{}>", "AveragePool<count_include_pad = 1, {}>"])
@given(data=st.data())
def test_windows(call, rank, window, data):
    agree(text(rank, call.format(window)), noise(*data.draw(shapes(rank))))


@pytest.mark.parametrize(("rank", "window"), WINDOWS[1::2] + WINDOWS[4:5] + WINDOWS[-1:])
@pytest.mark.parametrize("order", [0, 1])
@given(data=st.data())
def test_ties_go_to_the_first_index(order, rank, window, data):
    graph = text(rank, f"MaxPool<storage_order = {order}, {window}>", "float[] y, int64[] i")
    agree(graph, noise(*data.draw(shapes(rank))).round())


@pytest.mark.parametrize("p", [1, 2, 3, 5])
@given(shape=shapes(2))
def test_lp_pool(p, shape):
    agree(text(2, f"LpPool<p = {p}, {WINDOWS[4][1]}>"), noise(*shape))


@given(shape=shapes(2))
def test_padding_never_wins_among_negative_integers(shape):
    agree(text(2, f"MaxPool<{WINDOWS[4][1]}>", "int8[] y", "int8"), noise(*shape, dtype=np.int8) - 30)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("call", "fold"),
    [
        ("GlobalAveragePool", np.mean),
        ("GlobalMaxPool", np.max),
        ("GlobalLpPool<p = 3>", lambda x, *args, **how: np.cbrt(np.sum(abs(x) ** 3, *args, **how))),
    ],
    ids=["mean", "max", "lp"],
)
@given(data=st.data())
def test_global_pools(call, fold, rank, data):
    x = noise(*data.draw(shapes(rank)))
    assert_same(compiled(text(rank, call))(x), fold(x, tuple(range(2, x.ndim)), keepdims=True))


def test_an_input_smaller_than_its_window():
    for call in "MaxPool", "AveragePool":
        agree(text(2, f"{call}<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>"), noise(1, 2, 1, 2))


def test_nan_is_the_peak():
    vm = compiled(text(1, "MaxPool<kernel_shape = [2]>", "float[] y, int64[] i"))
    assert_same(vm(np.float32([[[1, np.nan, 3, 2]]])), [np.float32([[[np.nan, np.nan, 3]]]), np.array([[[1, 1, 2]]])])


def test_another_layout():
    pool = Pool("mean", (1, 2), (1, 3), (1, 4), (0, 5), (0, 6), True)
    assert pool.permuted((1, 0)) == Pool("mean", (2, 1), (3, 1), (4, 1), (5, 0), (6, 0), True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("MaxPool<kernel_shape = [4]>", ShapeError, "a window that spans 4 does not fit an axis of size 2"),
        ("MaxPool<kernel_shape = [2, 2]>", ShapeError, "kernel_shape has 2 entries"),
        ("MaxPool<kernel_shape = [1], strides = [0]>", ModelError, "no entry can be below 1"),
        ("LpPool<kernel_shape = [1], p = 0>", ModelError, "p is 0"),
        (
            "AveragePool<kernel_shape = [1], dilations = [2], ceil_mode = 1, count_include_pad = 1>",
            UnsupportedError,
            "count_include_pad together with ceil_mode and dilations",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        compiled(text(1, call), 19)(noise(1, 1, 2))
