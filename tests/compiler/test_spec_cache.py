"""Kernels are cached by their specs."""

from unittest import mock

import numpy as np
import onnx.parser
import pytest

import dynvm
from dynvm.compiler.lowering import caching, prologues
from dynvm.compiler.lowering.kernel_specs import KernelSpec, Step
from dynvm.compiler.lowering.launches import LaunchSpec
from dynvm.ops.sources import Reshape
from dynvm.system import cache
from dynvm.targets.cpu.target import CpuTarget


@pytest.fixture
def lowered(tmp_path):
    """Counts the kernels that are lowered, from an empty cache on."""
    with (
        mock.patch.object(cache, "path_of", lambda key: tmp_path / key[:2] / key[2:]),
        mock.patch("dynvm.vm.runtime.built_meanwhile", mock.MagicMock()),
        mock.patch.object(prologues, "procedure_of", wraps=prologues.procedure_of) as counted,
    ):
        yield counted


def scaling(factor):
    graph = f"g (float[n] x) => (float[n] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')


def test_a_second_compile_lowers_nothing(lowered, tmp_path):
    dynvm.compile(scaling(2.0)).save(tmp_path / "first.dvm")
    dynvm.compile(scaling(2.0)).save(tmp_path / "second.dvm")
    assert lowered.call_count == 1
    assert (tmp_path / "first.dvm").read_bytes() == (tmp_path / "second.dvm").read_bytes()


def test_another_constant_processor_or_dynvm_is_lowered_anew(lowered):
    dynvm.compile(scaling(2.0))
    dynvm.compile(scaling(3.0))
    dynvm.compile(scaling(2.0), cpu="x86-64")
    with mock.patch.object(cache, "own_code", lambda: "newer"):
        dynvm.compile(scaling(2.0))
    assert lowered.call_count == 4


def test_kernels_that_differ_in_a_constant_give_their_own_results():
    x = np.arange(3, dtype=np.float32)
    for factor in 2.0, 3.0, 2.0:
        (y,) = dynvm.VirtualMachine(dynvm.compile(scaling(factor))).run({"x": x})
        np.testing.assert_array_equal(y, x * factor)


class Foreign(Reshape):
    """Its code could change without dynvm's."""


def test_an_operator_from_outside_has_no_key():
    def key(op):
        return caching._key_of(LaunchSpec(KernelSpec((), (Step(op, (), ()),), ()), ()), CpuTarget())

    assert key(Reshape((1,)))
    assert key(Foreign((1,))) is None
