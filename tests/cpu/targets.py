"""The processors to generate code for: this one, and narrower ones that it can stand in for."""

import pytest

import dynvm
from dynvm.compiler.pipeline import compile_function
from dynvm.cpu.detection import host
from dynvm.cpu.processor import Processor
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.targets.cpu.target import CpuTarget

_NARROWER = {"sse2": "", "avx2": "+avx,+avx2,+fma"}
TARGETS = {"host": host()} | {
    name: target
    for name, features in _NARROWER.items()
    if host().is_x86 and (target := Processor(host().triple, "x86-64", features)).runs_on(host())
}
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def machine_for(proto, target):
    return dynvm.VirtualMachine(compile_function(import_onnx(proto), CpuTarget(target)), threads=2)
