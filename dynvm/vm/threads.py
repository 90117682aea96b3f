"""The thread pool, of which a process has one.

A parallel loop is cut into tasks that threads claim atomically. The caller claims too, so it never waits for a
worker to start: the loop finishes even if workers are slow to wake, are descheduled, or were lost in a `fork`.
The caller claims from the front and workers from the back, so each tends to meet the data that it last touched.
While one call uses the workers, other calls run their loops alone.
A long loop is cut into short tasks even for one thread, since a call can be stopped between them.
"""

from __future__ import annotations

import sys
from typing import Annotated

from dynvm.cpu.abi import Task
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import (
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    field_address,
    global_struct,
    native,
    pause,
    pointer_into,
)
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Pointer, Struct
from dynvm.vm import libc
from dynvm.vm.state import Execution
from dynvm.vm.stopping import must_stop, now

_TASK_CYCLES = 4000  # less work than this is not worth a task
_WAKE_CYCLES = 100_000  # nor is less than this worth waking a worker for, unless such loops keep coming
_LONGEST_TASK_CYCLES = 1 << 23  # a few milliseconds, so that an estimate may be far too low
_TASKS_PER_THREAD, _MOST_TASKS = 8, 1 << 30
_SPIN_NANOSECONDS = 300_000
_FRONT = 1 << 32
_CAN_MOVE, _MASK_WORDS, _MOVE_NANOSECONDS = sys.platform == "linux", 16, 2_000_000


class Workers(Struct):
    unclaimed: int  # the first task times `_FRONT`, plus the end
    helpers: int  # how many workers may take part
    task: Task
    call: Execution
    closure: Pointer[int]
    count: int
    tasks: int
    unfinished: int
    failed: int
    processor: int  # the caller's
    apart: Annotated[Pointer[int], 15]  # the fields above share cache lines with nothing else
    in_use: int
    started: int
    sleeping: int
    missed_cycles: int
    mutex: Annotated[Pointer[int], 16]
    wake: Annotated[Pointer[int], 16]


@native
def reset_workers() -> None:
    """Start with no workers: at first, and in a forked child."""
    workers = global_struct(Workers)
    workers.unclaimed, workers.in_use, workers.started, workers.sleeping = 0, 0, 0, 0
    libc.pthread_mutex_init(workers.mutex, 0)
    libc.pthread_cond_init(workers.wake, 0)


@script
def _any_left(unclaimed: int) -> bool:
    return unclaimed >> 32 < unclaimed & _FRONT - 1


@script
def _run_task(call: Execution, task: Task, closure: Pointer[int], count: int, tasks: int, index: int) -> bool:
    """Run one of `tasks` even shares of `count` iterations, unless the call has stopped. Tells whether it failed."""
    share, rest = count // tasks, count % tasks
    begin, end = share * index + rest * index // tasks, share * (index + 1) + rest * (index + 1) // tasks
    return must_stop(call) != 0 or task(call, closure, begin, end) != 0


@native
def _run_alone(call: Execution, task: Task, closure: Pointer[int], count: int, tasks: int) -> int:
    for index in range(tasks):
        if _run_task(call, task, closure, count, tasks, index):
            return 1
    return 0


@script
def _drop_unclaimed(workers: Workers) -> None:
    word = field_address(workers, "unclaimed")
    unclaimed = atomic_load(word)
    while not compare_and_swap(word, unclaimed, 0):
        unclaimed = atomic_load(word)
    atomic_add(field_address(workers, "unfinished"), (unclaimed >> 32) - (unclaimed & _FRONT - 1))


@native
def _work(number: int) -> bool:
    """Run tasks until none is left, as the caller if `number` is 0. Tells whether there were any."""
    workers, worked = global_struct(Workers), False
    word = field_address(workers, "unclaimed")
    while True:
        unclaimed = atomic_load(word)
        if not _any_left(unclaimed) or number > workers.helpers:
            break
        if compare_and_swap(word, unclaimed, unclaimed - 1 if number else unclaimed + _FRONT):
            # The loop cannot end before this task does, so from here its description is stable.
            index = (unclaimed & _FRONT - 1) - 1 if number else unclaimed >> 32
            if _run_task(workers.call, workers.task, workers.closure, workers.count, workers.tasks, index):
                workers.failed = 1
                _drop_unclaimed(workers)
            atomic_add(field_address(workers, "unfinished"), -1)
            worked = True
    return worked


