"""Strings and maps, against ONNX Runtime, through every way in which a model is run."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from onnx import helper

import dynvm
from dynvm import InputError, ModelError, ShapeError, UnsupportedError, backend, cli, ort, testing
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.frontend.onnx.registry import CONVERTERS
from dynvm.ir.graph_parser import parse_function
from dynvm.ir.graph_text import format_function
from tests.gpu.foreign import Foreign
from tests.support import CUDA, GPU, machine, model, noise, oracle

MOVING = """
g (string[n] x, string[n] y, int64[k] at) => (bool[] same, string[] picked, string[] joined, string[] folded,
                                               string[] last, string[] tiled, seq(string[]) items) {
    cat = Constant<value_string = "cat">()
    labels = Constant<value_strings = ["dog", "", "<b>café</b>"]>()
    same = Equal(x, y)
    is_cat = Equal(x, cat)
    chosen = Where(is_cat, y, x)
    recast = Cast<to = 8>(chosen)
    picked = Gather(labels, at)
    joined = Concat<axis = 0>(recast, labels, picked)
    folded = Concat<axis = 0>(labels, labels)
    trips = Size(at)
    last = Loop(trips, , x) <body = b (int64 i, bool go, string[] state) => (bool again, string[] grown) {
        again = Identity(go)
        one = Constant<value_int = 1>()
        is_odd = Equal(i, one)
        more = If(is_odd) <then_branch = t () => (string[] a) { a = Identity(y) },
                           else_branch = e () => (string[] b) { b = Constant<value = string[1] {"even"}>() }>
        grown = Concat<axis = 0>(state, more)
    }>
    two = Constant<value_ints = [2, 1]>()
    axis = Constant<value_ints = [1]>()
    column = Unsqueeze(x, axis)
    tiled = Tile(column, two)
    items = SequenceConstruct(x, labels)
}"""
FEED = {
    "x": np.array(["cat", "new", "other", "dog", "", "née"], object),
    "y": np.array(["tabby", "new", "another", "dog", "", "nee"], object),
    "at": np.array([2, 0, -2]),
}


def ml_model(nodes, inputs, outputs):
    graph = helper.make_graph(nodes, "g", inputs, outputs)
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node(op_type, source, result, **attributes):
    domain = "ai.onnx.ml" if f"ai.onnx.ml.{op_type}" in CONVERTERS else ""
    return helper.make_node(op_type, [source], [result], domain=domain, **attributes)


def map_of(name, key, value, is_sequence=False):
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    return helper.make_value_info(name, helper.make_sequence_type_proto(kind) if is_sequence else kind)


def tensor(name, kind=onnx.TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def with_maps():
    text, integer, real = onnx.TensorProto.STRING, onnx.TensorProto.INT64, onnx.TensorProto.FLOAT
    nodes = [
        node("ZipMap", "p", "by_name", classlabels_strings=["z", "a", "é"]),
        node("ZipMap", "p", "by_number", classlabels_int64s=[7, -1, 3]),
        node("DictVectorizer", "words", "counts", string_vocabulary=["b", "a", "c"]),
        node("DictVectorizer", "words", "others", string_vocabulary=["d", "a"]),
        node("DictVectorizer", "names", "named", int64_vocabulary=[5, 2]),
        node("CastMap", "whole", "dense", cast_to="TO_INT64"),
        node("CastMap", "spread", "sparse", map_form="SPARSE", max_map=4),
    ]
    inputs = [tensor("p", real, ["n", "c"]), map_of("words", text, real), map_of("names", integer, real)]
    inputs += [map_of("whole", integer, real), map_of("spread", integer, real)]
    outputs = [map_of("by_name", text, real, True), map_of("by_number", integer, real, True)]
    outputs += [tensor("counts"), tensor("others"), tensor("named"), tensor("dense", integer), tensor("sparse")]
    return ml_model(nodes, inputs, outputs)


MAPS_FEED = {
    "p": noise(4, 3),
    "words": {"a": 1.5, "d": 2.0, "stray": 9.0},
    "names": {2: 2.5, 9: 1.0},
    "whole": {8: 1.7, -3: -2.5, 4: 6.0},
    "spread": {2: 0.5, 0: 1.5, 11: 3.0},
}


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(theirs, dict):
        assert repr(ours) == repr(theirs)  # which shows the order, and the classes of the keys and the values
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.dtype != object or all(type(text) is str for text in ours.flat)


@pytest.fixture(scope="module", params=["strings", "maps"])
def case(request):
    proto, feed = (model(MOVING, 19), FEED) if request.param == "strings" else (with_maps(), MAPS_FEED)
    return proto, dynvm.compile(proto), feed, oracle(proto)(feed)


@pytest.fixture(scope="module")
def passing():
    proto = model("g (string[m, n] x) => (string[] y) { y = Transpose(x) }")
    return machine(proto), oracle(proto)


def test_results_are_those_of_onnx_runtime(case, tmp_path):
    proto, executable, feed, expected = case
    executable.save(tmp_path / "m.dvm")
    for each in executable, dynvm.load(tmp_path / "m.dvm"), pickle.loads(pickle.dumps(executable)):
        assert each.inputs + each.outputs == executable.inputs + executable.outputs
        assert_identical(dynvm.VirtualMachine(each).run(feed), expected)
    assert_identical(list(dynvm.VirtualMachine(executable)(*feed.values())), expected)
    assert_identical(list(backend.run_model(proto, list(feed.values()))), expected)


def test_a_gpu_gives_the_same(case):
    proto, _, feed, expected = case
    assert_identical(machine(proto, GPU).run(feed), expected)


def test_strings_and_maps_come_to_the_host_though_other_outputs_stay_on_the_gpu(case):
    proto, _, feed, expected = case
    name = "at" if "at" in feed else "p"
    outputs = machine(proto, CUDA).run(feed | {name: Foreign(feed[name])})
    assert_identical([y.numpy() if isinstance(y, dynvm.DeviceArray) else y for y in outputs], expected)


def test_a_session_describes_them_as_onnx_runtime_does(case):
    proto, _, feed, expected = case
    ours, theirs = (engine.InferenceSession(proto.SerializeToString()) for engine in (ort, onnxruntime))
    for side in "get_inputs", "get_outputs":
        assert [each.type for each in getattr(ours, side)()] == [each.type for each in getattr(theirs, side)()]
    assert [each.shape for each in ours.get_inputs()] == [each.shape for each in theirs.get_inputs()]
    assert_identical(ours.run(None, feed), expected)


def test_drawn_feeds_agree_with_onnx_runtime(case):
    proto, executable, feed, _ = case
    vm, theirs = dynvm.VirtualMachine(executable), oracle(proto)

    @settings(max_examples=8)
    @given(testing.feeds(executable, sizes={executable.inputs[0].shape[0]: (1, 5)}))
    def agree(drawn):
        if all(map(len, drawn.values())):  # ONNX Runtime refuses an empty map.
            assert_identical(vm.run(drawn), theirs(drawn))

    agree()
    assert dynvm.explain(executable, feed=feed)


def test_the_command_reads_and_writes_them(case, tmp_path):
    _, executable, feed, expected = case
    executable.save(tmp_path / "m.dvm")
    arrays = {name: x.astype(str) if x.dtype == object else x for name, x in feed.items() if not isinstance(x, dict)}
    for name in feed.keys() - arrays.keys():
        arrays |= {f"{name}.keys": list(feed[name]), f"{name}.values": list(feed[name].values())}
    np.savez(tmp_path / "in.npz", **arrays)
    words = ["run", tmp_path / "m.dvm", "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
    assert ": string[" in CliRunner().invoke(cli.main, list(map(str, words)), catch_exceptions=False).output
    with np.load(tmp_path / "out.npz") as written:
        if "joined" in written:
            assert written["joined"].tolist() == expected[2].tolist()
        else:
            keys = written["by_name.keys"].tolist()
            assert [dict(zip(keys, row)) for row in written["by_name.values"].tolist()] == expected[0]


@pytest.mark.parametrize(
    "x",
    [
        np.array([["a", "né"], ["", "a b"]]),
        np.array([[b"a", "né".encode()]]),
        np.array([["a", None, 3, 2.5, np.nan, b"b", np.str_("c")]], object),
        np.array([["a", "b"], ["c", "d"]], object).T,
        np.zeros((0, 2), object),
        [["a", "b"]],
    ],
)
def test_strings_are_taken_as_onnx_runtime_takes_them(passing, x):
    vm, theirs = passing
    assert_identical(vm.run({"x": x}), theirs({"x": x}))


def test_an_object_that_has_no_text_gives_its_own_error(passing):
    class Mute:
        def __str__(self):
            raise LookupError("no text")

    with pytest.raises(LookupError, match="no text"):
        passing[0](np.array([["a", Mute()]], object))


def test_threads_keep_their_unknown_strings_apart(passing):
    batches = [np.array([[f"{thread} {n}" for n in range(300)]], object) for thread in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(passing[0], batches)), [x.T for x in batches])


@pytest.mark.parametrize(
    "x, error, message",
    [
        (np.zeros((1, 1), np.int32), InputError, "input 'x' is int32, but must be strings"),
        ([["a"], ["b", "c"]], InputError, "differ in length"),
        (None, InputError, "is NoneType"),
        (["a"], ShapeError, r"takes x: string\[m, n\]"),
    ],
)
def test_what_is_not_strings_is_refused(passing, x, error, message):
    with pytest.raises(error, match=message):
        passing[0](x)


def test_strings_and_the_rows_of_a_map_need_no_declared_rank():
    nodes = [node("Identity", "x", "y"), node("ZipMap", "p", "zipped", classlabels_strings=["b", "a"])]
    inputs = [tensor("x", onnx.TensorProto.STRING), tensor("p")]
    proto = ml_model(nodes, inputs, [onnx.ValueInfoProto(name=name) for name in ("y", "zipped")])
    vm, theirs = machine(proto), oracle(proto)
    for x, p in ("a", noise(2)), ([["a"], ["b"]], noise(3, 2)):
        feed = {"x": np.array(x, object), "p": p}
        assert_identical(vm.run(feed), theirs(feed))


def test_a_default_and_a_padding_are_strings_too():
    graph = "g (string[n] x) => (string[] y) { y = Pad(x, pads) }"
    vm = machine(model(graph, x=np.array(["usual"], object), pads=np.array([1, 0])))
    assert vm().tolist() == ["", "usual"]


def test_distinct_strings_come_in_the_order_that_they_first_occur():
    proto = model("g (string[n] x) => (string[] y, int64[] at) { y, first, at = Unique<sorted = 0>(x) }")
    feed = {"x": np.array(["b", "", "a", "b", "a"], object)}
    assert_identical(machine(proto).run(feed), oracle(proto)(feed))


def test_zipped_rows_may_be_none_or_one_and_pass_through_identity():
    nodes = [node("ZipMap", "p", "zipped", classlabels_int64s=[1, 0]), node("Identity", "zipped", "y")]
    vm = machine(ml_model(nodes, [tensor("p", shape=["n", "c"])], [onnx.ValueInfoProto(name="y")]))
    assert vm(np.float32([[0.5, 2]])) == [{1: 0.5, 0: 2}] and vm(noise(0, 2)) == []
    with pytest.raises(ShapeError, match="ZipMap has 2 labels"):
        vm(noise(1, 3))


@pytest.mark.parametrize(
    "change, message",
    [({"words": [1.0]}, "must be a dict"), ({"words": {1: 1.0}}, "has the key 1"), ({"whole": {1: "a"}}, "float32")],
)
def test_a_map_of_the_wrong_type_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        backend.run_model(with_maps(), MAPS_FEED | change)


def test_the_values_of_a_map_may_be_strings():
    """ONNX Runtime's Python interface cannot feed these."""
    nodes = [node("DictVectorizer", "x", "y", int64_vocabulary=[5, 2])]
    proto = ml_model(nodes, [map_of("x", onnx.TensorProto.INT64, onnx.TensorProto.STRING)], [tensor("y")])
    assert machine(proto)({2: "two", 9: "nine"}).tolist() == [["", "two"]]


