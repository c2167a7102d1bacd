import json
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import stepmeter as sm
from stepmeter.cli import timeline
from support.stalls import SimulatedClock, Stall, stalled
from support.stored_runs import command, write_run
from support.toy import sentences
from support.trainers import train

BEGAN = 1.7e9


def tracks_of(run_dir):
    """The slices of each track in seconds, checked by the rule that makes Perfetto drop one."""
    result = command("export", run_dir, "--to", "trace")
    assert result.exit_code == 0, result.output
    text = (run_dir / "export/timeline.json").read_text()
    records = json.loads(text, parse_constant=pytest.fail)["traceEvents"]
    names = {each["tid"]: each["args"]["name"] for each in records if each["name"] == "thread_name"}
    tracks, open_ends = defaultdict(list), defaultdict(list)
    for each in sorted(
        (each for each in records if each["ph"] != "M"), key=lambda each: each["ts"]
    ):
        start, length, ends = (
            each["ts"],
            each["dur"] if each["ph"] == "X" else 0,
            open_ends[each["tid"]],
        )
        assert (each["pid"], start >= 0, length >= 0) == (1, True, True)
        while ends and ends[-1] <= start:
            ends.pop()
        assert not ends or start + length <= ends[-1]
        track = "parts" if ends else names[each["tid"]]
        ends.append(start + length)
        tracks[track].append((each["name"], start / 1e6, (start + length) / 1e6, each.get("args")))
    return tracks


def spans(slices):
    return [(name, round(start, 3), round(end, 3)) for name, start, end, _ in slices]


def test_steps_parts_validations_and_saves_are_where_the_time_went(adapter, tmp_path, monkeypatch):
    SimulatedClock().install(monkeypatch)
    settings = stalled(6, data=Stall(0.1), forward=Stall(0.2), backward=Stall(0.3))
    settings |= {"val_data": sentences(8), "val_every_steps": 3}
    run = train(adapter, tmp_path, sm.Checkpoint(3, asynchronous=False), **settings)
    tracks = tracks_of(run.run_dir)
    steps = tracks["steps"]
    assert [fields["step"] for *_, fields in steps] == [1, 2, 3, 4, 5, 6]
    for part, seconds in (("data", 0.6), ("forward", 1.2), ("backward", 1.8)):
        lengths = [end - start for name, start, end, _ in tracks["parts"] if name == part]
        assert (len(lengths), sum(lengths)) == (6, approx(seconds, abs=0.02))
    (_, start, end, fields), _ = tracks["validations"]
    assert (fields["step"], end - start) == (3, approx(0.2, abs=0.01))
    save = tracks["saves"][0]
    assert [steps[2][2], end, save[2]] == approx([start, save[1], steps[3][1]], abs=0.02)
    assert [name for name, *_ in tracks["attempts"]] == ["attempt 1: finished"]


def test_a_trainers_own_save_has_its_length(tmp_path, monkeypatch):
    SimulatedClock().install(monkeypatch)
    settings, stall = stalled(4), Stall(2.0)
    settings["model"].register_state_dict_pre_hook(stall)
    run = train("lightning", tmp_path, trainer_options={"enable_checkpointing": True}, **settings)
    [(_, start, end, _)] = tracks_of(run.run_dir)["saves"]
    assert end - start == approx(stall.taken, abs=0.05)


def test_attempts_hangs_and_slow_steps_lie_on_one_clock(tmp_path):
    slow = {"kind": "slow_step", "usual_ms": 100, "part": "data", "where": None}
    hang = {"kind": "hang", "part": "forward", "seconds": 2, "text": "rank 1 is stuck"}
    events = [
        (1.5, slow | {"step": 1, "ms": 900, "cause": "compile"}),
        (
            2.9,
            {
                "kind": "checkpoint",
                "step": 2,
                "seconds": 0.1,
                "asynchronous": True,
                "write_seconds": 0.5,
            },
        ),
        (3, slow | {"step": 3, "ms": 800, "cause": "gc"}),
        (6, hang | {"step": 4}),
        (10, {"kind": "resume", "step": 2}),
        (13, hang | {"step": 3}),
        (14, {"kind": "hang_recovered", "step": 3, "seconds": 3}),
        (15, {"kind": "end", "step": 3, "cause": "paused", "detail": "the time limit"}),
        (20, {"kind": "resume", "step": 3}),
    ]
    events = [event | {"time": BEGAN + time} for time, event in events]
    times = BEGAN + np.array([1, 2, 14.5, 21])
    tracks = tracks_of(write_run(tmp_path / "run", [1000, 4000, 500], events=events, time=times))
    assert spans(tracks["attempts"]) == [
        ("attempt 1: killed", 0, 6),
        ("attempt 2: paused", 10, 15),
        ("attempt 3: still going or killed", 20, 21),
    ]
    assert [each[1:] for each in spans(tracks["steps"])] == [
        (0.1, 1),
        (1, 2),
        (10.5, 14.5),
        (20.5, 21),
    ]
    assert spans(tracks["lost steps"]) == [("lost", 2, 6)]
    # The row of step 3 is of the second attempt, in which it was not slow for that cause.
    assert spans(tracks["slow steps"]) == [("compile", 0.1, 1), ("gc", 2.2, 3)]
    assert spans(tracks["hangs"]) == [("hang in forward", 4, 6), ("hang in forward", 11, 14)]
    assert spans(tracks["saves"] + tracks["background writes"]) == [
        ("save", 2, 2.1),
        ("write", 2.1, 2.6),
    ]
    assert ("paused: the time limit", 15, 15) in spans(tracks["events"])


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.floats(0, 50), st.floats(-1, 1), st.floats(0, 60)), min_size=1, max_size=9
    )
)
def test_steps_keep_their_order_and_length_whatever_the_hosts_clock_says(tmp_path_factory, rows):
    step_ms, offsets, data_ms = np.array(rows).T
    columns = {"time": BEGAN + np.r_[0, offsets], "data_ms": np.r_[np.nan, data_ms]}
    run = write_run(tmp_path_factory.mktemp("run") / "run", step_ms + 0.01, **columns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "_CHUNK_ROWS", 4)
        steps = tracks_of(run)["steps"]
    assert [fields["step"] for *_, fields in steps] == list(range(1, len(rows) + 2))
    assert [(end - start) * 1e3 for _, start, end, _ in steps[1:]] == approx(
        step_ms + 0.01, abs=3e-3
    )


def test_a_run_without_events_or_without_steps_has_a_timeline(tmp_path):
    (write_run(tmp_path / "a", [10.0]) / "events.jsonl").unlink()
    assert len(tracks_of(tmp_path / "a")["steps"]) == 2
    steps = write_run(tmp_path / "b", [10.0]) / "steps.csv"
    steps.write_text(steps.read_text().splitlines(keepends=True)[0])
    assert tracks_of(tmp_path / "b").keys() == {"attempts"}


def test_the_timeline_is_never_whole_in_memory(tmp_path, monkeypatch):
    parts = {f"{part}_ms": 2.0 for part in ("data", "forward", "backward", "optimizer")}
    run = sm.read_run(write_run(tmp_path / "run", np.full(10_000, 10.0), **parts))
    monkeypatch.setattr(timeline, "_CHUNK_ROWS", 100)
    sparse = timeline._sparse
    monkeypatch.setattr(timeline, "_sparse", lambda *args: tracemalloc.start() or sparse(*args))
    try:
        written = timeline.to_trace(run, tmp_path)
        assert 0 < tracemalloc.get_traced_memory()[1] < written.stat().st_size / 5
    finally:
        tracemalloc.stop()