@native
def _leave(processor: int) -> None:
    """Move to any other processor. Linux often wakes a thread beside its waker, and may leave it there for seconds."""
    mask = pointer_into(allocate((_MASK_WORDS,), int64))
    if 0 <= processor < 64 * _MASK_WORDS and libc.sched_getaffinity(0, 8 * _MASK_WORDS, mask) == 0:
        allowed = mask[processor >> 6]
        mask[processor >> 6] = allowed & ~(1 << (processor & 63))
        libc.sched_setaffinity(0, 8 * _MASK_WORDS, mask)
        mask[processor >> 6] = allowed
        libc.sched_setaffinity(0, 8 * _MASK_WORDS, mask)


@native
def _serve(number: int) -> int:
    workers, idle_since, moved = global_struct(Workers), now(), 0
    while True:
        if _CAN_MOVE and libc.sched_getcpu() == workers.processor and now() - moved > _MOVE_NANOSECONDS:
            _leave(workers.processor)
            moved = now()
        worked = False
        for _ in range(64):
            if _work(number):
                worked = True
                break
            pause()
        if worked:
            idle_since = now()
        elif now() - idle_since < _SPIN_NANOSECONDS:
            libc.sched_yield()
        else:
            # A wake-up that is missed here costs the caller its help for one loop, and nothing else.
            libc.pthread_mutex_lock(workers.mutex)
            atomic_add(field_address(workers, "sleeping"), 1)
            libc.pthread_cond_wait(workers.wake, workers.mutex)
            atomic_add(field_address(workers, "sleeping"), -1)
            libc.pthread_mutex_unlock(workers.mutex)
            idle_since = now()
    return 0


@script
def _summon(workers: Workers, helpers: int, cycles: int) -> None:
    if workers.started - atomic_load(field_address(workers, "sleeping")) < helpers:
        workers.missed_cycles += cycles
        if workers.missed_cycles >= _WAKE_CYCLES:
            workers.missed_cycles = 0
            thread = pointer_into(allocate((1,), int64))
            while workers.started < helpers:
                if libc.pthread_create(thread, 0, address_of(_serve), workers.started + 1):
                    break
                workers.started += 1
            libc.pthread_cond_broadcast(workers.wake)
            libc.sched_yield()  # a worker that wakes on this processor can then leave it


@native
def parallel_for(call: Execution, task: Task, closure: Pointer[int], count: int, cost: int) -> int:
    workers, threads = global_struct(Workers), call.machine.threads
    cycles = min(count, 1 << 30) * min(cost, 1 << 30)
    fewest = min(count, cycles // _LONGEST_TASK_CYCLES, _MOST_TASKS)
    tasks = max(fewest, min(count, cycles // _TASK_CYCLES, threads * _TASKS_PER_THREAD))
    if threads == 1 or tasks < 2 or not compare_and_swap(field_address(workers, "in_use"), 0, 1):
        return task(call, closure, 0, count) if fewest < 2 else _run_alone(call, task, closure, count, fewest)
    workers.task, workers.call, workers.closure, workers.count = task, call, closure, count
    workers.tasks, workers.unfinished, workers.failed, workers.helpers = tasks, tasks, 0, threads - 1
    if _CAN_MOVE:
        workers.processor = libc.sched_getcpu()
    atomic_store(field_address(workers, "unclaimed"), tasks)
    _summon(workers, threads - 1, cycles)
    _work(0)
    spins = 0
    while atomic_load(field_address(workers, "unfinished")):
        spins += 1
        if spins & 255:
            pause()
        else:
            must_stop(call)  # Only this thread can hear Ctrl-C for a worker in a long task.
            libc.sched_yield()
    failed = workers.failed
    atomic_store(field_address(workers, "in_use"), 0)
    return failed
