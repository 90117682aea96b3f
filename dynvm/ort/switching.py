"""Makes `dynvm.ort` the `onnxruntime` of a process, and of the Python processes that it starts.

A process is *switched* if `sys.modules["onnxruntime"]` is `dynvm.ort`, however that came about. `onnxruntime.capi` is
then found in this package's folder. `StandIn` supplies the rest: the tools of the real package, if that is installed,
and otherwise its metadata. Child processes are switched by `startup/sitecustomize.py`, which they find on `PYTHONPATH`.
"""

import functools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

NAME = "onnxruntime"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """Make `import onnxruntime` give `dynvm.ort`, in this process and in the Python processes that it starts."""
    if sys.modules.get(NAME) and not is_switched():
        problem = "onnxruntime has been imported already, and the modules that did so go on using it"
        warnings.warn(f"{problem}\n  hint: call install() first, or use `dynvm exec`", stacklevel=2)
    sys.modules[NAME] = sys.modules["dynvm.ort"]
    os.environ.update(switched(os.environ))


def is_switched() -> bool:
    return sys.modules.get(NAME) is sys.modules["dynvm.ort"]


def switched(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment, changed so that a Python that starts in it is switched."""
    others = unswitched(environment).get("PYTHONPATH")
    return {**environment, "PYTHONPATH": os.pathsep.join([_STARTUP, others]) if others else _STARTUP}


def unswitched(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a process that needs the real package."""
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    return {**environment, "PYTHONPATH": os.pathsep.join(folder for folder in folders if folder != _STARTUP)}


def real_folders(*inner: str) -> list[str]:
    """Where the real package, or that subpackage of it, is installed. Nothing is imported."""
    spec = PathFinder.find_spec(NAME)
    found = spec.submodule_search_locations if spec and spec.origin else None
    return [os.path.join(folder, *inner) for folder in found or ()]


@functools.cache
def real_native_module() -> ModuleType | None:
    """The real package's extension module, whose functions its tools use to quantise weights."""
    import importlib.util

    # It gets a name of its own, since programs know ours by the usual one.
    spec = PathFinder.find_spec("onnxruntime.real.onnxruntime_pybind11_state", real_folders("capi"))
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class StandIn:
    """The last of the finders on `sys.meta_path`. It finds nothing unless the process is switched."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        package, *inner = name.split(".")
        if package != NAME or not inner or not is_switched():
            return None
        return PathFinder.find_spec(name, real_folders(*inner[:-1]))

    @staticmethod
    def find_distributions(context: "DistributionFinder.Context | None" = None) -> "Iterator[Distribution]":
        if context and str(context.name).lower() == NAME and is_switched():
            from dynvm.ort.metadata import StandInDistribution

            yield StandInDistribution()
