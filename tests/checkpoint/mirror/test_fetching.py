"""`latest_checkpoint` with a mirror."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stepmeter as sm
import stepmeter.transformers
from stepmeter.checkpoint.mirror import fetch
from stepmeter.store.mirror.manifest import MirroredCheckpoint
from support.fsdp import trainer_arguments, whole_weights
from support.mirrors import mirrored, wipe
from support.processes import Child, on_ranks, wait_until
from support.resuming import At, job, record_of, steps_in, weights_in
from support.toy import Toy, same_weights, sentences
from support.trainers import Job, read_csv


@pytest.fixture
def finished(bucket, tmp_path):
    """The mirror has the checkpoints of steps 2, 4 and 6."""
    return mirrored("loop", tmp_path / "first", bucket.url, saving={"keep_last": None})


def damage(bucket, pattern):
    for path in bucket.folder.glob(f"objects/{pattern}"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def test_an_empty_mirror_is_a_fresh_start_and_an_unreachable_one_is_not(bucket, tmp_path):
    assert sm.latest_checkpoint(tmp_path / "run", mirror=bucket.url) is None
    job("loop", tmp_path, sm.Checkpoint()).run()
    bucket.is_down = True
    for folder in ("run", "empty"):
        with pytest.raises(sm.CheckpointError, match=r"Cannot use the mirror.*link is down"):
            sm.latest_checkpoint(tmp_path / folder, mirror=bucket.url)


def test_nothing_is_fetched_where_the_disk_is_ahead(finished, bucket):
    job(
        "loop",
        finished.directory,
        sm.Checkpoint(),
        epochs=3,
        resume=finished.run_dir / "checkpoint-6.ckpt",
    ).run()
    bucket.requests.clear()
    assert sm.latest_checkpoint(finished.run_dir, mirror=bucket.url).endswith("-9.ckpt")
    assert not any("objects" in path for _, path in bucket.requests)


@pytest.mark.parametrize("verbosity", ["default", "quiet"])
def test_a_resume_says_when_its_checkpoint_was_downloaded(
    verbosity, finished, bucket, tmp_path, capsys
):
    def output_of(epochs):
        mirrored("loop", tmp_path, bucket.url, epochs=epochs, options={"verbosity": verbosity})
        return "".join(capsys.readouterr())

    said = f"checkpoint-6.ckpt was downloaded from the mirror {bucket.url}"
    assert output_of(3).count(said) == (verbosity == "default")
    assert "was downloaded" not in output_of(4)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_download_shows_its_progress_on_a_terminal(
    is_terminal, finished, bucket, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(fetch, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert sm.latest_checkpoint(tmp_path / "empty", mirror=bucket.url)
    assert ("Downloading checkpoint-6.ckpt" in capsys.readouterr().err) == is_terminal


def test_a_machine_that_is_behind_catches_up(finished, bucket, tmp_path):
    later = mirrored("loop", tmp_path / "second", bucket.url, epochs=3)
    back = mirrored("loop", finished.directory, bucket.url, epochs=4)
    assert len(later.truth) == len(back.truth) == 3
    assert record_of(back.run_dir) == record_of(job("loop", tmp_path, epochs=4).run().run_dir)
    assert len(back.events("end")) == 3


def test_a_damaged_disk_is_mended_from_the_mirror(finished, bucket):
    for path in finished.run_dir.glob("checkpoint-*"):
        path.write_bytes(b"PK")
    with pytest.warns(UserWarning, match="Trying the mirror"):
        latest = sm.latest_checkpoint(finished.run_dir, mirror=bucket.url)
    assert torch.load(latest)["step"] == 6


def test_a_damaged_object_is_passed_over_and_never_means_a_restart(finished, bucket, tmp_path):
    damage(bucket, "*checkpoint-6.ckpt")
    with pytest.warns(UserWarning, match="checkpoint-6.ckpt does not match its checksum"):
        assert sm.latest_checkpoint(tmp_path / "a", mirror=bucket.url).endswith("-4.ckpt")
    assert steps_in(tmp_path / "a") == [4]
    damage(bucket, "*steps.csv")
    with pytest.raises(sm.CheckpointError, match=r"steps\.csv does not match.*as checkpoint-4"):
        sm.latest_checkpoint(tmp_path / "b", mirror=bucket.url)
    for path in bucket.folder.glob("objects/*checkpoint-[24].ckpt"):
        path.unlink()
    with pytest.raises(sm.CheckpointError, match=r"Every checkpoint.*is missing"):
        sm.latest_checkpoint(tmp_path / "b", mirror=bucket.url)
    assert steps_in(tmp_path / "b") == []


def test_a_damaged_best_checkpoint_does_not_stop_a_resume(bucket, tmp_path):
    saving = {"monitor": lambda run: run.step, "mode": "min"}
    mirrored("loop", tmp_path, bucket.url, saving=saving, val_data=sentences(4))
    damage(bucket, "*checkpoint-3.ckpt")
    with pytest.warns(UserWarning, match="Skipping"):
        sm.latest_checkpoint(tmp_path / "new", mirror=bucket.url)
    assert steps_in(tmp_path / "new") == [6]


def test_a_damaged_best_checkpoint_does_not_keep_the_next_best_out(bucket, tmp_path):
    saving = {"monitor": lambda run: run.step, "mode": "min", "keep_last": 1, "restore_best": True}
    settings = {"saving": saving, "val_data": sentences(4)}
    mirrored("loop", tmp_path / "a", bucket.url, **settings)
    damage(bucket, "*checkpoint-3.ckpt")
    with pytest.warns(UserWarning, match="Skipping"):
        second = mirrored("loop", tmp_path / "b", bucket.url, epochs=3, **settings)
    third = mirrored("loop", tmp_path / "c", bucket.url, epochs=4, **settings)
    assert same_weights(third.model, weights_in(second.run_dir / "checkpoint-6.ckpt"))


def test_checkpoints_without_a_manifest_mean_no_fresh_start_and_stay(finished, bucket, tmp_path):
    shutil.rmtree(bucket.folder / "manifests")
    before = bucket.contents()
    with pytest.raises(sm.CheckpointError, match="manifests/ is missing"):
        job("loop", tmp_path, sm.Checkpoint(mirror=bucket.url)).run()
    with pytest.raises(sm.CheckpointError, match="manifests/ is missing") as raised:
        sm.latest_checkpoint(tmp_path / "run", mirror=bucket.url)
    assert bucket.contents() == before

    source, name = re.search(r"download link://(\S+) .* as (\S+),", str(raised.value)).groups()
    shutil.copy(source, tmp_path / "run" / name)
    assert mirrored("loop", tmp_path, f"file://{tmp_path}/other", epochs=3).column("step")[-1] == 9


def test_half_a_manifest_leaves_the_one_before_it(finished, bucket, tmp_path):
    (whole,) = bucket.folder.glob("manifests/*")
    whole.with_stem(f"{int(whole.stem) + 1:012}").write_bytes(whole.read_bytes()[:99])
    assert len(mirrored("loop", tmp_path, bucket.url, epochs=3).truth) == 3
    (whole,) = bucket.folder.glob("manifests/*")
    whole.write_bytes(b"")
    with pytest.raises(sm.CheckpointError, match=r"manifest.*is damaged"):
        sm.latest_checkpoint(tmp_path / "new", mirror=bucket.url)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ('"checkpoint-6.ckpt":', '"checkpoint-6.ckpt/../../../../escaped":'),
        ('"checkpoint-6.ckpt"', '"../../../escaped"'),
        ('"steps.csv":', '"../../../escaped":'),
        ('"steps.csv":', '"train.py":'),
        ('checkpoint-6.ckpt","size"', 'x/../../../escaped","size"'),
        ('"format_version":1', '"format_version":2'),
        ('"best":1', '"best":"one"'),
    ],
)
def test_a_manifest_is_not_trusted(ours, theirs, finished, bucket, tmp_path):
    (manifest,) = bucket.folder.glob("manifests/*")
    assert ours in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(ours, theirs))
    with pytest.raises(sm.CheckpointError, match="mirror"):
        sm.latest_checkpoint(tmp_path / "a/b/run", mirror=bucket.url)
    assert {path.name for path in (tmp_path / "a").rglob("*") if path.is_file()} <= {
        ".stepmeter.lock"
    }


@given(st.lists(st.sampled_from(["checkpoint-1", "/", "\\", ".", "..", " ", "a", "\0", "~"])))
def test_a_path_that_a_manifest_may_hold_stays_in_its_checkpoint(pieces):
    path, part = (
        "".join(["checkpoint-1", *pieces]),
        {"key": "1-0123abcd-x", "size": 1, "sha256": ""},
    )
    try:
        fields = {"name": "checkpoint-1", "files": {path: part}, "signature": 0}
        msgspec.convert(fields, MirroredCheckpoint)
    except msgspec.ValidationError:
        return
    for spelling in (path, path.replace("\\", "/")):
        assert Path("/run-dir", spelling).resolve().is_relative_to("/run-dir/checkpoint-1")


def test_someone_elses_files_in_the_run_directory_stay(finished, bucket, tmp_path):
    (run_dir := tmp_path / "run").mkdir()
    (run_dir / "steps.csv").write_text("mine")
    assert len(mirrored("loop", tmp_path, bucket.url, epochs=3).truth) == 3
    assert (run_dir / "steps.csv").read_text() == "mine"
    assert len(sm.read_run(bucket.url).steps) == 9


def test_ranks_that_share_a_disk_download_once(finished, bucket, tmp_path):
    def main():
        bucket.requests.clear()
        latest = sm.latest_checkpoint(tmp_path / "run", mirror=bucket.url)
        return torch.load(latest)["step"], Counter(a for a, _ in bucket.requests)["get_file"]

    children = [Child(main) for _ in range(4)]
    assert sorted(child.result() for child in children) == [(6, 0), (6, 0), (6, 0), (6, 1)]


def test_nodes_need_no_shared_disk_even_when_rank_0_is_ahead(adapter, bucket, tmp_path):
    def launch(rank, folder, url, *callbacks, steps=6, **saving):
        # Lightning removes it at the end of a fit.
        os.environ["WORLD_SIZE"] = "2"
        directory, data = tmp_path / folder / str(rank), sentences(16)
        run = mirrored(adapter, directory, url, *callbacks, steps=steps, saving=saving, data=data)
        return len(run.truth), run.model.state_dict()

    def cut(run):
        wait_until(lambda: bucket.steps == [2])
        bucket.is_down = True

    def main(rank):
        whole = launch(rank, "whole", f"file://{tmp_path}/other")
        launch(
            rank,
            "nodes",
            bucket.url,
            At(3, cut),
            steps=4,
            mirror_wait_seconds=0,
            asynchronous=False,
        )
        bucket.is_down = False
        torch.distributed.barrier()
        assert rank or steps_in(tmp_path / "nodes/0/run") == [2, 4]
        warns = pytest.warns(UserWarning, match="checkpoint-4.*other nodes cannot read it")
        with contextlib.nullcontext() if rank else warns:
            return whole, launch(rank, "nodes", bucket.url)

    for (_, whole), (steps, resumed) in on_ranks(main):
        assert steps == 4
        assert same_weights(whole, resumed)
    assert record_of(tmp_path / "nodes/0/run") == record_of(tmp_path / "whole/0/run")


def test_sharded_nodes_need_no_shared_disk(adapter, bucket, tmp_path):
    def launch(rank, folder, url, steps=6):
        settings = {"model": Toy(keeps_truth=False), "data": sentences(16), "sharded": True}
        run = mirrored(adapter, tmp_path / folder / str(rank), url, steps=steps, **settings)
        return run.resume, whole_weights(run.model)

    def main(rank):
        _, whole = launch(rank, "whole", f"file://{tmp_path}/other")
        launch(rank, "nodes", bucket.url, steps=4)
        torch.distributed.barrier()
        shutil.rmtree(tmp_path / "nodes" / str(rank), ignore_errors=True)
        resume, resumed = launch(rank, "nodes", bucket.url)
        assert f"nodes/{rank}/run/checkpoint-4" in resume
        assert same_weights(whole, resumed)

    on_ranks(main)
    assert record_of(tmp_path / "nodes/0/run") == record_of(tmp_path / "whole/0/run")


def test_a_trainers_own_sharded_writer_without_a_shared_disk_is_refused(bucket, tmp_path):
    def main(rank):
        options = {"sharded": True, "trainer_options": trainer_arguments("FULL_STATE_DICT")}
        with pytest.raises(sm.CheckpointError, match="disk that the nodes share"):
            mirrored("transformers", tmp_path / str(rank), bucket.url, **options)

    on_ranks(main)


def test_an_opted_in_script_resumes_each_trainer_from_its_config(
    trainer, bucket, tmp_path, monkeypatch
):
    config = {"callbacks": [{"Checkpoint": {"every_steps": 2, "mirror": bucket.url}}]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    monkeypatch.setattr("stepmeter.launch.auto_resume._trainers", Counter())
    monkeypatch.setattr("stepmeter.launch.auto_resume._run_dirs", [])
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("STEPMETER", str(tmp_path / "config.yaml"))
    monkeypatch.setenv("STEPMETER_RUN_DIR", str(tmp_path / "run"))

    def script(stopped_at=None):
        def stop(model, loss):
            if model.step == stopped_at:
                signal.raise_signal(signal.SIGTERM)
            return loss

        stepmeter.transformers.opt_in.register()
        folds = [
            Job(trainer, tmp_path, model=m, monitored=False, data=sentences(16))
            for m in (Toy(), Toy(stop))
        ]
        return [len(fold.run().truth) for fold in folds]

    assert Child(script, 1).wait() == 143
    wipe(tmp_path)
    assert Child(script).result() == [0, 3]
    assert len(read_csv(tmp_path / "run/trainer-2/steps.csv")) == 4

    wipe(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--other"])
    with pytest.raises(AssertionError, match="another command"):
        Child(script).result()
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setenv("STEPMETER_RESUME", "0")
    assert Child(script).result() == [4, 4]
    (kept,) = bucket.folder.glob("abandoned/*")
    old = f"{bucket.url}/abandoned/{int(kept.stem)}"
    assert "checkpoint-4" in sm.latest_checkpoint(tmp_path / "old", mirror=old)
