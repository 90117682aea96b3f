"""Files that are broken are refused by name, and files that are merely untidy work."""

import numpy as np
import onnx
import pytest

import dynvm
from dynvm.errors import InputError, ModelError, ShapeError, UnsupportedError
from dynvm.frontend.onnx.reader import NEWEST_OPSET
from tests.support import assert_same, machine, model, noise


def scaling():
    return model("g (float[n, 300] x) => (float[n, 300] y) { y = Mul(x, w) }", w=noise(300))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*absent\.onnx: No such file"):
        dynvm.compile(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="Is a directory"):
        dynvm.compile(tmp_path)


@pytest.mark.parametrize("data", [b"", b"hello, world\n", b"\x89PNG\r\n\x1a\n" + bytes(20)])
def test_other_files_are_not_taken_for_models(tmp_path, data):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=r"m\.onnx is not an ONNX model"):
        dynvm.compile(tmp_path / "m.onnx")


def test_a_truncated_model_is_refused():
    data = scaling().SerializeToString()
    for length in range(1, len(data) - 20, 37):
        with pytest.raises(ModelError, match="truncated"):
            dynvm.compile(data[:length])


def test_a_compiled_file_and_other_objects_are_told_apart(tmp_path):
    dynvm.compile(scaling()).save(tmp_path / "m.dvm")
    with pytest.raises(ModelError, match=r"compiled already\n  hint: open it with dynvm\.load"):
        dynvm.compile(tmp_path / "m.dvm")
    with pytest.raises(InputError, match="not int"):
        dynvm.compile(3)


def test_everything_unsupported_is_listed_at_once():
    proto = model("""g (float[n] x, bool c) => (float[n] y) {
        [first] a = local.Foo(x) [second] b = local.Foo(a) [third] d = Relu<leak = 1>(b)
        y = If(c) <then_branch = t () => (float[n] z) { [inner] z = Unheard(d) },
                   else_branch = e () => (float[n] z) { z = Neg(d) }> }""")
    with pytest.raises(UnsupportedError) as caught:
        dynvm.compile(proto)
    assert str(caught.value).splitlines()[1:] == [
        '  operator local.Foo: node "first", node "second"',
        '  attribute leak of Relu: node "third"',
        '  operator Unheard: node "inner"',
    ]


@pytest.mark.parametrize(
    "body, message",
    [
        ("[one] a = Add(x, y) y = Neg(a)", 'the graph has a cycle\n  at node "one"'),
        ("[one] y = Neg(y)", "the graph has a cycle"),
        ("[one] y = Add(x, ghost)", "'ghost' is used but never defined\n  at node \"one\""),
        ("z = Neg(x)", "'y' is used but never defined\n  at an output of the graph"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x)", "an input is missing, or there are too many"),
        ('y = Where(x, "", x)', "an input is missing"),
        ("y, z = Neg(x)", "the node has 2 outputs, but its operator gives 1"),
        ("y = Concat(x, x)", "attribute axis is missing"),
        ("y = Softmax<axis = 1.5>(x)", "attribute axis has the wrong type"),
        ("y = Gelu(x)", "opset 18 has no Gelu"),
    ],
)
def test_a_malformed_graph_is_refused(body, message):
    with pytest.raises(ModelError, match=message):
        dynvm.compile(model(f"g (float[n] x) => (float[n] y) {{ {body} }}"))


@pytest.mark.parametrize("opset", [0, NEWEST_OPSET + 1])
def test_an_unknown_opset_is_refused(opset, monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 99)
    with pytest.raises(UnsupportedError, match=f"the model uses opset {opset}"):
        dynvm.compile(model("g (float[n] x) => (float[n] y) { y = Neg(x) }", opset))


def test_a_size_that_cannot_fit_names_the_node():
    with pytest.raises(ShapeError, match=r'3 versus 4\n  at node "/block/Add" \(Add\)'):
        dynvm.compile(model('g (float[3] a, float[4] b) => (float[] y) { ["/block/Add"] y = Add(a, b) }'))


def test_nodes_may_be_listed_out_of_order():
    assert_same(machine(model("g (float[n] x) => (float[n] y) { y = Neg(a) a = Abs(x) }"))(noise(3)), -abs(noise(3)))


