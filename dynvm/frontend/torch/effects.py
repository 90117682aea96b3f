"""Which nodes matter, and which of them write in place.

Most writes are to a tensor that has just been made and has no other name, as in `y = linear(x); y.relu_()`. Such a node
means its functional twin. Any other write needs PyTorch's functionalisation.
"""

import functools
import operator

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node

from dynvm.frontend.torch.registry import argument

# A composite operator may give one of its inputs though its schema does not say so, as `dropout` does. These never do.
_FRESH_COMPOSITES = {
    *("linear", "matmul", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention", "softmax", "where"),
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
}


def live_nodes(graph: torch.fx.Graph) -> list[Node]:
    """In order, the nodes that reach an output, assert something or write to something."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or _has_effect(node) or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


def _has_effect(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return writes(node) or not node.target._schema.returns
    return isinstance(node.target, HigherOrderOperator)


def writes(node: Node) -> bool:
    """Normalisations update their running statistics, though their schemas do not say so."""
    if not isinstance(node.target, OpOverload):
        return False
    if node.target._schema.is_mutable:
        return True
    if node.target._opname not in ("batch_norm", "native_batch_norm", "instance_norm"):
        return False
    is_training = argument(node, "training") or argument(node, "use_input_stats")
    return bool(is_training) and argument(node, "running_mean") is not None


def functional_target(node: Node) -> object:
    """What a node computes, or None if it writes where others may see that."""
    if not writes(node):
        return node.target
    written = node.args[0] if node.args else None
    if not isinstance(written, Node) or not _is_fresh(written):
        return None
    others = (user for user in written.users if user is not node)
    if any(user > node or _may_alias(user) for user in others):
        return None
    return _functional_twin(node.target)


def _is_fresh(node: Node) -> bool:
    """Whether its value has storage of its own. After a write it has, since that write is looked at too."""
    if node.target is operator.getitem:
        source = node.args[0]
        is_only_name = sum(user.args[1] == node.args[1] for user in source.users) == 1
        return is_only_name and not _may_alias(source)
    return writes(node) or not _may_alias(node)


def _may_alias(node: Node) -> bool:
    """Whether a result may share its storage with an operand, or with anything outside the graph."""
    if not isinstance(target := node.target, OpOverload):
        return True
    returns = [each for each in target._schema.returns if "Tensor" in str(each.type)]
    if any(each.alias_info for each in returns) or "unsafe" in target._opname or target.namespace != "aten":
        return True
    is_composite = target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return bool(returns) and is_composite and target._opname not in _FRESH_COMPOSITES


@functools.cache
def _functional_twin(target: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`: the overload that has the same parameters and writes to none."""
    changes_shape = torch.Tag.inplace_view in target.tags and target._opname != "detach_"
    if target.namespace != "aten" or not target._opname.endswith("_") or changes_shape:
        return None
    if (packet := getattr(torch.ops.aten, target._opname[:-1], None)) is None:
        return None
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((each for each in overloads if _parameters(each) == _parameters(target)), None)


def _parameters(target: OpOverload) -> list[tuple[str, str]]:
    return [(parameter.name, str(parameter.type)) for parameter in target._schema.arguments]
