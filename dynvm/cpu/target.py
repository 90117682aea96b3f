"""Which processor code is generated for."""

import functools
import os
import platform

import attrs
import llvmlite.binding as llvm


@attrs.frozen
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    @property
    def enabled(self) -> set[str]:
        return {feature[1:] for feature in self.features.split(",") if feature.startswith("+")}

    @functools.cached_property
    def lanes(self) -> int:
        """How many float32 elements a vector register holds."""
        return 16 if "avx512f" in self.enabled else 8 if "avx" in self.enabled else 4

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.lanes < 16 else 32

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def runs_on(self, other: "Target") -> bool:
        return self.triple == other.triple and self.enabled <= other.enabled


def processors() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def host() -> Target:
    try:
        features = ",".join(sorted(llvm.get_host_cpu_features().flatten().split(",")))
    except RuntimeError:  # LLVM cannot tell on some systems; the baseline is always safe
        return Target(llvm.get_process_triple(), "x86-64" if platform.machine() == "x86_64" else "generic", "")
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
