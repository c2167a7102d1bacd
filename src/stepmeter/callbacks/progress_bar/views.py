"""The ways to show progress: plain lines, a terminal's bar and a notebook's."""

import html
import math
import shutil
import sys
import time
from importlib import import_module
from typing import Any, NamedTuple

from stepmeter.engine.bar import Bar
from stepmeter.engine.console import Console, encodable
from stepmeter.text import join

_REDRAW_SECONDS = 0.033
_BAR_COLUMNS = 12
# Epochs can be milliseconds long, and a log does not need a line for each.
_LEAST_SECONDS_BETWEEN_EPOCH_LINES = 1.0


class Field(NamedTuple):
    dispensability: int
    text: str


class LineView:
    def __init__(self, console: Console, every_seconds: float) -> None:
        self._console = console
        self._every_seconds = every_seconds
        self._shown_at = -math.inf

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= self._every_seconds

    def show(self, fields: list[Field], fraction: float | None) -> None:
        self._shown_at = time.monotonic()
        self._console.print(join(field.text for field in fields))

    def close(self, fields: list[Field], fraction: float | None, final: bool) -> bool:
        due = final or time.monotonic() - self._shown_at >= _LEAST_SECONDS_BETWEEN_EPOCH_LINES
        if due:
            self.show(fields, fraction)
        return due


class LiveView:
    def __init__(self) -> None:
        self._bar: Any = None
        self._shown_at = -math.inf

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= _REDRAW_SECONDS

    def show(self, fields: list[Field], fraction: float | None) -> None:
        self._shown_at = time.monotonic()
        bar_columns = 0 if fraction is None else _BAR_COLUMNS
        columns = shutil.get_terminal_size().columns - 1 - bar_columns
        # The spaces cover what another library's bar has left on this line.
        text = encodable(_fit(fields, columns), sys.stdout).ljust(columns)
        if self._bar is None:
            self._bar = _open_bar(text, fraction)
        else:
            self._bar.n = fraction or 0
            self._bar.set_description_str(text)

    def close(self, fields: list[Field], fraction: float | None, final: bool) -> bool:
        self.show(fields, fraction)
        bar, self._bar = self._bar, None
        bar.close()
        return True


class NotebookView(LiveView):
    """One output for the whole run. Unlike a widget, it is still right in the saved notebook."""

    def show(self, fields: list[Field], fraction: float | None) -> None:
        self._shown_at = time.monotonic()
        text = join(field.text for field in fields)
        bar = "" if fraction is None else f'<progress value="{fraction:.4f}"></progress> '
        output = {"text/plain": text, "text/html": bar + html.escape(text)}
        if self._bar is None:
            display = import_module("IPython.display").display
            self._bar = display(output, raw=True, display_id=True)
        else:
            self._bar.update(output, raw=True)

    def close(self, fields: list[Field], fraction: float | None, final: bool) -> bool:
        if final:
            self.show(fields, fraction)
        return final


def choose_view(console: Console, line_seconds: float) -> LiveView | LineView:
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return NotebookView()
    return LiveView() if sys.stdout.isatty() else LineView(console, line_seconds)


def _fit(fields: list[Field], columns: float) -> str:
    kept = list(fields)
    while len(text := join(field.text for field in kept)) > columns and len(kept) > 1:
        kept.remove(max(reversed(kept), key=lambda field: field.dispensability))
    return text


def _open_bar(text: str, fraction: float | None) -> Any:
    return Bar(
        desc=text,
        total=None if fraction is None else 1.0,
        initial=fraction or 0,
        bar_format="{desc}" if fraction is None else f"|{{bar:{_BAR_COLUMNS - 3}}}| {{desc}}",
        file=sys.stdout,
        dynamic_ncols=True,
    )
