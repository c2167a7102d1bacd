"""Moves a mirror to its next manifest: upload, write the manifest, and only then delete."""

import dataclasses
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from stepmeter.checkpoint.mirror.lineage import Lineage, last_shared_step
from stepmeter.checkpoint.mirror.ownership import Ownership
from stepmeter.checkpoint.mirror.records import best_among, record_of, retention_of, with_record
from stepmeter.checkpoint.mirror.transfer import Local
from stepmeter.checkpoint.retention import Retention, Saved, resumable
from stepmeter.engine.run import Run
from stepmeter.store import layout
from stepmeter.store.mirror.logs import upload_logs
from stepmeter.store.mirror.manifest import Manifest, MirroredCheckpoint
from stepmeter.store.mirror.remote import Remote


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a launch knows before step 1."""

    is_in_place: bool
    """Whether it goes on in the directory of the checkpoint that it resumed."""
    has_steps_log: bool
    """Whether it has found the rows of the steps before it."""
    retention: Retention
    scored_by: list[str] | None
    suffix: str
    saved: Sequence[Saved] = ()
    """The checkpoints that it has found on the disk."""
    lineage: Lineage = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, rule: Retention, scored_by: list[str] | None, suffix: str) -> "Launch":
        history = None if run.directory is None else run.directory.history
        is_in_place = history is not None and history.continued
        has_steps_log = history is not None and layout.STEPS in history.marks
        return cls(is_in_place, has_steps_log, rule, scored_by, suffix)


class Publisher:
    """One thread uses it. After an error, `claim` finds out what has reached the mirror."""

    def __init__(
        self, remote: Remote, ownership: Ownership, launch: Launch, warn: Callable[[str], None]
    ) -> None:
        self.manifest = Manifest()
        self._remote = remote
        self._ownership = ownership
        self._launch = launch
        self._warn = warn
        self._rule = launch.retention
        self._set_aside: set[str] = set()
        self._present: dict[str, bool] = {}
        self._outdated: list[MirroredCheckpoint] = []
        """Checkpoints of steps that this launch, or one that it builds on, took again."""
        self._has_checked_logs = False

    def claim(self, step: int) -> bool:
        """Returns whether the mirror changed hands, which voids the uploads made so far."""
        remote, run, launch = self._remote, self._ownership.run, self._launch
        newest = remote.newest()
        if changes_hands := newest.writer != self._ownership.writer:
            self._ownership.check_takeover(newest, step)
            shared = last_shared_step(launch.lineage, newest.lineage)
            self._outdated = [each for each in newest.checkpoints if each.step > shared]
            loses_log = layout.STEPS in newest.logs and not launch.has_steps_log
            goes_on = newest.run == run and launch.is_in_place and not (self._outdated or loses_log)
            if newest.logs and not goes_on:
                url = remote.set_aside(newest)
                if newest.checkpoints:
                    last = newest.checkpoints[-1].step
                    self._warn(f"the mirror's run at step {last} stays at {url}")
            self._set_aside, self._has_checked_logs = remote.objects_set_aside(), False
            if newest.run != run:
                newest, self._outdated = Manifest(number=newest.number, run=run), []
            self._commit(replace(self._with_own_retention(newest), has_ended=False))
        else:
            self.manifest = newest
        self._present = remote.objects()
        return changes_hands

    def missing(self, local: Sequence[Local]) -> list[Local]:
        """What to upload next: the best, the newest, and one more of those that are kept for good.

        The best come first, since a run that resumes from the newest needs them.
        """
        by_record = {each.record: each for each in sorted(local, key=lambda each: each.record.step)}
        saved, held = list(by_record), self._current()
        # Of the newest few, one that was skipped stays skipped.
        rule = dataclasses.replace(self._rule, last=self._rule.last and 1)
        places = {each.place for each in saved}
        others = [each for each in map(record_of, held) if each.place not in places]
        urgent = [*best_among(saved, rule), *resumable(saved)[-1:]]
        lacking = [
            record
            for record in rule.kept([*others, *saved])
            if record in by_record
            and not any(self._holds(each, by_record[record]) for each in held)
        ]
        first = [each for each in lacking if each in urgent]
        later = [each for each in lacking if each not in urgent]
        return [by_record[each] for each in (*first, *later[-1:])]

    def publish(
        self,
        run_dir: Path,
        local: Sequence[Local],
        arrived: Sequence[MirroredCheckpoint],
        has_ended: bool,
    ) -> None:
        manifest = replace(self.manifest, has_ended=has_ended)
        by_name = {each.name: each for each in (*self._current(), *arrived)}
        if self._outdated and not any(each.is_resumable for each in by_name.values()):
            # A mirror without a checkpoint would turn the next resume into a fresh start.
            self._commit(manifest)
            return
        for each in local:
            if (held := by_name.get(each.path.name)) is not None and each.is_same_as(held):
                by_name[held.name] = with_record(held, each.record)
        released = self._rule.deleted(list(map(record_of, by_name.values())))
        kept = [each for each in by_name.values() if record_of(each) not in released]
        self._present = self._remote.objects()
        logs = upload_logs(
            self._remote, manifest, run_dir, self._present, not self._has_checked_logs
        )
        kept.sort(key=lambda each: (each.step, each.is_resumable))
        self._commit(replace(manifest, checkpoints=kept, logs=logs, lineage=self._launch.lineage))
        self._outdated, self._has_checked_logs = [], True

    def prune(self, under_way: Collection[str]) -> None:
        """Delete what the manifest does not name, such as the remains of a killed upload."""
        needed = {*self.manifest.objects, *self._set_aside, *under_way}
        for top, is_folder in list(self._present.items()):
            # A higher number is that of a launch which has taken over since.
            if top not in needed and int(top.partition("-")[0]) < self.manifest.number:
                self._remote.delete(top, is_folder)
                del self._present[top]

    def _current(self) -> list[MirroredCheckpoint]:
        return [each for each in self.manifest.checkpoints if each not in self._outdated]

    def _holds(self, held: MirroredCheckpoint, local: Local) -> bool:
        """A bucket's lifecycle rule or a person may have deleted it."""
        is_there = all(part.top in self._present for part in held.files.values())
        return held.name == local.path.name and is_there and local.is_same_as(held)

    def _with_own_retention(self, manifest: Manifest) -> Manifest:
        """As on the disk, other settings delete nothing that the earlier ones had kept."""
        own, scored_by = self._launch.retention, self._launch.scored_by
        rescored = manifest.scored_by not in (None, scored_by)
        saved = list(map(record_of, manifest.checkpoints))
        spared = own.after(retention_of(manifest), saved, rescored).spared
        current = [each for each in manifest.checkpoints if each not in self._outdated]
        unranked = current if rescored else list(filter(self._is_lost_best, current))
        spared += [] if rescored else [each.step for each in unranked]
        self._rule = dataclasses.replace(own, spared=sorted({*own.spared, *spared}))
        checkpoints = [
            replace(each, score=None) if each in unranked else each for each in manifest.checkpoints
        ]
        retention = dataclasses.asdict(self._rule)
        return replace(manifest, checkpoints=checkpoints, retention=retention, scored_by=scored_by)

    def _is_lost_best(self, held: MirroredCheckpoint) -> bool:
        """The run goes on without it, as after damage, so it must not keep the run's best out."""
        record, saved = record_of(held), self._launch.saved
        is_known = any(each.place == record.place for each in saved)
        return not is_known and record in self._launch.retention.best_of([record, *saved])

    def _commit(self, manifest: Manifest) -> None:
        writer, number = self._ownership.writer, manifest.number + 1
        manifest = replace(manifest, number=number, writer=writer, time=time.time())
        self._remote.commit(manifest)
        self.manifest = manifest
