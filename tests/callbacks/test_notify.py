"""Messages reach a real server, cost training nothing, and never give their URL away."""

import math
import os
import pickle
import queue
import re
import sys
import threading

import pytest
import torch

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from stepmeter.callbacks.notify import callback, one_sender, outbox
from stepmeter.callbacks.notify.outbox import Message, Outbox
from stepmeter.store import secrets
from support.endpoint import SECRET, Endpoint
from support.hangs import events_in
from support.processes import on_ranks, wait_until
from support.resuming import At, job
from support.toy import Toy, same_weights, sentences
from support.trainers import train


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setattr(callback, "LAST_WAIT_SECONDS", 60)
    monkeypatch.setattr(secrets, "_declared", set())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Endpoint() as endpoint:
        yield endpoint


def loss_at(step, factor):
    return Toy(lambda model, loss: loss * factor if model.step == step else loss)


def crash(run):
    raise ValueError("a private sample")


def test_the_end_is_sent_with_the_name_and_the_summary(adapter, endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    run = train(adapter, tmp_path, sm.Notify(endpoint.url))
    [message] = endpoint.messages
    assert message["title"] == f"{tmp_path.name}/run finished after 5 steps"
    assert message["type"] == "success"
    assert f"last {run.truth[-1].loss:.4f}" in message["message"]
    assert message["message"].endswith(f"{run.run_dir} · SLURM job 4711")
    assert endpoint.paths == [f"/{SECRET}"]


def test_a_failure_is_sent_with_its_place_but_not_its_text(adapter, endpoint, tmp_path):
    with pytest.raises(ValueError, match="private sample"):
        train(adapter, tmp_path, sm.Notify(endpoint.url, name="gpt"), At(2, crash))
    [message] = endpoint.messages
    assert (message["title"], message["type"]) == ("gpt failed after 1 step", "failure")
    assert "ValueError at test_notify.py" in message["message"]
    assert "private sample" not in message["message"]


def test_a_failure_inside_torch_also_names_the_users_line(adapter, endpoint, tmp_path):
    def wrong_shape(run):
        torch.nn.Linear(2, 2)(torch.ones(3))

    with pytest.raises(RuntimeError):
        train(adapter, tmp_path, sm.Notify(endpoint.url), At(2, wrong_shape))
    place = f", called from test_notify.py:{wrong_shape.__code__.co_firstlineno + 1} "
    message = " ".join(endpoint.messages[0]["message"].split())
    assert "RuntimeError at linear.py:" in message
    assert place in message


@pytest.mark.parametrize("fails", ["_restore_best", "on_checkpoint"])
def test_a_run_whose_last_save_or_restore_fails_has_not_finished(
    fails, endpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sm.Checkpoint, fails, lambda self, _: crash(self.run))
    saving = sm.Checkpoint(monitor="val_loss", restore_best=True)
    callbacks = sm.Notify(endpoint.url, name="gpt"), saving
    with pytest.raises(ValueError, match="private sample"):
        train("loop", tmp_path, *callbacks, val_data=sentences(4))
    assert endpoint.titles == ["gpt failed after 5 steps"]
    assert re.findall(r"Run (\w+) after", capsys.readouterr().out) == ["failed"]
    assert events_in(tmp_path / "run", "end")[0]["cause"] == "failed"
    assert read_summary(tmp_path / "run")["ended"]["cause"] == "failed"


def test_a_pause_is_sent_with_its_reason(adapter, endpoint, tmp_path):
    pause = At(2, lambda run: run.request_pause("time is up"))
    with pytest.raises(SystemExit, match="75"):
        train(adapter, tmp_path, sm.Notify(endpoint.url, name="gpt"), sm.Checkpoint(), pause)
    assert endpoint.titles == ["gpt paused after 2 steps"]
    assert "time is up" in endpoint.messages[0]["message"]


def test_a_nan_is_sent_while_the_run_goes_on(adapter, endpoint, tmp_path):
    notify = sm.Notify(endpoint.url, on="nan", name="gpt")
    arrived = At(4, lambda run: run.flush() or wait_until(lambda: endpoint.messages))
    train(adapter, tmp_path, notify, arrived, model=loss_at(2, math.nan))
    assert endpoint.titles == ["gpt has a NaN at step 2"]


def test_a_burst_of_spikes_is_sent_once_with_its_values(endpoint, tmp_path):
    notify = sm.Notify(endpoint.url, on=["spike"], name="gpt")
    model = Toy(lambda model, loss: loss * 50 if model.step >= 50 else loss)
    run = train("loop", tmp_path, notify, model=model, data=sentences(220))
    assert endpoint.titles == ["gpt has a spike at step 50"]
    spike, *repeats = run.events("spike")
    assert repeats[-1]["step"] == 55
    assert f"{spike['name']} rose to {spike['value']:.4f}" in endpoint.messages[-1]["message"]


def test_training_is_bit_identical_with_messages_on_their_way(endpoint, tmp_path):
    def hang(run):
        run.event("hang", text="rank 0 is at data.py:62")
        wait_until(lambda: endpoint.messages)

    notify = sm.Notify(endpoint.url, on="hang", heartbeat=endpoint.url)
    told = job("loop", tmp_path / "a", notify, At(2, hang)).run()
    assert same_weights(told.model, job("loop", tmp_path / "b").run().model)
    assert endpoint.messages[0]["message"].startswith("rank 0 is at data.py:62\n")


def test_a_server_that_never_answers_holds_up_no_step(endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(callback, "LAST_WAIT_SECONDS", 0)
    endpoint.answering.clear()
    notify = sm.Notify(endpoint.url, heartbeat=endpoint.url)
    asked = At(3, lambda run: run.flush() or wait_until(lambda: len(endpoint.paths) >= 2))
    run = train("loop", tmp_path, notify, asked, model=loss_at(1, math.nan))
    assert (len(run.rows), endpoint.messages) == (5, [])
    assert "could not deliver a message" in run.events("warning")[-1]["text"]


def test_ctrl_c_during_the_last_message_still_ends_the_run(endpoint, tmp_path, monkeypatch):
    def wait(self, seconds):
        joined(self, seconds)
        raise KeyboardInterrupt

    joined = Outbox.wait
    monkeypatch.setattr(Outbox, "wait", wait)
    with pytest.raises(KeyboardInterrupt):
        train("loop", tmp_path, sm.Notify(endpoint.url), watchdog := sm.Watchdog())
    assert (len(events_in(tmp_path / "run", "end")), watchdog._watcher) == (1, None)


def test_a_failing_server_does_not_keep_another_from_its_message(endpoint, tmp_path):
    with Endpoint(failures=math.inf) as broken:
        run = train("loop", tmp_path, sm.Notify([broken.url, endpoint.url]))
    assert (len(endpoint.messages), len(broken.paths)) == (1, 2)
    assert "a message to URL 1" in run.events("warning")[-1]["text"]


def test_the_heartbeat_stops_in_a_hang_and_at_the_end(endpoint, tmp_path):
    def hang(run):
        wait_until(lambda: len(endpoint.pings) > 2)
        run.event("hang", text="stuck")
        before = len(endpoint.pings)
        threading.Event().wait(0.1)
        assert len(endpoint.pings) <= before + 1
        run.event("hang_recovered", seconds=1.0)
        wait_until(lambda: len(endpoint.pings) > before + 2)

    train("loop", tmp_path, sm.Notify(heartbeat=endpoint.url, heartbeat_seconds=0.005), At(2, hang))
    wait_until(lambda: "stepmeter-heartbeat" not in {t.name for t in threading.enumerate()})
    assert (set(endpoint.pings), endpoint.messages) == ({f"/{SECRET}"}, [])


@pytest.mark.parametrize("option", ["url", "heartbeat"])
def test_the_url_is_in_no_file_and_no_output(option, endpoint, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["train.py", "--tell", endpoint.url])
    endpoint.failures = math.inf
    # As in a spawned rank, which has run no constructor.
    pickled = pickle.dumps(sm.Notify(**{option: endpoint.url}))
    secrets._declared.clear()
    run = train("transformers", tmp_path, pickle.loads(pickled), sm.Checkpoint())
    assert run.events("start")[0]["command"] == ["train.py", "--tell", "<hidden>"]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "entry", ["Notify", "Notify: {url: $HOOK, on: end}", 'Notify: {url: ["${HOOK}"], on: [end]}']
)
def test_a_config_takes_the_url_from_the_environment(entry, endpoint, tmp_path):
    os.environ["HOOK" if "HOOK" in entry else "STEPMETER_NOTIFY_URL"] = f"{endpoint.url}?a=b,c\r\n"
    (config := tmp_path / "monitor.yaml").write_text(f"callbacks:\n  - {entry}\n")
    train("loop", tmp_path, options={"config": config})
    assert endpoint.paths == [f"/{SECRET}?a=b%2Cc"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, r"set \$STEPMETER_NOTIFY_URL"),
        ({"url": "$UNSET"}, r"set \$UNSET"),
        ({"url": f"slak://{SECRET}"}, "not a URL that apprise supports"),
        ({"url": f"http://127.0.0.1:x/{SECRET}"}, "not a URL that apprise supports"),
        ({"url": ""}, "not a URL that apprise supports"),
        ({"url": []}, "needs a url or a heartbeat"),
        ({"url": 5}, "must be a URL"),
        ({"heartbeat": f"file:///{SECRET}"}, "heartbeat must be an http"),
        ({"url": "json://127.0.0.1", "on": "crash"}, "on must name one or more of end, failure"),
        ({"url": "json://127.0.0.1", "on": []}, "on must name"),
        ({"heartbeat": "http://127.0.0.1", "heartbeat_seconds": 0}, "heartbeat_seconds"),
    ],
)
@pytest.mark.usefixtures("endpoint")
def test_bad_input_is_refused_without_showing_the_url(options, words, caplog):
    with pytest.raises((ValueError, TypeError), match=words) as raised:
        sm.Notify(**options)
    assert SECRET not in str(raised.value) + caplog.text


