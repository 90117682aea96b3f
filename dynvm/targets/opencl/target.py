"""OpenCL as a target. A kernel is saved as source, which the device's driver compiles."""

import attrs

from dynvm.gpu.machines import OPENCL_GPU, Gpu
from dynvm.gpu.opencl.source import opencl_source
from dynvm.gpu.writer import Source
from dynvm.ir import loops
from dynvm.targets.gpu.target import GpuTarget


@attrs.frozen
class OpenCLTarget(GpuTarget):
    machine: Gpu = OPENCL_GPU

    name = "opencl"

    def identity(self) -> tuple[str, str, str]:
        return "", "OpenCL 1.2", ""

    def write_source(self, procedure: loops.Procedure) -> Source:
        return opencl_source(procedure)
