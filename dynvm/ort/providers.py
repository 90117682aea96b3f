"""ONNX Runtime's execution providers, as dynvm's devices."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dynvm.bytecode.executable import Executable, program_of
from dynvm.errors import DeviceError, InputError, UnsupportedError
from dynvm.ir.frozen import Frozen
from dynvm.ort.entries import need_supported_cuda_option
from dynvm.ort.errors import restating

if TYPE_CHECKING:
    from dynvm.gpu.cuda.driver import Driver

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
DEVICES = {CUDA: "cuda", CPU: "cpu"}

_Options = Mapping[str, object]
Providers = Sequence[str | tuple[str, _Options]] | None
ProviderOptions = Sequence[_Options] | None


class Provider(Frozen):
    """One that is ready to run models."""

    name: str
    device: str
    options: Mapping[str, str]
    driver: Driver | None = None
    memory_limit: int | None = None
    user_stream: int = 0  # whose work a run waits for


def get_all_providers() -> list[str]:
    """The providers that dynvm has: CUDA's and the CPU's."""
    return list(DEVICES)


def get_available_providers() -> list[str]:
    """The CPU's provider, after CUDA's if an NVIDIA driver and dynvm's cuda extra are installed."""
    from dynvm.gpu.cuda.driver import libcuda

    try:
        libcuda()  # not started, which would take GPU memory and spoil a later fork
    except DeviceError:
        return [CPU]
    return [CUDA, CPU] if importlib.util.find_spec("numba_cuda") else [CPU]


def get_device() -> str:
    """Either "GPU", if CUDA's provider is available, or "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


@restating(ValueError)
def requested(providers: object, provider_options: object) -> dict[str, dict[str, str]]:
    """The options of each provider that is asked for, the most wanted first. One provider needs no list round it."""
    match providers:
        case None:
            return {}
        case str() | (str(), Mapping()):
            providers = [providers]
    if not isinstance(providers, Sequence):
        raise InputError(f"providers must be a list, not {providers!r}")
    if provider_options:
        each = [provider_options] if isinstance(provider_options, Mapping) else provider_options
        if not isinstance(each, Sequence) or len(each) != len(providers):
            raise InputError("provider_options must be a list with a dict for each of the providers")
        providers = zip(providers, each)
    found: dict[str, dict[str, str]] = {}
    for provider in providers:
        match provider:
            case str(name):
                found.setdefault(name, {})
            case (str(name), Mapping() as options):
                found.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise InputError(f"a provider must be a name, or a name and a dict of options, not {provider!r}")
    return found


def open_provider(name: str, options: Mapping[str, str]) -> Provider:
    """One that cannot work is refused here, before a model is compiled for it."""
    if name not in DEVICES:
        raise UnsupportedError(f"dynvm has only {' and '.join(DEVICES)}")
    if name == CPU:
        return Provider(CPU, DEVICES[CPU], {})
    for key, value in options.items():
        need_supported_cuda_option(key, value)
    ordinal = _number(options, "device_id")
    return Provider(
        CUDA,
        f"{DEVICES[CUDA]}:{ordinal}",
        {**options, "device_id": str(ordinal)},
        gpu_driver(ordinal),
        memory_limit=_number(options, "gpu_mem_limit") or None,
        user_stream=_number(options, "user_compute_stream"),
    )


def need_deterministic(executable: Executable) -> None:
    """Only a GPU's scatter that combines its updates, by atomic operations, depends on the order of threads."""
    if any("apply_updates" in kernel.title and "atomic" in kernel.loops for kernel in program_of(executable).kernels):
        raise UnsupportedError("use_deterministic_compute is set, but a scatter would combine its updates in any order")


def gpu_driver(device_id: object) -> Driver:
    from dynvm.vm.cuda.loading import open_gpu

    return open_gpu(f"{DEVICES[CUDA]}:{_number({'device_id': str(device_id)}, 'device_id')}").driver


def _number(options: Mapping[str, str], key: str) -> int:
    if not (text := options.get(key, "0")).isdecimal():
        raise UnsupportedError(f"the {key} must be a whole number, not {text!r}")
    return int(text)
