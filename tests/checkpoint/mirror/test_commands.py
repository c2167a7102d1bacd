"""The commands on a mirror's URL."""

import json
import threading

import pytest
from typer.testing import CliRunner

from stepmeter.cli import app
from support.mirrors import mirrored
from support.processes import Child, wait_until
from support.resuming import At


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.output


def test_they_read_a_url_as_they_read_the_directory_and_fetch_no_checkpoint(
    bucket, tmp_path, monkeypatch
):
    urls = [f"{bucket.url}/{name}" for name in ("a", "b")]
    a, b = (mirrored("loop", tmp_path / url[-1], url, epochs=6).run_dir for url in urls)
    monkeypatch.chdir(tmp_path)
    bucket.requests.clear()

    assert command("summary", urls[0], "--json") == command("summary", a, "--json")
    # A long path is wrapped.
    remote, local = ("".join(command("watch", each).split()) for each in (urls[0], a))
    assert remote == local.replace(str(a), urls[0])
    remote, local = (json.loads(command("compare", *each, "--json")) for each in (urls, (a, b)))
    assert remote == local | {"runs": [[url] for url in urls]}
    assert command("report", urls[0]) == "Wrote stepmeter-report.html\n"
    command("report", bucket.url, "-o", "both.html")
    page = (tmp_path / "both.html").read_text()
    assert page.count("Run finished after 18 steps") >= 2
    assert "stepmeter-mirror-" not in page
    remote, local = (json.loads(command("list", each, "--json")) for each in (bucket.url, tmp_path))
    assert remote == [row | {"run": url} for row, url in zip(local, urls, strict=True)]
    command("export", urls[0], "--to", "parquet")
    assert list(tmp_path.glob("export/**/steps.parquet"))

    assert {action for action, _ in bucket.requests} == {"ls", "cat_file"}
    assert not any("checkpoint-" in path for _, path in bucket.requests)


def test_a_url_without_a_run_or_an_answer_is_one_line(bucket):
    assert "is not a run's mirror" in command("summary", bucket.url, status=2)
    assert "own directory" in command("control", bucket.url, "save", status=2)
    bucket.is_down = True
    for name in ("summary", "watch", "report"):
        assert command(name, bucket.url, status=2).count("\n") == 1


@pytest.mark.parametrize("is_killed", [False, True])
def test_watch_waits_for_a_run_and_follows_it_to_its_end(is_killed, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.store.mirror.copies._REFRESH_SECONDS", 0)
    monkeypatch.setattr("stepmeter.cli.watch.view._POLL_SECONDS", 0.01)
    monkeypatch.setattr("stepmeter.checkpoint.mirror.uploader.HEARTBEAT_SECONDS", 0.05)
    gates = [At(n, lambda run, n=n: wait_until((tmp_path / str(n)).exists)) for n in (1, 3)]
    child = Child(lambda: mirrored("loop", tmp_path, bucket.url, *gates))

    def let_it_run():
        wait_until(lambda: bucket.requests)
        (tmp_path / "1").touch()
        wait_until(lambda: any("events.jsonl" in path for _, path in bucket.requests.copy()))
        if is_killed:
            wait_until(lambda: bucket.steps)
            child.kill()
            monkeypatch.setattr("stepmeter.store.mirror.manifest.SILENT_SECONDS", 0.1)
        (tmp_path / "3").touch()

    (thread := threading.Thread(target=let_it_run)).start()
    try:
        output = command("watch", bucket.url, status=3 if is_killed else 0)
    finally:
        thread.join()
        child.kill()
    assert "waiting for a run to begin" in output
    assert ("has uploaded nothing for" if is_killed else "finished after step 6") in output
