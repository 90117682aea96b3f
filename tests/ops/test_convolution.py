import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dynvm
from dynvm.vm.devices import target_of
from tests.support import GPU, assert_same, compiled, launches, machine, model, noise, oracle


def convolution(op, rank, weights, bias=None, **attributes):
    """The model for an image of unknown size; the weights are constant."""
    channels = weights.shape[0] if op == "ConvTranspose" else weights.shape[1] * attributes.get("group", 1)
    dims, kind = ", ".join("?" * rank), "double" if weights.dtype == np.float64 else "float"
    spelled = ", ".join(f"{key} = {value!r}".replace("'", '"') for key, value in attributes.items())
    graph = f"""g ({kind}[?, {channels}, {dims}] x) => ({kind}[?, ?, {dims}] y) {{
        y = {op}{f"<{spelled}>" if spelled else ""}(x, w{"" if bias is None else ", b"}) }}"""
    return model(graph, w=weights, **({} if bias is None else {"b": bias}))


def transposed_by_hand(x, w, strides, dilations, pads, extra, groups):
    rank, each = len(strides), x.shape[1] // groups
    axes = zip(x.shape[2:], w.shape[2:], strides, dilations, extra)
    y = np.zeros((len(x), w.shape[1] * groups, *(s * (n - 1) + d * (k - 1) + 1 + e for n, k, s, d, e in axes)))
    for g, tap in itertools.product(range(groups), np.ndindex(w.shape[2:])):
        places = [slice(t * d, t * d + s * (n - 1) + 1, s) for t, d, s, n in zip(tap, dilations, strides, x.shape[2:])]
        own = slice(g * each, (g + 1) * each)
        part = np.einsum("nc...,cm->nm...", x[:, own], w[own, :, *tap])
        y[:, g * w.shape[1] : (g + 1) * w.shape[1], *places] += part
    return y[..., *(slice(a, n - b) for a, b, n in zip(pads[:rank], pads[rank:], y.shape[2:]))].astype(x.dtype)


@st.composite
def geometry(draw):
    rank = draw(st.integers(1, 3))

    def each(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    groups, channels, filters = draw(
        st.sampled_from([(1, 1, 1), (1, 3, 5), (1, 32, 17), (1, 2, 48), (2, 3, 2), (3, 1, 2), (5, 1, 1), (19, 1, 1)])
    )
    return rank, each(1, 4), each(1, 3), each(1, 2), each(0, 2, 2 * rank), groups, channels, filters


@settings(max_examples=20)
@given(geometry(), st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]), st.booleans())
def test_convolution_serves_every_image_size(shape, auto_pad, biased):
    rank, window, strides, dilations, pads, groups, channels, filters = shape
    dilations = [1] * rank if auto_pad.startswith("SAME") else dilations  # which ONNX Runtime insists on
    padding = {"pads": pads} if auto_pad == "NOTSET" else {"auto_pad": auto_pad}
    w, bias = noise(groups * filters, channels, *window), noise(groups * filters) if biased else None
    proto = convolution("Conv", rank, w, bias, strides=strides, dilations=dilations, group=groups, **padding)
    vm, expected = machine(proto), oracle(proto)
    for batch, more in (1, 0), (2, 1), (1, 4), (3, [150, 21, 9][rank - 1]):
        x = noise(batch, groups * channels, *(d * (k - 1) + 1 + more for k, d in zip(window, dilations)))
        assert_same(vm.run({"x": x}), expected({"x": x}))
    assert vm(x[:0]).shape == (0, *expected({"x": x})[0].shape[1:])


@settings(max_examples=12)
@given(geometry(), st.data())
def test_transposed_convolution_sweep(shape, data):
    rank, window, strides, dilations, pads, groups, channels, filters = shape
    strides = [1] * (rank - 2) + strides[-2:]  # each stride can multiply the number of kernels
    extra = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    w, bias = noise(groups * channels, filters, *window), noise(groups * filters)
    given_as = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": extra, "group": groups}
    vm = machine(convolution("ConvTranspose", rank, w, bias, **given_as))
    for batch, size in (1, 1), (2, 2), (1, 5), (2, [70, 11, 6][rank - 1]):
        x = noise(batch, groups * channels, *[size] * rank)
        axes = zip(window, strides, dilations, extra, pads, pads[rank:])
        if all(s * (size - 1) + d * (k - 1) + 1 + e > a + b for k, s, d, e, a, b in axes):
            y = transposed_by_hand(x, w, strides, dilations, pads, extra, groups)
            assert_same(vm(x), y + bias.reshape(-1, *[1] * rank))
        else:
            with pytest.raises(dynvm.ShapeError, match="the output would have the sizes"):
                vm(x)


