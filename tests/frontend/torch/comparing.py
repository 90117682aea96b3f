"""Exports a function or a module, and compares dynvm with eager PyTorch."""

import os

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.support import assert_same, machine, noise

LONG = bool(os.environ.get("DYNVM_TEST_LONG"))
long = pytest.mark.skipif(not LONG, reason="`make test-torch` runs it")


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def tensor(*shape, **options):
    return torch.from_numpy(noise(*shape, **options))


def exported(function, *inputs):
    """With every size left open that PyTorch can leave open."""
    open_sizes = tuple((torch.export.Dim.AUTO,) * x.ndim for x in inputs)
    return torch.export.export(Call(function), inputs, dynamic_shapes=(open_sizes,))


def agrees(function, example, *others, tolerance=1e-5):
    """Compile once for the `example` inputs, and compare on those and on the `others`. Gives the VM."""
    program = exported(function, *example)
    vm = machine(program)
    for inputs in example, *others:
        actual = vm.run(dict(zip(program.graph_signature.user_inputs, inputs)))
        expected = pytree.tree_leaves(function(*(x.clone() for x in inputs)))
        assert_same(actual, [x.detach().numpy() for x in expected], tolerance)
    return vm
