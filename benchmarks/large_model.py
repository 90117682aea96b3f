"""The memory that compiling and saving a large model takes, beside the size of the model.

python -m benchmarks.large_model [GIGABYTES]

The model is a chain of products with random weights. It is written twice to a temporary folder: with external data,
and at a quarter of the size with its weights inside the protobuf, which cannot pass 2 GB.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

WIDTH = 2048
LAYER_BYTES = WIDTH * WIDTH * 2
PROGRAM = """import re, sys, time, dynvm
dynvm.compile(sys.argv[1]).save(sys.argv[2])
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def write_model(folder: Path, layers: int, external: bool) -> Path:
    weights = (np.random.default_rng(0).standard_normal((WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float16)
    ends = [helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT16, ["rows", WIDTH]) for at in (0, layers)]
    model = helper.make_model(helper.make_graph([], "chain", ends[:1], ends[1:]))
    with open(folder / "weights", "wb") as file:
        for layer in range(layers):
            weights[0, 0] = layer  # Equal weights would be stored once.
            tensor = model.graph.initializer.add(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT16)
            tensor.dims.extend(weights.shape)
            if external:
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="weights")
                tensor.external_data.add(key="offset", value=str(file.tell()))
                file.write(weights.data)
            else:
                tensor.raw_data = weights.tobytes()
            model.graph.node.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"y{layer}"]))
            model.graph.node.append(helper.make_node("Tanh", [f"y{layer}"], [f"x{layer + 1}"]))
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def main(gigabytes: float = 2.2) -> None:
    print("| weights | model, MB | saved file, MB | peak memory, MB | over the model | processor time, s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for title, share, external in ("external", 1, True), ("inside", 0.25, False):
        layers = max(round(gigabytes * share * 1e9 / LAYER_BYTES), 1)
        with tempfile.TemporaryDirectory() as folder:
            source, saved = write_model(Path(folder), layers, external), Path(folder) / "model.dvm"
            seconds, kilobytes = subprocess.check_output([sys.executable, "-c", PROGRAM, source, saved]).split()
            size, peak = layers * LAYER_BYTES, int(kilobytes) * 1024
            megabytes = " | ".join(f"{each / 1e6:.0f}" for each in (size, saved.stat().st_size, peak))
        print(f"| {title} | {megabytes} | {peak / size:.2f} | {float(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
