"""A program's kernels. Launches that differ only in their arguments share one."""

import itertools
from collections.abc import Iterator

import attrs

from dynvm.compiler.launch_nodes import Group, library_product_in, spans_of
from dynvm.compiler.lowering.caching import submit_uncached
from dynvm.compiler.lowering.kernel_specs import is_brief
from dynvm.compiler.lowering.launches import Buffer, LaunchSpec, plan_launch
from dynvm.compiler.target import Target
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Fused, Node
from dynvm.ir.sizes import Shape


def _launches(block: Block) -> Iterator[Node]:
    for node in block.nodes:
        if not isinstance(node.op, Fused | Group):
            for inner in node.blocks:
                yield from _launches(inner)
        elif not library_product_in(node):
            yield node


class KernelTable:
    """The workers start on them at once. A launch on a GPU waits for them, as only compiling tells its sizes."""

    def __init__(self, bodies: list[Block], target: Target, runs_once: bool = False) -> None:
        self.target = target
        self._launches = {node: plan_launch(node) for body in bodies for node in _launches(body)}
        self._numbers: dict[LaunchSpec, int] = {}
        for launch in self._launches.values():
            self._numbers.setdefault(launch.spec, len(self._numbers))
        specs = [attrs.evolve(spec, is_cold=runs_once and is_brief(spec.kernel)) for spec in self._numbers]
        self.pending = submit_uncached(specs, target)

    def arguments(self, node: Node) -> tuple[int, tuple[Buffer, ...], Shape]:
        """The number of the kernel for `node`, and the buffers and sizes to pass it."""
        launch = self._launches[node]
        number = self._numbers[launch.spec]
        if self.target.is_host:
            return number, launch.buffers, launch.sizes
        blocks = self.pending()[number].blocks
        # A GPU's kernel also takes its number of blocks. A group's takes where each member's blocks end, before that.
        grids = [spans_of(each.counts).most(sizes.substitute(blocks, each.meanings)) for each in launch.members]
        if len(grids) == 1:
            return number, launch.buffers, (*launch.sizes, *grids)
        ends = list(itertools.accumulate(sizes.maximum(grid, 0) for grid in grids))
        return number, launch.buffers, (*launch.sizes, *ends, ends[-1])