def test_transposed_convolution_with_256_channels():
    w, x = noise(256, 256, 4, 4) / 16, noise(1, 256, 6, 5)
    vm = machine(convolution("ConvTranspose", 2, w, strides=[2, 2], pads=[1, 1, 1, 1]))
    assert_same(vm(x), transposed_by_hand(x, w, [2, 2], [1, 1], [1] * 4, [0, 0], 1))


@pytest.mark.parametrize(
    ("window", "filters"),
    [*((window, 3) for window in [(2, 2), (3, 3), (4, 4), (5, 5), (2, 3), (3, 2), (1, 2)]), ((1, 1), 1), ((3, 3), 1)],
)
def test_transposed_convolution_as_tensorflow_exports_it(window, filters):
    w, x = noise(*window, filters, 8), noise(1, 16, 16, 8)
    graph = f"""g (float[?, ?, ?, 8] x, int64[4] shape) => (float[?, ?, ?, ?] y) <int64[4] zeros = {{0, 0, 0, 0}}> {{
        first = Transpose<perm = [0, 3, 1, 2]>(x)
        weights = Transpose<perm = [3, 2, 0, 1]>(w)
        whole = ConvTranspose<strides = {list(window)}>(first, weights)
        last = Transpose<perm = [0, 2, 3, 1]>(whole)
        y = Slice(last, zeros, shape)
    }}"""
    vm, shape = machine(model(graph, w=w)), [1, 16 * window[0], 16 * window[1], filters]
    expected = np.einsum("nhwc,ijmc->nhiwjm", x, w).reshape(shape)
    assert_same(vm(x, shape), expected)
    assert_same(vm(x, [1, shape[1] - 1, shape[2], filters]), expected[:, :-1])


@pytest.mark.parametrize(
    "setting",
    [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}, {"output_shape": [10, 8]}],
)
@pytest.mark.parametrize("window", [(3, 4), (1, 3)])
def test_transposed_convolution_works_out_its_padding(setting, window):
    proto = convolution("ConvTranspose", 2, noise(2, 3, *window), strides=[2, 2], **setting)
    feed = {"x": noise(1, 2, 5, 4)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))


@settings(max_examples=10)
@given(st.sampled_from(["Conv", "ConvTranspose"]), *[st.integers(1, 4)] * 3, st.integers(4, 20))
def test_weights_of_unknown_shape(op, channels, filters, window, size):
    graph = f"""g (float[?, ?, ?] x, float[?, ?, ?] w, float[?] b) => (float[?, ?, ?] y) {{
        y = {op}<group = 2, strides = [2], pads = [1, 0]>(x, w, b) }}"""
    assume(size > window)
    w = noise(2 * filters, channels, window) if op == "Conv" else noise(2 * channels, filters, window)
    feed = {"x": noise(2, 2 * channels, size), "w": w, "b": noise(2 * filters)}
    assert_same(compiled(graph).run(feed), oracle(model(graph))(feed))


def test_the_weights_fix_an_unknown_number_of_channels():
    proto = model("g (float[n, c, h, w] x) => (float[] y) { y = Conv<strides = [2, 2]>(x, k) }", k=noise(20, 3, 3, 3))
    executable = dynvm.compile(proto)
    vm, feed = dynvm.VirtualMachine(executable), {"x": noise(2, 3, 5, 150)}
    assert launches(executable) == ["planar_conv", "transpose"]
    assert_same(vm.run(feed), oracle(proto)(feed))
    with pytest.raises(dynvm.ShapeError, match="the input has 4 channels, but the weights are for 3"):
        vm(noise(1, 4, 5, 5))


def test_pooled_regions_keep_channels_last_through_a_scatter_and_into_a_dense_layer():
    graph = """g (float[1, 16, h, w] x, float[r, 4] rois, int64[r] images, int64[r, 16, 2, 3] at) => (float[] y) {
        pooled = RoiAlign<output_height = 2, output_width = 3>(x, rois, images)
        merged = ScatterElements(blank, at, pooled)
        rows = Flatten(merged)
        y = MatMul(rows, k)
    }"""
    proto = model(graph, blank=noise(3, 16, 2, 3), k=noise(96, 5))
    at = np.random.default_rng(0).integers(0, 3, (2, 16, 2, 3))
    rois = np.float32([[0, 1, 4, 5], [2, 0, 6, 3]])
    feed = {"x": noise(1, 16, 6, 7), "rois": rois, "images": np.zeros(2, np.int64), "at": at}
    executable = dynvm.compile(proto)
    assert launches(executable)[-1] == "packed_mat_mul" and "transpose" not in launches(executable)[-3:]
    assert_same(dynvm.VirtualMachine(executable).run(feed), oracle(proto)(feed))


