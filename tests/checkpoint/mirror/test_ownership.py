"""Two writers, and launches that do not continue what the mirror holds."""

import re

import pytest
import torch

import stepmeter as sm
from stepmeter.checkpoint.mirror.ownership import FencedError, Ownership
from stepmeter.store.mirror.manifest import Manifest, MirroredCheckpoint, Part, Writer
from stepmeter.store.mirror.remote import Remote
from support.mirrors import mirrored
from support.processes import Child, wait_until
from support.resuming import At, job, path_of, warnings_of
from support.toy import same_weights

SYNC = {"asynchronous": False}


def step_in(url, folder):
    return torch.load(sm.latest_checkpoint(folder, mirror=url))["step"]


def test_a_fresh_start_is_refused_before_step_1_and_changes_nothing(adapter, bucket, tmp_path):
    mirrored(adapter, tmp_path, bucket.url)
    before = bucket.contents()
    for directory in (tmp_path, tmp_path / "elsewhere"):
        fresh = job(adapter, directory, sm.Checkpoint(mirror=bucket.url))
        with pytest.raises(sm.CheckpointError, match=r"holds a run at step 6.*latest_checkpoint"):
            fresh.run()
        assert not fresh.truth
    assert bucket.contents() == before


def test_a_directory_and_a_mirror_of_different_runs_are_refused(bucket, tmp_path):
    mirrored("loop", tmp_path, bucket.url)
    # A fresh start without the mirror makes it another run's directory.
    other = job("loop", tmp_path, sm.Checkpoint(), epochs=3).run()
    with pytest.raises(sm.CheckpointError, match="hold different runs"):
        sm.latest_checkpoint(other.run_dir, mirror=bucket.url)
    saving = sm.Checkpoint(mirror=bucket.url)
    with pytest.raises(sm.CheckpointError, match="does not continue"):
        job("loop", tmp_path, saving, resume=path_of(other, 9), epochs=4).run()


def test_a_mirror_can_be_added_to_a_run(bucket, tmp_path):
    job("loop", tmp_path, sm.Checkpoint()).run()
    assert len(mirrored("loop", tmp_path, bucket.url, epochs=3).truth) == 3
    assert step_in(bucket.url, tmp_path / "new") == 9


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_ones(bucket, tmp_path):
    first = mirrored("loop", tmp_path, bucket.url, saving={"keep_last": None})
    saving = sm.Checkpoint(mirror=bucket.url, keep_last=1)
    back = job("loop", tmp_path, saving, resume=path_of(first, 2), steps=3).run()
    (url,) = re.findall(r"stays at (\S+)", " ".join(warnings_of(back)))
    assert step_in(bucket.url, tmp_path / "new") == 3
    assert step_in(url, tmp_path / "old") == 6
    assert len(sm.read_run(url).steps) == 6
    with pytest.raises(sm.CheckpointError, match="read-only"):
        job("loop", tmp_path / "more", sm.Checkpoint(mirror=url)).run()


def test_a_writer_that_was_taken_for_dead_is_fenced_off_and_trains_on(bucket, tmp_path):
    whole, left = job("loop", tmp_path / "whole").run(), {}

    def successor(run):
        wait_until(lambda: bucket.steps == [2])
        mirrored("loop", tmp_path / "b", bucket.url, epochs=3)
        left.update(bucket.contents())

    first = mirrored("loop", tmp_path / "a", bucket.url, At(3, successor), saving=SYNC)
    assert ["fenced off" in text for text in warnings_of(first)] == [True]
    assert left.items() <= bucket.contents().items()
    assert step_in(bucket.url, tmp_path / "new") == 9
    assert len(first.truth) == len(whole.truth)


def test_a_second_launch_is_fenced_off_if_the_first_writes_on(bucket, tmp_path):
    mirrored("loop", tmp_path / "a", bucket.url, epochs=1)
    first_writes = At(4, lambda run: mirrored("loop", tmp_path / "a", bucket.url, epochs=3))
    second = mirrored("loop", tmp_path / "b", bucket.url, first_writes)
    assert ["fenced off" in text for text in warnings_of(second)] == [True]
    assert step_in(bucket.url, tmp_path / "new") == 9


def test_a_live_writer_on_this_machine_is_refused_and_a_killed_one_is_not(bucket, tmp_path):
    stuck = At(3, lambda run: wait_until(lambda: False))
    child = Child(lambda: mirrored("loop", tmp_path / "a", bucket.url, stuck, saving=SYNC))
    try:
        wait_until(lambda: bucket.steps == [2])
        with pytest.raises(sm.CheckpointError, match=f"live run, process {child.process.pid}"):
            mirrored("loop", tmp_path / "b", bucket.url)
    finally:
        child.kill()
    successor = mirrored("loop", tmp_path / "b", bucket.url)
    assert warnings_of(successor) == []
    assert same_weights(successor.model, job("loop", tmp_path / "whole").run().model)


def test_a_fenced_launch_takes_over_once_the_other_is_silent_and_not_ahead(monkeypatch):
    files = {"checkpoint-8": Part("1-0123abcd-checkpoint-8", 1, "")}
    checkpoints = [MirroredCheckpoint("checkpoint-8", files, 0)]
    late = Manifest(number=6, run="r", writer=Writer("x", "h", 1, 0), checkpoints=checkpoints)
    same, other = (Ownership("url", Manifest(number=5), run) for run in ("r", "another"))
    with pytest.raises(FencedError):
        same.check_takeover(late, step=9)
    monkeypatch.setattr("stepmeter.checkpoint.mirror.ownership.SILENT_SECONDS", -1)
    same.check_takeover(late, step=9)
    for ownership, step in ((same, 7), (other, 9)):
        with pytest.raises(FencedError):
            ownership.check_takeover(late, step)


@pytest.mark.parametrize("number", [2, 3])
def test_a_manifest_is_refused_if_its_number_is_taken_or_passed(number, tmp_path):
    remote = Remote(f"file://{tmp_path}")
    for each in (1, 2, 3):
        remote.commit(Manifest(number=each, run="first"))
    with pytest.raises(sm.CheckpointError, match="FileExistsError"):
        remote.commit(Manifest(number=number, run="second"))
    assert remote.newest().run == "first"
