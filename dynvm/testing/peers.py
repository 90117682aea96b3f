"""Other engines, as oracles. Each runs in a process of its own, since ONNX Runtime can abort on an empty tensor."""

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dynvm.errors import InputError, UnsupportedError
from dynvm.ort.switching import is_switched, real_folders, unswitched

TITLES = {"onnxruntime": "ONNX Runtime", "reference": "onnx.reference"}
_PATIENCE = 120  # seconds for one answer


class PeerError(Exception):
    """The peer refused, crashed or hung."""


class Peer:
    def __init__(self, name: str) -> None:
        if name not in TITLES:
            raise InputError(f"there is no peer {name!r}\n  hint: the peers are 'onnxruntime' and 'reference'")
        if name == "onnxruntime" and not (real_folders() if is_switched() else importlib.util.find_spec(name)):
            hint = "pip install onnxruntime, or check against 'reference'"
            raise UnsupportedError(f"ONNX Runtime is not installed\n  hint: {hint}")
        self.name, self.title = name, TITLES[name]
        self._process: subprocess.Popen[bytes] | None = None
        self._keys: dict[bytes | str, int] = {}  # of the models that the process has open

    def run(self, model: bytes | str, feed: Mapping[str, object] | None) -> list[Any]:
        """The outputs of a model, given as bytes or a path. Without a feed, it is only opened."""
        if model not in self._keys:
            self._ask(len(self._keys), model, None)
            self._keys[model] = len(self._keys)
        outputs = self._ask(self._keys[model], None, feed)
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in outputs]

    def _ask(self, *request: object) -> list[Any]:
        if self._process is None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), self.name]
            pipe = subprocess.PIPE
            real = unswitched(os.environ)  # or else dynvm might be compared with itself
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=real)
        assert self._process.stdin and self._process.stdout
        timer = threading.Timer(_PATIENCE, self._process.kill)
        timer.start()
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            outputs, problem = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise PeerError("it crashed or hung") from None
        finally:
            timer.cancel()
        if problem:
            raise PeerError(problem)
        return outputs

    def close(self) -> None:
        process, self._process, self._keys = self._process, None, {}
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()
