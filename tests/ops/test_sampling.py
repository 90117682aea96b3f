import functools

import numpy as np
import pytest

from dynvm import DataError, ShapeError
from tests.support import assert_same, compiled, machine, model, noise, oracle


def compare(graph, feeds, opset=20):
    expected = oracle(model(graph, opset))
    for feed in feeds:
        assert_same(compiled(graph, opset).run(feed), expected(feed))


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    [("bilinear", "zeros", 0), ("bicubic", "reflection", 1), ("bicubic", "border", 0), ("nearest", "reflection", 0)],
)
def test_grid_sample(mode, padding, aligned):
    graph = f"""g (float[n, c, h, w] x, float[m, a, b, r] grid) => (float[] y) {{
        y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {aligned}>(x, grid) }}"""
    shapes = [(2, 3, 5, 4, 3, 7), (1, 1, 2, 9, 1, 17), (0, 2, 3, 3, 2, 2), (1, 2, 3, 3, 0, 2)]
    compare(graph, [{"x": noise(*s[:4]), "grid": 2 * noise(s[0], *s[4:], 2)} for s in shapes], 16)
    x, far = noise(1, 1, 1, 1), np.float32([np.nan, np.inf, -1e30, 0, 0, 0]).reshape(1, 1, 3, 2)
    assert_same(compiled(graph, 16)(x, far)[..., 2], x[..., 0])


def boxes(count):
    return np.sort(np.abs(noise(count, 2, 2)) * 9 - 2, axis=1).reshape(count, 4)


@pytest.mark.parametrize(("opset", "settings"), [(10, 'mode = "max"'), (16, "spatial_scale = 0.5")])
def test_roi_align(opset, settings):
    graph = f"""g (float[n, c, h, w] x, float[r, k] rois, int64[s] images) => (float[] y) {{
        y = RoiAlign<output_height = 2, output_width = 3, {settings}>(x, rois, images) }}"""
    feeds = [
        {"x": noise(2, 3, h, 9), "rois": boxes(r), "images": np.arange(r) % 2} for h, r in [(7, 9), (1, 1), (4, 0)]
    ]
    compare(graph, feeds, opset)
    with pytest.raises(DataError, match="index -1 is out of range for an axis of size 2"):
        compiled(graph, opset)(noise(2, 3, 4, 4), boxes(1), [-1])
    with pytest.raises(ShapeError, match="a region is too large"):
        compiled(graph, opset)(noise(2, 3, 4, 4), [[0, 0, np.inf, 1]], [0])


@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_of_many_channels(samples):
    graph = f"""g (float[n, 37, h, w] x, float[r, 4] rois, int64[s] images) => (float[] y) {{
        y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = {samples}>(x, rois, images) }}"""
    feeds = [{"x": noise(2, 37, h, 9), "rois": boxes(r), "images": np.arange(r) % 2} for h, r in [(7, 30), (1, 0)]]
    whole = {"x": noise(1, 37, 70, 90), "rois": np.float32([[0, 0, 90, 70]]), "images": np.array([0])}
    compare(graph, [*feeds, whole], 16)
    with pytest.raises(DataError, match="index 2 is out of range for an axis of size 2"):
        compiled(graph, 16)(noise(2, 37, 4, 4), boxes(1), [2])


def test_neighbours_are_summed_without_being_stored():
    graph = """g (float[n, c, h, w] x, float[r, 4] rois, int64[s] images) => (float[] y) {
        y = RoiAlign(x, rois, images) }"""
    vm = machine(model(graph), "cpu", memory_limit=100_000)
    assert vm(noise(1, 500, 20, 20), [[0, 0, 20, 20]] * 10, [0] * 10).shape == (10, 500, 1, 1)


def test_max_roi_pool():
    graph = """g (float[n, c, h, w] x, float[r, k] rois) => (float[] y) {
        y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, rois) }"""
    rois = np.float32(np.c_[np.arange(12) % 2, boxes(12).round()])
    compare(graph, [{"x": noise(2, 3, h, 6), "rois": rois[:r]} for h, r in [(7, 12), (1, 1)]])
    assert compiled(graph, 20)(noise(2, 3, 4, 4), rois[:0]).shape == (0, 3, 2, 3)


def test_deformable_convolution_with_whole_offsets_is_a_shifted_convolution():
    window = "<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 2]"
    vm = compiled(
        f"""g (float[n, 4, h, w] x, float[6, 2, 2, 3] k, float[m, o, a, b] offset, float[6] bias) => (float[] y) {{
        y = DeformConv{window}, offset_group = 4>(x, k, offset, bias) }}""",
        19,
    )
    plain = oracle(
        model(f"g (float[n, 4, h, w] x, float[] k, float[] b) => (float[] y) {{ y = Conv{window}>(x, k, b) }}")
    )
    for shape in (2, 4, 5, 7), (1, 4, 1, 3), (0, 4, 3, 3):
        x, k, bias = noise(*shape), noise(6, 2, 2, 3), noise(6)
        x[..., 0] = 0
        (expected,) = plain({"x": np.roll(x, -1, 3), "k": k, "b": bias})
        offset = np.zeros((shape[0], 48, *expected.shape[2:]), np.float32)
        offset[:, 1::2] = 1
        assert_same(vm(x, k, offset, bias), expected)


def test_col2im():
    graph = """g (float[n, c, l] x, int64[2] image, int64[2] block) => (float[] y) {
        y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 2]>(x, image, block) }"""
    pair = functools.partial(np.array, dtype=np.int64)
    cases = [((2, 12, 15), (5, 7), (2, 3)), ((1, 1, 3), (1, 1), (1, 1))]
    compare(graph, [{"x": noise(*x), "image": pair(image), "block": pair(block)} for x, image, block in cases])
    assert compiled(graph, 20)(noise(0, 12, 15), [5, 7], [2, 3]).shape == (0, 2, 5, 7)
    with pytest.raises(ShapeError, match=r"the input has shape \[2, 12, 14\], but must have \[2, 12, 15\]"):
        compiled(graph, 20)(noise(2, 12, 14), [5, 7], [2, 3])


def test_small_operators_at_any_size():
    graph = """g (float[a, b, c, d] x, int64[n] lengths) => (float[] p, float[] q, float[] r, float[] s) {
        p = Hardmax(x)  q = LRN<size = 3, alpha = 0.5>(x)  r = ReverseSequence(x, lengths)
        peaks, places = MaxPool<kernel_shape = [1, 2], strides = [1, 2]>(x)
        s = MaxUnpool<kernel_shape = [1, 2], strides = [1, 2]>(peaks, places) }"""
    compare(graph, [{"x": noise(a, b, 2, 4), "lengths": np.arange(b) % a + 1} for a, b in [(3, 5), (1, 1)]], 11)
    assert [y.shape for y in compiled(graph, 11)(noise(2, 0, 2, 4), np.arange(0))] == [(2, 0, 2, 4)] * 4
    for length in -1, 3:
        with pytest.raises(DataError, match="out of range"):
            compiled(graph, 11)(noise(2, 1, 2, 4), [length])