def test_outputs_may_repeat_or_be_inputs_or_initializers():
    proto = model("g (float[n] x) => (float[] y, float[] x, float[] y, float[] w) { y = Neg(x) }", w=noise(2))
    assert_same(machine(proto)(noise(3)), [-noise(3), noise(3), -noise(3), noise(2)])


def test_any_name_works(tmp_path):
    names = ["a:0", "a/0", "a_0", "123", "lambda", "größe", 'say "{x}"\n%s', "kernel", "n0"]
    inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [name]) for name in names]
    node = onnx.helper.make_node("Concat", names, ["out put"], name=names[6], axis=0)
    graph = onnx.helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name="out put")])
    dynvm.compile(onnx.helper.make_model(graph)).save(tmp_path / "m.dvm")
    feed = {name: noise(n) for n, name in enumerate(names)}
    assert_same(dynvm.VirtualMachine(dynvm.load(tmp_path / "m.dvm")).run(feed), [np.concatenate(list(feed.values()))])


def test_stale_annotations_are_ignored():
    vm = machine(
        model("""g (float[n, m] x) => (float[1, 4] y, int64[5] s) <float[1, 4] a> {
        a = Neg(x) s = Shape(a) y = Abs(a) }""")
    )
    assert_same(vm(noise(3, 7)), [abs(noise(3, 7)), np.array([3, 7])])


@pytest.mark.parametrize("size", ["None", "-1"])
def test_one_name_may_stand_for_many_sizes(size):
    vm = machine(model(f"g (float[{size}, {size}] a, float[{size}, {size}] b) => (float[] y) {{ y = MatMul(a, b) }}"))
    assert_same(vm(noise(2, 3), noise(3, 5)), noise(2, 3) @ noise(3, 5))


def test_an_initializer_that_is_an_input_can_be_overridden():
    graph = "g (float[n] x, float scale, int64[2] to) => (float[] y) { a = Mul(x, scale) y = Reshape(a, to) }"
    vm, x = machine(model(graph, scale=np.float32(2), to=[2, -1])), noise(6)
    assert_same(vm.run({"x": x}), [2 * x.reshape(2, 3)])
    assert_same(vm.run({"x": x, "to": np.array([6, 1]), "scale": np.float32(3)}), [3 * x.reshape(6, 1)])
    assert_same(vm.run({"x": x}), [2 * x.reshape(2, 3)])


def test_data_that_does_not_fit_its_shape_is_refused():
    proto = scaling()
    proto.graph.initializer[0].dims[0] = 301
    with pytest.raises(ModelError, match=r"the data of tensor 'w' does not fit its shape \[301\]"):
        dynvm.compile(proto)


@pytest.fixture
def split_model(tmp_path):
    (tmp_path / "model").mkdir()
    onnx.save(scaling(), tmp_path / "model/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return tmp_path / "model/m.onnx"


def test_external_data_is_found_beside_the_model(split_model):
    assert_same(machine(split_model)(noise(2, 300)), noise(2, 300) * noise(300))
    with pytest.raises(ModelError, match="hint: give the model's path"):
        dynvm.compile(split_model.read_bytes())


def test_short_or_missing_external_data_is_named(split_model):
    split_model.with_name("w.bin").write_bytes(bytes(100))
    with pytest.raises(ModelError, match="tensor 'w' does not fit its shape"):
        dynvm.compile(split_model)
    split_model.with_name("w.bin").unlink()
    with pytest.raises(ModelError, match=r"cannot read .*w\.bin, which holds tensor 'w'"):
        dynvm.compile(split_model)


@pytest.mark.parametrize("location", ["../w.bin", "sub/../../w.bin", "{folder}/w.bin"])
def test_external_data_outside_the_folder_is_refused(split_model, tmp_path, location):
    split_model.with_name("w.bin").rename(tmp_path / "w.bin")
    proto = onnx.load(split_model, load_external_data=False)
    (entry,) = (entry for entry in proto.graph.initializer[0].external_data if entry.key == "location")
    entry.value = location.format(folder=tmp_path)
    split_model.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        dynvm.compile(split_model)
