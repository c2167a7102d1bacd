"""Brings a mirror's newest whole checkpoint, the best ones and the logs into a run directory.

Every rank may call it, before there is a process group. Of those that share a disk one downloads,
and the others wait for it and then find nothing left to do.
"""

import contextlib
import functools
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from stepmeter.checkpoint.mirror.lineage import last_shared_step, up_to
from stepmeter.checkpoint.mirror.note import Note
from stepmeter.checkpoint.mirror.records import best_among, record_of, retention_of
from stepmeter.engine.bar import Bar
from stepmeter.store import aside, commit, layout
from stepmeter.store.damage import find_damage
from stepmeter.store.errors import CheckpointError, MirrorError
from stepmeter.store.files import own_folder
from stepmeter.store.index import Index, checkpoints_in, signature, step_of
from stepmeter.store.lock import DirectoryLock
from stepmeter.store.marks import Mark, Piece
from stepmeter.store.mirror.logs import download_log, starts_with
from stepmeter.store.mirror.manifest import Manifest, MirroredCheckpoint
from stepmeter.store.mirror.remote import DamagedError, Remote

_FETCHING = ".stepmeter.fetching"
_QUIET_SECONDS = 2.0

_lookups: dict[tuple[str, Path | None], int] = {}
"""The manifest's number, by the mirror and the checkpoint found, until a run starts from that."""


def fetch_latest(remote: Remote, run_dir: Path, find: Callable[[], str | None]) -> Path | None:
    """The checkpoint to resume from. `find` gives the newest whole one on the disk."""
    manifest = remote.newest_or_empty()
    latest = _latest(remote, manifest, run_dir, find)
    _lookups[remote.name, latest and latest.resolve()] = manifest.number
    return latest


def number_at_lookup(remote: Remote, checkpoint: Path | None) -> int | None:
    """A model can take minutes to build. A writer that has added a manifest since then is live."""
    return _lookups.pop((remote.name, checkpoint and checkpoint.resolve()), None)


def _latest(
    remote: Remote, manifest: Manifest, run_dir: Path, find: Callable[[], str | None]
) -> Path | None:
    if not manifest.number:
        remote.probe()
        return _as_path(find())
    with _one_at_a_time(run_dir) as staging:
        try:
            local = _as_path(find())
        except CheckpointError as error:
            if not manifest.resumable:
                raise
            warnings.warn(f"{error} Trying the mirror.", stacklevel=2)
            local = None
        return remote.reading(manifest, _Fetch(remote, run_dir, local, staging).latest)


def _as_path(path: str | None) -> Path | None:
    return None if path is None else Path(path)


