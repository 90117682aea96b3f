"""What is particular to OpenCL. The operator properties run on it too, with DYNVM_TEST_DEVICE=opencl."""

import ctypes
import functools
import glob
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import dynvm
from benchmarks import gpu_models
from dynvm import DeviceError
from dynvm import kernels as dk
from dynvm import lang as dv
from dynvm.bytecode.executable import program_of
from dynvm.cli import main
from dynvm.gpu.opencl import driver
from dynvm.script import ballot, bind, shuffle
from dynvm.vm import gpu_devices
from tests.custom.running import machine_of
from tests.gpu.opencl import pretending
from tests.support import assert_same, machine, model, noise, oracle, single_node

CLANG = shutil.which("clang") or min(glob.glob("/usr/bin/clang-[0-9]*"), default=None)  # Debian's PoCL brings one
NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
ADD_AT = 'g (int64[n] x, int64[m] at) => (int64[n] y) { y = ScatterElements<reduction = "add">(x, at, at) }'
MIXED = """g (float[n, 40] x, int64[1] k) => (float[n, ?] best, int64[n, ?] at, int64[2, ?] found, float[n, 40] sums) {
    p = MatMul(x, w) shares = Softmax(p) best, at = TopK(shares, k) big = Greater(x, one) found = NonZero(big)
    sums = CumSum(x, axis) }"""


@functools.cache
def for_opencl(graph):
    return dynvm.compile(model(graph), "opencl")


@pytest.mark.parametrize("items", [48, 1024])
def test_work_groups_keep_within_the_least_limits(items):
    proto = model(MIXED, w=noise(40, 300), one=np.float32(1), axis=np.int64(1))
    with pretending(most_items=items, local_bytes=32 << 10):
        vm = machine(proto, "opencl")
    for rows in 1, 70:
        assert_same(vm.run(feed := {"x": noise(rows, 40), "k": np.array([5])}), oracle(proto)(feed))


@dv.operator
class Wander:
    """Each warp goes its own way, and exchanges values as it goes."""

    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        for block in bind("block", x.shape[0]):
            for thread in bind("thread", 96):
                warp, own = thread // 32, x[block, thread]
                for step in range(2 * warp + block):
                    if (step + warp) % 3 == 0:
                        continue
                    own += shuffle(own, (thread + step + 1) % 32)
                    if ballot(own % 40 == 0):
                        break
                    own += 1
                while warp == 1 and ballot(own < 200):
                    own += 37
                out[block, thread] = own


def wander(x):
    result = x.reshape(len(x), 3, 32).copy()
    for block, warp in np.ndindex(len(x), 3):
        own = result[block, warp]
        for step in range(2 * warp + block):
            if (step + warp) % 3:
                own += np.roll(own, -step - 1)
                if (own % 40 == 0).any():
                    break
                own += 1
        while warp == 1 and (own < 200).any():
            own += 37
    return result.reshape(x.shape)


@pytest.mark.parametrize("items", [1, 20, 96])
def test_warps_may_part_ways(items):
    with pretending(most_items=items):
        vm = machine_of(Wander(), dv.int64[None, 96], device="opencl")
    assert_same(vm(x := np.random.default_rng(0).integers(1, 20, (9, 96))), wander(x))


def test_a_kernel_that_allows_fewer_items_than_its_device_is_built_again(monkeypatch):
    ask, created = driver.ask_number, []
    monkeypatch.setattr(driver, "ask_number", lambda *a: 100 if a[1] == "CL_KERNEL_WORK_GROUP_SIZE" else ask(*a))
    launch = gpu_devices._launch
    monkeypatch.setattr(gpu_devices, "_launch", lambda *a: created.append(a[2]) or launch(*a))
    with pretending(most_items=256):
        assert_same(machine(model(NEGATE), "opencl")(noise(3000)), -noise(3000))
    assert created == [86]


def test_a_large_grid_is_launched_in_parts(monkeypatch):
    monkeypatch.setattr(gpu_devices, "_MOST_ITEMS", 2)
    with pretending(name="narrow", most_items=1):
        assert_same(machine(model(NEGATE), "opencl")(noise(5000)), -noise(5000))


def test_a_concat_of_more_parts_than_a_kernel_has_parameters():
    parts = [noise(n % 3, 2, seed=n) for n in range(70)]
    proto, feed = single_node("Concat", parts, axis=0)
    assert_same(machine(proto, "opencl").run(feed(parts)), [np.concatenate(parts)])


def test_threads_share_a_machine_and_each_hears_its_own_error():
    vm = machine(model("g (float[n] x, int64[m] at) => (float[m] y) { y = Gather(x, at) }"), "opencl")

    def work(n):
        for _ in range(20):
            assert_same(vm(noise(n), np.arange(n)[::-1]), noise(n)[::-1])
            with pytest.raises(dynvm.DataError, match=f"index {n} is out of range for an axis of size {n}"):
                vm(noise(n), [0, n])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [3, 50, 700, 4000]))


