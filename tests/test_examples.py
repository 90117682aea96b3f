import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_expert_gate_runs_at_every_size(capsys):
    runpy.run_path(str(EXAMPLES / "expert_gate.py"), run_name="__main__")
    assert capsys.readouterr().out.count("as NumPy finds") == 5


def test_the_tree_lstm_agrees_with_numpy_on_every_tree(capsys):
    runpy.run_path(str(EXAMPLES / "tree_lstm.py"), run_name="__main__")
    assert capsys.readouterr().out.count("as with NumPy") == 4
