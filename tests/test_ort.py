"""`dynvm.ort` beside the ONNX Runtime that it stands in for."""

import copy
import inspect
import pickle
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native

import dynvm
from dynvm import ort
from dynvm.ort import providers
from tests.support import assert_same, model, noise

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
GRAPH = """g (float[n, ?, 3] x, float[3] w, float k) => (float[a, b, c] y, float[?, ?, ?] z, float[] u, int64[q] s) {
    y = Add(x, w) z = Mul(x, k) u = Neg(x) s = Shape(x)
}"""
PROTO = model(GRAPH, w=noise(3))
MODEL = PROTO.SerializeToString()
FEED = {"x": noise(2, 5, 3), "k": noise()}
NEGATION = model("g (float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString()


def both(source, prepare=lambda options: None, **keywords):
    """A session of ours, and one of ONNX Runtime's."""
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    sessions = []
    for module in ort, onnxruntime:
        options = module.SessionOptions()
        options.log_severity_level = 4
        prepare(options)
        sessions.append(module.InferenceSession(source, options, **keywords))
    return sessions


def signature(session):
    sides = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    return [[(each.name, each.type, each.shape, str(each)) for each in side] for side in sides]


def attributes(thing):
    values = {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}
    return {name: getattr(value, "name", value) for name, value in values.items() if not callable(value)}


@pytest.fixture(scope="module")
def sessions():
    return both(MODEL)


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[n, 2] x, float[m, 2] y) => (int64[?, ?] a, float[?, ?] b) { a = NonZero(x) b = Identity(y) }",
        'g (float[-1, "a.b", "?"] x) => (float[?, ?, ?] y) { y = Transpose(x) }',
        "g (float16[2] a, double[n] b, bool c, uint8[0] d, bfloat16[1] e) => (int64[1] y) { y = Shape(b) }",
        "g (seq(float[n]) x, optional(int64[2]) o, optional(seq(double)) p) => (seq(float[n]) y) { y = Identity(x) }",
        "g (float[3] x, float[?] w, float[] v) => (float[3] y) <float[1] w = {1}, float v = {1}> { y = Neg(x) }",
    ],
)
def test_inputs_and_outputs_are_described_alike(graph):
    assert_equal_signatures(*both(model(graph)))


def assert_equal_signatures(ours, theirs):
    assert signature(ours) == signature(theirs)


def test_declared_names_come_before_inferred_ones(sessions):
    assert_equal_signatures(*sessions)
    assert [output.shape for output in sessions[0].get_outputs()[:2]] == [["a", "b", 3], ["n", None, 3]]


def test_the_initializers_of_an_old_model_are_no_inputs():
    old = copy.deepcopy(PROTO)
    old.ir_version = 3
    ours, theirs = both(old)
    assert_equal_signatures(ours, theirs)
    assert not ours.get_overridable_initializers()


def test_a_shape_can_be_filled_in(sessions):
    for session in sessions:
        session.get_inputs()[0].shape[0] = 1
        assert session.get_inputs()[0].shape == ["n", None, 3]


def test_metadata(sessions):
    proto = onnx.ModelProto.FromString(NEGATION)
    proto.producer_name, proto.domain, proto.doc_string, proto.graph.doc_string = "maker", "org.x", "é", "a graph"
    proto.model_version = 7
    onnx.helper.set_model_props(proto, {"character": "a\n字\n", "": ""})
    for ours, theirs in sessions, both(proto):
        assert attributes(ours.get_modelmeta()) == attributes(theirs.get_modelmeta())


@pytest.mark.parametrize("names", [None, [], ["z"], ("s", "y"), ["u", "s", "u"], np.array(["s"])])
def test_outputs_come_as_they_are_asked_for(sessions, names):
    ours, theirs = (session.run(output_names=names, input_feed=FEED) for session in sessions)
    assert type(ours) is list
    assert_same(ours, theirs)


@pytest.mark.parametrize("change", [{"w": noise(3, seed=1)}, {"w": None}, {"other": None}, {"x": [[[1, 2, 3]]]}])
def test_feeds(sessions, change):
    assert_same(*(session.run(None, FEED | change) for session in sessions))


