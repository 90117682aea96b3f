"""Streams of work that is put off for as long as the driver's rules allow.

Waiting for a stream runs only its own work and what that waits for. So a missing wait, or a missing order between two
streams, reads stale data here as it might on a GPU.
"""

import collections
from collections.abc import Callable

import attrs

Work = Callable[[], object]
_MOST_QUEUED = 4096
_MOST_HELD = 256 << 20  # bytes that wait in a stream on their way to the device


@attrs.define(eq=False)
class Stream:
    device: int
    queue: collections.deque[Work] = attrs.Factory(collections.deque)
    given: int = 0  # how many pieces of work it has ever had
    held: int = 0


class Scheduler:
    """A fault is reported once, by the next wait."""

    def __init__(self) -> None:
        self.fault: BaseException | None = None
        self._is_running = False

    def enqueue(self, stream: Stream, work: Work, held: int = 0) -> None:
        stream.queue.append(work)
        stream.given += 1
        stream.held += held
        if len(stream.queue) > _MOST_QUEUED or stream.held > _MOST_HELD:
            self._drain([stream])

    def order(self, first: Stream, position: int, then: Stream) -> None:
        """Have `then` wait until `first` has done that many pieces of work."""
        self.enqueue(then, lambda: self._run(first, position))

    def synchronise(self, streams: list[Stream]) -> None:
        self._drain(streams)
        if self.fault and not self._is_running:
            fault, self.fault = self.fault, None
            raise fault

    def _drain(self, streams: list[Stream]) -> None:
        if self._is_running:  # a finaliser has cut in, and what is under way must finish first
            return
        self._is_running = True
        try:
            for stream in streams:
                while stream.queue:
                    self._run(stream, stream.given)
                stream.held = 0
        finally:
            self._is_running = False

    def _run(self, stream: Stream, position: int) -> None:
        while stream.given - len(stream.queue) < position:
            try:
                stream.queue.popleft()()
            except BaseException as error:
                self.fault = self.fault or error
