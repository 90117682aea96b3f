"""A mistake in an operator is an error at the user's line."""

import re
import runpy
import textwrap

import numpy as np
import pytest

from dynvm import DataError, ModelError, ScriptError, ShapeError
from dynvm import lang as dv
from tests.custom.operators import Head, Histogram, Zeros
from tests.custom.running import VECTOR, machine_of

HEAD = "import math\nfrom dynvm import lang as dv\nfrom dynvm.script import *\n"
SHAPE = "def shape(self, x): return x.shape\n"
BOUNDED = "def shape(self, x): return (at_most(x.size),)\n"
COMPUTE = "def compute(self, at, x): return x[at]\n"
KERNEL = "def kernel(self, x, out):\n"

# The line to blame is marked with `#!`, or is the decorator's.
MISTAKES = [
    (SHAPE, ModelError, "Op has neither `compute` nor `kernel`"),
    (COMPUTE, ModelError, "Op has no `shape`"),
    (KERNEL + " pass", ModelError, "Op has no `shape`"),
    (SHAPE + COMPUTE + KERNEL + " pass", ModelError, "has both"),
    ("shape: tuple\n" + COMPUTE, ModelError, "cannot be called `shape`"),
    ("shape = (3,)\n" + COMPUTE, ModelError, "must be a plain method"),
    ("a: int = 1\nb: int\n" + SHAPE + COMPUTE, ModelError, "without a default must come first"),
    (COMPUTE + "shape = lambda self, x: x.shape #!", ScriptError, "only a plain `def`"),
    (COMPUTE + "def shape(self, x):\n return [x.size] #!", ScriptError, "has no List.*use a tuple"),
    (COMPUTE + "def shape(self, x):\n return x.size #!", ScriptError, "must return a tuple of sizes, not a number"),
    (COMPUTE + "def shape(self, x):\n pass #!", ScriptError, "must return a tuple of sizes, not None"),
    (COMPUTE + "def shape(self, x):\n return (1.5,) #!", ScriptError, "a size must be an integer, not 1.5"),
    (COMPUTE + "def shape(self, x):\n return (x.size / 2,) #!", ScriptError, "`/` needs floats"),
    (COMPUTE + "def shape(self, x):\n return (x.shape[3],) #!", ScriptError, "out of range"),
    (COMPUTE + "def shape(self, x):\n return (-1 - x.size,) #!", ShapeError, "gives a size of -.* - 1 for axis 0"),
    (COMPUTE + "def shape(self, x):\n assert x.ndim == 2 #!\n return ()", ShapeError, "`x.ndim == 2` is false"),
    (COMPUTE + "def shape(self, x):\n if x.size: return ()\n return (1,) #!", ScriptError, "of the same rank"),
    (COMPUTE + "def shape(self, x):\n return (x.sum(),) #!", ScriptError, "a tensor has no `sum`"),
    (SHAPE + COMPUTE + "def dtype(self, x): #!\n return 'complex64'", ScriptError, "`dtype` gives 'complex64'"),
    (SHAPE + COMPUTE + "def dtype(self, x): #!\n return int, int", ScriptError, "2 dtypes, but `shape` gives 1"),
    (SHAPE + COMPUTE + "def dtype(self, x):\n return nothing #!", ScriptError, "'nothing' is not defined"),
    (SHAPE + "def compute(self, x): #!\n return 1", ScriptError, "must take `self`, the index and 1 input"),
    (SHAPE + "def compute(self, at, x):\n return x #!", ScriptError, "must return a number, not a tensor"),
    (SHAPE + "def compute(self, at, x):\n return x[1:] #!", ScriptError, "no slices of tensors"),
    (SHAPE + "def compute(self, at, x):\n return math.exp(x[at]) #!", ScriptError, "`exp` cannot take values"),
    (
        SHAPE + "def compute(self, at, x):\n t = x[0]\n for i in range(x.size): #!\n  t = t * x[i] + 1",
        ScriptError,
        "can only accumulate",
    ),
    (
        SHAPE + "def compute(self, at, x):\n t = x[0]\n for i in range(x.size): #!\n  t = x[i] - t",
        ScriptError,
        "can only accumulate",
    ),
    (
        SHAPE + "def compute(self, at, x):\n t = x[0]\n for i in range(x.size): #!\n  t = x[i] if i else t",
        ScriptError,
        "can only accumulate",
    ),
    (SHAPE + "def compute(self, at, x): #!\n return sum(x[k] for k in unroll(300))", ScriptError, "chains more than"),
    (SHAPE + "def compute(self, at, x):\n allocate((1,), int) #!", ScriptError, "cannot use `allocate`"),
    (SHAPE + "def compute(self, at, x):\n assert x.ndim == 2 #!", ShapeError, "is false"),
    (SHAPE + "dtype = int\ndef compute(self, at, x):\n return x[at] #!", ScriptError, "int64 but is given float32"),
    (BOUNDED + "def compute(self, at, x): #!\n return 1", ScriptError, "cannot report the count"),
    (SHAPE + "def kernel(self, x): #!\n pass", ScriptError, "must take `self`, 1 input and 1 output"),
    (SHAPE + KERNEL + " return out #!", ScriptError, "returns nothing"),
    (SHAPE + KERNEL + " if x == 0: #!\n  pass", ScriptError, "not with a tensor of rank 1"),
    (SHAPE + KERNEL + " if x: #!\n  pass", ScriptError, "not with a tensor of rank 1"),
    (SHAPE + KERNEL + " out[x[0] > 0] = 1 #!", ScriptError, "an index cannot be a bool"),
    (SHAPE + KERNEL + " x.reshape(-1, -1) #!", ScriptError, "only one axis of a shape can be -1"),
    (SHAPE + KERNEL + " allocate((1 << 32, 1 << 32), int) #!", ShapeError, "has too many elements"),
    (SHAPE + KERNEL + " x[0] = 1 #!", ScriptError, "an input can only be read"),
    (SHAPE + KERNEL + " out[0] = x #!", ScriptError, "an element must be a number, not a tensor"),
    (SHAPE + KERNEL + " atomic_add(x, 0, 1) #!", ScriptError, "an input can only be read"),
    (SHAPE + KERNEL + " allocate(3, int) #!", ScriptError, "a shape must be a tuple"),
    (SHAPE + KERNEL + " output_tensor((3,), int) #!", ScriptError, "gets its outputs as arguments"),
    (SHAPE + KERNEL + " for i in unroll(x.size): pass #!", ScriptError, "can be unrolled"),
    (SHAPE + KERNEL + " for i in parallel(x.size): #!\n  out[0] += x[i]", ScriptError, "not independent"),
    (SHAPE + KERNEL + " for i in bind('x', 3): pass #!", ScriptError, 'bound to "block" or "thread"'),
    (SHAPE + KERNEL + " for i in bind('thread', 3): pass #!", ScriptError, "inside one over blocks"),
    (SHAPE + KERNEL + " barrier() #!", ScriptError, "needs a `bind"),
    (SHAPE + KERNEL + " shared((3,), int) #!", ScriptError, "shared memory needs"),
    (BOUNDED + KERNEL + " out[0] = 1 #!", ScriptError, "one count for each `at_most` in the shape: 1, not 0"),
    (BOUNDED + KERNEL + " return x[0] #!", ScriptError, "a count must be an integer"),
    ("def kernel(self, x):\n return x #!", ScriptError, "must return what `output_tensor` gave it"),
    ("def kernel(self, x):\n return output_tensor((int(x[0]),), int) #!", ScriptError, "can depend only on sizes"),
]


