"""Times `monitor.section` blocks, and decides which calls are worth a line of their own."""

import functools
import threading
from time import perf_counter
from typing import Any, NamedTuple

from stepmeter.engine.run import Run
from stepmeter.records.sections import Section, section_named
from stepmeter.records.types import Activity
from stepmeter.store.secrets import hide_secrets
from stepmeter.text import duration

_REPORTED_CALLS = 3
_MOST_REPORTS = 50
# Calls this long cannot come more often than the progress lines do.
_ALWAYS_REPORTED_SECONDS = 10.0
_LONGEST_NAME = 80


class _Open(threading.local):
    """The names of the sections that this thread is in, the innermost last."""

    def __init__(self) -> None:
        self.names: list[str] = []


_open = _Open()


class Report(NamedTuple):
    """One call, for the console and the event log."""

    line: str
    fields: dict[str, Any]


class SectionTimer:
    """Adds each call to the run's totals. Calls outside a run wait for the next one."""

    def __init__(self) -> None:
        self._early: dict[str, Section] = {}
        self._reports = 0
        self._training_thread: int | None = None

    def begin_run(self, run: Run) -> None:
        early, self._early = self._early, {}
        self._reports, self._training_thread = 0, threading.get_ident()
        # The run's options can reveal more secrets.
        _stored_name.cache_clear()
        for name, calls in early.items():
            section = section_named(run.totals.sections, hide_secrets(name))
            section.calls += calls.calls
            section.seconds += calls.seconds

    def enter(self, name: str, run: Run | None) -> tuple[list[str], Activity | None, float]:
        """Begin a section, and return the first three arguments of `exit`."""
        names = _open.names
        names.append(name)
        # Another thread's time overlaps with training, so it explains no part of a step.
        is_training = run is not None and threading.get_ident() == self._training_thread
        return names, run.activity if run and is_training else None, perf_counter()

    def exit(
        self, names: list[str], entered: Activity | None, began: float, run: Run | None
    ) -> Report | None:
        seconds = perf_counter() - began
        path, name = " > ".join(names), names.pop()
        sections = self._early if run is None else run.totals.sections
        section = sections.get(path) or section_named(sections, _stored_name(path))
        section.calls += 1
        section.seconds += seconds
        if run and entered and run.step > run.first_step:
            now = run.activity
            if now.part == entered.part and now.step == entered.step:
                section.parts[now.part] = section.parts.get(now.part, 0.0) + seconds
        if seconds >= _ALWAYS_REPORTED_SECONDS:
            note = ""
        elif section.calls <= _REPORTED_CALLS and self._reports < _MOST_REPORTS:
            self._reports += 1
            is_last = section.calls == _REPORTED_CALLS or self._reports == _MOST_REPORTS
            note = "; further calls are added up in the summary" * is_last
        else:
            return None
        fields = {"name": name, "within": list(names), "seconds": seconds}
        return Report(f"{path}: {duration(seconds)}{note}", fields)


@functools.lru_cache(maxsize=256)
def _stored_name(path: str) -> str:
    """The section's path without secrets. A long path keeps its end, the innermost section."""
    name = hide_secrets(path)
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
