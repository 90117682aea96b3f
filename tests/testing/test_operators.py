import numpy as np
import pytest

import dynvm
from dynvm import lang as dv
from dynvm.script import at_most, parallel
from dynvm.testing import Fault, check_operator

VECTOR = dv.float32["n"]


@dv.operator
class Differences:
    extra: int = 0

    def shape(self, x):
        return (max(x.size - 1 + self.extra, 0),)

    def kernel(self, x, out):
        for i in parallel(x.size - 1):
            out[i] = x[i + 1] - x[i]


@dv.operator
class Positives:
    def shape(self, x):
        return (at_most(x.size),)

    def kernel(self, x, out):
        count = 0
        for i in range(x.size):
            if x[i] > 0:
                out[count] = x[i]
                count += 1
        return count


def fault_of(*args, devices=("cpu",), **options):
    with pytest.raises(Fault) as caught:
        check_operator(*args, devices=devices, **options)
    return caught.value


def test_a_right_operator_passes_on_every_device():
    check_operator(Positives(), VECTOR, reference=lambda x: x[x > 0], sizes={"n": (0, 9)}, examples=8)


@pytest.mark.parametrize(("extra", "size", "words"), [(1, 1, r"element \[0\] is not written"), (-1, 2, "does not fit")])
def test_a_shape_function_that_is_off_by_one_is_found_and_shrunk(extra, size, words):
    fault = fault_of(Differences(extra), VECTOR)
    assert fault.feed["x"].tolist() == [0] * size
    with pytest.raises(Fault, match=words):
        raise fault


def test_a_kernel_that_is_wrong_only_at_size_one_is_found_and_shrunk():
    @dv.operator
    class RowMaxima:
        def shape(self, x):
            assert x.shape[1] > 0, "a row is empty"
            return (x.shape[0],)

        def kernel(self, x, out):
            for i in parallel(x.shape[0]):
                out[i] = 0
                for j in range(1, x.shape[1]):
                    out[i] = max(x[i, j], x[i, 0] if j == 1 else out[i])

    fault = fault_of(RowMaxima(), dv.float32["n", "m"], reference=lambda x: x.max(axis=1))
    assert fault.feed["x"].tolist() == [[1]]
    assert "plain Python and the reference differ: element [0] is 0.0 versus 1.0" in str(fault)
    check_operator(RowMaxima(), dv.float32["n", "m"], reference=lambda x: x.max(1), sizes={"m": (2, 9)}, devices=[])


def test_compiled_code_that_differs_from_plain_python_is_found():
    big = 1 << 40  # whose square wraps round only in compiled code

    @dv.operator
    class Sums:
        def shape(self, x):
            return x.shape

        def kernel(self, x, out):
            for i in range(x.size):
                out[i] = (i * big) * big % 7 if x.size == 3 else x[i]

    fault = fault_of(Sums(), dv.int64["n"])
    assert fault.feed["x"].shape == (3,)
    assert "and plain Python differ" in str(fault)


def test_inputs_may_be_constant_absent_or_bounded():
    @dv.operator
    class Pick:
        def shape(self, table, at, bias):
            return at.shape

        def compute(self, index, table, at, bias):
            return table[at[index]]

    types = np.arange(5.0), dv.int64["n"], None
    check_operator(Pick(), *types, values={"at": (0, 4)}, devices=["cpu"], examples=20)
    assert "does not fit" in str(fault_of(Pick(), *types, values={"at": (0, 5)}))


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((Positives, VECTOR), {}, "expected an instance"),
        ((Positives(),), {}, "takes the inputs"),
        ((Positives(), "float32"), {}, "an input's type cannot be"),
        ((Positives(), VECTOR), {"devices": "cpu"}, "devices must be a list"),
        ((Positives(), VECTOR), {"examples": 0}, "examples must be a positive integer"),
    ],
)
def test_mistakes(args, options, words):
    with pytest.raises(dynvm.DynvmError, match=words):
        check_operator(*args, **options)
