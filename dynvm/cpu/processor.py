"""Which processor code is generated for."""

import contextlib
import functools
import itertools
import sysconfig

import attrs
import llvmlite

from dynvm.errors import UnsupportedError
from dynvm.system import cache


@attrs.frozen
class Processor:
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

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def runs_on(self, other: "Processor") -> bool:
        return self.triple == other.triple and self.enabled <= other.enabled


_IDENTITY = ("vendor_id", "cpu family", "model", "stepping", "flags")
_LEVELS = {  # what each adds to the one before
    "x86-64": "",
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}


def named(cpu: str) -> Processor:
    """A family of processors, on this operating system."""
    system = host().triple.partition("-")[2]
    if cpu == "aarch64":
        return Processor(f"aarch64-{system}", "generic", "")
    if not isinstance(cpu, str) or cpu not in _LEVELS:
        raise UnsupportedError(f"the processor {cpu!r} is not known\n  hint: use {', '.join(_LEVELS)} or aarch64")
    features = " ".join(list(_LEVELS.values())[: list(_LEVELS).index(cpu) + 1]).split()
    return Processor(f"x86_64-{system}", cpu, ",".join(f"+{feature}" for feature in sorted(features)))


@functools.cache
def host() -> Processor:
    """LLVM's answer is cached under what the system says of the processor, so that running need not import LLVM."""

    def ask() -> bytes:
        from dynvm.cpu.llvm import host_target

        return " ".join(attrs.astuple(host_target())).encode()

    said: list[str] = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        said = [line for line in itertools.takewhile(str.strip, file) if line.startswith(_IDENTITY)]
    known = any(line.startswith("flags") for line in said)
    key = cache.digest("host", llvmlite.__version__, sysconfig.get_platform(), *said)
    return Processor(*(cache.cached(key, ask) if known else ask()).decode().split(" "))
