"""ONNX Runtime's classes of error, and how a fault becomes an instance of them.

An error that leaves `dynvm.ort` is an instance both of its own `DynvmError` class and of the one that ONNX Runtime
raises for that fault. Where that depends on which of ONNX Runtime's stages notices the fault, it is of each of them.
"""

import contextlib
import sys
from collections.abc import Iterator

from dynvm.errors import DataError, DeviceError, DynvmError, InputError, ModelError, ResourceError, UnsupportedError

NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"


class StatusError(DynvmError):
    """The base of the classes that are named after ONNX Runtime's status codes."""


class Fail(StatusError):
    """A fault that has no class of its own, such as sizes that clash inside the model."""


class InvalidArgument(StatusError):
    """A feed or a name does not fit the model, or an index is out of range."""


class NoSuchFile(StatusError):
    """The model's file is missing."""


class InvalidProtobuf(StatusError):
    """The model cannot be parsed."""


class InvalidGraph(StatusError):
    """The model is not well formed."""


class NotImplemented(StatusError):
    """The model or an option needs what dynvm lacks."""


class EPFail(StatusError):
    """The GPU or its driver has failed."""


class RuntimeException(StatusError):
    """A run is out of memory, or was stopped."""


# dynvm never raises these, but programs name them in their handlers.
_UNRAISED = "DeviceReset EngineError ModelLoadCanceled ModelLoaded ModelRequiresCompilation NoModel NotFound".split()
globals().update({name: type(name, (StatusError,), {"__module__": __name__}) for name in _UNRAISED})
BY_NAME = {kind.__name__: kind for kind in StatusError.__subclasses__()}

_Kinds = tuple[type[Exception], ...]
_USUAL: dict[type[DynvmError], _Kinds] = {
    InputError: (InvalidArgument,),
    DataError: (InvalidArgument, Fail),
    ModelError: (InvalidGraph, InvalidArgument, Fail),
    UnsupportedError: (NotImplemented, InvalidGraph, Fail),
    DeviceError: (EPFail, Fail),
    ResourceError: (Fail, RuntimeException),
}


class _Joined(DynvmError):
    """The base of the classes that are made on demand, and so cannot be pickled by name."""

    kinds: _Kinds

    def __reduce__(self) -> tuple[object, ...]:
        return _instance, (self.kinds, str(self))


_joined_classes: dict[_Kinds, type[_Joined]] = {}  # by their bases


def restated(error: DynvmError, *kinds: type[Exception]) -> DynvmError:
    """The same error, which is an instance of `kinds` too. By default they are the usual ones for its class."""
    own = error.kinds if isinstance(error, _Joined) else (type(error),)
    return _instance((*(kinds or _usual(error)), *own), str(error)).with_traceback(error.__traceback__)


@contextlib.contextmanager
def restating(*kinds: type[Exception]) -> Iterator[None]:
    """Gives each error of the block these `kinds`, beside those of ONNX Runtime's that it has or would usually have."""
    try:
        yield
    except DynvmError as error:
        raise restated(error, *kinds, *_usual(error)) from None


def _usual(error: DynvmError) -> _Kinds:
    return () if isinstance(error, StatusError) else _USUAL.get(type(error), (Fail,))


def _instance(kinds: _Kinds, message: str) -> DynvmError:
    kinds = tuple(dict.fromkeys(kinds))
    # A program that has imported the real package may catch its classes.
    native = sys.modules.get(NATIVE_MODULE)
    namesakes = (getattr(native, kind.__name__, kind) for kind in kinds if issubclass(kind, StatusError))
    bases = tuple(dict.fromkeys([_Joined, *kinds, *namesakes]))
    if bases not in _joined_classes:
        _joined_classes[bases] = type(kinds[0].__name__, bases, {"kinds": kinds, "__module__": __name__})
    return _joined_classes[bases](message)
