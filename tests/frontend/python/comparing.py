"""Compile many small expressions at once, and compare each with NumPy's value for it."""

import inspect
import warnings

import numpy as np

import dynvm
from dynvm import lang as dv
from tests.support import DEVICE, assert_same


def compiled(body, **specs):
    """`body` gives a list of outputs. `specs` are the annotations of its parameters."""

    def entry(*args):
        return tuple(body(**dict(zip(specs, args))))

    keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD
    entry.__signature__ = inspect.Signature([inspect.Parameter(n, keyword, annotation=s) for n, s in specs.items()])
    return dynvm.compile(dv.function(entry), target=DEVICE.removesuffix("-emulated"))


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
