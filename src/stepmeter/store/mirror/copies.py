"""Temporary copies of mirrors' logs, which every reader takes for run directories."""

import functools
import os
import re
import tempfile
import time
from pathlib import Path

from stepmeter.store import layout
from stepmeter.store.mirror.logs import download_log
from stepmeter.store.mirror.manifest import Manifest, Part
from stepmeter.store.mirror.remote import Remote
from stepmeter.store.mirror.url import shown

_READ = (layout.SUMMARY, layout.STEPS, layout.METRICS, layout.EVENTS)
_REFRESH_SECONDS = 5.0

_copies: dict[Path, "Copy"] = {}


class Copy:
    """It holds no checkpoint and no tensor log."""

    def __init__(self, remote: Remote, manifest: Manifest) -> None:
        self.url = remote.name
        self.path = _folder_for(remote.name)
        self.manifest = manifest
        self.fault: str | None = None
        """Why the last `poll` failed."""
        self._remote = remote
        self._parts: dict[str, list[Part]] = {}
        self._read_at = time.monotonic()
        self._written_at = self._read_at - max(time.time() - manifest.time, 0)
        self.path.mkdir(parents=True, exist_ok=True)
        remote.reading(manifest, self._download)

    @property
    def silent_seconds(self) -> float:
        """For how long the writer had added no manifest, when the mirror last answered."""
        return self._read_at - self._written_at

    def refresh(self) -> None:
        """Fetch what is new."""
        if (newest := self._remote.newest()) != self.manifest:
            self._remote.reading(newest, self._download)
            self._written_at = time.monotonic()
        self._read_at, self.fault = time.monotonic(), None

    def poll(self) -> None:
        """For a watch, which calls it often and outlasts an outage."""
        if time.monotonic() - self._read_at >= _REFRESH_SECONDS:
            try:
                self.refresh()
            except OSError as error:
                self.fault = str(error)

    def _download(self, manifest: Manifest) -> None:
        for name in _READ:
            parts, has = manifest.logs.get(name, []), self._parts.get(name, [])
            if not parts:
                (self.path / name).unlink(missing_ok=True)
            elif parts != has:
                download_log(self._remote, parts, self.path / name, has)
            self._parts[name] = parts
        self.manifest = manifest


def copy_runs(url: str, or_inside: bool = False) -> list[Path]:
    """A copy of the run at `url`. With `or_inside`, one of each run in its folders if it has none.

    The copies last as long as the process.
    """
    if (known := _copies.get(_folder_for(shown(url)))) is not None:
        known.refresh()
        return [known.path]
    remote = _remote(url, os.getpid())
    if (manifest := remote.newest()).logs:
        found = [(remote, manifest)]
    else:
        inside = map(remote.inside, remote.folders()) if or_inside else []
        found = [(each, newest) for each in inside if (newest := each.newest()).logs]
    if not found:
        raise FileNotFoundError(f"{remote.name} is not a run's mirror: it has no logs")
    copies = [Copy(*each) for each in found]
    _copies.update((copy.path, copy) for copy in copies)
    return [copy.path for copy in copies]


def has_run(url: str) -> bool:
    return bool(_remote(url, os.getpid()).newest().logs)


def copy_at(path: Path) -> Copy | None:
    return _copies.get(path)


def name_of(run_dir: Path) -> str:
    """What the user knows a run by: its mirror's URL, or its path."""
    return str(run_dir) if (copy := copy_at(run_dir)) is None else copy.url


def _folder_for(url: str) -> Path:
    """It ends as the URL does, since a report names runs by the ends of their paths."""
    names = [name if name.strip(".") else "_" for name in re.findall(r"[^/\\:]+", url)]
    return Path(_home(os.getpid()).name, *names).resolve()


@functools.lru_cache(maxsize=1)
def _remote(url: str, process: int) -> Remote:
    """A watch asks each second, and a driver is slow to start."""
    return Remote(url)


@functools.cache
def _home(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stepmeter-mirror-")
