import numpy as np
import pytest

from dynvm import ShapeError
from tests.support import assert_same, compiled, noise


def parts(z):
    return np.float32(np.stack([z.real, z.imag], -1))


def test_one_compiled_transform_serves_every_length_and_axis():
    vm = compiled("g (float[a, b, c] x, int64 n, int64 axis) => (float[] y) { y = DFT(x, n, axis) }", 20)
    for length, n in (1, 1), (2, 2), (3, 3), (16, 16), (17, 17), (5, 12), (12, 5), (0, 3):
        z = noise(3, length) + 1j * noise(3, length, seed=1)
        assert_same(vm(parts(z), n, 1), parts(np.fft.fft(z, n)))
        assert_same(vm(z.real.T[..., None], n, -3), parts(np.fft.fft(z.real.T, n, 0)))
    assert vm(noise(0, 5, 2), 5, 1).shape == (0, 5, 2)
    assert vm(noise(2, 0, 2), 0, 1).shape == (2, 0, 2)
    with pytest.raises(ShapeError, match="the last axis must have size 1 or 2"):
        vm(noise(1, 4, 3), 4, 1)
    with pytest.raises(ShapeError, match="the last axis holds real and imaginary parts"):
        vm(noise(1, 4, 2), 4, -1)


@pytest.mark.parametrize("length", [11, 24])
def test_a_real_signal_of_fixed_length_comes_back(length):
    vm = compiled(f"""g (float[n, {length}, 1] x) => (float[] y, float[] back) {{ n = Constant<value_int = {length}>()
        y = DFT<onesided = 1>(x)  back = DFT<onesided = 1, inverse = 1>(y, n) }}""")
    for count in 0, 1, 5:
        x = noise(count, length, 1)
        assert_same(vm(x), [parts(np.fft.rfft(x[..., 0])), x])


def test_short_time_transform():
    vm = compiled("g (float[b, n] x, int64 step, float[6] window) => (float[] y) { y = STFT(x, step, window) }")
    for length, step in (6, 1), (20, 3), (20, 50):
        x, window = noise(2, length), noise(6)
        frames = np.lib.stride_tricks.sliding_window_view(x, 6, 1)[:, ::step]
        assert_same(vm(x, step, window), parts(np.fft.rfft(frames * window)))
    with pytest.raises(ShapeError, match="is shorter than a frame of 6"):
        vm(noise(2, 5), 1, window)
    with pytest.raises(ShapeError, match="frame_step cannot be 0"):
        vm(x, 0, window)
