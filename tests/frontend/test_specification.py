"""What the specification says and ONNX's own tests do not try."""

import inspect

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import dynvm
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.frontend.onnx.reader import NEWEST_OPSET
from dynvm.frontend.onnx.registry import CONVERTERS, converter_named
from tests.support import assert_same, machine, model, noise, oracle, single_node

SCHEMAS = [
    schema
    for schema in onnx.defs.get_all_schemas_with_history()
    if not schema.domain and schema.name in CONVERTERS and schema.since_version <= NEWEST_OPSET
]


def is_default(value, attribute):
    wanted = helper.get_attribute_value(attribute.default_value)
    if isinstance(wanted, float):
        return value is not None and np.float32(value) == wanted
    return np.array_equal(value, wanted.decode() if isinstance(wanted, bytes) else wanted)


def test_every_attribute_is_taken_with_the_default_of_each_version():
    refused, differing = set(), set()
    for schema in SCHEMAS:
        converter = converter_named(schema.name, schema.since_version)
        parameters = inspect.signature(converter.function).parameters
        for name, attribute in schema.attributes.items():
            if name not in converter.parameters:
                refused.add(name)
            elif name in parameters and not attribute.required:
                own = parameters[name].default
                assert own is not inspect.Parameter.empty, (schema.name, name)
                if attribute.default_value.type and not is_default(own, attribute):
                    differing.add(schema.name)
    assert not refused
    by_opset = {"Clip", "DFT", "GridSample", "Hardmax", "LogSoftmax", "Softmax"}
    assert differing <= by_opset | {"BatchNormalization"}  # whose `is_test` goes by the number of outputs


@pytest.mark.parametrize("op, opset", [("Clip", 7), ("Softmax", 12), ("LogSoftmax", 7), ("Hardmax", 11)])
def test_old_defaults(op, opset):
    x = noise(2, 3, 4)
    x[0, 0, 0] = -np.inf
    proto, feed = single_node(op, [x], opset=opset)
    np.testing.assert_allclose(machine(proto)(x), oracle(proto)(feed([x]))[0], rtol=1e-5)


def test_operators_of_one_input_take_every_type_that_they_allow():

    refused, tried = [], set()
    for schema in SCHEMAS:
        if schema.max_input != 1 or schema.attributes:
            continue
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        for kind in allowed[schema.inputs[0].type_str]:
            if not kind.startswith("tensor") or "string" in kind or "complex" in kind or (schema.name, kind) in tried:
                continue
            tried.add((schema.name, kind))
            dtype = helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind[7:-1].upper()))
            x = np.ones((2, 2, 2), dtype)
            try:
                import_onnx(single_node(schema.name, [x], opset=schema.since_version)[0])
            except dynvm.DynvmError:
                refused.append((schema.name, kind))
    assert len(tried) > 300 and not refused


@pytest.mark.parametrize(
    "op, opset, inputs, attributes",
    [
        ("Erf", 9, [np.int32([-9, -1, 0, 2, 9])], {}),
        ("Gemm", 13, [np.int32([[1], [-3]]), np.int32([[3]]), np.int32([1])], {"alpha": 0.5, "beta": 0.5}),
        ("Gemm", 13, [np.uint32([[2]]), np.uint32([[3]]), np.uint32([1])], {"beta": -1.0}),
        ("BlackmanWindow", 17, [np.array(4)], {"output_datatype": onnx.TensorProto.INT32}),
    ],
)
def test_integers_are_rounded_once(op, opset, inputs, attributes):
    proto, feed = single_node(op, inputs, opset=opset, **attributes)
    assert_same(machine(proto).run(feed(inputs)), ReferenceEvaluator(proto).run(None, feed(inputs)))


def test_mod_of_floats_has_the_sign_of_the_divisor():
    a, b = np.meshgrid(np.float32([-4, -3, -0.0, 0, 3, 4]), np.float32([-np.inf, -3, 3, np.inf]))
    found = machine(single_node("Mod", [a, b], opset=28)[0])(a, b)
    assert found.tobytes() == np.mod(a, b).tobytes()


def test_statistics_may_be_stashed_in_bfloat16():
    inputs = [noise(2, 5), noise(5)]
    proto, feed = single_node("LayerNormalization", inputs, 2, stash_type=onnx.TensorProto.BFLOAT16)
    y, mean = machine(proto).run(feed(inputs))
    assert_same([y], oracle(single_node("LayerNormalization", inputs)[0])(feed(inputs)))
    assert mean.dtype == ml_dtypes.bfloat16
    assert_same(mean.astype(np.float32), inputs[0].mean(1, keepdims=True), 1e-2)


@pytest.mark.parametrize("first, second", [(11, 13), (13, 11), (1, 13)])
def test_the_last_version_of_a_domain_counts(first, second):
    proto = model("g (float[a, b, c] x) => (float[a, b, c] y) { y = Softmax(x) }", first)
    proto.opset_import.append(helper.make_opsetid("ai.onnx", second))
    share = 0.5 if second == 13 else 0.25
    assert_same(machine(proto)(np.ones((1, 2, 2), np.float32)), np.full((1, 2, 2), share, np.float32))


@pytest.mark.parametrize(
    "imports, node, message",
    [
        ('"": 0', "Neg", "the function f uses opset 0"),
        ('"": 99', "Neg", "the function f uses opset 99"),
        ('"com.microsoft": 2', "com.microsoft.Gelu", "version 2 of com.microsoft"),
    ],
)
def test_the_versions_that_a_function_imports_are_checked(imports, node, message):
    proto = model(f"""g (float[n] x) => (float[n] y) {{ y = local.f(x) }}
        <domain: "local", opset_import: [{imports}]> f (x) => (y) {{ y = {node}(x) }}""")
    with pytest.raises(dynvm.UnsupportedError, match=message):
        dynvm.compile(proto)


def test_a_branch_may_list_its_initializers_as_inputs():
    proto = model("""g (bool c, float x) => (float y) {
        y = If(c) <then_branch = t (float w = {3.0}) => (float z) { z = Mul(x, w) },
                   else_branch = e () => (float z) { z = Neg(x) }> }""")
    proto.ir_version = 3  # which requires that
    vm = machine(proto)
    assert [vm(np.array(c), np.float32(2)) for c in (True, False)] == [6, -2]


def with_sparse_weights(indices, as_attribute=False):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    proto = model("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    if as_attribute:
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        proto.graph.sparse_initializer.append(sparse)
    return proto


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("as_attribute", [False, True])
def test_sparse_weights(indices, as_attribute):
    proto, feed = with_sparse_weights(indices, as_attribute), {"x": noise(2, 3)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [1], [[0, 3], [1, 0]], [[0], [1]], [0.0, 1.0]])
def test_sparse_indices_that_do_not_fit_are_refused(indices):
    with pytest.raises(dynvm.ModelError, match=r"the sparse tensor 'w' cannot fill its shape \[2, 3\]"):
        dynvm.compile(with_sparse_weights(indices))


@pytest.mark.parametrize("dtype", [np.float32, bool, ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float6_e2m3fn])
def test_external_data_needs_no_length(tmp_path, dtype):
    w = np.array([1, 0, 1, 1, 0]).astype(dtype)
    proto = model("g () => (float[5] y) { y = Cast<to = 1>(w) }", 29, w=w)
    (tensor,) = proto.graph.initializer
    (tmp_path / "w.bin").write_bytes(b"head" + tensor.raw_data + b"the next tensor")
    onnx.external_data_helper.set_external_data(tensor, "w.bin", offset=4)
    tensor.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    assert_same(machine(tmp_path / "m.onnx")(), w.astype(np.float32))
