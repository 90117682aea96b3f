"""Splits Dynamo's graph into a core, which dynvm computes, and an epilogue, which computes nothing.

The VM's outputs share memory with nothing. But the code after a graph break may write through a view that the graph
returns, and must then change the tensor that it is a view of. So the epilogue takes such views again, in PyTorch. It
also leaves the gradient mode as the graph would.
"""

import operator
import re
from collections.abc import Callable, Sequence

import attrs
import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from dynvm.errors import UnsupportedError, located
from dynvm.frontend.torch.origins import origin_of
from dynvm.frontend.torch.registry import name_of

AUTOCAST_DEVICES = ("cpu", "cuda")
# The last argument of each has the values of its subgraphs' last parameters.
_CONTROL_FLOW = {f"higher_order.{name}" for name in ("cond", "while_loop", "scan", "map_impl")}
_GRADIENT_MODES = (
    torch._C._set_grad_enabled,
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)


@attrs.frozen
class Parts:
    """A call's arguments are those that Dynamo passes, and then the tensors that its graph holds."""

    sources: list[Node]  # Dynamo's node for each argument
    held: tuple[torch.Tensor, ...]
    core: GraphModule
    inputs: list[int]  # the positions of the arguments that the core takes
    results: list[Node]  # Dynamo's node for each of the core's results
    epilogue: Callable[..., Sequence[object]] | None  # It takes the arguments, and then those results.


def example_of(node: Node) -> object:
    """The fake tensor or symbolic number that Dynamo traced with."""
    return node.meta.get("example_value")


