"""The operators that ONNX Runtime's quantiser writes, against integer arithmetic in NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from dynvm.errors import DynvmError
from tests.quantised import assert_within_a_step, floats_of, levels, levels_of, long, sums_of
from tests.support import assert_same, machine, model, noise, oracle, single_node

F = np.float32
BYTES = ["uint8", pytest.param("int8", marks=long)]


def extended(graph, weights):
    proto = model(graph.replace("ms.", "com.microsoft."), **weights)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


def softmax(x, axes):
    powers = np.exp(x - x.max(axes, keepdims=True))
    return powers / powers.sum(axes, keepdims=True)


def dynamically(x):
    low, high = min(x.min(), F(0)), max(x.max(), F(0))
    scale = (high - low) / F(255) if high > low else F(1)
    zero = np.uint8(np.rint(-low / scale))
    return levels_of(x, scale, zero), scale, zero


@pytest.mark.parametrize("dtype", BYTES)
def test_the_operators_from_bytes_to_bytes(dtype):
    lowest = np.iinfo(dtype).min
    s, t, u, fine = F(0.05), F(0.02), F(0.07), F(1 / 256)
    z, w, v, bottom = (np.array(lowest + n, dtype) for n in (100, 140, 120, 0))
    names = "add mul sigmoid leaky where concat softmax flat mean whole pool peaks".split()
    vm = machine(
        extended(
            f"""g ({dtype}[n, 4, h, 6] a, {dtype}[n, 4, h, 6] b, bool[6] c)
                => ({", ".join(f"{dtype}[] {name}" for name in names)}) {{
            add = ms.QLinearAdd(a, s, z, b, t, w, u, v)
            mul = ms.QLinearMul(a, s, z, b, t, "", u)
            sigmoid = ms.QLinearSigmoid(a, s, z, fine, bottom)
            leaky = ms.QLinearLeakyRelu<alpha = 0.3>(a, s, z, t, w)
            where = ms.QLinearWhere(c, a, s, z, b, t, w, u, v)
            concat = ms.QLinearConcat<axis = 1>(s, z, a, s, z, b, t, w)
            softmax = ms.QLinearSoftmax<opset = 13, axis = 1>(a, s, z, fine, bottom)
            flat = ms.QLinearSoftmax<opset = 11, axis = 2>(a, s, z, fine, bottom)
            mean = ms.QLinearReduceMean<axes = [1], keepdims = 0>(a, s, z, t, w)
            whole = ms.QLinearGlobalAveragePool<channels_last = 1>(a, s, z, t, w)
            pool = ms.QLinearAveragePool<kernel_shape = [2, 1], strides = [2, 1], channels_last = 1>(a, s, z, t, w)
            peaks = ms.NhwcMaxPool<kernel_shape = [2, 1], strides = [2, 1]>(a) }}""",
            {"s": s, "t": t, "u": u, "fine": fine, "z": z, "w": w, "v": v, "bottom": bottom},
        )
    )
    for n, h in (1, 1), (3, 11):
        a, b, c = levels(n, 4, h, 6, dtype=dtype), levels(n, 4, h, 6, dtype=dtype, seed=1), noise(6, dtype=bool)
        x, y = floats_of(a, s, z), floats_of(b, t, w)
        *scaled, peaks = vm(a, b, c)
        expected = [
            levels_of(x + y, u, v),
            levels_of(x * floats_of(b, t, 0), u, np.zeros_like(v)),
            levels_of(1 / (1 + np.exp(-x)), fine, bottom),
            levels_of(np.where(x < 0, 0.3 * x, x), t, w),
            levels_of(np.where(c, x, y), u, v),
            np.concatenate([a, levels_of(y, s, z)], 1),
            levels_of(softmax(x, 1), fine, bottom),
            levels_of(softmax(x, (2, 3)), fine, bottom),
            levels_of(x.mean(1), t, w),
            levels_of(x.mean((1, 2), keepdims=True), t, w),
            levels_of(x.reshape(n, 2, 2, h, 6).mean(2), t, w),
        ]
        for actual, wanted in zip(scaled, expected, strict=True):
            assert_within_a_step(actual, wanted, share=0.3)  # These scales make many ties.
        assert_same(scaled[5][:, :4], a)
        assert_same(peaks, a.reshape(n, 2, 2, h, 6).max(2))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("uint8", "int8"),
        pytest.param("int8", "int8", marks=long),
        pytest.param("uint8", "uint8", marks=long),
        pytest.param("int8", "uint8", marks=long),
    ],
)
def test_the_products(left, right):
    b, t, w = levels(37, 21, dtype=right), np.abs(noise(21)) / 100, levels(21, dtype=right)
    s, z, u = F(0.03), np.array(77, left), F(0.5)
    c, bias = noise(21, dtype=np.int32) * 1000, noise(21)
    vm = machine(
        extended(
            f"""g ({left}[m, 37] a, float[m, 37] x) => (float[] plain, {left}[] again, float[] scaled, float[] dyn) {{
            plain = ms.QGemm<alpha = 0.5>(a, s, z, b, t, w, c)
            again = ms.QGemm<transB = 1>(a, s, z, turned, t, w, c, u, z)
            scaled = ms.MatMulIntegerToFloat(a, b, s, t, z, w, bias)
            dyn = ms.DynamicQuantizeMatMul(x, b, t, w, bias) }}""",
            {"b": b, "turned": b.T, "t": t, "w": w, "s": s, "z": z, "u": u, "c": c, "bias": bias},
        )
    )
    for rows in 1, 19:
        a, x = levels(rows, 37, dtype=left), noise(rows, 37)
        sums = sums_of(a, z, b, w)
        plain, again, scaled, dynamic = vm(a, x)
        assert_same(plain, ((sums + c) * 0.5 * s * t).astype(F), 1e-6)
        assert_within_a_step(again, levels_of((sums + c) * s * t, u, z))
        assert_same(scaled, (sums * s * t + bias).astype(F), 1e-6)
        q, step, zero = dynamically(x)
        assert_same(dynamic, (sums_of(q, zero, b, w) * step * t + bias).astype(F), 1e-6)


def test_the_twins_of_linear_quantisation():
    s, t, wide, narrow = F(0.001), F([0.5, 0.25, 1]), np.uint16(30000), np.array([-3, 0, 2], ml_dtypes.int4)
    graph = """g (float[n, 3] x) => (uint16[] q, float[] y, float[] coarse) {
        q = ms.QuantizeLinear(x, s, wide) y = ms.DequantizeLinear(q, s, wide)
        few = ms.QuantizeLinear<axis = 1>(x, t, narrow) coarse = ms.DequantizeLinear<axis = 1>(few, t, narrow) }"""
    x = noise(40, 3) * F(20)
    q = levels_of(x, s, wide)
    zeros = narrow.astype(F)
    coarse = (np.clip(np.rint(x / t) + zeros, -8, 7) - zeros) * t
    vm = machine(extended(graph, {"s": s, "t": t, "wide": wide, "narrow": narrow}))
    assert_same(vm(x), [q, (q.astype(F) - F(wide)) * s, coarse], 0)


def as_onnx_runtime(op, inputs, varying, outputs=1, tolerance=1e-5, **attributes):
    fixed = set(range(len(inputs))) - set(varying)
    proto, feed = single_node(op, inputs, outputs, 21, "com.microsoft", fixed, **attributes)
    assert_same(machine(proto).run(feed(inputs)), oracle(proto)(feed(inputs)), tolerance)


def weights(*shape):
    """They have 7 bits, since ONNX Runtime saturates sums of larger ones on some processors."""
    return levels(*shape, dtype="int8") // 2


@pytest.mark.parametrize("by_column", [True, pytest.param(False, marks=long)])
def test_attention(by_column):
    scale = np.abs(noise(36)) / 300 if by_column else np.array(F(0.003))
    zero = noise(36, dtype=np.int8) // 8 if by_column else None
    past = None if by_column else noise(2, 2, 3, 4, 4)
    inputs = [levels(2, 7, 12), weights(12, 36), noise(36), np.array(F(0.02)), scale, np.int32([7, 4])]
    inputs += [np.array(120, np.uint8), zero, past]
    as_onnx_runtime("QAttention", inputs, [0, 5, 8], 1 if by_column else 2, num_heads=3, unidirectional=1 - by_column)


def test_embedding():
    ids, mask = levels(2, 5).astype(np.int32) % 11, np.int32([[1] * 5, [1, 1, 1, 0, 0]])
    tables = [levels(*shape, seed=seed) for seed, shape in enumerate([(11, 16), (8, 16), (2, 16), (16,), (16,)])]
    scales = [np.array(F(step)) for step in (0.01, 0.02, 0.005, 0.01, 0.003)]
    zeros = [np.array(zero, np.uint8) for zero in (128, 90, 3, 0, 200)]
    as_onnx_runtime("QEmbedLayerNormalization", [ids, ids % 2, *tables, mask, *scales, *zeros], [0, 1, 7], 2)


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=long)])
def test_lstm(count):
    """The scales are by column in the one direction, and one for each of the two."""
    shape = (1, 20) if count == 1 else (2,)
    parameters = [(np.abs(noise(*shape)) + F(1)) / 200, np.zeros(shape, np.int8)]
    inputs = [noise(4, 3, 6), weights(count, 6, 20), weights(count, 5, 20), noise(count, 40), None]
    inputs += [noise(count, 3, 5), noise(count, 3, 5, seed=1), None, *parameters, *parameters]
    direction = "forward" if count == 1 else "bidirectional"
    as_onnx_runtime("DynamicQuantizeLSTM", inputs, [0, 5, 6], 3, 1e-4, hidden_size=5, direction=direction)


@long
def test_a_convolution_with_channels_last():
    x, z = levels(2, 5, 6, 4), np.array(100, np.uint8)
    inputs = [
        x,
        np.array(F(0.02)),
        z,
        weights(6, 4, 3, 3),
        np.array(F(0.01)),
        np.array(0, np.int8),
        np.array(F(0.1)),
        z,
    ]
    as_onnx_runtime("QLinearConv", [*inputs, noise(6, dtype=np.int32)], [0], channels_last=1, pads=[1, 0, 1, 0])


@long
def test_a_product_of_16_bits():
    as_onnx_runtime("MatMulInteger16", [levels(3, 2, dtype="int16"), levels(2, 4, dtype="int16") // 2], [0])


@pytest.mark.parametrize(
    ("dtype", "bits", "block_axis", "has_zeros"),
    [
        ("uint8", 4, 1, True),
        *(
            pytest.param(*case, marks=long)
            for case in [
                ("uint8", 4, 1, False),
                ("uint8", 8, 1, False),
                ("uint8", 2, 1, True),
                ("uint4", 4, 1, False),
                ("int4", 4, 0, True),
            ]
        ),
    ],
)
def test_gathering_blocks(dtype, bits, block_axis, has_zeros):
    is_packed = dtype == "uint8"

    def codes(rows, columns):
        if is_packed:
            return levels(rows, -(-columns * bits // 8))
        return (levels(rows, columns).astype(np.int16) % 16 - 8 * (dtype == "int4")).astype(getattr(ml_dtypes, dtype))

    blocks = (40, 3) if block_axis else (3, 48)
    inputs = [
        codes(40, 48),
        np.int64([[0, 39, -1], [17, 5, -24]]),
        noise(*blocks),
        codes(*blocks) if has_zeros else None,
    ]
    as_onnx_runtime("GatherBlockQuantized", inputs, [1], bits=bits, block_size=16, quantize_axis=block_axis)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("QLinearSigmoid", [levels(2), F([1, 2]), None, F(1)], {}, "a scale must be one number"),
        ("QLinearSigmoid", [noise(2), F(1), None, F(1)], {}, "expected int8 or uint8"),
        ("QLinearSigmoid", [levels(2), F(1), np.int8(0), F(1)], {}, "their zero point is int8"),
        ("QLinearConcat", [F(1), np.uint8(0), levels(2), F(1)], {"axis": 0}, "followed by its scale"),
        ("MatMulIntegerToFloat", [noise(2, 2), levels(2, 2), F(1), F(1)], {}, "takes int8 or uint8"),
    ],
)
def test_refusals(op, inputs, attributes, message):
    inputs = [x if x is None else np.asarray(x) for x in inputs]
    proto, _ = single_node(op, inputs, 1, 21, "com.microsoft", range(1, len(inputs)), **attributes)
    with pytest.raises(DynvmError, match=message):
        machine(proto)
