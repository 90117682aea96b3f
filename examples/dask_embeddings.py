"""Embeds texts with MiniLM on a Dask cluster, and prints the nearest neighbours of the first few.

    python examples/dask_embeddings.py [LINES.txt] [-o vectors.npy] [--model NAME_OR_FOLDER] [--scheduler ADDRESS]

The model is compiled once, here. A plugin carries the executable to each worker, also to one that joins later, and
makes one VM there for all of its threads. Each batch is padded only to its own longest text.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, Worker, WorkerPlugin, get_worker
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dynvm

MODEL = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "A kitten is asleep on the sofa.",
    "The central bank raised interest rates again.",
    "Boil the spaghetti for nine minutes.",
    "The cat naps on the couch all afternoon.",
    "Borrowing has become more expensive.",
    "How long should pasta cook?",
]


class Embedder(WorkerPlugin):
    name = "embedder"

    def __init__(self, model: str) -> None:
        def file(name: str) -> str:
            return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

        self.executable = dynvm.compile(file("onnx/model.onnx"))
        self.tokenizer = Tokenizer.from_file(file("tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(256)

    def setup(self, worker: Worker) -> None:
        self.vm = dynvm.VirtualMachine(self.executable, threads=1)  # Dask already runs a task on each core


def embed_batch(texts: list[str]) -> np.ndarray:
    """On a worker: the mean of each text's token vectors, scaled to length 1."""
    embedder = get_worker().plugins[Embedder.name]
    encoded = embedder.tokenizer.encode_batch(texts)
    ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
    tokens = embedder.vm(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    total = tokens.sum(axis=1, where=mask[..., None] == 1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def embed(client: Client, texts: list[str], batch: int = 32) -> np.ndarray:
    batches = [texts[start : start + batch] for start in range(0, len(texts), batch)]
    return np.concatenate(client.gather(client.map(embed_batch, batches)))


def local_cluster() -> LocalCluster:
    # Even with no dashboard the scheduler serves HTTP, on port 8787 unless it is given another.
    http = {"dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=http)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lines", nargs="?", type=Path, help="a file with a text on each line")
    parser.add_argument("-o", "--output", help="a .npy file for the vectors")
    parser.add_argument("--model", default=MODEL, help="a model on the Hugging Face hub, or its folder")
    parser.add_argument("--scheduler", help="the address of a running cluster; by default one is started here")
    args = parser.parse_args()
    texts = args.lines.read_text(encoding="utf-8").splitlines() if args.lines else TEXTS
    if len(texts) < 2:
        parser.error("there must be at least two texts")

    embedder = Embedder(args.model)
    with nullcontext(args.scheduler) if args.scheduler else local_cluster() as cluster, Client(cluster) as client:
        client.register_plugin(embedder)
        vectors = embed(client, texts)
    if args.output:
        np.save(args.output, vectors)
    for row, text in enumerate(texts[:3]):
        similarity = vectors @ vectors[row]
        similarity[row] = -np.inf
        print(f"{similarity.max():.2f}  {text}  ~  {texts[similarity.argmax()]}")


if __name__ == "__main__":
    main()
