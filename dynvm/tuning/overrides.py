"""Which operators have a tuned version on the CPU."""

from collections.abc import Callable

from dynvm.cpu.target import Target
from dynvm.ir.graph import Node
from dynvm.ops.convolution import Conv
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.ops.matmul import MatMul
from dynvm.ops.reductions import Reduce
from dynvm.tuning.convolution import tune_conv
from dynvm.tuning.integer_matmul import tune_byte_matmul
from dynvm.tuning.matmul import tune_matmul
from dynvm.tuning.reductions import tune_reduce

# Each takes a node and which of its inputs are constant, and gives nodes that define the same outputs.
CPU: dict[type, Callable[[Node, list[bool], Target], list[Node]]] = {
    MatMul: tune_matmul,
    ByteMatMul: tune_byte_matmul,
    Conv: tune_conv,
    Reduce: tune_reduce,
}
