"""Each mistake is refused at the user's own line, with its cause."""

import math

import numpy as np
import pytest

from dynvm import DataError, DynvmError, ShapeError
from dynvm import lang as dv
from tests.frontend.python.comparing import compiled, machine
from tests.support import noise

W, IMAGE, FILTERS = noise(5, 3), noise(1, 3, 8, 8), noise(2, 3, 5, 5)
MISTAKES = [
    (lambda x, i: x + W.T, "shapes [n, 3] and [3, 5] cannot be broadcast"),
    (lambda x, i: x @ W, "the inner sizes are 3 and 5"),
    (lambda x, i: 1 if x.sum() > 0 else 2, "Python cannot branch on an array"),
    (lambda x, i: max(x.shape[0], 2), "Python cannot branch on"),
    (lambda x, i: range(x.shape[0]), "n cannot become a Python int"),
    (lambda x, i: len(x), "its length, n, is not known"),
    (lambda x, i: list(x), "use x.shape[0] for the length"),
    (lambda x, i: float(x.sum()), "cannot become a Python float"),
    (lambda x, i: round(x.sum()), "use dv.round"),
    (lambda x, i: math.sqrt(x.shape[0]), "dv.sqrt"),
    (lambda x, i: x.__setitem__(0, 1), "x.at[index].set(value)"),
    (lambda x, i: W[i], "dv.asarray(w)[index]"),
    (lambda x, i: W[x.shape[0]], "dv.asarray(w)[index]"),
    (lambda x, i: W[: x.shape[0]], "dv.asarray(w)[:n]"),
    (lambda x, i: W.copy().__iadd__(x), "write `a = a + b`"),
    (lambda x, i: i.__iadd__(0.5), "cannot store float64 in an array of int32"),
    (lambda x, i: np.linalg.norm(x), "numpy.linalg.norm cannot take run-time values"),
    (lambda x, i: np.add.reduce(x), "numpy.add.reduce cannot take"),
    (lambda x, i: x.sum(dim=1), "cannot call sum(x, axis, dtype, keepdims)"),
    (lambda x, i: x + "1", "expected an array or a number, not '1'"),
    (lambda x, i: x == None, "expected an array or a number, not None"),  # noqa: E711
    (lambda x, i: x * 1j, "not 1j"),
    (lambda x, i: x & x, "bitwise_and cannot take float32 and float32"),
    (lambda x, i: x.astype(np.complex64), "the dtype complex64 is not supported"),
    (lambda x, i: x.astype("real"), "'real' is not a dtype"),
    (lambda x, i: i + 2**40, "out of bounds for int32"),
    (lambda x, i: i**-1, "negative power -1"),
    (lambda x, i: x.shape[0] // 0, "integer division by zero"),
    (lambda x, i: x[0, 0, 0], "too many indices: 3 for an array of shape [n, 3]"),
    (lambda x, i: x[:, 3], "index 3 is out of range for an axis of size 3"),
    (lambda x, i: x[:, [0, 3]], "index 3 is out of range for an axis of size 3"),
    (lambda x, i: x[..., ...], "only one ..."),
    (lambda x, i: x[x], "cannot index with an array of float32[n, 3]"),
    (lambda x, i: x[:1.5], "must be an integer, not 1.5"),
    (lambda x, i: x[::0], "the step of a slice cannot be 0"),
    (lambda x, i: x[:, [True, False]], "a mask of shape [2] cannot select from axes of sizes [3]"),
    (lambda x, i: x.at[0].set([1, 2]), "cannot broadcast [2] to [3]"),
    (lambda x, i: i.at[0].add(0.5), "cannot store float64 in an array of int32"),
    (lambda x, i: x.sum(2), "axis 2 is out of range for rank 2"),
    (lambda x, i: x.sum(x.shape[0]), "axis must be known at compile time"),
    (lambda x, i: x.squeeze(), "pass axis"),
    (lambda x, i: x[0].reshape(2, -1), "3 elements are no multiple of 2"),
    (lambda x, i: dv.zeros((2, -1)), "a size is negative"),
    (lambda x, i: dv.zeros(x.shape[0] / 2), "use // to divide"),
    (lambda x, i: dv.zeros(dv.dim("other")), "the dim other has no value here"),
    (lambda x, i: dv.dim("m", min=3, max=2), "min=3 and max=2"),
    (lambda x, i: dv.float32[-1], "write None or a name"),
    (lambda x, i: dv.stack([x, x[0]]), "cannot stack arrays of the shapes [n, 3] and [3]"),
    (lambda x, i: dv.concatenate([]), "at least one array"),
    (lambda x, i: dv.split(x, 2, 1), "into 2 equal parts"),
    (lambda x, i: dv.pad(x, -1), "a width is negative"),
    (lambda x, i: dv.topk(x, 4), "cannot take k = 4"),
    (lambda x, i: dv.topk(x, None), "k must be an integer"),
    (lambda x, i: dv.nms(x, x[:, 0], 0.5), "the boxes must be [n, 4]"),
    (lambda x, i: dv.layer_norm(x, W[:, 0]), "the weight has shape [5]"),
    (lambda x, i: dv.check(x.shape[1] == 4, "width ", x.shape[1]), "width 3"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, dilation=0), "dilation must be at least 1, not 0"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, stride=(1, 0)), "stride must be at least 1, not (1, 0)"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, padding=-1), "padding must be at least 0"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, padding=(1, 1, 1)), "each of the 2 spatial axes"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, groups=0), "groups must be at least 1"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, stride=2, padding="same"), "needs a stride of 1"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, dilation=2), "a window that spans 9 does not fit"),
    (lambda x, i: dv.conv2d(IMAGE[:, :2], FILTERS), "the input has 2 channels"),
    (lambda x, i: dv.conv2d(IMAGE, FILTERS, W[0]), "the bias has shape [3], but there are 2 filters"),
    (lambda x, i: dv.conv2d(x, FILTERS), "the input must be [batch, channels, height, width]"),
    (lambda x, i: dv.conv_transpose2d(IMAGE, FILTERS), "the input has 3 channels, but the weight is for 2"),
    (lambda x, i: dv.conv_transpose2d(IMAGE, FILTERS, output_padding=1), "output_padding must be less"),
    (lambda x, i: dv.max_pool2d(IMAGE, 0), "kernel_size must be at least 1"),
    (lambda x, i: dv.avg_pool2d(IMAGE, 2, padding=2), "at most half of kernel_size"),
]


