"""Another name for `onnxruntime_pybind11_state`."""

from dynvm.ort.capi.onnxruntime_pybind11_state import __all__, __getattr__  # noqa: F401
