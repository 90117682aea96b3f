import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_expert_gate_runs_at_every_size(capsys):
    runpy.run_path(str(EXAMPLES / "expert_gate.py"), run_name="__main__")
    assert capsys.readouterr().out.count("as NumPy finds") == 5
