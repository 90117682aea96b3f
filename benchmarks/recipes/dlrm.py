"""A DLRM recommender: eight EmbeddingBags with ragged offsets, pairwise interactions and two MLPs."""

import numpy as np
import torch
from _graphs import write_network
from torch import nn

ROWS = 20_000, 10_000, 10_000, 5000, 2000, 1000, 100, 20
LONGEST = 40, 20, 10, 10, 5, 3, 1, 1


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 32, mode="sum") for rows in ROWS)
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 32), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(68, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1))
        self.left, self.right = torch.tril_indices(9, 9, -1)
        for bag in self.bags:
            nn.init.normal_(bag.weight, std=0.4)

    def forward(self, dense: torch.Tensor, *sparse: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dense = self.bottom(dense)
        vectors = torch.stack([dense, *(bag(*sparse[2 * i : 2 * i + 2]) for i, bag in enumerate(self.bags))], 1)
        pairs = (vectors @ vectors.transpose(1, 2))[:, self.left, self.right]
        return (self.top(torch.cat([dense, pairs], 1)).sigmoid(),)


def requests(rng: np.random.Generator, batch: int) -> dict[str, np.ndarray]:
    feed = {"dense": rng.standard_normal((batch, 13), np.float32)}
    for i, (rows, longest) in enumerate(zip(ROWS, LONGEST)):
        lengths = rng.integers(1, longest + 1, batch)
        feed[f"ids_{i}"] = (rows * rng.random(lengths.sum()) ** 3).astype(np.int64)
        feed[f"offsets_{i}"] = lengths.cumsum() - lengths
    return feed


torch.manual_seed(0)
axes = {"dense": {0: "batch"}, "click": {0: "batch"}}
for i in range(len(ROWS)):
    axes |= {f"ids_{i}": {0: f"total_{i}"}, f"offsets_{i}": {0: "batch"}}
write_network(Recommender(), requests, [(1,), (64,), (1024,)], axes, ["click"], dynamo=False)
