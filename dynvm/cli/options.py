"""The options that several commands take."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from dynvm.errors import InputError

PATH = click.Path(path_type=Path, readable=False)  # whoever opens it says what is wrong
JSON = click.option("--json", "as_json", is_flag=True, help="Print the result, or the error, as JSON.")
TRACEBACK = click.option("--traceback", is_flag=True, expose_value=False, help="On a failure, show where it arose.")
TARGET = click.option("--target", default="cpu", show_default=True, help="What to compile for: cpu, cuda or opencl.")
DIMS = click.option(
    "--dim", "dims", multiple=True, metavar="NAME=N|LO:HI", help="Pin or bound a size of the inputs. May be repeated."
)
ENTRY = click.option("--entry", metavar="NAME", help="Which function, if FILE has several. By default, the first.")
INPUTS = click.option(
    "-i",
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]PATH",
    help="NAME=X.npy, NAME=X.pb, X.pb, FEED.npz or a folder of input_N.pb. May be repeated.",
)


def examples(*lines: str) -> str:
    return "\n".join(["\b", "Examples:", *(f"  dynvm {line}" for line in lines)])  # click does not wrap after \b


def command(name: str, *lines: str) -> Callable[[Callable[..., None]], click.Command]:
    """A command whose help ends with these examples of its arguments."""
    shown = examples(*(f"{name} {line}".rstrip() for line in lines))
    return lambda function: TRACEBACK(click.command(name, epilog=shown)(function))


def read_limits(given: Iterable[str], ranges: bool = True) -> dict[str, Any]:
    """A number for each NAME=N, and a pair for each NAME=LO:HI. Whoever takes them judges the numbers."""
    return dict(_read_limit(each, ranges) for each in given)


def _read_limit(given: str, ranges: bool) -> tuple[str, float | tuple[float, ...]]:
    name, _, text = given.rpartition("=")
    is_well_formed = name and text.count(":") <= (1 if ranges else 0)
    for kind in (int, float) if is_well_formed else ():
        with contextlib.suppress(ValueError):
            ends = tuple(map(kind, text.split(":")))
            return name, ends[0] if len(ends) == 1 else ends
    forms = "give NAME=N, such as NAME=4" + (", or a range, such as NAME=1:64" if ranges else "")
    raise InputError(f"cannot use {given!r}\n  hint: {forms}")
