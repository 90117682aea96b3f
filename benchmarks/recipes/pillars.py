"""PointPillars with dynamic voxels: crop a lidar sweep, find its pillars with Unique, scatter them, convolve."""

import numpy as np
import torch
from _graphs import write_network
from torch import nn

SIDE, CELL = 160, 0.5


class Pillars(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(9, 32), nn.ReLU())
        self.convs = nn.Sequential(
            nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 10, 1)
        )

    def forward(self, points: torch.Tensor) -> tuple[torch.Tensor, ...]:
        points = points[(points[:, :2].abs() < SIDE * CELL / 2).all(1)]
        corners = (points[:, :2] / CELL).floor()
        cells = corners.long() + SIDE // 2
        pillars, owner, counts = torch.unique(cells[:, 1] * SIDE + cells[:, 0], return_inverse=True, return_counts=True)
        sums = points.new_zeros(pillars.shape[0], 3).scatter_add(0, owner[:, None].expand(-1, 3), points[:, :3])
        from_mean, from_centre = points[:, :3] - (sums / counts[:, None])[owner], points[:, :2] - (corners + 0.5) * CELL
        features = self.encode(torch.cat([points, from_mean, from_centre], 1))
        pooled = features.new_zeros(pillars.shape[0], 32)
        pooled = pooled.scatter_reduce(0, owner[:, None].expand(-1, 32), features, "amax")
        canvas = features.new_zeros(SIDE * SIDE, 32)
        canvas[pillars] = pooled
        return self.convs(canvas.T.reshape(1, 32, SIDE, SIDE)), pillars


def sweep(rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
    distance, angle = 2 + rng.exponential(14, size), rng.uniform(0, 2 * np.pi, size)
    cells = np.floor(distance * np.stack([np.cos(angle), np.sin(angle)]) / CELL)
    x, y = (cells + rng.uniform(0.01, 0.99, cells.shape)) * CELL  # no point lies on a pillar's edge
    return {"points": np.stack([x, y, rng.normal(-1, 0.6, size), rng.random(size)], 1).astype(np.float32)}


torch.manual_seed(0)
write_network(
    Pillars(),
    sweep,
    [(2000,), (20_000,), (120_000,)],
    {"points": {0: "points"}, "pillars": {0: "pillars"}},
    ["map", "pillars"],
    dynamo=False,
)
