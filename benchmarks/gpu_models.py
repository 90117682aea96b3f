"""The models that the GPU is measured on, each as ONNX and as PyTorch code. None needs a download."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks import workloads
from benchmarks.workloads import Build, Feed, from_text, normal


class Case(NamedTuple):
    build: Build
    feed: Callable[..., Feed]
    peer: Callable[..., Any]  # takes the torch module, then the inputs and the weights by name
    bytes_moved: Callable[[Feed, list[np.ndarray]], int] | None = None  # where memory bandwidth is the floor

    def model(self) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory() as folder:
            self.build(Path(folder) / "model.onnx")
            return onnx.load(Path(folder) / "model.onnx")


def _expert(n: int) -> str:
    return f"""
  number{n} = Constant<value_int = {n}>()
  mine{n} = Equal(chosen, number{n})
  found{n} = NonZero(mine{n})
  place{n} = Transpose(found{n})
  token{n} = Slice(place{n}, zero, one, one)
  rows{n} = GatherND(x, token{n})
  wide{n} = MatMul(rows{n}, up{n})
  active{n} = Relu(wide{n})
  part{n} = MatMul(active{n}, down{n})
  share{n} = GatherND(top, place{n})
  column{n} = Unsqueeze(share{n}, one)
  weighted{n} = Mul(part{n}, column{n})
  total{n + 1} = ScatterND<reduction = "add">(total{n}, token{n}, weighted{n})"""


EXPERTS = f"""
experts (float[tokens, 256] x) => (float[tokens, 256] total8)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{
  logits = MatMul(x, gate)
  shares = Softmax(logits)
  top, chosen = TopK(shares, two)
  total0 = Identity(x){"".join(map(_expert, range(8)))}
}}"""

TRANSFORMER = """
layer (float[batch, tokens, 384] x) => (float[batch, tokens, 384] y)
<int64[4] heads = {0, 0, 12, 32}, int64[3] whole = {0, 0, 384}, float scale = {0.1767767}> {
  normal = LayerNormalization(x, gain)
  q0 = MatMul(normal, wq)
  k0 = MatMul(normal, wk)
  v0 = MatMul(normal, wv)
  q1 = Reshape(q0, heads)
  k1 = Reshape(k0, heads)
  v1 = Reshape(v0, heads)
  q = Transpose<perm = [0, 2, 1, 3]>(q1)
  k = Transpose<perm = [0, 2, 3, 1]>(k1)
  v = Transpose<perm = [0, 2, 1, 3]>(v1)
  raw = MatMul(q, k)
  scores = Mul(raw, scale)
  attention = Softmax(scores)
  mixed = MatMul(attention, v)
  by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
  joined = Reshape(by_token, whole)
  attended = MatMul(joined, wo)
  middle = Add(attended, x)
  again = LayerNormalization(middle, gain)
  wide = MatMul(again, up)
  active = Relu(wide)
  narrow = MatMul(active, down)
  y = Add(narrow, middle)
}"""

ELEMENTWISE = "gate (float[n] x, float[n] z) => (float[n] y) { s = Sigmoid(x) p = Mul(x, s) y = Mul(p, z) }"


def _router(torch: Any, x: Any, gate: Any, **unused: Any) -> Any:
    top, chosen = (x @ gate / 0.7).softmax(-1).topk(2)
    batch, token, slot = routed = (chosen == 3).nonzero().T
    return routed, x[batch, token] * top[batch, token, slot, None]


def _suppress(torch: Any, boxes: Any, scores: Any) -> Any:
    """torchvision's kernel if it is there. Otherwise overlaps are found on the device, and swept on the host."""
    try:
        from torchvision.ops import nms
    except (ImportError, RuntimeError):
        low, high = torch.maximum(boxes[:, None, :2], boxes[:, :2]), torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
        shared, area = (high - low).clamp(min=0).prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
        clash, kept = (shared / (area[:, None] + area - shared) > 0.5).cpu().numpy(), []
        dropped = np.zeros(len(clash), bool)
        for box in range(len(clash)):
            if not dropped[box] and len(kept) < 100:
                kept.append(box)
                dropped |= clash[box]
        return torch.tensor(kept, dtype=torch.int64, device=boxes.device)
    return nms(boxes, scores, 0.5)[:100]


