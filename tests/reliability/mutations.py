"""Feeds the readers damaged copies of the project's own files. Each must be read or refused with a `DynvmError`.

"model" also compiles and runs what it reads. So does "operator", which changes the numbers in ONNX's own tests.

python -m tests.reliability.mutations READER COUNT [FIRST]
"""

import faulthandler
import functools
import random
import re
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import dynvm
from dynvm.bytecode import file_format
from dynvm.bytecode.executable import program_of
from dynvm.explaining.contents import describe
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.graph_parser import parse_function
from dynvm.ir.graph_text import format_function
from tests.cpu.test_targets import MODEL
from tests.ops.test_convolution import convolution
from tests.support import model, noise
from tests.targets.test_kernels import ATTENTIONS, RECURRENT

MODELS = [
    MODEL,
    ATTENTIONS["masked"],
    model(RECURRENT, w=noise(6, 8)),
    convolution("Conv", 2, noise(2, 1, 2, 2), noise(2), strides=[1, 2], pads=[1, 0, 1, 0], group=2),
]
TOKENS = [*b'0 1 -1 99 4294967296 1e999 null true None () [] {} "" "x" n x'.split(), b""]

NUMBERS = [*range(-3, 6), 17, -100, 1 << 16, (1 << 31) - 1, -1 << 31, 1 << 32, 1 << 62, (1 << 63) - 1, -1 << 63]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, np.inf, -np.inf, np.nan]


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


def run(executable, feed):
    dynvm.VirtualMachine(executable, threads=2, memory_limit=64 << 20, timeout=2).run(feed)


def model_trial(rng, folder):
    executable, size = dynvm.compile(mutated(rng.choice(MODELS).SerializeToString(), rng, False)), rng.randrange(5)

    def filled(spec):
        return np.ones([min(n, 64) if isinstance(n, int) else size for n in spec.shape or ()], spec.dtype)

    run(executable, {spec.name: filled(spec) for spec in executable.inputs})


@functools.cache
def operator_cases():
    """For each operator, its tests whose inputs are small arrays."""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for case in load_model_tests(kind="node"):
            arrays = all(isinstance(x, np.ndarray | np.generic) and x.size < 5000 for x in case.data_sets[0][0])
            if arrays and len(nodes := case.model.graph.node) == 1:
                found.setdefault(nodes[0].op_type, []).append(case)
    return [found[name] for name in sorted(found)]


def changed(array, rng):
    """With another length on one axis, or with an extreme element."""
    if array.ndim and array.size and rng.random() < 0.4:
        axis = rng.randrange(array.ndim)
        return np.resize(array, (*array.shape[:axis], rng.choice([0, 1, 2, 7]), *array.shape[axis + 1 :]))
    if array.size and array.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            value = np.array(rng.choice(FLOATS if array.dtype.kind == "f" else NUMBERS)).astype(array.dtype)
        array.flat[rng.randrange(array.size)] = value
    return array


def operator_trial(rng, folder):
    case, proto = rng.choice(rng.choice(operator_cases())), onnx.ModelProto()
    proto.CopyFrom(case.model)
    graph = proto.graph
    feed = {given.name: np.array(x) for given, x in zip(graph.input, case.data_sets[0][0])}
    places = [*feed, *graph.node[0].attribute, *graph.node[0].attribute]
    for place in rng.sample(places, min(len(places), rng.choice([1, 1, 2]))):
        if isinstance(place, str):
            feed[place] = changed(feed[place], rng)
        elif place.ints:
            place.ints[rng.randrange(len(place.ints))] = rng.choice(NUMBERS)
        elif place.type == place.INT:
            place.i = rng.choice(NUMBERS)
        elif place.type == place.FLOAT:
            place.f = rng.choice(FLOATS)
    for given in list(graph.input):
        array, how = feed[given.name], rng.choice(["constant", "fixed", "any", "any"])
        if how == "constant":
            graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(given.name), given.name))
            graph.input.remove(given)
        for size, actual in zip(given.type.tensor_type.shape.dim, array.shape):
            size.Clear() if how == "any" and array.dtype.kind == "f" else setattr(size, "dim_value", actual)
    run(dynvm.compile(proto), feed)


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
    faulthandler.enable()
    trial, refused, faults = globals()[f"{sys.argv[1]}_trial"], 0, {}
    with tempfile.TemporaryDirectory() as folder:
        count, first = map(int, [*sys.argv[2:], 0][:2])
        for seed in range(first, first + count):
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
