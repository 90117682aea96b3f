"""Runs Hypothesis to a budget, outside any test, and gives the smallest failure."""

import contextlib
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, configuration
from hypothesis.strategies import SearchStrategy

from dynvm.errors import InputError
from dynvm.system import cache
from dynvm.testing.comparing import outline

_LEAST_SHRINKING = 15  # seconds


class Fault(AssertionError):
    """What a check raises when it finds a difference.

    `feed` is the smallest input found, by name, and `node` the first node that diverges, or "".
    """

    def __init__(self, problem: str, feed: dict[str, Any], node: str = "") -> None:
        super().__init__(problem, feed, node)
        self.feed, self.node = feed, node

    def __str__(self) -> str:
        inputs = [f"    {name}: {outline(value)}" for name, value in self.feed.items()]
        place = [f"  first at {self.node}"] if self.node else []
        return "\n".join([self.args[0], *place, "  the smallest input found:", *inputs])


class _Stop(BaseException):
    """Hypothesis lets it through, where it would shrink an `Exception`."""


def admit_budget(seconds: object, examples: object, seed: object, tolerance: object) -> None:
    for name, value in {"seconds": seconds, "examples": examples, "tolerance": tolerance}.items():
        if not isinstance(value, numbers.Integral if name == "examples" else numbers.Real) or not float(value) > 0:
            raise InputError(
                f"{name} must be a positive {'integer' if name == 'examples' else 'number'}, not {value!r}"
            )
    if not isinstance(seed, int):
        raise InputError(f"seed must be an integer, not {seed!r}")


def search(
    strategy: SearchStrategy[dict[str, Any]],
    test: Callable[[dict[str, Any]], None],
    seconds: float,
    examples: int,
    seed: int,
    progress: Callable[[float], None] = lambda share: None,
) -> Fault | None:
    """`test` raises a `Fault`. Shrinking one gets as long again as the search had."""
    start = time.monotonic()
    deadline = start + seconds
    count = 0
    faults: list[Fault] = []
    errors: list[Exception] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
        verbosity=Verbosity.quiet,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(strategy)
    def run(feed: dict[str, Any]) -> None:
        nonlocal count, deadline
        if count and time.monotonic() > deadline:
            raise _Stop
        count += 1
        try:
            test(feed)
        except Fault as fault:
            deadline = deadline if faults else time.monotonic() + max(seconds, _LEAST_SHRINKING)
            faults.append(fault)
            raise
        except Exception as error:
            errors.append(error)
            raise _Stop from None
        progress(min(max(count / examples, (time.monotonic() - start) / seconds), 1))

    # A race in a kernel is flaky, and is a fault all the same.
    with _storage(), contextlib.suppress(_Stop, Fault, hypothesis.errors.Flaky):
        try:
            run()
        except hypothesis.errors.Unsatisfiable:
            raise InputError("what is drawn for the pinned inputs never has sizes that the model takes") from None
    if errors:
        raise errors[0]
    return min(reversed(faults), key=lambda fault: _bulk(list(fault.feed.values())), default=None)


def _bulk(value: object) -> int:
    return sum(map(_bulk, value)) if isinstance(value, list | tuple) else sum(getattr(value, "shape", ()))


@contextlib.contextmanager
def _storage() -> Iterator[None]:
    """Hypothesis caches in the working directory, even with no database, unless it is given another."""
    before = vars(configuration).get("__hypothesis_home_directory")
    configuration.set_hypothesis_home_dir(cache.folder() / "hypothesis")
    try:
        yield
    finally:
        configuration.set_hypothesis_home_dir(before)
