"""Decides whether a difference from a peer is a fault, and at which node.

Rounding can tip a near-tie, after which two right engines have nothing in common. So the model is compiled again with
inner values as outputs, and the peer computes each of them *from dynvm's values* for the others. A difference is
excused only if they agree on all of these, and that run reproduces the outputs in question.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np
import onnx

from dynvm.errors import DynvmError
from dynvm.frontend.onnx.reader import in_order, label, names_read
from dynvm.testing import graphs
from dynvm.testing.comparing import difference, gap, is_float
from dynvm.testing.peers import Peer, PeerError
from dynvm.vm.machine import VirtualMachine

Node = onnx.NodeProto
Values = dict[str, Any]

# Operators that decide by arithmetic of their own, and the input that moves their decisions.
_ROUNDING = {"NonMaxSuppression": 3, "QuantizeLinear": 1, "DynamicQuantizeLinear": 0}
_RANKING = {"TopK", "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "Unique"}
_DECIDING = {*_ROUNDING, *_RANKING, "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "NonZero", "Cast"}
_DECIDING |= {"CastLike", "Floor", "Ceil", "Round", "Sign", "Mod", "ThresholdedRelu", "Shrink", "If", "Loop", "Scan"}
_NUDGE = 4e-7  # a few roundings of a float32
_SPREAD = 4  # how much further than one sample of rounding another may fall


class Verdict(NamedTuple):
    kind: str  # "same", "tie", "undefined", "peer" (onnx.reference sides with dynvm) or "fault"
    node: str = ""
    problem: str = ""


class Engines(NamedTuple):
    build: Callable[[onnx.ModelProto], VirtualMachine]
    peer: Peer
    second: Peer | None  # to ask when the peer differs
    tolerance: float


def _named(node: Node) -> str:
    return f"{label(node)} ({node.op_type})"


@attrs.define(slots=False)
class Judge:
    model: onnx.ModelProto
    engines: Engines
    _machines: dict[tuple[str, ...], VirtualMachine] = attrs.Factory(dict)
    _questions: dict[Hashable, bytes] = attrs.Factory(dict)
    _inner: dict[Hashable, "Judge"] = attrs.Factory(dict)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        graph = self.model.graph
        given = {each.name for each in (*graph.input, *graph.initializer)}
        return graphs.ancestors(in_order(graph, given), self.outputs)

    @functools.cached_property
    def outputs(self) -> list[str]:
        return [each.name for each in self.model.graph.output]

    @functools.cached_property
    def makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes if node.op_type != "Constant" for name in node.output if name}

    def verdict(self, feed: Values, ours: list[Any], theirs: list[Any]) -> Verdict:
        """A fault that shows only where nodes are fused has no `node`: `locate` finds that."""
        if not (problem := self._differs(ours, theirs)):
            return Verdict("same")
        deciders = [node for node in self.nodes if node.op_type in _DECIDING]
        near = {name for node in deciders for name in (*names_read(node), *node.output)}
        try:
            # Showing few values keeps most of the fusion, and so the rounding that is in question.
            if deciders:
                values = self.compute(feed, [name for name in self.makers if name in near or name in self.outputs])
                if not self._differs(ours, self._results(values)) and not self._disputes(feed, values):
                    return Verdict("tie")
            values = self.compute(feed, self.makers)
            kind = "tie"
            for node, text in self._disputes(feed, values, exact=True):
                settled = self._settle(node, feed | values, text)
                if settled.kind == "fault":
                    return settled
                kind = settled.kind if kind == "tie" else kind
        except (PeerError, DynvmError):
            return Verdict("fault", "", problem)
        # Each step to `right` has been vouched for, so its distance from the peer is what rounding does here.
        right, tolerance = self._results(values), self.engines.tolerance
        smooth = kind == "tie" and not any(is_float((feed | values).get(n)) for node in deciders for n in node.input)
        spreads = [_SPREAD * gap(a, b) * smooth for a, b in zip(right, theirs)]
        if any(difference(a, b, tolerance, spread) for a, b, spread in zip(ours, right, spreads)):
            return Verdict("fault", "", problem)
        return Verdict(kind)

    def locate(self, feed: Values) -> str:
        """The first node that is wrong when it is compiled with all that it is computed from, by bisection."""
        with contextlib.suppress(DynvmError):
            right, suspects, found = self.compute(feed, self.makers), list(self.nodes), ""
            while suspects := [node for node in suspects if node.op_type != "Constant"]:
                node = suspects[len(suspects) // 2]
                values = self.compute(feed, filter(None, node.output), keep=False)
                behind = {id(each) for each in graphs.ancestors(self.nodes, node.output)}
                wrong = any(difference(x, right[name], self.engines.tolerance) for name, x in values.items())
                suspects = [each for each in suspects if each is not node and (id(each) in behind) == wrong]
                found = _named(node) if wrong else found
            return found
        return ""

    def _differs(self, ours: list[Any], theirs: list[Any]) -> str:
        found = (difference(a, b, self.engines.tolerance) for a, b in zip(ours, theirs))
        return next((f"in output {name!r}, {text}" for name, text in zip(self.outputs, found) if text), "")

    def _results(self, values: Values) -> list[Any]:
        return [values[name] for name in self.outputs]

    def compute(self, feed: Values, names: Iterable[str], keep: bool = True, timeout: float | None = None) -> Values:
        """dynvm's values for `names`. If `keep`, the outputs are among them and the VM is kept."""
        wanted, graph = tuple(dict.fromkeys([*names, *self.outputs * keep])), self.model.graph
        if (vm := self._machines.get(wanted)) is None:
            nodes = graphs.ancestors(self.nodes, wanted)
            inputs = [each for each in graph.input if self.model.ir_version >= 4 or each.name in feed]
            vm = self.engines.build(graphs.assemble(self.model, nodes, inputs, wanted, graph.initializer))
            self._machines |= {wanted: vm} if keep else {}
        return dict(zip(wanted, vm.run(feed, timeout=timeout)))

    def _ask(self, peer: Peer, nodes: list[Node], given: Values, wanted: list[str]) -> Values:
        """The peer's values for `wanted`, when each node reads `given` wherever that has what it needs."""
        read = set().union(*map(names_read, nodes))
        own = {each.name: each for each in self.model.graph.input}
        given = {k: v for k, v in given.items() if k in read and (k in own or _has_type(v, self.makers.get(k)))}
        inputs = [own.get(name) or graphs.declared(name, value) for name, value in given.items()]
        names = {name: f"{name} (again)" for name in wanted if name in given}
        key = tuple(wanted), tuple(each.SerializeToString() for each in inputs)
        if key not in self._questions:
            kept = (node for node in nodes if node.op_type != "Constant" or node.output[0] not in given)
            nodes = [graphs.renamed(node, names) for node in kept]
            outputs = [names.get(name, name) for name in wanted]
            model = graphs.assemble(self.model, nodes, inputs, outputs, self.model.graph.initializer)
            self._questions[key] = model.SerializeToString()
        return dict(zip(wanted, peer.run(self._questions[key], given)))

    def _disputes(self, feed: Values, values: Values, exact: bool = False) -> list[tuple[Node, str]]:
        """The nodes, in order, for which the peer gets other values. `exact` says that `values` has every node's."""
        given, wanted, peer = feed | values, [name for name in self.makers if name in values], self.engines.peer
        if not wanted:
            return []
        theirs, tolerance = self._ask(peer, self.nodes, given, wanted), self.engines.tolerance / 10
        found = {name: difference(values[name], theirs[name], tolerance) for name in wanted}
        if exact and any(found.values()):
            # A sum that cancels is as uncertain as its terms, which the peer shows when they move by a rounding.
            with contextlib.suppress(PeerError):
                moved = self._ask(peer, self.nodes, {k: _jittered(v) for k, v in given.items()}, wanted)
                for name in wanted:
                    if found[name] and self.makers[name].op_type not in _DECIDING:
                        slack = _SPREAD * gap(moved[name], theirs[name])
                        found[name] = difference(values[name], theirs[name], tolerance, slack)
        return [(self.makers[name], f"in {name!r}, {text}") for name, text in found.items() if text]

    def _settle(self, node: Node, values: Values, problem: str) -> Verdict:
        """The verdict on a node that differs although both engines gave it the same inputs."""
        wanted, (_, peer, second, tolerance) = list(filter(None, node.output)), self.engines
        nodes = [each for each in self.nodes if each is node or each.op_type == "Constant"]
        ours, floats = [values[name] for name in wanted], [values[n] for n in node.input if is_float(values.get(n))]

        def answer(asked: Peer, changes: Values) -> list[Any]:
            return list(self._ask(asked, nodes, values | changes, wanted).values())

        with contextlib.suppress(PeerError):
            if node.op_type in ("If", "Loop"):
                inner = self._unrolled(node, values | self._constants(node, values))
                if inner.kind != "same":
                    return inner._replace(node=" in ".join(filter(None, (inner.node, _named(node)))))
            elif _is_undefined(node, floats, ours[0], lambda: answer(peer, {})[0]):
                return Verdict("undefined")
            elif node.op_type == "TopK" and _is_a_top(node, values, answer(peer, {})[0]):
                return Verdict("tie")
            elif node.op_type in _ROUNDING and any(node.input[_ROUNDING[node.op_type] :][:1]):
                name = node.input[_ROUNDING[node.op_type]]
                value = (values | self._constants(node, values))[name]
                shifts = [value * (1 + side * 4 * _NUDGE) for side in (-1, 0, 1)]
                if node.op_type == "DynamicQuantizeLinear":  # its scale follows its input, so the extremes must stay
                    shifts = [np.clip(x, value.min(initial=0), value.max(initial=0)) for x in shifts]
                answers = [answer(peer, {name: np.asarray(x, value.dtype)}) for x in shifts]
                if all(_is_among(x, choices, tolerance / 10) for x, *choices in zip(ours, *answers)):
                    return Verdict("tie")
            if second and not difference(ours, answer(second, {}), tolerance / 10):
                return Verdict("peer")
        return Verdict("fault", _named(node), problem)

    def _constants(self, node: Node, values: Values) -> Values:
        missing = sorted(names_read(node) - values.keys())
        found = self.compute({k: v for k, v in values.items() if k in self._inputs}, missing) if missing else {}
        return {name: found[name] for name in missing}

    @functools.cached_property
    def _inputs(self) -> set[str]:
        return {each.name for each in self.model.graph.input}

    def _unrolled(self, node: Node, values: Values) -> Verdict:
        """Judge each run of a subgraph as a model of its own. It is "same" if that explains nothing."""
        given, kind = graphs.attributes(node), "tie"

        def step(which: str, args: list[Any]) -> tuple[Verdict, list[Any]]:
            graph = given[which]
            feed = {name: values[name] for name in sorted(names_read(node))}
            feed = {k: v for k, v in feed.items() if v is not None} | dict(zip((i.name for i in graph.input), args))
            inputs = list(itertools.starmap(graphs.declared, feed.items()))
            key = id(node), which, tuple(each.SerializeToString() for each in inputs)
            if key not in self._inner:
                outputs = [each.name for each in graph.output]
                model = graphs.assemble(self.model, graph.node, inputs, outputs, graph.initializer)
                self._inner[key] = Judge(model, self.engines)
            judge = self._inner[key]
            ours = judge._results(judge.compute(feed, ()))
            theirs = self.engines.peer.run(judge._whole, feed)
            return judge.verdict(feed, ours, theirs), ours

        if node.op_type == "If":
            verdict, results = step("then_branch" if values[node.input[0]].all() else "else_branch", [])
            if verdict.kind == "fault":
                return verdict
        else:
            count, going, *state = (
                values[name] if name else None for name in [*node.input, ""][: max(len(node.input), 2)]
            )
            scans: list[list[Any]] = []
            again = np.array(True) if going is None else going
            while (count is None or len(scans) < count.item()) and (going is None or again.all()):
                verdict, (again, *made) = step("body", [np.array(len(scans), np.int64), again, *state])
                if verdict.kind == "fault":
                    return verdict
                kind = verdict.kind if verdict.kind in ("peer", "undefined") else kind
                scans.append(made[len(state) :])
                state = made[: len(state)]
            results = [*state, *map(np.stack, zip(*scans))]
        pairs = itertools.zip_longest(node.output, results)
        reproduced = not any(name and difference(values[name], x, self.engines.tolerance) for name, x in pairs)
        return Verdict(kind if reproduced else "same")

    @functools.cached_property
    def _whole(self) -> bytes:
        return self.model.SerializeToString()