def test_a_webhook_puts_no_error_in_the_scripts_log(endpoint, caplog):
    sm.Notify(endpoint.url)
    assert caplog.messages == []


def test_the_heartbeats_interval_may_be_a_duration(endpoint):
    assert sm.Notify(heartbeat=endpoint.url, heartbeat_seconds="5m").heartbeat_seconds == 300


def test_a_missing_apprise_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(ImportError, match=r"stepmeter\[notify\]"):
        sm.Notify("json://127.0.0.1")


def test_two_ranks_send_the_end_once(adapter, endpoint, tmp_path):
    on_ranks(lambda rank: bool(train(adapter, tmp_path, sm.Notify(endpoint.url, name="gpt"))))
    assert endpoint.titles == ["gpt finished after 3 steps"]


def test_a_failure_of_other_ranks_is_sent_by_one_of_them(endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(one_sender, "HEAD_START_SECONDS", 0)
    monkeypatch.setattr(one_sender, "_STORE_SECONDS", 60)

    def on_rank(rank):
        def fail(run):
            if rank:
                crash(run)
            wait_until(lambda: len(list(tmp_path.glob("ended-*"))) == 2)
            crash(run)

        with pytest.raises(ValueError, match="private sample"):
            train("loop", tmp_path, sm.Notify(endpoint.url), At(1, fail))
        (tmp_path / f"ended-{rank}").touch()

    on_ranks(on_rank, count=3)
    senders = [message["message"].rpartition(" · ")[2] for message in endpoint.messages]
    assert senders in (["rank 1 of 3", "rank 0 of 3"], ["rank 2 of 3", "rank 0 of 3"])


def test_a_rank_does_not_wait_out_the_head_start_once_rank_0_has_sent(monkeypatch):
    store, sent = torch.distributed.HashStore(), []
    monkeypatch.setattr(one_sender, "connect_to_store", lambda: store)
    monkeypatch.setattr(one_sender, "HEAD_START_SECONDS", 3600)
    message = Message("failure", "failure", "failed", "")
    for rank in (0, 1):
        one_sender.OneSender(sent.append, rank, "launch")(message)
    assert sent == [message]


def test_repeats_wait_their_turn_and_are_counted():
    sent = queue.Queue()
    box = Outbox(lambda message: sent.put(message) or True, print)
    box.put(Message("spike", "warning", "0", ""))
    assert sent.get(timeout=60).title == "0"
    for step in range(1, 1001):
        box.put(Message("spike", "warning", str(step), ""))
    box.put(Message("nan", "failure", "other topic", ""))
    assert sent.get(timeout=60).title == "other topic"
    box.close()
    box.wait(60)
    last = sent.get_nowait()
    assert (last.title, sent.empty()) == ("1000", True)
    assert "999 more like this" in last.body


def test_a_held_message_is_sent_when_its_turn_comes(monkeypatch):
    monkeypatch.setattr(outbox, "QUIET_SECONDS", 0.01)
    sent = queue.Queue()
    box = Outbox(lambda message: sent.put(message.title) or True, print)
    for title in ("hangs", "recovered", "hangs for good"):
        box.put(Message("hang", "failure", title, ""))
        assert sent.get(timeout=60) == title
    box.close()


def test_a_message_is_tried_again_until_the_service_is_back(monkeypatch):
    def send(message):
        attempts.append(message.title)
        if len(attempts) < 4:
            raise ConnectionError
        return delivered.set() or True

    monkeypatch.setattr(outbox, "RETRY_SECONDS", (0.001, 0.002))
    attempts, delivered = [], threading.Event()
    box = Outbox(send, lambda: None)
    box.put(Message("nan", "failure", "NaN", ""))
    assert delivered.wait(60)
    box.close()
    box.wait(60)
    assert attempts == ["NaN"] * 4
