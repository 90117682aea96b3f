"""Plans the storage of one block: when each can be released, and which output takes over storage that is free.

A view shares the storage of the value that it views, its *owner*. A block releases only the storage that it owns.
"""

from collections import defaultdict

import attrs

from dynvm.compiler.launch_nodes import Group
from dynvm.compiler.passes.fusion import view_offset
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Constant, Fused, Node, Value, values_used
from dynvm.ops.primitive import Primitive


@attrs.frozen
class StoragePlan:
    reuses: dict[Value, Value]  # for an output, the owner whose storage it takes over
    releases: dict[Node | None, list[Value]]  # the owners that are done with after a node, or after the results


def updated_input(node: Node) -> Value | None:
    """The input of which a kernel's output must start as a copy."""
    (block,) = node.blocks
    last = block.nodes[-1]
    return node.inputs[block.params.index(last.inputs[0])] if last.op.updates_first else None


def plan_storage(block: Block, owned: tuple[Value, ...] = (), recycle: bool = True) -> StoragePlan:
    """`owned` are the parameters that are the block's to release. Without `recycle`, only updates take over storage."""
    owners = dict(zip(owned, owned))
    last_use: dict[Value, Node | None] = dict.fromkeys(owned)
    for node in block.nodes:
        last_use.update((owners[value], node) for value in values_used(node) if value in owners)
        if view_offset(node) is not None:
            owners.update((node.outputs[0], owners[value]) for value in node.inputs[:1] if value in owners)
        elif not isinstance(node.op, Constant):
            owners.update(zip(node.outputs, node.outputs))
            last_use.update(dict.fromkeys(node.outputs, node))
    last_use.update((owners[result], None) for result in block.results if result in owners)
    releases: defaultdict[Node | None, list[Value]] = defaultdict(list)
    for owner, user in last_use.items():
        releases[user].append(owner)

    # Storage is held over only until the next kernel, so that reuse never raises the peak.
    reuses: dict[Value, Value] = {}
    private: set[Value] = set()  # owners that a kernel made, which nothing outside the block refers to
    spare: list[Value] = []
    for node in block.nodes:
        if node.outputs and not isinstance(node.op, (Fused, Group, Primitive, Constant)):
            private.difference_update(owners.get(value) for value in values_used(node))  # its outputs may hold them
            spare = []
        elif isinstance(node.op, Fused | Group):
            source = updated_input(node) if isinstance(node.op, Fused) else None
            if (
                source in owners
                and (owner := owners[source]) in private
                and owner in releases[node]
                and _may_overwrite(node, owners)
            ):
                releases[node].remove(owner)
                reuses[node.outputs[0]] = owner
            for output in node.outputs:
                fits = (old for old in spare if old in private and old.nbytes == output.nbytes)
                if output not in reuses and (old := next(fits, None)):
                    spare.remove(old)
                    reuses[output] = old
            private.update(node.outputs)
            spare = releases[node] if recycle else []
    return StoragePlan(reuses, releases)


def _may_overwrite(node: Node, owners: dict[Value, Value]) -> bool:
    """Whether the updated input fills its storage, and the kernel reads that storage in no other way."""
    (block,), source = node.blocks, updated_input(node)
    assert source is not None
    param, owner = block.nodes[-1].inputs[0], owners[source]
    alone = sum(inner.inputs.count(param) for inner in block.nodes) == 1
    alone &= sum(owners.get(value) is owner for value in node.inputs) == 1
    return alone and sizes.equal(source.nbytes, owner.nbytes) == 1
