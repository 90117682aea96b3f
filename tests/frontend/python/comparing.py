"""Compile many small expressions at once, and compare each with NumPy's value for it."""

import warnings

import numpy as np

import dynvm
from dynvm import lang as dv
from dynvm.compiler.pipeline import compile_function
from dynvm.frontend.python import tracing
from dynvm.frontend.python.arrays import as_tensor
from dynvm.gpu.target import CudaTarget
from dynvm.ir.graph import Function, TensorType, Value
from dynvm.ir.sizes import Symbol
from dynvm.ops.builder import Builder, Tensor
from tests.support import DEVICE, assert_same


def trace(body, **specs):
    builder, symbols = Builder(), {}
    params = tuple(
        Value(TensorType(s.dtype, tuple(Symbol("s") if a is None else a for a in s.shape)), n) for n, s in specs.items()
    )
    symbols = {a: a for p in params for a in p.type.shape if isinstance(a, Symbol)}
    token = tracing.bindings.set(symbols)
    try:
        with builder.active():
            results = [as_tensor(r) for r in body(**{p.name: dv.Array(Tensor(p)) for p in params})]
    finally:
        tracing.bindings.reset(token)
    return Function(builder.block(results, params, tuple(symbols)), tuple(f"o{i}" for i in range(len(results))))


def compiled(body, **specs):
    return compile_function(trace(body, **specs), None if DEVICE == "cpu" else CudaTarget())


def machine(body, **specs):
    return dynvm.VirtualMachine(compiled(body, **specs), device=DEVICE)


def _flat(value):
    return list(value) if isinstance(value, (tuple, list)) else [value]


class Table:
    """Expressions in which `xp` is `dynvm.lang` or NumPy. A pair has ours first, and then NumPy's spelling."""

    def __init__(self, cases, constants=None, **specs):
        self.cases = [(case, case) if isinstance(case, str) else case for case in cases]
        self.names = {"np": np, **(constants or {})}
        self.labels = []
        self.vm = machine(self._body, **specs)

    def _body(self, **inputs):
        results = [(ours, _flat(eval(ours, {"xp": dv, **self.names, **inputs}))) for ours, _ in self.cases]
        self.labels = [ours for ours, parts in results for _ in parts]
        return [dv.asarray(part) for _, parts in results for part in parts]

    def check(self, **inputs):
        with warnings.catch_warnings(action="ignore"):
            expected = [x for _, theirs in self.cases for x in _flat(eval(theirs, {"xp": np, **self.names, **inputs}))]
        for label, actual, wanted in zip(self.labels, self.vm.run(inputs), expected, strict=True):
            try:
                assert_same(actual, np.asarray(wanted))
            except AssertionError as fault:
                raise AssertionError(f"{label} on {[np.shape(x) for x in inputs.values()]}: {fault}") from None
