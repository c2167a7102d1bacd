"""Reads the trace that `Profiler` had torch.profiler write. Its times are in microseconds."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from stepmeter.store.limits import open_regular

STEP_LABEL = "stepmeter: end of step {}"
PARTS_KEY = "stepmeter_parts"
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_DRIVER_CALLS = ("cuda_runtime", "cuda_driver", "xpu_runtime")


class _Arguments(Struct, gc=False, frozen=True):
    operator_id: int | None = field(name="External id", default=None)
    launch_id: int | None = field(name="correlation", default=None)


class Span(Struct, gc=False):
    """An operator, a label, a call of the driver or a kernel."""

    name: str = ""
    category: str = field(name="cat", default="")
    track: int | str = field(name="tid", default=0)
    """A thread or a stream."""
    start: float = field(name="ts", default=0.0)
    length: float = field(name="dur", default=0.0)
    ids: _Arguments = field(name="args", default=_Arguments())

    @property
    def end(self) -> float:
        return self.start + self.length


class Stretch(NamedTuple):
    """Time in one part of one step."""

    start: float
    end: float
    step: int
    part: str


class _File(Struct):
    spans: list[Span] = field(name="traceEvents")
    parts: dict[int, list[tuple[str, float]]] = field(name=PARTS_KEY)
    """When each part of a step began, relative to the label that marks the step's end."""


class KinetoTrace(NamedTuple):
    """Each list is in the order of time, with a span ahead of those that it contains."""

    stretches: list[Stretch]
    """The captured steps, without the saves between them."""
    operators: list[Span]
    labels: list[Span]
    """From `record_function`, which torch also puts around the loader and the optimizer."""
    driver_calls: list[Span]
    device_work: list[Span]


def read_trace(path: Path) -> KinetoTrace:
    with open_regular(path) as file:
        try:
            content = msgspec.json.decode(file.read(), type=_File)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"{path} is truncated, or not a stepmeter trace ({error})") from None
    spans = sorted(content.spans, key=lambda span: (span.start, -span.length))

    def of(*categories: str) -> list[Span]:
        return [span for span in spans if span.category in categories]

    labels = of("user_annotation")
    ends = {label.name: label.start for label in labels}
    stretches = [
        Stretch(origin + start, origin + end, step, part)
        for step, parts in sorted(content.parts.items())
        if (origin := ends.get(STEP_LABEL.format(step))) is not None
        for (part, start), (_, end) in pairwise([*parts, ("", 0.0)])
        if part != "pause" and origin + start < origin + end
    ]
    if not stretches:
        raise ValueError(f"{path} holds no step")
    return KinetoTrace(stretches, of("cpu_op"), labels, of(*_DRIVER_CALLS), of(*_DEVICE_WORK))
