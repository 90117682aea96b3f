"""The onnx package's own node tests, through `dynvm.backend`: a fixed sample, or all with `make conformance`."""

import os
import re
import warnings
import zlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import dynvm
from dynvm import backend

ONE_IN = int(os.environ.get("DYNVM_CONFORMANCE_ONE_IN", "25"))
SHARES = 1 if ONE_IN > 1 else 16  # each process that takes a share spends some seconds on making the cases

# All that dynvm refuses of the suite, by the name of the case. Each must be refused when it is compiled.
UNSUPPORTED = {
    r"string_(concat|split)|strnorm|regex_full_match|tfidf": "operators on text",
    r"adagrad|adam|momentum|flexattention(?!.*expanded)": "the domains for training and previews",
    r"image_decoder": "decoding images is no tensor computation",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "ONNX Runtime gives another answer",
}
# These run, but their values cannot be compared.
INCOMPARABLE = {
    r"bernoulli|training_dropout(?!_zero)": "the values are those of one random generator",
    r"small_log_probability_float16.*expanded": "the expansion underflows in float16, in ONNX's own evaluator too",
}


def listed(case, reasons):
    return any(re.search(pattern, case.name) for pattern in reasons)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def plain(value):
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def assert_close(actual, expected, case):
    """ONNX's runner has its own, which fails on any sequence that holds a scalar."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, case)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if listed(case, INCOMPARABLE):
            return
        if "float" not in expected.dtype.name:
            np.testing.assert_array_equal(actual, expected)
        else:
            # A few steps of the type, which the order of rounding alone can cause.
            rtol = max(case.rtol, {"float16": 4e-3, "bfloat16": 2**-6}.get(expected.dtype.name, 0))
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, max(case.atol, 1e-6))


def check(case):
    if listed(case, UNSUPPORTED):
        assert not backend.is_compatible(case.model), "it is listed as unsupported"
        with pytest.raises(dynvm.UnsupportedError):
            backend.prepare(case.model)
        return
    prepared = backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        assert_close(prepared.run(plain(inputs)), plain(outputs), case)


@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests(cases, share):
    chosen = [case for case in cases if zlib.crc32(case.name.encode()) % ONE_IN == 0 or listed(case, UNSUPPORTED)]
    failures = []
    for case in chosen[share::SHARES]:
        try:
            check(case)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    assert chosen
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    "name",
    [
        "argmax_no_keepdims_example",
        "dropout_default_ratio",
        "flatten_negative_axis2",
        "lstm_batchwise",
        "maxpool_2d_same_upper",
        "nonzero_example",
        "sequence_map_extract_shapes",
        "split_2d_uneven_split_opset18",
    ],
)
def test_a_case_passes_with_the_shapes_of_its_inputs_erased(cases, name):
    (case,) = (case for case in cases if case.name == f"test_{name}")
    erased = onnx.ModelProto.FromString(case.model.SerializeToString())
    for kind in (given.type for given in erased.graph.input):
        item = kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind
        item.tensor_type.ClearField("shape")
    prepared = backend.prepare(erased)
    for inputs, outputs in case.data_sets:
        assert_close(prepared.run(plain(inputs)), plain(outputs), case)
