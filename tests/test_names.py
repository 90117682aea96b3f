"""Whatever users call their tensors, sizes and nodes is only text, on every target."""

import keyword
import random

import numpy as np
import onnx
import pytest

import dynvm
from dynvm import kernels as dk
from dynvm import lang as dv
from tests.support import CUDA, assert_same, model, noise

OPENCL = "kernel __kernel global __local constant half float4 uint get_local_id barrier M_PI NAN GROUP TURNS fma"
C = "int long static switch goto register sizeof struct typedef NULL main _Bool __FILE__"
PTX = "WARP_SZ .entry %tid.x ld.global.f32 bra ret %r1 $L__BB0_1"
OURS = "status site first thread turn cuda libdevice range int64 select in0 in0_ in0_buffer out0 n0 dynvm_kernel"
AWKWARD = ['"; for\n', "'", "*/", "//", "\\", "\n#define x\n", "{0}", "%s", "重み", "é", "a b", "1", "_", "__"]
NAMES = [*f"{OPENCL} {C} {PTX} {OURS}".split(), *keyword.kwlist, *AWKWARD]
everywhere = pytest.mark.parametrize("device", ["cpu", CUDA, "opencl"])


@everywhere
def test_in_an_onnx_model(device):
    """The kernels are the same for all names, so every name can be tried."""
    names = random.Random(0).sample(NAMES, len(NAMES))
    for start in range(-6, len(names) - 6, 7):
        x, at, between, y, rows, count, node = (names[start + n] for n in range(7))
        proto = model("g (float[n, 3] x, int64[m] at) => (float[m, 3] y) { t = Gather(x, at) y = Neg(t) }")
        renamed = {"x": x, "at": at, "t": between, "y": y}
        for each in proto.graph.node:
            each.input[:], each.output[:] = ([renamed[name] for name in side] for side in (each.input, each.output))
        for value, size in zip([*proto.graph.input, *proto.graph.output], (rows, count, count)):
            value.name, value.type.tensor_type.shape.dim[0].dim_param = renamed[value.name], size
        proto.graph.node[0].name = node
        onnx.checker.check_model(proto)
        executable = dynvm.compile(proto, device.removesuffix("-emulated"))
        vm = dynvm.VirtualMachine(executable, device=device)
        assert [spec.name for spec in executable.inputs + executable.outputs] == [x, at, y]
        assert_same(vm.run({x: noise(4, 3), at: [3, 0]}), [-noise(4, 3)[[3, 0]]])
        with pytest.raises(dynvm.DataError, match="index 9 is out of range"):
            vm.run({x: noise(4, 3), at: [9]})


@everywhere
@pytest.mark.parametrize("part", range(3))
def test_in_a_schedule(device, part):
    """Here names reach the kernel: each is that of a stage within it, and some are those of inputs and of a size."""
    names = random.Random(1).sample(NAMES, len(NAMES))[part::3]
    size = dv.dim(["kernel", "status", "重み"][part])
    x, y = (dk.placeholder((size,), name=name) for name in names[:2])
    stages = [dk.compute((size,), lambda range: x[range] - y[range], names[2])]

    def step(before, name):
        return dk.compute((size,), lambda int64: before[int64] + 1, name)

    for name in names[3:]:
        stages.append(step(stages[-1], name))
    s, out = dk.Schedule(stages[-1]), np.empty(2, np.float32)
    for stage in reversed(stages[:-1]):
        s[stage].compute_at(s[stages[-1]].axes[0])
    if device != "cpu":
        s[stages[-1]].bind(s[stages[-1]].axes[0], "block")
    dk.build(s, [x, y, stages[-1]], device.removesuffix("-emulated"), device=device)([5, 7], [1, 2], out)
    assert out.tolist() == [3 + len(stages), 4 + len(stages)]
