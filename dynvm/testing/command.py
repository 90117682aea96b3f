"""The work of `dynvm check`."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from dynvm.errors import InputError
from dynvm.testing.models import check
from dynvm.testing.searching import Fault


def check_and_tell(
    model: Path, inputs: dict[str, Any], sizes: Iterable[str], values: Iterable[str], options: dict[str, Any]
) -> dict[str, Any] | None:
    """Print the report, or else the fault, and return the feed that shows it."""
    options = options | {"inputs": inputs, "sizes": dict(map(_limit, sizes)), "values": dict(map(_limit, values))}
    try:
        with click.progressbar(length=100, label="checking", file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
            report = check(model, **options, progress=lambda share: bar.update(int(100 * share) - bar.pos))
            bar.update(100 - bar.pos)
    except Fault as fault:
        click.echo(str(fault), err=True)
        return fault.feed
    click.echo(report)
    return None


def _limit(given: str) -> tuple[str, Any]:
    name, _, text = given.rpartition("=")
    for kind in (int, float) if name else ():
        with contextlib.suppress(ValueError):
            ends = tuple(map(kind, text.split(":")))
            return name, ends[0] if len(ends) == 1 else ends
    raise InputError(f"cannot use {given!r}\n  hint: write NAME=4, or NAME=1:64 for a range")
