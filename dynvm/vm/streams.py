"""A stream as users hold it. It checks what they ask, and leaves the work to `holding` and `requests`."""

import ctypes
import operator
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol, Self, SupportsIndex

import numpy as np

from dynvm.bytecode.program import Entry
from dynvm.errors import InputError, ShapeError, UnsupportedError
from dynvm.ir.dtypes import BY_NAME
from dynvm.ir.sizes import MAX_DIM
from dynvm.ir.structs import ctype, layout
from dynvm.vm import state
from dynvm.vm.runtime import Runtime, runtime

IN_USE = "the stream is in the middle of a call\n  hint: a signal's handler cannot use the stream that it interrupts"
_NO_AXIS = -1


class HeldState:
    """The native side of one stream. Its tensors are freed with it."""

    def __init__(self, entry: Entry, ports: Sequence[int]) -> None:
        self.entry = entry
        inputs, outputs = ([spec.name for spec in side] for side in (entry.inputs, entry.outputs))
        self.specs = [entry.inputs[inputs.index(each.input)] for each in entry.state]
        placeholders = [
            np.array([-1 if size is None else size for size in each.placeholder or ()], np.int64)
            for each in entry.state
        ]
        self.slots = [
            ctype(state.Slot)(
                port=ports[inputs.index(each.input)],
                output=outputs.index(each.output),
                axis=_NO_AXIS if each.axis is None else each.axis,
                itemsize=BY_NAME[str(spec.dtype)].itemsize,
                placeholder=placeholder.ctypes.data if each.placeholder else 0,
            )
            for each, spec, placeholder in zip(entry.state, self.specs, placeholders)
        ]
        by_input = {spec.name: ctypes.addressof(slot) for spec, slot in zip(self.specs, self.slots)}
        kept = {slot.output for slot in self.slots}
        returned = [position for position in range(len(outputs)) if position not in kept]
        tables = [np.array(each, np.int64) for each in (list(by_input.values()), [by_input.get(n, 0) for n in inputs])]
        tables.append(np.array(returned, np.int64))
        self.native = ctype(state.NativeState)(len(self.slots), *(table.ctypes.data for table in tables))
        self.address = ctypes.addressof(self.native)
        weakref.finalize(self, _free, runtime(), self.native, (self.slots, tables, placeholders)).atexit = False

    def shape(self, number: int) -> "ctypes.Array[ctypes.c_int64]":
        """The sizes themselves, and not a copy."""
        address = self.slots[number].tensor
        rank = ctype(state.TensorObject).from_address(address).rank
        return (ctypes.c_int64 * rank).from_address(address + layout(state.TensorObject)["shape"].offset)


def _free(library: Runtime, native: ctypes.Structure, parts: object) -> None:
    """`parts` is what `native` points at, which must last until now."""
    library.free_state(ctypes.addressof(native))


class Runner(Protocol):
    """A VM whose runs take their state from a `HeldState`."""

    def run(self, feed: Mapping[str, object], timeout: float | None = None) -> list[Any]: ...
    def _with_new_state(self) -> tuple[Self, HeldState]: ...
    def _serve(self, request: ctypes.Structure) -> list[np.ndarray]: ...


def read_state(runner: Runner, held: HeldState) -> dict[str, np.ndarray]:
    arrays = runner._serve(ctype(state.Request)(state.READ_STATE, held.address))
    return {spec.name: array for spec, array in zip(held.specs, arrays)}


