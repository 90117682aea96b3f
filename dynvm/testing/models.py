"""`check`, which compares a compiled model with a peer on drawn inputs."""

import contextlib
import math
import os
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs
import onnx

from dynvm import api
from dynvm.bytecode.executable import Executable
from dynvm.errors import DataError, DynvmError, InputError, ResourceError, ShapeError, UnsupportedError
from dynvm.frontend.models import is_pytorch
from dynvm.frontend.onnx.files import embed_external_data, open_model
from dynvm.testing import costs, graphs
from dynvm.testing.audit import Audit
from dynvm.testing.coverage import Sighting, summary
from dynvm.testing.divergence import Engines, Judge, Verdict
from dynvm.testing.limits import Limit
from dynvm.testing.peers import Peer, PeerError
from dynvm.testing.searching import Fault, admit_budget, search
from dynvm.testing.strategies import MEMORY_LIMIT, Feed, Space
from dynvm.vm.devices import target_of
from dynvm.vm.machine import VirtualMachine

_HARSH_SHARE = 0.25  # of the time, and as many more examples
_EXAMPLES_FOR_LONG = 200  # a search of fewer is meant to be quick, and gets no long axes
_FEWEST_LONG = 2  # sizes that are made long even if the time is up
_PATIENCE = 20  # seconds for one run, since a NaN can keep a loop from ending
_OUTCOMES = {
    "same": "agree",
    "tie": "differ only through rounding or a near-tie",
    "peer": "differ at a node where onnx.reference agrees with dynvm",
    "undefined": "differ where ONNX leaves the result open, as when NaN is ranked or made an integer",
    "both": "are refused by both",
    "assumed": "break what torch.export assumed, and are refused",
    "theirs": "are refused by {peer} alone, or crash it",
    "large": "need too much memory",
}


def check(
    model: object,
    against: str | None = None,
    *,
    target: str | None = None,
    device: str | None = None,
    inputs: Mapping[str, object] | None = None,
    sizes: Mapping[str, Limit] | None = None,
    values: Mapping[str, Limit] | None = None,
    seconds: float = 30,
    examples: int = 1000,
    seed: int = 0,
    tolerance: float = 1e-3,
    progress: Callable[[float], None] | None = None,
) -> str:
    """Compare a model with a peer. Raise a `Fault`, or return a report of what was reached.

    An ONNX model's peer is "onnxruntime", or else "reference". That of a PyTorch program or a `.pt2` is "eager".
    It ends after `examples` or `seconds`, of which compiling may use two thirds, and calls `progress` with the share
    done. `inputs`, `sizes` and `values` are as for `feeds`. `tolerance` is relative to an output's largest element.
    For ONNX, a quarter as many harsh inputs follow, which are judged element by element against a run in float64.
    """
    admit_budget(seconds, examples, seed, tolerance)
    end = time.monotonic() + seconds
    target = target or target_of(device or "cpu")
    tell = progress or (lambda share: None)
    if is_pytorch(model):
        if against not in (None, "eager"):
            raise InputError(f"the peer of a PyTorch program is 'eager', not {against!r}")
        executable = api.compile(model, target)
        from dynvm.testing.eager import Eager  # Compiling has said if PyTorch is missing.

        trial = _Trial(Space(executable, inputs, sizes, values, None, device), Eager(model, executable, tolerance))
        left = max(end - time.monotonic(), seconds / 3)
        if fault := search(trial.space.strategy(stray=True), trial.test, left, examples, seed, tell):
            raise fault
        return trial.report(0)

    against = against or "onnxruntime"
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(contextlib.closing(Peer(against)))
        second = stack.enter_context(contextlib.closing(Peer("reference"))) if against != "reference" else None
        proto, source, executable, fixed = _prepare(model, target)

        def build(part: onnx.ModelProto) -> VirtualMachine:
            return VirtualMachine(api.compile(part, target), device=device, memory_limit=4 * MEMORY_LIMIT)

        budget = costs.INTERPRETED if against == "reference" else costs.NATIVE
        space = Space(executable, inputs, sizes, values, None, device, budget)
        try:
            peer.run(source, None)
        except PeerError as error:
            raise UnsupportedError(f"{peer.title} cannot open the model: {error}\n  hint: try the other peer") from None
        judge = Judge(proto, Engines(build, peer, second, tolerance))
        trial = _Trial(space, _OnnxOracle(peer.title, judge, source))
        left = max(end - time.monotonic(), seconds / 3)
        mild = 1 - _HARSH_SHARE
        strategy = space.strategy(stray=True)
        if fault := search(strategy, trial.test, left * mild, examples, seed, lambda share: tell(share * mild)):
            raise Fault(fault.args[0], fault.feed, fault.node or judge.locate(fault.feed))
        report = trial.report(fixed)
        ordeal = _Ordeal(space, judge)
        ordeal.run(left * _HARSH_SHARE, examples, seed, lambda share: tell(mild + share * _HARSH_SHARE))
    return f"{report}\n{ordeal.report()}"


def _prepare(model: Any, target: str) -> tuple[onnx.ModelProto, bytes | str, Executable, int]:
    """The model with all its data, what the peer opens, the executable, and how many random nodes were replaced."""
    if callable(model) or isinstance(model, Executable) or _is_compiled(model):
        raise InputError(
            "a peer needs the ONNX model or the PyTorch program\n  hint: test any other with dynvm.testing.feeds"
        )
    executable = api.compile(model, target)  # first, since it says best what is wrong with a model
    proto, file = open_model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    embed_external_data(proto, file)
    if fixed := graphs.fix_noise(proto):
        executable = api.compile(proto, target)
    return proto, os.fspath(model) if file and not fixed else proto.SerializeToString(), executable, fixed


