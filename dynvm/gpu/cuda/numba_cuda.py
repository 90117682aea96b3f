"""Numba-CUDA source to PTX, with no GPU or driver. Nothing else touches Numba."""

import functools
import importlib.metadata
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dynvm import cache
from dynvm.errors import UnsupportedError
from dynvm.gpu.cuda.source import type_name
from dynvm.gpu.target import CudaTarget
from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType, bool_, uint8

_MISSING = "compiling for 'cuda' needs dynvm's cuda extra: {}\n  hint: in dynvm's folder, run pip install '.[cuda]'"


def to_ptx(source: str, name: str, params: Sequence[DType], target: CudaTarget) -> bytes:
    """The PTX for the function `name` that `source` defines. It is the same in every process."""
    key = cache.digest("ptx", _toolchain(), repr(target), source, repr(list(params)))
    return cache.cached(key, lambda: _compile(source, name, params, target).encode())


@functools.cache
def _toolchain() -> str:
    try:
        versions = [*map(importlib.metadata.version, ("numba", "numba-cuda")), _nvvm_version()]
    except importlib.metadata.PackageNotFoundError as error:
        raise UnsupportedError(_MISSING.format(f"{error.name} is not installed")) from None
    with open(__file__, "rb") as own:
        return cache.digest(*versions, own.read())


def _nvvm_version() -> str:
    try:
        return importlib.metadata.version("nvidia-nvvm")
    except importlib.metadata.PackageNotFoundError:  # Numba then uses a CUDA toolkit installed on the system
        nvvm = _namespace()["cuda"].cudadrv.nvvm
        try:
            return repr(nvvm.NVVM().get_version() + nvvm.NVVM().get_ir_version())
        except nvvm.NvvmSupportError as error:
            raise UnsupportedError(_MISSING.format(error)) from None


def limited(ptx: bytes, registers: int | None) -> bytes:
    """`ptx`, with at most so many registers for each thread."""
    return re.sub(rb"(\.entry \w+\([^)]*\))", rb"\1\n.maxnreg %d" % registers, ptx, count=1) if registers else ptx


def _compile(source: str, name: str, params: Sequence[DType], target: CudaTarget) -> str:
    scope = dict(_namespace())
    exec(compile(source, f"<{name}>", "exec"), scope)  # our own text, which holds no name of the user's
    cuda, types = scope["cuda"], scope["types"]

    def numba_type(dtype: DType) -> Any:
        if dtype.kind != "pointer":
            return scope[dtype.name]
        return types.CPointer(scope[(uint8 if dtype.target is bool_ else dtype.target).name])

    ptx, _ = cuda.compile_ptx(scope[name], tuple(map(numba_type, params)), device=False, cc=target.capability)
    ptx = re.sub(r"^(//.*|\.common .*NumbaEnv.*)\n", "", ptx, flags=re.MULTILINE)
    ptx = ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], name)
    numbers = itertools.count()
    rename = functools.cache(lambda old: f"symbol{next(numbers)}")  # Numba's own hold process-wide counters
    return re.sub(r"(?<![\w$])(_ZN|_cudapy_)[\w$]+", lambda found: rename(found[0]), ptx)


@functools.cache
def _namespace() -> dict[str, Any]:
    if not hasattr(np, "row_stack"):  # which NumPy 2.5 removed, and numba-cuda still overloads
        np.row_stack = np.vstack
    try:
        from llvmlite import ir
        from numba import cuda
        from numba.cuda import libdevice, types
        from numba.cuda.extending import intrinsic
    except ImportError as error:
        raise UnsupportedError(_MISSING.format(error)) from None

    def plain(kind: Any) -> Any:
        return types.unliteral(kind)

    def select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
        return plain(a)(types.boolean, plain(a), plain(a)), lambda context, builder, sig, args: builder.select(*args)

    def quotient(typing: Any, a: Any, b: Any) -> Any:
        kind = plain(a)
        return kind(kind, kind), lambda context, builder, sig, args: (builder.sdiv if kind.signed else builder.udiv)(
            *args
        )

    def bits_as(typing: Any, value: Any, like: Any) -> Any:
        return like(plain(value), like), lambda context, builder, sig, args: builder.bitcast(args[0], args[1].type)

    def atomic(operation: str, memory: Any, count: int) -> Any:
        """An atomic on an element of a raw pointer, which Numba's own do not take, or of an array."""
        kind = memory.dtype
        is_float = isinstance(kind, types.Float)
        suffix = f"{'b' if operation == 'cas' else 'f' if is_float else 'u'}{kind.bitwidth}"
        register = {32: "rf", 64: "ld"}[kind.bitwidth][is_float]

        def generate(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            start, index, *values = args
            if isinstance(memory, types.Array):
                start = context.make_array(memory)(context, builder, start).data
            operands = [builder.ptrtoint(builder.gep(start, [index]), ir.IntType(64)), *values]
            shape = ir.FunctionType(values[0].type, [operand.type for operand in operands])
            text = f"atom.{operation}.{suffix} $0, [$1], {', '.join(f'${2 + n}' for n in range(count))};"
            return builder.asm(shape, text, f"={register},l,{f'{register},' * count}~{{memory}}", operands, True)

        return kind(memory, types.int64, *[kind] * count), generate

    def atomic_add(typing: Any, memory: Any, index: Any, amount: Any) -> Any:
        return atomic("add", memory, 1)

    def atomic_swap_if(typing: Any, memory: Any, index: Any, expected: Any, value: Any) -> Any:
        return atomic("cas", memory, 2)

    own = {each.__name__: intrinsic(each) for each in (select, quotient, bits_as, atomic_add, atomic_swap_if)}
    scalars = {type_name(dtype): getattr(types, type_name(dtype)) for dtype in dtypes.ALL}
    return {"__name__": __name__, "cuda": cuda, "libdevice": libdevice, "math": math, "types": types, **own, **scalars}