def _detect(torch: Any, boxes: Any, logits: Any, floor: Any, **unused: Any) -> Any:
    peak, label = logits.max(1)
    candidates = (peak > floor).nonzero()[:, 0]
    best, order = peak[candidates].topk(min(len(candidates), 1000))
    ranked = candidates[order]
    index = ranked[_suppress(torch, boxes[ranked], best)]
    return boxes[index], peak[index].sigmoid(), label[index]


def _experts(torch: Any, x: Any, gate: Any, **weights: Any) -> Any:
    (top, chosen), total = (x @ gate).softmax(-1).topk(2), x.clone()
    for n in range(8):
        token, slot = torch.where(chosen == n)
        total.index_add_(0, token, (x[token] @ weights[f"up{n}"]).relu() @ weights[f"down{n}"] * top[token, slot, None])
    return (total,)


def _transformer(torch: Any, x: Any, gain: Any, wo: Any, up: Any, down: Any, **weights: Any) -> Any:
    functional = torch.nn.functional
    normalised = functional.layer_norm(x, (384,), gain)
    q, k, v = ((normalised @ weights[name]).unflatten(-1, (12, 32)).transpose(1, 2) for name in ("wq", "wk", "wv"))
    middle = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ wo + x
    return ((functional.layer_norm(middle, (384,), gain) @ up).relu() @ down + middle,)


def _shared(name: str, peer: Callable[..., Any], **more: Any) -> Case:
    return Case(
        workloads.WORKLOADS[name].build, lambda small=False: workloads.feeds(name)[1 if small else 2], peer, **more
    )


def _noise(names: str, little: tuple[int, ...], large: tuple[int, ...], small: bool = False) -> Feed:
    rng = np.random.default_rng(0)
    return {name: normal(rng, *(little if small else large)) for name in names}


def _all_bytes(feed: Feed, outputs: list[np.ndarray]) -> int:
    return sum(array.nbytes for array in (*feed.values(), *outputs))


_EXPERT_WEIGHTS = {f"{name}{n}": shape for n in range(8) for name, shape in (("up", (256, 512)), ("down", (512, 256)))}
_LAYER_WEIGHTS = {**dict.fromkeys(("wq", "wk", "wv", "wo"), (384, 384)), "up": (384, 1536), "down": (1536, 384)}

CASES = {
    "router": _shared("router", _router),
    "argwhere": Case(
        workloads.WORKLOADS["argwhere"].build,
        lambda small=False: _noise("x", (2, 16, 8), (64, 1024, 1024), small) | {"floor": np.array(2.3, np.float32)},
        lambda torch, x, floor: ((x > floor).nonzero().T,),
        _all_bytes,
    ),
    "topk": _shared("topk", lambda torch, x, k: tuple(x.topk(int(k)))),
    "detect": _shared("detect", _detect),
    "experts": Case(
        from_text(EXPERTS, gate=(256, 8), **_EXPERT_WEIGHTS),
        functools.partial(_noise, "x", (9, 256), (512, 256)),
        _experts,
    ),
    "transformer": Case(
        from_text(TRANSFORMER, gain=(384,), **_LAYER_WEIGHTS),
        functools.partial(_noise, "x", (2, 5, 384), (8, 143, 384)),
        _transformer,
    ),
    "elementwise": Case(
        from_text(ELEMENTWISE),
        functools.partial(_noise, "xz", (1000,), (1 << 26,)),
        lambda torch, x, z: (torch.nn.functional.silu(x) * z,),
        _all_bytes,
    ),
}
