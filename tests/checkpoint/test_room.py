"""What a run does when its disk has no room for a checkpoint."""

import errno
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import default_collate

import stepmeter as sm
from stepmeter import CheckpointError
from stepmeter.checkpoint.room import free_bytes
from stepmeter.loop import Loop
from stepmeter.store import commit
from support.mirrors import Bucket
from support.processes import on_ranks, wait_until
from support.resuming import At, again, job, path_of, steps_in, warnings_of, weights_in
from support.toy import Toy, same_weights, sentences

MIB = 2**20
WIDTH = 512
WEIGHTS = sum(each.nbytes for each in Toy(width=WIDTH).parameters())
EACH = 3 * WEIGHTS
"""With Adam's two moments. The margin for the logs is 1 MiB, which is less than `WEIGHTS`."""
TRAINERS_WRITER = {"lightning": "_own_writer_reason", "transformers": "Files._own_writer_reason"}


class SmallDisk:
    """Holds `run_dir`. It counts linked files once, and fails a write that does not fit."""

    def __init__(self, monkeypatch, run_dir, size):
        self.run_dir, self.size, self.failed_writes = run_dir, int(size), 0
        seal = commit.seal

        def checked_seal(staged):
            if staged.is_relative_to(run_dir) and self.used > self.size:
                self.failed_writes += 1
                raise OSError(errno.ENOSPC, "No space left on device")
            return seal(staged)

        monkeypatch.setattr(commit, "seal", checked_seal)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: self.usage)

    @property
    def used(self):
        try:
            found = [path.stat() for path in self.run_dir.rglob("*")]
        except FileNotFoundError:
            return self.used
        return 1 + sum({each.st_ino: each.st_size for each in found}.values())

    @property
    def usage(self):
        return shutil._ntuple_diskusage(self.size, used := self.used, max(self.size - used, 0))


@pytest.fixture
def disk_of(monkeypatch, tmp_path):
    return lambda size: SmallDisk(monkeypatch, tmp_path / "run", size)


def wide(kind, directory, *callbacks, **settings):
    return job(kind, directory, *callbacks, **{"model": Toy(width=WIDTH), **settings})


def blocking(*args, **settings):
    return sm.Checkpoint(*args, asynchronous=False, **settings)


@pytest.mark.parametrize(("size", "steps"), [(WEIGHTS, 0), (EACH, 1)])
def test_a_disk_that_cannot_hold_one_checkpoint_is_refused_at_once(
    adapter, size, steps, tmp_path, disk_of
):
    disk, run = disk_of(size), wide(adapter, tmp_path, sm.Checkpoint())
    sizes = rf"at least {size / MIB:.1f} MiB and the logs 1.0 MiB, .* has [\d.]+ MiB free"
    with pytest.raises(CheckpointError, match=rf"{sizes}.*Free at least 1\.\d MiB.*larger disk"):
        run.run()
    assert (len(run.truth), disk.failed_writes) == (steps, 0)


def test_a_disk_that_fills_up_warns_ahead_and_loses_nothing(adapter, tmp_path, disk_of):
    whole = wide(adapter, tmp_path / "whole", blocking(2), steps=8).run()
    disk, run = disk_of(2.5 * EACH), wide(adapter, tmp_path, blocking(2), steps=8)
    with pytest.raises(CheckpointError, match=r"Cannot save step 6: a checkpoint needs about 3\."):
        run.run()
    assert (steps_in(run.run_dir), disk.failed_writes) == ([2, 4], 0)
    heard = [
        (e["step"], re.search("room for (.*?) of", e["text"])[1]) for e in run.events("warning")
    ]
    assert heard == [(1, "2 more checkpoints"), (4, "no further checkpoint")]
    disk.size = 4 * EACH
    resumed = again(adapter, tmp_path, blocking(2), model=Toy(width=WIDTH), steps=8)
    assert same_weights(resumed.model, whole.model)


def test_a_disk_with_room_for_what_is_kept_gives_no_warning(adapter, tmp_path, disk_of):
    disk_of(3.5 * EACH)
    run = wide(adapter, tmp_path, sm.Checkpoint(1)).run()
    assert (steps_in(run.run_dir), warnings_of(run)) == ([5, 6], [])


def test_the_only_checkpoint_is_not_deleted_to_make_room(tmp_path, disk_of):
    disk_of(1.5 * EACH)
    with pytest.raises(CheckpointError, match="Nothing was deleted"):
        wide("loop", tmp_path, sm.Checkpoint(2, keep_last=1)).run()
    assert sm.latest_checkpoint(tmp_path / "run").endswith("checkpoint-2.ckpt")


def test_the_last_checkpoint_is_still_rescued(adapter, tmp_path, disk_of, monkeypatch):
    disk_of(1.5 * EACH)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run = wide(adapter, tmp_path, saving := sm.Checkpoint()).run()
    assert (steps_in(run.run_dir), saving.kept.last.parent.parent) == ([3], tmp_path)
    assert same_weights(weights_in(saving.kept.last), run.model)


def test_a_pause_may_use_the_margin_for_the_logs(tmp_path, disk_of):
    disk = disk_of(10 * EACH)

    def pause(run):
        disk.size = disk.used + EACH + MIB // 2
        run.request_pause()

    with pytest.raises(SystemExit, match="75"):
        wide("loop", tmp_path, sm.Checkpoint(), At(2, pause)).run()
    assert steps_in(tmp_path / "run") == [2]


