"""The targets by name. A GPU's is imported, with all its tuned kernels, only when it is asked for."""

from collections.abc import Callable

from dynvm.compiler.target import Target
from dynvm.cpu import detection
from dynvm.errors import InputError, UnsupportedError
from dynvm.targets.cpu.target import CpuTarget


def _cuda() -> Target:
    from dynvm.targets.cuda.target import CudaTarget

    return CudaTarget()


def _opencl() -> Target:
    from dynvm.targets.opencl.target import OpenCLTarget

    return OpenCLTarget()


_TARGETS: dict[str, Callable[[], Target]] = {"cpu": CpuTarget, "cuda": _cuda, "opencl": _opencl}


def target_named(name: object, cpu: str | None = None) -> Target:
    """The target that `dynvm.compile` was asked for. `cpu` names a family of processors other than this one's."""
    if cpu is not None:
        if name != CpuTarget.name:
            raise InputError(f"`cpu` is for the target 'cpu', not {name!r}")
        return CpuTarget(detection.named(cpu))
    if not isinstance(name, str) or name not in _TARGETS:
        known = ", ".join(map(repr, _TARGETS))
        raise UnsupportedError(f"the target {name!r} is not available\n  hint: the targets are {known}")
    return _TARGETS[name]()
