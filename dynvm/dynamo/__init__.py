"""The back end of `torch.compile(module, backend="dynvm")`. PyTorch finds `backend` by its entry point.

`splitting` takes the part that dynvm computes out of Dynamo's graph, and `exporting` makes an exported program of it,
which the PyTorch front end reads. `calling` compiles that for the weights of each module that reaches the graph, and
`watching` tells it when one has changed. `capturing` has Dynamo give us larger graphs.
"""

from collections.abc import Callable, Sequence

import torch

from dynvm.dynamo.calling import CompiledGraph
from dynvm.dynamo.capturing import capture_more_for
from dynvm.dynamo.exporting import export
from dynvm.dynamo.splitting import split
from dynvm.errors import InputError


def backend(
    module: torch.fx.GraphModule, examples: Sequence[object], **settings: object
) -> Callable[..., Sequence[object]]:
    if settings:
        raise InputError(f"the dynvm back end takes no {' or '.join(settings)}")
    parts = split(module)
    return CompiledGraph(parts, export(parts)).run


capture_more_for(backend)
