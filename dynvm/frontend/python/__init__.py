"""Models written in Python, traced into graph IR. `dynvm.lang` is the public face."""

# Importing these fills `tracing.LIBRARY`, through which arrays reach their operators and methods.
from dynvm.frontend.python import creation, elementwise, indexing, networks, reductions, selection, shapes

__all__ = ["creation", "elementwise", "indexing", "networks", "reductions", "selection", "shapes"]
