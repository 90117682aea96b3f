"""Two layers of PyTorch Geometric's graph attention: self-loops, then a softmax over each node's edges."""

import torch
from _graphs import GRAPH_AXES, random_graph, write_network
from torch_geometric.nn import GATConv


class Attention(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GATConv(32, 8, heads=4), GATConv(32, 7)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.second(torch.nn.functional.elu(self.first(x, edge_index)), edge_index),)


torch.manual_seed(0)
write_network(
    Attention(), random_graph, [(30, 76), (2700, 10_000), (20_000, 200_000)], GRAPH_AXES, ["logits"], dynamo=False
)
