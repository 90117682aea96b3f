"""Runs a program while the VM records chosen instructions: when they ran, and what their integer operands held."""

import ctypes
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from dynvm.bytecode import opcodes
from dynvm.bytecode.opcodes import Instruction, Opcode
from dynvm.errors import DynvmError
from dynvm.ir.structs import ctype
from dynvm.vm import state
from dynvm.vm.machine import VirtualMachine, terminable

_LEAVING = (opcodes.CALL, opcodes.TAIL_CALL, opcodes.RETURN)


class Event(NamedTuple):
    pc: int
    start: int  # in nanoseconds
    end: int
    bytes_used: int  # afterwards, as `memory_limit` counts them
    shared: int  # the nanoseconds spent in loops that several threads could share, however many the VM has
    tasks: int  # how many threads those loops could use, as a mean weighted by time
    ints: list[int]  # its integer operands afterwards, in order


class Observation(NamedTuple):
    outputs: list[Any] | None
    error: DynvmError | None
    events: list[Event]
    is_whole: bool  # whether there was room for all the events
    peak_bytes: int  # of storage and of kernels' scratch
    start: int
    end: int
    launches: int  # that a GPU's driver was asked for
    waits: int


class Observer:
    """For one thread. On a GPU, it waits for each kernel that it records, and if it records reads, for each count."""

    def __init__(self, vm: VirtualMachine, rows: Collection[Opcode] = (), words: int = 1 << 22) -> None:
        assert not set(rows) & set(_LEAVING), "their registers are gone by the time they are recorded"
        code = vm._program.bytecode.code
        self.instructions: dict[int, Instruction] = opcodes.decode(code)
        self._watch, registers = np.zeros(len(code), np.int32), [0]
        self._counts: dict[int, int] = {}
        for pc, instruction in self.instructions.items():
            if instruction.opcode in rows:
                own = [operand for kind, operand in instruction.flat() if kind.space == "int"]
                self._watch[pc], self._counts[pc] = len(registers), len(own)
                registers += [len(own), *own]
        self._registers, self._log = np.array(registers, np.int32), np.empty(words, np.int64)
        self._trace = ctype(state.Trace)(*(x.ctypes.data for x in (self._watch, self._registers, self._log)), words)
        self._vm = vm._tracing(ctypes.addressof(self._trace), reads_counts=opcodes.READ in rows)

    def run(self, feed: Mapping[str, object], terminate: ctypes.c_int64 | None = None) -> Observation:
        trace = self._trace
        outputs = error = None
        trace.length = trace.peak = trace.start = trace.end = trace.launches = trace.waits = 0
        try:
            outputs = (self._vm if terminate is None else terminable(self._vm, terminate)).run(feed)
        except DynvmError as caught:
            error = caught
        words = self._log[: min(trace.length, trace.capacity)].tolist()
        events = []
        at = 0
        while at < len(words) and words[at] >= 0:
            operands = at + state.EVENT_WORDS
            pc, start, end, bytes_used, shared, tasks = words[at:operands]
            following = operands + self._counts[pc]
            events.append(Event(pc, start, end, bytes_used, shared, tasks, words[operands:following]))
            at = following
        figures = trace.peak, trace.start, trace.end, trace.launches, trace.waits
        return Observation(outputs, error, events, trace.length <= trace.capacity, *figures)
