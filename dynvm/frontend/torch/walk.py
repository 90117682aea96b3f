"""Walks an FX graph, converting each node and holding its result to what PyTorch declares for it.

Sizes are inferred afresh by the operators' own rules. PyTorch's are right only where every symbol is at least 2.
"""

import functools
import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from dynvm.errors import ModelError, ShapeError, UnsupportedError, located
from dynvm.frontend.torch import converters  # noqa: F401 (it registers them)
from dynvm.frontend.torch.effects import functional_target, live_nodes
from dynvm.frontend.torch.origins import origin_of
from dynvm.frontend.torch.registry import Built, bind, converter_for
from dynvm.frontend.torch.scalars import Operand, as_tensor, item
from dynvm.frontend.torch.tensors import Weights, dtype_of
from dynvm.ops.builder import Tensor, current
from dynvm.ops.operands import shaped

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


def build_graph(module: torch.fx.GraphModule, weights: Weights, inputs: Sequence[Built]) -> list[Operand]:
    """The outputs, given one input for each placeholder. Nodes go to the active builder."""
    builder = current()
    outer_origin = builder.origin
    values: dict[Node, Built] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    *nodes, output = live_nodes(module.graph)
    for node in nodes:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(module)
            is_graph = isinstance(held, torch.fx.GraphModule)
            values[node] = (
                functools.partial(build_graph, held, weights) if is_graph else builder.constant(weights.array(held))
            )
            continue
        is_selection = node.op == "placeholder" or node.target is operator.getitem
        origin = origin_of(node.args[0] if node.target is operator.getitem else node)
        try:
            with builder.active(origin):
                value = values[node] if node.op == "placeholder" else _convert(node, values)
                values[node] = value = _as_declared(value, node.meta.get("val"))
        except (ModelError, ShapeError, UnsupportedError) as error:
            raise type(error)(located(str(error), origin)) from None
        if isinstance(value, Tensor) and builder.halves and not is_selection:
            builder.halves.declare(origin, value.dtype)
    builder.origin = outer_origin
    return list(torch.fx.map_arg(pytree.tree_leaves(output.args[0]), values.__getitem__))


def _convert(node: Node, values: dict[Node, Built]) -> Built:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]
    target = functional_target(node)
    converter = converter_for(target)
    assert converter is not None
    if isinstance(target, torch._ops.OpOverload):
        if any(isinstance(each, complex) for each in (*args, *kwargs.values())):
            raise UnsupportedError("complex numbers are not supported")
        args, kwargs = bind(target._schema, args, kwargs)
    context: dict[str, object] = {}
    if "result" in converter.context:
        context["result"] = dtype_of(pytree.tree_leaves(node.meta["val"])[0])
    if "node" in converter.context:
        context["node"] = node
    value = converter.function(*args, **kwargs, **context)
    if target is node.target:
        return value
    written = args[0]
    return shaped(as_tensor(cast(Tensor, value), written.dtype), "what is written in place", *written.shape)


def _as_declared(value: Built, declared: object) -> Built:
    """Numbers cross control flow as tensors, and become numbers again here."""
    if not isinstance(value, Tensor):
        return value
    if isinstance(declared, _NUMBERS):
        return item(value)
    if isinstance(declared, torch.Tensor):
        dtype = dtype_of(declared)
        if value.dtype is not dtype or value.ndim != declared.ndim:
            raise UnsupportedError(
                f"the result is {value.dtype}{list(value.shape)}, but PyTorch declares {dtype}{list(declared.shape)}"
            )
    return value
