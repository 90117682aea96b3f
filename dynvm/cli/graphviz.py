"""Writes Graphviz's DOT language, and has its `dot` program lay that out."""

import html
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from dynvm.errors import FileError, InputError, UnsupportedError

_SOURCES, _PICTURES = (".dot", ".gv"), (".svg", ".png", ".pdf")


def escaped(text: str) -> str:
    """For a label in DOT's HTML. Graphviz reads backslashes even there, and refuses control characters and no text."""
    visible = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    return html.escape(visible.replace("\\", "\\\\")) or " "


def renderer_for(path: Path) -> Callable[[str], bytes]:
    """What turns DOT into the content of `path`. It is asked for first, so that no long compile is in vain."""
    if (suffix := path.suffix.lower()) in _SOURCES:
        return str.encode
    if suffix not in _PICTURES:
        raise InputError(f"cannot tell a format from {path}\n  hint: end it in {', '.join(_PICTURES + _SOURCES)}")
    if not (program := shutil.which("dot")):
        hint = "install it, as with `apt install graphviz`, or write a .dot file"
        raise UnsupportedError(f"a {suffix} picture needs Graphviz, whose `dot` is not on the PATH\n  hint: {hint}")

    def render(source: str) -> bytes:
        done = subprocess.run([program, f"-T{suffix[1:]}"], input=source.encode(), capture_output=True)
        if done.returncode or not done.stdout:
            why = done.stderr.decode(errors="replace").strip().partition("\n")[0] or f"status {done.returncode}"
            raise FileError(f"Graphviz could not draw {path}: {why}\n  hint: write a .dot file")
        return done.stdout

    return render
