"""Numba-CUDA source to PTX, with no GPU or driver. Nothing else touches Numba."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.metadata
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dynvm.errors import UnsupportedError
from dynvm.gpu.cuda.instructions import INSTRUCTIONS, Instruction
from dynvm.gpu.cuda.source import type_name
from dynvm.gpu.machines import CudaGpu
from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType, bool_, uint8
from dynvm.system import cache

if TYPE_CHECKING:  # Numba is optional and slow to import, so only the functions that need it import it.
    from llvmlite.ir import IRBuilder, Value
    from numba.cuda.compiler import CUDACompiler
    from numba.cuda.core.compiler_machinery import PassManager
    from numba.cuda.core.postproc import PostProcessor
    from numba.cuda.target import CUDATargetContext, CUDATypingContext
    from numba.cuda.types import Function, Type
    from numba.cuda.typing.templates import Signature

    # What defines one of Numba's intrinsics, given the types of its arguments: a signature, and a code generator.
    _Definition: TypeAlias = tuple[
        Signature, Callable[[CUDATargetContext, IRBuilder, Signature, Sequence[Value]], Value]
    ]

_MISSING = "compiling for 'cuda' needs dynvm's cuda extra: {}\n  hint: in dynvm's folder, run pip install '.[cuda]'"

_REGISTERS = {"uint16": "h", "int32": "r", "uint32": "r", "float32": "f", "shared": "r", "global": "l"}
_SHARED_SPACE = 3  # NVVM's number for it
# These are for closures, exceptions, `with`, literals and counted references, or else do what NVVM does anyway.
_IDLE_PASSES = {
    *("WithLifting", "InlineClosureLikes", "MakeFunctionToJitFunction", "InlineInlinables", "InlineOverloads"),
    *("RewriteSemanticConstants", "RewriteDynamicRaises", "NopythonRewrites", "DeadBranchPrune"),
    *("FindLiterallyCalls", "LiteralUnroll", "LiteralPropagationSubPipelinePass"),
    *("ReconstructSSA", "PreLowerStripPhis", "IRProcessing", "AnnotateTypes", "IRLegalization"),
}
_signatures: dict[Hashable, Signature] = {}  # what Numba has found for a function and the types of its arguments


def to_ptx(source: str, name: str, params: Sequence[DType], gpu: CudaGpu) -> bytes:
    """The PTX for the function `name` that `source` defines. It is the same in every process."""
    key = cache.digest("ptx", toolchain(), repr(gpu), source, repr(list(params)))
    return cache.cached(key, lambda: _compile(source, name, params, gpu).encode())


@functools.cache
def toolchain() -> str:
    try:
        versions = [*map(importlib.metadata.version, ("numba", "numba-cuda")), _nvvm_version()]
    except importlib.metadata.PackageNotFoundError as error:
        raise UnsupportedError(_MISSING.format(f"{error.name} is not installed")) from None
    with open(__file__, "rb") as own:
        return cache.digest(*versions, own.read(), repr(INSTRUCTIONS))


def _nvvm_version() -> str:
    try:
        return importlib.metadata.version("nvidia-nvvm")
    except importlib.metadata.PackageNotFoundError:  # Numba then uses a CUDA toolkit installed on the system
        nvvm = _namespace()["cuda"].cudadrv.nvvm
        try:
            return repr(nvvm.NVVM().get_version() + nvvm.NVVM().get_ir_version())
        except nvvm.NvvmSupportError as error:
            raise UnsupportedError(_MISSING.format(error)) from None


def with_directives(ptx: bytes, directives: str) -> bytes:
    """`ptx`, with `directives` after its kernel's parameters."""
    return re.sub(rb"\.entry \w+\([^)]*\)", lambda found: found[0] + b"\n" + directives.encode(), ptx, count=1)


def _compile(source: str, name: str, params: Sequence[DType], gpu: CudaGpu) -> str:
    scope = dict(_namespace())
    exec(compile(source, f"<{name}>", "exec"), scope)  # our own text, which holds no name of the user's
    cuda, types = scope["cuda"], scope["types"]

    def numba_type(dtype: DType) -> Type:
        if dtype.kind != "pointer":
            return scope[dtype.name]
        return types.CPointer(scope[(uint8 if dtype.target is bool_ else dtype.target).name])

    with _quickly(scope[name]):
        ptx, _ = cuda.compile_ptx(scope[name], tuple(map(numba_type, params)), device=False, cc=gpu.capability)
    ptx = re.sub(r"^(//.*|\.common .*NumbaEnv.*)\n", "", ptx, flags=re.MULTILINE)
    ptx = ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], name)
    numbers = itertools.count()
    rename = functools.cache(lambda old: f"symbol{next(numbers)}")  # Numba's own hold process-wide counters
    return re.sub(r"(?<![\w$])(_ZN|_cudapy_)[\w$]+", lambda found: rename(found[0]), ptx)