@pytest.mark.parametrize(("body", "kind", "problem"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_names_the_problem_and_the_line(tmp_path, body, kind, problem):
    source = f"{HEAD}@dv.operator\nclass Op:\n{textwrap.indent(body, '    ')}\n"
    (tmp_path / "user.py").write_text(source)
    line = next((at for at, text in enumerate(source.split("\n"), 1) if text.endswith("#!")), "[45]")
    with pytest.raises(kind, match=f"(?s){problem}") as caught:
        machine_of(runpy.run_path(str(tmp_path / "user.py"))["Op"](), VECTOR)
    assert re.search(f"user.py, line {line}:", str(caught.value))


def test_a_call_must_fit():
    with pytest.raises(ModelError, match=r"(?s)cannot make Histogram\(bins\): missing.*: Histogram\(\)"):
        Histogram()
    with pytest.raises(ModelError, match=r"(?s)takes the inputs \(x, length\), but is given 1.*: machine_of\(lambda"):
        machine_of(lambda x: Head()(x), VECTOR)
    with pytest.raises(ModelError, match=r"(?s)takes the inputs \(x, length\), but is given 1.*: Head\(\)\(np"):
        Head()(np.ones(3))
    with pytest.raises(ModelError, match="an attribute cannot be a run-time array"):
        machine_of(lambda x: Histogram(x)(x), VECTOR)
    with pytest.raises(ModelError, match="an operator must be a class, not a function"):
        dv.operator(lambda x: x)


def test_a_negative_size_that_is_not_decided_is_found_at_run_time():
    @dv.operator
    class Differences:
        def shape(self, x):
            return (x.size - 2,)

        def compute(self, index, x):
            return x[index[0] + 2] - x[index]

    vm = machine_of(Differences(), VECTOR)
    assert vm([1, 2, 5]) == 4
    with pytest.raises(ShapeError, match=r"(?s)gives a size of -1 for axis 0.*: return \(x.size - 2,\)"):
        vm([1])


def test_plain_python_checks_sizes_and_counts_too():
    with pytest.raises(ShapeError, match=r"(?s)gives a size of -3 for axis 0.*operators.py"):
        Zeros()(np.array([1, -3]))
    with pytest.raises(DataError, match=r"(?s)a count of 4, which is not from 0 to its bound of 3.*operators.py"):
        Head()(np.ones(3), np.array([4]))
