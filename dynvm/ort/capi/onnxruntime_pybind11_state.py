"""The classes of error, the names of `dynvm.ort`, and the quantisers that the real package's tools call."""

from typing import Any

from dynvm import ort
from dynvm.ort import errors
from dynvm.ort.missing import MissingError
from dynvm.ort.switching import real_native_module

_NAMES = errors.BY_NAME | {name: getattr(ort, name) for name in ort.__all__}
_FOR_TOOLS = ("quantize_", "pack_", "get_all_operator_schema", "get_all_opkernel_def", "get_shape_inference_function")
__all__ = list(_NAMES)


def __getattr__(name: str) -> Any:
    if name in _NAMES:
        return _NAMES[name]
    if name.startswith(_FOR_TOOLS) and (native := real_native_module()):
        return getattr(native, name)
    raise MissingError(f"capi.{name}")
