"""A run within another library's program: its arrays, its streams, its context and its choice of GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, byref, c_int, c_void_p

import numpy as np
import pytest

import dynvm
from dynvm.vm.cuda.loading import emulator
from tests.gpu.foreign import ByDLPack, Exchanged, Foreign, driver, new_stream, read_on
from tests.support import CUDA, assert_same, compiled, driver_calls, model, noise

emulated = pytest.mark.skipif(CUDA != "cuda-emulated", reason="only the emulator counts, and is sure to have two GPUs")
DOUBLE = "g (float[?] x, float[?] y) => (float[?] sum, float[?] same) { sum = Add(x, y) same = Identity(x) }"
GATHER = "g (float[?, ?] x, int64[?] at) => (float[?, ?] y) { rows = Gather(x, at) y = Softmax(rows) }"
X, Y = noise(5000), noise(5000, seed=1)


@pytest.fixture
def vm():
    return compiled(DOUBLE, device=CUDA)


@pytest.fixture
def stream():
    """It is the current one of `Exchanged` arrays."""
    Exchanged.current.append(new_stream())
    yield Exchanged.current[-1]
    Exchanged.current.pop()


def test_arrays_on_the_gpu_go_in_and_come_out_without_a_copy(vm):
    given = Foreign(X), Foreign(Y)
    total, same = vm(*given)
    again, _ = vm(total, total)
    assert isinstance(total, dynvm.DeviceArray) and total.__dlpack_device__() == (2, 0)
    assert same.__cuda_array_interface__["data"] != given[0].__cuda_array_interface__["data"]
    mixed, _ = vm(Y, same)
    del total
    gc.collect()
    assert_same([again.numpy(), same.numpy(), mixed.numpy()], [2 * (X + Y), X, X + Y])
    assert vm(Foreign(X[:0]), X[:0])[0].numpy().shape == (0,)


@pytest.mark.parametrize("kind", [ByDLPack, Exchanged])
@pytest.mark.parametrize("settings", [{}, {"managed": True}, {"requires_grad": True}], ids=str)
def test_any_array_that_dlpack_describes_is_taken(vm, kind, settings):
    assert_same(vm(kind(X, **settings), Y)[0].numpy(), X + Y)
    assert_same(vm(kind(X, **settings), [1.0])[0].numpy(), X + 1)  # A list takes the whole feed the slow way.


def test_an_array_need_not_be_on_its_librarys_current_gpu(vm):
    class Elsewhere(Exchanged):
        def __dlpack__(self, stream=None):
            raise BufferError("Can't export tensors on a different CUDA device index.")

    assert_same(vm(Elsewhere(X), [1.0])[0].numpy(), X + 1)
    with pytest.raises(dynvm.ShapeError):
        vm(Elsewhere(X), Y[:2])


def test_an_array_without_memory_is_refused_before_a_kernel_reads_it(vm):
    hollow = Exchanged(X)
    hollow.address = 0
    with pytest.raises(dynvm.InputError, match="'x'"):
        vm(hollow, Y)


def test_the_default_stream_stands_in_for_each_threads_own(vm, stream):
    Exchanged.current[-1] = 0
    x, Exchanged.current[-1] = Exchanged(X), 2
    total, _ = vm(x, Y)
    assert total._memory.stream == 0
    assert_same(total.numpy(), X + Y)


def test_a_negation_that_was_put_off_is_not_lost(vm):
    negated = Exchanged(X)
    negated.is_neg, negated.resolve_neg = lambda: True, lambda: Exchanged(-X)
    assert_same(vm(negated, Y)[0].numpy(), Y - X)


def test_arrays_on_the_gpu_that_cannot_be_used_are_explained(vm):
    x = noise(4)
    for given, message in [
        (Foreign(x, shape=(2,), strides=(8,)), "is on the GPU, so it must be contiguous"),
        (Exchanged(x[::2]), "is on the GPU, so it must be contiguous"),
        (Foreign(x.astype(np.float64)), "is float64, but must be float32"),
        (Exchanged(x.astype(np.int32)), "is int32, but must be float32"),
        (Foreign(x, data=(x.ctypes.data, False)), "claims to be on a GPU, but the driver does not know its address"),
    ]:
        with pytest.raises(dynvm.InputError, match=f"'x' {message}"):
            vm(given, x)
    with pytest.raises(dynvm.ShapeError, match="its rank must be 1, not 2"):
        vm(Exchanged(noise(2, 2)), x)
    with pytest.raises(dynvm.InputError, match="'x' is on a GPU, but the VM does not run on CUDA"):
        compiled(DOUBLE, device="cpu")(Exchanged(x), x)


def test_a_run_follows_the_callers_stream_and_does_not_wait(vm, stream):
    feed = {"x": Exchanged(X), "y": Exchanged(Y)}
    total, _ = vm.run(feed)
    again, _ = vm(total, Y)
    assert_same(read_on(stream, again), X + Y + Y)
    assert driver_calls(vm, feed) == (1, 0)


def test_every_way_of_reading_an_output_finds_it_complete(vm, stream):
    def by_interface(array):
        copy, address = np.empty_like(X), array.__cuda_array_interface__["data"][0]
        driver().call("cuMemcpyDtoH_v2", copy.ctypes.data, address, copy.nbytes)
        return copy

    for shift, read in enumerate([dynvm.DeviceArray.numpy, by_interface, lambda y: read_on(0, y)]):
        assert_same(read(vm(Exchanged(X + shift), Y)[0]), X + shift + Y)


def test_inputs_from_several_streams_are_all_waited_for(vm, stream):
    first, _ = vm(Exchanged(X), Y)
    Exchanged.current[-1] = new_stream()
    assert_same(vm(Exchanged(Y), first)[0].numpy(), Y + (X + Y))


def test_storage_that_another_stream_still_reads_is_not_used_again(vm, stream):
    total, _ = vm(Exchanged(X), Y)
    borrowed = object.__new__(Exchanged)
    vars(borrowed).update(like=X, kind=2, requires_grad=False, address=total._memory.ctypes.data)
    other = new_stream()
    capsule, Exchanged.current[-1] = total.__dlpack__(stream=other), other
    late, _ = vm(borrowed, Y)
    del total, capsule
    Exchanged.current[-1] = stream
    overwriting = [vm(Exchanged(Y), Y) for _ in range(2)]
    assert_same([overwriting[1][0].numpy(), late.numpy()], [Y + Y, X + Y + Y])


def test_a_run_waits_if_it_can_fail_or_an_inputs_owner_counts_on_that(vm, stream):
    assert driver_calls(vm, {"x": Foreign(X), "y": Exchanged(Y)})[1] == 1
    with pytest.raises(dynvm.DataError, match="index 7 is out of range"):
        compiled(GATHER, device=CUDA)(Exchanged(noise(3, 300)), Exchanged(np.array([0, 7])))


def test_many_streams_take_turns(vm, stream):
    for n in range(40):
        Exchanged.current[-1] = stream if n % 8 == 7 else new_stream()
        assert_same(vm(Exchanged(X[:n]), Y[:n])[0].numpy(), (X + Y)[:n])


def test_the_threads_context_is_left_as_it_was():
    def work():
        vm = dynvm.VirtualMachine(dynvm.compile(model(DOUBLE), "cuda"), device=CUDA)
        assert_same(vm(Foreign(X), Y)[0].numpy(), X + Y)
        with pytest.raises(dynvm.ShapeError):
            vm(X, Y[:2])
        CFUNCTYPE(c_int, c_void_p)(driver().address("cuCtxGetCurrent"))(byref(context := c_void_p(1)))
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is None


@emulated
def test_a_gpu_is_chosen_by_its_number():
    executable = dynvm.compile(model(DOUBLE), "cuda")
    first, second = (dynvm.VirtualMachine(executable, device=f"cuda-emulated:{number}") for number in (0, 1))
    with driver()._entered():
        total, _ = second(Foreign(X, "cuda-emulated:1"), Y)
        assert emulator()._contexts.top() == 0
    assert total.__dlpack_device__() == (2, 1)
    assert_same(total.numpy(), X + Y)
    for vm, given, place in (first, total, "1, but"), (second, Foreign(X), "0, but"), (second, Exchanged(X), "0, but"):
        with pytest.raises(dynvm.InputError, match=f"'x' is on GPU {place} the VM runs on GPU"):
            vm(given, Y)
    with pytest.raises(dynvm.DeviceError, match=r"there is no GPU number 2\n.*finds 2"):
        dynvm.VirtualMachine(executable, device="cuda-emulated:2")
    with pytest.raises(dynvm.UnsupportedError, match="the device 'cuda:first' is not known"):
        dynvm.VirtualMachine(executable, device="cuda:first")
