"""Runs a script as a kernel, and an operator as a model, with every size left symbolic."""

import functools

import attrs
import numpy as np

import dynvm
from dynvm.compiler.pipeline import compile_function
from dynvm.cpu.detection import host
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import dtype_of
from dynvm.ir.graph import Function, TensorType, Value
from dynvm.ir.sizes import Symbol
from dynvm.ops.builder import Builder, Tensor, apply
from dynvm.ops.primitive import ScriptOp
from dynvm.targets.cpu.target import CpuTarget


def graph_of(build, *types):
    """The function that `build` makes of inputs of these `(dtype, shape)`. A size of None is symbolic."""
    params = tuple(
        Value(TensorType(dtype_of(dtype), tuple(Symbol("n") if s is None else s for s in shape)), f"x{position}")
        for position, (dtype, shape) in enumerate(types)
    )
    with Builder().active() as builder:
        result = build(*map(Tensor, params))
    symbols = tuple(size for param in params for size in param.type.shape if isinstance(size, Symbol))
    return Function(builder.block([result], params, symbols), ("y",))


def machine_of(op, *types, target=None):
    return dynvm.VirtualMachine(
        compile_function(graph_of(functools.partial(apply, op), *types), CpuTarget(target or host())), threads=2
    )


@attrs.frozen
class RunScript(ScriptOp):
    """Calls `body(*inputs, out)`, where `out` starts as a copy of the first operand."""

    body: object

    @script
    def shape(self, initial, *inputs):
        return initial.shape

    @script
    def kernel(self, initial, *rest):
        source, target = initial.reshape(initial.size), rest[-1].reshape(initial.size)
        for i in range(initial.size):
            target[i] = source[i]
        self.body(*rest)


@functools.cache
def _machine(body, types, target):
    return machine_of(RunScript(body), *types, target=target)


def run_compiled(body, *arrays, target=None):
    """What `body` leaves in its last argument."""
    *inputs, out = arrays
    types = tuple((array.dtype, (None,) * array.ndim) for array in (out, *inputs))
    return _machine(body, types, target)(out, *inputs)


def run_plain(body, *arrays):
    *inputs, out = (np.array(array) for array in arrays)
    body(*inputs, out)
    return out
