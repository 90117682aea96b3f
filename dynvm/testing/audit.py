"""Judges each element of dynvm's results against a run of the ONNX model in float64, by the size of its own terms."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from dynvm.frontend.onnx.reader import in_order, label, names_read
from dynvm.testing import estimates, graphs
from dynvm.testing.estimates import Estimate
from dynvm.testing.rules import Step

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


class Finding(NamedTuple):
    judged: int  # elements
    problem: str = ""
    node: str = ""


class Audit:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        self._weights = {each.name: each for each in graph.initializer}
        known = {*self._weights, *(each.name for each in graph.input)}
        self.nodes = graphs.ancestors(in_order(graph, known), [each.name for each in graph.output])
        self._steps = [Step(node, opset) for node in self.nodes]
        self._last_read = {name: at for at, node in enumerate(self.nodes) for name in node.input}

    def checkpoints(self, inputs: set[str]) -> list[str]:
        """The operands of products that come from other products. Slack grows with each, until it says nothing."""
        varying, late, found = set(inputs), set[str](), list[str]()
        for node in self.nodes:
            read = names_read(node)
            if node.op_type in _PRODUCTS:
                found += [name for name in node.input if name in late]
            if read & varying:
                varying.update(node.output)
                if read & late or node.op_type in _PRODUCTS:
                    late.update(filter(None, node.output))
        return list(dict.fromkeys(found))

    def judge(self, feed: Mapping[str, np.ndarray], ours: Mapping[str, np.ndarray]) -> Finding:
        """`ours` has some of the model's values, by name. The run goes on from each, once it has passed."""
        judged = 0
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            for node, name, expected in self._run(feed, ours):
                actual = ours[name]
                if not isinstance(actual, np.ndarray) or actual.shape != expected.value.shape:
                    continue  # shapes are for the peer to judge
                expected = estimates.stored(expected, expected.dtype) if expected.is_float else expected
                if problem := _excess(actual, expected):
                    return Finding(judged, f"in {name!r}, {problem}", f"{label(node)} ({node.op_type})")
                judged += int(np.isfinite(expected.leeway).sum())
        return Finding(judged)

    def _run(
        self, feed: Mapping[str, np.ndarray], ours: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[onnx.NodeProto, str, Estimate]]:
        known = {name: estimates.given(x) for name, x in feed.items() if isinstance(x, np.ndarray)}
        for at, step in enumerate(self._steps):
            node, made = step.node, list[Estimate]()
            if all(not name or name in known or name in self._weights for name in node.input):
                inputs = [known.get(name) or self._weight(name) for name in node.input]
                # NumPy raises the second for some empty arrays.
                with contextlib.suppress(NotImplementedError, ValueError):
                    made = step.estimate(inputs)
            for name, expected in zip(node.output, made):
                if name in ours:
                    yield node, name, expected
                if name:
                    known[name] = expected
            for name in node.output:
                if isinstance(ours.get(name), np.ndarray):
                    known[name] = _resumed(ours[name])
            for name in (*node.input, *node.output):
                if self._last_read.get(name, at) == at:
                    known.pop(name, None)

    def _weight(self, name: str) -> Estimate | None:
        return estimates.given(numpy_helper.to_array(self._weights[name])) if name else None


def _resumed(array: np.ndarray) -> Estimate:
    """A 16-bit value was rounded to be shown, and its readers may have had it unrounded."""
    x = estimates.given(array)
    if not x.is_float or x.dtype.itemsize != 2:
        return x
    return estimates.rounded(x.value, x.slack + 2.0**-24, x.dtype)


def _excess(actual: np.ndarray, expected: Estimate) -> str:
    value, leeway = expected.value, np.broadcast_to(expected.leeway, actual.shape)
    wide = actual.astype(value.dtype)
    wrong = (wide != value) & np.isfinite(leeway)
    if expected.is_float:
        wrong &= ~(np.abs(wide - value) <= leeway)
    if not wrong.any():
        return ""
    at = tuple(np.argwhere(wrong)[0].tolist())
    allowed = f"its terms allow {leeway[at]:.2g}" if leeway[at] else "it must be exact"
    return f"element {list(at)} is {actual[at]!s} versus {value[at]!s}, and {allowed} ({wrong.sum()} of {wrong.size})"
