"""Convolution and pooling in NumPy, one tap at a time, since `onnx.reference` takes them one element at a time."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np


def _geometry(settings: Mapping[str, Any], rank: int) -> tuple[list[int], list[int], list[tuple[int, int]]]:
    if settings.get("ceil_mode") or "output_shape" in settings or settings.get("auto_pad", b"").startswith(b"SAME"):
        raise NotImplementedError
    pads = settings.get("pads", [0] * 2 * rank) if settings.get("auto_pad") != b"VALID" else [0] * 2 * rank
    return settings.get("strides", [1] * rank), settings.get("dilations", [1] * rank), list(zip(pads, pads[rank:]))


def _taps(x: Any, window: Sequence[int], settings: Mapping[str, Any], filler: float) -> Iterator[np.ndarray]:
    """What each tap of the window reads, at all places."""
    strides, dilations, pads = _geometry(settings, len(window))
    x = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=filler)
    spans = [size - dilation * (taps - 1) for size, dilation, taps in zip(x.shape[2:], dilations, window)]
    if min(spans) < 1:
        raise NotImplementedError
    for tap in np.ndindex(*window):
        yield x[..., *(slice(t * d, t * d + span, s) for t, d, span, s in zip(tap, dilations, spans, strides))]


def _mixed(x: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """The channels of `x` times `matrices[groups, filters, channels]`."""
    groups, filters, channels = matrices.shape
    product = np.ascontiguousarray(matrices) @ x.reshape(len(x), groups, channels, np.prod(x.shape[2:]))
    return product.reshape(len(x), groups * filters, *x.shape[2:])


def _biased(y: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def convolve(settings: Mapping[str, Any], x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    grouped = w.reshape(settings.get("group", 1), -1, *w.shape[1:])
    taps = zip(np.ndindex(w.shape[2:]), _taps(x, w.shape[2:], settings, 0))
    return _biased(functools.reduce(np.add, (_mixed(read, grouped[..., *tap]) for tap, read in taps)), bias)


def spread(settings: Mapping[str, Any], x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """A transposed convolution."""
    (strides, dilations, pads), groups = _geometry(settings, x.ndim - 2), settings.get("group", 1)
    spans = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides)]
    axes = zip(spans, dilations, w.shape[2:], settings.get("output_padding", [0] * len(spans)))
    y: Any = np.zeros((len(x), groups * w.shape[1], *(span + d * (taps - 1) + more for span, d, taps, more in axes)))
    grouped = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    for tap in np.ndindex(w.shape[2:]):
        places = (slice(t * d, t * d + span, s) for t, d, span, s in zip(tap, dilations, spans, strides))
        y[..., *places] += _mixed(x, grouped[..., *tap])
    return _biased(y[..., *(slice(first, size - last) for (first, last), size in zip(pads, y.shape[2:]))], bias)


def largest(settings: Mapping[str, Any], x: np.ndarray) -> np.ndarray:
    return functools.reduce(np.maximum, _taps(x, settings["kernel_shape"], settings, -np.inf))


def average(settings: Mapping[str, Any], x: np.ndarray) -> Any:
    window, ones = settings["kernel_shape"], np.ones((1, 1, *x.shape[2:]))
    return sum(_taps(x, window, settings, 0)) / sum(_taps(ones, window, settings, settings.get("count_include_pad", 0)))
