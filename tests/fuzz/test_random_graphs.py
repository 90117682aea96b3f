"""A few of the graphs that `make fuzz` checks, and the fuzzer's own work: finding, shrinking and surviving faults."""

import os

import attrs
import pytest

from dynvm.compiler import pipeline
from dynvm.ir.graph import rewrite_nodes
from dynvm.ops.running import CumSum
from tests.fuzz.exported_graphs import PATTERNS
from tests.fuzz.running import Worker, attempt, graph_of, report

ON_GPU = 2


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph(seed):
    made, failure = attempt(seed, gpu=seed == ON_GPU)
    if failure:
        pytest.fail(report(seed, seed == ON_GPU, failure), pytrace=False)
    assert made


@pytest.mark.parametrize("pattern", sorted(set(PATTERNS)))
def test_what_exporters_write(pattern):
    seed = next(seed for seed in range(31, 10_000, 2) if pattern in graph_of(seed).steps[:1])
    if failure := attempt(seed, [0])[1]:
        pytest.fail(report(seed, False, failure), pytrace=False)


def test_a_faulty_pass_is_found_and_its_graph_shrunk(monkeypatch):
    def rule(node):
        flipped = isinstance(node.op, CumSum) and attrs.evolve(node.op, reverse=not node.op.reverse)
        return [attrs.evolve(node, op=flipped or node.op)]

    passes = pipeline.passes
    monkeypatch.setattr(pipeline, "passes", lambda target: [lambda f: rewrite_nodes(f, rule), *passes(target)])
    seeds = (seed for seed in range(0, 1000, 2) if graph_of(seed).steps[2:] == ["cumsum"])
    seed, failure = next((seed, failure) for seed in seeds if (failure := attempt(seed)[1]))
    text = report(seed, False, failure)
    assert text.startswith(f"seed {seed} ") and "steps [2]: cumsum\n" in text and "optimised with unoptimised" in text


def test_a_crash_is_one_failure():
    worker = Worker(os._exit)
    assert worker.attempt(1) == (set(), "the process crashed or hung")
    worker.task = abs
    assert worker.attempt(-1) == 1
    worker.close()
