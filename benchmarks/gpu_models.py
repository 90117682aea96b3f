"""The models that the GPU is measured on, each as ONNX and as PyTorch code. None needs a download."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks import workloads
from benchmarks.workloads import Build, Feed, from_text, normal

Peer = Callable[..., Any]


class Case(NamedTuple):
    build: Build
    feed: Callable[..., Feed]  # takes whether it is to be `small`
    peer: Callable[..., Peer]  # from the torch module and the weights by name, to a function of the inputs
    bytes_moved: Callable[[Feed, list[np.ndarray]], int] | None = None  # where memory bandwidth is the floor
    outputs_compared: int | None = None  # if not all
    tolerance: float = 2e-4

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

LAYERS, WIDTH, HEADS, WORDS = 4, 768, 12, 8192  # of the decoder


def _decoder_layer(n: int) -> str:
    return """
  normal# = LayerNormalization(x#, gain#, shift#)
  mixture# = MatMul(normal#, qkv#)
  all# = Add(mixture#, qkv_bias#)
  flat_q#, flat_k#, flat_v# = Split<axis = 2>(all#)
  split_q# = Reshape(flat_q#, heads)
  split_k# = Reshape(flat_k#, heads)
  split_v# = Reshape(flat_v#, heads)
  q# = Transpose<perm = [0, 2, 1, 3]>(split_q#)
  k# = Transpose<perm = [0, 2, 1, 3]>(split_k#)
  v# = Transpose<perm = [0, 2, 1, 3]>(split_v#)
  all_keys# = Concat<axis = 2>(keys#, k#)
  all_values# = Concat<axis = 2>(values#, v#)
  turned# = Transpose<perm = [0, 1, 3, 2]>(all_keys#)
  raw# = MatMul(q#, turned#)
  scores# = Mul(raw#, scale)
  attention# = Softmax(scores#)
  mixed# = MatMul(attention#, all_values#)
  by_token# = Transpose<perm = [0, 2, 1, 3]>(mixed#)
  joined# = Reshape(by_token#, whole)
  projected# = MatMul(joined#, out#)
  attended# = Add(projected#, out_bias#)
  middle# = Add(x#, attended#)
  again# = LayerNormalization(middle#, gain_again#, shift_again#)
  raised# = MatMul(again#, up#)
  wide# = Add(raised#, up_bias#)
  scaled# = Div(wide#, root_two)
  erf# = Erf(scaled#)
  gate# = Add(erf#, one)
  twice# = Mul(wide#, gate#)
  active# = Mul(twice#, half)
  lowered# = MatMul(active#, down#)
  narrow# = Add(lowered#, down_bias#)
  x@ = Add(middle#, narrow#)""".replace("#", str(n)).replace("@", str(n + 1))


_CACHE = [f"{kind}{n}" for n in range(LAYERS) for kind in ("keys", "values")]
_PAST = ", ".join(f"float[batch, {HEADS}, past, {WIDTH // HEADS}] {name}" for name in _CACHE)
_PRESENT = ", ".join(f"float[batch, {HEADS}, ?, {WIDTH // HEADS}] all_{name}" for name in _CACHE)

DECODER = f"""
step (int64[batch, 1] token, int64[batch, 1] position, {_PAST}) => (float[batch, 1, {WORDS}] logits, {_PRESENT})
<int64[4] heads = {{0, 0, {HEADS}, {WIDTH // HEADS}}}, int64[3] whole = {{0, 0, {WIDTH}}},
 float scale = {{{(WIDTH // HEADS) ** -0.5}}},
 float root_two = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}> {{
  word = Gather(words, token)
  place = Gather(places, position)
  x0 = Add(word, place){"".join(map(_decoder_layer, range(LAYERS)))}
  last = LayerNormalization(x{LAYERS}, gain, shift)
  logits = MatMul(last, head)
}}"""

ELEMENTWISE = "gate (float[n] x, float[n] z) => (float[n] y) { s = Sigmoid(x) p = Mul(x, s) y = Mul(p, z) }"


def _router(torch: Any, gate: Any, **unused: Any) -> Peer:
    def run(x: Any) -> Any:
        top, chosen = (x @ gate / 0.7).softmax(-1).topk(2)
        batch, token, slot = routed = (chosen == 3).nonzero().T
        return routed, x[batch, token] * top[batch, token, slot, None]

    return run


def _suppression(torch: Any) -> Peer:
    """torchvision's kernel if it is there. Otherwise overlaps are found on the device, and swept on the host."""
    with contextlib.suppress(ImportError):
        from torchvision.ops import nms

        return lambda boxes, scores: nms(boxes, scores, 0.5)[:100]

    @torch.compiler.disable
    def run(boxes: Any, scores: Any) -> Any:
        low, high = torch.maximum(boxes[:, None, :2], boxes[:, :2]), torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
        shared, area = (high - low).clamp(min=0).prod(-1), (boxes[:, 2:] - boxes[:, :2]).prod(-1)
        clash, kept = (shared / (area[:, None] + area - shared) > 0.5).cpu().numpy(), []
        dropped = np.zeros(len(clash), bool)
        for box in range(len(clash)):
            if not dropped[box] and len(kept) < 100:
                kept.append(box)
                dropped |= clash[box]
        return torch.tensor(kept, dtype=torch.int64, device=boxes.device)

    return run


def _detect(torch: Any, **unused: Any) -> Peer:
    suppress = _suppression(torch)

    def run(boxes: Any, logits: Any, floor: Any) -> Any:
        peak, label = logits.max(1)
        candidates = (peak > floor).nonzero()[:, 0]
        best, order = peak[candidates].topk(min(len(candidates), 1000))
        ranked = candidates[order]
        index = ranked[suppress(boxes[ranked], best)]
        return boxes[index], peak[index].sigmoid(), label[index]

    return run


def _experts(torch: Any, gate: Any, **weights: Any) -> Peer:
    experts = [(weights[f"up{n}"], weights[f"down{n}"]) for n in range(8)]

    def run(x: Any) -> Any:
        (top, chosen), total = (x @ gate).softmax(-1).topk(2), x.clone()
        for n, (up, down) in enumerate(experts):
            token, slot = torch.where(chosen == n)
            total.index_add_(0, token, (x[token] @ up).relu() @ down * top[token, slot, None])
        return (total,)

    return run


def _transformer(torch: Any, gain: Any, wq: Any, wk: Any, wv: Any, wo: Any, up: Any, down: Any, **unused: Any) -> Peer:
    functional, qkv = torch.nn.functional, torch.cat([wq, wk, wv], 1)
    torch._dynamo.mark_static_address(qkv)

    def run(x: Any) -> Any:
        q, k, v = (functional.layer_norm(x, (384,), gain) @ qkv).unflatten(-1, (3, 12, 32)).permute(2, 0, 3, 1, 4)
        middle = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ wo + x
        return ((functional.layer_norm(middle, (384,), gain) @ up).relu() @ down + middle,)

    return run


def _decoder(torch: Any, words: Any, places: Any, gain: Any, shift: Any, head: Any, **weights: Any) -> Peer:
    functional = torch.nn.functional
    layers = [{name: weights[f"{name}{n}"] for name in _DECODER_LAYER_WEIGHTS} for n in range(LAYERS)]

    def run(token: Any, position: Any, *past: Any) -> Any:
        x, present = (functional.embedding(token, words) + functional.embedding(position, places))[:, 0], []
        for w, keys, values in zip(layers, past[::2], past[1::2]):
            normalised = functional.layer_norm(x, (WIDTH,), w["gain"], w["shift"])
            q, k, v = torch.addmm(w["qkv_bias"], normalised, w["qkv"]).view(len(x), 3, HEADS, 1, -1).unbind(1)
            present += torch.cat([keys, k], 2), torch.cat([values, v], 2)
            mixed = functional.scaled_dot_product_attention(q, present[-2], present[-1]).flatten(1)
            x = x + torch.addmm(w["out_bias"], mixed, w["out"])
            normalised = functional.layer_norm(x, (WIDTH,), w["gain_again"], w["shift_again"])
            active = functional.gelu(torch.addmm(w["up_bias"], normalised, w["up"]))
            x = x + torch.addmm(w["down_bias"], active, w["down"])
        return (functional.layer_norm(x, (WIDTH,), gain, shift) @ head)[:, None], *present

    return run


def _decoder_feed(small: bool = False) -> Feed:
    rng, past = np.random.default_rng(0), 5 if small else 300
    cache = {name: normal(rng, 1, HEADS, past, WIDTH // HEADS) for name in _CACHE}
    return {"token": np.array([[42]]), "position": np.array([[past]]), **cache}


def _edited(build: Build, edit: Callable[[onnx.GraphProto], None]) -> Build:
    def build_and_edit(path: Path) -> None:
        build(path)
        model = onnx.load(path)
        edit(model.graph)
        onnx.save(model, path)

    return build_and_edit


def _raise_gains(graph: onnx.GraphProto) -> None:
    """With gains near zero, attention would be uniform, and a comparison of results would prove little."""
    for weight in graph.initializer:
        if weight.name.startswith("gain"):
            weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) + 1, weight.name))