def test_sequences_and_optionals():
    graph = """g (seq(float[n]) x, float[m] last, optional(int64[2]) o) => (seq(float[n]) y, bool given) {
        y = SequenceInsert(x, last) given = OptionalHasElement(o)
    }"""
    pair = both(model(graph))
    for optional in {}, {"o": None}, {"o": np.int64([1, 2])}:
        assert_same(*(session.run(None, {"x": [noise(1), noise(4)], "last": noise(2)} | optional) for session in pair))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["x"], FEED, "unknown output 'x'\n.*outputs are 'y', 'z', 'u', 's'"),
        ("y", FEED, "output_names must be a list"),
        (FEED, None, "output_names must be a list"),
        (None, {"x": FEED["x"]}, "missing input k"),
        (None, FEED | {"other": noise(1)}, "unknown input 'other'"),
        (None, FEED | {"x": FEED["x"].astype(np.float64)}, "must be float32"),
        (None, [FEED["x"]], "must be a dict"),
    ],
)
def test_both_refuse_a_bad_run(sessions, names, feed, message):
    with pytest.raises(dynvm.InputError, match=message):
        sessions[0].run(names, feed)
    with pytest.raises(Exception, match=r"."):
        sessions[1].run(names, feed)


def test_threads_may_share_a_session(sessions):
    feeds = [FEED | {"x": noise(n, 2, 3)} for n in range(16)]
    with ThreadPoolExecutor(4) as threads:
        assert_same(*(list(threads.map(session.run, [None] * 16, feeds)) for session in sessions))


