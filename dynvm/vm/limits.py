"""What the machine, and the container that this process may be in, can give it."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def processors() -> int:
    """Those that this process may run on, or fewer if a cgroup's quota pays for fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas)])


def memory() -> int:
    """The most bytes that could be resident. The system may promise more, and kill the process when it is used."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([physical, *(limit for (limit,) in limits)])


def _settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each above it that sets a limit.

    Version 1 has a tree for each `controller`, and version 2 one tree with no name.
    """
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                for group in (own := Path(path.lstrip("/")), *own.parents):
                    with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                        texts = [(_GROUPS / controller / group / name).read_text() for name in names]
                        if min(numbers := list(map(int, " ".join(texts).split()))) > 0:
                            yield numbers
