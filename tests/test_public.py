"""`public.txt` lists what programs may rely on. `python -m tests.test_public` adds to it; nothing may ever leave it."""

import importlib
import inspect
from pathlib import Path

from docs.reference import MODULES
from dynvm.cli import main

LISTED = Path(__file__).with_name("public.txt")


def parameters(name, function):
    """A line for each way of passing each parameter, so that adding an optional one changes no line."""
    try:
        found = inspect.signature(getattr(function, "function", function)).parameters.values()
    except (TypeError, ValueError):
        return []
    lines = []
    for position, each in enumerate(each for each in found if each.name != "self"):
        ways = [str(position)] * (each.kind <= each.POSITIONAL_OR_KEYWORD)
        ways += [f"{each.name}="] * (each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
        ways += {each.VAR_POSITIONAL: ["*"], each.VAR_KEYWORD: ["**"]}.get(each.kind, [])
        lines += [f"{name} {way}{'?' * (each.default is not each.empty)}" for way in ways]
    return lines


def surface():
    lines = []
    for path in "dynvm", *MODULES:
        module = importlib.import_module(path)
        for name, thing in ((f"{path}.{name}", getattr(module, name)) for name in module.__all__):
            lines.append(name)
            if not inspect.isclass(thing) or thing.__name__ in ("VirtualMachine", "InferenceSession", "Schedule"):
                lines += parameters(name, thing)  # users make no other class with arguments
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
                if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
                    lines += [f"{name}.{member}", *parameters(f"{name}.{member}", value)]
    for name, command in main.commands.items():
        lines.append(f"dynvm:{name}")
        lines += [f"dynvm:{name} {flag}" for param in command.params for flag in param.opts if flag[0] == "-"]
    return set(lines)


def listed():
    """A line of the file has a name, and then its flags, or its parameters by position and keyword; `?` is optional."""
    rows = map(str.split, LISTED.read_text().splitlines())
    return {f"{name} {way}".strip() for name, *ways in rows for way in ("", *ways)}


def test_all_that_is_listed_still_works():
    now = surface()
    assert not {line for line in listed() if line not in now and f"{line}?" not in now}


def test_all_that_is_public_is_listed():
    assert not surface() - listed(), "if that is meant to be kept for good, run `python -m tests.test_public`"


if __name__ == "__main__":
    rows = {}
    for name, _, way in (line.partition(" ") for line in sorted(surface() | listed())):
        rows[name] = f"{rows.get(name, name)} {way}".strip()
    LISTED.write_text("".join(f"{row}\n" for row in rows.values()))
