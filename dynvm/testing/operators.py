"""`check_operator`, which holds the several readings of a custom operator against one another."""

import importlib.util
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dynvm import api
from dynvm.api.functions import function
from dynvm.errors import DataError, DeviceError, DynvmError, InputError, ShapeError
from dynvm.frontend.python.dtypes import ArraySpec
from dynvm.frontend.python.functions import Function
from dynvm.ops.custom.definitions import Definition, definition_of
from dynvm.ops.custom.plain import run_plain
from dynvm.testing import costs
from dynvm.testing.comparing import difference, outline
from dynvm.testing.limits import Limit
from dynvm.testing.searching import Fault, admit_budget, search
from dynvm.testing.strategies import Feed, Space
from dynvm.vm.cuda.loading import open_gpu
from dynvm.vm.devices import target_of
from dynvm.vm.machine import VirtualMachine


def check_operator(
    operator: object,
    *types: ArraySpec | np.ndarray | None,
    reference: Callable[..., object] | None = None,
    devices: Sequence[str] | None = None,
    inputs: Mapping[str, object] | None = None,
    sizes: Mapping[str, Limit] | None = None,
    values: Mapping[str, Limit] | None = None,
    seconds: float = 20,
    examples: int = 100,
    seed: int = 0,
    tolerance: float = 1e-4,
) -> None:
    """Raise a `Fault` unless a custom operator's shape function, its plain Python and its compiled code all agree.

    `types` has an annotation such as `dv.float32["n", 3]` for each input, or a constant array, or None. `reference` is
    the same function in NumPy. `devices` defaults to the CPU and, with the `cuda` extra, a GPU or else the emulator.
    """
    admit_budget(seconds, examples, seed, tolerance)
    if (definition := definition_of(type(operator))) is None:
        raise InputError(
            f"expected an instance of a @dv.operator class, not {outline(operator)}\n  hint: as in Shrink()"
        )
    definition.admit(len(types))
    if wrong := [kind for kind in types if not isinstance(kind, ArraySpec | np.ndarray | None)]:
        raise InputError(f"an input's type cannot be {wrong[0]!r}\n  hint: write dv.float32['n', 3] or the like")
    if isinstance(devices, str):
        raise InputError(f"devices must be a list of names, not {devices!r}")
    targets = {device: target_of(device) for device in (_devices() if devices is None else devices)}
    named = dict(zip(_input_names(definition, len(types)), types))

    def arguments(feed: Mapping[str, object]) -> list[object]:
        return [feed.get(name, kind) for name, kind in named.items()]

    model = _model(operator, named, arguments)
    space = Space(api.compile(model), inputs, sizes, values, budget=costs.PLAIN)
    machines = {"the code on cpu": space.vm}
    for device, target in targets.items():
        if device != "cpu":
            machines[f"the code on {device}"] = VirtualMachine(api.compile(model, target), device=device)
    accepted, refusals = list[bool](), list[str]()

    def test(feed: Feed) -> None:
        def fault(problem: str) -> Fault:
            return Fault(f"{definition.name}: {problem}", feed)

        try:
            with np.errstate(all="ignore"):
                plain, again = (_listed(run_plain(operator, *arguments(feed), fill=fill)) for fill in (0, 1))
        except (AssertionError, ShapeError) as refusal:
            plain = None
            refusals.append(str(refusal))
        except (IndexError, DataError) as error:
            raise fault(f"an index or count does not fit the sizes of the inputs or of `shape`: {error}") from error
        except (ArithmeticError, ValueError) as error:
            raise fault(f"plain Python raises {type(error).__name__}: {error}") from error
        if plain is not None:
            accepted.append(True)
            if text := _differ(plain, again, 0):
                raise fault(
                    f"`shape` gives an output that the kernel does not fill: {text.partition(' is ')[0]} is not written"
                )
            if reference and (text := _differ(plain, _expected(reference(*arguments(feed)), plain), tolerance)):
                raise fault(f"plain Python and the reference differ: {text}")
        for title, vm in machines.items():
            try:
                compiled = vm.run(feed)
            except (ShapeError, DataError, DeviceError) as error:
                if plain is not None:
                    raise fault(f"{title} refuses what plain Python runs: {error}") from None
                return
            if plain is None:
                raise fault(f"{title} runs what plain Python refuses: {refusals[-1]}")
            if [x.shape for x in compiled] != [x.shape for x in plain]:
                raise fault(f"`shape` differs on symbols and on arrays: {_differ(compiled, plain, tolerance)}")
            if text := _differ(compiled, plain, tolerance):
                raise fault(f"{title} and plain Python differ: {text}")

    if found := search(space.strategy(), test, seconds, examples, seed):
        raise found
    for feed in space.smallest(9):
        test(feed)
    if not accepted:
        raise InputError(f"{definition.name} refused every input: {refusals[0]}\n  hint: pin or bound its inputs")


def _input_names(definition: Definition, count: int) -> list[str]:
    script: Any = definition.shape or definition.kernel
    params = list(script.signature.parameters.values())[1:]
    plain = [param.name for param in params if param.kind != param.VAR_POSITIONAL]
    return [*plain, *(f"{params[-1].name}_{at}" for at in range(count - len(plain)))][:count]


def _model(
    operator: Any, types: Mapping[str, object], arguments: Callable[[Mapping[str, object]], list[object]]
) -> Function:
    def model(**given: object) -> object:
        return operator(*arguments(given))

    kind = inspect.Parameter.KEYWORD_ONLY
    params = [inspect.Parameter(name, kind, annotation=t) for name, t in types.items() if isinstance(t, ArraySpec)]
    model.__signature__ = inspect.Signature(params)  # type: ignore[attr-defined]
    return function(model)


def _devices() -> list[str]:
    if importlib.util.find_spec("numba") is None or importlib.util.find_spec("numba_cuda") is None:
        return ["cpu"]
    try:
        open_gpu("cuda")
    except DynvmError:
        return ["cpu", "cuda-emulated"]
    return ["cpu", "cuda"]


def _listed(result: object) -> list[np.ndarray]:
    return [np.asarray(x) for x in (result if isinstance(result, tuple) else [result])]


def _expected(result: object, plain: list[np.ndarray]) -> list[np.ndarray]:
    """NumPy widens freely, so only a reference's kind of dtype counts."""
    found = _listed(result)
    alike = [
        x.astype(like.dtype) if x.dtype.kind == like.dtype.kind == "f" or not x.size else x
        for x, like in zip(found, plain)
    ]
    return alike + found[len(plain) :]


def _differ(ours: list[np.ndarray], theirs: list[np.ndarray], tolerance: float) -> str:
    if len(ours) == len(theirs) == 1:
        return difference(ours[0], theirs[0], tolerance)
    return difference(ours, theirs, tolerance).replace("in item", "in output", 1)
