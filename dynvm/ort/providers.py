"""ONNX Runtime's execution providers, as dynvm's devices."""

import importlib.util
from collections.abc import Mapping, Sequence

from dynvm.errors import DeviceError, InputError, UnsupportedError
from dynvm.gpu.cuda.driver import libcuda
from dynvm.vm.cuda.loading import open_gpu

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
DEVICES = {CUDA: "cuda", CPU: "cpu"}


def get_all_providers() -> list[str]:
    """The providers that dynvm has: CUDA's and the CPU's."""
    return list(DEVICES)


def get_available_providers() -> list[str]:
    """The CPU's provider, after CUDA's if an NVIDIA driver and dynvm's cuda extra are installed."""
    try:
        libcuda()  # not started, which would take GPU memory and spoil a later fork
    except DeviceError:
        return [CPU]
    return [CUDA, CPU] if importlib.util.find_spec("numba_cuda") else [CPU]


def get_device() -> str:
    """Either "GPU", if CUDA's provider is available, or "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def requested(providers: object, provider_options: object) -> dict[str, Mapping[str, object]]:
    """The options of each provider that is asked for, the most wanted first."""
    if providers is None:
        return {}
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InputError(f"providers must be a list, not {providers!r}")
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise InputError("provider_options must be a list with a dict for each of the providers")
        providers = zip(providers, provider_options)
    found: dict[str, Mapping[str, object]] = {}
    for provider in providers:
        match provider:
            case str(name):
                found.setdefault(name, {})
            case (str(name), Mapping() as options):
                found.setdefault(name, options)
            case _:
                raise InputError(f"a provider must be a name, or a name and a dict of options, not {provider!r}")
    return found


def open_device(provider: str, options: Mapping[str, object]) -> str:
    """The provider's device. One that cannot work is refused here, before a model is compiled for it."""
    if provider not in DEVICES:
        raise UnsupportedError(f"dynvm has only {' and '.join(DEVICES)}")
    if provider == CUDA:
        if not (chosen := str(options.get("device_id", 0))).isdecimal():
            raise UnsupportedError(f"the device_id must be the number of a GPU, not {chosen!r}")
        open_gpu(device := f"{DEVICES[CUDA]}:{int(chosen)}")
        return device
    return DEVICES[provider]
