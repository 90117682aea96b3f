"""Compiles a few lines of Python over arrays, with every size that is not given left symbolic."""

import inspect

import dynvm
from dynvm import lang as dv
from tests.support import assert_same

VECTOR, MATRIX, INTEGERS = dv.float32[None], dv.float32[None, None], dv.int64[None]


def executable_of(model, *types, device="cpu", **options):
    def entry(*inputs):
        return model(*inputs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    entry.__signature__ = inspect.Signature(
        [inspect.Parameter(f"x{position}", kind, annotation=each) for position, each in enumerate(types)]
    )
    return dynvm.compile(dv.function(entry), target=device.removesuffix("-emulated"), **options)


def machine_of(model, *types, device="cpu", **options):
    return dynvm.VirtualMachine(executable_of(model, *types, device=device, **options), threads=2, device=device)


def agrees(op, expected, *feeds, device="cpu", plain=True, **options):
    """Compiled once, and as plain Python, `op` gives what `expected` does for each tuple of arrays."""
    vm = machine_of(op, *(getattr(dv, x.dtype.name)[(None,) * x.ndim] for x in feeds[0]), device=device, **options)
    for feed in feeds:
        assert_same(vm(*feed), expected(*feed))
        if plain and sum(x.size for x in feed) < 2000:
            assert_same(op(*feed), expected(*feed))
