"""Answers a question with SmolLM2, and prints the answer as it comes.

    python examples/generate_text.py ["QUESTION"] [--model NAME_FOLDER_OR_ONNX] [--tokens 120] [--temperature 0.6]

One stream reads the whole prompt and then each new token, and keeps the key-value cache in between. A second model,
written in Python, draws each token from the nucleus, whose size only the logits decide.

The first start exports the model from PyTorch, which takes minutes, and keeps the ONNX file in the user's cache folder.
`--model` may instead be a decoder that Optimum or ONNX Runtime GenAI has written.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np
import platformdirs
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache, PretrainedConfig, TextStreamer

import dynvm
from dynvm import lang as dv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STATE = {"past_key_values.*": "present.*"}


@dv.function
def sample(logits: dv.float32[None], k: int, p: dv.float32[()], temperature: dv.float32[()], chance: dv.float32[()]):
    """The token at `chance`, from 0 to 1, in the nucleus: the fewest of the `k` likeliest whose shares reach `p`."""
    best, tokens = dv.topk(logits, dv.minimum(k, logits.shape[0]))
    shares = dv.softmax(best / temperature)
    nucleus = shares[dv.cumsum(shares) - shares < p]
    ends = dv.cumsum(nucleus)
    return tokens[(ends[:-1] <= chance * ends[-1]).sum()]


def generate(
    executable: dynvm.Executable, config: PretrainedConfig, prompt: list[int], choose: Callable[[np.ndarray], int]
) -> Iterator[int]:
    """The tokens that follow the prompt, without end. `choose` picks each from its logits."""
    dtypes = {spec.name: spec.dtype for spec in executable.inputs}
    empty = 1, config.num_key_value_heads, 0, config.head_dim
    stream = dynvm.VirtualMachine(executable).stream({name: np.zeros(empty, dtypes[name]) for name in executable.state})
    tokens, seen = prompt, 0
    while True:
        positions = np.arange(seen, seen + len(tokens))
        seen += len(tokens)
        feed = {"input_ids": [tokens], "position_ids": positions[None], "attention_mask": np.ones((1, seen), np.int64)}
        # Exporters differ in which of these inputs they keep.
        (logits,) = stream.run({name: value for name, value in feed.items() if name in dtypes})
        tokens = [choose(logits[0, -1].astype(np.float32))]
        yield tokens[0]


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
        return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


@torch.no_grad()
def exported(name: str) -> Path:
    """An ONNX file whose inputs and outputs have the names that Optimum would give them."""
    key = quote(str(Path(name).resolve()) if Path(name).is_dir() else name, safe="")
    path = platformdirs.user_cache_path("dynvm-examples", ensure_exists=True) / f"{key}-with-past.onnx"
    if not path.exists():
        print(f"exporting {name} to {path}", file=sys.stderr)
        step = Step(name).eval()
        _, *past = step(torch.tensor([[1, 2, 3]]), [])
        caches = [f"{layer}.{kind}" for layer in range(len(past) // 2) for kind in ("key", "value")]
        torch.onnx.export(
            step,
            (torch.tensor([[4, 5]]), past),
            path,
            input_names=["input_ids", *(f"past_key_values.{cache}" for cache in caches)],
            output_names=["logits", *(f"present.{cache}" for cache in caches)],
            dynamic_shapes=({1: "new"}, [{2: "past"}] * len(past)),
            verbose=False,
        )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is a compiler?")
    parser.add_argument("--model", default=MODEL, help="a chat model on the Hugging Face hub, its folder, or ONNX")
    parser.add_argument("--original", default=MODEL, help="for ONNX: the model that has its tokenizer and its config")
    parser.add_argument("--tokens", type=int, default=120, help="the most to generate")
    parser.add_argument("--top-k", type=int, default=40, help="1 always takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--seed", type=int, help="for the same answer each time")
    args = parser.parse_args()
    if min(args.top_k, args.top_p, args.temperature) <= 0:
        parser.error("--top-k, --top-p and --temperature must be above 0")

    is_onnx = args.model.endswith(".onnx")
    original = args.original if is_onnx else args.model
    tokenizer, config = AutoTokenizer.from_pretrained(original), AutoConfig.from_pretrained(original)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": args.question}], add_generation_prompt=True)
    executable = dynvm.compile(args.model if is_onnx else exported(args.model), state=STATE)

    rng = np.random.default_rng(args.seed)

    def choose(logits: np.ndarray) -> int:
        return int(sample(logits, args.top_k, args.top_p, args.temperature, rng.random()))

    streamer = TextStreamer(tokenizer)
    for token in itertools.islice(generate(executable, config, chat["input_ids"], choose), args.tokens):
        if token == tokenizer.eos_token_id:
            break
        streamer.put(np.array([token]))
    streamer.end()


if __name__ == "__main__":
    main()
