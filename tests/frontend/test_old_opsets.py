"""Opsets 1 to 6 beside NumPy, since ONNX Runtime no longer runs them, and the experimental operators beside it."""

import numpy as np
import onnx
import pytest

import dynvm
from dynvm.frontend.onnx.importer import import_onnx
from tests.support import assert_same, machine, model, noise, oracle

pytestmark = pytest.mark.portable

X = noise(2, 3, 3, 3)  # Three axes have one size, so that lining up with the wrong one still fits.
V = noise(3)
CHANNELS = V[:, None, None]


def old_model(lines, opset, **weights):
    """Each line is a node, or what follows `=` in one. Its results are the model's, and its input is `x`."""
    nodes = [line if line[0].islower() else f"y{n} = {line}" for n, line in enumerate(lines)]
    outputs = ", ".join(node.split(" = ")[0] for node in nodes)
    return model(f"g (float[n, 3, h, w] x) => ({outputs}) {{ {' '.join(nodes)} }}", opset, **weights)


def give(expected, opset, **weights):
    assert_same(machine(old_model(expected, opset, **weights)).run({"x": X}), list(expected.values()))


def test_broadcasting_from_an_axis():
    expected = {
        "Add<broadcast = 1, axis = 1>(x, v)": X + CHANNELS,
        "Sub<broadcast = 1>(x, v)": X - V,
        "Mul<broadcast = 1, axis = 0>(x, m)": X * noise(2, 3)[:, :, None, None],
        "Div<broadcast = 1, axis = 3>(x, two)": X / 2,
        "Pow<broadcast = 1>(x, two)": X * X,
        "Less<broadcast = 1, axis = 2>(x, v)": X < V[:, None],
        "PRelu(x, v)": np.where(X < 0, X * CHANNELS, X),
        "Gemm<broadcast = 1, transB = 1, beta = 2.0>(x, w, v)": X.reshape(2, 27) @ noise(3, 27).T + 2 * V,
    }
    give(expected, 6, v=V, m=noise(2, 3), two=np.float32([[2]]), w=noise(3, 27))


def test_a_file_from_before_opsets_has_the_first():
    proto = old_model(["Concat(x, x)"], 1)
    del proto.opset_import[:]
    proto.ir_version = 2
    assert_same(machine(proto)(X), np.concatenate([X, X], 1))
    assert not proto.opset_import
    proto.ir_version = 3
    with pytest.raises(dynvm.ModelError, match="lacks a graph or an opset"):
        import_onnx(proto)


def test_first_versions():
    expected = {
        "Relu<consumed_inputs = [0]>(x)": np.maximum(X, 0),
        "Sum<consumed_inputs = [0, 0]>(x, x)": X + X,
        "Clip<max = 0.5>(x)": np.minimum(X, 0.5),
        "Selu(x)": 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X)),
        'Cast<to = "INT32">(x)': X.astype(np.int32),
        "Concat(x, x)": np.concatenate([X, X], 1),
        "Reshape<shape = [0, -1]>(x)": X.reshape(2, 27),
        "Pad<paddings = [0, 0, 1, 0, 0, 0, 0, 2]>(x)": np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)]),
        "Tile(x, two, one)": np.tile(X, (1, 2, 1, 1)),
        "Upsample<height_scale = 2.0, width_scale = 3.0>(x)": X.repeat(2, 2).repeat(3, 3),
        "LpPool<kernel_shape = [1, 3], p = 1.5>(x)": (abs(X) ** 1.5).sum(3, keepdims=True) ** (1 / 1.5),
        "GlobalLpPool<p = 0.5>(x)": (abs(X) ** 0.5).sum((2, 3), keepdims=True) ** 2,
        "Dropout<is_test = 1>(x)": X,
        "ConstantFill<value = 2.0, extra_shape = [2], dtype = 7>(x)": np.full((*X.shape, 2), 2),
        "ConstantFill<input_as_shape = 1>(shape)": np.zeros((2, 1), np.float32),
        "GivenTensorFill<values = [1.0, 2.0], shape = [2, 1]>()": np.float32([[1], [2]]),
    }
    give(expected, 1, one=np.float32(1), two=np.float32(2), shape=np.int64([2, 1]))


