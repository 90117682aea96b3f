"""The `dynvm` command."""

import functools
import io
import itertools
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import dynvm
from dynvm.bytecode.executable import program_of
from dynvm.bytecode.file_format import MAGIC
from dynvm.bytecode.program import Entry
from dynvm.cache import write_atomically
from dynvm.errors import DynvmError, FileError, InputError, UnsupportedError
from dynvm.ir import dtypes
from dynvm.report import describe
from dynvm.vm.devices import target_of
from dynvm.vm.listing import list_devices

_FILE = click.Path(path_type=Path)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DynvmError as error:
            click.echo(f"{type(error).__name__}: {error}", err=True)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dynvm", prog_name="dynvm")
def main() -> None:
    """Compile a tensor model once, and run it at any size."""


@main.command("compile")
@click.argument("model", type=_FILE)
@click.option("-o", "--output", type=_FILE, help="The file to write. By default, MODEL with the suffix .dvm.")
@click.option("--target", default="cpu", show_default=True, help="What to compile for: cpu, cuda or opencl.")
@click.option("--cpu", help="Another machine's processor: x86-64, x86-64-v2, -v3, -v4 or aarch64.")
def compile_(model: Path, output: Path | None, target: str, cpu: str | None) -> None:
    """Compile an ONNX MODEL into a .dvm file."""
    executable = dynvm.compile(model, target, cpu=cpu)
    executable.save(_spare(output or model.with_suffix(".dvm"), [model]))


