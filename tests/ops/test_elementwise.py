import math

import numpy as np
import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dynvm.errors import DataError, ModelError, ShapeError
from dynvm.ir import dtypes
from tests.support import assert_same, compiled, machine, model, noise, oracle, sizes, small_sizes

NAMES = {dtype.numpy: onnx.TensorProto.DataType.Name(dtype.code).lower() for dtype in dtypes.ALL}
NUMBERS = [dtype for dtype in NAMES if dtype.kind != "b"]
INTEGERS = [dtype for dtype in NUMBERS if dtype.kind != "f"]
FLOATS = [dtype for dtype in NUMBERS if dtype.kind == "f"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def several(inputs, calls, opset=18):
    """A VM with one output for each of `calls`."""
    outputs = ", ".join(f"float[] y{n}" for n in range(len(calls)))
    return compiled(f"g ({inputs}) => ({outputs}) {{ {' '.join(f'y{n} = {c}' for n, c in enumerate(calls))} }}", opset)


def extremes(dtype):
    if dtype.kind == "f":
        info = np.finfo(dtype)
        return np.array(
            [0, -0.0, 1, -1, 2.5, -3.5, 300.7, 1e10, -1e10, info.max, info.tiny, np.inf, -np.inf, np.nan], dtype
        )
    if dtype.kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.array([n for n in (0, 1, -1, 2, 7, -7, 100, info.min, info.min + 1, info.max) if n >= info.min], dtype)


@st.composite
def broadcastable(draw, count):
    full = draw(st.tuples(small_sizes, sizes))
    return [tuple(draw(st.sampled_from([n, n, 1])) for n in full) for _ in range(count)]


@pytest.mark.parametrize("dtype", NAMES, ids=str)
@given(shapes=broadcastable(3))
@example(shapes=[(1, 0), (0, 1), (1, 1)])
def test_any_unknown_size_may_broadcast(dtype, shapes):
    kind = NAMES[dtype]
    vm = compiled(f"""g (bool[a, b] c, {kind}[d, e] x, {kind}[f, h] y) => ({kind}[] z, bool[] same) {{
        z = Where(c, x, y) same = Equal(z, y) }}""")
    c, x, y = (noise(*shape, dtype=t, seed=n) for n, (shape, t) in enumerate(zip(shapes, (bool, dtype, dtype))))
    assert_same(vm(c, x, y), [np.where(c, x, y), np.where(c, x, y) == y])


def test_sizes_that_do_not_broadcast_are_named():
    with pytest.raises(ShapeError, match=r"shapes \[2, 3\] and \[4\] cannot be broadcast: 3 versus 4"):
        several("float[a, b] x, float[c] y", ["Add(x, y)"])(noise(2, 3), noise(4))


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_arithmetic_on_extreme_values(dtype):
    binary = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
    binary |= {"Less": np.less, "GreaterOrEqual": np.greater_equal}
    unary = {"Neg": np.negative, "Abs": np.abs, "Sign": np.sign}
    calls = [f"{op}(x, y)" for op in binary] + [f"{op}(y)" for op in unary]
    x, y = extremes(dtype)[:, None], extremes(dtype)
    expected = [f(x, y) for f in binary.values()] + [f(y) for f in unary.values()]
    for call, *pair in zip(calls, several(f"{NAMES[dtype]}[n, 1] x, {NAMES[dtype]}[m] y", calls)(x, y), expected):
        np.testing.assert_array_equal(*pair, call, strict=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_truncates_and_never_traps(dtype):
    vm = several(f"{NAMES[dtype]}[n, 1] x, {NAMES[dtype]}[m] y", ["Div(x, y)", "Mod(x, y)", "Mod<fmod = 1>(x, y)"])
    x, y = extremes(dtype)[:, None], extremes(dtype)[1:]
    y = y[y != 0]
    assert_same(vm(x, y), [(x - np.fmod(x, y)) // y, x % y, np.fmod(x, y)])
    with pytest.raises(DataError, match="integer division by zero"):
        vm(x, np.zeros(1, dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_remainders(dtype):
    vm = several(f"{NAMES[dtype]}[n, 1] x, {NAMES[dtype]}[m] y", ["Div(x, y)", "Mod(x, y)", "Mod<fmod = 1>(x, y)"])
    x, y = extremes(dtype)[:, None], extremes(dtype)
    for pair in zip(vm(x, y), [x / y, x % y, np.fmod(x, y)]):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("dtype", [np.dtype("uint8"), np.dtype("int32"), np.dtype("uint64")], ids=str)
def test_bits(dtype):
    calls = [
        'BitShift<direction = "LEFT">(x, y)',
        'BitShift<direction = "RIGHT">(x, y)',
        "BitwiseXor(x, y)",
        "BitwiseNot(x)",
    ]
    x, y = extremes(dtype)[:, None], np.array([0, 1, 7, 8, 31, 32, 63, 64, 100], dtype)
    assert_same(several(f"{NAMES[dtype]}[n, 1] x, {NAMES[dtype]}[m] y", calls)(x, y), [x << y, x >> y, x ^ y, ~x])


def converted(x, dtype):
    if x.dtype.kind != "f" or dtype.kind in "fb":
        return x.astype(dtype)
    info = np.iinfo(dtype)
    return np.array([0 if v != v else int(max(info.min, min(v, info.max))) for v in x.tolist()], dtype)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("dtype", NAMES, ids=str)
def test_casts_wrap_integers_and_saturate_floats(dtype, constant):
    x, outputs = extremes(dtype), ", ".join(f"float[] y{each.code}" for each in dtypes.ALL)
    body = " ".join(f"y{each.code} = Cast<to = {each.code}>(x)" for each in dtypes.ALL)
    if constant:
        results = machine(model(f"g () => ({outputs}) {{ {body} }}", x=x)).run({})
    else:
        results = compiled(f"g ({NAMES[dtype]}[n] x) => ({outputs}) {{ {body} }}")(x)
    for actual, target in zip(results, NAMES):
        np.testing.assert_array_equal(actual, converted(x, target), strict=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_constant_integers_wrap_as_they_do_at_run_time(dtype):
    ops = ["Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod = 1>", "Min", "Less", "BitwiseAnd"]
    x, y = extremes(dtype)[-6:, None], extremes(dtype)[extremes(dtype) != 0]
    outputs, body = (
        ", ".join(f"float[] z{n}" for n in range(len(ops))),
        " ".join(f"z{n} = {op}(x, y)" for n, op in enumerate(ops)),
    )
    expected = [x + y, x - y, x * y, (x - np.fmod(x, y)) // y, x % y, np.fmod(x, y), np.minimum(x, y), x < y, x & y]
    assert_same(machine(model(f"g () => ({outputs}) {{ {body} }}", x=x, y=y)).run({}), expected)


FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in "Sqrt Exp Log Sin Cos Tan Sinh Cosh Tanh Floor Ceil Round".split()},
    **{f"A{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh".split()},
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_are_accurate_over_the_whole_range(dtype):
    x = np.concatenate([extremes(dtype), *(noise(40, dtype=dtype) * scale for scale in (1e-6, 1, 10, 100))])
    results = several(
        f"{NAMES[dtype]}[n] x", [f"{op}(x)" for op in FUNCTIONS], min(29, onnx.defs.onnx_opset_version())
    )(x)
    for actual, (op, function) in zip(results, FUNCTIONS.items()):
        expected, info = function(x.astype(np.float64)).astype(dtype), np.finfo(dtype)
        np.testing.assert_allclose(actual, expected, 16 * info.eps, 2 * info.tiny, err_msg=op, strict=True)


@pytest.mark.parametrize(
    "call",
    "LeakyRelu<alpha=0.3>(x) Elu<alpha=2.0>(x) Selu(x) HardSigmoid(x) HardSwish(x) ThresholdedRelu(x) Softsign(x) "
    'Mish(x) Gelu(x) Gelu<approximate="tanh">(x) PRelu(x,x) Mean(x,x,x) IsNaN(x) IsInf<detect_negative=0>(x)'.split(),
)
def test_activations(call):
    proto = model(f"g (float[n] x) => ({'bool' if call.startswith('Is') else 'float'}[n] y) {{ y = {call} }}", 20)
    feed = {"x": np.append(noise(67) * 4, np.float32([0, np.nan, np.inf, -np.inf] if call.startswith("Is") else [0]))}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))


def test_clip_stops_at_the_largest_float_in_old_opsets():
    vm = several("float[n] x", ["Clip<min = 0.0>(x)"], 7)
    assert_same(vm(np.float32([-1, np.inf])), np.float32([0, np.finfo(np.float32).max]), 0)


def test_clip_takes_either_limit_and_prefers_the_upper():
    vm = several("float[n] x, float low, float high", ["Clip(x, low, high)", 'Clip(x, "", high)', "Clip(x, high, low)"])
    x, low, high = noise(33), np.float32(-0.5), np.float32(0.25)
    assert_same(vm(x, low, high), [x.clip(low, high), x.clip(None, high), np.full_like(x, low)])


@pytest.mark.parametrize("dtype", [np.dtype("int32"), np.dtype("int64")], ids=str)
def test_integer_powers(dtype):
    vm = several(f"{NAMES[dtype]}[n, 1] x, {NAMES[dtype]}[m] y", ["Pow(x, y)"])
    x, y = np.arange(-3, 4, dtype=dtype)[:, None], np.array([0, 1, 2, 5, 19, 39, 62], dtype)
    assert_same(vm(x, y), x**y)
    assert_same(vm(x[2:5], np.array([64, 129], dtype)), np.array([[1, -1], [0, 0], [1, 1]], dtype))
    assert_same(
        vm(np.array([[-1], [1], [2]], dtype), np.array([-1, -2], dtype)), np.array([[-1, 1], [1, 1], [0, 0]], dtype)
    )


def test_float_powers():
    x, y = extremes(np.dtype("float32"))[:, None], np.float32([0, 1, -1, 2, 3, 0.5, -2.5, np.inf, np.nan])
    np.testing.assert_allclose(
        several("float[n, 1] x, float[m] y", ["Pow(x, y)"])(x, y), x**y, 1e-5, 1e-37, strict=True
    )


@pytest.mark.parametrize(
    "call, message",
    [
        ("Add(x, i)", "add needs inputs of one dtype, but has float32, int32"),
        ("Exp(i)", "exp cannot take int32"),
        ("Not(i)", "a logical operator cannot take int32"),
        ("Where(i, x, x)", "a condition must be bool, not int32"),
        ("LeakyRelu<alpha = 0.5>(i)", "needs the number 0.5, which int32 cannot hold"),
        ("IsInf(i)", "needs the number -inf, which int32 cannot hold"),
    ],
)
def test_a_wrong_dtype_is_refused(call, message):
    with pytest.raises(ModelError, match=message):
        several("float[n] x, int32[n] i", [call])


def test_nothing_is_divided_by_zero_in_an_empty_sum():
    vm = compiled("""g (int64[n, m] x) => (int64[n, 1] y) <int64[1] axis = {1}> {
        width = Shape<start = 1>(x) shares = Div(x, width) y = ReduceSum(shares, axis) }""")
    assert_same(vm(np.zeros((2, 0), np.int64)), np.zeros((2, 1), np.int64))
    assert_same(vm(np.array([[4, 7]])), np.array([[5]]))
