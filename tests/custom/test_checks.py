"""An index that is out of range is an error, and a check that cannot fail is not made."""

import random
import runpy
import textwrap

import numpy as np
import pytest

import dynvm
from dynvm import DataError, ResourceError
from dynvm import kernels as dk
from dynvm import lang as dv
from dynvm.bytecode.executable import program_of
from tests.custom.running import INTEGERS, executable_of, machine_of
from tests.support import GPU, assert_same, model

MATRIX = dv.int64[None, None]
HEAD = """
import functools, operator
from dynvm import lang as dv
from dynvm.script import *

@dv.operator
class Op:
    k: int = 0

    def shape(self, x):
        {shape}

"""


@pytest.fixture
def define(tmp_path):
    """Gives the class whose kernel, or formula, has the statements of `body`."""
    paths = (tmp_path / f"user{number}.py" for number in range(1 << 20))

    def defined(body, shape="return x.shape"):
        if "return " in body:
            head = "    def compute(self, at, x):\n        n, k, i = x.shape[0], self.k, at[0]\n"
        else:
            head = "    def kernel(self, x, out):\n        n, m, k = x.shape[0], x.shape[-1], self.k\n"
        (path := next(paths)).write_text(HEAD.format(shape=shape) + head + textwrap.indent(body, " " * 8) + "\n")
        return runpy.run_path(str(path))["Op"]

    return defined


def given_k(op):
    return lambda x, k: op(k.item())(x)


def checks_in(executable):
    return [pieces[0] for kernel in program_of(executable).kernels for pieces, _ in kernel.messages if pieces[0]]


PROVED = {
    "neighbours": "for i in range(1, n - 1): out[i] = x[i - 1] + x[i + 1]",
    "backwards by steps": "for i in range(n - 1, 0, -2): out[i] = x[i - 1]",
    "conditions": "for i in parallel(n): out[i] = x[i - 1] if i != 0 and x[i - 1] > 0 else 0",
    "continue": "for i in range(n + 1):\n if i == n: continue\n out[i] = 0",
    "clamped": "for i in vectorize(n): out[i] = x[min(max(x[i], 0), n - 1)]",
    "remainders": "for i in range(n): out[(i + 1) % n] = x[x[i] % n] + x[i // 2] + x[i >> 1]",
    "data under a condition": "for i in range(n):\n if 0 <= x[i] < n: atomic_add(out, x[i], 1)",
    "tiles": "for b in range((n + 7) // 8):\n for t in range(min(8, n - 8 * b)): out[8 * b + t] = 0",
    "a mask": "t = allocate((256,), int)\nfor i in range(n): t[x[i] & 255] = (1, 2, 3)[i % 3]",
    "a while loop": "i = 0\nwhile 0 <= i < n:\n out[i] = 0\n i += 1",
    "a formula": "return x[i - 1] + x[(i + 1) % n] if i > 0 else sum(x[r - i] for r in range(i, n))",
}


@pytest.mark.parametrize("name", PROVED)
def test_a_check_that_cannot_fail_is_not_made(define, name):
    assert checks_in(executable_of(define(PROVED[name])(), INTEGERS)) == []


def test_the_shape_function_and_the_sizes_of_tensors_prove_checks(define):
    ends = define("out[0] = x[1] + x[-2]", shape="assert x.size >= 2; return (x.size - 1,)")
    pairs = define("for i in range(n // 2): out[i] = x[2 * i + 1]", shape="return (x.size // 2,)")
    flat = define(
        "t = allocate(x.shape, int).reshape(-1)\nfor i in range(n):\n for j in range(m): t[i * m + j] = x[i, j]\n"
        "for i in range(x.size): out.reshape(x.size)[i] = t[i] + x[i // m, i % m]"
    )
    for op, kind in (ends, INTEGERS), (pairs, INTEGERS), (flat, MATRIX):
        assert checks_in(executable_of(op(), kind)) == []


def test_a_linear_index_is_checked_before_its_loop_and_fails_only_if_it_is_reached(define):
    op = define("for i in vectorize(n):\n out[i] = 0\n if x[i] > 0: out[i] = x[i + k]")
    executable = executable_of(given_k(op), INTEGERS, dv.int64[()])
    assert program_of(executable).kernels[0].loops.count("in vectorize") == 2
    vm = dynvm.VirtualMachine(executable)
    assert_same(vm([1, 2, 3], 0), np.array([1, 2, 3]))
    assert_same(vm([1, 2, 0], 1), np.array([2, 0, 0]))
    with pytest.raises(DataError, match="index 3 is out of range"):
        vm([1, 2, 3], 1)


WRONG = {
    "data": ("for i in vectorize(n): out[i] = x[x[i] * k]", 1 << 40, "index 1099511627776 is out"),
    "counted from the end": ("for i in parallel(n): out[i] = x[i - k]", 1, "index -1 is out"),
    "an atomic": ("for i in parallel(n): atomic_add(out, x[i] + k, 1)", -5, "is out of range"),
    "shared": (
        "for b in bind('block', 1):\n s = shared((32,), int)\n for t in bind('thread', 32): s[t + k] = 0",
        1 << 30,
        "out of range for axis 0 of size 32",
    ),
    "a row of a view": ("out.reshape(2, -1)[1][k] = 0", 2, "index 2 is out of range for axis 0 of size 2"),
    "a function that is not inlined": ("out[0] = functools.partial(operator.getitem, x)(k)", 1 << 40, "is out"),
    "a product that wraps": ("out[0] = x[min(k * k, n - 1)] if n else 0", 3 << 30, "index -"),
    "a condition that wraps": ("if k * k < n: out[0] = x[max(k, 0) * max(k, 0)]", 3 << 30, "index -"),
    "a formula that wraps": ("return x[min(max(k, 0) * max(k, 0), i)]", 3 << 30, "index -"),
    "a view that wraps": ("out[0] = allocate((0,), int).reshape(k, k)[5, 5]", 1 << 32, "too many elements"),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in WRONG] + [(name, device) for name in ("data", "shared") for device in (GPU, "opencl")],
)
def test_a_wrong_index_is_an_error(define, name, device):
    body, k, problem = WRONG[name]
    vm = machine_of(given_k(define(body)), INTEGERS, dv.int64[()], device=device)
    with pytest.raises(DataError, match=f"(?s){problem}.*user0.py, line"):
        vm([0, 1, 0, 0], k)


