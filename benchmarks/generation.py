"""Tokens a second and peak memory when generating text, beside ONNX Runtime, and GenAI and llama.cpp if installed.

    python -m benchmarks.generation [ENGINE ...]

Each figure is the median of a few fresh processes, and the engines take turns. ONNX Runtime is fed its cache back at
each step, and the others keep theirs. llama.cpp gives the logits of only a prompt's last token.
"""

import importlib.util
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import decoder

THREADS, ROUNDS = 2, 3
PROMPT, DEPTHS, STEPS = 128, (128, 2048), 32  # in tokens
LONGEST = DEPTHS[-1] + STEPS
EMPTY = dict.fromkeys(decoder.STATE, np.zeros((1, decoder.KV_HEADS, 0, decoder.DEPTH), np.float32))

Step = Callable[[list[int], int], object]  # It takes the next tokens of a text, and the text's length with them.
NewText = Callable[[], Step]


def feed(tokens: list[int], length: int) -> dict[str, np.ndarray]:
    return {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, length), np.int64)}


# Each engine imports its own library, so that no other counts towards its memory.


def open_dynvm(folder: Path) -> NewText:
    import dynvm

    vm = dynvm.VirtualMachine(dynvm.load(folder / "model.dvm"), threads=THREADS)

    def new_text() -> Step:
        stream = vm.stream(EMPTY)
        return lambda tokens, length: stream.run(feed(tokens, length))[0]

    return new_text


def open_onnxruntime(folder: Path) -> NewText:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])

    def new_text() -> Step:
        cache = dict(EMPTY)

        def step(tokens: list[int], length: int) -> object:
            logits, *present = session.run(None, feed(tokens, length) | cache)
            cache.update(zip(decoder.STATE, present))
            return logits

        return step

    return new_text


def open_genai(folder: Path) -> NewText:
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=LONGEST + 1)

    def new_text() -> Step:
        generator = genai.Generator(model, settings)
        return lambda tokens, length: generator.append_tokens(np.array(tokens, np.int32))

    return new_text


def open_llama(folder: Path) -> NewText:
    import llama_cpp as llama

    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(folder / "model.gguf"), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_batch = LONGEST, PROMPT
    settings.n_threads = settings.n_threads_batch = THREADS
    context = llama.llama_init_from_model(model, settings)

    def step(tokens: list[int], length: int) -> object:
        ids = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        return llama.llama_get_logits(context)

    def new_text() -> Step:
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        return step

    return new_text


ENGINES = {
    "dynvm": open_dynvm,
    "onnxruntime": open_onnxruntime,
    "onnxruntime_genai": open_genai,
    "llama_cpp": open_llama,
}
TEXT: list[int] = np.random.default_rng(0).integers(3, decoder.VOCABULARY, LONGEST).tolist()


def prepare(folder: Path, engines: list[str]) -> None:
    """Write the files, and check dynvm's logits. Engines round activations to 8 bits, so they agree only loosely."""
    import dynvm

    decoder.write_onnx(folder / "model.onnx")
    decoder.write_genai_config(folder / "model.onnx", THREADS)
    if "llama_cpp" in engines:
        decoder.write_gguf(folder / "model.gguf")
    dynvm.compile(folder / "model.onnx", state=decoder.STATE).save(folder / "model.dvm")
    ours, theirs = open_dynvm(folder)(), open_onnxruntime(folder)()
    for start, stop in (0, 20), (20, 21), (21, 22):
        actual, expected = (np.asarray(step(TEXT[start:stop], stop)) for step in (ours, theirs))
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert error < 0.1, f"the logits differ from ONNX Runtime's by {error:.0%}"


def rate(step: Step, start: int, stop: int) -> float:
    began = time.perf_counter()
    step(TEXT[start:stop], stop)
    return (stop - start) / (time.perf_counter() - began)


def measure(engine: str, folder: Path) -> list[float]:
    """Tokens a second for a prompt and at each depth, and then the most megabytes that were resident."""
    new_text = ENGINES[engine](folder)
    figures = [max(rate(new_text(), 0, PROMPT) for _ in range(3))]
    step, length = new_text(), 0
    for depth in DEPTHS:
        for start in range(length, depth, PROMPT):
            rate(step, start, min(start + PROMPT, depth))
        length = depth + STEPS
        figures.append(statistics.median(rate(step, at, at + 1) for at in range(depth, length)))
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))
    return [*figures, int(kilobytes) / 1024]


def main(names: tuple[str, ...] = ()) -> None:
    if unknown := set(names) - set(ENGINES):
        sys.exit(f"no such engine: {', '.join(unknown)}; there are {', '.join(ENGINES)}")
    engines = list(names) or [name for name in ENGINES if importlib.util.find_spec(name)]
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, processes:
        folder = Path(name)
        processes.submit(prepare, folder, engines).result()
        rounds = [[processes.submit(measure, engine, folder).result() for engine in engines] for _ in range(ROUNDS)]
    depths = " | ".join(f"after {depth:,} tokens" for depth in DEPTHS)
    print(f"| engine | prompt, tokens a second | {depths} | peak memory, MB |")
    print("| --- |" + " ---: |" * (len(DEPTHS) + 2))
    for engine, figures in zip(engines, np.median(rounds, 0)):
        print(f"| {engine} | {' | '.join(f'{figure:.0f}' for figure in figures)} |")


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
