"""Clocks that chain one mark per boundary, so that the parts of a step add up to it."""

from itertools import pairwise
from time import perf_counter
from typing import Any

from stepmeter.engine.device import Event, Queue
from stepmeter.records.types import Part

Marks = list[tuple[Any, ...]]
"""For each boundary the part that begins there, the host's time and, on a GPU, an event."""
Spans = list[tuple[Part, float]]


class HostClock:
    """Reads the time at which the host passed each mark."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.marks: Marks = []
        self.enter(Part.OTHER)

    def enter(self, part: Part) -> None:
        """Charge the time from now until the next mark to `part`."""
        self.marks.append((part, perf_counter()))

    def cut(self) -> Marks:
        """End a step. Its last mark is also the next step's first."""
        self.enter(Part.OTHER)
        marks = self.marks
        self.marks = [marks[-1]]
        return marks

    def spans(self, marks: Marks) -> Spans:
        """Each stretch between `marks`, in milliseconds. The device must have passed them."""
        return [(part, (end - start) * 1e3) for (part, start), (_, end) in pairwise(marks)]


class EventClock(HostClock):
    """Reads the time at which the device, not the host, passed each mark."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._pool: list[Event] = []
        super().__init__()

    def enter(self, part: Part) -> None:
        event = self._pool.pop() if self._pool else self._queue.new_event()
        self._queue.record(event)
        self.marks.append((part, perf_counter(), event))

    def spans(self, marks: Marks) -> Spans:
        spans = [(start[0], start[2].elapsed_time(end[2])) for start, end in pairwise(marks)]
        self._pool += [mark[2] for mark in marks[:-1]]
        return spans


def leads(marks: Marks, spans: Spans) -> list[float]:
    """The milliseconds by which the device passed each mark after the host, less the smallest.

    Each step is taken alone, so neither clock drift nor one late reading reaches the next.
    """
    found, device_ms, began = [0.0], 0.0, marks[0][1]
    for (_, milliseconds), mark in zip(spans, marks[1:], strict=True):
        device_ms += milliseconds
        found.append(device_ms - (mark[1] - began) * 1e3)
    least = min(found)
    return [lead - least for lead in found]
