"""PyTorch modules to time. Each takes tensors and gives a tuple of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Text(nn.Module):
    """A Hugging Face model, unmodified."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.model(input_ids=ids, use_cache=False)[0],)


class Detect(nn.Module):
    def forward(self, boxes: torch.Tensor, logits: torch.Tensor, floor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        peak, label = logits.max(1)
        (likely,) = torch.where(peak > floor)
        best, order = peak[likely].topk(torch.sym_min(likely.shape[0], 100))
        index = likely[order]
        return boxes[index], best.sigmoid(), label[index]


class Nucleus(nn.Module):
    def forward(self, logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        share, token = logits.softmax(0).sort(descending=True, stable=True)
        keep = share.cumsum(0) - share < 0.8
        kept = share[keep]
        return token[keep], kept / kept.sum()


class Voxels(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(7, 64)

    def forward(self, points: torch.Tensor) -> tuple[torch.Tensor, ...]:
        points = points[(points[:, :2].abs() < 40).all(1)]
        place = ((points[:, :2] + 40) * 2).floor().long()
        cells, slot, count = torch.unique(place[:, 0] * 256 + place[:, 1], return_inverse=True, return_counts=True)
        centre = points.new_zeros(cells.shape[0], 3).index_add(0, slot, points[:, :3]) / count[:, None]
        features = self.embed(torch.cat([points, points[:, :3] - centre[slot]], 1)).relu()
        pooled = features.new_zeros(cells.shape[0], 64).scatter_reduce(
            0, slot[:, None].expand(-1, 64), features, "amax"
        )
        return cells, pooled


class Settle(nn.Module):
    """Iterates to a fixed point, then takes a cheap or a dear exit."""

    def __init__(self) -> None:
        super().__init__()
        self.step, self.cheap, self.dear = nn.Linear(64, 64), nn.Linear(64, 8), nn.Linear(64, 8)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        def moving(z: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
            return change > 1e-5

        def advance(z: torch.Tensor, change: torch.Tensor) -> tuple[torch.Tensor, ...]:
            new = torch.tanh(self.step(z) + x)
            return new, (new - z).abs().max()

        z, _ = torch.while_loop(moving, advance, (torch.zeros_like(x), x.new_ones(())))
        return (torch.cond(z.sum() > 0, lambda z: self.cheap(z), lambda z: self.dear(z.sin()), (z,)),)


def mixtral() -> nn.Module:
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    return Text(MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=8, num_key_value_heads=4)))


def minilm() -> nn.Module:
    from transformers import AutoModel

    module = Text(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()  # This takes it out of the mapped file.
    return module


def tokens(*shape: int) -> tuple[torch.Tensor, ...]:
    return (torch.randint(1000, shape),)


def candidates(count: int) -> tuple[torch.Tensor, ...]:
    return torch.rand(count, 4), torch.randn(count, 80), torch.tensor(3.2)


def peaked_logits(count: int) -> tuple[torch.Tensor, ...]:
    logits = torch.randn(count)
    logits[torch.randperm(count)[:20]] += torch.linspace(9, 14, 20)
    return (logits,)


def cloud(count: int) -> tuple[torch.Tensor, ...]:
    return (torch.randn(count, 4) * torch.tensor([15, 15, 1, 1]),)


class Workload(NamedTuple):
    module: Callable[[], nn.Module]
    inputs: Callable[..., tuple[torch.Tensor, ...]]
    sizes: list[tuple[int, ...]]  # the arguments of `inputs`. The module is exported with the second.


WORKLOADS = {
    "mixtral": Workload(mixtral, tokens, [(1, 1), (2, 19), (4, 128)]),
    "detect": Workload(Detect, candidates, [(100,), (8400,), (25200,)]),
    "nucleus": Workload(Nucleus, peaked_logits, [(256,), (32000,), (128000,)]),
    "voxels": Workload(Voxels, cloud, [(500,), (20000,), (120000,)]),
    "settle": Workload(Settle, lambda rows: (torch.randn(rows, 64),), [(1,), (16,), (512,)]),
    "minilm": Workload(minilm, tokens, [(1, 9), (4, 24), (8, 143)]),
}
