"""Models written in Python, traced into graph IR. `dynvm.lang` is the public face.

A model computes with `arrays`, `integers` and other `values`, through the `library`; `tracing` is what their calls
share. `entries` starts a trace, `functions` follows calls, and `control` and `forks` build branches and loops, for
which `replay` lets the user's code run more than once.
"""

from dynvm.frontend.python import library  # noqa: F401 (arrays need it for their operators)
