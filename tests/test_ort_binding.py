"""`OrtValue` and IO binding, on the CPU and on the emulated GPU."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import dynvm
from dynvm import ort
from dynvm.ort import providers
from dynvm.vm.cuda.loading import emulator
from tests.support import assert_same, model, noise

GRAPH = "g (float[n, 2] x, float[m, 2] past) => (float[n, 2] y, float[k, 2] present) {{ y = Neg(x) {} }}"
MODEL = model(GRAPH.format("present = Concat <axis = 0> (past, x)")).SerializeToString()
X, PAST = noise(3, 2), noise(2, 2, seed=1)
PROVIDERS = {"cpu": providers.CPU, "cuda": providers.CUDA}
value = ort.OrtValue.ortvalue_from_numpy
places = pytest.mark.parametrize("place", PROVIDERS)


@pytest.fixture(scope="module", autouse=True)
def emulated():
    with pytest.MonkeyPatch.context() as patched:
        patched.setitem(providers.DEVICES, providers.CUDA, "cuda-emulated")
        yield


@pytest.fixture(scope="module", params=PROVIDERS)
def session(request, emulated):
    return ort.InferenceSession(MODEL, providers=[PROVIDERS[request.param]], enable_fallback=0)


def by_address(bind, name, held):
    bind(name, held.device_name(), 0, held.element_type(), held.shape(), held.data_ptr())


@pytest.mark.parametrize("array", [X, X.T, X[:0], np.array(True), np.float16([1]), np.arange(3), np.ones(2, np.uint8)])
def test_a_value_describes_itself_as_in_onnx_runtime(array):
    facts = "shape data_type element_type tensor_size_in_bytes device_name has_value is_tensor is_tensor_sequence"
    ours, theirs = value(array), onnxruntime.OrtValue.ortvalue_from_numpy(array)
    assert [getattr(ours, fact)() for fact in facts.split()] == [getattr(theirs, fact)() for fact in facts.split()]
    assert_same([ours.numpy(), np.asarray(ours), value(array, "cuda").numpy()], [array] * 3)


def test_type_names_are_onnxs():
    for dtype in dynvm.ir.dtypes.IN_TENSORS:
        assert ort.descriptions.tensor_type(dtype) == f"tensor({onnx.TensorProto.DataType.Name(dtype.code).lower()})"
    halves = X.astype(ml_dtypes.bfloat16)
    retyped = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(halves.view(np.uint16), onnx.TensorProto.BFLOAT16)
    assert retyped.data_type() == "tensor(bfloat16)" and retyped.numpy().tobytes() == halves.tobytes()


@places
@pytest.mark.parametrize("source", PROVIDERS)
def test_an_update_keeps_the_address_and_dlpack_shares_it(place, source):
    held = ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, place)
    shared = ort.OrtValue.from_dlpack(held)
    held.update_inplace(value(X, source))
    assert (shared.data_ptr(), shared.device_name()) == (held.data_ptr(), place)
    assert_same(shared.numpy(), X)
    for wrong, message in (PAST, r"has shape \[2, 2\]"), (np.float64(X), "is float64"):
        with pytest.raises(RuntimeError, match=message):
            held.update_inplace(wrong)


@places
def test_every_run_reads_and_writes_the_callers_buffers(session, place):
    x, past, y, present = (value(array.copy(), place) for array in (X, PAST, X, noise(5, 2)))
    binding = session.io_binding()
    by_address(binding.bind_input, "past", past)
    by_address(binding.bind_output, "present", present)
    binding.bind_ortvalue_output("y", y)
    for step in range(3):
        x.update_inplace(X + step)
        if step == 0 or PROVIDERS[place] != session.get_providers()[0]:  # Another device's is copied when bound.
            binding.bind_ortvalue_input("x", x)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        expected = [np.vstack([PAST, X + step]), -(X + step)]
        assert_same([[present.numpy(), y.numpy()], binding.copy_outputs_to_cpu()], [expected] * 2)
    assert [each.data_ptr() for each in binding.get_outputs()] == [present.data_ptr(), y.data_ptr()]


@places
def test_a_cache_is_fed_back_without_leaving_its_device(session, place):
    binding, caches = session.io_binding(), [value(X[:0], place)]
    binding.bind_output("present", place)
    assert not binding.get_outputs()[0].has_value()
    downloaded = emulator().bytes_to_host
    for row in X:
        binding.bind_cpu_input("x", row[None])
        binding.bind_ortvalue_input("past", caches[-1])
        session.run_with_iobinding(binding)
        caches += binding.get_outputs()
    if place == "cuda" and session.get_providers()[0] == providers.CUDA:
        assert emulator().bytes_to_host == downloaded
    assert {cache.device_name() for cache in caches} == {place}
    assert_same([cache.numpy() for cache in caches], [X[:step] for step in range(4)])


@places
def test_a_buffer_may_be_an_input_and_an_output_and_a_failure_leaves_it(session, place):
    x, binding = value(X.copy(), place), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("past", PAST)
    binding.bind_ortvalue_output("y", x)
    binding.bind_ortvalue_output("present", value(noise(4, 2), place))
    with pytest.raises(dynvm.ShapeError, match=r"'present' has shape \[5, 2\], but its buffer has \[4, 2\]"):
        session.run_with_iobinding(binding)
    assert_same(x.numpy(), X)
    binding.bind_output("present")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [-X, np.vstack([PAST, X])])


@places
def test_run_takes_values_and_gives_outputs_on_the_cpu(session, place):
    feed = {"x": value(X, place), "past": value(PAST, place)}
    (y,) = session.run_with_ort_values(["y"], feed)
    assert y.device_name() == "cpu" and type(session.run(None, feed)[0]) is np.ndarray
    assert_same([y.numpy(), *session.run(["y"], feed)], [-X, -X])


def test_a_sequence_passes_from_run_to_run():
    graph = "g (seq(float[n]) x, float[m] last) => (seq(float[n]) y) { y = SequenceInsert(x, last) }"
    session = ort.InferenceSession(model(graph).SerializeToString())
    (y,) = session.run_with_ort_values(None, {"x": [], "last": value(X[0])})
    assert (y.is_tensor_sequence(), y.is_tensor(), y.data_type()) == (True, False, "seq(tensor(float))")
    assert_same(session.run(None, {"x": y, "last": X[1]}), [[X[0], X[1]]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda session, binding: session.run_with_iobinding(binding), "no output is bound"),
        (lambda session, binding: binding.bind_cpu_input("z", X), "unknown input 'z'"),
        (lambda session, binding: binding.bind_output("z"), "unknown output 'z'"),
        (lambda session, binding: binding.bind_output("y", "dml"), "must be 'cpu' or 'cuda'"),
        (lambda session, binding: binding.bind_output("y", buffer_ptr=64), "needs an element_type and a shape"),
        (lambda session, binding: binding.bind_input("x", "cpu", 0, np.float32, [1, 2], 0), "0x0 cannot be"),
        (lambda session, binding: binding.bind_input("x", "cpu", 0, np.float32, [-1, 2], 64), "a list of sizes"),
        (lambda session, binding: binding.bind_input("x", "cpu", 0, object, [1, 2], 64), "numbers of whole bytes"),
        (lambda session, binding: binding.bind_input("x", "cuda", 0, 1, [3, 2], X.ctypes.data), "not in the memory"),
        (lambda session, binding: binding.bind_ortvalue_input("x", X), "must be dynvm.ort's OrtValue"),
        (lambda session, binding: ort.InferenceSession(MODEL).run_with_iobinding(binding), "this session's"),
    ],
)
def test_mistakes_in_binding(mistake, message):
    session = ort.InferenceSession(MODEL)
    with pytest.raises(RuntimeError, match=message) as caught:
        mistake(session, session.io_binding())
    assert isinstance(caught.value, dynvm.DynvmError)


def test_cuda_options_hold_or_the_provider_is_refused():
    def on_cuda(**options):
        return ort.InferenceSession(MODEL, providers=(providers.CUDA, options), enable_fallback=0)

    with pytest.raises(dynvm.ResourceError, match="memory_limit of 1,024"):
        on_cuda(gpu_mem_limit=1024, cudnn_conv_algo_search="DEFAULT").run(None, {"x": noise(999, 2), "past": PAST})
    with pytest.warns(UserWarning), pytest.raises(dynvm.UnsupportedError, match="'gpu_external_alloc'"):
        on_cuda(gpu_external_alloc=1234)


def test_deterministic_compute_keeps_a_scatter_of_floats_off_the_gpu():
    graph = """g (float[n] x, int64[m] i, float[m] u) => (float[n] y) {
        y = ScatterElements <reduction = "add"> (x, i, u)
    }"""
    options = ort.SessionOptions(use_deterministic_compute=True)
    with pytest.warns(UserWarning, match="use_deterministic_compute"):
        session = ort.InferenceSession(model(graph).SerializeToString(), options, [providers.CUDA])
    assert session.get_providers() == [providers.CPU]
    assert ort.InferenceSession(MODEL, options, [providers.CUDA]).get_providers()[0] == providers.CUDA
