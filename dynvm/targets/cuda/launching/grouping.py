"""Runs independent nodes that have one kernel as one grouped launch, such as the same step of a layer's experts.

A node is only ever moved up, to join an earlier one, and never past a check, a read or control flow.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

import attrs

from dynvm.compiler.emitting.storage import updated_input
from dynvm.compiler.launch_nodes import Counted, Group
from dynvm.compiler.lowering.launches import specify
from dynvm.compiler.passes.fusion import view_offset
from dynvm.gpu.machines import MOST_CUDA_PARAMETERS
from dynvm.ir.graph import Block, Constant, Function, Fused, Node, Value, all_nodes
from dynvm.ops.primitive import LoweredOp

_MOST_MEMBERS = 16  # An estimate: each thread picks its member's arguments from among them all, which takes time.
_MOST_ARGUMENTS = MOST_CUDA_PARAMETERS - 112  # The rest is a margin, since the members' are counted only roughly.
_MOST_CANDIDATES = 64  # that are looked at for one group, which keeps the pass linear


def group_launches(function: Function) -> Function:
    weights = {node.outputs[0] for node in all_nodes(function.body) if isinstance(node.op, Constant)}
    return attrs.evolve(function, body=_grouped_block(function.body, weights))


def _grouped_block(block: Block, weights: set[Value]) -> Block:
    nodes: list[Node] = []
    region: list[Node] = []
    for node in block.nodes:
        if isinstance(node.op, Fused | Constant) or view_offset(node) is not None:
            region.append(node)
        else:
            blocks = tuple(_grouped_block(inner, weights) for inner in node.blocks)
            nodes += [*_Region(region, weights).scheduled(), attrs.evolve(node, blocks=blocks)]
            region = []
    return attrs.evolve(block, nodes=(*nodes, *_Region(region, weights).scheduled()))


class _Region:
    """Kernels, views and constants, which may run in any order that their values allow."""

    def __init__(self, nodes: list[Node], weights: set[Value]) -> None:
        self.nodes = nodes
        self.waiting = {output: node for node in nodes for output in node.outputs}  # the values still to be computed
        self.same_kernel: dict[Node, list[Node]] = {}  # for each kernel, those that are still to run of the same kind
        by_kernel: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in nodes:
            # A kernel of weights alone could run at any time, and would hold its result from then on.
            if isinstance(node.op, Fused) and not weights.issuperset(node.inputs) and _may_join(node):
                # Kernels that differ only in their constants are the same once those are inputs.
                *_, general = _with_inputs_for(node, _inline_constants(node))
                self.same_kernel[node] = by_kernel[specify(general).spec]
                self.same_kernel[node].append(node)

    def scheduled(self) -> Iterator[Node]:
        """The nodes in their order, except that each kernel is joined by the later ones like it that are ready."""
        for node in self.nodes:
            if node.outputs[0] not in self.waiting:
                continue
            members = self._members(node) if node in self.same_kernel else [node]
            for member in members:
                for value in member.inputs:
                    yield from self._free_nodes(value)
            yield from _group(members) if len(members) > 1 else members
            for member in members:
                for output in member.outputs:
                    del self.waiting[output]

    def _members(self, first: Node) -> list[Node]:
        candidates = self.same_kernel[first]
        call = specify(first)
        # Each member also passes its number of blocks.
        arguments = len(call.buffers) + len(call.sizes) + len(_inline_constants(first)) + 1
        most = min(_MOST_MEMBERS, _MOST_ARGUMENTS // arguments)
        ready = [node for node in candidates[:_MOST_CANDIDATES] if all(map(self._is_ready, node.inputs))]
        members = ready[: max(most, 1)]
        for member in members:
            candidates.remove(member)
        return members

    def _is_ready(self, value: Value) -> bool:
        """Whether no kernel that is still to run comes before `value`. Views and constants can be had at any time."""
        while (node := self.waiting.get(value)) and not isinstance(node.op, Fused | Constant):
            value = node.inputs[0]
        return node is None or isinstance(node.op, Constant)

    def _free_nodes(self, value: Value) -> list[Node]:
        """The views and the constant that give a value which is ready, unless they are scheduled already."""
        found = []
        while node := self.waiting.pop(value, None):
            found.append(node)
            value = node.inputs[0] if node.inputs else value
        return found[::-1]


def _may_join(node: Node) -> bool:
    """The host copies an updated input before the launch, and a user's kernel asks about its own launch's checks."""
    return updated_input(node) is None and not any(isinstance(step.op, LoweredOp) for step in node.blocks[0].nodes)


def _inline_constants(node: Node) -> list[int]:
    """Where the kernel's block has a constant that would be written into its code."""
    return [position for position, step in enumerate(node.blocks[0].nodes) if isinstance(step.op, Constant)]


def _with_inputs_for(node: Node, positions: list[int]) -> list[Node]:
    """The constants at these positions in the kernel's block, and then the kernel with them as inputs."""
    (block,) = node.blocks
    op = node.op
    steps = [block.nodes[position] for position in positions]
    outside = [attrs.evolve(step, outputs=(Value(step.outputs[0].type),)) for step in steps]
    params = tuple(step.outputs[0] for step in steps)
    rest = tuple(step for step in block.nodes if step not in steps)
    if isinstance(op, Counted):
        op = Counted(op.counts, (0,) * len(steps) + op.offsets)
    inputs = (*(each.outputs[0] for each in outside), *node.inputs)
    inner = attrs.evolve(block, params=params + block.params, nodes=rest)
    return [*outside, attrs.evolve(node, op=op, inputs=inputs, blocks=(inner,))]


def _group(members: list[Node]) -> list[Node]:
    """The constants on which the members differ, such as an expert's number, and then the node for them all."""
    constants_of_each = [[member.blocks[0].nodes[at].op for at in _inline_constants(member)] for member in members]
    differs = [len(set(constants)) > 1 for constants in zip(*constants_of_each)]
    constants: list[Node] = []
    kernels: list[Node] = []
    for member in members:
        *own_constants, kernel = _with_inputs_for(member, list(itertools.compress(_inline_constants(member), differs)))
        constants += own_constants
        kernels.append(kernel)
    outputs = tuple(output for kernel in kernels for output in kernel.outputs)
    return [*constants, Node(Group(), (), outputs, (), (Block((), tuple(kernels), outputs),), members[0].origin)]
