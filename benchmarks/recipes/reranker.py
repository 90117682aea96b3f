"""A cross-encoder that scores passages of unequal length."""

from _padded import export
from transformers import AutoModelForSequenceClassification

export(
    AutoModelForSequenceClassification.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2"),
    lambda outputs, mask: outputs.logits,
)