def test_split_takes_its_lengths_as_floats():
    proto = old_model(["a, b = Split<axis = 1>(x, lengths)", "c, d = Split(x)"], 1, lengths=np.float32([1, 2]))
    assert_same(machine(proto).run({"x": X}), [X[:, :1], X[:, 1:], X[:1], X[1:]])


def test_test_and_training_modes():
    lines = [
        "BatchNormalization<is_test = 1, spatial = 0>(x, v, v, v, s)",
        "BatchNormalization(x, v, v, v, s)",
        "trained, a, b, c, d = BatchNormalization<momentum = 0.5>(x, v, v, v, s)",
        "dropped, mask = Dropout<ratio = 0.25>(x)",
    ]
    *normalised, dropped, mask = machine(old_model(lines, 6, v=V, s=V * V)).run({"x": X})
    mean, variance = X.mean((0, 2, 3)), X.var((0, 2, 3))
    tested, trained = (
        (X - centre[:, None, None]) / np.sqrt(spread[:, None, None] + 1e-5) * CHANNELS + CHANNELS
        for centre, spread in ((V, V * V), (mean, variance))
    )
    assert_same(normalised, [tested, tested, trained, (V + mean) / 2, (V * V + variance) / 2, mean, variance])
    assert set(mask.flat) == {0, 1}
    assert_same(dropped, X * mask / 0.75)


def test_output_sequence_changes_nothing():
    text = "g (float[t, 2, 3] x) => (y, h) {{ y, h = GRU<hidden_size = 2{}>(x, w, r) }}"
    weights = {"w": noise(1, 6, 3), "r": noise(1, 6, 2)}
    feed = {"x": noise(4, 2, 3)}
    old = model(text.format(", output_sequence = 1"), 3, **weights)
    assert_same(machine(old).run(feed), oracle(model(text.format(""), 7, **weights))(feed))


def test_experimental_operators():
    lines = [
        "Affine<alpha = 2.0, beta = 0.5>(x)",
        "Scale<scale = 3.0>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
        "ThresholdedRelu<alpha = 0.5>(x)",
        "ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)",
        "Crop<border = [1, 0, 0, 2]>(x)",
        "Crop<border = [0, 1, 0, 0], scale = [2, 1]>(x)",
        "DynamicSlice(x, starts, ends, axes)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels = 1, normalize_variance = 0>(x)",
    ]
    proto = old_model(lines, 8, starts=np.int64([1]), ends=np.int64([9]), axes=np.int64([2]))
    vm, peer = machine(proto), oracle(proto)
    for x in X, noise(1, 3, 5, 4):
        assert_same(vm.run({"x": x}), peer({"x": x}))
    with pytest.raises(dynvm.ShapeError, match="cannot take -1 elements from 0 on along axis 2"):
        vm.run({"x": noise(1, 3, 1, 4)})


def test_in_ir_version_3_an_initializer_is_no_input():
    proto = old_model(["Add<broadcast = 1, axis = 1>(x, v)"], 3, v=V)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("v", onnx.TensorProto.FLOAT, [3]))
    proto.ir_version = 3
    assert_same(machine(proto)(X), X + CHANNELS)
    assert [spec.name for spec in dynvm.compile(proto).inputs] == ["x"]


@pytest.mark.parametrize(
    ("line", "opset", "message"),
    [
        ("Add<broadcast = 1, axis = 4>(x, v)", 6, r"cannot line \[3\] up with .* from axis 4 on"),
        ("Add<broadcast = 1>(v, x)", 6, "cannot broadcast"),
        ("Add<broadcast = 1>(x, v)", 7, "attribute broadcast of Add"),
        ("Relu<consumed_inputs = [0]>(x)", 6, "attribute consumed_inputs of Relu"),
        ('Cast<to = "REAL">(x)', 1, "to is 'REAL', which names no dtype"),
        ("LpPool(x)", 1, "kernel_shape is missing"),
        ("BatchNormalization<is_test = 0, spatial = 0>(x, v, v, v, v)", 6, "not supported in training mode"),
        ("Crop<border = [1]>(x)", 1, "need 4 and 2 entries"),
    ],
)
def test_refusals(line, opset, message):
    with pytest.raises(dynvm.DynvmError, match=message):
        import_onnx(old_model([line], opset, v=V))
