"""A program's kernels. Launches that differ only in their arguments share one."""

import itertools
from collections.abc import Iterator

from dynvm.bytecode.program import Kernel
from dynvm.compiler.launch_nodes import Group, LibraryProduct, spans_of
from dynvm.compiler.lowering.launches import Buffer, LaunchSpec, launch_of
from dynvm.compiler.lowering.workers import Workers
from dynvm.compiler.target import Target
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Fused, Node
from dynvm.ir.sizes import Shape


def is_library_product(node: Node) -> bool:
    return isinstance(node.op, Fused) and isinstance(node.blocks[0].nodes[-1].op, LibraryProduct)


def _launches(block: Block) -> Iterator[Node]:
    for node in block.nodes:
        if not isinstance(node.op, Fused | Group):
            for inner in node.blocks:
                yield from _launches(inner)
        elif not is_library_product(node):
            yield node


class KernelTable:
    """All are compiled before any bytecode is written, since a launch on a GPU needs sizes that only that tells."""

    def __init__(self, bodies: list[Block], target: Target, workers: Workers) -> None:
        self.target = target
        self._launches = {node: launch_of(node) for body in bodies for node in _launches(body)}
        self._numbers: dict[LaunchSpec, int] = {}
        for launch in self._launches.values():
            self._numbers.setdefault(launch.spec, len(self._numbers))
        self._compiled = workers.compile_all(list(self._numbers))
        self.kernels: tuple[Kernel, ...] = tuple(kernel for kernel, _ in self._compiled)

    def arguments(self, node: Node) -> tuple[int, tuple[Buffer, ...], Shape]:
        """The number of the kernel for `node`, and the buffers and sizes to pass it."""
        spec, calls, buffers, passed = self._launches[node]
        kernel, blocks = self._compiled[number := self._numbers[spec]]
        if not kernel.threads:
            return number, buffers, passed
        grids = [spans_of(call.counts).most(sizes.substitute(blocks, call.meanings)) for call in calls]
        if len(grids) == 1:
            return number, buffers, (*passed, *grids)
        ends = list(itertools.accumulate(sizes.maximum(grid, 0) for grid in grids))
        return number, buffers, (*passed, *ends, ends[-1])