def place(function, offset=0):
    return f"\n  at test_mistakes.py, line {function.__code__.co_firstlineno + offset}: "


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_is_refused_where_it_is_made(mistake, cause):
    with pytest.raises(DynvmError) as caught:
        compiled(mistake, x=dv.float32["n", 3], i=dv.int32[None])
    assert cause in str(caught.value) and place(mistake) in str(caught.value)


def test_failures_at_run_time_name_the_line():
    def body(x, i):
        dv.check((x < 9).all(), "too large, in an array of ", x.shape)
        peak = x.max()
        picked = x[i]
        return [peak, picked, 2 ** (i + 1), i.astype(dv.int8) + x.shape[0]]

    vm = machine(body, x=dv.float32[None], i=dv.int32[None])
    for x, i, kind, cause, line in [
        ([1, 9], [0], ShapeError, "too large, in an array of [2]", 1),
        ([], [], ShapeError, "an empty axis has no max", 2),
        ([1, 2], [2], DataError, "index 2 is out of range for an axis of size 2", 3),
        ([1, 2], [-2], DataError, "negative power -1", 4),
        ([0] * 200, [0], ShapeError, "the integer 200 does not fit in int8", 4),
    ]:
        with pytest.raises(kind) as caught:
            vm(np.float32(x), np.int32(i))
        assert cause in str(caught.value) and place(body, line) in str(caught.value)


def test_values_cannot_outlive_their_model():
    kept = []
    compiled(lambda x: kept.extend([x + 1, x.shape[0]]) or [x], x=dv.float32[None])
    for value in kept:
        with pytest.raises(DynvmError, match="belongs to a branch, loop or function that has ended"):
            compiled(lambda x, value=value: [x + value], x=dv.float32[None])
