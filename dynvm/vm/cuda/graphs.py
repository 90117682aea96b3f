"""Writes launches on a lane's tape, and submits the tape as one CUDA graph.

A graph is found by its sequence of kernels alone. Sizes and addresses are parameters of its nodes, and only the nodes
whose parameters have changed are updated, so one graph serves every size. Graphs are built node by node. Capturing a
stream would make `torch.cuda.synchronize()` fail in any other thread meanwhile.
"""

from typing import Any

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import field_address, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Pointer, size_of
from dynvm.vm import libc
from dynvm.vm.cuda.state import MOST_GRAPHS, CachedGraph, KernelNode, Lane, TapedLaunch
from dynvm.vm.launches import count_launch, note
from dynvm.vm.objects import fail_with
from dynvm.vm.state import OUT_OF_MEMORY, RUNNING, LoadedKernel

TAPE_WORDS = 1 << 15
MOST_ARGUMENTS = 1 << 12  # more than any driver lets a kernel have
_MOST_STEPS = 1024  # in one graph. A loop that never waits is cut here, which keeps the GPU fed and the graphs small.
_MOST_BLOCKS = (1 << 31) - 1  # in a row of the grid
_HEAD = size_of(TapedLaunch) // 8
_MIX = 0x2545F4914F6CDD1D


@native
def add_step(lane: Lane, launch: LoadedKernel, blocks: int, count: int) -> TapedLaunch:
    """A new step at the end of the tape, whose `count` arguments are still to be filled in."""
    if lane.steps == _MOST_STEPS or lane.length + _HEAD + count > TAPE_WORDS:
        submit(lane)
    step: TapedLaunch = reinterpret(TapedLaunch, lane.tape + lane.length)
    step.serial, step.function, step.threads = launch.serial, launch.function, launch.threads
    step.blocks, step.count = blocks, count
    lane.length += _HEAD + count
    lane.steps += 1
    lane.last = step
    mixed = (lane.key + launch.serial) * _MIX
    lane.key = mixed ^ mixed >> 29
    return step


@script
def _after(step: TapedLaunch) -> TapedLaunch:
    return reinterpret(TapedLaunch, step.arguments + step.count)


@script
def clear_tape(lane: Lane) -> None:
    lane.length, lane.steps, lane.key = 0, 0, 0


@native
def submit(lane: Lane) -> None:
    """Hand the tape to the driver. A call that has failed runs nothing more."""
    if lane.steps > 1 and lane.call.outcome.status == RUNNING:
        lane.submissions += 1
        graph = _find(lane)
        if graph:
            _replay(lane, graph)
        else:
            # Building a graph costs several direct runs, so that waits until the sequence comes again.
            _remember(lane)
    submit_directly(lane)


@native
def submit_directly(lane: Lane) -> None:
    """Launch the tape's kernels one by one."""
    call, step = lane.call, reinterpret(TapedLaunch, lane.tape)
    for _ in range(lane.steps):
        if call.outcome.status == RUNNING:
            node = _node_for(lane, step)
            grid, block = (node.gridDimX, node.gridDimY, 1), (step.threads, 1, 1)
            note(call, lane.cuda.cuLaunchKernel(step.function, *grid, *block, 0, lane.stream, node.kernelParams, 0))
            count_launch(call)
            lane.is_busy = 1
        step = _after(step)
    clear_tape(lane)


