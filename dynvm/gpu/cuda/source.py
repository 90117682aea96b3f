"""Writes a GPU kernel of the loop IR as Numba-CUDA source.

Numba widens small integers and bare literals, so every result and constant is cast to its type.
"""

import contextlib
import math
from collections.abc import Iterator

from dynvm.errors import UnsupportedError
from dynvm.gpu.cuda.instructions import INSTRUCTIONS
from dynvm.gpu.machines import CudaGpu
from dynvm.gpu.numbering import Numbering
from dynvm.gpu.writer import C_FUNCTIONS, INFIX, Launch, Source, Syntax, Writer, launch_of
from dynvm.ir import dtypes, loops
from dynvm.ir.dtypes import DType, bool_, float32, int32, int64
from dynvm.ir.exprs import Const, Expr, ExternCall, Op, Var

_ON_POINTERS = ("start_of", "offset", "address", "load_vector", "store_vector", "atomic_add", "atomic_swap_if")
INTRINSICS = ("select", "quotient", "bits_as", *_ON_POINTERS, *INSTRUCTIONS)  # which `numba_cuda` provides
_SHARED_ALIGNMENT = 16  # bytes, for 128-bit accesses
_WHOLE_WARP = "0xFFFFFFFF"


def type_name(dtype: DType) -> str:
    return "boolean" if dtype is bool_ else dtype.name


def cuda_source(kernel: loops.Procedure) -> Source:
    (ahead, grid, between, team, threads), writer = launch_of(kernel), _Writer(kernel)
    params = ", ".join([*map(writer.name, kernel.params), "status", "site"])
    # The mask changes nothing, but tells NVVM that arithmetic on the thread's number fits in 32 bits.
    writer.line(f"{writer.name(team.var)} = int64(cuda.threadIdx.x) & {(1 << (threads - 1).bit_length()) - 1}")
    writer.block(ahead)
    count = writer.value(grid.extent)
    block = writer.name(grid.var)
    writer.line(f"{block} = int64(cuda.blockIdx.y) * int64(cuda.gridDim.x) + int64(cuda.blockIdx.x)")
    with writer.when(f"{block} < {count}"):  # a loop over blocks would double the registers that a thread needs
        writer.block((*between, *team.body))
    return Source(
        "\n".join([f"def {kernel.name}({params}):", *writer.declarations, *writer.lines, ""]), writer.messages
    )


def launch_bounds(launch: Launch) -> str:
    """The PTX directives from which the assembler works out how many registers a thread may have.

    Without the size of the block, it may use so many that the launch fails. Without a number of blocks that must fit on
    a multiprocessor, it spills in order to fit more. A tile of sums must leave room for a second block, unless that
    would leave it under 128 registers.
    """
    has_tile = any(not stmt.shared and _length(stmt) >= 32 for stmt in _scratch(launch.team.body))
    return f".maxntid {launch.threads}, 1, 1\n.minnctapersm {2 if has_tile and launch.threads <= 256 else 1}"


def check_shared_memory(kernel: loops.Procedure, title: str, gpu: CudaGpu) -> None:
    """The assembler would refuse it too, but only on the machine that loads it."""
    each = (max(_length(stmt), 1) * stmt.var.dtype.target.itemsize for stmt in _scratch(kernel.body) if stmt.shared)
    needed = sum(size + -size % _SHARED_ALIGNMENT for size in each)
    if needed > gpu.shared_bytes:
        problem = f"the kernel {title} needs {needed:,} bytes of shared memory, but a block has {gpu.shared_bytes:,}"
        raise UnsupportedError(f"{problem}\n  hint: use smaller tiles")


def _scratch(body: loops.Body) -> list[loops.Allocate]:
    return [stmt for stmt in loops.statements(body) if isinstance(stmt, loops.Allocate)]


def _length(scratch: loops.Allocate) -> int:
    assert isinstance(scratch.count, Const), "a GPU's scratch has a constant size"
    return int(scratch.count.value)


