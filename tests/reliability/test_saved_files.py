"""The files in `saved` stand for those that users have: every later version must run them. They are never replaced.

To add files for a new format version or opcode, extend `write` and run `python -m tests.reliability.test_saved_files`.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

import dynvm
from dynvm import lang as dv
from dynvm.bytecode import opcodes
from dynvm.bytecode.executable import program_of
from dynvm.cpu.detection import host
from tests.support import CUDA, assert_same, model, noise

SAVED = Path(__file__).parent / "saved"
W = np.arange(12, dtype=np.float32).reshape(3, 4) / 8
GRAPH = """g (float[n, 3] x, int64[m] at, float[3] shift) => (float[?, 4] y, float[?, 3] sums, float[?] draws) {
    moved = Add(x, shift) rows = Gather(moved, at) product = MatMul(rows, w) peak = ReduceMax<keepdims = 0>(rows, one)
    big = Greater(peak, zero) y = Compress<axis = 0>(product, big) draws = RandomUniformLike<seed = 3.0>(peak)
    last, sums = Scan(shift, x) <num_scan_inputs = 1, body = step (float[3] s, float[3] r) => (float[3] t, float[3] u) {
        t = Add(s, r) u = Identity(t) }> }"""
PRODUCTS = """g (float[n, 3] x, bool[n] keep, float[?, 3] a, float[?, ?] b)
=> (float[?, 4] y, float[n, 3] p, float[?, 3] q, float[?, ?] z) {
    rows = Compress<axis = 0>(x, keep) y = MatMul(rows, w) p = Neg(x) q = Neg(a) z = MatMul(b, b) }"""
STATEFUL = """g (float[b, n, 3] x, float[b, p, 3] past) => (float[b, p, 3] y, float[b, ?, 3] present) {
    present = Concat<axis = 1>(past, x) y = Neg(past) }"""


def write():
    class Chain(dv.Record):
        pass

    class End(Chain):
        pass

    class Link(Chain):
        value: int
        rest: Chain

    @dv.function
    def reverse(chain: Chain, done: Chain) -> Chain:
        return reverse(chain.rest, Link(chain.value, done)) if isinstance(chain, Link) else done

    @dv.function
    def shifter(items: list[dv.float32[None]], by: int) -> Callable[[int], tuple[list[dv.float32[None]], int]]:
        return lambda at: (items.without(at) + [items[at] + by], dv.minimum(dv.maximum(at * by // 2, 0), 5) + (at == 7))

    onnx = model(GRAPH, w=W, one=[1], zero=np.float32(0), shift=np.float32([1, 0, -1]))
    for name, source, settings in [
        ("1-onnx", onnx, {"cpu": "x86-64"}),
        ("1-onnx-for-aarch64", onnx, {"cpu": "aarch64"}),
        ("1-onnx-for-cuda", onnx, {"target": "cuda"}),
        ("1-onnx-for-opencl", onnx, {"target": "opencl"}),
        ("2-products-for-cuda", model(PRODUCTS, w=W), {"target": "cuda"}),
        ("2-any-rank", model("g (float[] x) => (float[] y) { y = Neg(x) }"), {"cpu": "x86-64"}),
        ("2-state", model(STATEFUL), {"cpu": "x86-64", "state": {"past": "present"}}),
        ("1-python", [reverse, shifter], {"cpu": "x86-64"}),
    ]:
        if not (path := SAVED / f"{name}.dvm").exists():
            dynvm.compile(source, **settings).save(path)


@pytest.mark.parametrize("name", ["1-onnx", "1-onnx-for-aarch64", "1-onnx-for-cuda", "1-onnx-for-opencl"])
def test_a_saved_onnx_model_runs(name):
    executable, x, shift = dynvm.load(SAVED / f"{name}.dvm"), noise(5, 3), np.float32([1, 0, -1])
    vm = dynvm.VirtualMachine(executable, device=CUDA if executable.target == "cuda" else None)
    y, sums, draws = vm(x, [4, 0, 2, -1])
    rows = (x + shift)[[4, 0, 2, -1]]
    assert_same([y, sums], [rows[rows.max(1) > 0] @ W, x.cumsum(0) + shift])
    assert len(set(draws)) == 4 and draws.min() >= 0 and draws.max() < 1
    with pytest.raises(dynvm.DataError, match="index 5 is out of range for an axis of size 5"):
        vm(x, [5])
    assert "n" in str(dynvm.explain(executable, sizes={"n": 5, "m": 4}))
    assert dynvm.profile(vm, {"x": x, "at": [0]}, seconds=0).kernels


def test_a_saved_model_with_counts_groups_and_library_products_runs():
    executable, x, keep = dynvm.load(SAVED / "2-products-for-cuda.dvm"), noise(5, 3), np.arange(5) % 2 == 0
    a, b = noise(4, 3), noise(520, 520)
    for limit in None, 1 << 30:
        vm = dynvm.VirtualMachine(executable, device=CUDA, memory_limit=limit)
        assert_same(vm(x, keep, a, b), [x[keep] @ W, -x, -a, b @ b])


def test_a_saved_model_that_takes_any_rank_runs():
    vm = dynvm.VirtualMachine(dynvm.load(SAVED / "2-any-rank.dvm"))
    for shape in (), (2, 3, 4):
        assert_same(vm(noise(*shape)), np.asarray(-noise(*shape)))


def test_a_saved_model_with_state_runs():
    vm, x = dynvm.VirtualMachine(dynvm.load(SAVED / "2-state.dvm")), noise(2, 9, 3)
    stream = vm.stream({"past": x[:, :2]})
    for seen, end in (2, 3), (3, 4), (4, 9):
        assert_same(stream.run({"x": x[:, seen:end]}), [-x[:, :seen]])
    assert_same(vm(x[:, 2:], x[:, :2]), [-x[:, :2], x])


def test_a_saved_python_model_runs():
    executable = dynvm.load(SAVED / "1-python.dvm")
    vm, end, link = dynvm.VirtualMachine(executable), executable.records["End"](), executable.records["Link"]
    assert vm(link(1, link(2, end)), end) == link(2, link(1, end))
    assert_same(vm["shifter"]([noise(2), noise(3), noise(0)], 6)(1), [[noise(2), noise(0), noise(3) + 6], 3])


def test_the_saved_files_use_every_opcode():
    codes = (program_of(dynvm.load(path)).bytecode.code for path in SAVED.glob("*.dvm"))
    used = {each.opcode.name for code in codes for each in opcodes.decode(code).values()}
    assert used == {row.name for row in opcodes.OPCODES.values()}


@pytest.mark.parametrize(("cpu", "machine"), [("x86-64", 62), ("x86-64-v3", 62), ("x86-64-v4", 62), ("aarch64", 183)])
def test_a_file_for_another_processor_holds_its_code_and_runs_here(cpu, machine):
    graph = "g (uint8[n, 40] x) => (int32[n, 40] p, float[n, 40] y) { p = MatMulInteger(x, w) f = Cast<to = 1>(p) y = Softmax(f) }"  # noqa: E501
    x, w = noise(9, 40, dtype=np.uint8), noise(40, 40, dtype=np.int8)
    executable = dynvm.compile(model(graph, w=w), cpu=cpu)
    if "linux" in host().triple:
        assert {kernel.machine_code[18] for kernel in program_of(executable).kernels} == {
            machine
        }  # as ELF numbers them
    product, shares = dynvm.VirtualMachine(executable)(x)
    assert_same([product, shares.sum(1)], [x.astype(np.int32) @ w, np.ones(9, np.float32)])


def test_an_unknown_processor_is_refused():
    with pytest.raises(dynvm.UnsupportedError, match="the processor 'z80' is not known"):
        dynvm.compile(model(GRAPH), cpu="z80")


if __name__ == "__main__":
    write()
