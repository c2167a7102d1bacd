"""What reaches a mirror, when, and what stays there."""

import errno
import os
import pickle
import signal
import threading
from pathlib import Path

import pytest
import torch

import stepmeter as sm
from stepmeter.checkpoint.mirror import uploader
from stepmeter.store.mirror import logs
from stepmeter.store.mirror.manifest import Manifest
from stepmeter.store.mirror.remote import Remote
from support.mirrors import Link, mirrored, wipe
from support.processes import Child, on_ranks, wait_until
from support.resuming import At, job, record_of, steps_in, warnings_of
from support.toy import same_weights, sentences
from support.trainers import read_csv

SYNC = {"asynchronous": False}


def uploaded(bucket, step):
    """Holds training after `step` until the mirror has it."""
    return At(step + 1, lambda run: wait_until(lambda: step in bucket.steps))


def pause_at(step):
    return At(step, lambda run: run.request_pause("a test"))


def kill(run):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_goes_on_from_the_mirror_on_an_empty_disk(adapter, bucket, tmp_path):
    whole = job(adapter, tmp_path / "whole", sm.Checkpoint(every_steps=2)).run()
    callbacks = uploaded(bucket, 4), At(6, kill)
    child = Child(lambda: mirrored(adapter, tmp_path, bucket.url, *callbacks, saving=SYNC))
    assert child.wait() == -signal.SIGKILL
    wipe(tmp_path)

    resumed = mirrored(adapter, tmp_path, bucket.url)
    assert len(resumed.truth) == 2
    assert same_weights(resumed.model, whole.model)
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    assert resumed.events("mirror")[-1]["step"] == 6
    assert not any("may differ" in text for text in warnings_of(resumed))
    assert bucket.steps == bucket.stored_steps == [4, 6]
    assert not list(resumed.run_dir.glob(".checkpoint-*"))

    wipe(tmp_path)
    finished = mirrored(adapter, tmp_path, bucket.url)
    assert not finished.truth
    assert same_weights(finished.model, whole.model)
    assert [event["cause"] for event in finished.events("end")] == ["finished"] * 2


def test_last_and_true_look_in_the_mirror(trainer, bucket, tmp_path):
    with pytest.raises(SystemExit, match="75"):
        mirrored(trainer, tmp_path, bucket.url, pause_at(3))
    wipe(tmp_path)
    resume = "last" if trainer == "lightning" else True
    resumed = job(trainer, tmp_path, sm.Checkpoint(mirror=bucket.url), resume=resume).run()
    assert len(resumed.truth) == 3


def test_every_manifest_names_only_objects_that_are_whole(bucket, tmp_path, monkeypatch):
    remote, checked = Remote(f"file://{bucket.folder}"), []

    def check(action, path):
        """As if the process were killed ahead of this request."""
        if action != "put_file":
            manifest = remote.newest()
            groups = [*manifest.logs.values(), *(c.files.values() for c in manifest.checkpoints)]
            try:
                checked.append([len(remote.get_bytes(part)) for parts in groups for part in parts])
            except OSError as error:
                checked.append(error)

    monkeypatch.setattr(Link, "before", check)
    waits = [uploaded(bucket, step) for step in (2, 4)]
    mirrored("transformers", tmp_path, bucket.url, *waits, saving={"keep_last": 1, **SYNC})
    assert not [each for each in checked if isinstance(each, OSError)]
    assert max(map(len, checked)) > 5
    assert bucket.stored_steps == [6]


def test_a_slow_link_skips_to_the_newest_while_retention_deletes_under_it(
    adapter, bucket, tmp_path
):
    def release(run):
        assert steps_in(run.dir) == [5]
        bucket.open.set()
        wait_until(lambda: 5 in bucket.steps)

    bucket.open.clear()
    callbacks = At(2, lambda run: bucket.is_held.wait(60)), At(6, release)
    saving = {"every_steps": 1, "keep_last": 1, **SYNC}
    run = mirrored(adapter, tmp_path, bucket.url, *callbacks, saving=saving)
    assert [event["step"] for event in run.events("mirror")] == [1, 5, 6]
    assert warnings_of(run) == []
    assert bucket.stored_steps == [6]


