"""Sentence embeddings with their masked mean and normalisation inside the model."""

from typing import Any

import torch
from _padded import export
from transformers import AutoModel


def pool(outputs: Any, mask: torch.Tensor) -> torch.Tensor:
    weights = mask[..., None].float()
    return torch.nn.functional.normalize((outputs.last_hidden_state * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


export(AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", attn_implementation="eager"), pool)
