import pytest

import dynvm
from tests.support import assert_same, machine

torch = pytest.importorskip("torch")

from torch._higher_order_ops import map as map_rows  # noqa: E402
from torch._higher_order_ops import scan  # noqa: E402

from tests.frontend.torch.comparing import Call, agrees, exported, long, tensor  # noqa: E402


@long
def test_scan_and_map():
    def function(x):
        return scan(lambda total, row: (total + row, total * row), x.new_zeros(3), x), map_rows(torch.sin, x)

    agrees(function, (tensor(4, 3),), (tensor(1, 3),))


def test_derived_sizes_and_ranges():
    n = torch.export.Dim("n", max=8)
    program = torch.export.export(
        Call(lambda x, y: x + y[1:]), (tensor(3), tensor(4)), dynamic_shapes=(({0: n}, {0: n + 1}),)
    )
    vm = machine(program)
    assert_same(vm(tensor(5), tensor(6)), (tensor(5) + tensor(6)[1:]).numpy())
    for call in program.module(), vm:  # Tracing the slice has left a guard.
        with pytest.raises((AssertionError, dynvm.ShapeError), match=">= 2"):
            call(tensor(1), tensor(2))
    with pytest.raises(dynvm.ShapeError, match="is 2, but must be"):
        vm(tensor(4), tensor(2))
    with pytest.raises(dynvm.ShapeError, match="at most 8"):
        vm(tensor(9), tensor(10))


def test_a_changed_input_lasts_only_as_state():
    program, x = exported(lambda x: x.add_(1) * 2, tensor(3)), torch.zeros(2)
    with pytest.warns(UserWarning, match="changes its input 'inputs_0' in place"):
        assert machine(program)(x).tolist() == [2, 2]
    stream = machine(program, state={"inputs_0": "inputs_0.updated"}).stream({"inputs_0": x})
    assert [stream.run({})[0].tolist() for _ in range(2)] == [[2, 2], [4, 4]]
    assert x.tolist() == [0, 0]


def test_unsupported_operators_are_listed_at_once():
    with pytest.raises(dynvm.UnsupportedError, match=r"aten._fft_r2c.*aten.linalg_eig.*\n  at .*\n  at "):
        dynvm.compile(exported(lambda x: (torch.fft.rfft(x), torch.linalg.eig(x)[0]), tensor(3, 3)))


def test_narrow_weights_stay_narrow(tmp_path):
    module, x = torch.nn.Linear(256, 256).bfloat16(), tensor(2, 256).bfloat16()
    executable = dynvm.compile(torch.export.export(module, (x,)))
    executable.save(tmp_path / "narrow.dvm")
    assert (tmp_path / "narrow.dvm").stat().st_size < 256 * 256 * 4
    assert_same(dynvm.VirtualMachine(executable)(x).astype("float32"), module(x).detach().float().numpy(), 1e-2)


def test_a_buffer_with_two_names_is_one_state():
    class Shared(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2), persistent=False)
            self.inner = torch.nn.Module()
            self.inner.register_buffer("same", self.total)

        def forward(self, x):
            self.inner.same.add_(x)
            return self.total * 2

    stream = machine(torch.export.export(Shared(), (torch.ones(2),))).stream({})
    assert [stream.run({"x": torch.ones(2)})[0].tolist() for _ in range(2)] == [[4, 4], [6, 6]]