def test_best_and_milestones_outlast_a_slow_link_and_new_machines(adapter, bucket, tmp_path):
    scores = {1: 5, 2: 1, 3: 4}
    saving = {"every_steps": 1, "keep_last": 1, "keep_every_steps": 3, "restore_best": True}
    saving |= {"monitor": lambda run: scores.get(run.step, 9), "mode": "min"}
    settings = {"val_data": sentences(4), "val_every_steps": 1, "epochs": 3, "saving": saving}
    whole = mirrored(adapter, tmp_path / "whole", f"file://{tmp_path}/other", **settings)

    bucket.open.clear()
    callbacks = At(5, lambda run: bucket.open.set()), pause_at(5)
    with pytest.raises(SystemExit):
        mirrored(adapter, tmp_path, bucket.url, *callbacks, **settings)
    assert bucket.stored_steps == [2, 3, 5]
    wipe(tmp_path)
    resumed = mirrored(adapter, tmp_path, bucket.url, **settings)
    assert steps_in(resumed.run_dir) == [2, 6, 9]
    assert bucket.steps == bucket.stored_steps == steps_in(whole.run_dir) == [2, 3, 6, 9]
    assert same_weights(resumed.model, whole.model)


def test_other_retention_settings_delete_nothing_that_only_the_mirror_has(bucket, tmp_path):
    with pytest.raises(SystemExit):
        mirrored("loop", tmp_path, bucket.url, pause_at(3), saving={"keep_every_steps": 1})
    wipe(tmp_path)
    mirrored("loop", tmp_path, bucket.url, saving={"keep_last": 1})
    assert bucket.stored_steps == [1, 2, 3, 6]


def test_an_outage_warns_once_and_is_made_up_for(bucket, tmp_path):
    def cut(run):
        bucket.requests.clear()
        bucket.is_down = True

    def mend(run):
        wait_until(lambda: len(bucket.requests) > 4)
        bucket.is_down = False

    run = mirrored("loop", tmp_path, bucket.url, At(1, cut), At(6, mend), saving=SYNC)
    (warning,) = warnings_of(run)
    assert "the link is down" in warning
    assert "will be retried" in warning
    assert any("takes uploads again" in event["text"] for event in run.events("message"))
    assert bucket.steps[-1] == 6


def test_a_manifest_whose_answer_is_lost_is_not_taken_for_another_writers(
    bucket, tmp_path, monkeypatch
):
    commit = Remote.commit
    lost = []

    def lose_answers(self, manifest):
        commit(self, manifest)
        if manifest.checkpoints and not lost:
            lost.append(manifest)
            raise TimeoutError

    monkeypatch.setattr(Remote, "commit", lose_answers)
    run = mirrored("loop", tmp_path, bucket.url)
    assert lost
    assert warnings_of(run) == []
    assert bucket.steps[-1] == 6


def test_the_last_wait_shows_progress_and_ends_and_the_same_command_completes_it(
    bucket, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("stepmeter.checkpoint.mirror.callback._FIRST_PROGRESS_SECONDS", 0)
    monkeypatch.setattr("stepmeter.checkpoint.mirror.callback._PROGRESS_SECONDS", 0)
    bucket.open.clear()
    held = At(4, lambda run: bucket.is_held.wait(60))
    saving = {"mirror_wait_seconds": "1s", **SYNC}
    run = mirrored("loop", tmp_path, bucket.url, held, saving=saving, options={})
    assert f"uploading to {bucket.url}: 0 B of " in capsys.readouterr().out
    assert "gave up waiting" in warnings_of(run)[0]
    assert run.events()[-1]["cause"] == "finished"
    assert bucket.steps == []

    bucket.open.set()
    assert not mirrored("loop", tmp_path, bucket.url).truth
    assert bucket.steps == [6]


def test_the_handler_before_ours_runs_only_once_the_mirror_has_the_checkpoint(
    adapter, bucket, tmp_path
):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(bucket.steps[-1]))
        bucket.open.clear()

        def terminate(run):
            signal.raise_signal(signal.SIGTERM)
            threading.Timer(0.3, bucket.open.set).start()

        mirrored(adapter, tmp_path, bucket.url, At(3, terminate))

    assert Child(main).wait() == 3