class Stream:
    """A model's state from call to call, such as the cache of one text. `VirtualMachine.stream` makes one.

    A call that fails leaves the state as it was. Threads that share one stream take turns.
    """

    def __init__(self, runner: Runner, held: HeldState) -> None:
        self._runner = runner
        self._held = held
        self._lock = threading.RLock()

    def run(self, feed: Mapping[str, object], timeout: float | None = None) -> list[Any]:
        """As `VirtualMachine.run`, but the state is neither fed nor returned."""
        with self._lock:
            return self._runner.run(feed, timeout)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By the name of its input, the shape of each state."""
        with self._lock:
            return {spec.name: tuple(self._held.shape(number)) for number, spec in enumerate(self._held.specs)}

    def read(self) -> dict[str, np.ndarray]:
        """A copy of each state, by the name of its input: what `VirtualMachine.stream` takes to go on from here."""
        with self._lock:
            return read_state(self._runner, self._held)

    def copy(self) -> "Stream":
        """Another stream, which starts with the same state and shares nothing with this one."""
        runner, held = self._runner._with_new_state()
        with self._lock:
            self._require_idle()
            _copy_state(runner, self._held, [_NO_AXIS] * len(held.slots), np.zeros(0, np.int64))
        return Stream(runner, held)

    def truncate(self, length: int) -> None:
        """Cut each state that grows back to its first `length` rows, as if the rest had never been added."""
        states = self._held.entry.state
        if replaced := [each.input for each in states if each.axis is None and not each.is_settled]:
            raise UnsupportedError(
                f"the state {replaced[0]!r} cannot be cut back, since each step replaces it"
                "\n  hint: keep a `copy` of the stream from before the steps that may be undone"
            )
        growing = [(number, each.axis) for number, each in enumerate(states) if each.axis is not None]
        if not growing:
            raise UnsupportedError("the stream has no state that grows, and so none to cut back")
        with self._lock:
            self._require_idle()
            shortest = min(self._held.shape(number)[axis] for number, axis in growing)
            if not _is_integer(length) or not 0 <= operator.index(length) <= shortest:
                raise InputError(f"the length must be an integer from 0 to the state's {shortest}, not {length!r}")
            for number, axis in growing:
                if isinstance(fixed := _extent(self._held, number, axis), int) and fixed != length:
                    raise ShapeError(f"the model fixes the length of the state {states[number].input!r} at {fixed}")
            for number, axis in growing:
                self._held.shape(number)[axis] = operator.index(length)

    def reorder(self, indices: Sequence[int] | np.ndarray, axis: int | Mapping[str, int] = 0) -> None:
        """Replace each state by its entries at `indices` along the batch's `axis`. They may repeat, and be any number.

        Where the states differ, `axis` is a dict that gives it for each state that has one.
        """
        picks = _as_indices(indices)
        names = [spec.name for spec in self._held.specs]
        axes = dict(axis) if isinstance(axis, Mapping) else dict.fromkeys(names, axis)
        if unknown := [name for name in axes if name not in names]:
            raise InputError(f"the stream has no state {unknown[0]!r}")
        with self._lock:
            checked = [
                self._batch_axis(number, axes[name], picks) if name in axes else _NO_AXIS
                for number, name in enumerate(names)
            ]
            _copy_state(self._runner, self._held, checked, picks)

    def __copy__(self) -> "Stream":
        return self.copy()

    def __deepcopy__(self, memo: dict[int, object]) -> "Stream":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise InputError("a Stream cannot be pickled\n  hint: send what its `read` gives, and make a stream from that")

    def _require_idle(self) -> None:
        if self._held.native.is_in_use:
            raise InputError(IN_USE)

    def _batch_axis(self, number: int, given: object, picks: np.ndarray) -> int:
        """`given` counted from the start, once it is sure that this state can be reordered along it."""
        each, shape = self._held.entry.state[number], list(self._held.shape(number))
        problem = f"cannot reorder the state {each.input!r} of shape {shape} along axis {given!r}"
        hint = "\n  hint: give the batch's axis, or a dict that has it for each state"
        if not isinstance(given, SupportsIndex) or not -len(shape) <= operator.index(given) < len(shape):
            raise ShapeError(f"{problem}: it has no such axis{hint}")
        axis = operator.index(given) % len(shape)
        if axis == each.axis:
            raise ShapeError(f"{problem}: that is the axis along which it grows{hint}")
        if picks.size and not 0 <= picks.min() <= picks.max() < shape[axis]:
            stray = picks.min() if picks.min() < 0 else picks.max()
            raise ShapeError(f"{problem}: the index {stray} is out of range")
        if isinstance(fixed := _extent(self._held, number, axis), int) and fixed != picks.size:
            raise ShapeError(
                f"{problem}: the model fixes its size at {fixed}, but there are {picks.size} indices{hint}"
            )
        return axis


def _extent(held: HeldState, number: int, axis: int) -> int | str | None:
    """The size that the model takes on that axis of a state, which is an integer if it is fixed."""
    shape = held.specs[number].shape
    return None if shape is None else shape[axis]


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _as_indices(indices: Sequence[int] | np.ndarray) -> np.ndarray:
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the indices cannot be read as an array: {error}") from None
    if array.ndim != 1 or array.size > MAX_DIM or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"the indices must be a list of integers, not {array.dtype} of shape {list(array.shape)}")
    return np.array(array, np.int64)


def _copy_state(runner: Runner, source: HeldState, axes: list[int], picks: np.ndarray) -> None:
    """Give the runner the state of `source`, and of each state that has one of `axes`, only the `picks` along that."""
    table = np.array(axes, np.int64)
    fields = {"axes": table.ctypes.data, "picks": picks.ctypes.data, "count": picks.size}
    runner._serve(ctype(state.Request)(state.COPY_STATE, source.address, **fields))