@script
def _node_for(lane: Lane, step: TapedLaunch) -> KernelNode:
    node: KernelNode = reinterpret(KernelNode, pointer_into(allocate((size_of(KernelNode) // 8,), int64)))
    for position in range(step.count):
        lane.pointers[position] = reinterpret(int, step.arguments + position)
    rows = (step.blocks - 1) // _MOST_BLOCKS + 1
    node.func, node.kernelParams = step.function, lane.pointers
    node.gridDimX, node.gridDimY, node.gridDimZ = (step.blocks - 1) // rows + 1, rows, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = step.threads, 1, 1
    node.sharedMemBytes, node.extra, node.kern, node.ctx = 0, 0, 0, 0
    return node


@native
def _find(lane: Lane) -> CachedGraph:
    for slot in range(MOST_GRAPHS):
        graph = lane.graphs[slot]
        if graph and graph.key == lane.key and graph.length == lane.length and _has_same_kernels(lane, graph):
            graph.last_used = lane.submissions
            return graph
    return reinterpret(CachedGraph, 0)


@native
def _has_same_kernels(lane: Lane, graph: CachedGraph) -> bool:
    new, old = reinterpret(TapedLaunch, lane.tape), reinterpret(TapedLaunch, graph.tape)
    for _ in range(lane.steps):
        if new.serial != old.serial:
            return False
        new, old = _after(new), _after(old)
    return True


@native
def _remember(lane: Lane) -> None:
    """Keep a copy of the tape, in place of the one that was used longest ago if need be."""
    oldest = 0
    for slot in range(MOST_GRAPHS):
        if not lane.graphs[slot]:
            oldest = slot
            break
        if lane.graphs[slot].last_used < lane.graphs[oldest].last_used:
            oldest = slot
    forget_graph(lane, oldest)
    size = size_of(CachedGraph) + 8 * (lane.length + lane.steps)
    block: Any = libc.malloc(size)
    if not block:
        fail_with(lane.call, OUT_OF_MEMORY, size)
        return
    graph: CachedGraph = reinterpret(CachedGraph, block)
    graph.key, graph.last_used, graph.length = lane.key, lane.submissions, lane.length
    graph.definition, graph.executable = 0, 0
    graph.tape = reinterpret(Pointer[int], block + size_of(CachedGraph))
    graph.nodes = graph.tape + lane.length
    libc.memcpy(graph.tape, lane.tape, 8 * lane.length)
    lane.graphs[oldest] = graph


@native
def forget_graph(lane: Lane, slot: int) -> None:
    """The driver lets a launch that is under way finish."""
    graph = lane.graphs[slot]
    if graph:
        _destroy(lane, graph)
        libc.free(graph)
        lane.graphs[slot] = reinterpret(CachedGraph, 0)


@native
def _destroy(lane: Lane, graph: CachedGraph) -> None:
    if graph.executable:
        lane.cuda.cuGraphExecDestroy(graph.executable)
    if graph.definition:
        lane.cuda.cuGraphDestroy(graph.definition)
    graph.definition, graph.executable = 0, 0


@script
def _replay(lane: Lane, graph: CachedGraph) -> None:
    result = _update(lane, graph) if graph.executable else _build(lane, graph)
    if result:
        _destroy(lane, graph)  # Its nodes no longer agree with its copy of the tape.
        note(lane.call, result)
    else:
        note(lane.call, lane.cuda.cuGraphLaunch(graph.executable, lane.stream))
        count_launch(lane.call)
        lane.is_busy = 1
    clear_tape(lane)


@native
def _build(lane: Lane, graph: CachedGraph) -> int:
    """Make each node depend on the one before. This gives the driver's result."""
    cuda, step = lane.cuda, reinterpret(TapedLaunch, lane.tape)
    libc.memcpy(graph.tape, lane.tape, 8 * lane.length)
    result = cuda.cuGraphCreate(field_address(graph, "definition"), 0)
    for number in range(lane.steps):
        if result:
            return result
        earlier, node = min(number, 1), _node_for(lane, step)
        before = graph.nodes + (number - 1) if earlier else reinterpret(Pointer[int], 0)
        result = cuda.cuGraphAddKernelNode_v2(graph.nodes + number, graph.definition, before, earlier, node)
        step = _after(step)
    return result or cuda.cuGraphInstantiateWithFlags(field_address(graph, "executable"), graph.definition, 0)


@native
def _update(lane: Lane, graph: CachedGraph) -> int:
    """Give the executable the tape's parameters, where they differ. This gives the driver's result."""
    new, old = reinterpret(TapedLaunch, lane.tape), reinterpret(TapedLaunch, graph.tape)
    for number in range(lane.steps):
        size = 8 * (_HEAD + new.count)
        if libc.memcmp(new, old, size):
            libc.memcpy(old, new, size)
            node = _node_for(lane, new)
            result = lane.cuda.cuGraphExecKernelNodeSetParams_v2(graph.executable, graph.nodes[number], node)
            if result:
                return result
        new, old = _after(new), _after(old)
    return 0