def test_doubles_cannot_be_zipped():
    scores = onnx.helper.make_tensor_value_info("p", onnx.TensorProto.DOUBLE, [1])
    with pytest.raises(ModelError, match=r"only float32, not float64(?s:.*)zipmap=False"):
        import_onnx(ml_model([node("ZipMap", "p", "y", classlabels_int64s=[1])], [scores], [tensor("y")]))


def test_no_other_node_takes_a_map():
    nodes = [node("ZipMap", "p", "zipped", classlabels_int64s=[1]), node("Neg", "zipped", "y")]
    with pytest.raises(UnsupportedError, match="this node cannot take a map"):
        import_onnx(ml_model(nodes, [tensor("p", shape=[1])], [tensor("y")]))


@pytest.mark.parametrize(
    "call",
    ["Add(x, x)", "Less(x, x)", "Max(x, x)", "ArgMax(x)", "Cast<to = 6>(x)", "BitCast<to = 6>(x)", "Unique(x)"]
    + ["Equal(x, n)", "Gather(n, x)", "Reshape(n, x)", "Cast<to = 8>(n)", 'ScatterND<reduction = "add">(x, n, x)'],
)
def test_nothing_computes_with_a_string(call):
    with pytest.raises((UnsupportedError, ModelError, ShapeError), match="string"):
        import_onnx(model(f"g (string[1] x, int64[1, 1] n) => (float[] y) {{ y = {call} }}", 26))


def test_any_operator_takes_strings_or_refuses_them():
    """It must not give numbers that depend on their codes."""
    taking = set()
    for schema in onnx.defs.get_all_schemas():
        if schema.name in CONVERTERS and not schema.domain:
            names = ", ".join(["x"] * max(schema.min_input, 1))
            for declared in "string[2, 2, 2] x", "string[1] x":
                try:
                    function = import_onnx(model(f"g ({declared}) => (float[] y) {{ y = {schema.name}({names}) }}", 26))
                except dynvm.DynvmError:
                    continue
                if not any("string" in str(value.type) for value in function.body.results):
                    taking.add(schema.name)
    assert taking == {"Equal", "OptionalHasElement", "Shape", "Size"}


def test_the_text_of_a_graph_with_strings_parses_back():
    text = format_function(import_onnx(model(MOVING, 19)))
    assert format_function(parse_function(text)) == text
