"""Answers a question with SmolLM2, a token at a time, with a key/value cache.

    python examples/generate_text.py ["QUESTION"] [--model NAME_OR_FOLDER] [--tokens 60]

One executable reads the whole prompt with an empty cache, and then each new token with a cache that grows. The first
start exports the model from PyTorch, which takes minutes, and keeps the ONNX file in the user's cache folder.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np
import platformdirs
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import dynvm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Step(torch.nn.Module):
    """From new tokens and each layer's keys and values, to the next token's logits and the longer keys and values."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        logits = self.model(tokens, cache=cache, logits_to_keep=1).logits
        return [logits[0, -1], *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


@torch.no_grad()
def exported(name: str) -> Path:
    key = str(Path(name).resolve()) if Path(name).is_dir() else name
    path = platformdirs.user_cache_path("dynvm-examples", ensure_exists=True) / f"{quote(key, safe='')}.onnx"
    if not path.exists():
        print(f"exporting {name} to {path}", file=sys.stderr)
        step = Step(name).eval()
        _, *past = step(torch.tensor([[1, 2, 3]]), [])
        sizes = {1: "new"}, [{2: "past"}] * len(past)
        torch.onnx.export(step, (torch.tensor([[4, 5]]), past), path, dynamic_shapes=sizes, verbose=False)
    return path


def generate(executable: dynvm.Executable, prompt: list[int], most: int, end: int) -> Iterator[int]:
    """The likeliest token each time, up to `end`."""
    step, tokens = dynvm.VirtualMachine(executable), prompt
    cache = [np.zeros((1, spec.shape[1], 0, spec.shape[3]), spec.dtype) for spec in executable.inputs[1:]]
    for _ in range(most):
        logits, *cache = step([tokens], *cache)
        tokens = [int(logits.argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is a compiler?")
    parser.add_argument("--model", default=MODEL, help="a chat model on the Hugging Face hub, or its folder")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": args.question}], add_generation_prompt=True)
    executable = dynvm.compile(exported(args.model))
    streamer = TextStreamer(tokenizer)
    for token in generate(executable, chat["input_ids"], args.tokens, tokenizer.eos_token_id):
        streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
