"""Compiles a few lines of Python over arrays, with every size that is not given left symbolic."""

import numpy as np

import dynvm
from dynvm import lang as dv
from dynvm.compiler.pipeline import compile_function
from dynvm.gpu.target import CudaTarget
from dynvm.ir.dtypes import dtype_of
from dynvm.ir.graph import Function, TensorType, Value
from dynvm.ir.sizes import Symbol
from dynvm.ops.builder import Builder, Tensor
from dynvm.ops.custom.building import checking
from tests.support import assert_same

VECTOR, MATRIX, INTEGERS = (np.float32, (None,)), (np.float32, (None, None)), (np.int64, (None,))


def executable_of(model, *types, device="cpu", checked=False):
    params = tuple(
        Value(TensorType(dtype_of(dtype), tuple(Symbol("n") if s is None else s for s in shape)), f"x{position}")
        for position, (dtype, shape) in enumerate(types)
    )
    with Builder().active() as builder, checking(checked):
        result = model(*(dv.Array(Tensor(param)) for param in params))
    results = [each.tensor for each in (result if isinstance(result, tuple) else [result])]
    symbols = tuple(size for param in params for size in param.type.shape if isinstance(size, Symbol))
    function = Function(builder.block(results, params, symbols), tuple(f"y{at}" for at in range(len(results))))
    return compile_function(function, None if device == "cpu" else CudaTarget())


def machine_of(model, *types, device="cpu", checked=False):
    return dynvm.VirtualMachine(executable_of(model, *types, device=device, checked=checked), threads=2, device=device)


def agrees(op, expected, *feeds, device="cpu", checked=False, plain=True):
    """Compiled once, and as plain Python, `op` gives what `expected` does for each tuple of arrays."""
    vm = machine_of(op, *((x.dtype, (None,) * x.ndim) for x in feeds[0]), device=device, checked=checked)
    for feed in feeds:
        assert_same(vm(*feed), expected(*feed))
        if plain and sum(x.size for x in feed) < 2000:
            assert_same(op(*feed), expected(*feed))
