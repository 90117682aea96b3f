"""The commands that only look: `explain`, `inspect` and `devices`."""

from pathlib import Path

import attrs
import click

from dynvm import api
from dynvm.bytecode.executable import program_of
from dynvm.cli.arrays import read_feed
from dynvm.cli.files import open_executable
from dynvm.cli.options import ENTRY, INPUTS, JSON, PATH, command, read_limits
from dynvm.cli.terminal import tell
from dynvm.errors import InputError
from dynvm.explaining.contents import contents, describe
from dynvm.vm.listing import list_devices


@command("explain", "model.onnx", "model.dvm --size batch=8 --size length=128", "model.dvm --input feed.npz")
@click.argument("file", type=PATH)
@click.option("--target", help="What to compile an ONNX FILE for: cpu, the default, cuda or opencl.")
@ENTRY
@click.option("-s", "--size", "sizes", multiple=True, metavar="NAME=N", help="For the memory. May be repeated.")
@INPUTS
@click.option("--threads", type=int, help="For the memory. By default, one for each processor.")
@click.option("--all", "whole", is_flag=True, help="Do not fold long lists.")
@JSON
def explain(
    file: Path,
    target: str,
    entry: str | None,
    sizes: tuple[str, ...],
    inputs: tuple[str, ...],
    threads: int | None,
    whole: bool,
    as_json: bool,
) -> None:
    """Show a model's shapes, constraints and memory.

    FILE is a .dvm or ONNX file, and nothing is run. The memory is for the sizes given, or for those of the inputs.
    """
    named, executable = read_limits(sizes, ranges=False), open_executable(file, target or "cpu")
    if target not in (None, executable.target):
        raise InputError(f"{file} was compiled for {executable.target}, not {target}\n  hint: leave out --target")
    chosen = executable.entries.get(entry or next(iter(executable.entries)))
    feed = read_feed(inputs, chosen.inputs) if inputs and chosen else None
    found = api.explain(executable, feed, sizes=named, entry=entry, threads=threads)
    tell(found.text(None) if whole else found, attrs.asdict(found), as_json)


@command("inspect", "model.dvm", "model.onnx --loops")
@click.argument("file", type=PATH)
@click.option("--loops", is_flag=True, help="Show each kernel's loops too.")
@click.option("--code", is_flag=True, help="Show each GPU kernel's Numba-CUDA source and PTX, or OpenCL C.")
@JSON
def inspect(file: Path, loops: bool, code: bool, as_json: bool) -> None:
    """Show the kernels and bytecode of a .dvm or ONNX FILE."""
    program = program_of(open_executable(file))
    tell(describe(program, loops, code), as_json and contents(program, loops, code), as_json)


@command("devices", "", "--json")
@JSON
def devices(as_json: bool) -> None:
    """List the devices that models can run on here.

    For a kind that cannot be used, it says why.
    """
    found = list(list_devices())
    lines = (f"{each.name:15}{'' if each.usable else 'unavailable: '}{each.description}" for each in found)
    tell("\n".join(lines), {"devices": list(map(attrs.asdict, found))}, as_json)
