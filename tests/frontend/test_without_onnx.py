"""What the front end does by itself so as not to import `onnx`, beside what `onnx` does."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from dynvm.errors import ModelError
from dynvm.frontend.onnx.files import read_tensor
from dynvm.frontend.onnx.schemas import schema_for
from dynvm.ir import dtypes


def test_a_compile_does_not_import_onnx_yet_shares_its_classes(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18]>
        f (float[n, 2] x) => (float[n, 2] y) <float[2] w = {1, 2}> { m = Mul(x, w) y = LeakyRelu<alpha = 0.5>(m) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert schema_for("Mul", 18)  # This puts the schemas in the cache.
    code = """if True:
        import sys, dynvm
        print(dynvm.VirtualMachine(dynvm.compile(sys.argv[1]))([[-2, 3]]), {"onnx", "ml_dtypes"} & set(sys.modules))
        import onnx
        print(dynvm.VirtualMachine(dynvm.compile(onnx.load(sys.argv[1])))([[-2, 3]]), hasattr(onnx, "onnx_pb"))"""
    shown = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.onnx"], text=True)
    assert shown.splitlines() == ["[[-1.  6.]] set()", "[[-1.  6.]] True"]


def test_each_opset_has_the_schemas_that_onnx_gives():
    for name, domain in {(each.name, each.domain) for each in onnx.defs.get_all_schemas()}:
        for opset in range(1, onnx.defs.onnx_opset_version() + 1):
            ours = schema_for(name, opset, domain)
            assert (ours is not None) == onnx.defs.has(name, opset, domain)
            if ours:
                theirs = onnx.defs.get_schema(name, opset, domain)
                assert (ours.min_inputs, ours.max_inputs) == (theirs.min_input, theirs.max_input)
                kinds = {key: onnx.AttributeProto.AttributeType.Name(kind) for key, kind in ours.attributes.items()}
                assert kinds == {key: attribute.type.name for key, attribute in theirs.attributes.items()}


@pytest.mark.parametrize("dtype", [*dtypes.ALL, *dtypes.NARROW], ids=str)
def test_a_tensor_reads_the_same_in_either_encoding(dtype):
    array = np.array([[1, 0, 1], [1, 1, 0]]).astype(dtype.numpy)
    for tensor in onnx.numpy_helper.from_array(array), onnx.helper.make_tensor("t", dtype.code, (2, 3), array):
        found, expected = read_tensor(tensor, None).data, onnx.numpy_helper.to_array(tensor)
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
        tensor.dims[0] = 20
        with pytest.raises(ModelError, match="does not fit its shape"):
            read_tensor(tensor, None)
