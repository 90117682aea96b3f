"""The dtypes that are only stored, beside ml_dtypes and ONNX's evaluator."""

import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

import dynvm
from dynvm import kernels as dk
from dynvm import lang as dv
from dynvm.cli import main
from dynvm.ir import dtypes
from dynvm.ops.gguf import FORMATS
from tests.gpu.foreign import Foreign
from tests.support import CUDA, GPU, launches, machine, model, noise, single_node

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [dtype for dtype in dtypes.NARROW if dtype.is_float and dtype is not dtypes.float8_e8m0fnu]
HALVES = [np.float16, ml_dtypes.bfloat16]


def run(op, *inputs, device="cpu", opset=25, **attributes):
    proto, feed = single_node(op, inputs, opset=opset, **attributes)
    return machine(proto, device).run(feed(inputs))[0]


def every(dtype):
    return np.arange(1 << dtype.bits).astype(dtype.storage.numpy).view(dtype.numpy)


def assert_identical(actual, expected):
    """Even in the sign of zero."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def around_ties(dtype, source):
    """Every finite number from 0 up, each tie and its neighbours; and the numbers of `dtype` that they round to."""
    grid = np.unique(np.abs(every(dtype).astype(np.float64)))
    grid = grid[np.isfinite(grid)]
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    low, high = grid[:-1], grid[1:]
    ties = ((low + high) / 2).astype(source)
    even = np.where(np.arange(len(ties)) % 2, high, low)
    special = np.array([np.inf, np.nan, np.finfo(source).max])
    given = np.concatenate([low, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), special]).astype(source)
    nearest = np.concatenate([low, even, low, high, special])
    return np.append(given, -given), np.append(nearest, -nearest)


@pytest.mark.parametrize("dtype", dtypes.NARROW, ids=str)
def test_every_code_is_decoded_exactly(dtype):
    assert_identical(run("Cast", every(dtype), to=1), every(dtype).astype(np.float32))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_once_with_ties_to_even(dtype, source):
    given, nearest = around_ties(dtype, source)
    assert_identical(run("Cast", given, to=dtype.code, saturate=0), nearest.astype(dtype.numpy))
    if dtype.bits == 8 and source is np.float32:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        assert_identical(run("Cast", given, to=dtype.code), nearest.clip(-largest, largest).astype(dtype.numpy))


def test_the_gpu_converts_alike():
    dtype = dtypes.float16
    given, nearest = around_ties(dtype, np.float32)
    assert_identical(run("Cast", given, to=dtype.code, device=GPU), nearest.astype(dtype.numpy))
    assert_identical(run("Cast", every(dtype), to=1, device=GPU), every(dtype).astype(np.float32))


def test_an_infinity_saturates_in_a_type_without_negative_zero_only_from_opset_24():
    x = np.array([np.inf, -np.inf, 1e9], np.float32)
    np.testing.assert_array_equal(run("Cast", x, to=18, opset=23).astype(float), [np.nan, np.nan, 240])
    np.testing.assert_array_equal(run("Cast", x, to=18, opset=24).astype(float), [240, -240, 240])


@pytest.mark.parametrize(("mode", "middle"), [("up", [1, 2, 2]), ("down", [1, 1, 1]), ("nearest", [1, 1, 2])])
def test_powers_of_two_round_as_asked(mode, middle):
    x = np.array([1, 1.49, 1.5, 2.0**-127, 0, 1e-40, 3e38, np.inf, np.nan], np.float32)
    for saturate, ends in (1, [2.0**-127] * 2 + [2.0**127] * 2), (0, [np.nan] * 4):
        y = run("Cast", x, to=24, round_mode=mode, saturate=saturate)
        np.testing.assert_array_equal(y.astype(float), [*middle, 2.0**-127, *ends, np.nan])


def test_no_step_within_or_between_nodes_is_rounded():
    graph = """g (float16[n] x, float16[n] y) => (float16[n] a, float16[1] b, float16[n] c) {
        sum = Add(x, y)  a = Sub(sum, y)  b = ReduceMean(y)  c = LayerNormalization<epsilon = 1e-12>(y, x) }"""
    x, y = np.ones(70_000, np.float16), np.full(70_000, 4096, np.float16)
    x[0] = 65504
    a, b, c = machine(model(graph))(x, y)
    assert_identical(a, x)
    assert b == 4096
    assert not c.any()


@pytest.mark.parametrize("half", HALVES)
def test_products_use_the_tuned_kernel_with_folded_weights(half):
    w, x = noise(40, 24).astype(half), noise(5, 40).astype(half)
    narrow, _ = single_node("MatMul", [x, w], fixed=[1])
    titles = launches(dynvm.compile(narrow))
    assert titles[1:] == ["packed_mat_mul+encode"]
    np.testing.assert_allclose(machine(narrow)(x).astype(float), x.astype(float) @ w.astype(float), rtol=2**-7)


def test_loops_and_sequences_carry_halves():
    graph = """g (bfloat16[n] x, int64 k) => (seq(bfloat16[?]) parts, bfloat16[?, ?] all) {
        last, all = Loop(k, "", x) <body = b
            (int64 i, bool c, bfloat16[?] s) => (bool d, bfloat16[?] t, bfloat16[?] u) {
            d = Identity(c)  t = Add(s, x)  u = Neg(t) }>
        parts = SequenceConstruct(last, x) }"""
    x = noise(3).astype(ml_dtypes.bfloat16)
    (last, same), steps = machine(model(graph))(x, 3)
    assert_identical(steps, -np.outer([2, 3, 4], x.astype(np.float32)).astype(x.dtype))
    assert_identical(np.stack([last, same]), np.stack([-steps[-1], x]))


@pytest.mark.parametrize("half", [dv.float16, dv.bfloat16], ids=str)
def test_models_in_python_round_after_each_call(half):
    big = np.array([4096, 1, 3], half)

    @dv.function
    def f(x: half[None, 3]):
        return (x + big - big) * 0.1, x.mean(), dv.sort(x)[:, ::-1], x.at[0].add(1) + np.float32(1)

    x = (noise(4, 3) * 9).astype(half)
    scaled, mean, ordered, promoted = dynvm.VirtualMachine(dynvm.compile(f))(x)
    assert_identical(scaled, (x + big - big) * np.array(0.1, half))
    assert_identical(mean, x.astype(np.float32).mean().astype(half))
    assert_identical(ordered, np.sort(x.astype(np.float32))[:, ::-1].astype(half))
    assert promoted.dtype == np.float32


def test_a_formula_refuses_halves():
    with pytest.raises(dynvm.DynvmError, match="float16 is not supported in a formula"):
        dk.compute((2,), lambda i: dv.ones(2, dv.float16)[i])


def test_a_saved_model_imports_ml_dtypes_only_if_it_needs_it(tmp_path):
    for name in "float16", "bfloat16":
        graph = f"g (float[n] x) => ({name}[n] y) {{ y = Cast<to = {dtypes.BY_NAME[name].code}>(x) }}"
        dynvm.compile(model(graph)).save(tmp_path / name)
    code = """if True:
        import sys, dynvm
        for name in "float16", "bfloat16":
            print(dynvm.VirtualMachine(dynvm.load(name))([1.5]).dtype, "ml_dtypes" in sys.modules)"""
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert shown.split() == ["float16", "False", "bfloat16", "True"]


def test_bfloat16_stays_on_the_gpu_by_dlpack():
    x = noise(5)
    made = machine(model("g (float[n] x) => (bfloat16[n] y) { y = Cast<to = 16>(x) }"), CUDA)(Foreign(x))
    shared = types.SimpleNamespace(__dlpack__=made.__dlpack__, __dlpack_device__=made.__dlpack_device__)
    same = machine(model("g (bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }"), CUDA)(shared)
    assert_identical(same.numpy(), x.astype(ml_dtypes.bfloat16))


def test_the_command_line_reads_back_what_it_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("g (float[n] x) => (float8e5m2[n] y) { y = Cast<to = 19>(x) }", 21), "to.onnx")
    onnx.save(model("g (float8e5m2[n] y) => (float[n] x) { x = Cast<to = 1>(y) }", 21), "from.onnx")
    np.savez("x.npz", x=np.float32([1.5, -3]))
    for line in "run to.onnx -i x.npz -o y.npz", "run from.onnx -i y.npz -o z.npz":
        assert CliRunner().invoke(main, line.split()).exit_code == 0
    with np.load("z.npz") as outputs:
        assert outputs["x"].tolist() == [1.5, -3]


def test_packed_weights_are_read_from_external_files(tmp_path):
    w = np.arange(-4, 5).astype(ml_dtypes.int4)
    proto, _ = single_node("DequantizeLinear", [w, np.float16(0.5)], opset=21, fixed=[0])
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_identical(machine(tmp_path / "m.onnx")(0.5), w.astype(np.float16) / 2)


@pytest.mark.parametrize(("codes", "word"), [({"bits": 7}, 12), ({"radix": 5, "group_size": 27}, 2)])
def test_codes_are_packed_and_unpacked_at_any_size(codes, word):
    x = noise(60, 2, dtype=np.uint8) % 5
    proto, _ = single_node("Pack", [x], opset=29, axis=0, output_type=word, **codes)
    pack = machine(proto)
    unpack = machine(single_node("Unpack", [pack(x), np.int64(0)], opset=29, axis=0, **codes)[0])
    for part in x[:0], x[:1], x[:27], x[:5, :0], x:
        np.testing.assert_array_equal(pack(part), ReferenceEvaluator(proto).run(None, {"x0": part})[0], strict=True)
        np.testing.assert_array_equal(unpack(pack(part), len(part)), part, strict=True)
    with pytest.raises(dynvm.ShapeError, match="a count of 900 takes"):
        unpack(pack(x), 900)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_blocks_are_decoded_as_onnx_does(name):
    elements, size, _ = FORMATS[name]
    x = np.random.default_rng(0).integers(0, 256, 16 * size, np.uint8)
    proto, feed = single_node("DequantizePacked", [x], opset=29, format=f"gguf:{name}", shape=[2, 8 * elements])
    (expected,) = ReferenceEvaluator(proto).run(None, feed([x]))
    np.testing.assert_allclose(machine(proto)(x), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("BitCast", {"to": 10}, "cannot read the 8 bits of uint8 as the 16 of float16"),
        ("Cast", {"to": 24, "round_mode": "odd"}, "round_mode = 'odd' is not supported"),
        ("Pack", {"bits": 2, "radix": 4}, "give either bits"),
        ("DequantizePacked", {"format": "gguf:iq1_s", "shape": [256]}, "'gguf:iq1_s' is not supported"),
        ("DequantizePacked", {"format": "gguf:q4_0", "shape": [32]}, r"has shape \[3\], but must have \[18\]"),
    ],
)
def test_mistakes_are_named(op, attributes, message):
    with pytest.raises(dynvm.DynvmError, match=message):
        run(op, np.zeros(3, np.uint8), opset=29, **attributes)
