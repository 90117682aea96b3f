"""A shape function that reads data runs where the data is, so that only the sizes go to the host."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import WARP, blocks, threads
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import Node
from dynvm.ops.primitive import operator
from dynvm.ops.sources import ScanShape
from dynvm.shape_funcs.scanning import store_shape


@operator
class ScanShapeAlone(ScanShape):
    """One thread does it. Among the built-in operators only a range of floats needs this, and reads three numbers."""

    @script
    def kernel(self, *tensors: KernelTensor) -> None:
        for _ in blocks(1):
            for thread in threads(WARP):
                if thread == 0:
                    store_shape(self.of.shape, tensors[:-1], tensors[-1])


def tune_scan_shape(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    return Replacement(node).finish(ScanShapeAlone(node.op.of, node.op.rank), *node.inputs)
