import inspect
import zipfile

import numpy as np
import pytest

import dynvm
from tests.support import assert_same, machine

torch = pytest.importorskip("torch")

from dynvm.frontend.torch import converters, registry  # noqa: E402, F401
from tests.frontend.torch.comparing import agrees, exported, tensor  # noqa: E402


def test_each_converter_takes_the_arguments_of_its_schema():
    for name, converter in registry.CONVERTERS.items():
        if name.startswith("aten."):
            _, packet, overload = name.split(".")
            args, kwargs = registry.bind(getattr(getattr(torch.ops.aten, packet), overload)._schema, (), {})
            inspect.signature(converter.function).bind(*args, **kwargs, **dict.fromkeys(converter.context))


def test_sizes_from_data_and_sizes_of_0_and_1():
    def function(x):
        kept = x[x > 0]
        return kept.sort(descending=True)[0], x.new_zeros(kept.shape[0]) + x.shape[0] ** 0.5, x.long() // -2 < 0.5

    agrees(function, (tensor(9, 3),), (tensor(1, 1),), (tensor(0, 3),))


def test_causal_attention_with_shared_heads():
    def function(q, k):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    agrees(function, (tensor(2, 4, 3, 8), tensor(2, 2, 5, 8)))


def test_what_export_assumed_is_checked_also_from_a_file(tmp_path):
    program = exported(lambda x: x + 1 if x.shape[0] % 2 == 0 else x, tensor(4))
    torch.export.save(program, tmp_path / "even.pt2")
    for source in program, tmp_path / "even.pt2":
        vm = machine(source)
        assert_same(vm(tensor(6)), tensor(6).numpy() + 1)
        with pytest.raises(dynvm.ShapeError, match="must satisfy"):
            vm(tensor(5))

    with zipfile.ZipFile(tmp_path / "even.pt2") as old, zipfile.ZipFile(tmp_path / "odd.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"Symbol(", b"print("))
    with pytest.raises(dynvm.ModelError, match="is no size"):
        dynvm.compile(tmp_path / "odd.pt2")


def test_errors_name_the_line():
    vm = machine(exported(lambda x, at: x.index_select(0, at), tensor(4), torch.tensor([0, 1])))
    with pytest.raises(dynvm.DataError, match=r"index -1 cannot be negative\n  at \w+\.py:\d+ \(aten.index_select\)"):
        vm(tensor(4), [0, -1])


def test_buffers_are_state_and_containers_keep_their_structure(tmp_path):
    class Totals(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, given, *, factor):
            self.total[1:] += given["x"]
            return {"scaled": self.total * factor, "rest": [None, given["x"] + 1]}

    module, x = Totals(), torch.ones(2)
    executable = dynvm.compile(torch.export.export(module, ({"x": x},), {"factor": 2}))
    module.total.zero_()
    executable.save(tmp_path / "totals.dvm")
    vm = dynvm.VirtualMachine(dynvm.load(tmp_path / "totals.dvm"))
    np.testing.assert_equal(vm({"x": x}, factor=2), {"scaled": [2, 4, 4], "rest": [None, [2, 2]]})
    with pytest.raises(dynvm.InputError, match="factor must be 2"):
        vm({"x": x}, factor=3)
    stream = vm.stream({})
    assert [stream.run({"given_x": x})[0].tolist() for _ in range(2)] == [[2, 4, 4], [2, 6, 6]]


def test_control_flow():
    def function(x):
        (y,) = torch.while_loop(lambda y: y.abs().sum() < 50, lambda y: (y * 2,), (x,))
        return torch.cond(y.sum() > 0, torch.sin, torch.neg, (y,))

    agrees(function, (tensor(4),), (-tensor(4),), (tensor(1) * 1e4,))
