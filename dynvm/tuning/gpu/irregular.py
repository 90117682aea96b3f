"""The GPU's versions of the operators that have hybrid-script kernels."""

from typing import Any

OVERRIDES: dict[type, Any] = {}
