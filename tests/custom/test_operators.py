"""Users' operators in models: fusion, attributes, identity, notebooks, ONNX nodes and saved files."""

import importlib
import linecache
import subprocess
import sys

import numpy as np
import onnx
import pytest

import dynvm
from dynvm import lang as dv
from dynvm.bytecode.executable import program_of
from dynvm.script import output_tensor, power, sqrt
from tests.custom.operators import CASES, Histogram, Partition, Pick, Repeat, Smooth
from tests.custom.running import INTEGERS, MATRIX, VECTOR, agrees, executable_of, machine_of
from tests.support import assert_same, launches, model, noise


@dv.operator
class Shrink:
    by: float = 0.5

    def shape(self, x):
        return x.shape

    def compute(self, index, x):
        value = x[index]
        return value - self.by if value > self.by else value + self.by if value < -self.by else 0


@dv.operator
class Norms:
    def shape(self, x):
        return x.shape[:1]

    def compute(self, index, x):
        return sqrt(sum(power(x[*index, k], 2) for k in range(x.shape[1])))


@dv.operator
class Centre:
    def shape(self, x):
        return x.shape

    def compute(self, index, x):
        return x[index] - x[index[0], 0]


def shrunk(x, by=0.5):
    return np.sign(x) * np.maximum(np.abs(x) - np.float32(by), 0)


WEIGHTS = noise(6, 20)


@pytest.mark.parametrize(
    ("function", "expected", "count"),
    [
        (lambda x: dv.tanh(Shrink()(dv.exp(x) - 2)), lambda x: np.tanh(shrunk(np.exp(x) - 2)), 1),
        (lambda x: Shrink()(x @ WEIGHTS), lambda x: shrunk(x @ WEIGHTS), 1),
        (lambda x: Norms()(dv.exp(x)) + 1, lambda x: np.linalg.norm(np.exp(x), axis=1) + 1, 1),
        (lambda x: Centre()(dv.exp(x)).sum(1), lambda x: (np.exp(x) - np.exp(x[:, :1])).sum(1), 2),
    ],
    ids=["elementwise", "epilogue", "reduction", "a producer that is read twice stays apart"],
)
def test_a_formula_fuses(function, expected, count):
    executable = executable_of(function, dv.float32[None, 6])
    assert len(launches(executable)) == count
    for rows in 0, 1, 19:
        assert_same(dynvm.VirtualMachine(executable)(noise(rows, 6)), expected(noise(rows, 6)))


def test_a_check_that_is_hoisted_out_of_an_empty_loop_does_not_fail():
    assert_same(machine_of(lambda x: Centre()(x).sum(1), MATRIX)(noise(3, 0)), np.zeros(3, np.float32))


def test_an_index_is_checked_on_an_axis_of_one_element():
    @dv.operator
    class Previous:
        def shape(self, x):
            return x.shape

        def compute(self, index, x):
            return x[index[0] - 1]

    with pytest.raises(dynvm.DataError, match="index -1 is out of range for axis 0 of size 1"):
        machine_of(Previous(), dv.float32[1])([1])


def test_many_conditions_in_a_row_stay_small():
    taps, x = noise(41), noise(50)
    executable = executable_of(Smooth(taps), VECTOR)
    assert len(program_of(executable).kernels[0].loops) < 100_000
    assert_same(dynvm.VirtualMachine(executable)(x), np.correlate(np.pad(x, (1, 39)), taps))


def test_operators_on_constants_are_folded():
    def function(x):
        return x + Pick()(np.arange(5), np.array([3])), Partition()(np.float32([1, -2, 3]))[0]

    assert_same(machine_of(function, INTEGERS)([1, 2]), [np.array([4, 5]), np.float32([1, 3])])


def test_a_small_operand_is_read_as_sizes_and_a_scan_keeps_what_it_need_not_read():
    def function(counts):
        owners, ones = Repeat()(counts)
        assert ones.shape[1] == 3 and bool(ones.shape[0] == owners.shape[0])
        return owners

    assert launches(executable_of(function, INTEGERS)) == ["repeat_shape", "repeat"]
    executable = executable_of(function, dv.int64[3])
    assert launches(executable) == ["repeat"]
    assert_same(dynvm.VirtualMachine(executable)([2, 0, 1]), np.array([0, 0, 2]))


def test_an_attribute_can_be_a_run_time_integer():
    vm = machine_of(lambda x: Histogram(x.max().item() + 1)(x)[0], INTEGERS)
    assert_same(vm([4, 1, 1]), np.bincount([4, 1, 1]))


def test_attributes_can_be_lists_dicts_and_arrays_and_inputs_can_vary_in_number():
    @dv.operator
    class Mix:
        table: np.ndarray
        weights: list
        options: dict

        def dtype(self, codes, *rest):
            return self.table.dtype

        def shape(self, codes, *rest):
            return codes.shape

        def compute(self, index, codes, *rest):
            total = self.table[codes[index]] * self.weights[codes[index]]
            for each in rest:
                if each is not None and each.dtype == dv.int64:
                    total += np.float64(each[index]) * self.options["scale"]
            return total

    op, codes = Mix(np.array([0.1, 0.2, 0.3]), [1, 2, 3], {"scale": 10}), np.array([2, 0, 1, 1])
    expected = np.array([0.1, 0.4, 0.9])[codes] + 10 * codes
    agrees(lambda x: op(x, None, x), lambda x: expected, (codes,))


