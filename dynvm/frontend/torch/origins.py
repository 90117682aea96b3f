"""Says where in the user's model a node came from."""

import re
from pathlib import PureWindowsPath

import torch

from dynvm.frontend.torch.registry import name_of

_FRAME = re.compile(r'File "(.*)", line (\d+)')
# A saved program may come from another machine, so PyTorch's own files are told by their folders.
_IN_PYTORCH = re.compile(r"[/\\]torch[/\\](_|(nn|fx|amp|autograd|export|utils)[/\\]|functional\.py)|^<")


def origin_of(node: torch.fx.Node) -> str:
    """As in `model.py:12 in module 'encoder.norm' (aten.layer_norm)`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    lines = [f"{PureWindowsPath(file).name}:{line}" for file, line in frames if not _IN_PYTORCH.search(file)]
    place = lines[-1] if lines else f"node {node.name!r}"
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    if modules:
        place += f" in module {modules[-1]!r}"
    return f"{place} ({name_of(node.target).removesuffix('.default')})"
