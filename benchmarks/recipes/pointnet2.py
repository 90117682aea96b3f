"""A PointNet++ classifier: farthest-point sampling in a Loop, ball queries and grouping, at two scales."""

import itertools

import numpy as np
import torch
from _graphs import write_network
from torch import nn


@torch.jit.script
def farthest(points: torch.Tensor) -> torch.Tensor:
    count = points.size(0) // 4
    chosen = torch.zeros(count, dtype=torch.long)
    nearest = torch.full_like(points[:, 0], 1e9)
    latest = torch.zeros(1, dtype=torch.long)
    for step in range(count):
        chosen[step] = latest[0]
        offsets = points - points.index_select(0, latest)
        nearest = torch.minimum(nearest, (offsets * offsets).sum(1))
        latest = nearest.argmax(0, keepdim=True)
    return chosen


def mlp(*widths: int) -> torch.nn.Module:
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))


class Abstraction(nn.Module):
    def __init__(self, radius: float, *widths: int) -> None:
        super().__init__()
        self.radius, self.mlp = radius, mlp(*widths)

    def forward(self, points: torch.Tensor, features: torch.Tensor) -> tuple[torch.Tensor, ...]:
        size = points.shape[0]
        chosen = farthest(points)
        centres = points[chosen]
        squares = (centres * centres).sum(1, keepdim=True) - 2 * centres @ points.T + (points * points).sum(1)
        inside = torch.where(squares < self.radius**2, torch.arange(size), size).topk(32, largest=False).values
        inside = torch.where(inside < size, inside, inside[:, :1])
        groups = torch.cat([(points[inside] - centres[:, None]) / self.radius, features[inside]], 2)
        return centres, self.mlp(groups).amax(1), chosen


class PointNet2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = Abstraction(0.2, 6, 64, 64, 128), Abstraction(0.4, 131, 128, 128, 256)
        self.whole, self.head = mlp(259, 256, 512), nn.Sequential(mlp(512, 256), nn.Linear(256, 40))

    def forward(self, points: torch.Tensor, normals: torch.Tensor) -> tuple[torch.Tensor, ...]:
        points, features, chosen = self.fine(points, normals)
        points, features, _ = self.coarse(points, features)
        return self.head(self.whole(torch.cat([points, features], 1)).amax(0)), chosen


def ellipsoid(rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
    normals = rng.standard_normal((size, 3), np.float32)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    # On this grid every squared distance is exact in float32, in whatever order it is summed.
    return {"points": np.round(normals * np.float32([1, 0.8, 0.6]) * 1024) / 1024, "normals": normals}


torch.manual_seed(0)
write_network(
    PointNet2(),
    ellipsoid,
    [(256,), (640,), (1024,)],
    {"points": {0: "points"}, "normals": {0: "points"}, "sampled": {0: "centres"}},
    ["logits", "sampled"],
    dynamo=False,
)
