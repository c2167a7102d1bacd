"""Bad URLs, missing drivers and credentials."""

import re
import sys
import traceback

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepmeter as sm
from stepmeter.store.mirror.url import shown, without_credentials
from support.mirrors import Link, mirrored
from support.processes import wait_until
from support.resuming import At, job


@pytest.mark.parametrize("url", ["", "bucket/run", "/mnt/run", "file:/run", "file://", 3, True])
def test_what_is_no_url_is_refused_at_once(url, tmp_path):
    with pytest.raises(ValueError, match="mirror must be a URL"):
        sm.Checkpoint(mirror=url)
    with pytest.raises(ValueError, match="mirror must be a URL"):
        sm.latest_checkpoint(tmp_path, mirror=url)


def test_a_wait_needs_a_mirror_and_a_duration():
    with pytest.raises(ValueError, match="needs a mirror"):
        sm.Checkpoint(mirror_wait_seconds=5)
    with pytest.raises(ValueError, match="mirror_wait_seconds must be"):
        sm.Checkpoint(mirror="memory://run", mirror_wait_seconds="soon")


def test_a_mirror_that_cannot_work_fails_before_step_1(adapter, tmp_path, monkeypatch):
    def read_only(action, path):
        if action == "pipe_file":
            raise PermissionError("Access Denied")

    monkeypatch.setattr(Link, "before", read_only)
    fsspec.register_implementation("absent", "no_such.Driver", True, "Install no_such")
    causes = {
        "unknown://run": "Protocol not known",
        "absent://run": "Install no_such",
        f"link://{tmp_path}/bucket": "Access Denied",
    }
    for url, cause in causes.items():
        run = job(adapter, tmp_path, sm.Checkpoint(mirror=url))
        with pytest.raises(sm.CheckpointError, match=cause):
            run.run()
        assert not run.truth


def test_a_server_that_never_answers_is_an_error(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.store.mirror.remote.ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(Link, "before", lambda *_: bucket.open.wait(60))
    bucket.open.clear()
    with pytest.raises(sm.CheckpointError, match="no answer within"):
        sm.latest_checkpoint(tmp_path, mirror=bucket.url)


def test_a_credential_in_the_url_reaches_no_file_or_message(
    adapter, bucket, tmp_path, monkeypatch, capfd
):
    secrets = "pa55/W0rd-of-mine", "Zk3-signed-91xq"
    url = f"link://me:{secrets[0]}@{bucket.folder}?grant={secrets[1]}"
    monkeypatch.setattr(Link, "_strip_protocol", staticmethod(lambda p: re.sub(r".*@|\?.*", "", p)))
    monkeypatch.setattr(sys, "argv", ["train.py", "--to", url])
    failures = []

    def quote(action, path):
        if bucket.is_down:
            failures.append(path)
            raise OSError(f"no bucket {secrets[0].split('/')[1]} in {url}, {secrets[1]}")

    def mend(run):
        wait_until(lambda: len(failures) > 3)
        bucket.is_down = False

    monkeypatch.setattr(Link, "before", quote)
    cut = At(1, lambda run: setattr(bucket, "is_down", True))
    saving = {"asynchronous": False}
    run = mirrored(adapter, tmp_path, url, cut, At(4, mend), options={}, saving=saving)
    bucket.is_down = True
    with pytest.raises(sm.CheckpointError) as raised:
        sm.latest_checkpoint(tmp_path, mirror=url)

    texts = [*capfd.readouterr(), *traceback.format_exception(raised.value)]
    assert "no bucket <hidden>" in texts[1]
    assert run.events("mirror")[0]["url"] == bucket.url
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for content in (*files, *map(str.encode, texts)):
        assert b"W0rd-of-mine" not in content
        assert secrets[1].encode() not in content


@given(st.text("XYZ/:@?&=+%", min_size=1).filter(lambda text: set(text) & set("XYZ")))
def test_no_password_is_shown(password):
    url = f"sftp://me:{password}@host/run"
    assert shown(url) == "sftp://host/run"
    assert not set(without_credentials(f"cannot open {url}", url)) & set("XYZ")


@pytest.mark.parametrize("url", ["file://me:Zk3-91xq@backup/run", "file://backup?grant=Zk3-91xq"])
def test_a_credential_that_the_driver_would_take_for_a_name_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sm.CheckpointError, match="takes no password or query") as raised:
        mirrored("loop", tmp_path, url)
    assert "Zk3" not in str(raised.value)
    assert not list(tmp_path.rglob("*Zk3*"))
