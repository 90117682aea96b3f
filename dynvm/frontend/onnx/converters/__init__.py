"""What each ONNX operator means, one module per family. `registry` says how a converter is written.

Every module here is imported with the package, which registers its converters. `operands`, `shape_arguments` and
`windows` hold what they share. The functions by which ONNX itself defines some operators are never used: they check
neither shapes nor attributes, and several fail on empty or unknown sizes.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
