"""Published models, unmodified, beside ONNX Runtime. They are downloaded on first use."""

import functools
import subprocess

import numpy as np
import pytest

import dynvm
from benchmarks import workloads
from tests.support import assert_same, launches, noise, oracle


def model_path(name):
    try:
        return workloads.model_path(name)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


@functools.cache
def compiled(name):
    return dynvm.compile(model_path(name), state={"state": "stateN"} if name == "silero" else None)


@functools.cache
def opened(name):
    return dynvm.VirtualMachine(compiled(name), threads=2), oracle(model_path(name))


@pytest.mark.parametrize(
    "name", ["router", "argwhere", "topk", "detect", "beam", "lstm", "silero", "minilm", "piper", "ocr_det", "ocr_rec"]
)
def test_one_compile_serves_every_feed(name):
    vm, expected = opened(name)
    for feed in workloads.feeds(name):
        assert_same(vm.run(feed), expected(feed), workloads.WORKLOADS[name].tolerance)


def test_a_stream_keeps_the_state_of_silero():
    _, expected = opened("silero")
    state = np.zeros((2, 3, 128), np.float32)
    stream = dynvm.VirtualMachine(compiled("silero")).stream({"state": state})
    for seed in range(4):
        feed = {"input": noise(3, 576, seed=seed) / 10, "sr": np.array(16000)}
        speech, state = expected(feed | {"state": state})
        assert_same([*stream.run(feed), stream.read()["state"]], [speech, state], 1e-3)
        stream.reorder([2, 0, 1], axis=1)
        state = state[:, [2, 0, 1]].copy()


# How many launches have each tuned operator. Winograd's share of the convolutions depends on the processor.
TUNED = {
    "topk": {"filtered_top_k": 1},
    "detect": {"mark_nonzero": 1, "filtered_top_k": 1, "non_max_suppression": 1},
    "lstm": {"packed_mat_mul": 2},  # One of them has left the loop.
    "minilm": {"attention": 6, "erf_plus_one": 6, "packed_mat_mul": 24},  # Query, key and value are merged.
    "ocr_det": {"depthwise_conv": 17, "erf_plus_one": 13, "planar_conv": 1, "packed_conv|winograd_conv": 4},
    "ocr_rec": {
        "depthwise_conv": 14,
        "erf_plus_one": 13,
        "attention": 2,
        "planar_conv": 1,
        "packed_conv|winograd_conv": 3,
    },
}


@pytest.mark.parametrize("name", TUNED)
def test_the_tuned_kernels_are_chosen(name):
    kernels = [set(title.split("+")) for title in launches(compiled(name))]
    counts = {wanted: sum(not steps.isdisjoint(wanted.split("|")) for steps in kernels) for wanted in TUNED[name]}
    assert counts == TUNED[name]
    assert not any(steps & {"mat_mul", "conv", "top_k"} for steps in kernels)


def test_speech_with_noise_differs_from_run_to_run():
    feed = workloads.feeds("piper")[0] | {"scales": np.float32([0.667, 1, 0])}
    (first,), (second,) = (opened("piper")[0].run(feed) for _ in range(2))
    assert first.shape == second.shape and np.isfinite(first).all() and not np.array_equal(first, second)


def test_too_many_tokens_are_explained():
    ids = np.ones((1, 600), np.int64)
    with pytest.raises(dynvm.ShapeError) as caught:
        opened("minilm")[0](ids, ids, ids * 0)
    for fact in "600 versus 512", '"/embeddings/Add_1"', "axis 1 of input 'input_ids' is 600":
        assert fact in str(caught.value)


def test_an_image_of_an_awkward_size_is_explained():
    with pytest.raises(dynvm.ShapeError, match=r"versus(?s:.*)at node(?s:.*)axis 2 of input 'x' is 300"):
        opened("ocr_det")[0](np.zeros((1, 3, 300, 500), np.float32))
