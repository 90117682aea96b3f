import itertools
import operator
import warnings

import numpy as np
import pytest

import dynvm
from dynvm import lang as dv
from tests.frontend.python.comparing import Table, compiled, machine
from tests.support import DEVICE, noise

DTYPES = "bool int8 uint8 int32 uint32 int64 uint64 float32 float64".split()
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift lt eq".split()
UNARY = """negative positive abs sign square floor ceil trunc round isnan isinf isfinite logical_not sqrt exp expm1 log
log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh""".split()
SPECIAL = np.array([0, -0.0, 1, -1, 0.1, 0.5, -2.5, 3.5, 7, np.inf, -np.inf, np.nan], np.float32)


def dtype_or_refusal(function, *operands):
    try:
        with warnings.catch_warnings(action="ignore"):
            dtype = str(function(*operands).dtype)
    except (TypeError, OverflowError, ValueError, dynvm.DynvmError) as fault:
        assert isinstance(fault, dynvm.DynvmError) == any(isinstance(x, dv.Array) for x in operands)
        return None
    return dtype


@pytest.mark.parametrize("name", OPERATORS)
def test_every_pair_of_operands_gets_numpys_dtype_or_is_refused_as_there(name):
    function = getattr(operator, name)
    others = [*(np.ones(2, dtype) for dtype in DTYPES), True, 3, -1, 300, 2.5, np.float64(2), np.int16(2)]
    for dtype, other in itertools.product(DTYPES, others):
        x = np.ones(2, dtype)
        traced = dv.asarray(x)
        assert dtype_or_refusal(function, traced, other) == dtype_or_refusal(function, x, other), (dtype, other)
        assert dtype_or_refusal(function, other, traced) == dtype_or_refusal(function, other, x), (other, dtype)


def test_functions_of_one_array_get_numpys_dtype_or_are_refused_as_there():
    for name, dtype in itertools.product([*UNARY, "invert", "sum", "prod", "mean", "var", "max", "cumsum"], DTYPES):
        x = np.ones(2, dtype)
        assert dtype_or_refusal(getattr(np, name), dv.asarray(x)) == dtype_or_refusal(getattr(np, name), x), (name, x)


def test_floats_at_their_special_values():
    cases = [f"xp.{name}(x)" for name in UNARY] + [f"x {sign} y" for sign in "+ - * / // % ** < <= > >= == !=".split()]
    cases += ["xp.minimum(x, y)", "xp.maximum(x, y)", "x ** 0.5", "x ** 2", "2 ** x", "x ** -1", "x.round(1)"]
    cases += ["x.clip(-1, 2)", "xp.clip(x, y, 2)", "xp.where(x, y, 0)", "xp.logical_xor(x, y)", "x.astype(bool)"]
    Table(cases, x=dv.float32[None], y=dv.float32[None, 1]).check(x=SPECIAL, y=SPECIAL[:, None])


def test_integers_and_bools():
    cases = [f"a {sign} b" for sign in "+ * / // % & | ^ << >> <".split()]
    cases += ["~a", "abs(a)", "a ** abs(b)", "a ** 5", "a ** 0", "a > 300", "a == -129", "u > -1", "u < 2 ** 70"]
    cases += ["u < b.astype(int)", "b.astype(int) == u", "a.clip(-500, 3)", "a.round(-1)", "xp.where(a > 0, a, 1.5)"]
    cases += ["m + (b > 0)", "m * (b > 0)", "m < (b > 0)", "~m", "m @ m", "m + 1", "a @ a", "xp.isnan(a)"]
    table = Table(cases, a=dv.int8["n"], b=dv.int8[None, 1], u=dv.uint64["n"], m=dv.bool_["n"])
    a, b = np.array([-128, -7, -1, 0, 1, 25, 127], np.int8), np.array([[-9], [-1], [1], [2], [7], [100]], np.int8)
    table.check(a=a, b=b, u=np.array([0, 1, 2, 7, 2**63, 2**64 - 1, 2**64 - 9], np.uint64), m=a > 0)


