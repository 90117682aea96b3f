"""Eager PyTorch as the oracle for an exported program. It runs the graph as it was exported, node by node."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from dynvm.bytecode.executable import Executable
from dynvm.errors import DynvmError
from dynvm.frontend.torch.archive import open_archive
from dynvm.frontend.torch.guards import ASSUMPTION_HINT
from dynvm.frontend.torch.tensors import Weights, tensor_from
from dynvm.testing.comparing import difference
from dynvm.testing.divergence import Verdict
from dynvm.testing.peers import PeerError

aten = torch.ops.aten

_NOISY_RUNS = 6
_ROUNDINGS = 4  # by which a noisy run moves each result, at most


class Eager:
    title = "PyTorch"

    def __init__(self, model: object, executable: Executable, tolerance: float) -> None:
        self._program = open_archive(Path(model)) if isinstance(model, str | os.PathLike) else model
        self._tolerance = tolerance
        self._outputs = [spec.name for spec in executable.outputs]
        self._states = [state.input.removeprefix("self.") for state in executable.entries["main"].state]

    def run(self, feed: Mapping[str, np.ndarray], noise: torch.Generator | None = None) -> list[np.ndarray]:
        """The outputs in the executable's order: the user's, and then the new value of each state."""
        program: torch.export.ExportedProgram = self._program
        weights = {**program.state_dict, **program.constants}
        states = {name: weights[name].detach().clone() for name in self._states}
        weights |= states
        inputs = []
        for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
            if spec.kind is not InputKind.USER_INPUT:
                inputs.append(weights[spec.target])
            elif isinstance(spec.arg, ConstantArgument):
                inputs.append(spec.arg.value)
            elif isinstance(declared := node.meta["val"], torch.Tensor):
                inputs.append(tensor_from(np.array(feed[node.name])).to(declared.device))
            else:
                inputs.append(np.asarray(feed[node.name]).item())
        try:
            with torch.no_grad():
                values = _Interpreter(program.graph_module, noise).run(*inputs)
        except Exception as error:  # An operator may refuse its operands with any class of error.
            raise PeerError(" ".join(str(error).split())[:400] or type(error).__name__) from None

        results = []
        for spec, value in zip(program.graph_signature.output_specs, values):
            if spec.target in states:
                states[spec.target] = value
            elif spec.kind is OutputKind.USER_OUTPUT and not isinstance(value, str | None):
                results.append(value)
        arrays = Weights()
        return [arrays.array(x).data if torch.is_tensor(x) else np.array(x) for x in (*results, *states.values())]

    def refuses_rightly(self, error: DynvmError) -> bool:
        """The graph does not check what export assumed, though it is right only where that holds."""
        return ASSUMPTION_HINT in str(error)

    def verdict(self, feed: Mapping[str, np.ndarray], ours: list[np.ndarray], theirs: list[np.ndarray]) -> Verdict:
        """An output may differ only if PyTorch's own does when its results move by a few roundings."""
        found = (difference(a, b, self._tolerance) for a, b in zip(ours, theirs, strict=True))
        problems = {at: text for at, text in enumerate(found) if text}
        if not problems:
            return Verdict("same")
        for seed in range(_NOISY_RUNS):
            try:
                moved = self.run(feed, torch.Generator().manual_seed(seed))
            except PeerError:
                continue
            problems = {at: x for at, x in problems.items() if not difference(moved[at], theirs[at], self._tolerance)}
            if not problems:
                return Verdict("tie")
        at, text = next(iter(problems.items()))
        return Verdict("fault", "", f"in output {self._outputs[at]!r}, {text}")


# PyTorch leaves the order of equal elements open in these. A stable sort gives the one that dynvm promises.


def _sort(x: torch.Tensor, dim: int = -1, descending: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sort(dim=dim, descending=descending, stable=True)


def _argsort(x: torch.Tensor, dim: int = -1, descending: bool = False) -> torch.Tensor:
    return _sort(x, dim, descending)[1]


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[torch.Tensor]:
    return [each.narrow(dim, 0, k) if x.ndim else each for each in _sort(x, dim, largest)]


_STABLE: dict[object, Callable[..., object]] = {
    aten.sort.default: _sort,
    aten.argsort.default: _argsort,
    aten.topk.default: _topk,
}


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, noise: torch.Generator | None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._noise = noise

    def get_attr(self, target: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        held = super().get_attr(target, args, kwargs)
        if isinstance(held, torch.fx.GraphModule):
            return lambda *inputs: _Interpreter(held, self._noise).run(*inputs)
        return held

    def call_function(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        result = _STABLE.get(target, target)(*args, **kwargs)
        if self._noise and isinstance(result, torch.Tensor) and result.is_floating_point():
            operands = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
            if all(x.untyped_storage() is not result.untyped_storage() for x in operands):  # A view rounds nothing.
                steps = torch.empty(result.shape).uniform_(-_ROUNDINGS, _ROUNDINGS, generator=self._noise)
                return result * (1 + steps * torch.finfo(result.dtype).eps).to(result)
        return result
