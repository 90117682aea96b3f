"""Conversions between float32 and the 16-bit floats, by the instructions that CUDA has for them."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import bfloat16, float16, float32
from dynvm.ir.graph import Node, TensorType
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.primitive import ElementAt, operator


@operator
class NativeDecode(Decode):
    @property
    def title(self) -> str:
        return "decode"

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: cuda.widen(x[index], self.source)


@operator
class NativeEncode(Encode):
    @property
    def title(self) -> str:
        return "encode"

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: cuda.narrow(x[index], self.to)


def tune_decode(node: Node[Decode], constant: list[bool], machine: Gpu) -> list[Node]:
    """A bfloat16 needs only a shift."""
    if node.op.source is float16:
        return Replacement(node).finish(NativeDecode(float16), *node.inputs)
    return [node]


def tune_encode(node: Node[Encode], constant: list[bool], machine: Gpu) -> list[Node]:
    if node.op in (Encode(float16), Encode(bfloat16)) and node.inputs[0].dtype is float32:
        return Replacement(node).finish(NativeEncode(node.op.to), *node.inputs)
    return [node]
