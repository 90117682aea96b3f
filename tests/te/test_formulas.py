"""Users' formulas: what they compute, and how their mistakes are reported."""

import numpy as np
import pytest

import dynvm
from dynvm import DataError, ModelError, ShapeError, UnsupportedError
from dynvm import kernels as dk
from dynvm import lang as dv
from tests.support import assert_same, launches, noise

n, m = dv.dim("n"), dv.dim("m")


def machine(outputs, *inputs):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return dynvm.VirtualMachine(dk.build(dk.Schedule(outputs), [*inputs, *outputs]).executable)


def test_arithmetic_follows_numpy():
    x, c = dk.placeholder((n,), name="x"), dk.placeholder((n,), "uint8", "c")
    xs, cs, at = noise(19), np.arange(19, dtype=np.uint8) * 14, np.arange(19)
    cases = [
        (lambda i: dk.exp(x[i]) / n + abs(x[i]) ** 0.5 - x[i] ** 2, np.exp(xs) / 19 + abs(xs) ** 0.5 - xs**2),
        (lambda i: x[i] % 0.25 + x[-1] * (1 / n) + np.float32(2) * i, xs % 0.25 + xs[-1] / 19 + 2 * at.astype("f")),
        (lambda i: (c[i] < 300) & ~(x[i] > 0), xs <= 0),
        (lambda i: c[i] + 10, cs + 10),
        (lambda i: (i - 7) // 3 + (n - i) % 4 + (c[i] >> 1), (at - 7) // 3 + (19 - at) % 4 + (cs >> 1)),
        (lambda i: i * 6364136223846793005 * 3 < 0, at * 6364136223846793005 * 3 < 0),
        (lambda i: dk.maximum(x[i], 0.1).astype("float64") + 0.1, np.maximum(xs, 0.1).astype("d") + 0.1),
        (lambda i: dk.sum(x[r := dk.reduce_axis(i, n)] > 0, r), (xs > 0)[::-1].cumsum()[::-1]),
    ]
    assert_same(machine([dk.compute((n,), rule) for rule, _ in cases], x, c)(xs, cs), [each for _, each in cases])


def test_floats_divide_and_leave_remainders_as_in_numpy():
    values = np.float32([-np.inf, -1e10, -3, -0.1, -0.0, 0, 0.1, 1, 3, 1e10, np.inf, np.nan])
    a, b = dk.placeholder((n,), name="a"), dk.placeholder((n,), name="b")
    outputs = [dk.compute((n, n), lambda i, j: a[i] // b[j]), dk.compute((n, n), lambda i, j: a[i] % b[j])]
    with np.errstate(all="ignore"):
        expected = np.divmod(values[:, None], values)
    for ours, theirs in zip(machine(outputs, a, b)(values, values), expected):
        np.testing.assert_array_equal(ours, theirs)
        assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


def test_one_axis_serves_nested_reductions():
    x, r = dk.placeholder((n, m), name="x"), dk.reduce_axis(m)
    y = dk.compute((n,), lambda i: dk.sum(dk.if_then_else(x[i, r] > 0, x[i, r] - dk.min(x[i, r], r), 0), r))
    xs = noise(3, 21)
    assert_same(machine(y, x)(xs), np.where(xs > 0, xs - xs.min(1, keepdims=True), 0).sum(1))


def test_a_sparse_product_checks_the_indices_that_come_from_data():
    starts, columns = dk.placeholder((n + 1,), "int32", "starts"), dk.placeholder((m,), "int32", "columns")
    x = dk.placeholder(("width",), name="x")

    def row(i):
        r = dk.reduce_axis(starts[i], starts[i + 1])
        return dk.sum(x[columns[r]], r)

    vm = machine(dk.compute((n,), row), starts, columns, x)
    assert vm([0, 2, 2, 3], [1, 2, 0], [1, 10, 100]).tolist() == [110, 0, 1]
    with pytest.raises(DataError, match=r"index \[3\] is out of range for x\[3\]\n  at test_formulas.py.*x\[columns"):
        vm([0, 1], [3], [1, 10, 100])
    with pytest.raises(DataError, match=r"index \[1\] is out of range for columns\[1\]"):
        vm([0, 2], [0], [1])


def test_only_what_cannot_be_proved_is_checked():
    x, other = dk.placeholder((n,), name="x"), dk.placeholder((m,), name="other")
    proved = [
        dk.compute((n + 2,), lambda i: dk.if_then_else((i < 1) | (i > n), 0, x[i - 1])),
        dk.compute((n // 2,), lambda i: x[2 * i] + x[2 * i + 1] + x[n - 1 - i]),
    ]
    assert "fail" not in dk.lower(dk.Schedule(proved), [x, *proved])
    r = dk.reduce_axis(n)
    vm = machine(dk.compute((2,), lambda i: dk.sum(x[r] * other[0], r)), x, other)
    assert vm([], []).tolist() == [0, 0]  # the read never happens
    with pytest.raises(DataError, match=r"index \[0\] is out of range for other\[0\]"):
        vm([1], [])


def test_an_index_that_may_wrap_is_checked():
    x = dk.placeholder((n,), name="x")
    with pytest.raises(DataError, match=r"the index \[-\d+\] is out of range"):
        machine(dk.compute((n,), lambda i: x[dk.minimum(i**8, n - 1)]), x)(noise(300))


def test_a_placeholder_that_is_never_read_gives_its_size():
    x = dk.placeholder((n,), name="x")
    assert machine(dk.compute((n,), lambda i: np.int64(1) < i), x)(noise(3)).tolist() == [False, False, True]


def test_library_calls_are_one_stage_each():
    x, picks = dk.placeholder((n, 6), name="x"), dk.placeholder((m,), "int64", "picks")
    weights = noise(6, 4)
    y = dv.softmax(x @ weights)[picks].mean(axis=1)
    s = dk.Schedule(y)
    assert [(str(stage), len(stage.reduce_axes)) for stage in s.stages] == [
        *[("matmul", 1), ("softmax", 0), ("index", 0), ("mean", 1)]
    ]
    vm = machine(y, x, picks)
    assert_same(vm(noise(3, 6), [2, -1]), np.full(2, 0.25, np.float32))
    with pytest.raises(DataError, match=r"index 3 is out of range.*\n  at test_formulas.py.*\[picks\]"):
        vm(noise(3, 6), [3])


def test_a_formula_fuses_in_a_model():
    @dv.function
    def model(x: dv.float32[n, m]):
        powers, r = dv.exp(x), dk.reduce_axis(m)
        return dv.relu(dk.compute((n,), lambda i: dk.sum(powers[i, r] * (r - i), r), "moment") - 1)

    executable, xs = dynvm.compile(model), noise(5, 9)
    moments = (np.exp(xs) * (np.arange(9) - np.arange(5)[:, None])).sum(1)
    assert_same(dynvm.VirtualMachine(executable)(xs), np.maximum(moments - 1, 0).astype(np.float32))
    assert len(launches(executable)) == 1


def escaped(x):
    kept = []
    dk.compute((n,), lambda i: kept.append(x[i, 0]) or 0)
    return dk.compute((n,), lambda i: kept[0])


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda x: dk.compute((n,), lambda i: x[i + 1, 0]), ShapeError, r"i \+ 1 goes out of range on axis 0 of x"),
        (lambda x: dk.compute((n,), lambda i: x[i]), ShapeError, r"x\[n, 4\] takes 2 integer indices"),
        (lambda x: dk.compute((n,), lambda i, j: 0), ShapeError, r"1 axes, but the function takes \(i, j\)"),
        (lambda x: dk.compute((n,), lambda i: x[i / 2, 0]), ModelError, "must be an integer, not float32"),
        (lambda x: dk.compute((n,), lambda i: 1 if i > 0 else 0), ModelError, "Python cannot branch inside"),
        (lambda x: dk.compute((3,), lambda i: np.ones(3)[i]), ModelError, r"dv.asarray\(w\)\[i\]"),
        (lambda x: dk.compute((n,), lambda i: x), ModelError, "single numbers, not an array"),
        (lambda x: dk.compute((n,), lambda i: None), ModelError, "single numbers, not None"),
        (lambda x: dk.compute((n,), lambda i: x[i, dk.reduce_axis(4)]), ModelError, "axis r outside a sum"),
        (lambda x: dk.compute((n,), lambda i: dk.max(x[i, 0], 0)), ModelError, "for two numbers, use maximum"),
        (lambda x: dk.compute((n,), lambda i: sum([x[i, 0]] * 500)), UnsupportedError, "operations deep"),
        (lambda x: dk.compute((-1,), lambda i: 0), ShapeError, "cannot have the size -1"),
        (lambda x: dk.placeholder((2,), "float16"), UnsupportedError, "float16 is not supported"),
        (lambda x: dk.Schedule(dv.sort(x) + 1), UnsupportedError, "sort cannot be a stage: it has no formula"),
        (lambda x: dk.Schedule(dv.argwhere(x)), UnsupportedError, "argwhere cannot be a stage: its sizes depend"),
        (escaped, ModelError, "belongs to another formula"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, kind, message):
    with pytest.raises(kind, match=message) as caught:
        mistake(dk.placeholder((n, 4), name="x"))
    assert "\n  at test_formulas.py, line" in str(caught.value)
