"""Runs one of Dynamo's graphs.

Dynamo passes parameters and buffers as arguments, and gives one graph to all modules of a class. So a graph has an
*instance* for each set of weights: an executable in which they are constants. A weight that cannot be watched, or that
keeps changing, is an ordinary input instead, which is slower and always right.
"""

import collections
import ctypes
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence

import attrs
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from dynvm.bytecode.executable import Executable
from dynvm.compiler.pipeline import compile_module
from dynvm.dynamo import passing
from dynvm.dynamo.splitting import Parts, example_of
from dynvm.dynamo.watching import Fingerprint, Snapshot, can_watch
from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.importer import import_torch
from dynvm.ir.graph import Module
from dynvm.system.collector import collecting_seldom
from dynvm.system.shielding import shielded
from dynvm.targets.registry import target_named
from dynvm.vm.devices import target_of
from dynvm.vm.machine import VirtualMachine, on_openmp

_MOST_CHANGES = 1  # of a weight that stays a constant. One allows for loading a checkpoint.
_MOST_INSTANCES = 128  # enough for the layers of a model that are compiled one by one
_WARNED_BYTES = 1 << 20
_address = torch.Tensor.const_data_ptr
_compiling = threading.RLock()  # Graphs may share weights, and so their watches.


@attrs.define
class _Instance:
    vm: VirtualMachine
    feeds: list[tuple[str, int, Callable[..., object]]]  # each input's name, its argument's position, and its passer
    snapshot: Snapshot
    storages: list[weakref.ref[torch.UntypedStorage]]  # The instance is dropped when any of them is freed.


class CompiledGraph:
    def __init__(self, parts: Parts, program: ExportedProgram) -> None:
        self._program, self._held, self._epilogue = program, parts.held, parts.epilogue
        signature = program.graph_signature
        specs = (spec for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT)
        inputs = zip(parts.inputs, specs, strict=True)
        self._names = {at: spec.arg.name for at, spec in inputs if not isinstance(spec.arg, ConstantArgument)}
        positions = {name: at for at, name in self._names.items()}
        self._written = [positions[name] for name in signature.user_inputs_to_mutate.values()]

        examples = {at: example_of(parts.sources[at]) for at in self._names}
        results = [*map(example_of, parts.results), *(examples[at] for at in self._written)]
        self._device = passing.device_for([*examples.values(), *results])
        self._tensors = [at for at, example in examples.items() if isinstance(example, torch.Tensor)]
        self._argument_passers = {at: passing.argument_passer(example) for at, example in examples.items()}
        self._result_passers = [passing.result_passer(example, self._device) for example in results]

        self._constants = [at for at in self._tensors if at not in self._written and _is_weight(parts.sources[at])]
        self._instances: dict[tuple[int, ...], _Instance] = {}  # by the addresses of the constants
        self._retired: dict[int, Fingerprint] = {}  # the constants of the last instance that went out of date
        self._changes: collections.Counter[int] = collections.Counter()

    def run(self, *args: torch.Tensor) -> Sequence[object]:
        args += self._held
        weights = [args[at] for at in self._constants]
        instance = self._instances.get(tuple(map(_address, weights)))
        if instance is None or not instance.snapshot.is_current(weights):
            with _compiling:
                instance = self._instance_for(args)
        if self._written:
            self._refuse_overlaps(args)
        outputs = instance.vm.run({name: passer(args[at]) for name, at, passer in instance.feeds})
        results = [passer(output) for passer, output in zip(self._result_passers, outputs)]
        if self._written:
            with torch.no_grad():
                for at in reversed(self._written):
                    args[at].copy_(results.pop())
        return self._epilogue(*args, *results) if self._epilogue else results

    def _refuse_overlaps(self, args: Sequence[torch.Tensor]) -> None:
        """The program takes its inputs to be apart, and Dynamo guards only against two being the same object."""
        spans = {at: span for at in self._tensors if (span := passing.span(args[at]))}
        reach = reach_of_written = 0
        for at, span in sorted(spans.items(), key=lambda item: item[1].start):
            is_written = at in self._written
            if span.start < (reach if is_written else reach_of_written):
                raise UnsupportedError(
                    f"input {self._names[at]!r} shares memory with another, and one of them is changed in place"
                    "\n  hint: pass a clone"
                )
            reach = max(reach, span.stop)
            if is_written:
                reach_of_written = max(reach_of_written, span.stop)

    def _instance_for(self, args: Sequence[torch.Tensor]) -> _Instance:
        self._make_inputs(self._unwatchable(args))
        weights = [args[at] for at in self._constants]
        key, snapshot = tuple(map(_address, weights)), Snapshot(weights)
        if (instance := self._instances.get(key)) and instance.snapshot.fingerprints == snapshot.fingerprints:
            instance.snapshot = snapshot
            return instance
        self._retire(key)
        now = zip(self._constants, snapshot.fingerprints)
        self._changes.update(at for at, fingerprint in now if self._retired.get(at, fingerprint) != fingerprint)
        self._retired = {}
        is_crowded = len(self._instances) >= _MOST_INSTANCES
        self._make_inputs([at for at in self._constants if is_crowded or self._changes[at] > _MOST_CHANGES])
        return self._compile(args)

    def _unwatchable(self, args: Sequence[torch.Tensor]) -> list[int]:
        found = [at for at in self._constants if not can_watch(args[at])]
        if found:
            gc.collect()  # What shares a weight may be garbage.
            found = [at for at in found if not can_watch(args[at])]
        if sum(args[at].nbytes for at in found) > _WARNED_BYTES:
            warnings.warn(
                f"{len(found)} weights share their memory with a mapped file, NumPy or other tensors. dynvm cannot see"
                " such memory change, so it reads them afresh at each call, which is slower\n  hint: before the first"
                " call, run `for p in module.parameters(): p.data = p.data.clone()`",
                stacklevel=2,
            )
        return found

    def _make_inputs(self, positions: list[int]) -> None:
        if positions:
            self._instances.clear()
            self._constants = [at for at in self._constants if at not in positions]

    def _retire(self, key: tuple[int, ...]) -> None:
        if instance := self._instances.pop(key, None):
            self._retired = dict(zip(self._constants, instance.snapshot.fingerprints))

    def _compile(self, args: Sequence[torch.Tensor]) -> _Instance:
        constants = {self._names[at]: args[at] for at in self._constants}
        with shielded(), collecting_seldom():
            function = attrs.evolve(import_torch(self._program, constants=constants), nesting=None)
            program = compile_module(Module({"main": function}), target_named(target_of(self._device), None))
        vm = VirtualMachine(Executable(program), threads=torch.get_num_threads(), device=self._device)
        if torch.backends.openmp.is_available():
            vm = on_openmp(vm, ctypes.CDLL(torch._C.__file__))
        feeds = [(name, at, self._argument_passers[at]) for at, name in self._names.items() if name not in constants]
        weights = list(constants.values())
        key = tuple(map(_address, weights))
        storages = [weakref.ref(weight.untyped_storage(), lambda _: self._retire(key)) for weight in weights]
        self._instances[key] = instance = _Instance(vm, feeds, Snapshot(weights), storages)
        return instance


def _is_weight(source: torch.fx.Node) -> bool:
    """Whether it is a parameter or a buffer of a fixed shape."""
    is_static = source.op == "get_attr" or source.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    example = source.meta["example_value"]
    return bool(is_static or isinstance(example, torch.nn.Parameter)) and all(type(n) is int for n in example.shape)