@contextlib.contextmanager
def _quickly(kernel: Callable[..., None]) -> Iterator[None]:
    """Spare `kernel` the passes that it has no use for, the garbage collector, and typing the same call again.

    Numba's own lock keeps other threads from compiling meanwhile, and other functions get every pass.
    """
    from numba.cuda import types
    from numba.cuda.compiler import CUDACompiler
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.core.postproc import PostProcessor

    def fewer_passes(compiler: CUDACompiler) -> list[PassManager]:
        (pipeline,) = usual(compiler)
        if compiler.state.func_id.func is kernel:
            pipeline.passes[:] = [each for each in pipeline.passes if each[0].__name__ not in _IDLE_PASSES]
            pipeline.finalize()
        return [pipeline]

    def remembered(
        function: Function, context: CUDATypingContext, args: Sequence[Type], keywords: dict[str, Type]
    ) -> Signature:
        if keywords:
            return resolve(function, context, args, keywords)
        if (key := (function, context, *args)) not in _signatures:
            _signatures[key] = resolve(function, context, args, keywords)
        return _signatures[key]

    def without_liveness(processor: PostProcessor, *args: object, **keywords: object) -> None:
        """Numba needs to know where variables die only to release references, and a kernel holds none."""
        if processor.func_ir.func_id.func is kernel:
            processor.func_ir.generator_info = None
        else:
            analyse(processor, *args, **keywords)

    with global_compiler_lock, contextlib.ExitStack() as restore:
        usual, CUDACompiler.define_pipelines = CUDACompiler.define_pipelines, fewer_passes
        restore.callback(setattr, CUDACompiler, "define_pipelines", usual)
        resolve, types.Function.get_call_type = types.Function.get_call_type, remembered
        restore.callback(setattr, types.Function, "get_call_type", resolve)
        analyse, PostProcessor.run = PostProcessor.run, without_liveness
        restore.callback(setattr, PostProcessor, "run", analyse)
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        yield


def _constraints(instruction: Instruction) -> str:
    """The kind of register for each result and operand, as LLVM spells it."""
    results = [f"={_REGISTERS[str(kind)]}" for kind in instruction.results]
    operands = [_REGISTERS[str(kind)] for kind in instruction.operands]
    if instruction.accumulates:
        operands[-len(results) :] = map(str, range(len(results)))
    only_registers = instruction.is_pure or instruction.accumulates
    return ",".join([*results, *operands, *([] if only_registers else ["~{memory}"])])


