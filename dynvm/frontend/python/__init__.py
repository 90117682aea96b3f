"""Models written in Python, traced into graph IR. `dynvm.lang` is the public face."""

# Importing these fills `tracing.LIBRARY`, through which arrays reach their operators and methods.
from dynvm.frontend.python import elementwise, networks

__all__ = ["elementwise", "networks"]
