import subprocess
import sys

import pytest

from tests.reliability.processes import LONG, ROOT, on_linux

COUNTS = dict.fromkeys(["dvm", "text", "onnx"], 10_000 if LONG else 150)
COUNTS |= {"model": 1000, "operator": 3000} if LONG else {"model": 20}


@on_linux
@pytest.mark.parametrize("reader", COUNTS)
def test_a_damaged_file_is_read_or_refused(reader):
    count = COUNTS[reader]
    command = [sys.executable, "-m", "tests.reliability.mutations", reader, str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert count // 10 < int(done.stdout) < count
