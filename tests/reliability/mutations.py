"""Feeds the readers damaged copies of the project's own files. Each must be read or refused with a `DynvmError`.

python -m tests.reliability.mutations READER COUNT
"""

import faulthandler
import random
import re
import resource
import sys
import tempfile
import traceback
from pathlib import Path

import dynvm
from dynvm.bytecode import file_format
from dynvm.bytecode.executable import program_of
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.graph_parser import parse_function
from dynvm.ir.graph_text import format_function
from dynvm.report import describe
from tests.cpu.test_targets import MODEL
from tests.ops.test_convolution import convolution
from tests.support import model, noise
from tests.tuning.test_kernels import ATTENTIONS, RECURRENT

MODELS = [
    MODEL,
    ATTENTIONS["masked"],
    model(RECURRENT, w=noise(6, 8)),
    convolution("Conv", 2, noise(2, 1, 2, 2), noise(2), strides=[1, 2], pads=[1, 0, 1, 0], group=2),
]
TOKENS = [*b'0 1 -1 99 4294967296 1e999 null true None () [] {} "" "x" n x'.split(), b""]


def mutated(data, rng, is_text):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        if is_text and (words := list(re.finditer(rb'"?[\w.-]+"?', bytes(data)))) and rng.random() < 0.8:
            start, end = rng.choice(words).span()
            data[start:end] = rng.choice([rng.choice(TOKENS), rng.choice(words)[0]])
        elif data:
            at = rng.randrange(len(data))
            data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), data[at] + 1 & 255, rng.choice([0, 1, 127, 255])])
    return bytes(data)


def onnx_trial(rng, folder):
    import_onnx(mutated(rng.choice(MODELS).SerializeToString(), rng, False))


TEXTS = [format_function(import_onnx(proto)).encode() for proto in MODELS]


def text_trial(rng, folder):
    parse_function(mutated(rng.choice(TEXTS), rng, True).decode(errors="replace"))


SECTIONS = file_format._sections
SAVED = sorted((Path(__file__).parent / "saved").glob("*.dvm"))


def dvm_trial(rng, folder):
    """The checksums are right, so that the damage reaches what lies behind them."""
    program, name = (
        program_of(dynvm.load(rng.choice(SAVED))),
        rng.choice(["signature", "code", "tables", "origins", "kernels"]),
    )
    sections = SECTIONS(program)
    file_format._sections = lambda program: sections | {name: mutated(sections[name], rng, name != "code")}
    file_format.write(program, folder / "damaged.dvm")
    describe(program_of(executable := dynvm.load(folder / "damaged.dvm")))
    repr(executable)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    trial, refused, faults = globals()[f"{sys.argv[1]}_trial"], 0, {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[2])):
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                trial(random.Random(seed), Path(folder))
            except dynvm.DynvmError:
                refused += 1
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                faults.setdefault(f"{place.filename}:{place.lineno}", f"seed {seed}: {error!r:.200}")
    print(refused, *map(" ".join, faults.items()), sep="\n")
    sys.exit(bool(faults))