def test_a_signal_on_any_rank_ends_all_in_time_although_the_upload_hangs(
    bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr("stepmeter.checkpoint.mirror.callback.SIGTERM_SECONDS", 0.5)
    bucket.open.clear()

    def main(rank):
        terminate = At(2, lambda run: rank and signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit) as leaving:
            mirrored("loop", tmp_path, bucket.url, terminate, epochs=9)
        return leaving.value.code

    assert on_ranks(main, seconds=50) == [143, 143]
    assert "gave up waiting" in (tmp_path / "run/events.jsonl").read_text()


def test_no_rank_pauses_before_the_upload_is_done(bucket, tmp_path):
    def main(rank):
        bucket.open.clear()
        release = At(2, lambda run: threading.Timer(0.5, bucket.open.set).start())
        with pytest.raises(SystemExit, match="75"):
            mirrored("loop", tmp_path, bucket.url, pause_at(2), release, epochs=9)
        return bucket.steps[-1]

    assert on_ranks(main) == [steps_in(tmp_path / "run")[-1]] * 2


def test_a_failed_run_uploads_its_last_checkpoint_and_its_end(bucket, tmp_path):
    with pytest.raises(ZeroDivisionError):
        mirrored("loop", tmp_path, bucket.url, At(5, lambda run: 1 / 0))
    assert bucket.steps[-1] == 4
    assert sm.read_run(bucket.url).events[-1]["cause"] == "failed"


def test_weights_that_the_trainers_last_hook_changed_come_back(bucket, tmp_path):
    from lightning.pytorch import Callback

    class Halve(Callback):
        def on_fit_end(self, trainer, module):
            for parameter in module.parameters() if module.model.truth else ():
                parameter.data /= 2

    first = mirrored("lightning", tmp_path, bucket.url, trainer_callbacks=[Halve()])
    wipe(tmp_path)
    again = mirrored("lightning", tmp_path, bucket.url, trainer_callbacks=[Halve()])
    assert same_weights(first.model, again.model)


def test_files_of_the_users_own_are_neither_uploaded_nor_deleted(bucket, tmp_path):
    (theirs := bucket.folder / "objects/notes.txt").parent.mkdir(parents=True)
    theirs.write_text("mine")

    def add_files(run):
        for path in (run.dir / "data.txt", run.dir / "checkpoint-2/data.txt"):
            path.write_text("private words")

    saving = {"keep_last": None, **SYNC}
    mirrored("transformers", tmp_path, bucket.url, At(3, add_files), saving=saving)
    assert bucket.steps == [2, 4, 6]
    assert theirs.read_text() == "mine"
    assert not any(b"private words" in content for content in bucket.contents().values())


def test_a_log_travels_in_new_parts_and_its_manifest_stays_small(tmp_path):
    remote, log = Remote(f"memory://{tmp_path}"), tmp_path / ".stepmeter.steps.csv"
    manifest, sent = remote.newest(), set()
    for count in range(400):
        with log.open("ab") as file:
            file.write(b"%09d\n" % count)
        parts = logs.upload_logs(remote, manifest, tmp_path, {p.top for p in sent}, False)
        manifest = type(manifest)(logs=parts)
        sent.update(parts["steps.csv"])
        assert len(parts["steps.csv"]) <= logs.MOST_SMALL_PARTS + 1
    assert b"".join(map(remote.get_bytes, parts["steps.csv"])) == log.read_bytes()
    assert sum(part.size for part in sent) < 6 * log.stat().st_size

    log.write_bytes(log.read_bytes()[:3000] + b"x" * 1000)
    parts = logs.upload_logs(remote, manifest, tmp_path, {p.top for p in sent}, True)
    assert b"".join(map(remote.get_bytes, parts["steps.csv"])) == log.read_bytes()


def test_objects_that_vanish_from_the_mirror_are_uploaded_again(bucket, tmp_path):
    mirrored("loop", tmp_path, bucket.url)
    for path in bucket.folder.glob("objects/*"):
        path.unlink()
    mirrored("loop", tmp_path, bucket.url)
    wipe(tmp_path)
    assert torch.load(sm.latest_checkpoint(tmp_path / "run", mirror=bucket.url))["step"] == 6
    assert len(read_csv(tmp_path / "run/steps.csv")) == 6


def test_it_pickles_after_a_run_and_leaves_no_thread(bucket, tmp_path):
    saving = sm.Checkpoint(mirror=bucket.url)
    job("loop", tmp_path, saving).run()
    assert pickle.loads(pickle.dumps(saving)).mirror == saving.mirror
    wait_until(lambda: not any("stepmeter-mirror" in t.name for t in threading.enumerate()))


def test_a_checkpoint_that_is_up_counts_although_the_last_wait_gave_it_up(
    bucket, tmp_path, monkeypatch
):
    """There is time for one upload but not for two, with a driver that cannot be interrupted."""
    put_file, first_goes, second_goes = Remote.put_file, threading.Event(), threading.Event()

    def in_one_request(self, key, path, on_bytes):
        started.append(key)
        bucket.is_held.set()
        assert (first_goes if "checkpoint-2" in key else second_goes).wait(60)
        return put_file(self, key, path, lambda sent: None)

    def release(transfer):
        transfer.is_cancelled = True
        first_goes.set()
        return False

    def watch():
        try:
            wait_until(lambda: any("checkpoint-6" in key for key in started))
            seen.extend(bucket.steps)
        finally:
            second_goes.set()

    started, seen = [], []
    monkeypatch.setattr(Remote, "put_file", in_one_request)
    monkeypatch.setattr(uploader.Transfer, "is_past_half", property(release))
    (watcher := threading.Thread(target=watch)).start()
    mirrored("loop", tmp_path, bucket.url, At(3, lambda run: bucket.is_held.wait(60)), saving=SYNC)
    watcher.join()
    assert seen == [2]


def test_a_full_mirror_is_retried_ever_more_slowly_and_keeps_no_remains(
    bucket, tmp_path, monkeypatch
):
    waits, remains = [], []

    class Wake(threading.Event):
        def wait(self, seconds):
            waits.append(seconds)
            return super().wait(seconds)

    def fill_up(action, path):
        if action == "put_file" and len(remains) < 4:
            remains.append(bucket.stored_steps)
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Link, "before", fill_up)
    saving = sm.Checkpoint(every_steps=2, mirror=bucket.url, **SYNC)
    listen = At(1, lambda run: setattr(saving._saver._mirroring._uploader, "_wake", Wake()))
    run = job("loop", tmp_path, saving, listen, uploaded(bucket, 2)).run()
    assert remains == [[]] * 4
    assert [seconds for seconds in waits if 0 < seconds < 1][:4] == [0.01, 0.02, 0.04, 0.08]
    assert "No space left" in warnings_of(run)[0]


def test_a_mounted_disk_tells_of_progress_and_is_synced_before_anything_is_deleted(
    tmp_path, monkeypatch
):
    remote, sent, synced = Remote(f"file://{tmp_path}/bucket"), [], []
    remote.commit(Manifest(number=1))
    older = tmp_path / "bucket/manifests/000000000001.json"
    monkeypatch.setattr(os, "fsync", lambda file: older.exists() and synced.append(os.fstat(file)))
    (tmp_path / "weights").write_bytes(bytes(9_000_000))
    remote.put_file("1-0123abcd-checkpoint-2/weights", tmp_path / "weights", sent.append)
    remote.commit(Manifest(number=2))
    assert any(0 < count < 9_000_000 for count in sent)
    for path in (tmp_path / "bucket").rglob("*"):
        assert any(os.path.samestat(path.stat(), each) for each in synced), path
