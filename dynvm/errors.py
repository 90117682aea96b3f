"""The errors that a user can cause. A fault of dynvm's own is an `AssertionError` instead."""


class DynvmError(Exception):
    """The base of every error that a model, an input, a file or a setting can cause."""


class ModelError(DynvmError):
    """The model cannot be read, or is not well formed."""


class UnsupportedError(DynvmError):
    """The request is valid, but needs something that dynvm does not implement."""


class ShapeError(DynvmError):
    """Sizes or ranks do not fit together. It reads the same at compile time and at run time."""


class InputError(DynvmError):
    """An argument or a model input is missing, unknown, or of the wrong type."""


class DataError(DynvmError):
    """A value inside a tensor cannot be used: an index out of range, an integer division by zero."""


class FileError(DynvmError):
    """A `.dvm` file cannot be read or written, or is damaged."""


class ResourceError(DynvmError):
    """A run needs more memory than it may have."""


class DeviceError(DynvmError):
    """A GPU or its driver is missing, too old, or has failed."""


class ScriptError(DynvmError):
    """Hybrid script or IR text is outside its language."""


class ScheduleError(DynvmError):
    """A schedule step is not legal, or a schedule does not suit its arguments or its target."""


def located(problem: str, place: str) -> str:
    """Put `place` under the first line of `problem`, above any hint, unless it names a place already."""
    if not place or "\n  at " in problem:
        return problem
    first, *rest = problem.split("\n")
    return "\n".join([first, f"  at {place}", *rest])
