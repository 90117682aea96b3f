import numpy as np
import pytest
from onnx.helper import make_node

from dynvm import DeviceError, InputError, UnsupportedError, backend
from tests.support import assert_same, model, noise


def test_inputs_come_as_a_list_a_dict_or_alone():
    x, w = noise(3), noise(1)
    prepared = backend.prepare(model("g (float[1] w, float[n] x) => (float[n] y) { y = Sub(x, w) }", w=w))
    for inputs in x, [x], [w, x], {"x": x}:
        assert_same(prepared.run(inputs)["y"], x - w)
    with pytest.raises(InputError, match="3 inputs given"):
        prepared.run([x, x, x])


def test_run_node_skips_absent_inputs_and_takes_an_opset():
    x = noise(4)
    assert_same(backend.run_node(make_node("Clip", ["x", "", "top"], ["y"]), [x, np.float32(0)]), [np.minimum(x, 0)])
    assert_same(backend.run_node(make_node("Clip", ["x"], ["y"], max=0.0), [x], opset_version=9), [np.minimum(x, 0)])
    assert_same(backend.run_node(make_node("SequenceLength", ["s"], ["n"]), [[x, x[:1]]]), [np.array(2)])


def test_devices():
    proto = model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    assert backend.is_compatible(proto) and not backend.is_compatible(proto, "TPU")
    assert backend.supports_device("CPU") and backend.supports_device("CUDA") in (True, False)
    with pytest.raises(DeviceError, match="the device 'TPU' is not available"):
        backend.run_model(proto, [noise(1)], "TPU")


@pytest.mark.parametrize(
    ("kind", "call", "opset", "message"),
    [
        ("string", "StringConcat(x, x)", 20, "operator StringConcat: .*\n.*nothing looks inside one"),
        ("float", "Cast<to = 8>(x)", 18, "string"),
        ("complex64", "Identity(x)", 18, "complex64"),
        ("float", "org.other.Sharpen(x)", 18, "operator org.other.Sharpen"),
        ("float", "Neg(x)", 999, "opset 999"),
        ("float", "Neg<fast = 1>(x)", 18, "attribute fast of Neg"),
        ("float", 'GridSample<mode = "linear">(x, x)', 16, "mode = 'linear'"),
        ("float", 'GridSample<padding_mode = "wrap">(x, x)', 20, "padding_mode = 'wrap'"),
        ("float", 'RoiAlign<mode = "min">(x, x, x)', 16, "mode = 'min'"),
        ("float", 'Resize<mode = "area">(x, , x)', 18, "mode = 'area'"),
        ("float", "ReverseSequence<batch_axis = 0>(x, x)", 18, "time_axis = 0"),
    ],
)
def test_what_is_lacking_is_refused_by_name(kind, call, opset, message):
    proto = model(f"g ({kind}[a, b, c, d] x) => (float[] y) {{ y = {call} }}", opset)
    assert not backend.is_compatible(proto)
    with pytest.raises(UnsupportedError, match=message):
        backend.prepare(proto)
