"""Each thread's stack of contexts."""

import ctypes
import weakref
from ctypes import c_void_p

_BITS = 2  # for each context on the stack, which holds its device's number plus one


class ContextStack:
    """`threading.local` forgets a thread that Python did not start whenever a callback returns, and thread identifiers
    are reused. So the stack is packed into one word of the C library's thread-local storage.
    """

    def __init__(self) -> None:
        self._libc, self._key = ctypes.PyDLL(None), ctypes.c_ulong()
        self._libc.pthread_getspecific.restype = c_void_p
        if self._libc.pthread_key_create(ctypes.byref(self._key), None):
            raise MemoryError("no thread-local storage is left for another emulated driver")
        weakref.finalize(self, self._libc.pthread_key_delete, self._key).atexit = False

    def _word(self) -> int:
        return self._libc.pthread_getspecific(self._key) or 0

    def top(self) -> int | None:
        """The device whose context is current."""
        return self._word() % (1 << _BITS) - 1 if self._word() else None

    def push(self, device: int) -> None:
        assert self._word() < 1 << 64 - _BITS, "contexts are pushed and never popped"
        self._libc.pthread_setspecific(self._key, c_void_p(self._word() << _BITS | device + 1))

    def pop(self) -> None:
        self._libc.pthread_setspecific(self._key, c_void_p(self._word() >> _BITS))