def test_run_time_integers_compute_as_pythons_do():
    sizes = ["n + m", "3 - n", "n * m", "(n - 5) // (m + 1)", "(n - 5) % -3", "-n", "abs(n - m)", "n ** 2", "~n"]
    sizes += ["n < m", "n >= 2", "n != m", "(n > 1) & (m > 1)", "(n > 1) | (m > 1)", "(n > 1) + (m > 1)", "n & 6"]
    sizes += ["divmod(n, 2)", "n / 4", "2 ** n", "1 << n", "xp.minimum(n, m)", "xp.maximum(n, 3)", "x.size"]
    weak = [
        "x * n",
        "x / (n + 1)",
        "x * (1 / (n + 1))",
        "x * (n + 1) ** -0.5",
        "x * xp.sqrt(n)",
        "x * (n * np.int64(2))",
    ]
    weak += ["x.astype(np.int8) + n", "x.astype(np.int8) < n * 100", "x * x.sum().item()", "xp.asarray([n, 2, m])"]
    weak += ["(n / 2 > 1) + (m / 2 > 1)"]
    cases = [f"(lambda n, m: {case})(*x.shape)" for case in sizes + weak]
    table = Table([*cases, ("~(x.shape[0] >= 0)", "False")], x=dv.float32[None, None])
    for shape in (0, 0), (1, 4), (7, 2), (3, 3):
        table.check(x=noise(*shape))


def test_the_extremes_of_integers_stay_integers():
    n = dv.dim("n", min=2, max=9)
    assert isinstance(dv.minimum(n, 5), dv.Int) and isinstance(dv.clip(n, 3, 4), dv.Int)
    assert dv.minimum(n, 2) == 2 and dv.maximum(n, 9) == 9 and n > 1


def test_weights_and_numpys_functions():
    cases = ["w @ x.T", "x @ w.T", "w[0] - x", "np.float32(2) * x", "w[0] < x", "np.tanh(x)", "np.add(1, x)"]
    cases += ["np.sum(x, axis=1)", "np.concatenate([w, x])", "np.where(x > 0, x, w[0])", "x + [1, 2, 3]", "np.ndim(x)"]
    cases += ["x @ w[0]", "x + w.astype('>f4')[::-1, ::-1][0]"]
    table = Table(cases, {"w": noise(4, 3)}, x=dv.float32[None, 3])
    for n in 0, 5:
        table.check(x=noise(n, 3))


def test_augmented_assignment_keeps_the_dtype():
    def body(x):
        x += np.ones(3)
        return [x]

    assert machine(body, x=dv.float32[3])(noise(3)).dtype == np.float32


def test_a_weight_is_stored_once_and_copied(tmp_path):
    weight, x = noise(200, 200), noise(200, 200, seed=1)
    expected = x * weight + weight
    executable = compiled(lambda x: [x * weight + weight[:]], x=dv.float32[200, 200])
    weight[:] = 0
    np.testing.assert_allclose(dynvm.VirtualMachine(executable, device=DEVICE)(x), expected, atol=1e-5)
    executable.save(tmp_path / "model.dvm")
    assert (tmp_path / "model.dvm").stat().st_size < 1.5 * weight.nbytes


def test_a_buffer_that_changes_while_tracing_gives_each_of_its_values():
    def body(x, buffer=np.zeros(1000, np.float32)):  # noqa: B008
        for value in 1, 2:
            buffer[:] = value
            x = x + buffer
        return [x]

    assert (machine(body, x=dv.float32[1000])(np.zeros(1000, np.float32)) == 3).all()


def test_arrays_made_outside_a_model_can_be_used_in_any():
    weight = noise(3, 5)
    table, (low, _) = dv.asarray(weight).T * 2, dv.split(dv.arange(4), 2)
    for _ in range(2):
        vm = machine(lambda ids: [table[ids] + table[low].sum()], ids=dv.int32[None])
        np.testing.assert_allclose(vm(np.int32([4, 0])), weight.T[[4, 0]] * 2 + weight.T[:2].sum() * 2, atol=1e-5)


def test_dtypes_pass_for_numpys():
    assert dv.float32 == np.float32 and np.dtype("float32") == dv.float32 and dv.float32 != dv.int32
    assert np.zeros(1, dv.int8).dtype == np.int8
    assert repr(dv.float32[dv.dim("n") + 1, "m", None, 3]) == "float32[n + 1, m, None, 3]"
