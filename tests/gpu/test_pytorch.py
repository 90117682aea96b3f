"""With PyTorch itself, which takes a real GPU. `test_streams` has the same on the emulator, with stand-ins."""

import threading

import numpy as np
import pytest

import dynvm
from tests.support import CUDA, assert_same, compiled, driver_calls, noise

if CUDA != "cuda":
    pytest.skip("PyTorch needs a real GPU", allow_module_level=True)
torch = pytest.importorskip("torch")
ADD = "g (float[?, ?] x, float[?, ?] y) => (float[?, ?] z) { s = Add(x, y) t = Transpose(s) z = Add(s, t) }"


def test_a_run_takes_its_place_in_the_current_stream():
    vm, side = compiled(ADD, device=CUDA), torch.cuda.Stream()
    for shift in range(4):
        with torch.cuda.stream(side):
            x = torch.zeros(64, 64, device="cuda")
            torch.cuda._sleep(200_000_000)
            out = vm(x + shift, x + 1)
            assert shift < 3 or not side.query()  # Once it is warm, the run has not waited.
            doubled = torch.from_dlpack(out) * 2
        assert_same(torch.from_dlpack(out).cpu().numpy(), np.full((64, 64), 2 * shift + 2, np.float32))
        side.synchronize()
        assert (doubled == 4 * shift + 4).all()
    assert driver_calls(vm, {"x": x, "y": x}) == (1, 0)


def test_parameters_views_and_mistakes():
    vm, x = compiled(ADD, device=CUDA), torch.tensor(noise(9, 8), device="cuda")
    weight = torch.nn.Parameter(x[1:])
    expected = (2 * (x[1:] + x[1:].T)).cpu().numpy()
    assert_same([vm(weight, x[1:]).numpy(), vm(weight * 1, x[1:].tolist()).numpy()], [expected] * 2)
    assert vm(x[:0, :0], x[:0, :0]).shape == (0, 0)
    with pytest.raises(dynvm.InputError, match="must be contiguous"):
        vm(x[1:].T, weight)
    with pytest.raises(dynvm.InputError, match=r"is float16, but must be float32\n.*\.to\(torch\.float32\)"):
        vm(weight.half(), weight)


def test_threads_on_their_own_streams_while_another_synchronises():
    vm, results = compiled(ADD, device=CUDA), {}

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            total = torch.zeros((), device="cuda")
            for n in range(1, 200):
                x = torch.full((n, n), float(number), device="cuda")
                total += torch.from_dlpack(vm(x, x)).max()
            results[number] = total.item()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        torch.cuda.synchronize()
    assert results == {number: 199 * 4 * number for number in range(4)}
