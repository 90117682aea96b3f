"""The emulated driver is at least as strict with its caller as the real one."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

import numpy as np
import pytest

from dynvm.cpu import detection as target
from dynvm.cpu.machine_code import Library, to_bitcode, to_object
from dynvm.gpu.emulator.driver import EmulatedDriver
from dynvm.gpu.emulator.errors import Result
from dynvm.gpu.emulator.launch import Launcher
from tests.gpu.emulated import Device, Failure, kernel

DOUBLE = kernel("ld.u32 %r0, [%a0]; add.u32 %r0, %r0, %r0; st.u32 [%a0], %r0;")
ONE = np.ones(1, np.int32)


@pytest.fixture
def device():
    return Device()


def test_the_device_describes_itself(device):
    def get(name, *arguments):
        answer = c_int(-1)
        getattr(device, name)(byref(answer), *arguments)
        return answer.value

    assert (get("cuDriverGetVersion"), get("cuDeviceGetCount"), get("cuDeviceGet", 0)) == (13000, 2, 0)
    assert (get("cuDeviceGetAttribute", 75, 0), get("cuDeviceGetAttribute", 76, 0)) == (8, 0)
    with pytest.raises(Failure, match="INVALID_DEVICE: there is no device 2"):
        get("cuDeviceGet", 2)


def test_the_results_have_the_numbers_of_the_real_driver():
    real = pytest.importorskip("cuda.bindings.driver").CUresult
    assert {result.name: getattr(real, result.name).value for result in Result} == {r.name: r.value for r in Result}


def test_nothing_works_before_initialisation():
    driver = EmulatedDriver()
    count = ctypes.CFUNCTYPE(c_int, c_void_p)(driver.address("cuDeviceGetCount"))
    assert count(byref(c_int())) == Result.CUDA_ERROR_NOT_INITIALIZED


def test_each_thread_needs_its_own_context(device):
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(Failure, match="INVALID_CONTEXT: this thread has no context"):
            pool.submit(device.allocate, 4).result()
        pool.submit(device.cuCtxPushCurrent_v2, device.context).result()
        pool.submit(device.allocate, 4).result()
    device.cuCtxPopCurrent_v2(byref(c_void_p()))
    with pytest.raises(Failure, match="INVALID_CONTEXT"):
        device.allocate(4)


def test_a_thread_that_python_did_not_start_keeps_its_context(device):
    source = f"""declare i32 @cuCtxPushCurrent_v2(i64)
    declare i32 @cuStreamSynchronize(i64)
    define i64 @work(ptr %results) {{
      %before = call i32 @cuStreamSynchronize(i64 0)
      call i32 @cuCtxPushCurrent_v2(i64 {device.context.value})
      %after = call i32 @cuStreamSynchronize(i64 0)
      %second = getelementptr i32, ptr %results, i64 1
      store i32 %before, ptr %results
      store i32 %after, ptr %second
      ret i64 0
    }}"""
    imports = {name: device.driver.address(name) for name in ("cuCtxPushCurrent_v2", "cuStreamSynchronize")}
    library = Library([to_object(to_bitcode(source), target.host())], ["work"], imports)
    libc, thread, results = ctypes.CDLL(None), c_void_p(), (c_int * 2)()
    for _ in range(2):  # the second thread may get the identifier of the first
        assert libc.pthread_create(byref(thread), None, c_void_p(library["work"]), results) == 0
        libc.pthread_join(thread, None)
        assert list(results) == [Result.CUDA_ERROR_INVALID_CONTEXT, Result.CUDA_SUCCESS]


def test_threads_may_share_the_device(device):
    def work(value):
        device.cuCtxPushCurrent_v2(device.context)
        address = device.upload(ONE * value)
        for _ in range(10):
            device.launch(function, 1, 1, address)
        result = device.download(address, ONE)[0]
        device.cuCtxPopCurrent_v2(byref(c_void_p()))
        return result

    function = device.load(DOUBLE)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == [1024 * value for value in range(20)]


def test_the_stream_keeps_its_order_and_copies_what_it_is_given(device):
    first, second, source = device.allocate(4), device.allocate(8), ONE * 3
    function = device.load(DOUBLE)
    device.cuMemsetD8Async(first, 1, 4, None)
    device.launch(function, 1, 1, first)
    device.launch(device.load(kernel("ld.u32 %r0, [%a1]; st.u32 [%a0], %r0;", 2)), 1, 1, second, first)
    device.cuMemcpyHtoD_v2(first, source.ctypes.data, 4)
    source[0] = 99
    device.launch(function, 1, 1, first)
    device.cuModuleUnload(device.module)
    assert device.download(second, np.empty(2, np.int32)).tolist() == [0x02020202, -1]
    assert device.download(first, ONE)[0] == 6
    driver = device.driver
    assert (driver.launches, driver.waits, driver.bytes_to_device, driver.bytes_to_host) == (3, 3, 4, 12)


@pytest.mark.parametrize("later_calls", [1, 5000])
def test_a_fault_waits_for_a_synchronisation_and_drops_later_launches(device, later_calls):
    address = device.upload(ONE)
    device.launch(device.load(kernel("trap;")), 1, 1, address)
    function = device.load(DOUBLE)
    device.cuMemsetD8Async(address, 3, 1, None)
    for _ in range(later_calls):
        device.launch(function, 1, 1, address)
    with pytest.raises(Failure, match="trap"):
        device.download(address, ONE)
    assert device.download(address, ONE)[0] == 3


def test_a_finaliser_that_frees_memory_during_a_launch_does_not_reorder_the_stream(device, monkeypatch):
    address, garbage, run = device.upload(ONE), device.allocate(4), Launcher.run

    def interrupted(*arguments):
        device.cuMemFree_v2(garbage)
        run(*arguments)

    monkeypatch.setattr(Launcher, "run", interrupted)
    device.launch(device.load(DOUBLE), 1, 1, address)
    device.cuMemsetD8Async(address, 3, 1, None)
    assert device.download(address, ONE)[0] == 3


@pytest.mark.parametrize("size", [4, 2 << 20, 1 << 30])
def test_fresh_memory_is_aligned_and_poisoned(device, size):
    address = device.allocate(size)
    assert address % 256 == 0
    for place in (address, address + size - 4):
        assert np.isnan(device.download(place, np.empty(1, np.float32)))
    device.cuMemFree_v2(address)


def test_memory_runs_out_and_comes_back():
    device = Device(memory=1000)
    address = device.allocate(600)
    with pytest.raises(Failure, match=r"OUT_OF_MEMORY: .* 600 bytes were asked for, and 600 of 1000 are in use"):
        device.allocate(600)
    device.cuMemFree_v2(address)
    device.allocate(600)
    device.driver.memory = 1 << 62
    device.allocate(600)
    with pytest.raises(Failure, match="OUT_OF_MEMORY"):
        device.allocate(1 << 50)


def test_bad_arguments_are_refused(device):
    address, function, host = device.allocate(8), device.load(DOUBLE), np.zeros(8).ctypes
    for call, arguments, message in [
        (device.allocate, [0], "INVALID_VALUE: cannot allocate 0 bytes"),
        (device.cuMemAlloc_v2, [None, 4], "INVALID_VALUE: the pointer for the result is null"),
        (device.cuMemFree_v2, [address + 4], "INVALID_VALUE: cannot free offset 4"),
        (device.cuMemcpyHtoD_v2, [address + 4, host.data, 5], "5 bytes at offset 4 of an allocation of 8 bytes"),
        (device.cuMemcpyHtoD_v2, [address, address, 4], "is not a host address"),
        (device.cuMemcpyDtoH_v2, [host.data, host.data, 4], "which is not device memory"),
        (device.cuMemsetD8Async, [address, 0, 9, None], "out of bounds"),
        (device.cuStreamSynchronize, [8], "INVALID_HANDLE: there is no such stream"),
        (device.launch, [function, 0, 1, address], "INVALID_VALUE: kernel k cannot have a grid of 0 blocks"),
        (device.launch, [function, 1, 1025, address], "INVALID_VALUE: kernel k cannot have blocks of 1025 threads"),
        (device.launch, [8, 1, 1, address], "INVALID_HANDLE: there is no such kernel"),
        (device.cuModuleGetFunction, [byref(c_uint64()), device.module, b"j"], "NOT_FOUND: the module has no kernel j"),
        (device.cuModuleUnload, [8], "INVALID_HANDLE: there is no such module"),
    ]:
        with pytest.raises(Failure, match=message):
            call(*arguments)
    assert device.result("cuGetErrorName", 12345, byref(c_char_p())) == Result.CUDA_ERROR_INVALID_VALUE


def test_an_exception_becomes_a_result(device, monkeypatch):
    monkeypatch.setattr(device.driver, "memory", None)
    with pytest.raises(Failure, match="UNKNOWN: cuMemAlloc_v2 was stopped by TypeError"):
        device.allocate(4)


def test_the_emulator_needs_no_compiler():
    code = "import sys, dynvm.gpu.emulator.driver; assert not {'numba', 'onnx', 'dynvm.compiler'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
