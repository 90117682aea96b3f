"""Tells the launches of a run apart, and estimates the work of each from its sizes."""

from typing import NamedTuple, TypeAlias

from dynvm.bytecode import opcodes
from dynvm.bytecode.opcodes import Instruction
from dynvm.bytecode.program import Program
from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType
from dynvm.ir.size_text import parse_size
from dynvm.vm.observing import Event


class LaunchWork(NamedTuple):
    title: str
    shapes: str
    flops: int
    bytes: int


class KernelLaunch(NamedTuple):
    """One of the program's kernels, at one set of sizes."""

    kernel: int
    sizes: tuple[int, ...]

    def work(self, program: Program) -> LaunchWork:
        """A group's members are all taken to be like the first."""
        kernel = program.kernels[self.kernel]
        names = {f"n{position}": size for position, size in enumerate(self.sizes)}
        shapes = ["x".join(str(parse_size(size, names)) for size in shape) or "1" for shape in kernel.work.shapes]
        inputs = len(shapes) - kernel.work.outputs
        return LaunchWork(
            title=kernel.title if kernel.members == 1 else f"{kernel.members} of {kernel.title}",
            shapes=f"{', '.join(shapes[:inputs])} -> {', '.join(shapes[inputs:])}".lstrip(),
            flops=kernel.members * int(parse_size(kernel.work.flops, names)),
            bytes=kernel.members * int(parse_size(kernel.work.bytes, names)),
        )


class LibraryCall(NamedTuple):
    """A stack of products that cuBLAS computes."""

    dtype: DType
    matrices: int
    rows: int
    columns: int
    depth: int

    def work(self, program: Program) -> LaunchWork:
        dtype, matrices, rows, columns, depth = self
        stack = f"{matrices}x" if matrices > 1 else ""
        shapes = f"{stack}{rows}x{depth}, {stack}{depth}x{columns} -> {stack}{rows}x{columns}"
        read = (rows + columns) * depth * dtype.itemsize
        written = rows * columns * dtype.wide.itemsize
        return LaunchWork("cuBLAS", shapes, 2 * matrices * rows * columns * depth, matrices * (read + written))


Launch: TypeAlias = KernelLaunch | LibraryCall


def launch_of(instruction: Instruction, event: Event) -> Launch | None:
    """What the instruction launched on this occasion, if it computes at all."""
    if instruction.opcode is opcodes.MATMUL:
        # The first three integers place the operands and the result.
        return LibraryCall(dtypes.BY_CODE[instruction.operands[1]], *event.ints[3:])
    if instruction.opcode is opcodes.INVOKE:
        # Each buffer is a pair of a storage and an offset, and the sizes follow the offsets.
        kernel, buffers, _ = instruction.operands
        return KernelLaunch(kernel, tuple(event.ints[len(buffers) // 2 :]))
    return None
