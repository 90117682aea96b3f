"""The examples, run as users run them. Those with a published model download it, and are compared with ONNX Runtime."""

import importlib
import itertools
import os
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import dynvm
from tests.support import assert_same, noise, oracle

EXAMPLES = Path(__file__).parent.parent / "examples"

heavy = pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make test-examples` runs it")


@pytest.fixture
def example(monkeypatch):
    """Imports one by name, in such a way that worker processes can too."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def printed(name, *args, folder):
    command = [sys.executable, EXAMPLES / f"{name}.py", *args]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def embeddings(dask_example, texts):
    """One text at a time, so with no padding."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        path, words = (hf_hub_download(dask_example.MODEL, name) for name in ("onnx/model.onnx", "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {type(error).__name__}")
    run, tokenizer, vectors = oracle(path), Tokenizer.from_file(words), []
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids])
        (tokens,) = run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
        vectors.append(tokens[0].mean(axis=0))
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_the_expert_gate_runs_at_every_size(capsys):
    runpy.run_path(str(EXAMPLES / "expert_gate.py"), run_name="__main__")
    assert capsys.readouterr().out.count("as NumPy finds") == 5


def test_the_tree_lstm_agrees_with_numpy_on_every_tree(capsys):
    runpy.run_path(str(EXAMPLES / "tree_lstm.py"), run_name="__main__")
    assert capsys.readouterr().out.count("as with NumPy") == 4


@heavy
def test_the_pytorch_module_agrees_with_eager_both_ways(tmp_path):
    assert printed("torch_voxels", folder=tmp_path).count("as PyTorch finds") == 3


def test_dask_workers_embed_with_one_vm_each_and_listen_only_on_loopback(example):
    import psutil
    from distributed import Client

    dask_example = example("dask_embeddings")
    texts = [*dask_example.TEXTS, "", "Grüße aus Köln, 你好", "word " * 600]
    expected = embeddings(dask_example, texts)

    def remember(dask_worker):
        dask_worker.first_vm = dask_worker.plugins["embedder"].vm

    def unchanged(dask_worker):
        return dask_worker.first_vm is dask_worker.plugins["embedder"].vm

    with dask_example.local_cluster() as cluster, Client(cluster) as client:
        client.register_plugin(dask_example.Embedder(dask_example.MODEL))
        client.run(remember)
        assert_same(dask_example.embed(client, texts, batch=2), expected, 2e-4)
        assert list(client.run(unchanged).values()) == [True, True]

        processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
        sockets = [each for process in processes for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert cluster.scheduler_spec["options"]["dashboard"] is False
        assert [spec["options"]["dashboard"] for spec in cluster.worker_spec.values()] == [False, False]


@heavy
def test_the_dask_script_embeds_a_file_on_a_running_cluster_with_a_model_from_a_folder(example, tmp_path):
    from huggingface_hub import hf_hub_download

    dask_example = example("dask_embeddings")
    texts = [f"{text} " * count for count in range(1, 13) for text in dask_example.TEXTS]
    expected = embeddings(dask_example, texts)
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    folder = Path(hf_hub_download(dask_example.MODEL, "tokenizer.json")).parent
    with dask_example.local_cluster() as cluster:
        options = "--model", folder, "--scheduler", cluster.scheduler_address
        printed("dask_embeddings", "lines.txt", "-o", "vectors.npy", *options, folder=tmp_path)
    assert_same(np.load(tmp_path / "vectors.npy"), expected, 2e-4)


@heavy
def test_the_dask_script_pairs_texts_that_mean_the_same(example, tmp_path):
    texts = example("dask_embeddings").TEXTS
    lines = printed("dask_embeddings", folder=tmp_path).splitlines()
    assert [line.split("  ")[1::2] for line in lines] == [[texts[n], texts[n + 3]] for n in range(3)]


@heavy
def test_generated_tokens_are_those_of_onnx_runtime_and_of_transformers(example, tmp_path):
    import torch

    generation = example("generate_text")
    tokenizer, path = generation.AutoTokenizer.from_pretrained(generation.MODEL), generation.exported(generation.MODEL)
    executable, run, end = dynvm.compile(path, state=generation.STATE), oracle(path), tokenizer.eos_token_id
    original = generation.Step(generation.MODEL).model

    def greedy(tokens):
        cache, found = [np.zeros((1, 3, 0, 64), np.float32)] * 60, []
        while len(found) < 60 and end not in found:
            inputs = np.array([found[-1:] or tokens]), *cache
            logits, *cache = run({spec.name: x for spec, x in zip(executable.inputs, inputs, strict=True)})
            found.append(int(logits.argmax()))
        return found

    for question, ends in ("What is the capital of France?", True), ("What is a compiler?", False):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        prompt = chat["input_ids"]
        endless = generation.generate(executable, original.config, prompt, lambda logits: int(logits.argmax()))
        tokens = list(itertools.takewhile(lambda token: token != end, itertools.islice(endless, 60)))
        whole = original.generate(torch.tensor([prompt]), max_new_tokens=60, do_sample=False)
        assert tokens + [end] * ends == greedy(prompt) == whole[0, len(prompt) :].tolist()
    assert printed("generate_text", "--top-k=1", "--tokens=60", folder=tmp_path) == tokenizer.decode(tokens) + "\n"
    assert all(state.axis == 2 for state in executable.entries["main"].state)


@heavy
def test_tokens_are_drawn_from_the_nucleus_that_transformers_finds(example):
    import torch
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    sample, logits, draws = example("generate_text").sample, noise(300) * 2, 2000
    for k, p, temperature in (40, 0.9, 0.6), (5, 1.0, 2.0), (1000, 0.5, 1.0), (40, 0.01, 1.0):
        scores = TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, torch.tensor(logits[None] / temperature)))
        drawn = [int(sample(logits, k, p, temperature, (at + 0.5) / draws)) for at in range(draws)]
        shares = np.bincount(drawn, minlength=len(logits)) / draws
        np.testing.assert_allclose(shares, scores.softmax(1)[0], rtol=0, atol=1.1 / draws)


@heavy
def test_speech_without_noise_is_that_of_piper_on_onnx_runtime(example, tmp_path):
    from piper import PiperVoice, SynthesisConfig

    def samples(name):
        with wave.open(str(tmp_path / name)) as file:
            assert (file.getnchannels(), file.getframerate()) == (1, 22050)
            return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32767)

    speak = example("speak")
    voice, plain = speak.download(), SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    chunks = [chunk.audio_float_array for chunk in PiperVoice.load(voice).synthesize(speak.TEXT, plain)]
    printed("speak", speak.TEXT, "--voice", voice, "--noise", "0", "-o", "plain.wav", folder=tmp_path)
    assert len(chunks) == 2
    assert_same(samples("plain.wav"), np.concatenate(chunks), 2e-3)

    printed("speak", folder=tmp_path)
    noisy, exact = samples("speech.wav"), samples("plain.wav")
    assert 0.7 < len(noisy) / len(exact) < 1.4 and 0.5 < noisy.std() / exact.std() < 2
