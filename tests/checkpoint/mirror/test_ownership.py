"""Two writers, and launches that do not continue what the mirror holds."""

import re
import threading

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import stepmeter as sm
from stepmeter.checkpoint.mirror.ownership import FencedError, Ownership
from stepmeter.store.mirror.manifest import Manifest, MirroredCheckpoint, Part, Writer
from stepmeter.store.mirror.remote import Remote
from support.mirrors import mirrored
from support.processes import Child, wait_until
from support.resuming import At, job, path_of, steps_in, warnings_of
from support.toy import same_weights, sentences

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


def test_a_second_fit_goes_on_in_the_same_mirror(bucket, tmp_path):
    run = mirrored("lightning", tmp_path, bucket.url)
    run.trainer.fit_loop.max_epochs = 3
    run.trainer.fit(run.module, run.loader(run.data, True))
    assert bucket.steps[-1] == 9
    assert not (bucket.folder / "abandoned").exists()
    assert len(sm.read_run(bucket.url).steps) == 9


def test_a_log_that_only_the_mirror_still_has_is_kept(bucket, tmp_path):
    (mirrored("loop", tmp_path, bucket.url).run_dir / "steps.csv").unlink()
    resumed = mirrored("loop", tmp_path, bucket.url, epochs=3)
    (url,) = re.findall(r"stays at (\S+)", " ".join(warnings_of(resumed)))
    assert [len(sm.read_run(each).steps) for each in (url, bucket.url)] == [6, 3]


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


def test_a_mounted_disk_has_no_gap_between_looking_for_a_manifest_and_writing_it(
    tmp_path, monkeypatch
):
    remote = Remote(f"file://{tmp_path}")
    remote.commit(Manifest(number=1, run="first"))
    # What the second writer saw a moment earlier.
    monkeypatch.setattr(LocalFileSystem, "exists", lambda self, path: False)
    with pytest.raises(sm.CheckpointError, match="FileExistsError"):
        remote.commit(Manifest(number=1, run="second"))
    assert remote.newest().run == "first"


def test_a_launch_that_starts_slowly_does_not_take_the_mirror_back_from_a_live_one(
    bucket, tmp_path
):
    mirrored("loop", tmp_path / "a", bucket.url, epochs=1)
    resume = sm.latest_checkpoint(tmp_path / "b/run", mirror=bucket.url)
    mirrored("loop", tmp_path / "a", bucket.url, epochs=3)
    second = job("loop", tmp_path / "b", sm.Checkpoint(mirror=bucket.url), resume=resume).run()
    assert ["fenced off" in text for text in warnings_of(second)] == [True]
    assert step_in(bucket.url, tmp_path / "new") == 9


def test_a_run_that_was_killed_with_only_its_best_weights_up_can_start_again(bucket, tmp_path):
    remote, name = Remote(bucket.url), "checkpoint-2-best.ckpt"
    files = {name: remote.put_bytes(f"1-0123abcd-{name}", b"weights")}
    best = MirroredCheckpoint(name, files, 0, score=1.0)
    logs = {"events.jsonl": [remote.put_bytes("1-0123abcd-events.jsonl", b"{}\n")]}
    remote.commit(Manifest(number=2, run="killed", checkpoints=[best], logs=logs))
    run = mirrored("loop", tmp_path, bucket.url)
    assert len(run.truth) == 6
    assert "step 2 stays at" in warnings_of(run)[0]


class Diverging:
    """Two machines go on from step 3, with other scores and weights. `a` reaches no mirror."""

    def __init__(self, bucket, folder, a_steps, b_steps):
        self.bucket, self.folder = bucket, folder
        self.launch("a", 3, {})
        cut = At(4, lambda run: setattr(bucket, "is_down", True))
        self.a = self.launch("a", a_steps, {5: 2}, cut, mirror_wait_seconds=0)
        wait_until(lambda: not any("stepmeter-mirror" in t.name for t in threading.enumerate()))
        bucket.is_down = False
        self.b = self.launch("b", b_steps, {4: 1})

    def launch(self, machine, steps, scores, *callbacks, **saving):
        saving |= {"monitor": lambda run: scores.get(run.step, 9), "mode": "min", **SYNC}
        saving |= {"every_steps": 1, "keep_last": 3}
        settings = {"steps": steps, "val_data": sentences(4), "val_every_steps": 1}
        directory = self.folder / machine
        return mirrored("loop", directory, self.bucket.url, *callbacks, saving=saving, **settings)


def test_a_disk_that_is_ahead_on_another_branch_sets_the_mirrors_aside(bucket, tmp_path):
    runs = Diverging(bucket, tmp_path, a_steps=8, b_steps=6)
    back = runs.launch("a", 9, {})
    (url,) = re.findall(r"stays at (\S+)", " ".join(warnings_of(back)))
    for source, owner, steps in ((bucket.url, back, [5, 9]), (url, runs.b, [4, 6])):
        sm.latest_checkpoint(new := tmp_path / f"new-{steps[0]}", mirror=source)
        assert steps_in(new) == steps
        for path in new.glob("checkpoint-*"):
            assert path.read_bytes() == (owner.run_dir / path.name).read_bytes()


def test_a_disk_that_is_behind_on_another_branch_sets_its_own_aside(bucket, tmp_path):
    runs = Diverging(bucket, tmp_path, a_steps=6, b_steps=7)
    sm.latest_checkpoint(runs.a.run_dir, mirror=bucket.url)
    assert steps_in(runs.a.run_dir) == [4, 7]
    (aside,) = runs.a.run_dir.glob("abandoned/*")
    assert steps_in(aside) == [4, 5, 6]
