"""`dynvm.bench`: how long a run takes."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import attrs

from dynvm.errors import InputError
from dynvm.explaining.units import in_seconds
from dynvm.vm.machine import VirtualMachine

T = TypeVar("T")
_FEWEST_RUNS = 4  # the first, which is cold, and enough others to have a median
_MOST_RUNS = 10_000_000  # so that the list of times stays of a modest size


@attrs.frozen
class Timing:
    """Seconds for one call: the `first`, and then the `median`, `fastest` and 90th percentile of `runs` more."""

    first: float
    median: float
    fastest: float
    percentile_90: float
    runs: int

    def __str__(self) -> str:
        first, median, fastest, slow = map(in_seconds, attrs.astuple(self)[:4])
        return f"median {median}, fastest {fastest}, 90% within {slow}, of {self.runs:,} runs; the first took {first}"


def repeat(run: Callable[[], T], seconds: float, most: int) -> list[T]:
    """The results of a first run, and of up to `most` more that take about that many `seconds`."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < float("inf"):
        raise InputError(f"seconds must be a number from 0 up, not {seconds!r}")
    results = [run()]
    end = time.perf_counter() + seconds
    while len(results) < _FEWEST_RUNS or (time.perf_counter() < end and len(results) <= most):
        results.append(run())
    return results


def need_machine(vm: object) -> None:
    if not isinstance(vm, VirtualMachine):
        raise InputError(f"expected a dynvm.VirtualMachine, not {type(vm).__name__}")


def time_runs(vm: VirtualMachine, feed: Mapping[str, object], seconds: float) -> Timing:
    need_machine(vm)

    def run() -> float:
        start = time.perf_counter()
        vm.run(feed)
        return time.perf_counter() - start

    first, *rest = repeat(run, seconds, _MOST_RUNS)
    return Timing(first, statistics.median(rest), min(rest), sorted(rest)[len(rest) * 9 // 10], len(rest))
