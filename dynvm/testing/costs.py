"""How large a model's inputs may be, by the work of a few runs. Work is counted, not timed, so a seed repeats."""

import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from dynvm.bytecode import opcodes
from dynvm.errors import ResourceError
from dynvm.ir.size_text import parse_size
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.observing import Observer

# What one run may cost, in floating-point operations.
NATIVE, INTERPRETED, PLAIN = 1e9, 5e7, 1e6
_ELEMENT = 1000  # the cost of drawing, sending and comparing an element of an input
LONG_ELEMENT = 20  # the same in an input with a long axis, of which there are only a few
_BYTE = 4  # of a byte of working memory
_STEPS = (2, 4, 16, 64, 256, 1024, 4096)


def meter(vm: VirtualMachine, element: float = _ELEMENT) -> Callable[[Mapping[str, object]], float]:
    observer = Observer(vm, (opcodes.INVOKE,), 1 << 20)

    @functools.cache
    def launch(pc: int, ints: tuple[int, ...]) -> float:
        kernel, buffers, _ = observer.instructions[pc].operands
        names = {f"n{at}": size for at, size in enumerate(ints[len(buffers) // 2 :])}
        work = vm._program.kernels[kernel].work
        return int(parse_size(work.flops, names)) + int(parse_size(work.bytes, names)) / 8

    def cost(feed: Mapping[str, object]) -> float:
        seen = observer.run(feed)
        if isinstance(seen.error, ResourceError) or not seen.is_whole:
            return 1e18
        work = sum(launch(event.pc, tuple(event.ints)) for event in seen.events)
        return max(work + _BYTE * seen.peak_bytes + element * sum(map(np.size, _arrays(feed))), _ELEMENT)

    return cost


def _arrays(value: object) -> list[np.ndarray]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    if items is None:
        return [value] if isinstance(value, np.ndarray) else _arrays(dict(getattr(value, "__dict__", {})))
    return [array for item in items for array in _arrays(item)]


class Costs:
    """Each size multiplies the cost by a factor of its own, which is measured with the other sizes at their least."""

    def __init__(self, groups: Iterable[str], cost: Callable[[dict[str, int]], float], budget: float) -> None:
        base = cost({})
        self.allowance = max(budget / base, 4)  # the product of the factors
        self._curves: dict[str, tuple[list[int], list[float]]] = {}
        for group in groups:
            sizes, factors = self._curves[group] = [1], [1.0]
            for size in _STEPS:
                sizes.append(size)
                factors.append(max(cost({group: size}) / base, factors[-1] * 1.001))
                if factors[-1] * 3 > self.allowance and size < _STEPS[-1]:  # the next is foreseen instead of run
                    slope = (factors[-1] - factors[-2]) / (size - sizes[-2])
                    sizes.append(min(4 * size, _STEPS[-1]))
                    factors.append(factors[-1] + slope * (sizes[-1] - size))
                    break

    def factor(self, group: str, size: int) -> float:
        return float(np.interp(size, *self._curves[group]))

    def cap(self, group: str, allowance: float) -> int:
        sizes, factors = self._curves[group]
        return max(int(np.interp(allowance, factors, sizes)), 2)
