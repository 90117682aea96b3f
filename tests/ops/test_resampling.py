import functools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import dynvm
from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.ops.resampling import Blend, Magnify, Pick
from tests.support import assert_same, compiled, launches, model, noise, oracle

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
lengths = st.sampled_from([1, 2, 3, 4, 5, 7, 10, 16, 17, 35])
shapes = st.tuples(st.integers(1, 2), st.integers(1, 3), lengths, lengths)
factors = st.sampled_from([0.3, 0.5, 0.6, 0.7, 1.0, 1.3, 1.5, 2.0, 2.6, 3.0])


@functools.cache
def reference(graph, opset):
    return oracle(model(graph, opset))


def agree(graph, opset=19, **feed):
    (expected,) = reference(graph, opset)(feed)
    # ONNX Runtime copies where the shape stays, even if a region was to be cropped.
    assume("crop" not in graph or expected.shape != feed["x"].shape)
    assert_same(compiled(graph, opset)(**feed), expected, 2e-5)


def how(mode, transform, more=""):
    return f'mode = "{mode}", coordinate_transformation_mode = "{transform}"{more}'


def by_sizes(attributes, length=2, axes="axes = [2, 3], "):
    return f"g (float[n, c, h, w] x, int64[{length}] s) => (float[] y) {{ y = Resize<{axes}{attributes}>(x, , , s) }}"


def by_scales(attributes):
    return f"g (float[n, c, h, w] x, float[4] s) => (float[] y) {{ y = Resize<{attributes}>(x, , s) }}"


def by_constants(attributes, scales, dtype="float"):
    return f"""g ({dtype}[n, c, h, w] x) => ({dtype}[] y) {{
        s = Constant<value_floats = {[1.0, 1.0, *map(float, scales)]}>() y = Resize<{attributes}>(x, , s) }}"""


NEAREST = [(t, r) for t in ("half_pixel", "asymmetric") for r in ROUNDINGS]
NEAREST += [(t, ROUNDINGS[0]) for t in TRANSFORMS[1:4]]
METHODS = [how("nearest", t, f', nearest_mode = "{r}"') for t, r in NEAREST] + [how("linear", t) for t in TRANSFORMS]
METHODS += [how("cubic", "half_pixel"), how("cubic", "asymmetric", ", cubic_coeff_a = -0.5, exclude_outside = 1")]


@pytest.mark.parametrize("method", METHODS)
@given(shape=shapes, target=st.tuples(lengths, lengths))
def test_sizes_given_at_run_time(method, shape, target):
    agree(by_sizes(method), x=noise(*shape), s=np.array(target))


@pytest.mark.parametrize("method", [METHODS[0], METHODS[8], *METHODS[11:13], METHODS[-2]])
@given(shape=shapes, scales=st.tuples(factors, factors))
def test_scales_given_at_run_time(method, shape, scales):
    agree(by_scales(method), x=noise(*shape), s=np.float32([1, 1, *scales]))


@pytest.mark.parametrize("method", METHODS[:12])
@given(shape=shapes)
def test_whole_scales(method, shape):
    agree(by_constants(method, (2, 3)), x=noise(*shape))


@pytest.mark.parametrize("method", [METHODS[0], METHODS[11]])
@pytest.mark.parametrize("scales", [(0.5, 1.5), (0.7, 1.3)], ids=str)
@given(shape=shapes)
def test_fractional_scales(method, scales, shape):
    agree(by_constants(method, scales), x=noise(*shape))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude", [0, 1])
@given(shape=shapes, target=st.tuples(lengths, lengths))
def test_antialias(mode, exclude, shape, target):
    graph = by_sizes(how(mode, "half_pixel", f", antialias = 1, exclude_outside = {exclude}"))
    agree(graph, x=noise(*shape), s=np.array(target))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
@given(shape=shapes, target=st.tuples(lengths, lengths))
def test_keeping_the_aspect_ratio(policy, shape, target):
    agree(by_sizes(f'keep_aspect_ratio_policy = "{policy}"'), x=noise(*shape), s=np.array(target))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@given(shape=shapes, target=st.tuples(lengths, lengths), ends=st.sampled_from([(0.2, 0.9), (-0.3, 1.4), (0.8, 0.1)]))