def test_a_model_is_a_path_or_bytes(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(NEGATION)
    for source in path, str(path):
        assert_same(ort.InferenceSession(source).run(None, {"x": noise(3)}), [-noise(3)])
    path.write_bytes(NEGATION[:-9])
    for source, message in (path, "m.onnx is not an ONNX model"), (tmp_path, "not a file"), ("no.onnx", "missing"):
        with pytest.raises(dynvm.ModelError, match=message):
            ort.InferenceSession(source)
    with pytest.raises(dynvm.InputError, match="a path or bytes, not ModelProto"):
        ort.InferenceSession(PROTO)
    with pytest.raises(dynvm.InputError, match=r"SessionOptions, not onnxruntime\."):
        ort.InferenceSession(MODEL, onnxruntime.SessionOptions())


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_attributes_and_defaults(name):
    assert attributes(getattr(ort, name)()) == attributes(getattr(onnxruntime, name)())
    with pytest.raises(AttributeError):
        getattr(ort, name)().misspelt = 1


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enumerations(name):
    ours, theirs = (getattr(module, name).__members__.items() for module in (ort, onnxruntime))
    assert {key: int(value) for key, value in ours} == {key: int(value) for key, value in theirs}


def test_every_name_and_parameter_is_onnx_runtimes():
    assert set(ort.__all__) - set(dir(onnxruntime)) == {"install"} and ort.__version__ == onnxruntime.__version__
    for name in "SessionOptions", "RunOptions", "NodeArg", "ModelMetadata", "OrtValue", "IOBinding":
        assert {each for each in dir(getattr(ort, name)) if each[0] != "_"} <= set(dir(getattr(onnxruntime, name)))
    for name, method in inspect.getmembers(ort.InferenceSession, inspect.isfunction):
        if name == "__init__" or name[0] != "_":
            ours, theirs = map(inspect.signature, (method, getattr(onnxruntime.InferenceSession, name)))
            assert list(ours.parameters) == list(theirs.parameters)


def test_hints_are_accepted():
    ort.set_default_logger_verbosity(3)
    ort.disable_telemetry_events()
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode, options.inter_op_num_threads = ort.ExecutionMode.ORT_PARALLEL, 9
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session = ort.InferenceSession(NEGATION, sess_options=options, disabled_optimizers=["ConstantFolding"])
    assert_same(session.run(None, {"x": noise(3)}, run_options), [-noise(3)])
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    with pytest.raises(dynvm.InputError, match="no entry 'other'"):
        options.get_session_config_entry("other")


@pytest.mark.parametrize(("asked", "threads"), [(0, None), (-1, None), (1, 1), (3, 3)])
def test_intra_op_threads_are_the_vms(asked, threads, monkeypatch):
    seen = []
    monkeypatch.setattr("dynvm.ort.session.VirtualMachine", lambda *args, threads, **others: seen.append(threads))
    ort.InferenceSession(NEGATION, ort.SessionOptions(intra_op_num_threads=asked))
    assert seen == [threads]


def test_a_terminated_run_does_not_start(sessions):
    for module, session in zip((ort, onnxruntime), sessions):
        options = module.RunOptions()
        options.terminate = True
        with pytest.raises(Exception, match="terminate"):
            session.run(None, FEED, options)


def test_a_free_dimension_can_be_pinned(sessions):
    def pin(options):
        for name, size in ("n", 2), ("a", 5), ("absent", 1):
            options.add_free_dimension_override_by_name(name, size)

    pinned = both(MODEL, pin)
    assert_equal_signatures(*pinned)
    assert_same(*(session.run(None, FEED) for session in pinned))
    with pytest.raises(dynvm.ShapeError, match="axis 0 must be 2, not 1"):
        pinned[0].run(None, FEED | {"x": noise(1, 1, 3)})
    with pytest.raises(dynvm.InputError, match="name and its size"):
        ort.SessionOptions().add_free_dimension_override_by_name("n", -1)


@pytest.mark.parametrize(
    "use",
    [
        lambda session: session.get_tuning_results(),
        lambda session: session.get_session_options().register_custom_ops_library("ops.so"),
        lambda session: ort.OrtValue.ortvalue_from_numpy(noise(1)).as_sparse_tensor(),
        lambda session: ort.SparseTensor,
    ],
)
def test_what_is_lacking_is_named(sessions, use):
    with pytest.raises(dynvm.UnsupportedError, match=r"^[\w.]+ is not supported by dynvm.ort\n  hint"):
        use(sessions[0])


def test_a_program_can_ask_what_is_lacking(sessions):
    assert not hasattr(sessions[0], "get_tuning_results") and not hasattr(ort, "LoraAdapter")
    assert not isinstance(noise(1), ort.OrtValue | None)


@pytest.mark.parametrize(
    "keywords",
    [
        {"providers": []},
        {"providers": (CPU,)},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": [CPU], "provider_options": [{}]},
        {"providers": [(CPU, {})], "provider_options": []},
        {"providers": [CPU], "provider_options": {}},
        {"providers": (CPU, {})},
        {"providers": CPU},
    ],
)
@pytest.mark.filterwarnings("ignore:.*provider")
def test_providers_as_names_and_with_options(keywords):
    ours, theirs = both(NEGATION, **keywords)
    assert (ours.get_providers(), ours.get_provider_options()) == (
        theirs.get_providers(),
        theirs.get_provider_options(),
    )


@pytest.mark.parametrize(
    ("given", "options"), [([CPU], [{}, {}]), ([CPU], [1]), ([(CPU, {})], [{}]), ([1], None), ({CPU}, None)]
)
def test_malformed_providers_leave_the_cpu_unless_that_is_forbidden(given, options):
    with pytest.warns(UserWarning, match=r"provider.* must be.*so the CPU is used"):
        assert ort.InferenceSession(NEGATION, None, given, options).get_providers() == [CPU]
    with pytest.raises(ValueError, match=r"provider.* must be") as caught:
        ort.InferenceSession(NEGATION, None, given, options, enable_fallback=0)
    assert isinstance(caught.value, dynvm.InputError)


def test_without_a_gpu_the_cpu_is_used_and_named(monkeypatch):
    def absent(*args):
        raise dynvm.DeviceError("there is no NVIDIA driver")

    monkeypatch.setattr("dynvm.gpu.cuda.driver.libcuda", absent)
    monkeypatch.setattr("dynvm.vm.cuda.loading.open_gpu", absent)
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")
    with pytest.warns(UserWarning) as caught:
        session = ort.InferenceSession(NEGATION, providers=["TensorrtExecutionProvider", CUDA])
    assert [str(warning.message).split()[0] for warning in caught] == ["TensorrtExecutionProvider", CUDA]
    assert caught[0].filename == __file__ and session.get_providers() == [CPU]
    assert_same(session.run(None, {"x": noise(3)}), [-noise(3)])
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.warns(UserWarning), pytest.raises(dynvm.DeviceError, match=f"{CUDA} cannot be used: there is no"):
        ort.InferenceSession(NEGATION, options, [CUDA])


def test_with_a_gpu_it_is_used_only_if_it_comes_first(monkeypatch):
    monkeypatch.setattr("dynvm.gpu.cuda.driver.libcuda", lambda: None)
    monkeypatch.setitem(providers.DEVICES, CUDA, "cuda-emulated")
    assert (ort.get_available_providers(), ort.get_device()) == ([CUDA, CPU], "GPU")
    session = ort.InferenceSession(NEGATION)
    for asked, used, target in ([CPU, CUDA], [CPU], "cpu"), ([(CUDA, {"device_id": 0})], [CUDA, CPU], "cuda"):
        session.set_providers(asked)
        assert (session.get_providers(), session._machine._program.target) == (used, target)
        assert_same(session.run(None, {"x": noise(3)}), [-noise(3)])
    with pytest.warns(UserWarning, match="there is no GPU number 7"):
        session.set_providers([CUDA, CPU], [{"device_id": "7"}, {}])
    assert session.get_providers() == [CPU]


def running(graph, **feed):
    return lambda module: module.InferenceSession(model(graph).SerializeToString()).run(None, feed)


PAIR = "g ({0}[n] a, {1}[m] b) => ({0}[k] y) {{ y = {2}(a, b) }}".format
FAULTS = {
    "a missing file": lambda module: module.InferenceSession("missing.onnx"),
    "a folder": lambda module: module.InferenceSession("."),
    "a cut file": lambda module: module.InferenceSession(NEGATION[:-9]),
    "no bytes": lambda module: module.InferenceSession(b""),
    "no model": lambda module: module.InferenceSession(3),
    "an unknown operator": running(PAIR("float", "float", "Unknown")),
    "an undefined name": running("g (float[n] a) => (float[n] y) { y = Add(a, b) }"),
    "types that clash": running(PAIR("float", "int64", "Add")),
    "fixed sizes that clash": running("g (float[2] a, float[3] b) => (float[n] y) { y = Add(a, b) }"),
    "sizes that clash": running(PAIR("float", "float", "Add"), a=noise(2), b=noise(3)),
    "a missing input": running(PAIR("float", "float", "Add"), a=noise(2)),
    "an unknown input": running(PAIR("float", "float", "Add"), a=noise(2), b=noise(2), c=noise(2)),
    "a wrong rank": running(PAIR("float", "float", "Add"), a=noise(2), b=noise(2, 2)),
    "a wrong type": running(PAIR("float", "float", "Add"), a=noise(2), b=np.ones(2)),
    "a wrong index": running(PAIR("float", "int64", "Gather"), a=noise(2), b=np.int64([5])),
    "a division by zero": running(PAIR("int64", "int64", "Div"), a=np.int64([5]), b=np.int64([0])),
    "an unknown output": lambda module: module.InferenceSession(NEGATION).run(["z"], {"x": noise(1)}),
    "an absent entry": lambda module: module.SessionOptions().get_session_config_entry("absent"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_has_onnx_runtimes_class_too(fault):
    with pytest.raises(Exception, match=r".") as theirs:
        FAULTS[fault](onnxruntime)
    with pytest.raises(theirs.type) as ours:
        FAULTS[fault](ort)
    namesake = getattr(ort.capi.onnxruntime_pybind11_state, theirs.type.__name__, theirs.type)
    for error in ours.value, pickle.loads(pickle.dumps(ours.value)):
        assert isinstance(error, namesake) and isinstance(error, dynvm.DynvmError) and str(error) == str(ours.value)


def test_a_bad_feed_is_told_apart_from_a_failure_inside():
    for fault, wrong_class in ("a wrong rank", native.Fail), ("sizes that clash", native.InvalidArgument):
        with pytest.raises(dynvm.ShapeError) as caught:
            FAULTS[fault](ort)
        assert not isinstance(caught.value, wrong_class)


def test_every_class_of_error_can_be_imported():
    names = {name for name, thing in vars(native).items() if inspect.isclass(thing) and issubclass(thing, Exception)}
    assert names == set(ort.errors.BY_NAME)


def test_run_async_answers_with_outputs_or_with_the_error(sessions):
    answers = queue.Queue()
    for number, feed in enumerate([FEED, FEED | {"x": noise(2)}]):
        sessions[0].run_async(["z"], feed, lambda *answer: answers.put(answer), number)
    good, bad = sorted((answers.get(timeout=60) for _ in range(2)), key=lambda answer: answer[1])
    assert_same(good[0], sessions[1].run(["z"], FEED))
    assert good[2] == "" and bad[0] == [] and "its rank must be 3" in bad[2]
    with pytest.raises(ValueError, match="missing input x, k"):
        sessions[0].run_async(None, {}, print, None)
