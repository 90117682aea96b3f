"""What must hold for a random graph. Each check gives the names of the comparisons that it could make."""

import itertools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime

import dynvm
from dynvm.compiler import pipeline
from dynvm.compiler.passes import fusion
from dynvm.compiler.passes.counting import separate_counts
from dynvm.compiler.passes.expansion import expand_composites
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.ir import sizes
from dynvm.ir.sizes import Symbol
from dynvm.targets.cpu.target import CpuTarget
from dynvm.targets.registry import target_named
from dynvm.testing.audit import Audit
from dynvm.testing.harsh import STYLES
from dynvm.vm.devices import target_of
from tests.fuzz.exported_graphs import ExportedGraph
from tests.fuzz.onnx_graphs import count
from tests.fuzz.plans import EMPTY_SIZES, HARSH_SIZES, LONG_SIZES, SIZES
from tests.fuzz.typed_graphs import TypedGraph
from tests.support import GPU


def unoptimised(function):
    """One kernel for each operator as it is defined: nothing tuned, folded, shared, moved or fused."""
    steps = [expand_composites, separate_counts, remove_dead_code, fusion.fuse]
    with mock.patch.object(pipeline, "passes", lambda target: steps), mock.patch.object(fusion, "_MOST_MEMBERS", 0):
        return pipeline.compile_function(function, CpuTarget())


def reloaded(executable):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        executable.save(path := Path(folder, "model.dvm"))
        return dynvm.load(path)


def outcome(vm, feed):
    try:
        return vm.run(feed)
    except (dynvm.ShapeError, dynvm.DataError) as error:
        return error


def assert_close(what, actual, expected, tolerance=5e-4):
    assert not isinstance(actual, Exception), f"{what}: {actual!r}"
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        case = f"{what}, output {position}"
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, err_msg=case, strict=True)


def assert_inferred(function, inputs, outputs):
    """The arrays have the shapes of the function's types. A size that depends on data has one value, within bounds."""
    values, known = function.body.params + function.body.results, {}
    pairs = [pair for x, array in zip(values, inputs + outputs) for pair in zip(x.type.shape, array.shape, strict=True)]
    for size, real in pairs:
        if isinstance(size, Symbol):
            known.setdefault(size, real)
    for size, real in pairs:
        low, high = sizes.bounds(sizes.substitute(size, known))
        high = min(high, sizes.bounds(sizes.substitute(size.upper, known))[1]) if isinstance(size, Symbol) else high
        low = max(low, sizes.bounds(size)[0])
        assert low <= real <= high, f"inferred {sizes.format_size(size)}, from {low} to {high}, but it is {real}"


def check_typed(graph, gpu=False):
    function, made = graph.function, set()
    fresh = pipeline.compile_function(function, CpuTarget())
    plain, optimised, saved = (
        dynvm.VirtualMachine(each, threads=2) for each in (unoptimised(function), fresh, reloaded(fresh))
    )
    device = gpu and dynvm.VirtualMachine(
        reloaded(pipeline.compile_function(function, target_named(target_of(GPU)))), device=GPU
    )
    for free in SIZES + EMPTY_SIZES:
        feed = graph.feed(*free)
        expected, actual = outcome(plain, feed), outcome(optimised, feed)
        if isinstance(expected, Exception):
            # A bad index may go unreported where nothing reads the result; a bad size may not.
            assert isinstance(expected, dynvm.DataError) or isinstance(actual, Exception), f"lost {expected} at {free}"
            continue
        assert_close(f"optimised with unoptimised at {free}", actual, expected)
        assert_close(f"saved with fresh at {free}", outcome(saved, feed), actual, 0)
        assert_inferred(function, list(feed.values()), actual)
        made |= {"optimised with unoptimised", "saved with fresh", "inferred with real"}
        if device and free in (*SIZES[:2], SIZES[3], EMPTY_SIZES[graph.seed % 3]):
            assert_close(f"GPU with CPU at {free}", outcome(device, feed), actual)
            made.add("GPU with CPU")
    return made


def check_onnx(graph, gpu=False):
    options, proto = onnxruntime.SessionOptions(), graph.model()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Its own rewrites would be under test too otherwise.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    oracle = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    vm = dynvm.VirtualMachine(dynvm.compile(proto), threads=2)
    device = gpu and dynvm.VirtualMachine(dynvm.compile(proto, target_of(GPU)), device=GPU)
    for free in SIZES:
        expected = oracle.run(None, feed := graph.feed(*free))
        assert_close(f"dynvm with ONNX Runtime at {free}", outcome(vm, feed), expected)
        if device and free in SIZES[:2]:
            assert_close(f"GPU with ONNX Runtime at {free}", outcome(device, feed), expected)
    made = {"dynvm with ONNX Runtime", *["GPU with ONNX Runtime"] * gpu}
    made |= check_harsh("harsh data with float64", graph, vm, HARSH_SIZES)
    if device:
        made |= check_harsh("harsh data on the GPU with float64", graph, device, HARSH_SIZES[:1])
    if graph.seed % 6 == 1 and not {"quantised", "detail"} & set(graph.steps):  # those need float32
        half = ExportedGraph(graph.seed, graph.kept, half=True)
        half_vm = dynvm.VirtualMachine(dynvm.compile(half.model()), threads=2)
        made |= check_harsh("float16 with float64", half, half_vm, HARSH_SIZES)
    if graph.seed % 10 == 3 and not {"attention", "recurrence", "sequence", "linear"} & set(graph.steps):
        tensors = graph.inputs + graph.values
        small = [free for free in LONG_SIZES if 1 << 21 <= max(count(x, free) for x in tensors) <= 1 << 23]
        made |= check_harsh("a long axis with float64", graph, vm, small[:1], ["level"])
    return made


def check_harsh(what, graph, vm, all_sizes, styles=STYLES):
    """Each element must lie as near to a run in float64 as its own terms allow."""
    audit, judged = Audit(graph.model()), 0
    for free, style in itertools.product(all_sizes, styles):
        feed = graph.harsh_feed(style, *free)
        finding = audit.judge(feed, dict(zip((y.name for y in graph.outputs), vm.run(feed))))
        assert not finding.problem, f"{what}, {style} at {free}: {finding.problem}"
        judged += finding.judged
    return {what} if judged else set()


KINDS = {"typed": (TypedGraph, check_typed), "onnx": (ExportedGraph, check_onnx)}
