"""The commands that run a model: `run`, `bench` and `profile`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from dynvm import api
from dynvm.bytecode.program import Entry
from dynvm.cli.arrays import flattened, read_feed, write_arrays
from dynvm.cli.files import open_executable
from dynvm.cli.options import ENTRY, INPUTS, JSON, PATH, command
from dynvm.cli.outputs import need_spared
from dynvm.cli.terminal import tell
from dynvm.vm.devices import target_of
from dynvm.vm.machine import VirtualMachine

_SECONDS = click.option("--seconds", default=1.0, show_default=True, help="How long to keep running it.")


def _running(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that choose a model and its inputs. It gets the VM, its entry and the feed."""

    @click.argument("file", type=PATH)
    @INPUTS
    @click.option("--threads", type=int, help="By default, one for each processor.")
    @click.option("--device", help="One that `dynvm devices` lists. By default, what FILE was compiled for.")
    @ENTRY
    @functools.wraps(function)
    def wrapped(
        file: Path,
        inputs: tuple[str, ...],
        threads: int | None,
        device: str | None,
        entry: str | None,
        **options: Any,
    ) -> None:
        for path in filter(lambda option: isinstance(option, Path), options.values()):
            need_spared(path, file, inputs)
        executable = open_executable(file, target_of(device or "cpu"))
        name = entry or next(iter(executable.entries))
        vm = VirtualMachine(executable, threads=threads, device=device)[name]
        function(vm, executable.entries[name], read_feed(inputs, executable.entries[name].inputs), **options)

    return wrapped


@command(
    "run",
    "model.dvm --input feed.npz -o out.npz",
    "model.onnx -i x=x.npy -i k=k.pb --threads 2",
    "model.onnx -i test_data_set_0",
)
@_running
@click.option("-o", "--output", type=PATH, help="An .npz file to write the outputs to, by name.")
@JSON
def run(vm: VirtualMachine, entry: Entry, feed: dict[str, object], output: Path | None, as_json: bool) -> None:
    """Run a .dvm or ONNX FILE, and list its outputs."""
    arrays = dict(flattened(zip((spec.name for spec in entry.outputs), vm.run(feed))))
    if output:
        write_arrays(output, arrays)
    listed = [
        {"name": name, "dtype": "string" if array.dtype.kind == "U" else array.dtype.name, "shape": list(array.shape)}
        for name, array in arrays.items()
    ]
    tell("\n".join(map("{name}: {dtype}{shape}".format_map, listed)), {"outputs": listed}, as_json)


@command("bench", "model.dvm --input feed.npz --seconds 5 --threads 1")
@_running
@_SECONDS
@JSON
def bench(vm: VirtualMachine, entry: Entry, feed: dict[str, object], seconds: float, as_json: bool) -> None:
    """Time a .dvm or ONNX FILE."""
    timing = api.bench(vm, feed, seconds=seconds)
    tell(timing, attrs.asdict(timing), as_json)


@command("profile", "model.dvm --input feed.npz --rows 10 --trace trace.json")
@_running
@_SECONDS
@click.option("--rows", default=25, show_default=True, type=click.IntRange(0), help="How many kernels to list.")
@click.option("--trace", type=PATH, help="A JSON file to write one run to, which Perfetto opens.")
@JSON
def profile(
    vm: VirtualMachine,
    entry: Entry,
    feed: dict[str, object],
    seconds: float,
    rows: int,
    trace: Path | None,
    as_json: bool,
) -> None:
    """Show where the time goes in a .dvm or ONNX FILE."""
    found = api.profile(vm, feed, seconds=seconds)
    if trace:
        found.save_trace(trace)
    tell(found.table(rows), attrs.asdict(found, filter=lambda field, _: not field.name.startswith("_")), as_json)
