"""Reads a text aloud with a Piper voice, into a WAV file.

    python examples/speak.py ["TEXT"] [-o speech.wav] [--voice VOICE.onnx] [--noise 1]

The model decides how long each sound lasts, so the length of its output depends on the data. `piper-tts` is used only
for its phonemiser, which is espeak-ng.
"""

import argparse
import json
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import dynvm

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = (
    "This model was compiled once. Each sentence has its own length, and only the model knows how long it will sound."
)


def download() -> str:
    hf_hub_download(VOICES, f"{VOICE}.json")
    return hf_hub_download(VOICES, VOICE)


def sentences(vm: dynvm.VirtualMachine, config: dict[str, Any], text: str, noise: float) -> Iterator[np.ndarray]:
    """The samples of each, from -1 to 1."""
    usual = config["inference"]
    scales = [noise * usual["noise_scale"], usual["length_scale"], noise * usual["noise_w"]]
    speaker = {"sid": [0]} if config["num_speakers"] > 1 else {}
    for phonemes in EspeakPhonemizer().phonemize(config["espeak"]["voice"], text):
        ids = phonemes_to_ids(phonemes, config["phoneme_id_map"])
        yield vm(input=[ids], input_lengths=[len(ids)], scales=scales, **speaker).ravel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", default=TEXT)
    parser.add_argument("-o", "--output", default="speech.wav")
    parser.add_argument("--voice", help="a Piper .onnx file, with its .onnx.json beside it")
    parser.add_argument("--noise", type=float, default=1, help="how much the voice varies; 0 always sounds the same")
    args = parser.parse_args()

    voice = args.voice or download()
    config = json.loads(Path(f"{voice}.json").read_bytes())
    vm = dynvm.VirtualMachine(dynvm.compile(voice))
    with wave.open(args.output, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(config["audio"]["sample_rate"])
        for samples in sentences(vm, config, args.text, args.noise):
            file.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
        print(f"{args.output}: {file.getnframes() / file.getframerate():.1f} s of speech")


if __name__ == "__main__":
    main()
