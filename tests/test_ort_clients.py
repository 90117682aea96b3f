"""Packages that import `onnxruntime` themselves give the same answers on dynvm.

Each side runs this file as a script, and dynvm's is switched in one of the ways of docs/switching.md. A client whose
own download is not on the Hugging Face hub as plain files is given a folder, through its public options.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
LINES = ["Compile once, run at any size", "Invoice 2048: total 317.50", "DYNAMIC SHAPES"]
PASSAGES = [
    "A compiler turns a program into machine code.",
    "Bread",
    "The river floods every spring, when the snow melts in the mountains far to the north of the town.",
    "Cats sleep for most of the day.",
    "Virtual machines run bytecode, one instruction after another.",
]
QUERY = "Why does the river rise?"
TOKENIZER = "config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"
long = pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make test-clients` runs this")


def magika():
    from magika import Magika

    names = "README.md", "Makefile", "pyproject.toml", "dynvm/system/cache.py", "docs/performance.svg"
    client = Magika()
    results = client.identify_paths([*(ROOT / name for name in names), sys.executable])
    results.append(client.identify_bytes(json.dumps([{"size": n} for n in range(50)]).encode()))
    return {
        "answers": [[str(result.dl.label), str(result.output.label)] for result in results],
        "scores": [result.score for result in results],
    }


def rapidocr():
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (640, 240), "white")
    for row, line in enumerate(LINES):
        ImageDraw.Draw(page).text((20, 20 + 70 * row), line, "black", ImageFont.load_default(40 - 6 * row))
    models = Path(rapidocr.__file__).parent / "models"  # named outright, so that nothing can be downloaded
    paths = {f"{part}.model_path": str(*models.glob(f"*_{part.lower()}_*.onnx")) for part in ("Det", "Cls", "Rec")}
    client = rapidocr.RapidOCR(params=paths)
    results = list(map(client, [page, page.rotate(180), page.rotate(7, expand=True), page.crop((0, 80, 450, 150))]))
    assert not client(Image.new("RGB", (200, 200), "white")).txts
    return {
        "answers": [[result.txts, result.boxes.tolist()] for result in results],
        "scores": [score for result in results for score in result.scores],
    }


def ranking(scores):
    return np.argsort(-np.asarray(scores)).tolist()


def fastembed(folder):
    from fastembed import TextEmbedding

    client = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
    passages = np.stack(list(client.embed(PASSAGES)))
    by_workers = np.stack(list(client.embed(PASSAGES, batch_size=2, parallel=2)))
    (query,) = client.query_embed(QUERY)
    return {"answers": ranking(passages @ query), "scores": np.vstack([passages, by_workers, query]).tolist()}


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    found = []
    for use_io_binding in False, True:
        options = {"file_name": "model.onnx", "use_io_binding": use_io_binding}
        client = SentenceTransformer(folder, backend="onnx", model_kwargs=options)
        found.append(client.encode([QUERY, *PASSAGES], batch_size=4, normalize_embeddings=True))
    return {"answers": [ranking(each[1:] @ each[0]) for each in found], "scores": np.stack(found).tolist()}


def flashrank(folder):
    from flashrank import Ranker, RerankRequest

    passages = [{"id": number, "text": text} for number, text in enumerate(PASSAGES)]
    ranked = Ranker(Path(folder).name, cache_dir=Path(folder).parent).rerank(RerankRequest(QUERY, passages))
    # Most scores are tiny, so they are compared as logarithms.
    return {"answers": [each["id"] for each in ranked], "scores": [float(np.log(each["score"])) for each in ranked]}


def optimum(folder):
    """A small Llama with random weights, which Optimum exports, and then runs with and without IO binding."""
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(300, 64, 128, num_hidden_layers=2, initializer_range=0.2, pad_token_id=0, **heads)
    LlamaForCausalLM(config).save_pretrained(folder)
    client = ORTModelForCausalLM.from_pretrained(folder, export=True)
    ids = torch.tensor([[0, 0, 1, 17, 250], [1, 9, 33, 120, 7]])
    answers, scores = [], []
    for client.use_io_binding in False, True:
        for beams in 1, 3:
            options = {"num_beams": beams, "max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
            result = client.generate(ids, attention_mask=(ids != 0).long(), **options)
            answers.append(result.sequences.tolist())
            scores += torch.cat(result.logits).flatten().tolist()
    return {"answers": answers, "scores": scores}


def kokoro(model, voices):
    import onnxruntime
    from kokoro_onnx import Kokoro

    client = Kokoro.from_session(onnxruntime.InferenceSession(model), voices)
    sounds = [client.create(text, "made_up", speed, trim=False)[0] for text, speed in (("Hello.", 1), (LINES[0], 1.5))]
    return {"answers": [len(sound) for sound in sounds], "scores": np.concatenate(sounds).tolist()}


def on_both(client, *arguments, switch="exec"):
    """The answers, which must be equal, and then dynvm's scores and ONNX Runtime's."""

    def found(*launcher, switch):
        command = [*launcher, sys.executable, "-P", __file__, switch, client.__name__, *map(str, arguments)]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    ours = found(*([sys.executable, "-m", "dynvm", "exec", "--"] if switch == "exec" else []), switch=switch)
    theirs = found(switch="none")
    assert (ours["native"], theirs["native"]) == (False, True)
    assert ours["answers"] == theirs["answers"]
    return ours["answers"], np.array(ours["scores"]), np.array(theirs["scores"])


def same_answers(client, *arguments, switch="exec", tolerance=1e-4):
    answers, ours, theirs = on_both(client, *arguments, switch=switch)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    return answers


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("embedder")
    for name in *TOKENIZER, "onnx/model.onnx":
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder / Path(name).name)
    return folder


def test_magika():
    assert {"markdown", "python", "json"} <= {label for _, label in same_answers(magika, switch="sys.modules")}


@long
def test_rapidocr():
    assert same_answers(rapidocr, switch="sys.modules")[0][0] == LINES


@long
def test_fastembed(embedder):
    assert same_answers(fastembed, embedder, switch="install")[0] == 2


@long
def test_sentence_transformers(embedder):
    assert [order[0] for order in same_answers(sentence_transformers, embedder)] == [2, 2]


@long
def test_flashrank(tmp_path):
    from optimum.exporters.onnx import main_export

    folder = tmp_path / "ms-marco-TinyBERT-L-2-v2"  # It takes only the names that it knows.
    main_export("cross-encoder/ms-marco-MiniLM-L6-v2", folder, task="text-classification", do_validation=False)
    (folder / "model.onnx").rename(folder / "flashrank-TinyBERT-L-2-v2.onnx")
    assert same_answers(flashrank, folder)[0] == 2


@long
def test_optimum(tmp_path):
    greedy, beams, *bound = same_answers(optimum, tmp_path, tolerance=1e-3)
    assert bound == [greedy, beams] and len(set(greedy[0])) > 8


@pytest.fixture
def kokoro_files(tmp_path):
    from huggingface_hub import hf_hub_download

    style = np.random.default_rng(0).normal(0, 0.1, (1, 1, 256)).astype(np.float32)
    np.savez(tmp_path / "voices.npz", made_up=style.repeat(510, axis=0))
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), tmp_path / "voices.npz"


@long
def test_kokoro(kokoro_files):
    """The model reads the angles of Fourier terms that are only rounding error, so no two runtimes give one waveform.

    The lengths must be equal, and the loudness of each 25 ms must rise and fall alike.
    """
    lengths, *sounds = on_both(kokoro, *kokoro_files)
    loudness = [np.log(sound.reshape(-1, 600).std(axis=1)) for sound in sounds]
    assert min(lengths) > 10_000 and np.corrcoef(loudness)[0, 1] > 0.9


@long
def test_kokoro_without_its_phases(kokoro_files, tmp_path):
    """Those angles magnify rounding, and so does the oscillator's running phase. Without both, the waveforms agree."""
    import onnx

    original, voices = kokoro_files
    model = onnx.load(original)
    nodes = {node.name.removeprefix("/decoder/decoder/generator/"): node for node in model.graph.node}
    nodes["Concat_3"].input[1] = nodes["Gather_5"].output[0]  # the imaginary parts
    nodes["m_source/l_sin_gen/Sin"].input[0] = nodes["m_source/l_sin_gen/Floor"].input[0]  # the frequencies
    onnx.save(model, tmp_path / "continuous.onnx")
    _, ours, theirs = on_both(kokoro, tmp_path / "continuous.onnx", voices)
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


if __name__ == "__main__":
    _, switch, client, *arguments = sys.argv
    if switch in ("install", "sys.modules"):
        from dynvm import ort

        if switch == "install":
            ort.install()
        else:
            sys.modules["onnxruntime"] = ort
    found = globals()[client](*arguments)
    print(json.dumps(found | {"native": "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()}))
