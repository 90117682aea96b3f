"""Changes Dynamo's settings while it traces a frame for one back end, and for no other.

The settings are read before a back end is called, and `torch.compile` gives it no hook for them. So this wraps the
function that compiles a frame, which costs a compiled call nothing.
"""

import functools
import inspect

import torch
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import innermost_backend
from torch.fx.experimental import _config as shapes_config

_SETTINGS = {
    # `nonzero`, `unique` and `.item()` stay in the graph.
    "capture_dynamic_output_shape_ops": True,
    "capture_scalar_outputs": True,
    # Otherwise `dynamic=True` makes a tensor of each epsilon and scale, at every call.
    "specialize_float": True,
}


def capture_more_for(backend: object) -> None:
    compile_frame = convert_frame._compile
    signature = inspect.signature(compile_frame)

    @functools.wraps(compile_frame)
    def compile_with_settings(*args: object, **kwargs: object) -> object:
        chosen = innermost_backend(signature.bind(*args, **kwargs).arguments["compiler_fn"])
        if getattr(chosen, "compiler_fn", chosen) is not backend:
            return compile_frame(*args, **kwargs)
        # Duck shaping would assume that sizes which happen to be equal in the first call always are.
        with torch._dynamo.config.patch(_SETTINGS), shapes_config.patch(use_duck_shape=False):
            return compile_frame(*args, **kwargs)

    convert_frame._compile = compile_with_settings