@functools.cache
def _namespace() -> dict[str, Any]:
    """The globals of a kernel's source: Numba's modules and scalar types, and our own intrinsics."""
    if not hasattr(np, "row_stack"):  # which NumPy 2.5 removed, and numba-cuda still overloads
        np.row_stack = np.vstack
    try:
        from llvmlite import ir
        from numba import cuda
        from numba.cuda import libdevice, types
        from numba.cuda.extending import intrinsic
    except ImportError as error:
        raise UnsupportedError(_MISSING.format(error)) from None

    def plain(kind: Type) -> Type:
        return types.unliteral(kind)

    def select(typing: CUDATypingContext, condition: Type, a: Type, b: Type) -> _Definition:
        return plain(a)(types.boolean, plain(a), plain(a)), lambda context, builder, sig, args: builder.select(*args)

    def quotient(typing: CUDATypingContext, a: Type, b: Type) -> _Definition:
        kind = plain(a)

        def generate(context: CUDATargetContext, builder: IRBuilder, sig: Signature, args: Sequence[Value]) -> Value:
            return builder.sdiv(*args) if kind.signed else builder.udiv(*args)

        return kind(kind, kind), generate

    def bits_as(typing: CUDATypingContext, value: Type, like: Type) -> _Definition:
        return like(plain(value), like), lambda context, builder, sig, args: builder.bitcast(args[0], args[1].type)

    def start_of(typing: CUDATypingContext, array: Type) -> _Definition:
        def generate(context: CUDATargetContext, builder: IRBuilder, sig: Signature, args: Sequence[Value]) -> Value:
            return context.make_array(array)(context, builder, args[0]).data

        return types.CPointer(array.dtype)(array), generate

    def offset(typing: CUDATypingContext, pointer: Type, count: Type) -> _Definition:
        return pointer(pointer, types.int64), lambda context, builder, sig, args: builder.gep(args[0], args[1:])

    def address(typing: CUDATypingContext, pointer: Type) -> _Definition:
        return types.int64(pointer), lambda context, builder, sig, args: builder.ptrtoint(args[0], ir.IntType(64))

    def as_vector(builder: IRBuilder, pointer: Value, values: Value) -> Value:
        return builder.bitcast(pointer, ir.VectorType(values.type.element, values.type.count).as_pointer())

    def load_vector(typing: CUDATypingContext, pointer: Type, like: Type) -> _Definition:
        def generate(context: CUDATargetContext, builder: IRBuilder, sig: Signature, args: Sequence[Value]) -> Value:
            vector = builder.load(as_vector(builder, *args), align=like.count * like.dtype.bitwidth // 8)
            parts = [builder.extract_element(vector, ir.IntType(32)(n)) for n in range(like.count)]
            return context.make_tuple(builder, like, parts)

        return like(pointer, like), generate

    def store_vector(typing: CUDATypingContext, pointer: Type, values: Type) -> _Definition:
        def generate(context: CUDATargetContext, builder: IRBuilder, sig: Signature, args: Sequence[Value]) -> Value:
            vector = ir.VectorType(args[1].type.element, values.count)(ir.Undefined)
            for n in range(values.count):
                vector = builder.insert_element(vector, builder.extract_value(args[1], n), ir.IntType(32)(n))
            builder.store(vector, as_vector(builder, *args), align=values.count * values.dtype.bitwidth // 8)
            return context.get_dummy_value()

        return types.none(pointer, values), generate

    def inline_assembly(instruction: Instruction) -> Callable[..., object]:
        """Numba reads the number of operands from a function's signature, so they come as one tuple."""
        results = [scalars[dtype.name] for dtype in instruction.results]
        result = types.none if not results else results[0] if len(results) == 1 else types.Tuple(results)
        # A comment in the first column would be dropped, and llvmlite does not escape quotes.
        text = instruction.text.replace("\n", "\n\t").replace('"', r"\22")

        def operand(builder: IRBuilder, value: Value, kind: DType | str) -> Value:
            if kind == "shared":
                within = builder.addrspacecast(value, ir.PointerType(value.type.pointee, _SHARED_SPACE))
                return builder.ptrtoint(within, ir.IntType(32))
            return builder.ptrtoint(value, ir.IntType(64)) if kind == "global" else value

        def generate(context: CUDATargetContext, builder: IRBuilder, sig: Signature, args: Sequence[Value]) -> Value:
            operands = [operand(builder, builder.extract_value(args[0], n), kind) for n, kind in kinds]
            given = [context.get_value_type(each) for each in results]
            returned = ir.VoidType() if not given else given[0] if len(given) == 1 else ir.LiteralStructType(given)
            shape = ir.FunctionType(returned, [each.type for each in operands])
            assembly = ir.InlineAsm(shape, text, _constraints(instruction), side_effect=not instruction.is_pure)
            made = builder.call(assembly, operands, attrs=("readnone",) if instruction.is_pure else ("convergent",))
            if len(results) > 1:
                return context.make_tuple(builder, result, [builder.extract_value(made, n) for n in range(len(given))])
            return made if results else context.get_dummy_value()

        kinds = list(enumerate(instruction.operands))
        return intrinsic(lambda typing, operands: (result(operands), generate))

    def atomic(operation: str, memory: Type, count: int) -> _Definition:
        """An atomic on an element of a raw pointer, which Numba's own do not take."""
        kind = memory.dtype
        is_float = isinstance(kind, types.Float)
        suffix = f"{'b' if operation == 'cas' else 'f' if is_float else 'u'}{kind.bitwidth}"
        register = {32: "rf", 64: "ld"}[kind.bitwidth][is_float]

        def generate(context: CUDATargetContext, builder: IRBuilder, sig: Signature, args: Sequence[Value]) -> Value:
            start, index, *values = args
            if operation == "add" and not is_float:  # NVVM then finds the state space; a generic atomic is much slower
                return builder.atomic_rmw("add", builder.gep(start, [index]), values[0], "monotonic")
            operands = [builder.ptrtoint(builder.gep(start, [index]), ir.IntType(64)), *values]
            shape = ir.FunctionType(values[0].type, [operand.type for operand in operands])
            text = f"atom.{operation}.{suffix} $0, [$1], {', '.join(f'${2 + n}' for n in range(count))};"
            return builder.asm(shape, text, f"={register},l,{f'{register},' * count}~{{memory}}", operands, True)

        return kind(memory, types.int64, *[kind] * count), generate

    def atomic_add(typing: CUDATypingContext, memory: Type, index: Type, amount: Type) -> _Definition:
        return atomic("add", memory, 1)

    def atomic_swap_if(
        typing: CUDATypingContext, memory: Type, index: Type, expected: Type, value: Type
    ) -> _Definition:
        return atomic("cas", memory, 2)

    scalars = {type_name(dtype): getattr(types, type_name(dtype)) for dtype in dtypes.ALL}
    on_pointers = start_of, offset, address, load_vector, store_vector, atomic_add, atomic_swap_if
    own = {each.__name__: intrinsic(each) for each in (select, quotient, bits_as, *on_pointers)}
    own |= {name: inline_assembly(instruction) for name, instruction in INSTRUCTIONS.items()}
    return {"__name__": __name__, "cuda": cuda, "libdevice": libdevice, "math": math, "types": types, **own, **scalars}
