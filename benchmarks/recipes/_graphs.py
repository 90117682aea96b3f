"""What the graph recipes share: exporting, and choosing feeds that are far from any tie."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime
import torch


def nudged(feed: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The feed with each float moved by a few parts in a million."""
    return {
        name: (x * (1 + 3e-6 * rng.standard_normal(x.shape))).astype(x.dtype) if x.dtype.kind == "f" else x
        for name, x in feed.items()
    }


def close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Elementwise: integers are equal, and floats differ by under 5e-5 of the largest."""
    return np.abs(a - b) <= 5e-5 * np.abs(b).max() if b.dtype.kind == "f" else a == b


def agree(some: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> bool:
    return all(a.shape == b.shape and close(a, b).all() for a, b in zip(some, others, strict=True))


def write_network(
    module: torch.nn.Module,
    make_feed: Callable[..., dict[str, np.ndarray]],
    sizes: list[tuple[int, ...]],
    axes: dict[str, dict[int, str]],
    outputs: list[str],
    dynamo: bool = True,
    **options: object,
) -> None:
    """Export `module`. For each size, save the first feed on which PyTorch and nudged runs agree with the export."""

    def tensors(feed: dict[str, np.ndarray]) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, feed.values()))

    rng = np.random.default_rng(0)
    example = make_feed(rng, *sizes[1])
    if dynamo:
        options |= {"external_data": False, "verbose": False, "dynamic_shapes": [axes[name] for name in example]}
    else:
        options |= {"opset_version": 18, "dynamic_axes": axes}
    torch.set_grad_enabled(False)
    torch.onnx.export(
        module.eval(),
        tensors(example),
        "model.onnx",
        dynamo=dynamo,
        input_names=list(example),
        output_names=outputs,
        **options,
    )
    session = onnxruntime.InferenceSession("model.onnx")

    def steady(feed: dict[str, np.ndarray]) -> bool:
        expected = session.run(None, feed)
        return all(agree(session.run(None, nudged(feed, rng)), expected) for _ in range(6)) and agree(
            [each.numpy() for each in module(*tensors(feed))], expected
        )

    for index, size in enumerate(sizes):
        np.savez(f"feed_{index}.npz", **next(filter(steady, (make_feed(rng, *size) for _ in range(100)))))


def random_edges(rng: np.random.Generator, nodes: int, edges: int) -> np.ndarray:
    """An undirected graph with a few hubs, as PyTorch Geometric holds it: both directions, sorted, no loops."""
    pairs = np.stack([(nodes * rng.random(edges // 2) ** 2).astype(np.int64), rng.integers(0, nodes, edges // 2)])
    pairs = rng.permutation(nodes)[pairs[:, pairs[0] != pairs[1]]]
    return np.ascontiguousarray(np.unique(np.hstack([pairs, pairs[::-1]]), axis=1))


def random_graph(rng: np.random.Generator, nodes: int, edges: int) -> dict[str, np.ndarray]:
    return {"x": rng.standard_normal((nodes, 32), np.float32), "edge_index": random_edges(rng, nodes, edges)}


GRAPH_AXES = {"x": {0: "nodes"}, "edge_index": {1: "edges"}}
