"""Fragment layouts as the PTX manual tabulates them, copies, and narrow floats. These also run on a real GPU."""

import itertools

import numpy as np
import pytest

from dynvm.gpu.cuda.driver import libcuda
from tests.gpu.emulated import Device, kernel, to_bfloat16, widened
from tests.support import CUDA

LANES = np.arange(32)[:, None]
GROUP, MEMBER = LANES // 4, LANES % 4


@pytest.fixture(scope="module")
def device():
    return Device(libcuda() if CUDA == "cuda" else None)


def braced(name, count):
    return "{" + ", ".join(f"{name}{n}" for n in range(count)) + "}"


def on_registers(device, text, results, threads=32, target=80, **operands):
    """Run `text` in each thread, which has its row of the operand `a` in `a0`, `a1`, ... and gives `d0`, `d1`, ..."""
    rows = len(next(iter(operands.values())))
    arrays = {name: np.ascontiguousarray(each).reshape(rows, -1).view(np.uint32) for name, each in operands.items()}
    arrays["d"] = np.zeros((rows, results), np.uint32)
    loads, stores = [], []
    for index, (name, array) in enumerate(arrays.items()):
        count = array.shape[1]
        loads.append(f".reg .b32 {name}<{count}>; mad.lo.u64 %d{index}, %i, {4 * count}, %a{index};")
        for n in range(count):
            place = f"[%d{index}+{4 * n}]"
            if name == "d":
                stores.append(f"st.global.b32 {place}, d{n};")
            else:
                loads.append(f"ld.global.b32 {name}{n}, {place};")
    ptx = kernel("\n".join([*loads, text, *stores]), len(arrays), target=target)
    return device.run(ptx, *arrays.values(), blocks=rows // threads, threads=threads)[-1]


def places(shape, is_float):
    """The row and column of each lane's elements of A, B and C."""
    i = np.arange(16)
    a, b = {
        ("m16n8k8", True): [(GROUP + 8 * (i[:4] >= 2), 2 * MEMBER + i[:4] % 2), (2 * MEMBER + i[:2], GROUP)],
        ("m16n8k16", True): [
            (GROUP + 8 * np.isin(i[:8], (2, 3, 6, 7)), 2 * MEMBER + i[:8] % 2 + 8 * (i[:8] >= 4)),
            (2 * MEMBER + i[:4] % 2 + 8 * (i[:4] >= 2), GROUP),
        ],
        ("m8n8k16", False): [(GROUP, 4 * MEMBER + i[:4]), (4 * MEMBER + i[:4], GROUP)],
        ("m16n8k16", False): [(GROUP + 8 * (i[:8] >= 4), 4 * MEMBER + i[:8] % 4), (4 * MEMBER + i[:4], GROUP)],
        ("m16n8k32", False): [
            (GROUP + 8 * np.isin(i // 4, (1, 3)), 4 * MEMBER + i % 4 + 16 * (i >= 8)),
            (4 * MEMBER + i[:8] % 4 + 16 * (i[:8] >= 4), GROUP),
        ],
    }[shape, is_float]
    i = i[: 4 if shape.startswith("m16") else 2]
    return a, b, (GROUP + 8 * (i >= 2), 2 * MEMBER + i % 2)


def product(device, shape, kinds, a, b, c):
    """`a @ b + c` for stacks of matrices, with a warp for each."""
    where = places(shape, c.dtype == np.float32)
    parts = {name: x[:, *at].reshape(32 * len(c), -1) for name, x, at in zip("abc", (a, b, c), where)}
    counts = {name: part[0].nbytes // 4 for name, part in parts.items()}
    registers = ", ".join(itertools.starmap(braced, [("d", counts["c"]), *counts.items()]))
    text = f"mma.sync.aligned.{shape}.row.col.{kinds} {registers};"
    d = np.empty_like(c)
    got = on_registers(device, text, counts["c"], threads=32 * len(c), **parts)
    d[:, *where[2]] = got.view(c.dtype).reshape(len(c), 32, -1)
    return d


def stored(values, kind):
    return to_bfloat16(values) if kind == "bf16" else np.asarray(values, np.float16)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
@pytest.mark.parametrize("depth", [8, 16])
def test_a_product_of_floats(device, kind, depth):
    random = np.random.default_rng(depth)
    a, b, c = (random.integers(-60, 60, (3, *shape)) / 4 for shape in ((16, depth), (depth, 8), (16, 8)))
    a[1, 3, 2], a[1, 9, 5], b[1, 7, 6] = np.nan, np.inf, -np.inf
    a[2], c[2] = a[2] * 2.0**-22, 0  # subnormal in float16
    kinds = f"f32.{kind}.{kind}.f32"
    got = product(device, f"m16n8k{depth}", kinds, stored(a, kind), stored(b, kind), c.astype(np.float32))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got, (a[..., None] * b[:, None]).sum(2) + c)


def test_a_sum_of_products_is_rounded_towards_zero(device):
    a, b, c = np.zeros((1, 16, 8), np.float16), np.ones((1, 8, 8), np.float16), np.full((1, 16, 8), 2**23, np.float32)
    a[0, :, 0] = 0.75
    a[0, 8:], c[0, 8:] = -a[0, 8:], -c[0, 8:]
    np.testing.assert_array_equal(product(device, "m16n8k8", "f32.f16.f16.f32", a, b, c), c)


@pytest.mark.parametrize("left, right", list(itertools.product(["s8", "u8"], repeat=2)))
@pytest.mark.parametrize("rows, depth", [(8, 16), (16, 16), (16, 32)])
def test_a_product_of_bytes(device, rows, depth, left, right):
    random = np.random.default_rng(depth)
    a, b = (
        random.integers(0, 256, (2, *shape), np.uint8).view(np.int8 if kind == "s8" else np.uint8)
        for shape, kind in (((rows, depth), left), ((depth, 8), right))
    )
    c = random.integers(-(2**31), 2**31, (2, rows, 8), np.int32)
    c[1, :4], c[1, 4:] = 2**31 - 1, -(2**31)
    exact, shape = a.astype(np.int64) @ b + c, f"m{rows}n8k{depth}"
    np.testing.assert_array_equal(product(device, shape, f"s32.{left}.{right}.s32", a, b, c), exact.astype(np.int32))
    if left == right == "u8":
        got = product(device, shape, "satfinite.s32.u8.u8.s32", a, b, c)
        np.testing.assert_array_equal(got, exact.clip(-(2**31), 2**31 - 1))


@pytest.mark.parametrize("transposed", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_matrices_are_loaded_from_the_rows_that_the_lanes_name(device, count, transposed):
    rows, order = np.arange(256, dtype=np.uint16).reshape(32, 8), np.random.default_rng(0).permutation(32)
    text = f""".shared .align 16 .b8 s[512]; mov.u32 %r0, s; mad.lo.u32 %r1, %t, 16, %r0; mad.lo.u32 %r2, b0, 16, %r0;
        st.shared.v4.b32 [%r1], {braced("a", 4)}; bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {braced("d", count)}, [%r2];"""
    got = on_registers(device, text, count, a=rows, b=order.astype(np.uint32)).view(np.uint16).reshape(32, count, 2)
    for index, matrix in enumerate(rows[order].reshape(4, 8, 8)[:count]):
        np.testing.assert_array_equal(got[:, index], (matrix.T if transposed else matrix)[GROUP, 2 * MEMBER + [0, 1]])


def test_a_matrix_is_transposed_in_registers(device):
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    got = on_registers(device, "movmatrix.sync.aligned.m8n8.trans.b16 d0, a0;", 1, a=matrix.reshape(32, 2))
    np.testing.assert_array_equal(got.view(np.uint16).reshape(8, 8), matrix.T)


@pytest.mark.parametrize("caching, size", [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)])
def test_a_copy_fills_with_zeros_what_its_source_lacks(device, caching, size):
    source, lengths = np.arange(1, 513).astype(np.uint8).reshape(32, 16), (LANES % (size + 1)).astype(np.uint32)
    copy = f"cp.async.{caching}.shared.global"
    text = f""".shared .align 16 .b8 s[1536]; mov.u32 %r0, s; mad.lo.u32 %r0, %t, 48, %r0; setp.ge.u32 %p0, %t, 20;
        setp.eq.u32 %p1, b0, 0; selp.b64 %d7, 0, %d0, %p1;
        {copy} [%r0], [%d0], {size}; cp.async.commit_group;
        {copy} [%r0+16], [%d7], {size}, b0; cp.async.commit_group;
        {copy} [%r0+32], [%d0], {size}, %p0;
        cp.async.wait_group 1; ld.shared.b32 d0, [%r0+{size - 4}];
        cp.async.wait_group 0; ld.shared.b32 d1, [%r0+{size + 12}];
        cp.async.wait_all; ld.shared.b32 d2, [%r0+{size + 28}];"""
    got = on_registers(device, text, 3, a=source, b=lengths).view(np.uint8)
    copies = source, source * (np.arange(16) < lengths), source * (LANES < 20)
    np.testing.assert_array_equal(got, np.hstack([each[:, size - 4 : size] for each in copies]))


def rounded(values, kind, rounding="rn"):
    """The nearest number of a narrow type, or the next towards zero, found in a table of them all."""
    table = widened(np.arange(0x7C01 if kind == "f16" else 0x7F81, dtype=np.uint16).view(stored(0, kind).dtype))
    sizes, steps = np.abs(values), np.append(table[:-1], 2 * table[-2] - table[-3])
    index = np.searchsorted(table, np.nan_to_num(sizes, posinf=np.inf), side="right") - 1
    if rounding == "rn":
        middle = (steps[index] + steps[np.minimum(index + 1, len(table) - 1)]) / 2
        index = np.minimum(index + ((sizes > middle) | ((sizes == middle) & (index % 2 == 1))), len(table) - 1)
    return np.where(np.isnan(values), np.nan, np.copysign(table[index], values))


def assert_identical(got, expected):
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(expected)[got == 0])


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_every_narrow_float_is_widened_and_those_around_it_are_rounded(device, kind):
    every = np.arange(2**16, dtype=np.uint16).view(stored(0, kind).dtype)
    text = f"mov.b32 {{%h0, %h1}}, a0; cvt.f32.{kind} d0, %h0; cvt.f32.{kind} d1, %h1;"
    wide = on_registers(device, text, 2, a=every.reshape(-1, 2)).view(np.float32).ravel()
    np.testing.assert_array_equal(np.isnan(wide), np.isnan(widened(every)))
    wide = wide[~np.isnan(wide)]
    assert_identical(wide, widened(every)[~np.isnan(widened(every))])

    finite = np.sort(wide[np.isfinite(wide)])
    ties = (finite[1:].astype(float) / 2 + finite[:-1] / 2.0).astype(np.float32)
    extremes = np.float32([np.nan, np.inf, -np.inf, 65519.99, 65520, -1e9, 3.3961775e38, 3.4e38, 1e-45, -0.0])
    values = np.concatenate([extremes, finite, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    values = np.resize(values, (2**17, 2))
    for rounding in "rn", "rz":
        text = f"""cvt.{rounding}.{kind}x2.f32 d0, a1, a0;
            cvt.{rounding}.{kind}.f32 %h0, a0; cvt.{rounding}.{kind}.f32 %h1, a1; mov.b32 d1, {{%h0, %h1}};"""
        got = widened(on_registers(device, text, 2, a=values).view(every.dtype))
        assert_identical(got, np.tile(rounded(values.astype(float), kind, rounding), 2))


@pytest.mark.parametrize("kind, target", [("f16", 80), ("bf16", 90)])
def test_arithmetic_on_pairs(device, kind, target):
    edges = [0, -0.0, 1, -1, 0.1, 1.5, -1025, 1 / 3, 6e4, 6e-8, -3e-5, np.inf, -np.inf, np.nan, 3, 7.01]
    triples = stored(list(itertools.product(edges, repeat=3)), kind)
    operands = {name: column.reshape(-1, 2) for name, column in zip("abc", triples.T)}
    a, b, c = widened(triples).T
    with np.errstate(invalid="ignore"):
        cases = {
            "add {}, a0, b0": a + b,
            "sub {}, a0, b0": a - b,
            "mul.rn {}, a0, b0": a * b,
            "fma.rn {}, a0, b0, c0": a * b + c,
            "neg {}, a0": -a,
            "abs {}, a0": np.abs(a),
            "min {}, a0, b0": np.where((a == 0) & (b == 0), -(-a - b), np.fmin(a, b)),
            "max {}, a0, b0": np.where((a == 0) & (b == 0), a + b, np.fmax(a, b)),
        }
    text = "".join(case.replace(" {}", f".{kind}x2 d{n}") + ";" for n, case in enumerate(cases))
    got = on_registers(device, text, len(cases), target=target, **operands)
    for column, expected in zip(got.T, cases.values()):
        assert_identical(widened(column.copy().view(triples.dtype)), rounded(expected, kind))


def test_a_tiny_addend_breaks_a_tie_in_bfloat16(device):
    a, b, c = (np.tile(to_bfloat16(pair), (32, 1)) for pair in ([3, 3], [87, 89], [1e-30, -1e-30]))
    got = on_registers(device, "fma.rn.bf16x2 d0, a0, b0, c0;", 1, a=a, b=b, c=c)
    assert widened(got.view(np.uint16))[0].tolist() == [262, 266]


def test_integers_become_halves_and_halves_are_exponents(device):
    numbers = np.arange(-32, 32, dtype=np.int32).reshape(32, 2) * [1, 2049]
    text = """{ .reg .f16 low, high; cvt.rn.f16.s32 low, a0; cvt.rn.f16.s32 high, a1; mov.b32 d0, {low, high}; }
        ex2.approx.f16x2 d1, d0;"""
    got = on_registers(device, text, 2, target=75, a=numbers.astype(np.int32)).view(np.float16)
    np.testing.assert_array_equal(got[:, :2], numbers.astype(np.float16))
    np.testing.assert_allclose(got[:, 2], rounded(2.0 ** numbers[:, 0], "f16"), rtol=1e-3, atol=1e-7)


def test_each_scope_has_its_own_labels(device):
    doubling = """{ .reg .b32 left; .reg .pred more; mov.u32 left, 3;
        AGAIN: .pragma "nounroll"; add.u32 d0, d0, d0; sub.u32 left, left, 1; setp.ne.u32 more, left, 0;
        @more bra AGAIN; }"""
    got = on_registers(device, f"mov.u32 d0, a0; {doubling} {{ {doubling} }}", 1, a=LANES.astype(np.uint32))
    np.testing.assert_array_equal(got, 64 * LANES)
