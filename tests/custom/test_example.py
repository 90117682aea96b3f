import inspect
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_op.py"


def test_run_length_encoding_runs_everywhere_and_is_short(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.count("as NumPy finds") == 3
    lines = EXAMPLE.read_text().splitlines(keepends=True)
    assert len(inspect.getblock(lines[lines.index("@dv.operator\n") :])) < 30