def split(module: GraphModule) -> Parts:
    for inner in _graph_modules(module):
        _inline_fixed_sizes(inner)
    graph = module.graph
    attributes = {node: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    held = {node: value for node, value in attributes.items() if isinstance(value, torch.Tensor)}
    sources = [*graph.find_nodes(op="placeholder"), *held]
    outputs = list(graph.output_node().args[0])
    _refuse_gradients([*outputs, *(node for node in sources if _has_new_history(node))])

    views = _shared_views(graph, sources, outputs)
    needed = [*outputs, *(operand for view in views for operand in view.all_input_nodes)]
    provided = {*views, *sources}
    results = [node for node in dict.fromkeys(needed) if node not in provided]
    core, inputs = _core(module, sources, results)
    modes = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    steps = [*views, *modes[-1:]]
    epilogue = _epilogue([*sources, *results], steps, outputs) if steps or results != outputs else None
    return Parts(sources, tuple(held.values()), core, inputs, results, epilogue)


def _graph_modules(module: GraphModule) -> list[GraphModule]:
    return [inner for inner in module.modules() if isinstance(inner, GraphModule)]


def _inline_fixed_sizes(module: GraphModule) -> None:
    """Dynamo passes sizes to the subgraphs of control flow. Export cannot, if a size has turned out to be fixed."""
    for node in module.graph.nodes:
        if node.op != "call_function" or name_of(node.target) not in _CONTROL_FLOW:
            continue
        operands = list(node.args[-1])
        subgraphs = [getattr(module, arg.target) for arg in node.args if isinstance(arg, Node) and arg.op == "get_attr"]
        for at in reversed(range(len(operands))):
            size = example_of(operands[at]) if isinstance(operands[at], Node) else None
            if isinstance(size, int) or (isinstance(size, torch.SymInt) and size.node.expr.is_number):
                for subgraph in subgraphs:
                    parameter = subgraph.graph.find_nodes(op="placeholder")[at - len(operands)]
                    _replace_by_number(parameter, int(size))
                    subgraph.recompile()
                del operands[at]
        node.update_arg(len(node.args) - 1, tuple(operands))


def _replace_by_number(node: Node, number: int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda x: number if x is node else x)
    node.graph.erase_node(node)


def _has_new_history(source: Node) -> bool:
    """Whether the graph has written to an argument in a way that autograd records."""
    example = example_of(source)
    return isinstance(example, torch.Tensor) and example._version > 0 and example.grad_fn is not None


def _refuse_gradients(nodes: list[Node]) -> None:
    for node in nodes:
        if getattr(example_of(node), "requires_grad", False):
            problem = "this result needs gradients, and dynvm computes none"
            hint = "call the module under torch.no_grad() or torch.inference_mode()"
            raise UnsupportedError(located(f"{problem}\n  hint: {hint}", origin_of(node)))


def _storages(node: Node) -> set[torch.UntypedStorage]:
    tensors = (x for x in pytree.tree_leaves(example_of(node)) if isinstance(x, torch.Tensor))
    return {x.untyped_storage() for x in tensors if x.layout is torch.strided}


def _shared_views(graph: Graph, sources: list[Node], outputs: list[Node]) -> list[Node]:
    """In order, the nodes that lead to each output that shares its storage with an argument or another output."""
    seen = set().union(*map(_storages, sources))
    shared: set[torch.UntypedStorage] = set()
    for output in outputs:
        shared |= seen & _storages(output)
        seen |= _storages(output)

    views: set[Node] = set()
    pending = [output for output in outputs if _storages(output) & shared]
    while pending:
        node = pending.pop()
        if node not in views and (base := _base_of(node)):
            views.add(node)
            pending.append(base)
    for node in graph.nodes:
        if _changes_shape_in_place(node) and _storages(node) & shared:
            problem = "a tensor cannot change its shape in place while a view of it is returned"
            raise UnsupportedError(located(problem, origin_of(node)))
    return [node for node in graph.nodes if node in views]


def _base_of(node: Node) -> Node | None:
    """The operand whose storage this node's result shares. An item of a tuple of new tensors has none."""
    base = next((operand for operand in node.all_input_nodes if _storages(operand) & _storages(node)), None)
    if base is not None and not isinstance(example_of(base), torch.Tensor) and _base_of(base) is None:
        return None
    return base


def _changes_shape_in_place(node: Node) -> bool:
    if node.op != "call_method" or node.target == "detach_" or not hasattr(torch.ops.aten, node.target):
        return False
    packet = getattr(torch.ops.aten, node.target)
    return any(torch.Tag.inplace_view in getattr(packet, name).tags for name in packet.overloads())


def _core(module: GraphModule, sources: list[Node], results: list[Node]) -> tuple[GraphModule, list[int]]:
    """Dynamo passes each open size as an argument too. The core reads those from the tensors instead."""
    axes = {
        size.node.expr: (source, axis)
        for source in reversed(sources)
        for axis, size in enumerate(getattr(example_of(source), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    used = {source for source in sources if any(user.op != "output" for user in source.users)}
    sizes = {
        source: axes[example.node.expr]
        for source in sources
        if source in used and isinstance(example := example_of(source), torch.SymInt) and example.node.expr in axes
    }
    measured = {tensor for tensor, _ in sizes.values()}
    inputs = [at for at, node in enumerate(sources) if node in measured or (node in used and node not in sizes)]

    core = Graph()
    copies = {sources[at]: core.placeholder(sources[at].name) for at in inputs}
    for source, (tensor, axis) in sizes.items():
        copies[source] = core.call_method("size", (copies[tensor], axis))
    regions = [
        core.call_function(torch.amp._enter_autocast, (device, torch.get_autocast_dtype(device), True, False))
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES)
    ]
    given = set(sources)
    for node in module.graph.nodes:
        if node not in given and node.op != "output" and node.target not in _GRADIENT_MODES:
            copies[node] = core.node_copy(node, copies.__getitem__)
    for region in reversed(regions):
        core.call_function(torch.amp._exit_autocast, (region,))
    core.output(tuple(copies[node] for node in results))
    core_module = GraphModule(module, core)
    _keep_only_origins(core_module)
    return core_module, inputs


def _keep_only_origins(module: GraphModule) -> None:
    """The rest of a node's metadata is about Dynamo's symbols, and export makes its own."""
    for inner in _graph_modules(module):
        for node in inner.graph.nodes:
            stack = node.meta.get("nn_module_stack", {})
            modules = {key: (_module_name(path), kind) for key, (path, kind) in stack.items()}
            node.meta = {"stack_trace": node.meta.get("stack_trace"), "nn_module_stack": modules}


def _module_name(path: str) -> str:
    """`layers.0` for Dynamo's `L['self']._modules['layers']._modules['0']`."""
    return re.sub(r"\._modules\['(\w+)'\]", r".\1", path).partition(".")[2]


def _epilogue(given: list[Node], steps: list[Node], outputs: list[Node]) -> Callable[..., Sequence[object]]:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in given}
    for node in steps:
        base = _base_of(node)
        if base is not None and example_of(base) is example_of(node):
            copies[node] = copies[base]  # If it writes in place, the core has done that.
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule({}, graph).forward