def test_operators_of_one_name_and_changed_variables_are_never_confused():
    def define(offset):
        @dv.operator
        class Same:
            def kernel(self, x):
                out = output_tensor(x.shape, x.dtype)
                for i in range(x.size):
                    out[i] = x[i] * factors[0] + offset
                return out

        return Same()

    def function(x):
        results = [first(x), define(2)(x), first(x + 0)]
        factors[0] += 1
        return (*results, first(x))

    factors, first = [3], define(1)
    assert_same(machine_of(function, INTEGERS)([1]), [np.array([n]) for n in (4, 5, 4, 5)])
    assert_same(machine_of(first, INTEGERS)([1]), np.array([5]))


def test_equal_calls_share_a_kernel():
    op = CASES["Flip"][0]
    executable = executable_of(lambda x, y: (op(x), op(y)), MATRIX, MATRIX)
    assert len(launches(executable)) == 2 and len(program_of(executable).kernels) == 1


SOURCE = '''
from dynvm import lang as dv

def helper(value):
    return value * {}

@dv.operator
class Scale:
    """A docstring
in the first column."""
    def shape(self, x):
# and a comment
        return x.shape

    def compute(self, index, x):
        return helper(x[index])
'''


def test_a_notebook_cell_can_be_run_again(monkeypatch):
    names = {"__name__": "__main__"}
    for factor in 2, 3:
        cell, text = f"<ipython-input-{factor}-abc>", SOURCE.format(factor)
        monkeypatch.setitem(linecache.cache, cell, (len(text), None, text.splitlines(True), cell))
        exec(compile(text, cell, "exec"), names)
        assert machine_of(names["Scale"](), INTEGERS)([1]) == factor


def test_what_is_compiled_is_what_python_has_loaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text(SOURCE.format(2))
    module = importlib.import_module("edited")
    try:
        (tmp_path / "edited.py").write_text(SOURCE.format(30))
        assert machine_of(module.Scale(), INTEGERS)([1]) == 2
        assert machine_of(importlib.reload(module).Scale(), INTEGERS)([1]) == 30
    finally:
        del sys.modules["edited"]


def custom_model(node, outputs="float[] y"):
    return model(f"g (float[n] x) => ({outputs}) {{ t = Neg(x)\n {node} }}")


def test_an_operator_stands_for_an_onnx_node():
    operators, x = {"local.Shrink": Shrink, "local.Smooth": Smooth}, noise(9)
    proto = custom_model("u = local.Shrink <by = 1> (t)\n y = local.Smooth <taps = [0.0, 2.0]> (u)")
    assert_same(dynvm.VirtualMachine(dynvm.compile(proto, operators=operators))(x), 2 * shrunk(-x, 1))
    with pytest.raises(dynvm.UnsupportedError, match=r"operator local\.Shrink"):
        dynvm.compile(proto)


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("y = local.Shrink <size = 1> (t)", "Shrink has no attribute size"),
        ('y = local.Shrink <by = "a"> (t)', "attribute by must be of type float, but is 'a'"),
        ("y = local.Histogram(t)", "attribute bins is missing"),
        ("y = local.Shrink(t, t)", r"Shrink takes the inputs \(x\), but is given 2"),
        ("y, z = local.Shrink(t)", "the node has 2 outputs, but its operator gives 1"),
    ],
)
def test_a_node_must_fit_its_operator(node, problem):
    with pytest.raises(dynvm.ModelError, match=f'{problem}\n  at the node that gives "y"'):
        dynvm.compile(custom_model(node), operators={"local.Shrink": Shrink, "local.Histogram": Histogram})


@pytest.mark.parametrize("operators", [[Shrink], {"local.Shrink": Shrink()}, {"local.Shrink": int}, {1: Shrink}])
def test_operators_is_a_dict_of_classes(operators):
    with pytest.raises(dynvm.InputError, match="hint: write operators="):
        dynvm.compile(custom_model("y = local.Shrink(t)"), operators=operators)


def test_a_saved_file_runs_without_the_module(tmp_path):
    proto = custom_model("y, z = local.Partition(t)", "float[] y, float[] z")
    onnx.save(proto, tmp_path / "model.onnx")
    dynvm.compile(tmp_path / "model.onnx", operators={"local.Partition": Partition}).save(tmp_path / "model.dvm")
    program = (
        "import sys, dynvm; vm = dynvm.VirtualMachine(dynvm.load('model.dvm'));"
        "print(vm([1, -2, -3])[0], [name for name in sys.modules if name.startswith(('tests', 'dynvm.ops'))])"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "[2. 3.] []\n"
