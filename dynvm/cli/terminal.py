"""Shows a command's result on stdout."""

import json
import sys

import click

from dynvm.errors import FileError


def tell(text: object, facts: object, as_json: bool) -> None:
    try:
        click.echo(json.dumps(facts, indent=2) if as_json else text)
    except BrokenPipeError:
        raise
    except OSError as error:
        sys.stdout = None  # or Python would try the rest again as it exits
        raise FileError(f"cannot write to stdout: {error.strerror}") from None
