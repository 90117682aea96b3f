"""The functions of `dynvm.lang` that compute with arrays. Each checks its arguments and leaves the work to `ops`.

Importing them fills `tracing.LIBRARY`, through which arrays reach their operators and methods.
"""

from dynvm.frontend.python.library import creation, elementwise, indexing, networks, reductions, selection, shapes

__all__ = ["creation", "elementwise", "indexing", "networks", "reductions", "selection", "shapes"]