@contextlib.contextmanager
def _one_at_a_time(run_dir: Path) -> Iterator[Path]:
    """Gives an empty folder. A killed process leaves no lock, and its download is cleared here."""
    run_dir.mkdir(parents=True, exist_ok=True)
    folder, lock = own_folder(run_dir / _FETCHING), None
    while lock is None:
        with contextlib.suppress(Timeout):
            lock = DirectoryLock(folder)
    try:
        shutil.rmtree(staging := folder / "download", ignore_errors=True)
        yield own_folder(staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()


class _Fetch:
    def __init__(self, remote: Remote, run_dir: Path, local: Path | None, staging: Path) -> None:
        self._remote = remote
        self._local = local
        self._staging = staging
        is_inside = local is not None and run_dir / layout.SUBDIRECTORY in local.parents
        self._home = local.parent if local and is_inside else run_dir
        self._note = Note.read(self._home)
        self._damages: list[str] = []

    def latest(self, manifest: Manifest) -> Path | None:
        local, note = self._local, self._note
        is_fetched = local is not None and note.fetched.get(local.name) == signature(local)
        if local and manifest.resumable and manifest.run != note.run and not is_fetched:
            raise MirrorError(
                f"{self._home} and the mirror {self._remote.name} hold different runs. To resume "
                "the mirror's, pass an empty run directory. To resume the directory's, give it "
                "another mirror."
            )
        # Nodes without a shared disk can agree only on what the mirror has.
        follows = is_fetched or (not note.is_disk_shared and manifest.run == note.run)
        if follows and local is not None and step_of(local) > manifest.step:
            why = "the mirror no longer has it" if is_fetched else "the other nodes cannot read it"
            instead = f"its step {manifest.step}" if manifest.step else "none, so the run restarts"
            warnings.warn(f"Skipping {local}: {why}. The mirror has {instead}.", stacklevel=2)
        if not manifest.resumable:
            return None if follows else local
        least_step = 0 if follows or local is None else step_of(local) + 1
        self._damages.clear()
        for checkpoint in sorted(manifest.resumable, key=lambda each: -each.step):
            if checkpoint.step >= least_step and self._download(manifest, checkpoint):
                self._bring(manifest, checkpoint)
                local = self._home / checkpoint.name
                break
        if local is None:
            raise MirrorError(
                "Every checkpoint in the mirror is damaged, so the run cannot resume. "
                f"{' '.join(self._damages)} To start over, use another mirror."
            )
        for damage in self._damages:
            warnings.warn(f"Skipping a damaged checkpoint: {damage}", stacklevel=2)
        return local

    def _download(self, manifest: Manifest, checkpoint: MirroredCheckpoint) -> bool:
        """Returns whether it is whole, in the staging folder or in its place already."""
        path = self._home / checkpoint.name
        is_here = manifest.run == self._note.run and signature(path) == checkpoint.signature
        if is_here and (path == self._local or find_damage(path) is None):
            return True
        try:
            self._download_files(checkpoint)
        except DamagedError as damage:
            commit.discard(self._staging / checkpoint.name)
            if self._remote.newest() != manifest:
                raise
            self._damages.append(str(damage))
            return False
        return True

    def _download_files(self, checkpoint: MirroredCheckpoint) -> None:
        """On a terminal, a download that takes a while shows a progress bar."""
        total, done = sum(part.size for part in checkpoint.files.values()), 0
        looks: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False, "disable": None}
        title = f"Downloading {checkpoint.name}"
        with Bar(desc=title, total=total, delay=_QUIET_SECONDS, **looks) as bar:

            def show(of_file: int) -> None:
                bar.update(done + of_file - bar.n)

            for name, part in checkpoint.files.items():
                self._remote.get_file(part, self._staging / name, show)
                show(part.size)
                done += part.size

    def _bring(self, manifest: Manifest, newest: MirroredCheckpoint) -> None:
        """With the best checkpoints up to its step, and the logs."""
        earlier = {record_of(c): c for c in manifest.checkpoints if c.step <= newest.step}
        best = [earlier[each] for each in best_among(list(earlier), retention_of(manifest))]
        checkpoints = [c for c in best if c != newest and self._download(manifest, c)] + [newest]
        if not any((self._staging / each.name).exists() for each in checkpoints):
            return
        try:
            for name, parts in manifest.logs.items():
                download_log(self._remote, parts, self._staging / name, [])
        except DamagedError as damage:
            raise DamagedError(
                f"{damage} To resume without the logs, download "
                f"{self._remote.url_of(next(iter(newest.files.values())).top)} into the run "
                f"directory as {newest.name}, and use another mirror."
            ) from None
        try:
            lock = DirectoryLock(self._home)
        except Timeout:
            raise MirrorError(f"Another live run is writing to {self._home}.") from None
        try:
            self._place(manifest, checkpoints)
        finally:
            lock.release()

    def _place(self, manifest: Manifest, checkpoints: list[MirroredCheckpoint]) -> None:
        """The newest checkpoint comes last, so that after a kill the mirror is still ahead."""
        home, index = self._home, Index.read(self._home)
        new_folder = functools.cache(lambda: aside.new_folder(home))
        is_same_run = manifest.run == self._note.run
        staged = [each for each in checkpoints if (self._staging / each.name).exists()]
        shared_step = last_shared_step(self._note.lineage, manifest.lineage)
        for path in checkpoints_in(home):
            made = index.maker_of(path)
            is_wanted = any(path.name == each.name for each in checkpoints)
            # The run would take it for the mirror's checkpoint of that step.
            has_diverged = step_of(path) > shared_step and not is_wanted
            is_replaced = any(path.name == each.name for each in staged)
            if is_same_run and made and self._note.fetched.get(path.name) == signature(path):
                # No run prunes on the other nodes.
                if is_replaced or not is_wanted:
                    commit.discard(path, made.files)
            elif made and (is_replaced or has_diverged or not is_same_run):
                commit.move(path, new_folder() / path.name, made.files)
            elif is_replaced:
                self._make_way(path, index, new_folder)
        for name, parts in manifest.logs.items():
            is_foreign = layout.is_foreign(home / name) and not layout.FINAL_WEIGHTS.fullmatch(name)
            path = home / layout.hidden(name) if is_foreign else layout.locate(home, name)
            if path.exists() and name != layout.SUMMARY and starts_with(path, parts):
                continue
            if path.exists() and not _is_start_of(path, self._staging / name):
                path.rename(new_folder() / path.name)
            (self._staging / name).replace(path)
        fetched = {each.name: each.signature for each in checkpoints}
        lineage = up_to(manifest.lineage, checkpoints[-1].step)
        Note(manifest.run, fetched, self._note.is_disk_shared, lineage).write(home)
        index.resumed = None
        for checkpoint in staged:
            commit.seal(path := self._staging / checkpoint.name)
            index.add(checkpoint.name, path, checkpoint.for_trainer)
            index.write(home)
            commit.publish(path, home / checkpoint.name)

    def _make_way(self, path: Path, index: Index, new_folder: Callable[[], Path]) -> None:
        if path.name in index.made:
            # It is ours, but damaged.
            commit.move(path, new_folder() / path.name, index.made[path.name].files)
        elif not path.is_dir() or any(path.iterdir()):
            raise MirrorError(
                f"The mirror's checkpoint belongs at {path}, where there is one that stepmeter "
                "did not make. Move that, or pass another run directory."
            )


def _is_start_of(path: Path, longer: Path) -> bool:
    """A summary is computed from the logs, so an older one is worth nothing either."""
    start = Mark().after_piece(Piece(path, 0, path.stat().st_size))
    return longer.name == layout.SUMMARY or start.starts(longer)
