"""The command `check`."""

import shlex
from pathlib import Path
from typing import Any

import click

from dynvm.cli.arrays import flattened, is_onnx_data, read_inputs, write_arrays
from dynvm.cli.files import open_executable
from dynvm.cli.options import INPUTS, JSON, PATH, command, read_limits
from dynvm.cli.outputs import fault_file
from dynvm.cli.terminal import tell
from dynvm.system.progress_line import progress_line


@command("check", "model.onnx", "model.onnx --size length=1:128 --values input_ids=0:999 --seconds 60")
@click.argument("model", type=PATH)
@click.option(
    "--against",
    type=click.Choice(["onnxruntime", "reference", "eager"]),
    help="The other engine. By default, onnxruntime for ONNX, and eager PyTorch for a .pt2.",
)
@click.option("--target", help="cpu, cuda or opencl. By default, what --device runs, or cpu.")
@click.option("--device", help="One that `dynvm devices` lists. By default, the target.")
@click.option("--seconds", default=30.0, show_default=True, help="How long to take, unless compiling takes longer.")
@click.option("--examples", default=1000, show_default=True, help="The most inputs to try.")
@click.option("--seed", default=0, show_default=True, help="For drawing the inputs.")
@click.option("--tolerance", default=1e-3, show_default=True, help="Relative to the largest magnitude in an output.")
@INPUTS
@click.option("--size", "sizes", multiple=True, metavar="NAME=N|LO:HI", help="Pin or bound a size.")
@click.option("--values", multiple=True, metavar="NAME=X|LO:HI", help="Pin or bound an input's elements.")
@click.option("-o", "--output", type=PATH, help="Where to save an input that fails. By default, NAME.fault.npz here.")
@JSON
def check(
    model: Path,
    inputs: tuple[str, ...],
    sizes: tuple[str, ...],
    values: tuple[str, ...],
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare an ONNX or .pt2 MODEL with another engine, at many sizes.

    The inputs that are not given are drawn. If the engines differ, it saves the smallest input found, and exits with 1.
    """
    from dynvm import testing

    specs = open_executable(model).inputs if any(map(is_onnx_data, inputs)) else ()  # only those need the signature
    options |= {"inputs": read_inputs(inputs, specs), "sizes": read_limits(sizes), "values": read_limits(values)}
    path = fault_file(model, inputs, output)
    try:
        with progress_line("compiling") as update:
            report = testing.check(model, **options, progress=lambda share: update("checking", int(100 * share), 100))
    except testing.Fault as fault:
        click.echo(str(fault), err=True)
        write_arrays(path, dict(flattened(fault.feed.items())))
        again = shlex.join(["dynvm", "run", str(model), "--input", str(path)])
        click.echo(f"  saved as {path}, for `{again}`", err=True)
        if as_json:
            found = {"problem": fault.args[0], "node": fault.node, "file": str(path)}
            tell("", {"report": str(fault), "fault": found}, as_json)
        raise SystemExit(1) from None
    tell(report, {"report": report, "fault": None}, as_json)