def test_a_saved_file_holds_its_source_and_runs_without_the_compiler(tmp_path):
    for_opencl(NEGATE).save(path := tmp_path / "m.dvm")
    assert "__kernel" in CliRunner().invoke(main, ["inspect", str(path), "--code"]).output
    code = (
        "import sys, dynvm; print(dynvm.VirtualMachine(dynvm.load(sys.argv[1]))([1, 2]));"
        "assert not {'onnx', 'numba', 'dynvm.compiler', 'dynvm.ops'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "[-1. -2.]\n"


def test_source_that_does_not_build_is_refused_when_the_machine_is_made():
    program = program_of(for_opencl(NEGATE))
    broken = program.kernels[0].replace(machine_code=program.kernels[0].machine_code.replace(b"first +", b"oops +"))
    with pytest.raises(DeviceError, match=r"(?s)building the kernels.*oops"):
        dynvm.VirtualMachine(dynvm.Executable(program.replace(kernels=(broken,))))


@pytest.mark.parametrize(
    ("graph", "lack", "message"),
    [
        (NEGATE.replace("float", "double"), {"extensions": frozenset()}, "lacks float64.* neg, at .*Neg(?s:.*)float32"),
        (
            ADD_AT,
            {"extensions": frozenset()},
            "lacks atomic operations on 64 bits",
        ),
        (NEGATE.replace("Neg", "Softmax"), {"local_bytes": 64}, r"bytes of local memory \(it has 64\)"),
        (NEGATE, {"parameter_bytes": 16}, "lacks room for 8 parameters"),
        (NEGATE, {"flaw": "it has no compiler"}, "cannot be used: it has no compiler"),
    ],
)
def test_what_a_device_lacks_is_named(graph, lack, message):
    with pretending(**lack), pytest.raises(DeviceError, match=message):
        dynvm.VirtualMachine(for_opencl(graph))


def test_scratch_that_would_overrun_a_cpus_stack_is_refused():
    a, w, r = dk.placeholder(("n", 8192), name="a"), dk.placeholder((8192,), name="w"), dk.reduce_axis(8192)
    s = dk.Schedule(y := dk.compute(a.shape[:1], lambda i: dk.sum(a[i, r] * w[r], r)))
    block, thread = s[y].split(s[y].axes[0], 1024)
    s[y].bind(block, "block")
    s[y].bind(thread, "thread")
    s.cache_read(a, thread)
    s.cache_read(w, s[y].split(r, 64)[0], "shared")
    with pretending(kind="CPU"), pytest.raises(DeviceError, match="lacks 33,554,432 bytes of private memory"):
        dk.build(s, [a, w, y], "opencl")


@functools.cache
def sources_of(name):
    kernels = program_of(dynvm.compile(gpu_models.CASES[name].model(), "opencl")).kernels
    return b"".join(kernel.machine_code for kernel in kernels)


@pytest.mark.parametrize("name", gpu_models.CASES)
def test_float32_models_need_no_extension(name):
    assert b"__kernel" in sources_of(name) and b"EXTENSION" not in sources_of(name)


@pytest.mark.skipif(not CLANG, reason="install clang")
@pytest.mark.parametrize("name", gpu_models.CASES)
def test_the_source_is_strict_opencl_c(name):
    options = "-x cl -cl-std=CL1.2 -target spir -Xclang -cl-ext=-all -pedantic-errors -fsyntax-only -DGROUP=32 -"
    done = subprocess.run([CLANG, *options.split()], input=sources_of(name), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_scatter_that_sets_needs_no_extension():
    with pretending(extensions=frozenset()):
        vm = machine(model(ADD_AT.replace("add", "none")), "opencl")
    assert vm([7, 7, 7], [2, -1, 0]).tolist() == [0, 7, -1]


def test_a_device_is_chosen_by_index_or_name_and_else_is_the_first_gpu():
    with pretending(
        {"name": "Slow", "kind": "CPU"},
        {"name": "Old", "kind": "GPU", "flaw": "it is big-endian"},
        name="Acme 9",
        kind="GPU",
    ):
        assert [driver.choose(choice).name for choice in ("", "0", "slow", "acme")] == [
            "Acme 9",
            "Slow",
            "Slow",
            "Acme 9",
        ]
        assert_same(dynvm.VirtualMachine(for_opencl(NEGATE), device="opencl:Acme")(noise(3)), -noise(3))
        for choice in "3", "nothing":
            with pytest.raises(DeviceError, match=rf"no OpenCL device '{choice}'(?s:.*)'opencl:2' \(Acme 9\)"):
                dynvm.VirtualMachine(for_opencl(NEGATE), device=f"opencl:{choice}")
        listed = CliRunner().invoke(main, ["devices"]).output
    assert re.search(
        r"(?s)^cpu .*cuda-emulated.*opencl:0 +Slow.*opencl:1 +unavailable.*opencl:2 +Acme 9.*a GPU", listed
    )


@pytest.mark.parametrize("setup", ["", "import dynvm.gpu.opencl.driver as d; d.LOADER = 'missing.so'; "])
def test_without_a_platform_the_error_says_what_to_install(tmp_path, setup):
    for_opencl(NEGATE).save(path := tmp_path / "m.dvm")
    command = [sys.executable, "-c", f"{setup}from dynvm.cli import main; main()", "run", path]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OCL_ICD_VENDORS": str(tmp_path)})
    assert done.returncode == 1 and re.fullmatch(
        r"DeviceError: there is no OpenCL .*\n.*pocl-opencl-icd.*\n", done.stderr
    )


@pytest.mark.skipif(not os.path.exists("/usr/include/CL/cl.h"), reason="install opencl-c-headers")
def test_the_table_of_functions_agrees_with_cl_h():
    header = re.sub(r"\(CL_CALLBACK *\* *\w+\) *\([^)]*\)", "* callback", Path("/usr/include/CL/cl.h").read_text())
    for name, params in driver.FUNCTIONS.items():
        declared = re.search(rf"^{name}\(([^)]*)\)", header, re.MULTILINE)[1].split(",")
        narrow = [bool(re.fullmatch(r"\s*cl_(uint|bool|\w+_info)\s+\w+", each)) for each in declared]
        assert [ctypes.sizeof(param) == 4 for param in params] == narrow, name
    for name, value in [*driver.CONSTANTS.items(), *((name, code) for code, name in driver.ERRORS.items())]:
        assert eval(re.search(rf"#define {name} +(\(.*\)|\S+)", header)[1]) == value, name
