import itertools
import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import dynvm
from dynvm.cli import main
from tests.support import machine, model, noise

LAYERS = model(
    "g (float[n, 32] x) => (float[n, 32] y) { a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) y = Relu(c) }",
    w=noise(32, 32),
)


def test_a_profile_counts_each_kernels_calls_and_work(tmp_path):
    dynvm.compile(LAYERS).save(tmp_path / "layers.dvm")
    found = dynvm.profile(dynvm.VirtualMachine(dynvm.load(tmp_path / "layers.dvm")), {"x": noise(10, 32)}, seconds=0)
    (kernel,) = found.kernels
    assert (kernel.calls, kernel.flops) == (2, 2 * (2 * 10 * 32 * 32 + 10 * 32))
    assert kernel.bytes >= 2 * 4 * (2 * 10 * 32 + 32 * 32) and len(kernel.nodes) == 4
    assert kernel.shapes.startswith("10x32, ") and kernel.shapes.endswith("-> 10x32")
    assert found.allocations == 2 and found.peak_bytes >= 2 * 10 * 32 * 4
    assert found.seconds == pytest.approx(kernel.seconds + found.allocation_seconds + found.overhead)


def test_a_profile_tells_serial_work_from_shared_work_even_on_one_thread():
    vm = dynvm.VirtualMachine(dynvm.compile(LAYERS), threads=1)
    small, large = (dynvm.profile(vm, {"x": noise(rows, 32)}, seconds=0) for rows in (2, 4000))
    assert small.kernels[0].most_threads == 1 and small.serial_seconds == pytest.approx(small.seconds)
    assert large.kernels[0].most_threads >= 16 and 0 <= large.kernels[0].serial_seconds < large.kernels[0].seconds
    assert large.serial_seconds < large.seconds and "of that is serial" in large.table()


def test_the_commands_print_figures_and_write_a_trace(tmp_path):
    onnx.save(LAYERS, path := str(tmp_path / "layers.onnx"))
    np.savez(feed := str(tmp_path / "feed.npz"), x=noise(3, 32))
    given, trace = [path, "-i", feed, "--seconds", "0"], tmp_path / "trace.json"
    assert "of 3 runs" in CliRunner().invoke(main, ["bench", *given]).output
    assert "3x32" in CliRunner().invoke(main, ["profile", *given, "--trace", str(trace)]).output
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"].split("+")[-1] for event in events] == ["allocate", "max"] * 2
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(events))


@pytest.mark.parametrize("measure", [dynvm.bench, dynvm.profile])
def test_bad_arguments_are_refused(measure):
    with pytest.raises(dynvm.InputError, match="missing input x"):
        measure(machine(LAYERS), {})
    with pytest.raises(dynvm.InputError, match="seconds must be"):
        measure(machine(LAYERS), {}, seconds=-1)
    with pytest.raises(dynvm.InputError, match="expected a dynvm"):
        measure(LAYERS, {})


def test_the_emulator_gives_launches_waits_and_each_kernels_costs():
    graph = "g (float[n, 64] x) => (float[64, ?] y, float[?, 64] z) { y = Transpose(x) z = Relu(x) }"
    found = dynvm.profile(machine(model(graph), "cuda-emulated"), {"x": noise(64, 64)}, seconds=0)
    costs = {kernel.title: kernel.costs for kernel in found.kernels}
    (strided,), (plain,) = (
        [each for title, each in costs.items() if (title == "transpose") == side] for side in (1, 0)
    )
    assert (found.launches, found.waits) == (1, 1)
    assert plain.sectors == plain.least_sectors == 2 * 64 * 64 * 4 // 32 < strided.sectors
    assert 0 < plain.registers <= 64 and plain.spill_bytes == 0
    assert "1,024 sectors, of at least 1,024" in found.table() and "launches a run: 1; waits: 1" in found.table()
