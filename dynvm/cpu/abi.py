"""How the VM calls a kernel, and how a kernel calls back. Saved files depend on all of this.

A kernel is `int64 kernel(Context *context, int64 *arguments)`, and gives 0 if it succeeded. The arguments are a
storage handle and a byte offset for each buffer, then the sizes. A kernel that fails has told the context why.
"""

from __future__ import annotations

from collections.abc import Callable

from dynvm.ir.structs import Byte, Pointer, Struct


class Context(Struct):
    """Fields are only ever appended."""

    # (context, task, closure, count, cycles per iteration): runs `task(context, closure, begin, end)` over `count`
    parallel_for: Callable[[Context, Task, Pointer[int], int, int], int]
    # (context, bytes): scratch aligned to 64 bytes, or null after recording the failure
    allocate: Callable[[Context, int], Pointer[Byte]]
    free: Callable[[Context, Pointer[Byte]], None]
    # (context, the number of one of the kernel's messages, the values to show, how many)
    fail: Callable[[Context, int, Pointer[int], int], None]
    # not 0 if the run has been stopped, and the kernel is to fail with no message
    must_stop: Callable[[Context], int]
    # how many threads may share a loop. It may decide how work is cut into tasks, but never a result.
    threads: int


Task = Callable[[Context, Pointer[int], int, int], int]
Kernel = Callable[[Context, Pointer[int]], int]
