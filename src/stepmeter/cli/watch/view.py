"""Draws a followed run: in place on a terminal, and as plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import rich.console
from rich.live import Live
from rich.text import Text

from stepmeter.analysis.curves import Floats, ratios
from stepmeter.analysis.notes import note
from stepmeter.analysis.rows import work, work_column
from stepmeter.analysis.status import DEAD, HUNG, LIVE, SILENT_SECONDS, Status
from stepmeter.analysis.summary_text import render_summary, row
from stepmeter.cli.watch.follower import Follower
from stepmeter.engine.console import Console, encodable
from stepmeter.store.finding import find_run, is_yet_to_begin
from stepmeter.store.mirror.copies import name_of
from stepmeter.store.mirror.url import is_url, shown
from stepmeter.store.tables import floats
from stepmeter.text import duration, join, milliseconds, number, printable, rate

_POLL_SECONDS = 1.0
_PLAIN_LINE_SECONDS = 10.0
_RATE_STEPS = 50
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 48


def follow(
    run_dir: str, once: bool, silent_after_seconds: float | None, say: Callable[[str], None]
) -> Status:
    """Show a run until it ends. On Ctrl-C, print its current state and then re-raise."""
    path = find_run(run_dir) if once else _await_run(run_dir, say)
    view = View(Follower(path), silent_after_seconds)
    plain, terminal = Console("default"), rich.console.Console()
    try:
        if not once and terminal.is_interactive:
            with Live(console=terminal, auto_refresh=False, screen=True) as live:
                for _ in _polls(view.run):
                    text = Text(encodable(view.screen(), sys.stdout), no_wrap=True)
                    text.highlight_regex(r"\A.*", "bold red" if view.trouble() else "bold")
                    live.update(text, refresh=True)
        elif not once:
            _print_lines(view, plain)
    except KeyboardInterrupt:
        plain.print(view.last_screen())
        raise
    plain.print(view.last_screen())
    return view.run.status


class View:
    """Formats a followed run as one status line or as a whole screen."""

    def __init__(self, run: Follower, silent_after_seconds: float | None = None) -> None:
        self.run = run
        self._silent_after_seconds = silent_after_seconds

    def silence(self) -> str | None:
        limit, seconds = self._silent_after_seconds, self.run.silent_seconds
        if self.run.status.state != LIVE:
            return None
        if seconds <= (self.run.usual_silence_seconds if limit is None else limit):
            return None
        return f"live, but has written nothing for {duration(seconds)}"

    def trouble(self) -> str | None:
        state = self.run.status.state
        return state if state in (HUNG, DEAD) else self.silence()

    def last_screen(self) -> str:
        last_line = self.run.status.sentence(self.run.summary["steps"])
        return f"{self.screen()}\n\n{printable(last_line)}"

    def status(self) -> str:
        step, latest = self.run.summary["steps"], self.run.latest
        total = latest.get("resume", latest.get("start", {})).get("total_steps")
        fields = [f"step {step}/{total}" if total else f"step {step}"]
        rows = self.run.recent[-_RATE_STEPS:]
        if self.run.status.state != LIVE or self.silence():
            return join([self.trouble() or self.run.status.state, *fields])
        if reward := self.run.summary["reward"]:
            fields.append(f"reward {number(reward['last'])}")
        if len(rows) and (step_ms := rows["step_ms"].mean()):
            measure = work_column([rows])
            if total and total > step:
                fields.append(f"{duration((total - step) * step_ms / 1e3)} of steps left")
            fields.append(f"{milliseconds(step_ms)} ms/step")
            if measure:
                fields.append(
                    rate(np.nanmean(work(rows, measure)) / step_ms * 1e3, measure[1]) or ""
                )
            fields += [f"loss {number(loss)}" for loss in floats(rows["loss"].dropna())[-1:]]
        return join(fields)

    def screen(self) -> str:
        run = self.run
        lines = [self.status(), row("run", printable(name_of(run.path)))]
        if run.status.state == HUNG:
            lines.insert(1, row("because", printable(run.status.detail)))
        for name in ("loss", "grad_norm", "lr", "step_ms"):
            if run.recent[name].count():
                values = floats(run.recent[name].dropna())
                lines.append(row(name, f"{_sparkline(values)} {number(values[-1])}"))
        if gpu := run.latest.get("gpu_state"):
            units = {"gpu_utilization_percent": "% busy", "sm_clock_mhz": " MHz"}
            units |= {"power_watts": " W", "temperature_celsius": " °C"}
            shown = (f"{gpu[k]:.0f}{unit}" for k, unit in units.items() if gpu.get(k) is not None)
            lines.append(row(f"GPU {gpu.get('rank')}", join(shown)))
        lines += [row(f"step {event['step']}", printable(note(event))) for event in run.notes]
        lines += ["", render_summary(run.summary)]
        return "\n".join(map(printable, "\n".join(lines).split("\n")))


def _await_run(run_dir: str, say: Callable[[str], None]) -> Path:
    """Wait for a run to begin. Its job may be queued, or may have made only the directory."""
    if is_yet_to_begin(run_dir):
        place = shown(run_dir) if is_url(run_dir) else Path(run_dir).expanduser()
        say(printable(f"waiting for a run to begin in {place}"))
    while is_yet_to_begin(run_dir):
        time.sleep(_POLL_SECONDS)
    return find_run(run_dir)


def _polls(run: Follower) -> Iterator[None]:
    while run.status.is_running:
        yield
        time.sleep(_POLL_SECONDS)
        run.poll()
        if run.status.state == DEAD:
            # `dead` ends the watch, so give a run on another machine more time to show a heartbeat.
            run.poll(SILENT_SECONDS)


def _print_lines(view: View, console: Console) -> None:
    printed, was = -np.inf, (LIVE, False)
    for _ in _polls(view.run):
        now = view.run.status.state, view.silence() is not None
        if now != was or (not view.trouble() and time.monotonic() - printed >= _PLAIN_LINE_SECONDS):
            console.print(printable(join([view.status(), view.run.status.detail])))
            printed, was = time.monotonic(), now


def _sparkline(values: Floats) -> str:
    _, means = ratios(values, np.ones(len(values)), _CURVE_WIDTH)
    if not len(means) or encodable(_BARS, sys.stdout) != _BARS:
        return ""
    # Rounding error in the means of a constant must not look like a trend.
    span = max(np.ptp(means), 1e-6 * np.abs(means).max()) or 1
    return "".join(_BARS[round(level)] for level in (means - means.min()) / span * (len(_BARS) - 1))
