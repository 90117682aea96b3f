"""A mixture-of-experts gate: compiled once, saved, loaded, and run at sizes that it has never seen.

Each token picks its best two of eight experts, and the gate lists the tokens that picked expert 3. How many there
are depends on the data, so the shapes of the outputs do too.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import dynvm

GATE = """
<ir_version: 10, opset_import: ["": 18]>
gate (float[batch, tokens, 64] x) => (int64[?, 3] routed, float[?] share)
<int64[1] two = {2}, int64 expert = {3}> {
    logits = MatMul(x, weights)
    shares = Softmax(logits)
    best, chosen = TopK(shares, two)
    mine = Equal(chosen, expert)
    by_axis = NonZero(mine)
    routed = Transpose(by_axis)
    share = GatherND(best, routed)
}"""


def main() -> None:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((64, 8), np.float32) / 8
    model = onnx.parser.parse_model(GATE)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "gate.dvm"
        dynvm.compile(model).save(path)
        executable = dynvm.load(path)
        print(f"{path.name}, {path.stat().st_size:,} bytes: {executable}\n")
    gate = dynvm.VirtualMachine(executable)

    for batch, tokens in (1, 0), (1, 1), (1, 7), (2, 37), (8, 512):
        x = rng.standard_normal((batch, tokens, 64), np.float32)
        routed, share = gate(x)
        expected = np.argwhere(np.argsort(-(x @ weights), kind="stable")[..., :2] == 3)
        np.testing.assert_array_equal(routed, expected)
        print(f"x {x.shape!s:14} -> routed {routed.shape!s:11} share {share.shape!s:9} as NumPy finds")


if __name__ == "__main__":
    main()
