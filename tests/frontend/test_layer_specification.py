"""Corners of the layers' specifications that ONNX's own tests leave out."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import assert_same, machine, noise, oracle, single_node

floats = np.float32


def run(op, inputs, opset, runner=lambda proto: machine(proto).run, **attributes):
    inputs = [None if x is None else np.asarray(x) for x in inputs]
    proto, feed = single_node(op, inputs, opset=opset, **attributes)
    return runner(proto)(feed(inputs))[0]


def assert_as_onnx_runtime(op, inputs, opset, **attributes):
    assert_same(run(op, inputs, opset, **attributes), run(op, inputs, opset, oracle, **attributes))


@pytest.mark.parametrize("left, right", [((3, 4), (4,)), ((4,), (4, 2)), ((4,), (4,))])
def test_a_quantised_product_drops_the_axis_of_a_vector(left, right):
    a, b, scale, zero = noise(*left, dtype=np.uint8), noise(*right, dtype=np.uint8), floats([0.25]), np.uint8([3])
    assert_as_onnx_runtime("QLinearMatMul", [a, scale, zero, b, scale, zero, scale, zero], 21)


def test_each_row_keeps_its_own_scale_in_a_product_with_a_vector():
    a, scales, zeros = np.uint8([[1, 2], [3, 4], [5, 6]]), floats([1, 2, 4]), np.uint8([0, 1, 2])
    b, plain = np.uint8([1, 2]), [floats(1), np.uint8(0)]
    y = run("QLinearMatMul", [a, scales, zeros, b, *plain, *plain], 21)
    assert_same(y, np.uint8((a - zeros[:, None]) @ b * scales))


def test_a_quantised_product_of_8_bit_floats_keeps_fractions_and_saturates():
    float8 = ml_dtypes.float8_e4m3fn
    a, b, zero = np.array([[0.5, 0.25], [448, 448]], float8), np.array([[1.5], [2]], float8), np.array(0, float8)
    y = run("QLinearMatMul", [a, floats(1), zero, b, floats(1), zero, floats(2), zero], 21)
    assert y.dtype == float8
    assert y.astype(float).tolist() == [[0.625], [448]]


def test_an_integer_scale_divides_exactly():
    x = np.int32([5, 7, -9, 2**25 + 1])
    assert_same(run("QuantizeLinear", [x, np.int32(2), np.int8(1)], 21), np.int8([3, 5, -3, 127]))
    assert_same(run("QuantizeLinear", [x, np.int32(2**26), np.int8(0)], 21), np.int8([0, 0, 0, 1]))


@pytest.mark.parametrize("stash_type", [10, 16])
def test_a_narrow_stash_type_is_only_a_lower_bound(stash_type):
    inputs = [noise(2, 4, 3), noise(4), noise(4, seed=1)]
    y = run("GroupNormalization", inputs, 21, num_groups=2, stash_type=stash_type)
    assert_same(y, run("GroupNormalization", inputs, 21, oracle, num_groups=2))


def test_lrn_raises_a_negative_energy_to_a_whole_power():
    assert_as_onnx_runtime("LRN", [noise(2, 5, 2, 2)], 13, size=3, bias=-1.0, beta=1.0)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_the_border_of_an_image_reaches_to_infinity(mode):
    grid = floats([[[-np.inf], [-3], [3], [np.inf], [np.nan]]])
    y = run("GridSample", [floats([[[1, 2, 4, 8]]]), grid], 20, mode=mode, padding_mode="border")
    assert_same(y, floats([[[1, 1, 8, 8, np.nan]]]))


def test_a_lower_edge_that_is_exactly_on_a_bin_starts_there():
    for edge_bin in 3, 5, 15:  # of 20 Hz each
        weights = run("MelWeightMatrix", [8, 799, 16000, floats(20 * edge_bin), floats(7000)], 17)
        assert np.flatnonzero(weights[:, 0])[0] == edge_bin + 1