def _has_type(value: object, maker: Node | None) -> bool:
    """Whether a value can be handed to the peer. An optional or an empty list is left for it to make itself."""
    return (isinstance(value, np.ndarray) or bool(value)) and (maker is None or maker.op_type != "Optional")


def _jittered(value: object) -> object:
    if not is_float(value):
        return value
    factors = 1 + _NUDGE * np.random.default_rng(0).uniform(-1, 1, value.shape)
    with np.errstate(over="ignore"):
        return np.asarray(value * factors, value.dtype)


def _is_undefined(node: Node, floats: list[np.ndarray], ours: np.ndarray, theirs: Callable[[], np.ndarray]) -> bool:
    """ONNX does not say where NaN ranks, nor what integer a float becomes if none is near it."""
    if node.op_type in ("Cast", "CastLike") and floats and ours.dtype.kind in "iu":
        held, other = np.iinfo(ours.dtype), theirs()
        fits = (floats[0] > held.min - 1.0) & (floats[0] < held.max + 1.0)
        return ours.shape == other.shape == fits.shape and np.array_equal(ours[fits], other[fits])
    if node.op_type == "DynamicQuantizeLinear":
        return not np.isfinite(floats[0]).all()
    return node.op_type in (*_RANKING, *_ROUNDING) and any(np.isnan(x).any() for x in floats)


def _is_among(ours: np.ndarray, choices: list[np.ndarray], tolerance: float) -> bool:
    fitting = [choice for choice in choices if choice.shape == ours.shape]
    if is_float(ours) or ours.dtype == np.int64:  # a scale, or the rows that were kept
        return any(not difference(ours, choice, tolerance) for choice in fitting)
    return bool(fitting) and bool(np.any([ours == choice for choice in fitting], axis=0).all())


def _is_a_top(node: Node, values: Values, theirs: np.ndarray) -> bool:
    """Whether an unsorted TopK has the peer's values in some order, at places that hold them."""
    given = graphs.attributes(node)
    axis, (top, places) = given.get("axis", -1), (values.get(name) for name in node.output)
    if given.get("sorted", 1) or top is None or places is None or node.input[0] not in values:
        return False
    x, distinct = values[node.input[0]], np.diff(np.sort(places, axis), axis=axis).all()
    if not distinct or not np.array_equal(np.sort(top, axis), np.sort(theirs, axis)):
        return False
    return bool(((places >= 0) & (places < x.shape[axis])).all()) and np.array_equal(
        np.take_along_axis(x, places, axis), top
    )