def test_an_operator_in_an_onnx_model_is_checked(define):
    proto = model("g (int64[n] x) => (int64[n] y) { y = local.Op <k = 1> (x) }")
    op = define("for i in range(n): out[i] = x[i + k]")
    with pytest.raises(DataError, match="index 2 is out of range for axis 0 of size 2"):
        dynvm.VirtualMachine(dynvm.compile(proto, operators={"local.Op": op}))([1, 2])
    assert checks_in(dynvm.compile(proto, operators={"local.Op": op}, checked=False)) == []


def test_scratch_of_a_negative_or_huge_size_is_an_error(define):
    op = define("t = allocate((k, k), int)\nt[k - 1, k - 1] = 7\nout[0] = t[k - 1, k - 1]")
    vm = machine_of(given_k(op), INTEGERS, dv.int64[()])
    assert vm([0], 100) == 7
    for k, kind, problem in (
        (-1, DataError, "size of -1"),
        (1 << 32, DataError, "too many"),
        (1 << 28, ResourceError, "memory"),
    ):
        with pytest.raises(kind, match=problem):
            vm([0], k)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_an_index_from_unwritten_registers_has_one_value(define, device):
    op = define("for i in parallel(n):\n t = allocate((2,), int)\n out[t[0]] = x[t[1]]")
    assert machine_of(op(), INTEGERS, device=device)([7]) == 7


def test_a_tensor_expression_checks_an_index_that_wraps():
    def function(x, k):
        step = abs(k.item())
        return dk.compute(x.shape, lambda i: dk.if_then_else(i + step * step < x.size, x[i + step * step], 0))

    vm = machine_of(function, INTEGERS, dv.int64[()])
    assert_same(vm([1, 2, 3], 1), np.array([2, 3, 0]))
    with pytest.raises((DataError, dynvm.ShapeError), match=r"out of range|overflows"):
        vm([1, 2, 3], 3 << 30)


def test_a_launch_does_not_run_on_what_a_skipped_one_should_have_checked(define):
    op = define("j = x[0]\nassert 0 <= j < n\nfor i in parallel(n): out[i] = x[j] + x[x[i]]")
    vm = machine_of(lambda x: dv.for_loop(2, lambda _, state: op()(state), x), INTEGERS, device=GPU)
    with pytest.raises(DataError, match="index 9 is out of range"):
        vm([2, 9, 1 << 40])


# Random kernels, which must fail exactly where plain Python leaves a tensor


class Strict:
    """A vector whose indices never count from the end."""

    def __init__(self, values):
        self.values, self.shape = list(values), (len(values),)

    def __getitem__(self, at):
        return self.values[at if at >= 0 else len(self.values)]

    def __setitem__(self, at, value):
        self.values[at if at >= 0 else len(self.values)] = value


def number(rng, names, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice([*names, *names[-1:] * 3, "1", "2"])
    forms = ["({} + {})", "({} - {})", "({} - 1)", "min({}, {})", "max({}, {})", "({} // 2)", "({} % 3)", "({} & 3)"]
    forms += ["abs({})", "({} * 2)", "({} % max({}, 1))", "x[{}]", "({} if {} > 1 else {})"]
    return rng.choice(forms).format(*(number(rng, names, depth - 1) for _ in range(3)))


def statements(rng, names, depth):
    def some():
        return number(rng, names, rng.randint(0, 2))

    def test():
        return f"{some()} {rng.choice(['<', '<=', '>=', '==', '!='])} {some()}"

    if not depth:
        return rng.choice([f"out[{some()}] += 1", f"s = x[{some()}]", f"s = {some()}"])
    counter = f"i{depth}"
    head = rng.choice(
        [
            f"for {counter} in range(n):",
            f"for {counter} in range({some()}, {some()}):",
            f"if {test()} {rng.choice(['and', 'or'])} {test()}:",
            f"if 0 <= {names[-1]} < n:",
        ]
    )
    inner = [*names, counter] if head.startswith("for") else names
    lines = [statements(rng, inner, rng.randrange(depth)) for _ in range(2)]
    if head.startswith("for") and rng.random() < 0.3:
        lines.insert(0, f"if {test()}: {rng.choice(['continue', 'break'])}")
    return head + "\n" + textwrap.indent("\n".join(lines), " ")


@pytest.mark.parametrize("seed", range(8))
def test_a_random_kernel_fails_where_plain_python_does(define, seed):
    rng = random.Random(seed)
    op = define("s = 0\nfor i in range(n): out[i] = 0\n" + statements(rng, ["n", "k", "s"], 3))
    vm = machine_of(given_k(op), INTEGERS, dv.int64[()])
    for _ in range(60):
        x, k = [rng.randint(-1, 5) for _ in range(rng.randrange(7))], rng.randint(-2, 6)
        try:
            op(k).kernel(Strict(x), out := Strict(x))
        except IndexError:
            with pytest.raises(DataError, match="out of range"):
                vm(np.array(x, np.int64), k)
        else:
            assert vm(np.array(x, np.int64), k).tolist() == out.values
