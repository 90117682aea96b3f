"""A program's kernels and weights, once they are on a device."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dynvm.errors import DynvmError
from dynvm.ir.frozen import Frozen

if TYPE_CHECKING:
    from dynvm.gpu.cuda.driver import Driver
    from dynvm.gpu.emulator.driver import EmulatedDriver


class Installed(Frozen, eq=False):
    """Addresses for the native machine, which are valid as long as this object lives."""

    device: int
    kernels: list[int]
    weights: int
    driver: "Driver | None" = None  # for arrays in a CUDA GPU's memory
    error: Callable[[int, str], DynvmError] | None = None  # explains a GPU's result
    kept: object = None  # whatever owns the memory at those addresses
    has_blas: bool = False
    emulator: "EmulatedDriver | None" = None  # if that stands in for the driver
