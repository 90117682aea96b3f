"""How a kernel that is bound by memory reads it. That may change the order of a single row's sum."""

from dynvm.cpu.processor import Processor
from dynvm.ir.graph import Operator
from dynvm.ops.primitive import operator


@operator
class Streaming(Operator):
    """A thread reads so many contiguous *streams* in turn, and prefetches `distance` bytes ahead, over all of them.

    It is an `Operator` only so that IR text can hold it.
    """

    streams: int
    distance: int


SEVERAL_STREAMS = Streaming(streams=4, distance=2048)


def streaming_for(machine: Processor) -> Streaming:
    """Most cores read much faster from a few places at once than from one, since the hardware prefetches for each.

    One that can wait for many lines is fastest on a single stream, with enough prefetches under way to fill its queue.
    """
    return Streaming(streams=1, distance=4096) if machine.has_deep_miss_queue else SEVERAL_STREAMS
