"""PyTorch Geometric's GCNConv and TopKPooling, twice over: each round drops half the nodes, and their edges."""

from typing import Any

import torch
from _graphs import GRAPH_AXES, random_graph, write_network
from onnxscript import opset18 as op
from torch_geometric.nn import GCNConv, TopKPooling


class Pooling(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = torch.nn.ModuleList([GCNConv(32, 64), GCNConv(64, 64)])
        self.pools = torch.nn.ModuleList([TopKPooling(64, 0.5), TopKPooling(64, 0.5)])
        self.head = torch.nn.Linear(128, 10)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> tuple[torch.Tensor, ...]:
        kept, summary = torch.arange(x.shape[0]), 0
        for conv, pool in zip(self.convs, self.pools):
            x, edge_index, _, _, chosen, _ = pool(conv(x, edge_index).relu(), edge_index)
            kept, summary = kept[chosen], summary + torch.cat([x.mean(0), x.amax(0)])
        # In the nodes' first numbering, so that the order of two close scores does not show.
        return self.head(summary), kept.sort().values, kept[edge_index]


def stable_sort(x: Any, *, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """The exporter has no rule for this; ONNX's TopK keeps equal values in order."""
    return op.TopK(x, op.Gather(op.Shape(x), op.Constant(value_ints=[dim])), axis=dim, largest=int(descending))


torch.manual_seed(0)
write_network(
    Pooling(),
    random_graph,
    [(30, 120), (1000, 8000), (10_000, 100_000)],
    GRAPH_AXES,
    ["logits", "kept_nodes", "kept_edges"],
    custom_translation_table={torch.ops.aten.sort.stable: stable_sort},
)
