"""The files of a hang: each rank's report, and a record that lasts while the run is stuck.

A stuck run updates no summary, and is often killed. The record then holds the time that it lost.
"""

import contextlib
from pathlib import Path

import msgspec

from stepmeter.records.hang import Hang
from stepmeter.store import layout
from stepmeter.store.files import replace_file
from stepmeter.store.limits import open_regular, read_json

_MOST_SENTENCE_BYTES = 1000


class Ongoing(msgspec.Struct):
    """A hang that the run has not recovered from."""

    hang: Hang
    reported_at: float
    is_logged: bool = False
    """Only rank 0 writes the event log, which it cannot while it is stopped or holds the GIL."""


def report_path(run_dir: Path, rank: int) -> Path:
    return run_dir / f"hang-rank-{rank}.txt"


def write_report(run_dir: Path, rank: int, sentence: str, details: str) -> None:
    # Without a shared disk, only rank 0 has made the directory.
    run_dir.mkdir(parents=True, exist_ok=True)
    with replace_file(report_path(run_dir, rank)) as file:
        file.write(f"{sentence}\n\n{details}".encode(errors="backslashreplace"))


def reported_sentence(run_dir: Path, rank: int, since: float) -> str | None:
    """The first line of a rank's report, if that was written after the Unix time `since`."""
    path = report_path(run_dir, rank)
    with contextlib.suppress(OSError, ValueError), open_regular(path) as file:
        if path.stat().st_mtime > since:
            return file.readline(_MOST_SENTENCE_BYTES).decode().strip()
    return None


def write_ongoing(run_dir: Path, ongoing: Ongoing) -> None:
    with contextlib.suppress(OSError), replace_file(run_dir / layout.ONGOING_HANG) as file:
        file.write(msgspec.json.encode(ongoing))


def read_ongoing(run_dir: Path, since: float) -> Ongoing | None:
    """Return the ongoing hang if it was reported after the Unix time `since`, or else `None`."""
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        record = read_json(run_dir / layout.ONGOING_HANG, Ongoing)
        if record.reported_at > since:
            return record
    return None


def remove_ongoing(run_dir: Path) -> None:
    with contextlib.suppress(OSError):
        (run_dir / layout.ONGOING_HANG).unlink()
