"""Python runs this as it starts, if this folder is on `PYTHONPATH`. It makes `import onnxruntime` give `dynvm.ort`.

Any Python that a switched program starts runs this, even one that lacks dynvm, so nothing is imported until the program
asks for `onnxruntime`. The `sitecustomize` that this one hides runs afterwards.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.metadata import Distribution, DistributionFinder
else:
    Loader = object

_NAME = "onnxruntime"


class Switch(Loader):
    """The first of the finders on `sys.meta_path`, and the loader of `onnxruntime`."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == _NAME and _has_dynvm():
            return importlib.util.spec_from_loader(name, self, origin="dynvm.ort", is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever `sys.modules` holds when the loader returns.
        sys.modules[_NAME] = importlib.import_module("dynvm.ort")

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Sequence[Distribution]:
        """Libraries ask for the version before they import. Importing adds the finder that answers them."""
        if context and str(context.name).lower() == _NAME and _has_dynvm():
            importlib.import_module(_NAME)
        return ()


def _has_dynvm() -> bool:
    if importlib.util.find_spec("dynvm"):
        return True
    import warnings

    warnings.warn(f"{sys.executable} does not have dynvm, so its onnxruntime is not replaced", stacklevel=1)
    return False


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec(__name__)
    if spec and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Switch())
    _run_hidden_sitecustomize()
