"""A peer's own process, so that it may crash. It is run as a script, and imports nothing of dynvm.

It reads `(key, model or None, feed or None)` and answers `(outputs, None)` or `(None, why not)`.
"""

import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any


def onnxruntime(model: bytes | str) -> Any:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Both would trust the declared shapes and the names of sizes, which real files get wrong.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def reference(model: bytes | str) -> Any:
    import onnx.reference

    return onnx.reference.ReferenceEvaluator(
        onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)
    )


def serve(open_session: Callable[[bytes | str], Any]) -> None:
    answers, sessions = os.fdopen(os.dup(1), "wb"), {}
    os.dup2(2, 1)  # what a peer prints is no answer
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        key, model, feed = pickle.load(sys.stdin.buffer)
        try:
            if model is not None:
                sessions[key] = open_session(model)
            answer: tuple[list[object] | None, str | None] = [] if feed is None else sessions[key].run(None, feed), None
        except Exception as error:
            answer = None, " ".join(str(error).split())[:400] or type(error).__name__
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve({"onnxruntime": onnxruntime, "reference": reference}[sys.argv[1]])