def test_a_detectors_head_needs_no_transpose():
    graph = """g (float[1, 8, h, w] x) => (float[] y) <int64[3] lead = {1, -1, 4}> {
        a = Conv(x, k)
        image = Shape<start = 2>(a)
        by_anchor = Concat<axis = 0>(lead, image)
        b = Reshape(a, by_anchor)
        c = Transpose<perm = [0, 3, 4, 1, 2]>(b)
        y = Reshape(c, lead)
    }"""
    proto, feed = model(graph, k=noise(12, 8, 1, 1)), {"x": noise(1, 8, 5, 3)}
    executable = dynvm.compile(proto)
    assert len(launches(executable)) == 1
    assert_same(dynvm.VirtualMachine(executable).run(feed), oracle(proto)(feed))


@pytest.mark.parametrize(("window", "groups"), [(1, 1), (3, 1), (3, 40)])
def test_a_residual_may_be_overwritten_and_threads_change_nothing(window, groups):
    pads = [window // 2] * 4
    graph = f"""g (float[n, 3, h, w] x) => (float[] y) {{
        a = Conv(x, first)
        b = Conv(x, second)
        c = Conv<pads = {pads}, group = {groups}>(b, k)
        d = Add(c, a)
        e = Transpose<perm = [0, 2, 3, 1]>(d)
        y = Softmax(e)
    }}"""
    weights = {"first": noise(40, 3, 1, 1), "second": noise(40, 3, 1, 1, seed=1)}
    proto = model(graph, **weights, k=noise(40, 40 // groups, window, window) / 9)
    executable = dynvm.compile(proto)
    for shape in (1, 3, 5, 7), (2, 3, 37, 30):
        feed = {"x": noise(*shape)}
        alone, *shared = (dynvm.VirtualMachine(executable, threads=count).run(feed) for count in (1, 2, 7))
        assert_same(alone, oracle(proto)(feed))
        np.testing.assert_array_equal(shared, [alone, alone])


def test_only_the_picked_channel_of_each_image_is_computed():
    graph = """g (float[n, 8, 3, 5] x) => (float[] y) <int64[2] rows = {-1, 15}> {
        a = Conv(x, k, b)
        masks = Sigmoid(a)
        planes = Reshape(masks, rows)
        corner = ReduceMax<axes = [1, 2, 3], keepdims = 0>(x)
        at = Cast<to = 7>(corner)
        y = Gather(planes, at)
    }"""
    proto = model(graph, 17, k=noise(20, 8, 1, 1) / 50, b=noise(20))
    executable = dynvm.compile(proto)
    assert not any("mat_mul" in title or "conv" in title for title in launches(executable))
    vm = dynvm.VirtualMachine(executable)
    x = np.float32([41, -3, 7]).reshape(3, 1, 1, 1) - np.abs(noise(3, 8, 3, 5))
    assert_same(vm.run({"x": x}), oracle(proto)({"x": x}))
    assert vm(x[:0]).shape == (0, 15)
    with pytest.raises(dynvm.DataError, match="index 40 is out of range for an axis of size 40"):
        vm(x[:2])


def test_branches_are_summed_as_they_are_computed():
    graph = """g (float[n, 64] x) => (float[n, 64] y) {
        p = MatMul(x, u) a = Add(p, x)
        q = MatMul(x, v) b = Add(q, x) ab = Add(a, b)
        r = MatMul(x, w) c = Add(r, x) y = Add(ab, c)
    }"""
    proto = model(graph, **{name: noise(64, 64, seed=seed) for seed, name in enumerate("uvw")})
    vm, feed = dynvm.VirtualMachine(dynvm.compile(proto), memory_limit=400_000), {"x": noise(1000, 64)}
    assert_same(vm.run(feed), oracle(proto)(feed))


def test_float64():
    w, x = noise(3, 9, 3, dtype=np.float64), noise(2, 3, 21, dtype=np.float64)
    vm = machine(convolution("ConvTranspose", 1, w, strides=[2]))
    assert_same(vm(x), transposed_by_hand(x, w, [2], [1], [0, 0], [0], 1), 1e-14)


@pytest.mark.parametrize(
    ("window", "strides", "dilations", "device"),
    [
        ((4,), [2], [1], "cpu"),
        ((3, 2), [2, 3], [1, 1], "cpu"),
        ((3,), [1], [2], "cpu"),
        ((4,), [4], [6], "cpu"),
        ((2,), [3], [2], "cpu"),
        ((3,), [2], [1], GPU),
    ],
)
def test_infinity_reaches_only_the_outputs_of_its_taps(window, strides, dilations, device):
    rank = len(window)
    w, x = noise(2, 3, *window), noise(1, 2, *[5] * rank)
    x[0, 1, *[2] * rank] = np.inf
    proto = convolution("ConvTranspose", rank, w, strides=strides, dilations=dilations)
    vm = dynvm.VirtualMachine(dynvm.compile(proto, target_of(device)), device=device)
    assert_same(vm(x), transposed_by_hand(x, w, strides, dilations, [0] * 2 * rank, [0] * rank, 1))


def test_integer_convolution_is_exact():
    graph = """g (uint8[?, 4, ?, ?] x, uint8 zero) => (int32[?, ?, ?, ?] y) <uint8 w_zero = {7}> {
        y = ConvInteger<pads = [1, 0, 1, 2], strides = [1, 2], group = 2>(x, w, zero, w_zero) }"""
    rng = np.random.default_rng(0)
    proto = model(graph, w=rng.integers(0, 128, (6, 2, 3, 3), np.uint8))
    feed = {"x": rng.integers(0, 256, (2, 4, 7, 9), np.uint8), "zero": np.array(131, np.uint8)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))


def test_sizes_that_do_not_fit_are_explained():
    vm = machine(convolution("Conv", 2, noise(4, 3, 5, 5)))
    with pytest.raises(
        dynvm.ShapeError, match=r"spans 5 does not fit an axis of size 2(?s:.*)axis 3 of input 'x' is 2"
    ):
        vm(noise(1, 3, 8, 2))
    with pytest.raises(dynvm.ShapeError, match="the input has 2 channels, but the weights are for 3"):
        dynvm.compile(model("g (float[?, 2, ?] x) => (float y) { y = Conv(x, w) }", w=noise(4, 3, 1)))
    with pytest.raises(dynvm.UnsupportedError, match="auto_pad = 'SAME'"):
        dynvm.compile(convolution("Conv", 1, noise(4, 3, 1), auto_pad="SAME"))


def test_a_residual_network_keeps_one_layout_and_folds_its_batch_norm():
    graph = """g (float[?, 3, ?, ?] x) => (float[?, 16, 1, 1] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        b = BatchNormalization(a, scale, b1, mean, variance)
        c = Relu(b)
        d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        e = Conv<pads = [1, 1, 1, 1], group = 16>(d, w2)
        f = Conv(e, w3, b1)
        g = Add(f, d)
        h = Relu(g)
        y = GlobalAveragePool(h)
    }"""
    weights = {"w1": noise(16, 3, 3, 3), "w2": noise(16, 1, 3, 3), "w3": noise(16, 16, 1, 1), "b1": noise(16)}
    proto = model(
        graph, **weights, scale=noise(16, seed=1), mean=noise(16, seed=2), variance=noise(16, seed=3) ** 2 + 1
    )
    executable = dynvm.compile(proto)
    titles = launches(executable)
    assert titles[0] == "planar_conv+add+add+max"
    assert not any("transpose" in title for title in titles)
    for shape in (1, 3, 2, 2), (2, 3, 37, 20):
        feed = {"x": noise(*shape)}
        assert_same(dynvm.VirtualMachine(executable).run(feed), oracle(proto)(feed))


@pytest.mark.parametrize("scales", [[0.25], [0.25, 0.5, 0.125, 1]])
def test_quantised_convolution(scales):
    proto = model(
        """g (uint8[?, 4, ?, ?] x) => (uint8[] y) <float xs = {0.5}, uint8 xz = {9}, float ys = {2}, uint8 yz = {100}> {
            y = QLinearConv<group = 2, pads = [1, 0, 1, 2]>(x, xs, xz, w, ws, wz, ys, yz, b) }""",
        w=noise(4, 2, 3, 2, dtype=np.uint8),
        ws=np.float32(scales),
        wz=np.full(len(scales), 7, np.uint8),
        b=noise(4, dtype=np.int32),
    )
    feed = {"x": noise(2, 4, 5, 6, dtype=np.uint8)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))
