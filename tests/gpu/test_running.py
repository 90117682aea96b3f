"""Models on the GPU, which is the emulator unless DYNVM_TEST_DEVICE says otherwise."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dynvm
from benchmarks import gpu_models, workloads
from dynvm.bytecode.executable import program_of
from dynvm.gpu.cuda.driver import FUNCTIONS, libcuda
from dynvm.vm.cuda import loading
from tests.support import CUDA, GPU, assert_same, compiled, driver_calls, machine, model, noise, oracle

emulated = pytest.mark.skipif(GPU != "cuda-emulated", reason="only the emulator counts and limits")
GATHER = "g (float[?, ?] x, int64[?] at) => (float[?, ?] y) { rows = Gather(x, at) y = Softmax(rows) }"
DOUBLE = "g (float[?] x, float[?] y) => (float[?] sum, float[?] same) { sum = Add(x, y) same = Identity(x) }"


@pytest.mark.parametrize("name", ["router", "argwhere", "topk", "detect", "beam", "lstm"])
def test_workloads(name):
    path = workloads.model_path(name)
    vm = machine(path, GPU)
    for feed in workloads.feeds(name)[: 1 if name == "lstm" else 2]:
        assert_same(vm.run(feed), oracle(path)(feed), 2e-4)
        if name != "beam" and GPU != "opencl":  # whose loop asks after each step whether to go on
            launches, waits = driver_calls(vm, feed)
            assert launches <= 2 and waits <= 2


@pytest.mark.parametrize("name", ["experts", "transformer"])
def test_the_benchmarks_own_models(name):
    case = gpu_models.CASES[name]
    feed = case.feed(small=True)
    assert_same(machine(case.model(), GPU).run(feed), oracle(case.model())(feed), 2e-4)


@emulated
def test_weights_are_uploaded_once_for_all_vms():
    executable = dynvm.compile(model("g (float[?] x) => (float[?] y) { y = Add(x, w) }", w=noise(1000)), "cuda")
    before = loading.emulator().bytes_to_device
    vms = [dynvm.VirtualMachine(executable, device=GPU) for _ in range(3)]
    assert 4000 <= loading.emulator().bytes_to_device - before < 8000
    assert_same(vms[2](noise(1, seed=1)), noise(1000) + noise(1, seed=1))


def test_an_index_out_of_range_is_reported_and_the_vm_goes_on():
    vm, x = compiled(GATHER, device=GPU), noise(3, 300)
    with pytest.raises(dynvm.DataError, match=r'index 7 is out of range for an axis of size 3\n.*"rows" \(Gather\)'):
        vm(x, [0, 7, 1])
    with pytest.raises(dynvm.DataError, match="index 0 is out of range for an axis of size 0"):
        vm(x[:0], [0])
    assert_same([vm(x, [2, -3])], oracle(model(GATHER))({"x": x, "at": np.array([2, -3])}))


def test_threads_share_a_vm():
    vm = compiled(DOUBLE, device=GPU)
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda n: vm(noise(n), noise(n))[0], range(40)))
    assert_same(sums, [2 * noise(n) for n in range(40)])


def test_exhausted_memory_is_reported_and_the_vm_goes_on():
    vm = compiled("g (int64[1] shape) => (float[?] y) { y = ConstantOfShape(shape) }", device=GPU)
    with pytest.raises(dynvm.ResourceError, match=r"cannot allocate 4,000,000,000,000 bytes on the GPU(?s:.*)hint"):
        vm([10**12])
    assert_same(vm([3]), np.zeros(3, np.float32))


def test_a_saved_file_runs_without_numba(tmp_path):
    dynvm.compile(workloads.model_path("router"), target="cuda").save(tmp_path / "m.dvm")
    np.savez(tmp_path / "feed.npz", **(feed := workloads.feeds("router")[1]))
    code = "import sys; sys.modules.update(numba=None, onnx=None); from dynvm.cli import main; main()"
    command = ["run", tmp_path / "m.dvm", "--device", GPU, "-i", tmp_path / "feed.npz", "-o", tmp_path / "out.npz"]
    subprocess.run([sys.executable, "-c", code, *command], check=True, capture_output=True)
    assert_same(list(np.load(tmp_path / "out.npz").values()), oracle(workloads.model_path("router"))(feed))


def test_a_file_runs_only_on_its_own_kind_of_device():
    for target, device in ("cuda", "cpu"), ("cpu", "cuda-emulated"):
        with pytest.raises(dynvm.UnsupportedError, match=f"device '{device}' cannot run this executable"):
            dynvm.VirtualMachine(dynvm.compile(model(DOUBLE), target), device=device)


def test_without_a_driver_nothing_falls_back_to_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "libcuda", lambda: libcuda(str(tmp_path / "libcuda.so.1")))
    monkeypatch.setattr(loading, "_open", loading.OpenedGpu)
    with pytest.raises(dynvm.DeviceError, match=r"there is no NVIDIA driver(?s:.*)cuda-emulated"):
        dynvm.VirtualMachine(dynvm.compile(model(DOUBLE), "cuda"))


def answering(value):
    def answer(out, *rest):
        out[0] = value
        return 0

    return answer


def use_altered_driver(monkeypatch, name, behaviour):
    callback, emulator = ctypes.CFUNCTYPE(ctypes.c_int, *FUNCTIONS[name])(behaviour), loading.emulator()

    def address(asked):
        return ctypes.cast(callback, ctypes.c_void_p).value if asked == name else emulator.address(asked)

    monkeypatch.setattr(loading, "libcuda", lambda: address)
    monkeypatch.setattr(loading, "_open", loading.OpenedGpu)


@pytest.mark.parametrize(
    ("name", "behaviour", "message"),
    [
        ("cuInit", lambda flags: 100, "finds no GPU"),
        ("cuDeviceGetCount", answering(0), "finds no GPU"),
        ("cuDriverGetVersion", answering(12040), r"supports CUDA 12\.4, but 13\.0 is needed\n  hint: upgrade"),
        ("cuDeviceGetAttribute", answering(6), r"compute capability 6\.6, but 7\.5 is needed"),
    ],
)
def test_an_unfit_driver_or_device_is_explained(name, behaviour, message, monkeypatch):
    use_altered_driver(monkeypatch, name, behaviour)
    with pytest.raises(dynvm.DeviceError, match=message):
        dynvm.VirtualMachine(dynvm.compile(model(DOUBLE), "cuda"))


def test_ptx_that_is_newer_than_the_driver_is_explained():
    program = program_of(dynvm.compile(model(DOUBLE), "cuda"))
    newer = (re.sub(rb"\.version .*", b".version 9.9", kernel.machine_code) for kernel in program.kernels)
    kernels = tuple(kernel.replace(machine_code=code) for kernel, code in zip(program.kernels, newer))
    with pytest.raises(dynvm.DeviceError, match=r"supports CUDA 13\.\d, but 13\.9 is needed for this file's PTX 9\.9"):
        dynvm.VirtualMachine(dynvm.Executable(program.replace(kernels=kernels)), device=CUDA)


def test_only_a_lack_of_memory_is_reported_as_one(monkeypatch):
    allocate = ctypes.CFUNCTYPE(ctypes.c_int, *FUNCTIONS["cuMemAlloc_v2"])(loading.emulator().address("cuMemAlloc_v2"))
    use_altered_driver(monkeypatch, "cuMemAlloc_v2", lambda out, size: 700 if size > 4096 else allocate(out, size))
    vm = dynvm.VirtualMachine(dynvm.compile(model(DOUBLE), "cuda"))
    with pytest.raises(dynvm.DeviceError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        vm(noise(5000), noise(5000))


@pytest.mark.parametrize("device", ["cpu", GPU, "opencl"])
def test_even_a_zero_modulo_has_the_sign_of_the_divisor(device):
    a, b = np.meshgrid(np.float32([-4, -3, -0.0, 0, 3, 4]), np.float32([-np.inf, -3, 3, np.inf]))
    vm = machine(model("g (float[n, m] a, float[n, m] b) => (float[n, m] y) { y = Mod(a, b) }", 28), device)
    assert vm(a, b).tobytes() == np.mod(a, b).tobytes()
