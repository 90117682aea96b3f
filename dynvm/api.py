"""`dynvm.compile`. The compiler is imported only when it is called, which keeps loading and running light."""

from typing import Any

from dynvm.bytecode.executable import Executable
from dynvm.errors import UnsupportedError


def compile(model: Any, target: str = "cpu") -> Executable:
    """Compile an ONNX model, given as a path, bytes or an `onnx.ModelProto`, for inputs of any size."""
    if target not in ("cpu", "cuda"):
        raise UnsupportedError(f"the target {target!r} is not available\n  hint: the targets are 'cpu' and 'cuda'")
    from dynvm.compiler.pipeline import compile_function
    from dynvm.frontend.onnx.importer import import_onnx
    from dynvm.gpu.target import CudaTarget

    return compile_function(import_onnx(model), CudaTarget() if target == "cuda" else None)
