"""Files as ONNX Runtime saves them, and the manual's lists beside its registry."""

import inspect
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as runtime

import dynvm
from docs import operators as manual
from dynvm.compiler.pipeline import optimise, passes
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.frontend.onnx.reader import NEWEST_OPSET
from dynvm.frontend.onnx.registry import EXTENSIONS, converter_named
from dynvm.frontend.onnx.resaving import is_for_one_processor
from dynvm.targets.registry import target_named
from tests.support import assert_same, machine, model, noise, oracle, single_node

LEVELS = onnxruntime.GraphOptimizationLevel
TUNED = {"winograd_conv", "packed_conv", "depthwise_conv", "packed_mat_mul", "attention"}

NETWORK = model(
    """g (float[n, 32, h, w] x) => (float[n, 32] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
        b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1], group = 32>(b, depthwise)
        gate = Sigmoid(c)
        d = Mul(c, gate)
        q = Reshape(d, by_head)
        k = Transpose<perm = [0, 1, 3, 2]>(q)
        products = MatMul(q, k)
        scores = Mul(products, scale)
        weights = Softmax(scores)
        mixed = MatMul(weights, q)
        rows = Reshape(mixed, by_channel)
        pooled = ReduceMean<keepdims = 0>(rows, last)
        e = Gemm(pooled, matrix, bias)
        y = Tanh(e)
    }""",
    filters=noise(32, 32, 3, 3) / 16,
    depthwise=noise(32, 1, 3, 3) / 3,
    matrix=noise(32, 32),
    bias=noise(32),
    scale=np.float32(0.25),
    by_head=np.int64([0, 2, -1, 16]),
    by_channel=np.int64([0, 32, -1]),
    last=np.int64([2]),
)


def saved(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.log_severity_level = 4
    onnxruntime.InferenceSession(NETWORK.SerializeToString(), options)
    return path


def tuned_kernels(source):
    """For each kernel, in order, the tuned operators in it."""
    nodes = optimise(import_onnx(source), passes(target_named("cpu"))).body.nodes
    return [TUNED.intersection(step.op.title for step in block.nodes) for node in nodes for block in node.blocks]


def test_an_optimised_file_has_the_kernels_of_the_plain_one(tmp_path):
    path = saved(tmp_path / "extended.onnx", LEVELS.ORT_ENABLE_EXTENDED)
    assert {"FusedConv", "QuickGelu", "FusedMatMul", "FusedGemm"} <= {
        node.op_type for node in onnx.load(path).graph.node
    }
    kernels = tuned_kernels(path)
    assert kernels == tuned_kernels(NETWORK)
    assert {"depthwise_conv", "attention", "packed_mat_mul"} < set().union(*kernels)


@pytest.mark.portable
@pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make conformance` runs it")
def test_an_optimised_file_gives_the_results_of_the_plain_one(tmp_path):
    vm = machine(saved(tmp_path / "extended.onnx", LEVELS.ORT_ENABLE_EXTENDED))
    for x in noise(1, 32, 4, 5), noise(2, 32, 1, 3):
        assert_same(vm.run({"x": x}), oracle(NETWORK)({"x": x}))


def test_the_ort_format_is_explained(tmp_path):
    with pytest.raises(
        dynvm.UnsupportedError, match=r"own \.ort format\n  hint: .*ORT_ENABLE_EXTENDED.*ends in \.onnx"
    ):
        dynvm.compile(saved(tmp_path / "model.ort", LEVELS.ORT_ENABLE_BASIC))


@pytest.mark.parametrize(
    ("domain", "op"),
    [("com.microsoft.nchwc", "ReorderInput"), ("com.ms.internal.nhwc", "Conv"), ("com.microsoft", "NhwcFusedConv")],
)
def test_a_layout_for_one_processor_is_explained(domain, op):
    with pytest.raises(dynvm.UnsupportedError, match=r"hint: .*one processor's layout.*ORT_ENABLE_EXTENDED"):
        dynvm.compile(single_node(op, [noise(1, 8, 2, 2)], domain=domain)[0])


def full_name(domain, op_type):
    return f"{domain}.{op_type}" if domain else op_type


def test_the_manual_names_every_kernel_of_the_cpu_that_is_left_out():
    kernels = {
        full_name(kernel.domain, kernel.op_name)
        for kernel in runtime.get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
    }
    of_onnx = {full_name(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}  # in the other tables
    lacking = {name for name in kernels - of_onnx if not converter_named(name, NEWEST_OPSET)}
    listed = {f"com.microsoft.{name}" for names in manual.LEFT_OUT.values() for name in names.split()}
    assert listed <= lacking
    assert all(map(is_for_one_processor, lacking - listed)), lacking - listed


def test_every_attribute_of_its_schemas_is_taken_with_its_default_or_named_as_refused():
    checked = 0
    for schema in runtime.get_all_operator_schema():
        name = full_name(schema.domain, schema.name)
        if name not in EXTENSIONS:
            continue
        parameters = inspect.signature(EXTENSIONS[name].function).parameters
        for key, attribute in schema.attributes.items():
            checked += 1
            assert key in EXTENSIONS[name].parameters or f"`{key}`" in manual.REFUSED.get(name, ""), (name, key)
            default = onnx.AttributeProto.FromString(attribute._default_value)
            if (
                key in parameters
                and default.type in (default.INT, default.FLOAT)
                and parameters[key].default is not None
            ):
                assert parameters[key].default == pytest.approx(onnx.helper.get_attribute_value(default)), (name, key)
    assert checked > 100