def _halved(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float16) if array.dtype == np.float32 else array


def _halve(graph: onnx.GraphProto) -> None:
    for weight in graph.initializer:
        weight.CopyFrom(onnx.numpy_helper.from_array(_halved(onnx.numpy_helper.to_array(weight)), weight.name))
    for value in *graph.input, *graph.output:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16


def _in_float16(case: Case) -> Case:
    def feed(small: bool = False) -> Feed:
        return {name: _halved(array) for name, array in case.feed(small=small).items()}

    return case._replace(build=_edited(case.build, _halve), feed=feed, tolerance=1e-2)


def _shared(name: str, peer: Callable[..., Peer], large: int = 2, **more: Any) -> Case:
    """A workload of the CPU's benchmark, at the feed with the number `large`."""
    return Case(
        workloads.WORKLOADS[name].build, lambda small=False: workloads.feeds(name)[1 if small else large], peer, **more
    )


def _top_k(large: int) -> Case:
    """Only the values are compared, since PyTorch breaks ties in no fixed order."""
    return _shared("topk", lambda torch: lambda x, k: x.topk(k), large, outputs_compared=1)


def _noise(names: str, little: tuple[int, ...], large: tuple[int, ...], small: bool = False) -> Feed:
    rng = np.random.default_rng(0)
    return {name: normal(rng, *(little if small else large)) for name in names}


