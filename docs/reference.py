"""Writes reference.md from the signatures and docstrings of the public modules. Run it with `make docs`."""

import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).with_suffix(".md")
MODULES = {
    "dynvm.lang": "dv.",
    "dynvm.kernels": "dk.",
    "dynvm.script": "",
    "dynvm.testing": "",
    "dynvm.backend": "",
    "dynvm.ort": "ort.",
}
# In dynvm.lang, by the file that defines a name. Any other file's names come first.
SECTIONS = {
    "arrays": "Arrays and integers",
    "integers": "Arrays and integers",
    "dtypes": "Dtypes",
    "creation": "Making arrays",
    "elementwise": "Arithmetic",
    "reductions": "Reductions",
    "shapes": "Shapes",
    "selection": "Picking and sorting",
    "networks": "Neural networks",
}
PREFACE = """\
# Reference

`make docs` writes this page from the docstrings. The [tutorial](tutorial.md) shows these names in use.

Wherever a function takes an array, it also takes a NumPy array, a number, a run-time integer or a list of them. A NumPy
array becomes a weight: it is copied when the model is traced, and equal weights are stored once. Wherever a function
takes a size, a count or an index, that may be known only at run time; axes and ranks are always fixed.

## NumPy's rules, and the exceptions

Operators, indexing, broadcasting and result dtypes follow NumPy 2. Python's numbers and `Int`s take the dtype of the
array beside them, but NumPy's own do not: `x @ w` is float64 if the weight `w` is. NumPy's functions work on an `Array`
if `dynvm.lang` has one of that name, so `np.tanh(x)` is `dv.tanh(x)`.

| in NumPy | here |
| --- | --- |
| `x[i] = v`, `np.add.at(x, i, v)` | `x = x.at[i].set(v)`, `x = x.at[i].add(v)` |
| `x += y` changes every alias of `x` | it makes a new array, and rebinds only the name `x` |
| `w[i]`, for a weight and a run-time index | `dv.asarray(w)[i]` |
| `if x > 0`, `float(x)`, `range(n)` | refused for run-time values: use `dv.cond`, `x.item()`, `dv.for_loop` |
| `len(x)`, `for row in x` | only if the first axis has a fixed size |
| integer division by zero warns and gives 0 | an error |
| casting NaN or a float out of range to an integer is undefined | NaN gives 0, and the others saturate |
| an index in an array that is out of range always raises | it raises if an element is read through it |
| float16 | each call computes in float32 and rounds once; the formulas of `dynvm.kernels` refuse it |
| ml_dtypes' bfloat16 | the same, and it promotes as float16 does |
| complex numbers, strings | refused |
"""


def signature(thing):
    """The parameters with their defaults. Annotations are left to the editor."""
    try:
        found = inspect.signature(thing)
    except (TypeError, ValueError):
        return ""
    kept = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return re.sub(r", /| at 0x\w+", "", str(inspect.Signature(kept)))


def entry(name, thing, indent=""):
    called = "" if inspect.isclass(thing) else signature(getattr(thing, "function", thing))
    text = " ".join((inspect.getdoc(thing) or "").split())
    lines = [f"{indent}- `{name}{called}`" + f": {text}" * bool(text)]
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            lines += entry(f".{member}", value, indent + "  ")
    return lines


def section(prefix, things):
    """Objects that share their class's docstring, such as the dtypes, share one entry."""
    groups = {}
    for name, thing in things:
        own = inspect.isroutine(thing) or inspect.isclass(thing) or "__doc__" in getattr(thing, "__dict__", ())
        groups.setdefault(name if own else type(thing), []).append((prefix + name, thing))
    return [line for group in groups.values() for line in entry("`, `".join(name for name, _ in group), group[0][1])]


def page():
    lines = [PREFACE]
    for path, prefix in MODULES.items():
        module = importlib.import_module(path)
        lines += [f"## {path}", "", " ".join(module.__doc__.split()), ""]
        sections = {title: [] for title in ("", *SECTIONS.values())}
        for name in module.__all__:
            thing = getattr(module, name)
            file = getattr(thing, "__module__", "").rpartition(".")[2] if path == "dynvm.lang" else ""
            sections[SECTIONS.get(file, "")].append((name, thing))
        for title, things in sections.items():
            if things:
                lines += [f"### {title}", ""] * bool(title) + section(prefix, things) + [""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
