"""Exports a text encoder, and feeds it batches that are padded to their longest text, as tokenizers pad them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

LENGTHS = [[41, 12], [96, 31, 18, 55, 23, 70, 14, 37], [180, *range(20, 110, 6)]]


def export(
    model: torch.nn.Module,
    read: Callable[[Any, torch.Tensor], torch.Tensor],
    lengths: list[list[int]] = LENGTHS,
    dynamo: bool = True,
) -> None:
    """`read` takes the model's outputs and the mask, and gives the result."""

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return read(self.model(input_ids=input_ids, attention_mask=attention_mask), attention_mask)

    rng, feeds = np.random.default_rng(0), []
    for index, batch in enumerate(lengths):
        mask = (np.arange(max(batch)) < np.array(batch)[:, None]).astype(np.int64)
        feeds.append({"input_ids": rng.integers(2000, 20000, mask.shape) * mask, "attention_mask": mask})
        np.savez(f"feed_{index}.npz", **feeds[-1])
    axes = {name: {0: "batch", 1: "length"} for name in feeds[0]}
    with torch.no_grad():
        torch.onnx.export(
            Encoder().eval(),
            tuple(map(torch.from_numpy, feeds[0].values())),
            "model.onnx",
            input_names=list(axes),
            opset_version=18,
            dynamo=dynamo,
            verbose=False,
            **{"dynamic_shapes" if dynamo else "dynamic_axes": axes},
        )