class _Writer(Writer):
    syntax = Syntax(
        when="if {}:",
        unless="if not {}:",
        otherwise="else:",
        forever="while True:",
        close=None,
        nothing="pass",
        end="",
        barrier="cuda.syncthreads()",
        claims_status="atomic_swap_if(status, 0, 0, site) == 0",
    )

    def __init__(self, kernel: loops.Procedure) -> None:
        super().__init__(
            ("cuda", "libdevice", "math", "range", "status", "site", "boolean", *dtypes.BY_NAME, *INTRINSICS)
        )
        self.numbering = Numbering(kernel.body)
        self.named: dict[int | None, tuple[str, frozenset[str]]] = {}  # by number, with the checks that each rests on

    def name(self, var: Var) -> str:
        return self.names(var, var.name)

    def variable(self, dtype: DType, hint: str) -> str:
        return self.names(object(), hint)

    def flag(self) -> str:
        self.declarations.append(f"    {(name := self.variable(bool_, 'passed'))} = True")
        return name

    def literal(self, value: Const) -> str:
        return _literal(value)

    def converted(self, text: str, dtype: DType) -> str:
        return text if dtype.kind == "pointer" else f"{type_name(dtype)}({text})"

    def assigned(self, value: Expr) -> str:
        text = self.value(value)
        return f"int64({text})" if isinstance(value, Const) and value.dtype is int64 else text

    def recurs(self, node: Expr) -> bool:
        return self.numbering.recurs(node)

    def text(self, node: Expr) -> str:
        """Numba's time goes by the length of the source, so a value that has a name is not computed again."""
        number = self.numbering.of(node) if node.args else None
        if number in self.named:
            name, self.checks[node] = self.named[number]
            return name
        text = super().text(node)
        if number is not None and text.isidentifier():
            self.named[number] = text, self.checks[node]
        return text

    @contextlib.contextmanager
    def nested(self, header: str) -> Iterator[None]:
        outer = dict(self.named)
        with super().nested(header):
            yield
        self.named = outer

    def counting(self, var: Var, extent: Expr) -> str:
        """Numba's `range` hides the number of iterations from NVVM, which then unrolls only short loops."""
        end = self.value(extent) if isinstance(extent, Const) else self.temporary(self.value(extent), int64, "end")
        self.line(f"{self.name(var)} = int64(-1)")
        return f"while ({self.name(var)} := {self.name(var)} + 1) < {end}:"

    def allocate(self, var: Var, count: int, element: DType, shared: bool) -> None:
        """Only a pointer is kept: Numba would check each index into an array, to count a negative one from the end."""
        space, aligned = ("shared", f", alignment={_SHARED_ALIGNMENT}") if shared else ("local", "")
        self.declarations.append(f"    {self.name(var)} = start_of(cuda.{space}.array({count}, {element}{aligned}))")

    def operation(self, node: Op, args: list[str]) -> str:
        return _operation(node, args)

    def call(self, node: ExternCall, args: list[str]) -> str:
        if node.callee in ("shuffle", "ballot"):
            return self.temporary(_exchange(node, args), node.dtype)
        if node.callee in INSTRUCTIONS:
            return f"{node.callee}(({''.join(f'{arg}, ' for arg in args).rstrip()}))"
        if node.callee == "part":
            return f"{args[0]}[{args[1]}]"
        if node.callee in ("load_vector", "store_vector"):
            return f"{node.callee}({args[0]}, ({', '.join(args[1:])},))"
        return f"{node.callee}({', '.join(args)})"


def _literal(value: Const) -> str:
    number = value.value
    if value.dtype in (bool_, int64) and number != int64.lowest:
        return repr(number) if number >= 0 else f"({number})"
    if value.dtype.is_float and not math.isfinite(number):
        return f"{value.dtype}({'math.nan' if number != number else '-math.inf' if number < 0 else 'math.inf'})"
    return f"{value.dtype}({number!r})"


def _exchange(node: ExternCall, args: list[str]) -> str:
    if node.callee == "ballot":
        return f"int64(uint32(cuda.ballot_sync({_WHOLE_WARP}, {args[0]})))"
    carrier = node.dtype if node.dtype.is_float else int64 if node.dtype.bits == 64 else int32
    return f"{type_name(node.dtype)}(cuda.shfl_sync({_WHOLE_WARP}, {carrier}({args[0]}), int32({args[1]})))"


def _operation(node: Op, args: list[str]) -> str:
    name, dtype, operand = node.name, node.dtype, node.args[0].dtype
    listed = ", ".join(args)
    if name in ("select", "offset"):
        return f"{name}({listed})"
    if name in ("cast", "raw_cast"):
        return f"({args[0]} != {_literal(Const(0, operand))})" if dtype is bool_ else f"{dtype}({args[0]})"
    if name == "bitcast":
        return f"bits_as({args[0]}, {dtype}(0))"
    if name == "raw_div":
        return f"quotient({listed})"
    if operand.is_float and name == "mul":  # which, unlike `*`, is never contracted with a sum: it rounds as on the CPU
        return f"libdevice.{'f' if dtype is float32 else 'd'}mul_rn({listed})"
    if operand.is_float and name in C_FUNCTIONS:
        return f"libdevice.{C_FUNCTIONS[name]}{'f' * (dtype is float32)}({listed})"
    if name in ("popcount", "clz"):
        return f"{dtype}(libdevice.{'popc' if name == 'popcount' else 'clz'}ll(int64({args[0]})))"
    if name in INFIX:
        text = f"({args[0]} {INFIX[name]} {args[1]})"
    else:
        text = {"neg": "(-{})", "not": "(not {})" if dtype is bool_ else "(~{})"}[name].format(args[0])
    return text if dtype in (bool_, int64) or dtype.is_float else f"{dtype}{text}"