def test_cropping(mode, shape, target, ends):
    assume(shape[2] != target[0] and shape[3] != target[1])
    graph = f"""g (float[n, c, h, w] x, float[8] roi, int64[4] s) => (float[] y) {{
        y = Resize<{how(mode, "tf_crop_and_resize")}, extrapolation_value = 9.0>(x, roi, , s) }}"""
    roi = np.float32([0, 0, ends[0], 0.1, 1, 1, ends[1], 1.2])
    agree(graph, x=noise(*shape), roi=roi, s=np.array([*shape[:2], *target]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("name", "opset"), [("Upsample", 9), ("Resize", 10)])
@given(shape=shapes, scales=st.tuples(factors, factors))
def test_older_versions(mode, name, opset, shape, scales):
    graph = f'g (float[n, c, h, w] x, float[4] s) => (float[] y) {{ y = {name}<mode = "{mode}">(x, s) }}'
    agree(graph, opset, x=noise(*shape), s=np.maximum(np.float32([1, 1, *scales]), name == "Upsample"))


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
@given(shape=shapes)
def test_empty_tensors_mean_absent(rounding, shape):
    graph = f"""g (float[n, c, h, w] x) => (float[] y) {{
        none = Constant<value = float[0] {{}}>() twice = Constant<value = int64[4] {{1, 1, 2, 2}}>()
        old = Shape(x) new = Mul(old, twice)
        y = Resize<{how("nearest", "tf_half_pixel_for_nn")}, nearest_mode = "{rounding}">(x, none, none, new) }}"""
    agree(graph, 11, x=noise(*shape))


def test_nearest_by_a_whole_factor_is_one_kernel():
    graph = by_constants(how("nearest", "asymmetric", ', nearest_mode = "floor"'), (8, 8), "uint8")
    assert launches(dynvm.compile(model(graph))) == ["magnify"]
    x = noise(2, 1, 3, 5, dtype=np.uint8)
    assert_same(compiled(graph)(x), x.repeat(8, 2).repeat(8, 3))


@pytest.mark.parametrize("method", [METHODS[0], METHODS[11], METHODS[-2]])
@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (1, 2, 0, 3), (1, 1, 3, 0)], ids=str)
def test_empty_inputs(method, shape):
    y = compiled(by_scales(method), 19)(noise(*shape), np.float32([1, 1, 2, 2]))
    assert y.shape == (*shape[:2], 2 * shape[2], 2 * shape[3])


def test_nan_stays_in_its_own_image():
    x = np.ones((2, 1, 2, 2), np.float32)
    x[1] = np.nan
    for method in METHODS[11], METHODS[-2]:
        assert_same(compiled(by_scales(method), 19)(x, np.float32([1, 1, 2, 2]))[0], np.ones((1, 4, 4), np.float32))


def test_another_layout():
    order = 0, 2, 3, 1
    assert Magnify((1, 1, 2, 3)).permuted(order) == Magnify((1, 2, 3, 1))
    assert Pick((2, 3)).permuted(order) == Pick((1, 2))
    assert Blend(3).permuted(order) == Blend(2)


def test_errors():
    x, sized, scaled = noise(1, 1, 2, 2), compiled(by_sizes(METHODS[0]), 19), compiled(by_scales(METHODS[0]), 19)
    with pytest.raises(ShapeError, match="a size is negative"):
        sized(x, np.array([2, -1]))
    with pytest.raises(ShapeError, match=r"cannot resize axis 2 .* it has no elements"):
        sized(x[:, :, :0], np.array([2, 2]))
    for scale in 0, -1, np.nan, np.inf:
        with pytest.raises(ShapeError, match="the scale for axis 3 is not positive, or is too large"):
            scaled(x, np.float32([1, 1, 1, scale]))
    with pytest.raises(ShapeError, match="sizes must have 2 entries"):
        compiled(by_sizes(METHODS[0], 3))
    with pytest.raises(UnsupportedError, match="only the nearest mode can resize bool"):
        compiled(by_constants('mode = "linear"', (2, 2), "bool"))
    with pytest.raises(ModelError, match="either scales or sizes"):
        compiled("g (float[n] x) => (float[] y) { y = Resize(x) }")


@pytest.mark.parametrize("call", ['DepthToSpace<mode = "DCR", ', 'DepthToSpace<mode = "CRD", ', "SpaceToDepth<"])
@given(shape=shapes)
def test_blocks(call, shape):
    graph = f"g (float[n, c, h, w] x) => (float[] y) {{ y = {call}blocksize = 3>(x) }}"
    agree(graph, x=noise(*np.multiply(shape, (1, 9, 1, 1) if "mode" in call else (1, 1, 3, 3))))
    with pytest.raises(ShapeError, match="is no multiple of"):
        compiled(graph, 19)(noise(1, 4, 4, 4))


def test_integers_are_rounded_and_saturate():
    x = np.uint8([0, 255, 255, 0, 7, 100]).reshape(1, 1, 1, 6)
    smooth = compiled(by_constants('mode = "cubic"', (1, 2)))(np.float32(x))
    assert smooth.min() < 0 and smooth.max() > 255
    assert_same(compiled(by_constants('mode = "cubic"', (1, 2), "uint8"))(x), np.uint8(smooth.round().clip(0, 255)))