def _running(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that choose a model and its inputs. It gets the VM, its entry and the feed."""

    @click.argument("file", type=_FILE)
    @click.option("-i", "--input", "inputs", multiple=True, metavar="FEED.npz|NAME=X.npy", help="May be repeated.")
    @click.option("--threads", type=int, help="By default, one for each processor.")
    @click.option("--device", help="One that `dynvm devices` lists. By default, what FILE was compiled for.")
    @click.option("--entry", help="The function to run, if FILE has several. By default, the first.")
    @functools.wraps(command)
    def wrapped(file: Path, inputs: tuple[str, ...], threads: Any, device: Any, entry: Any, **options: Any) -> None:
        for path in filter(lambda option: isinstance(option, Path), options.values()):
            _spare(path, [file])
        executable = _open(file, target_of(device or "cpu"))
        entry = entry or next(iter(executable.entries))
        vm = dynvm.VirtualMachine(executable, threads=threads, device=device)[entry]
        command(vm, executable.entries[entry], _read_feed(inputs, executable.entries[entry]), **options)

    return wrapped


@main.command()
@_running
@click.option("--seconds", default=1.0, show_default=True, help="How long to keep running it.")
def bench(vm: dynvm.VirtualMachine, entry: Entry, feed: dict[str, Any], seconds: float) -> None:
    """Time a .dvm or ONNX FILE."""
    click.echo(dynvm.bench(vm, feed, seconds=seconds))


@main.command()
@_running
@click.option("--seconds", default=1.0, show_default=True, help="How long to keep running it.")
@click.option("--rows", default=25, show_default=True, type=click.IntRange(0), help="How many kernels to list.")
@click.option("--trace", type=_FILE, help="A JSON file to write one run to, which Perfetto opens.")
def profile(
    vm: dynvm.VirtualMachine, entry: Entry, feed: dict[str, Any], seconds: float, rows: int, trace: Path | None
) -> None:
    """Show where the time goes in a .dvm or ONNX FILE."""
    found = dynvm.profile(vm, feed, seconds=seconds)
    click.echo(found.table(rows))
    if trace:
        found.save_trace(trace)


@main.command()
@_running
@click.option("-o", "--output", type=_FILE, help="An .npz file to write the outputs to, by name.")
def run(vm: dynvm.VirtualMachine, entry: Entry, feed: dict[str, Any], output: Path | None) -> None:
    """Run a .dvm or ONNX FILE, and list its outputs."""
    results = zip(entry.outputs, vm.run(feed))
    named = {name: array for spec, result in results for name, array in _arrays(spec.name, result)}
    if output:
        _write_outputs(output, named)
    for name, result in named.items():
        click.echo(f"{name}: {result.dtype}{list(result.shape)}")


@main.command()
@click.argument("file", type=_FILE)
@click.option("--loops", is_flag=True, help="Show each kernel's loops too.")
@click.option("--code", is_flag=True, help="Show each GPU kernel's Numba-CUDA source and PTX, or OpenCL C.")
def inspect(file: Path, loops: bool, code: bool) -> None:
    """Show the signature, sizes, kernels and bytecode of a .dvm or ONNX FILE."""
    click.echo(describe(program_of(_open(file)), loops, code))


@main.command()
@click.argument("model", type=_FILE)
@click.option("--against", type=click.Choice(["onnxruntime", "reference"]), default="onnxruntime", show_default=True)
@click.option("--target", help="cpu, cuda or opencl. By default, what --device runs, or cpu.")
@click.option("--device", help="One that `dynvm devices` lists. By default, the target.")
@click.option("--seconds", default=30.0, show_default=True, help="How long to take, unless compiling takes longer.")
@click.option("--examples", default=1000, show_default=True, help="The most inputs to try.")
@click.option("--seed", default=0, show_default=True)
@click.option("--tolerance", default=1e-3, show_default=True, help="Relative to the largest magnitude in an output.")
@click.option("-i", "--input", "inputs", multiple=True, metavar="FEED.npz|NAME=X.npy", help="Pin inputs.")
@click.option("--size", "sizes", multiple=True, metavar="NAME=N|NAME=LO:HI", help="Pin or bound a size.")
@click.option("--values", multiple=True, metavar="NAME=X|NAME=LO:HI", help="Pin or bound an input's elements.")
@click.option("-o", "--output", type=_FILE, help="Where to save an input that fails. By default, NAME.fault.npz here.")
def check(model: Path, inputs: Any, sizes: Any, values: Any, output: Path | None, **options: Any) -> None:
    """Compare an ONNX MODEL with another engine, on inputs of many sizes."""
    from dynvm.testing.command import check_and_tell

    pins = {name: array for given in inputs for name, array in _read_input(given, []).items()}
    path = _spare(output or Path(f"{model.stem}.fault.npz"), [model] * model.exists())
    if (feed := check_and_tell(model, pins, sizes, values, options)) is not None:
        _write_outputs(path, {name: array for key, value in feed.items() for name, array in _arrays(key, value)})
        click.echo(f"  saved as {path}, for `dynvm run {model} --input {path}`", err=True)
        raise SystemExit(1)


@main.command()
@click.argument("file", type=_FILE)
@click.option("--target", help="What to compile an ONNX FILE for: cpu, the default, cuda or opencl.")
@click.option("--entry", help="The function to explain, if FILE has several. By default, the first.")
@click.option("-s", "--size", "sizes", multiple=True, metavar="NAME=N", help="For the memory. May be repeated.")
@click.option("-i", "--input", "inputs", multiple=True, metavar="FEED.npz|NAME=X.npy", help="Take the sizes of these.")
@click.option("--threads", type=int, help="For the memory. By default, one for each processor.")
@click.option("--all", "whole", is_flag=True, help="Do not fold long lists.")
@click.option("--json", is_flag=True, help="Print all of it as JSON.")
def explain(
    file: Path, target: Any, entry: Any, sizes: Any, inputs: Any, threads: Any, whole: bool, json: bool
) -> None:
    """Show the shapes of a .dvm or ONNX FILE, what its inputs must satisfy, and its working memory."""
    named, executable = dict(map(_read_size, sizes)), _open(file, target or "cpu")
    if target not in (None, executable.target):
        raise InputError(f"{file} was compiled for {executable.target}, not {target}\n  hint: leave out --target")
    chosen = executable.entries.get(entry or next(iter(executable.entries)))
    feed = _read_feed(inputs, chosen) if inputs and chosen else None
    found = dynvm.explain(executable, feed, sizes=named, entry=entry, threads=threads)
    click.echo(found.to_json() if json else found.text(None) if whole else found)


@main.command()
def devices() -> None:
    """List the devices that models can run on here, and say why any other kind cannot be used."""
    for found in list_devices():
        click.echo(f"{found.name:15}{found.description if found.usable else 'unavailable: ' + found.description}")


def _arrays(name: str, result: Any) -> Iterator[tuple[str, np.ndarray]]:
    """An item of a list or tuple is named `NAME.POSITION`, and an absent optional is left out."""
    if isinstance(result, (list, tuple)):
        for position, item in enumerate(result):
            yield from _arrays(f"{name}.{position}", item)
    elif isinstance(result, (np.ndarray, int)):
        yield name, np.asarray(result)
    elif result is not None:
        raise UnsupportedError(f"output {name!r} is a record or a function\n  hint: run this model from Python")


def _open(path: Path, target: str = "cpu") -> dynvm.Executable:
    try:
        with open(path, "rb") as file:
            compiled = path.suffix == ".dvm" or file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    return dynvm.load(path) if compiled else dynvm.compile(path, target)


def _spare(output: Path, sources: list[Path]) -> Path:
    if output.exists() and any(output.samefile(source) for source in sources):
        raise InputError(f"{output} is the model itself\n  hint: choose another output file")
    return output


def _read_feed(inputs: tuple[str, ...], entry: Entry) -> dict[str, Any]:
    feed: dict[str, Any] = {}
    for given in inputs:
        arrays = _read_input(given, [spec.name for spec in entry.inputs])
        if twice := sorted(arrays.keys() & feed.keys()):
            raise InputError(f"input {twice[0]!r} is given twice")
        feed |= arrays
    for spec in entry.inputs:
        if "sequence" in spec.containers and spec.name not in feed:
            names = itertools.takewhile(feed.__contains__, (f"{spec.name}.{at}" for at in itertools.count()))
            if (items := [feed.pop(name) for name in names]) or "optional" not in spec.containers:
                feed[spec.name] = items
        if spec.name in feed and spec.dtype:
            feed[spec.name] = _typed(feed[spec.name], dtypes.BY_NAME[spec.dtype])
    return feed


def _typed(given: Any, dtype: dtypes.DType) -> Any:
    """An .npy file holds the types of ml_dtypes as plain bytes."""
    if isinstance(given, list):
        return [_typed(item, dtype) for item in given]
    return given.view(dtype.numpy) if dtype.is_narrow and given.dtype == f"V{dtype.itemsize}" else given


def _read_size(given: str) -> tuple[str, int]:
    name, _, value = given.rpartition("=")
    if not name or not value.removeprefix("-").isdecimal():
        raise InputError(f"cannot use the size {given!r}\n  hint: give NAME=N, where N is an integer")
    return name, int(value)


def _read_input(given: str, names: list[str]) -> dict[str, np.ndarray]:
    """Names and paths may both hold `=`, so the model's own names are tried first."""
    name = max((name for name in names if given.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in given and not Path(given).exists():
        name = given.partition("=")[0]
    path = given if name is None else given[len(name) + 1 :]
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray) != (name is not None):
            raise InputError(f"cannot use {given!r}\n  hint: give NAME=X.npy for one input, or FEED.npz for several")
        if name is not None:
            return {name: loaded}
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, SyntaxError, MemoryError, tokenize.TokenError, zipfile.BadZipFile, zlib.error):
        raise FileError(f"{path} is not an .npy or .npz file of numbers, or is damaged") from None


def _write_outputs(path: Path, arrays: dict[str, np.ndarray]) -> None:
    # Not `np.savez`, whose own parameters would clash with outputs named "file" or "allow_pickle".
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array)
    try:
        write_atomically(path, [content.getbuffer()])
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
