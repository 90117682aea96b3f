"""Translates ONNX's operators, one module per family. `registry` says how a converter is written.

A converter deals with names, attributes and the differences between opsets. What an operator computes is in
`dynvm.ops`, so no module here imports another; `shape_arguments`, `subgraphs` and `windows`, beside this package, hold
what they share. Every module is imported with the package, which registers its converters.

The functions by which ONNX itself defines some operators are never used: they check neither shapes nor attributes, and
several fail on empty or unknown sizes.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
