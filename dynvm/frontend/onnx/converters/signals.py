"""Converters for Fourier transforms, their windows, and mel filters."""

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.ops import elementwise as ew
from dynvm.ops import signals, views
from dynvm.ops.builder import Tensor, only_element


@converts("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    """Before opset 20, `axis` was an attribute."""
    one_of(onesided, "onesided", 0, 1)
    if axis is None:
        axis = 1 if opset < 20 else -2
    along = only_element(axis) if isinstance(axis, Tensor) else axis
    return signals.dft(x, along, None if length is None else only_element(length), bool(inverse), bool(onesided))


@converts("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    one_of(onesided, "onesided", 0, 1)
    if x.ndim == 2:  # PyTorch exports a real signal so.
        x = views.unsqueeze(x, [2])
    if x.ndim != 3:
        raise ShapeError(f"STFT needs the axes [batch, time, 1 or 2], but the shape is {list(x.shape)}")
    frame_step = only_element(step)
    if length is not None:
        frame_length = only_element(length)
    else:
        frame_length = x.shape[1] if window is None else window.size
    return signals.stft(x, frame_step, frame_length, window, bool(onesided))


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: Tensor, length: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor, *, output_datatype: int = 1
) -> Tensor:
    weights = signals.mel_weights(only_element(bands), only_element(length), only_element(rate), lowest, highest)
    return ew.cast(weights, dtype_for(output_datatype))


@converts("HannWindow")
def hann_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return signals.cosine_window(only_element(size), signals.HANN, bool(periodic), dtype_for(output_datatype))


@converts("BlackmanWindow")
def blackman_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return signals.cosine_window(only_element(size), signals.BLACKMAN, bool(periodic), dtype_for(output_datatype))


@converts("HammingWindow")
def hamming_window(
    size: Tensor, *, opset: int, periodic: int = 1, output_datatype: int = 1, alpha: float = 0.54, beta: float = 0.46
) -> Tensor:
    weights = (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46)
    return signals.cosine_window(only_element(size), weights, bool(periodic), dtype_for(output_datatype))
