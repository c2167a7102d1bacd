"""Against a real S3 server on loopback."""

import os
import uuid

import pytest

import stepmeter as sm
from stepmeter.store.mirror.manifest import Manifest
from stepmeter.store.mirror.remote import Remote
from support import s3
from support.mirrors import mirrored, wipe
from support.resuming import At, job, record_of, warnings_of
from support.toy import same_weights

s3fs = pytest.importorskip("s3fs")
moto_settings = pytest.importorskip("moto.settings")


@pytest.fixture(scope="module")
def server():
    server = s3.Moto()
    yield server
    server.stop()


@pytest.fixture(autouse=True)
def url(server, monkeypatch):
    s3.use_only(server.port)
    # The driver's own retries would only make a failure slow.
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    # A sweep may name a run so, and to fsspec it looks like a pattern.
    return f"s3://bucket/{uuid.uuid4().hex}/layers=[2,4]"


@pytest.mark.parametrize("adapter", ["loop", "transformers"], ids=["file", "folder"])
def test_a_paused_run_goes_on_from_the_bucket_on_an_empty_disk(adapter, url, tmp_path):
    whole, saving = job(adapter, tmp_path / "whole").run(), {"keep_last": 1}
    with pytest.raises(SystemExit, match="75"):
        mirrored(adapter, tmp_path, url, At(3, lambda run: run.request_pause()), saving=saving)
    wipe(tmp_path)
    resumed = mirrored(adapter, tmp_path, url, saving=saving)
    assert len(resumed.truth) == 3
    assert same_weights(resumed.model, whole.model)
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    assert sm.read_run(url).summary["status"] == "finished"

    bucket = s3fs.S3FileSystem(skip_instance_cache=True)
    objects = {key: bucket.cat_file(key) for key in bucket.find(url)}
    assert {key.split("checkpoint-")[1][0] for key in objects if "checkpoint-" in key} == {"6"}
    local = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(s3.SECRET.encode() in content for content in (*objects.values(), *local))


def test_the_server_lets_only_one_writer_have_a_manifests_number(url):
    first, second = Remote(url), Remote(url)
    first.commit(Manifest(number=1, run="first"))
    with pytest.raises(sm.CheckpointError):
        second.commit(Manifest(number=1, run="second"))
    assert second.newest().run == "first"


def test_training_outlasts_a_stopped_server_but_no_launch_begins_then(server, url, tmp_path):
    def look_and_start(run):
        try:
            with pytest.raises(sm.CheckpointError, match="Cannot use the mirror"):
                sm.latest_checkpoint(tmp_path / "new", mirror=url)
        finally:
            server.start()

    run = mirrored("loop", tmp_path, url, At(1, lambda run: server.stop()), At(6, look_and_start))
    assert not any("gave up" in text for text in warnings_of(run))
    assert sm.latest_checkpoint(tmp_path / "new", mirror=url).endswith("checkpoint-6.ckpt")


@pytest.mark.parametrize("fault", ["bucket", "no credentials", "wrong credentials", "login"])
def test_a_bad_bucket_or_credential_fails_before_step_1(fault, url, tmp_path, monkeypatch):
    cause = "bucket"
    if fault == "bucket":
        url = "s3://no-such-bucket/run"
    elif fault == "login":
        url = f"s3://dummy-access-id:{s3.SECRET}@bucket/run"
        cause = "takes no password"
    elif fault == "no credentials":
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        cause = "credentials"
    else:
        monkeypatch.setattr(moto_settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)
        cause = "Access Key"
    run = job("loop", tmp_path, sm.Checkpoint(mirror=url))
    for start in (lambda: sm.latest_checkpoint(tmp_path / "run", mirror=url), run.run):
        with pytest.raises(sm.CheckpointError, match=rf"Cannot use the mirror .* \(.*{cause}") as e:
            start()
        assert "dummy-Secret" not in str(e.value)
    assert not run.truth
