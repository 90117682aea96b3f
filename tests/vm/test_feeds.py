"""What a caller may pass, what it is told when it may not, and what it gets back."""

import gc
import types

import numpy as np
import pytest

import dynvm
from dynvm import DataError, InputError, ShapeError, UnsupportedError
from tests.support import assert_same, compiled, machine, model, noise

PICK = """g (float[n, 4] x, int64[m] rows, int64[1] k) => (float[m, ?] best) {
    ["pick"] picked = Gather(x, rows)
    ["rank"] best, places = TopK(picked, k)
}"""
GOOD = {"x": noise(5, 4), "rows": np.array([4, -5, 1]), "k": np.array([2])}


def picked(x, rows, k):
    return -np.sort(-np.asarray(x, np.float32)[rows])[:, : k[0]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": ...}, InputError, r"missing input k: int64\[1\]"),
        ({"k": ..., "K": [2]}, InputError, "unknown input 'K'\n  hint: the model's inputs are 'x', 'rows', 'k'"),
        ({0: 1}, InputError, "unknown input 0"),
        ({"x": noise(5, 4, dtype=np.float64)}, InputError, "'x' is float64, but must be float32"),
        ({"rows": np.array([1], np.uint64)}, InputError, "'rows' is uint64, but must be int64"),
        ({"x": None}, InputError, "'x' is object, but must be float32"),
        ({"x": [[1], [1, 2]]}, InputError, "'x' cannot be read as an array"),
        ({"k": [1.5]}, InputError, "'k' must be int64, which cannot hold"),
        ({"k": [2**63]}, InputError, "'k' must be int64, which cannot hold"),
        ({"x": noise(4)}, ShapeError, "(?s)'x' has shape .4.*rank must be 2, not 1"),
        ({"x": noise(5, 3)}, ShapeError, "axis 1 must be 4, not 3"),
        ({"rows": np.array([0, 5])}, DataError, "index 5 is out of range for an axis of size 5\n  at .*pick"),
        ({"rows": np.array([-(2**63)])}, DataError, f"index -{2**63} is out of range"),
        ({"x": noise(0, 4)}, (DataError, ShapeError), "out of range|empty"),
        ({"k": np.array([5])}, ShapeError, r"(?s)\b5\b.*\b4\b.*at .*rank"),
        ({"k": np.array([-1])}, ShapeError, "(?s)-1.*at .*rank"),
    ],
)
def test_a_bad_feed_is_explained_and_does_no_harm(change, error, message):
    vm = compiled(PICK)
    with pytest.raises(error, match=message):
        vm.run({name: value for name, value in (GOOD | change).items() if value is not ...})
    assert_same(vm.run(GOOD), [picked(**GOOD)])


def test_a_bad_call_is_explained():
    vm = compiled(PICK)
    with pytest.raises(InputError, match="must be a dict from input names to arrays, not list"):
        vm.run(list(GOOD.values()))
    with pytest.raises(InputError, match="4 inputs given, but the model takes 'x', 'rows', 'k'"):
        vm(1, 2, 3, 4)
    with pytest.raises(InputError, match="'x' is given both by position and by name"):
        vm(GOOD["x"], **GOOD)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"threads": 0}, InputError, "threads must be a positive integer, not 0"),
        ({"threads": 1.5}, InputError, "threads must be a positive integer, not 1.5"),
        ({"memory_limit": "1G"}, InputError, "memory_limit must be a positive integer"),
        ({"device": "abacus"}, UnsupportedError, "'abacus'"),
    ],
)
def test_a_bad_setting_is_explained(settings, error, message):
    with pytest.raises(error, match=message):
        machine(model("g (float[n] x) => (float[n] y) { y = Neg(x) }"), **settings)


def test_a_vm_needs_an_executable():
    with pytest.raises(InputError, match=r"expected what dynvm\.compile or dynvm\.load gives, not str"):
        dynvm.VirtualMachine("model.dvm")


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "column-major": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
    "subclass": lambda a: a.view(np.recarray),
    "long long": lambda a: a.astype(np.longlong) if a.dtype.kind == "i" else a,
    "list": np.ndarray.tolist,
    "buffer": memoryview,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_array_is_taken(form):
    feed = {name: FORMS[form](array) for name, array in GOOD.items()}
    assert_same(compiled(PICK).run(feed), [picked(**GOOD)])
    assert_same(compiled(PICK).run(types.MappingProxyType(feed)), [picked(**GOOD)])


@pytest.mark.parametrize("change", [{"rows": []}, {"k": [0]}, {"x": noise(0, 4), "rows": []}], ids=str)
def test_empty_arrays_are_taken_and_given(change):
    assert_same(compiled(PICK)(**GOOD | change), picked(**GOOD | change))


def test_python_and_numpy_scalars_are_taken():
    vm = compiled("g (bool c, float a, float b) => (float y) { y = Where(c, a, b) }")
    assert_same(vm(True, 2, b=0.5), np.array(2, np.float32))
    assert_same(vm(np.False_, 2, np.float32(0.5)), np.array(0.5, np.float32))


@pytest.mark.parametrize("n", [3, 5000])
def test_outputs_belong_to_the_caller(n):
    graph = """g (float[n] x) => (float[n] same, float[n] y, float[n] twin, float[1, n] view, float[?] weight) {
        same = Identity(x)
        y = Neg(x)
        twin = Neg(x)
        view = Unsqueeze(y, zero)
        weight = Identity(w)
    }"""
    vm, x = machine(model(graph, zero=[0], w=noise(n, seed=1))), noise(n)
    expected = [noise(n), -x, -x, -x[None], noise(n, seed=1)]
    for output in vm(x):
        output[...] = 0
    outputs = vm(x)
    arrays = [x, *outputs, *vm(x + 1)]
    assert not any(np.shares_memory(a, b) for position, a in enumerate(arrays) for b in arrays[:position])
    del vm, arrays
    gc.collect()
    assert_same(compiled("g (float[n] x) => (float[n] y) { y = Abs(x) }")(x), abs(x))
    assert_same(outputs, expected)


def test_a_lone_large_output_outlives_later_runs_and_the_vm():
    vm = machine(model("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    outputs = [vm(noise(5000, seed=seed)) for seed in range(4)]
    del vm
    gc.collect()
    for seed, output in enumerate(outputs):
        output *= -1
        assert_same(output, noise(5000, seed=seed))


def test_a_scalar_may_be_given_as_any_array_of_one_element():
    vm = machine(model("g (float[n] x, float rate) => (float[n] y) { y = Div(x, rate) }"))
    for shape in (), (1,), (1, 1):
        assert vm(np.float32([2, 6]), np.full(shape, 2, np.float32)).tolist() == [1, 3]
    with pytest.raises(ShapeError, match="its rank must be 0, not 1"):
        vm(np.float32([2, 6]), np.float32([2, 2]))
