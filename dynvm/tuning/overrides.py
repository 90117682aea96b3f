"""Which operators have a tuned version on the CPU."""

from collections.abc import Callable

from dynvm.cpu.target import Target
from dynvm.ir.graph import Node
from dynvm.ops.matmul import MatMul
from dynvm.tuning.matmul import tune_matmul

# Each takes a node and which of its inputs are constant, and gives nodes that define the same outputs.
CPU: dict[type, Callable[[Node, list[bool], Target], list[Node]]] = {MatMul: tune_matmul}