def test_a_finished_run_can_be_launched_again_on_a_full_disk(adapter, tmp_path, disk_of):
    first = wide(adapter, tmp_path, sm.Checkpoint()).run()
    disk_of(2.1 * EACH)
    second = again(adapter, tmp_path, sm.Checkpoint(), model=Toy(width=WIDTH))
    assert same_weights(second.model, first.model)


@pytest.mark.parametrize("steps", [4, 8])
@pytest.mark.parametrize("kind", TRAINERS_WRITER)
def test_all_ranks_raise_before_the_trainers_own_writer_begins(
    kind, steps, tmp_path, disk_of, monkeypatch
):
    reason = f"stepmeter.{kind}.state.{TRAINERS_WRITER[kind]}"
    monkeypatch.setattr(reason, lambda *_: "of this test")

    def rank_main(rank):
        disk = disk_of(1.5 * EACH if rank == 0 else 100 * EACH)
        run = wide(kind, tmp_path, sm.Checkpoint(2), steps=steps)
        with pytest.raises(CheckpointError, match="Cannot save step 4"):
            run.run()
        return len(run.truth), disk.failed_writes

    assert on_ranks(rank_main) == [(4, 0)] * 2
    assert steps_in(tmp_path / "run") == [2]


def test_a_sharded_model_counts_whole(tmp_path, disk_of):
    def rank_main(rank):
        disk_of(EACH)
        model = fully_shard(Toy(width=WIDTH), mesh=init_device_mesh("cpu", (2,)))
        optimizer, batch = torch.optim.AdamW(model.parameters()), default_collate(sentences(4))
        with Loop(model, optimizer, sm.Checkpoint(), run_dir=tmp_path / "run") as loop:
            for _ in loop.batches(range(3)):
                loop.backward(model(**batch)["loss"])
                optimizer.step()

    def refused(rank):
        with pytest.raises(CheckpointError, match=f"at least {EACH / MIB:.1f} MiB"):
            rank_main(rank)

    on_ranks(refused)


def test_an_upload_lets_go_of_a_deleted_checkpoint_for_a_new_one(tmp_path, disk_of, monkeypatch):
    bucket, disk = Bucket(tmp_path / "bucket", monkeypatch), disk_of(2.5 * EACH)
    rmtree = shutil.rmtree

    def open_once_cancelled(path, **options):
        is_of_upload = re.fullmatch(r"\.checkpoint-\w{8}\.tmp", Path(path).name)
        rmtree(path, **options)
        if is_of_upload:
            bucket.open.set()

    monkeypatch.setattr(shutil, "rmtree", open_once_cancelled)
    bucket.open.clear()
    held = At(3, lambda run: wait_until(bucket.is_held.is_set))
    saving = blocking(2, keep_last=1, mirror=bucket.url)
    uploaded = At(7, lambda run: wait_until(lambda: bucket.steps == [6]))
    run = wide("loop", tmp_path, saving, held, uploaded, steps=7).run()
    assert (steps_in(run.run_dir), bucket.steps, disk.failed_writes) == ([7], [7], 0)
    assert bucket.open.is_set()
    assert warnings_of(run) == []


def test_an_optimizer_that_is_not_saved_is_no_cause_to_refuse(tmp_path, disk_of):
    disk_of(WEIGHTS + 1.5 * MIB)
    options = {"save_only_model": True}
    run = wide("transformers", tmp_path, sm.Checkpoint(100), trainer_options=options).run()
    assert path_of(run, 6).exists()


def test_frozen_weights_that_would_not_fit_are_warned_of_at_step_1(tmp_path, disk_of):
    disk_of(4 * MIB)
    model = Toy()
    model.register_buffer("table", torch.zeros(MIB))
    with pytest.raises(CheckpointError, match="No space left"):
        (run := job("loop", tmp_path, blocking(), model=model)).run()
    (warning,) = run.events("warning")
    assert warning["step"] == 1
    assert "no further checkpoint of about 4.0 MiB" in warning["text"]


@pytest.mark.parametrize("usage", [(0, 0, 0), (MIB, MIB, 0), (MIB, 0, MIB), (1, 1, 9), (9, 9, -9)])
def test_a_disk_that_reports_nonsense_is_written_to(usage, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    run = job("loop", tmp_path, sm.Checkpoint()).run()
    assert (steps_in(run.run_dir), warnings_of(run)) == ([3, 6], [])


def test_the_check_can_be_switched_off(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (100, 90, 10))
    run = job("loop", tmp_path, sm.Checkpoint(check_disk_space=False)).run()
    assert (steps_in(run.run_dir), warnings_of(run)) == ([3, 6], [])


def test_a_real_disk_has_a_figure_and_a_missing_one_has_none(tmp_path):
    (tmp_path / "file").write_text("text")
    assert free_bytes(tmp_path) > 0
    assert free_bytes(tmp_path / "missing") is None


def test_a_disk_that_fills_up_to_its_last_byte_is_not_taken_for_a_mount_without_sizes(
    tmp_path, monkeypatch
):
    disk = SmallDisk(monkeypatch, tmp_path / "run", 100 * MIB)
    fill = At(4, lambda run: setattr(disk, "size", 1))
    with pytest.raises(CheckpointError, match=r"Cannot save step 4: .* has 0 \w+ free"):
        job("loop", tmp_path, sm.Checkpoint(2, asynchronous=False), fill).run()
    assert (disk.failed_writes, steps_in(tmp_path / "run")) == (0, [2])
