"""Integers that are computed from sizes wrap as their dtype does, unless a shape uses them."""

import numpy as np
import pytest

import dynvm
from dynvm.frontend.onnx.importer import import_onnx
from tests.support import assert_same, launches, machine, model

DTYPES = {"int32": (6, np.int32), "int64": (7, np.int64)}


def of_length(n):
    return np.zeros((n, 0), np.float32)


@pytest.mark.parametrize("name", DTYPES)
def test_arithmetic_on_a_length_wraps(name):
    code, dtype = DTYPES[name]
    graph = f"""g (float[n, 0] x) => ({name}[?] all, int64[1] wide, bool[1] negative) {{
        length = Shape<end = 1>(x)  n = Cast<to = {code}>(length)  hash = Mul(n, factor)
        square = Mul(n, n)  power = Mul(square, square)  rest = Mod(power, seven)  back = Div(power, square)
        least = Min(power, n)  size = Abs(power)  all = Concat<axis = 0>(n, hash, power, rest, back, least, size)
        wide = Cast<to = 7>(power)  negative = Less(power, seven) }}"""
    vm = machine(model(graph, factor=dtype([1103515245]), seven=dtype([7])))
    for length in 3, 223, 60_001, 2**33 + 60_001:
        n = np.int64([length]).astype(dtype)
        power, square = n * n * n * n, n * n
        back = (power - np.fmod(power, square)) // square
        expected = np.concatenate([n, n * dtype(1103515245), power, power % 7, back, np.minimum(power, n), abs(power)])
        assert_same(vm(of_length(length)), [expected, np.int64(power), power < 7])


def test_a_hash_may_give_a_size():
    graph = """g (float[n, 0] x) => (float[?] y) <int32 factor = {1103515245}, int32 ten = {10}> {
        length = Shape<end = 1>(x)  n = Cast<to = 6>(length)  hash = Mul(n, factor)  rest = Mod(hash, ten)
        shape = Cast<to = 7>(rest)  y = ConstantOfShape(shape) }"""
    assert len(machine(model(graph))(of_length(7))) == (np.int32([7]) * np.int32(1103515245) % 10)[0]


@pytest.mark.parametrize("name", DTYPES)
def test_shapes_stay_symbolic(name):
    graph = f"""g (float[n, m, 4] x, bool c) => (float[?, ?] y) <int64[1] first = {{0}}, int64[1] second = {{1}},
        int64[1] third = {{2}}> {{
        long = Shape(x)  shape = Cast<to = {DTYPES[name][0]}>(long)  n = Gather(shape, first)  m = Gather(shape, second)
        rows = If(c) <then_branch = a () => ({name}[1] p) {{ p = Mul(n, m) }},
            else_branch = b () => ({name}[1] q) {{ q = Mul(m, n) }}>
        four = Gather(shape, third)  flat = Concat<axis = 0>(rows, four)  target = Cast<to = 7>(flat)
        y = Reshape<allowzero = 1>(x, target) }}"""
    body = import_onnx(model(graph)).body
    assert body.results[0].type.shape == (body.defines[0] * body.defines[1], 4)
    assert not launches(dynvm.compile(model(graph)))


def test_a_size_that_int32_cannot_hold_is_an_error():
    graph = """g (float[n, 0] x) => (float[?, ?] y) {
        long = Shape(x)  short = Cast<to = 6>(long)  shape = Cast<to = 7>(short)  y = ConstantOfShape(shape) }"""
    with pytest.raises(dynvm.ShapeError, match="the size 2147483648 in int32, which cannot hold it"):
        machine(model(graph))(of_length(2**31))


@pytest.mark.parametrize("name", DTYPES)
def test_a_count_in_a_loop_wraps(name):
    dtype = DTYPES[name][1]
    graph = f"""g (int64 k) => ({name}[1] y) {{
        y = Loop(k, "", start) <body = b (int64 i, bool c, {name}[1] s) => (bool d, {name}[1] t) {{
            d = Identity(c)  t = Add(s, step) }}> }}"""
    start = dtype([np.iinfo(dtype).max - 5])
    vm = machine(model(graph, start=start, step=dtype([2])))
    for trips in 0, 2, 5:
        assert_same(vm(trips), start + dtype(2 * trips))
