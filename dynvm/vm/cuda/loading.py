"""Opens a CUDA GPU, and puts a program's kernels and weights on it."""

import contextlib
import ctypes
import functools
import itertools
import re
from typing import TYPE_CHECKING

import numpy as np

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import Program
from dynvm.errors import DeviceError, DynvmError
from dynvm.gpu.cuda import blas, copying
from dynvm.gpu.cuda.capabilities import specialised
from dynvm.gpu.cuda.driver import FUNCTIONS, Driver, libcuda
from dynvm.ir.structs import ctype, layout
from dynvm.vm.cuda.state import Cuda
from dynvm.vm.dlpack import EXCHANGE_LABEL, EXCHANGE_NAME, NEGATION_NAME
from dynvm.vm.runtime import runtime
from dynvm.vm.state import LoadedKernel

if TYPE_CHECKING:
    from dynvm.gpu.emulator.driver import EmulatedDriver

_STREAM_NAME = "stream"  # the attribute of `OnDevice`
_serials = itertools.count(1)  # The driver reuses a function's handle once its module is unloaded.


@functools.cache
def emulator() -> "EmulatedDriver":
    from dynvm.gpu.emulator.driver import EmulatedDriver

    return EmulatedDriver()


class OpenedGpu:
    """One GPU with its native device. Both last as long as the process."""

    def __init__(self, is_emulated: bool, ordinal: int) -> None:
        self.emulator = emulator() if is_emulated else None
        self.driver = driver = Driver(self.emulator.address if self.emulator else libcuda(), ordinal)
        module = driver.get("cuModuleLoadData", copying.PTX)
        function = driver.get("cuModuleGetFunction", module, copying.SYMBOL)
        self._copier = ctype(LoadedKernel)(function, copying.THREADS, serial=next(_serials))
        self._table = ctype(Cuda)(
            context=driver.context,
            ordinal=ordinal,
            copier=ctypes.addressof(self._copier),
            stream_name=id(_STREAM_NAME),
            exchange_name=id(EXCHANGE_NAME),
            negation_name=id(NEGATION_NAME),
            exchange_label=ctypes.cast(ctypes.c_char_p(EXCHANGE_LABEL), ctypes.c_void_p).value,
            **{name: driver.address(name) for name in layout(Cuda) if name in FUNCTIONS},
        )
        self.device = runtime().open_device("cuda", self._table, self)

    def load(self, program: Program, held: contextlib.ExitStack) -> tuple[list[ctypes.Structure], int]:
        """A `LoadedKernel` for each kernel, and the address of the weights. Closing `held` unloads them."""
        driver, launches = self.driver, []
        self._check(program)
        for kernel in program.kernels:
            module = driver.get("cuModuleLoadData", specialised(kernel.machine_code, driver.capability))
            held.callback(self._let_go, "cuModuleUnload", module)
            function = driver.get("cuModuleGetFunction", module, kernel.symbol.encode())
            counts = kernel.threads, kernel.buffers, kernel.sizes
            launches.append(ctype(LoadedKernel)(function, *counts, bool(kernel.messages), next(_serials)))
        data = np.frombuffer(program.weights, np.uint8)
        weights = driver.get("cuMemAlloc_v2", max(data.size, 1))
        # This comes first on closing, and waits for the kernels that are still running.
        held.callback(self._let_go, "cuMemFree_v2", weights)
        if data.size:
            driver.call("cuMemcpyHtoD_v2", weights, data.ctypes.data, data.size)
            driver.call("cuStreamSynchronize", None)  # The copy may end later, and other streams do not wait for it.
        return launches, weights

    def _check(self, program: Program) -> None:
        needed = divmod(int(program.machine[1].removeprefix("sm_")), 10)
        if self.driver.capability < needed:
            found, least = (".".join(map(str, capability)) for capability in (self.driver.capability, needed))
            problem = f"the GPU has compute capability {found}, but {least} is needed"
            raise DeviceError(f"{problem}\n  hint: compile for 'cpu'")
        for kernel in program.kernels:
            if version := re.search(rb"^\.version (\d+)\.(\d+)", kernel.machine_code, re.MULTILINE):
                self.driver.require_ptx(int(version[1]), int(version[2]))

    def _let_go(self, name: str, handle: int) -> None:
        with contextlib.suppress(DynvmError):  # a GPU that has failed refuses everything
            self.driver.call(name, handle)

    def offers_blas(self, program: Program) -> bool:
        """Whether the program's large products go to cuBLAS. That is large, so it is loaded only if there are any."""
        instructions = opcodes.decode(program.bytecode.code).values()
        if not blas.is_wanted() or all(each.opcode is not opcodes.MATMUL for each in instructions):
            return False
        address = self.emulator.address if self.emulator else blas.libcublas()
        if address is None:
            return False
        for name in blas.FUNCTIONS:
            setattr(self._table, name, address(name))
        return True

    def error(self, result: int, doing: str) -> DynvmError:
        return blas.error(result, doing) if result >= blas.ERRORS else self.driver.error(result, doing)


@functools.cache
def _open(is_emulated: bool, ordinal: int) -> OpenedGpu:
    return OpenedGpu(is_emulated, ordinal)


def open_gpu(device: str) -> OpenedGpu:
    """`device` is "cuda" or "cuda-emulated", perhaps with a colon and the number of a GPU."""
    kind, _, number = device.partition(":")
    return _open(kind == "cuda-emulated", int(number or 0))