class _Oracle(Protocol):
    title: str

    def run(self, feed: Feed) -> list[Any]:
        """The peer's outputs. It raises a `PeerError` if it refuses."""

    def refuses_rightly(self, error: DynvmError) -> bool:
        """Whether dynvm may give this error for an input that the peer runs."""

    def verdict(self, feed: Feed, ours: list[Any], theirs: list[Any]) -> Verdict: ...


@attrs.define
class _OnnxOracle:
    title: str
    judge: Judge
    source: bytes | str

    def run(self, feed: Feed) -> list[Any]:
        return self.judge.engines.peer.run(self.source, feed)

    def refuses_rightly(self, error: DynvmError) -> bool:
        return False

    def verdict(self, feed: Feed, ours: list[Any], theirs: list[Any]) -> Verdict:
        return self.judge.verdict(feed, ours, theirs)


class _Trial:
    def __init__(self, space: Space, peer: _Oracle) -> None:
        self.space, self.peer = space, peer
        self.outcomes: Counter[str] = Counter()
        self.sightings: set[Sighting] = set()
        self.largest: dict[str, int] = {}
        self.refusals: dict[str, str] = {}

    def test(self, feed: Feed) -> None:
        sizes = self.space.measure(feed)
        seen, sightings = self.space.tracker.run(feed, sizes)
        if isinstance(seen.error, ResourceError):
            self.outcomes["large"] += 1
            return
        if seen.error and not isinstance(seen.error, ShapeError | DataError):
            raise seen.error
        if seen.error and self.peer.refuses_rightly(seen.error):
            self.outcomes["assumed"] += 1
            return
        try:
            theirs = self.peer.run(feed)
        except PeerError as error:
            self.outcomes[outcome := "both" if seen.error else "theirs"] += 1
            self.refusals.setdefault(outcome, str(seen.error or error).partition("\n")[0])
            self.sightings.update(() if seen.error else sightings)
            return
        if seen.outputs is None:
            problem, _, rest = str(seen.error).partition("\n")
            node = next((line[5:] for line in rest.split("\n") if line.startswith("  at ")), "")
            raise Fault(f"dynvm refuses an input that {self.peer.title} runs: {problem}", feed, node)
        verdict = self.peer.verdict(feed, seen.outputs, theirs)
        if verdict.kind == "fault":
            raise Fault(f"dynvm and {self.peer.title} differ: {verdict.problem}", feed, verdict.node)
        self.outcomes[verdict.kind] += 1
        self.sightings.update(sightings)
        for variable in self.space.analysis.variables:
            self.largest[variable.label] = max(sizes[variable.name], self.largest.get(variable.label, 0))

    def report(self, fixed: int) -> str:
        if not any(self.outcomes[kind] for kind in ("same", "tie", "peer", "undefined")):
            why = next(iter(self.refusals.values()), "they need too much memory")
            raise InputError(f"no input was run by both engines: {why}\n  hint: pin or bound the inputs or their sizes")
        lines = [f"{self.outcomes.total()} inputs, and no fault against {self.peer.title}:"]
        for kind, text in _OUTCOMES.items():
            if count := self.outcomes[kind]:
                example = f" (as in: {textwrap.shorten(self.refusals[kind], 200)})" if kind in self.refusals else ""
                lines.append(f"{count:6} {text.format(peer=self.peer.title)}{example}")
        if self.largest:
            lines.append("sizes up to: " + ", ".join(f"{label} {size}" for label, size in self.largest.items()))
        if fixed:
            lines.append(f"random nodes that read fixed noise instead: {fixed}")
        return "\n".join([*lines, *summary(self.space.analysis, self.sightings)])


class _Ordeal:
    """Harsh inputs. Engines may differ on them and both be right, so a run in float64 judges them, and not the peer."""

    def __init__(self, space: Space, judge: Judge) -> None:
        self.space, self.judge, self.audit = space, judge, Audit(judge.model)
        self.inputs = self.elements = self.longest = 0

    def run(self, seconds: float, examples: int, seed: int, progress: Callable[[float], None]) -> None:
        count, end = math.ceil(examples * _HARSH_SHARE), time.monotonic() + seconds
        if fault := search(self.space.harsh_strategy(), self.test, seconds, count, seed, progress):
            raise fault
        for done, feed in enumerate(self.space.long_feeds() if examples >= _EXAMPLES_FOR_LONG else (), 1):
            self.test(feed)
            if done >= _FEWEST_LONG and time.monotonic() > end:
                break

    def test(self, feed: Feed) -> None:
        checkpoints = self.audit.checkpoints(set(feed))
        try:
            runs = [dict(zip(self.judge.outputs, self.space.vm.run(feed, timeout=_PATIENCE)))]
            if checkpoints:
                runs.append(self.judge.compute(feed, checkpoints, timeout=_PATIENCE))
        except DynvmError:
            return  # such data may well give an index, a size or a count of steps that is out of range
        for values in reversed(runs):
            finding = self.audit.judge(feed, values)
            if finding.problem:
                raise Fault(f"dynvm and a run in float64 differ: {finding.problem}", feed, finding.node)
            self.elements += finding.judged
        self.inputs += 1
        self.longest = max([self.longest, *(size for x in feed.values() for size in getattr(x, "shape", ()))])

    def report(self) -> str:
        return (
            f"{self.inputs} harsh inputs, with axes up to {self.longest}: "
            f"{self.elements} elements could be judged against float64, and agree"
        )


def _is_compiled(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".dvm")
