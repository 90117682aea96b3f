"""Each option of a `dynvm.ort` session does what it says, or is refused."""

import gc
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import dynvm
from dynvm import ort
from dynvm.ort import defaults, entries
from tests.support import assert_same, model, noise

X, W = noise(3, 2), np.float32([2, 3])
value = ort.OrtValue.ortvalue_from_numpy


def scaling():
    return model("g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Mul(x, w) z = Neg(y) }", w=W)


def with_external_weight():
    proto = scaling()
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "w.data", offset=4, length=8)
    proto.graph.initializer[0].ClearField("raw_data")
    return proto.SerializeToString()


MODEL = scaling().SerializeToString()


def assert_scales(source, options, w, module=ort):
    assert_same(module.InferenceSession(source, options).run(["y"], {"x": X}), [X * np.float32(w)])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_added_initializer_is_part_of_the_caches_key():
    w, options = W.copy(), ort.SessionOptions()
    options.add_initializer("w", value(w))
    options.add_initializer("of another model", value(X))
    for w[:] in [5, 7], [1, 9], [5, 7]:
        assert_scales(MODEL, options, w)
    assert_scales(MODEL, None, W)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda options: options.add_initializer("w", value(np.ones(2))), r"is float32\[2\], but .* float64\[2\]"),
        (lambda options: options.add_initializer("w", value(noise(3))), r"new value is float32\[3\]"),
        (lambda options: options.add_initializer("w", W), "must be dynvm.ort's OrtValue"),
        (lambda options: options.add_external_initializers(["w", "w"], [value(W)] * 2), "added already"),
        (lambda options: options.add_external_initializers(["v"], [value(W)]), "no initializer 'v'"),
        (lambda options: options.add_external_initializers_from_files_in_memory(["w.data"], [b"1"], [1]), "outside"),
    ],
)
def test_initializers_that_do_not_fit(add, message):
    options = ort.SessionOptions()
    with pytest.raises(dynvm.DynvmError, match=message):
        add(options)
        ort.InferenceSession(with_external_weight(), options)


@pytest.mark.parametrize("w", [[5, 7], [1, 9]])
def test_external_data_can_be_supplied_in_three_ways(w):
    Path("w.data").write_bytes(data := np.float32([0, *w]).tobytes())
    as_values, as_file, as_folder = (ort.SessionOptions() for _ in range(3))
    as_values.add_external_initializers(["w"], [value(np.float32(w))])
    as_file.add_external_initializers_from_files_in_memory(["./w.data"], [data], [len(data)])
    as_folder.add_session_config_entry(entries.DATA_FOLDER, ".")
    for options in as_values, as_file, as_folder:
        assert_scales(with_external_weight(), options, w)


def test_a_size_can_be_pinned_by_its_denotation():
    proto = scaling()
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    for module in ort, onnxruntime:
        options = module.SessionOptions()
        options.add_free_dimension_override_by_denotation("data_batch", 3)
        assert module.InferenceSession(proto.SerializeToString(), options).get_inputs()[0].shape == [3, 2]


@pytest.mark.parametrize("data_name", ["", "saved.data"])
def test_the_saved_model_has_the_sessions_weights(data_name):
    options = ort.SessionOptions(optimized_model_filepath="saved.onnx")
    options.add_initializer("w", value(np.float32([5, 7])))
    options.add_session_config_entry(entries.SAVED_DATA_FILE, data_name)
    options.add_session_config_entry(entries.SAVED_DATA_THRESHOLD, "0")
    with pytest.warns(UserWarning, match="has the model's own nodes") as caught:
        ort.InferenceSession(MODEL, options)
    assert caught[0].filename == __file__ and Path("saved.data").exists() == bool(data_name)
    assert_scales("saved.onnx", None, [5, 7], onnxruntime)


def test_the_trace_has_each_run_and_the_nodes_of_each_kernel():
    session = ort.InferenceSession(MODEL, ort.SessionOptions(enable_profiling=True, profile_file_prefix="mine"))
    for run_options in None, ort.RunOptions():
        assert_same(session.run(None, {"x": X}, run_options), [X * W, -X * W])
    name = session.end_profiling()
    events = json.loads(Path(name).read_text())
    runs = [event for event in events if event["name"] == "model_run"]
    kernels = [event for event in events if event["cat"] == "Node"]
    assert name.startswith("mine_") and len(runs) == 2 and session.end_profiling() == ""
    assert {op for event in kernels for op in event["args"]["op_name"].split("+")} == {"Mul", "Neg"}
    assert all(any(0 <= event["ts"] - run["ts"] <= run["dur"] + 1 for run in runs) for event in kernels)


def test_a_session_that_is_dropped_writes_its_trace():
    ort.InferenceSession(MODEL, ort.SessionOptions(enable_profiling=True))
    gc.collect()
    (path,) = Path().glob("onnxruntime_profile_*.json")
    assert [event["name"] for event in json.loads(path.read_text())] == ["session_initialization"]


@pytest.mark.parametrize(
    ("key", "refused", "allowed"),
    [
        ("session.set_denormal_as_zero", "1", "0"),
        ("session.intra_op_thread_affinities", "1;2", ""),
        ("session.load_model_format", "ORT", "ONNX"),
        ("ep.context_enable", "1", "0"),
        ("session.of_a_later_release", "1", "0"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused(key, refused, allowed):
    options = ort.SessionOptions()
    options.add_session_config_entry(key, allowed)
    options.add_session_config_entry("the program's own", refused)
    with pytest.raises(dynvm.UnsupportedError, match=f"cannot do what the entry '{key}'"):
        options.add_session_config_entry(key, refused)


def test_a_run_cannot_be_cut_down_to_some_outputs():
    session, options = ort.InferenceSession(MODEL), ort.RunOptions(only_execute_path_to_fetches=True)
    assert len(session.run(["z", "y"], {"x": X}, options)) == 2
    with pytest.raises(dynvm.UnsupportedError, match="only_execute_path_to_fetches"):
        session.run(["y"], {"x": X}, options)


def test_the_log_level_silences_warnings_and_the_log_id_marks_them(monkeypatch):
    monkeypatch.setattr(defaults.DEFAULTS, "severity", defaults.WARNING)
    for default, own, count in (2, -1, 1), (3, -1, 0), (3, 2, 1), (2, 3, 0):
        ort.set_default_logger_severity(default)
        options = ort.SessionOptions(log_severity_level=own, logid="mine")
        options.add_provider("DmlExecutionProvider", {})
        with warnings.catch_warnings(record=True, action="always") as caught:
            ort.InferenceSession(MODEL, options)
        assert [str(each.message).split()[:2] for each in caught] == [["mine:", "DmlExecutionProvider"]] * count


def test_a_seed_makes_random_numbers_repeat(monkeypatch):
    monkeypatch.setattr(defaults.DEFAULTS, "seed", None)
    source = model("g (float[n, 2] x) => (float[n, 2] y) { y = RandomNormalLike(x) }").SerializeToString()
    drawn = []
    for seed in 1, 2, 1:
        ort.set_seed(seed)
        session = ort.InferenceSession(source)
        drawn += [session.run(None, {"x": X})[0].tobytes() for _ in range(2)]
    assert drawn[:2] == drawn[4:] and len(set(drawn)) == 4