def _all_bytes(feed: Feed, outputs: list[np.ndarray]) -> int:
    return sum(array.nbytes for array in (*feed.values(), *outputs))


_EXPERT_WEIGHTS = {f"{name}{n}": shape for n in range(8) for name, shape in (("up", (256, 512)), ("down", (512, 256)))}
_LAYER_WEIGHTS = {**dict.fromkeys(("wq", "wk", "wv", "wo"), (384, 384)), "up": (384, 1536), "down": (1536, 384)}
_DECODER_LAYER_WEIGHTS = {
    **dict.fromkeys(("gain", "shift", "gain_again", "shift_again", "out_bias", "down_bias"), (WIDTH,)),
    **{"qkv": (WIDTH, 3 * WIDTH), "qkv_bias": (3 * WIDTH,), "out": (WIDTH, WIDTH)},
    **{"up": (WIDTH, 4 * WIDTH), "up_bias": (4 * WIDTH,), "down": (4 * WIDTH, WIDTH)},
}
_DECODER_WEIGHTS = {
    **{"words": (WORDS, WIDTH), "places": (1024, WIDTH), "gain": (WIDTH,), "shift": (WIDTH,), "head": (WIDTH, WORDS)},
    **{f"{name}{n}": shape for n in range(LAYERS) for name, shape in _DECODER_LAYER_WEIGHTS.items()},
}

# The tests compile these too, so they are few and their weights are small.
CASES = {
    "router": _shared("router", _router),
    "argwhere": Case(
        workloads.WORKLOADS["argwhere"].build,
        lambda small=False: _noise("x", (2, 16, 8), (64, 1024, 1024), small) | {"floor": np.array(2.3, np.float32)},
        lambda torch: lambda x, floor: ((x > floor).nonzero().T,),
        _all_bytes,
    ),
    "topk": _top_k(2),
    "detect": _shared("detect", _detect),
    "experts": Case(
        from_text(EXPERTS, gate=(256, 8), **_EXPERT_WEIGHTS),
        functools.partial(_noise, "x", (9, 256), (512, 256)),
        _experts,
    ),
    "transformer": Case(
        _edited(from_text(TRANSFORMER, gain=(384,), **_LAYER_WEIGHTS), _raise_gains),
        functools.partial(_noise, "x", (2, 5, 384), (8, 143, 384)),
        _transformer,
    ),
    "elementwise": Case(
        from_text(ELEMENTWISE),
        functools.partial(_noise, "xz", (1000,), (1 << 26,)),
        lambda torch: lambda x, z: (torch.nn.functional.silu(x) * z,),
        _all_bytes,
    ),
}

_DECODING = Case(_edited(from_text(DECODER, **_DECODER_WEIGHTS), _raise_gains), _decoder_feed, _decoder)

# The rows of the race, the data-dependent models first.
ROWS = {
    **{name: CASES[name] for name in ("router", "argwhere", "detect", "experts")},
    "topk_one_row": _top_k(0),
    "topk_short_rows": _top_k(1),
    "topk_long_rows": CASES["topk"],
    "transformer_float32": CASES["transformer"],
    "transformer_float16": _in_float16(CASES["transformer"]),
    "decoder_float32": _DECODING,
    "decoder_float16": _in_float16(_DECODING),
    "elementwise": CASES["elementwise"],
}
