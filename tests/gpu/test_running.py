"""Models on the GPU, which is the emulator unless DYNVM_TEST_DEVICE says otherwise."""

import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dynvm
from benchmarks import gpu_models, workloads
from dynvm.gpu.cuda.driver import FUNCTIONS, Driver, libcuda
from dynvm.vm import devices
from tests.support import GPU, assert_same, compiled, machine, model, noise, oracle

emulated = pytest.mark.skipif(GPU != "cuda-emulated", reason="only the emulator counts and limits")
GATHER = "g (float[?, ?] x, int64[?] at) => (float[?, ?] y) { rows = Gather(x, at) y = Softmax(rows) }"
DOUBLE = "g (float[?] x, float[?] y) => (float[?] sum, float[?] same) { sum = Add(x, y) same = Identity(x) }"


class Traffic:
    """What the emulator has counted since this was made."""

    def __init__(self):
        self.before = {
            name: getattr(devices.emulator(), name) for name in ("bytes_to_host", "bytes_to_device", "synchronisations")
        }

    def __getattr__(self, name):
        return getattr(devices.emulator(), name) - self.before[name]


class Foreign:
    """Another library's array, which has only `__cuda_array_interface__`. It starts off any wider alignment."""

    def __init__(self, array, **fields):
        self.driver = devices.open_gpu(GPU)[0]
        self.block = self.driver.get("cuMemAlloc_v2", array.nbytes + array.itemsize)
        self.driver.call("cuMemcpyHtoD_v2", self.block + array.itemsize, array.ctypes.data, array.nbytes)
        data = (self.block + array.itemsize, False)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": data,
            **fields,
        }


@pytest.mark.parametrize("name", ["router", "argwhere", "topk", "detect", "beam", "lstm"])
def test_workloads(name):
    path = workloads.model_path(name)
    vm = machine(path, GPU)
    for feed in workloads.feeds(name)[: 1 if name == "lstm" else 2]:
        assert_same(vm.run(feed), oracle(path)(feed), 2e-4)


@pytest.mark.parametrize("name", ["experts", "transformer"])
def test_the_benchmarks_own_models(name):
    case = gpu_models.CASES[name]
    feed = case.feed(small=True)
    assert_same(machine(case.model(), GPU).run(feed), oracle(case.model())(feed), 2e-4)


@emulated
def test_eight_experts_share_one_wait_and_send_back_only_counts():
    case = gpu_models.CASES["experts"]
    vm, feed = machine(case.model(), GPU), case.feed(small=True)
    traffic = Traffic()
    (y,) = vm.run(feed)
    assert traffic.bytes_to_device == feed["x"].nbytes
    assert traffic.bytes_to_host - y.nbytes < 512
    assert traffic.synchronisations <= 5  # the counts, the end and the output; and a look for failed checks at two


@emulated
def test_weights_are_uploaded_once_for_all_vms():
    executable = dynvm.compile(model("g (float[?] x) => (float[?] y) { y = Add(x, w) }", w=noise(1000)), "cuda")
    traffic = Traffic()
    vms = [dynvm.VirtualMachine(executable, device=GPU) for _ in range(3)]
    assert 4000 <= traffic.bytes_to_device < 8000
    assert_same(vms[2](noise(1, seed=1)), noise(1000) + noise(1, seed=1))


def test_an_index_out_of_range_is_reported_and_the_vm_goes_on():
    vm, x = compiled(GATHER, device=GPU), noise(3, 300)
    with pytest.raises(dynvm.DataError, match=r'index 7 is out of range for an axis of size 3\n.*"rows" \(Gather\)'):
        vm(x, [0, 7, 1])
    with pytest.raises(dynvm.DataError, match="index 0 is out of range for an axis of size 0"):
        vm(x[:0], [0])
    assert_same([vm(x, [2, -3])], oracle(model(GATHER))({"x": x, "at": np.array([2, -3])}))


def test_arrays_on_the_gpu_go_in_and_come_out_without_a_copy():
    vm, x, y = compiled(DOUBLE, device=GPU), noise(5000), noise(5000, seed=1)
    given = Foreign(x), Foreign(y)
    traffic = Traffic() if GPU == "cuda-emulated" else None
    total, same = vm(*given)
    again, _ = vm(total, total)  # by DLPack
    assert traffic is None or (traffic.bytes_to_host, traffic.bytes_to_device) == (0, 0)
    assert isinstance(total, dynvm.DeviceArray) and total.__dlpack_device__() == (2, 0)
    assert same.__cuda_array_interface__["data"] != given[0].__cuda_array_interface__["data"]
    mixed, _ = vm(y, same)
    del vm, total
    gc.collect()
    assert_same([again.numpy(), same.numpy(), mixed.numpy()], [2 * (x + y), x, x + y])
    assert compiled(DOUBLE, device=GPU)(Foreign(x[:0]), x[:0])[0].numpy().shape == (0,)


def test_arrays_on_the_gpu_that_cannot_be_used_are_explained():
    vm, x = compiled(DOUBLE, device=GPU), noise(4)
    with pytest.raises(dynvm.InputError, match="'x' is on the GPU, so it must be contiguous"):
        vm(Foreign(x, shape=(2,), strides=(8,)), x)
    with pytest.raises(dynvm.InputError, match="'x' is float64, but must be float32"):
        vm(Foreign(x.astype(np.float64)), x)
    with pytest.raises(dynvm.InputError, match="'x' is on a GPU, but the VM does not run on CUDA"):
        compiled(DOUBLE, device="cpu")(Foreign(x), x)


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
    monkeypatch.setattr(devices, "libcuda", lambda: libcuda(str(tmp_path / "libcuda.so.1")))
    monkeypatch.setattr(devices, "open_gpu", devices.open_gpu.__wrapped__)
    with pytest.raises(dynvm.DeviceError, match=r"there is no NVIDIA driver(?s:.*)cuda-emulated"):
        dynvm.VirtualMachine(dynvm.compile(model(DOUBLE), "cuda"))


def answering(value):
    def answer(out, *rest):
        out[0] = value
        return 0

    return answer


def altered_driver(name, behaviour):
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *FUNCTIONS[name])(behaviour)
    return Driver(
        lambda asked: (
            ctypes.cast(callback, ctypes.c_void_p).value if asked == name else devices.emulator().address(asked)
        )
    )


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
    monkeypatch.setattr(devices, "open_gpu", lambda device: (altered_driver(name, behaviour), 0))
    with pytest.raises(dynvm.DeviceError, match=message):
        dynvm.VirtualMachine(dynvm.compile(model(DOUBLE), "cuda"))


@pytest.mark.parametrize("device", ["cpu", GPU, "opencl"])
def test_even_a_zero_modulo_has_the_sign_of_the_divisor(device):
    a, b = np.meshgrid(np.float32([-4, -3, -0.0, 0, 3, 4]), np.float32([-np.inf, -3, 3, np.inf]))
    vm = machine(model("g (float[n, m] a, float[n, m] b) => (float[n, m] y) { y = Mod(a, b) }", 28), device)
    assert vm(a, b).tobytes() == np.mod(a, b).tobytes()
