"""`dims=` pins or bounds the sizes of inputs."""

import numpy as np
import pytest

import dynvm
from dynvm import lang as dv
from tests.support import assert_same, model, noise

SUM = "g (float[batch, n] x, float[batch, ?] z) => (float[batch, ?] y) { y = Concat<axis = 1>(x, z) }"
batch, n = dv.dim("batch"), dv.dim("n")


@dv.function
def joined(x: dv.float32[batch, n], z: dv.float32[batch, None]):
    return dv.concatenate([x, z], axis=1)


@pytest.mark.parametrize("source", [model(SUM), joined], ids=["onnx", "python"])
def test_a_pinned_size_is_fixed_and_a_bounded_one_is_checked(source):
    executable = dynvm.compile(source, dims={"batch": np.int64(2), "n": (1, 4)})
    assert [spec.shape[0] for spec in executable.inputs + executable.outputs] == [2, 2, 2]
    vm, z = dynvm.VirtualMachine(executable), noise(2, 9)
    for size in 1, 4:
        assert_same(vm(noise(2, size), z), np.hstack([noise(2, size), z]))
    for size in 0, 5:
        with pytest.raises(dynvm.ShapeError, match=f"axis 1 of input 'x' is {size}, but n was compiled for 1 to 4"):
            vm(noise(2, size), z)
    with pytest.raises(dynvm.ShapeError, match="axis 0 must be 2, not 3"):
        vm(noise(3, 1), noise(3, 1))


def test_a_size_is_named_as_declared_or_as_shown():
    proto = model(SUM)
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "past + 1"
    for name in "past + 1", "past_1":
        assert dynvm.compile(proto, dims={name: 3, "z_1": 4}).outputs[0].shape[1] == 7


def test_a_pinned_size_settles_what_depends_on_it():
    proto = model("g (float[n, 3] x) => (float y) { y = Squeeze(x) }")
    assert dynvm.compile(proto).outputs[0].shape is None
    assert dynvm.compile(proto, dims={"n": 1}).outputs[0].shape == (3,)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"bacth": 1}, "no input has a size named 'bacth'\n  hint: those that vary are 'batch', 'n', 'z_1'"),
        ([("n", 1)], "dims must be a dict"),
        *(
            ({"n": bad}, "the size 'n' must be an integer from 0 up")
            for bad in (-1, 1.5, True, (3, 2), (1,), "4", 1 << 60)
        ),
    ],
)
def test_a_bad_limit_is_refused(dims, message):
    with pytest.raises(dynvm.InputError, match=message):
        dynvm.compile(model(SUM), dims=dims)
