"""`dynvm.testing.check` and the command, with eager PyTorch as the oracle."""

import pytest
from click.testing import CliRunner

from dynvm import testing
from dynvm.cli import main

torch = pytest.importorskip("torch")

from dynvm.frontend.torch import registry  # noqa: E402
from tests.frontend.torch.comparing import exported, long, tensor  # noqa: E402


class Ranking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x):
        self.calls.add_(1)
        return x[x > 0].argsort(), None, x.reshape(-1, 2).topk(1).indices * self.calls


@long
def test_the_command_checks_a_file(tmp_path):
    program = torch.export.export(Ranking(), (tensor(8),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "ranking.pt2")
    result = CliRunner().invoke(main, ["check", str(tmp_path / "ranking.pt2"), "--examples", "25"])
    assert result.exit_code == 0, result.output
    assert "no fault against PyTorch" in result.output and "size at test_check.py:" in result.output


def test_a_wrong_converter_is_a_fault(monkeypatch):
    from dynvm.frontend.torch import converters  # noqa: F401

    monkeypatch.setitem(registry.CONVERTERS, "aten.abs.default", registry.Converter(lambda x: x))
    with pytest.raises(testing.Fault, match="dynvm and PyTorch differ: in output 'output'") as caught:
        testing.check(exported(torch.abs, tensor(4)), examples=40, sizes={"inputs_0_0": (0, 3)})
    assert caught.value.feed["inputs_0"].min() < 0
