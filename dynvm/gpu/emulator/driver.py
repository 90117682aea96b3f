"""The part of the CUDA driver API and of cuBLAS that dynvm calls, as C functions with the signatures of their headers.

Work in a stream is put off until a call that synchronises, so a missing synchronisation reads stale data here as it
would on a GPU. A fault is reported once, and launches are dropped until then. Unlike a GPU, it then works again.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import attrs
import numpy as np

from dynvm.gpu.cuda.blas import CONSTANTS as BLAS
from dynvm.gpu.emulator import ptx
from dynvm.gpu.emulator.blas import Gemm, Matrices
from dynvm.gpu.emulator.errors import Result
from dynvm.gpu.emulator.exports import Pointer, export, give, require
from dynvm.gpu.emulator.launch import Launcher
from dynvm.gpu.emulator.resources import Resources
from dynvm.gpu.emulator.traffic import Traffic
from dynvm.gpu.emulator.translate import Kernel, translate

_MOST_BLOCKS = 2**31 - 1
_MOST_PARAMETER_BYTES = 4096
_MATRICES = (c_uint64, c_int, c_int64, c_int64)


@attrs.frozen
class _Kernel:
    launcher: Launcher
    variables: bytes  # the addresses of those that it uses
    device: int


@attrs.frozen
class _Module:
    functions: dict[str, int]
    variables: dict[str, int]


@attrs.frozen
class _Launch:
    function: int
    blocks: int
    threads: int
    dynamic_shared: int
    arguments: bytes


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),  # of the grid, of a block, and of its dynamic shared memory
        ("parameters", POINTER(c_void_p)),
        ("extra", c_void_p),
    )


@attrs.frozen
class Graph:
    nodes: dict[int, _Launch] = attrs.Factory(dict)  # by their handles, each depending on the one before


@attrs.frozen
class ExecutableGraph:
    nodes: dict[int, _Launch]
    source: int  # the graph that it was made from, by whose nodes it is updated


@attrs.define
class _Blas:
    stream: int | None = None


@functools.lru_cache(maxsize=256)
def _kernels(text: bytes) -> list[Kernel]:
    module = ptx.parse(text.decode(errors="replace"))
    return [translate(module, function) for function in module.functions.values() if function.is_kernel]


class EmulatedDriver(Resources):
    """Two devices of this compute `capability`, which share `memory` bytes."""

    def __init__(self, memory: int = 8 << 30, capability: tuple[int, int] = (8, 0)) -> None:
        super().__init__(memory, capability)
        self.launches = 0  # calls that launch: of a kernel, of a graph, or of cuBLAS
        self.graphs_built = self.nodes_updated = 0
        self._traffic: list[tuple[str, Traffic]] | None = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[list[tuple[str, Traffic]]]:
        """A list to which each kernel that is launched meanwhile adds its name and traffic. Other threads wait."""
        with self._lock:
            self._traffic = []
            try:
                yield self._traffic
            finally:
                self._traffic = None

    # Modules

    @export("cuModuleLoadData", POINTER(c_void_p), c_char_p)
    def _load_module(self, out: Pointer, text: bytes | None) -> None:
        require(out and text, "there is no PTX, or no place for the module")
        module = _Module({}, {})
        for kernel in _kernels(text):
            for variable in kernel.globals:
                if variable.name not in module.variables:
                    module.variables[variable.name] = address = self._heap.allocate(variable.size)
                    initial = variable.initial.ljust(variable.size, b"\0")
                    self._heap.view(address, variable.size)[:] = np.frombuffer(initial, np.uint8)
            addresses = np.array([module.variables[variable.name] for variable in kernel.globals], np.uint64)
            self._register(out, _Kernel(Launcher(kernel, self._heap), addresses.tobytes(), self._contexts.top() or 0))
            module.functions[kernel.name] = out[0]
        self._register(out, module)

    @export("cuModuleGetFunction", POINTER(c_void_p), c_void_p, c_char_p)
    def _function(self, out: Pointer, module: int, name: bytes | None) -> None:
        functions, wanted = self._find(module, _Module).functions, (name or b"").decode(errors="replace")
        require(wanted in functions, f"the module has no kernel {wanted}", Result.CUDA_ERROR_NOT_FOUND)
        give(out, functions[wanted])

    @export("cuModuleUnload", c_void_p)
    def _unload_module(self, handle: int) -> None:
        module = self._destroy(handle, _Module)
        for function in module.functions.values():
            self._destroy(function, _Kernel)
        for address in module.variables.values():  # launches in a stream may still use them
            self._after_all(functools.partial(self._heap.free, address))

    # Launches

    def _checked(self, function: int, sizes: Sequence[int], parameters: Pointer, extra: int | None) -> _Launch:
        blocks, grid_y, grid_z, threads, block_y, block_z, dynamic_shared = sizes
        launcher = self._find(function, _Kernel).launcher
        kernel = launcher.kernel
        require(0 < blocks <= _MOST_BLOCKS, f"kernel {kernel.name} cannot have a grid of {blocks} blocks")
        launcher.check(threads, dynamic_shared)
        require(grid_y == grid_z == block_y == block_z == 1, "the emulator has only one-dimensional launches")
        require(not extra, "the emulator takes no `extra`")
        require(sum(kernel.parameter_sizes) <= _MOST_PARAMETER_BYTES, f"kernel {kernel.name} has too many parameters")
        arguments = []
        for index, size in enumerate(kernel.parameter_sizes):
            require(parameters and parameters[index], "a parameter of the kernel is missing")
            arguments.append(ctypes.string_at(parameters[index], size).ljust(8, b"\0"))
        return _Launch(function, blocks, threads, dynamic_shared, b"".join(arguments))

    def _start(self, launches: list[_Launch], stream: int | None) -> None:
        for launch in launches:
            kernel = self._find(launch.function, _Kernel)
            self._require_current(kernel.device, "kernel")
            self._enqueue(stream, functools.partial(self._run, kernel, launch, self._traffic))
        self.launches += 1

    def _run(self, kernel: _Kernel, launch: _Launch, traffic: list[tuple[str, Traffic]] | None) -> None:
        if not self._scheduler.fault:
            arguments, counting = launch.arguments + kernel.variables, traffic is not None
            counted = kernel.launcher.run(launch.blocks, launch.threads, arguments, launch.dynamic_shared, counting)
            if counted is not None and traffic is not None:
                traffic.append((kernel.launcher.kernel.name, counted))

    @export("cuLaunchKernel", c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def _launch(self, function: int, *rest: Any) -> None:
        *sizes, stream, parameters, extra = rest
        self._start([self._checked(function, sizes, parameters, extra)], stream)

    # Graphs

    def _node(self, given: Pointer) -> _Launch:
        require(given, "the node has no parameters")
        return self._checked(given[0].function, given[0].sizes, given[0].parameters, given[0].extra)

    @export("cuGraphCreate", POINTER(c_void_p), c_uint)
    def _create_graph(self, out: Pointer, flags: int) -> None:
        require(flags == 0, "the flags must be 0")
        self._register(out, Graph())

    @export("cuGraphAddKernelNode_v2", POINTER(c_void_p), c_void_p, POINTER(c_void_p), c_size_t, POINTER(_KernelNode))
    def _add_node(self, out: Pointer, graph: int, dependencies: Pointer, count: int, given: Pointer) -> None:
        nodes = self._find(graph, Graph).nodes
        is_chain = [dependencies[n] for n in range(count)] == list(nodes)[-1:]
        require(is_chain, "the emulator has only graphs in which each node depends on the one before")
        launch = self._node(given)
        give(out, next(self._numbers))
        nodes[out[0]] = launch

    @export("cuGraphInstantiateWithFlags", POINTER(c_void_p), c_void_p, c_uint64)
    def _instantiate(self, out: Pointer, graph: int, flags: int) -> None:
        self._register(out, ExecutableGraph(dict(self._find(graph, Graph).nodes), graph))
        self.graphs_built += 1

    @export("cuGraphExecKernelNodeSetParams_v2", c_void_p, c_void_p, POINTER(_KernelNode))
    def _update_node(self, handle: int, node: int, given: Pointer) -> None:
        executable = self._find(handle, ExecutableGraph)
        require(node in self._find(executable.source, Graph).nodes, "the node is not one of the graph's")
        executable.nodes[node] = self._node(given)
        self.nodes_updated += 1

    @export("cuGraphLaunch", c_void_p, c_void_p)
    def _launch_graph(self, handle: int, stream: int | None) -> None:
        self._start(list(self._find(handle, ExecutableGraph).nodes.values()), stream)

    @export("cuGraphExecDestroy", c_void_p)
    def _destroy_executable(self, handle: int) -> None:
        self._destroy(handle, ExecutableGraph)

    @export("cuGraphDestroy", c_void_p)
    def _destroy_graph(self, handle: int) -> None:
        self._destroy(handle, Graph)

    # cuBLAS

    @export("cublasCreate_v2", POINTER(c_void_p))
    def _create_blas(self, out: Pointer) -> None:
        self._register(out, _Blas())

    @export("cublasDestroy_v2", c_void_p)
    def _destroy_blas(self, handle: int) -> None:
        self._destroy(handle, _Blas)

    @export("cublasSetStream_v2", c_void_p, c_void_p)
    def _set_blas_stream(self, handle: int, stream: int | None) -> None:
        self._find(handle, _Blas).stream = stream

    @export(
        "cublasGemmStridedBatchedEx_64",
        *(c_void_p, c_int, c_int, c_int64, c_int64, c_int64),
        *(c_void_p, *_MATRICES, *_MATRICES, c_void_p, *_MATRICES),
        *(c_int64, c_int, c_int),
    )
    def _multiply(self, handle: int, turns_a: int, turns_b: int, m: int, n: int, k: int, *rest: Any) -> int | None:
        alpha, a, b, beta, c, (count, sums, _) = rest[0], rest[1:5], rest[5:9], rest[9], rest[10:14], rest[14:]
        product = Gemm(turns_a, turns_b, m, n, k, Matrices(*a), Matrices(*b), Matrices(*c), count, sums)
        dtype = product.dtype.numpy
        factors = [np.frombuffer(ctypes.string_at(factor, dtype.itemsize), dtype)[0] for factor in (alpha, beta)]
        if factors != [1, 0] or not product.is_valid():
            return BLAS["CUBLAS_STATUS_INVALID_VALUE"]
        self._enqueue(self._find(handle, _Blas).stream, functools.partial(product.run, self._heap))
        self.launches += 1
        return None
