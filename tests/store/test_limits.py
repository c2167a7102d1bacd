import json
import os
import resource
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepmeter as sm
from stepmeter.analysis.stored import summary_file, written_state
from stepmeter.store.events import launches
from stepmeter.store.limits import MOST_DEPTH, MOST_LINE_BYTES, is_too_deep
from support.processes import Child
from support.stored_runs import command, write_run


@pytest.fixture
def run(tmp_path):
    path = write_run(tmp_path / "run", [10.0] * 9)
    (path / "metrics.csv").write_text("step,name,value\n1,val_loss,2\n")
    (path / "summary.json").touch()
    return path


def commands_that_read(name, run):
    every = [["report"], ["export"], ["compare", run]]
    return every + {
        "metrics.csv": [],
        "events.jsonl": [["watch", "--once"]],
    }.get(name, [["watch", "--once"], ["summary"]])


def assert_refused(run, name, limit):
    def in_little_memory():
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        most = pages * resource.getpagesize() + 2 * 10**9
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        results = [command(*words, run) for words in commands_that_read(name, run)]
        return [(result.exit_code, result.stderr) for result in results]

    for status, error in Child(in_little_memory).result():
        assert (status, error.count("\n")) == (2, 1), error
        assert name in error
        assert limit in error


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
@pytest.mark.slow
class TestInLittleMemory:
    @pytest.mark.parametrize("name", ["steps.csv", "metrics.csv", "events.jsonl", "summary.json"])
    @pytest.mark.parametrize(("mode", "ending"), [("wb", b""), ("ab", b""), ("ab", b"\n")])
    def test_a_line_of_three_gigabytes_gives_the_limit(self, run, name, mode, ending):
        with (run / name).open(mode) as file:
            file.truncate(3 * 10**9)
            file.write(ending)
        assert_refused(run, name, "16 MB")

    @pytest.mark.parametrize("name", ["events.jsonl", "summary.json"])
    @pytest.mark.parametrize("mode", ["w", "a"])
    @pytest.mark.parametrize(
        "value",
        ["[" * 100 + "]" * 100, '{"a":' * 5000 + "1" + "}" * 5000, "[" * 10**6],
        ids=["just", "far", "unclosed"],
    )
    def test_deep_json_gives_the_limit(self, run, name, mode, value):
        with (run / name).open(mode) as file:
            file.write(f'{{"kind":"end","time":1,"step":1,"x":{value}}}\n')
        assert_refused(run, name, "100 levels")

    def test_a_long_header_gives_the_limit(self, run):
        (run / "metrics.csv").write_text("step,name,value" + ",a" * 40_000 + "\n1,a,2\n")
        assert_refused(run, "metrics.csv", "64 KB")

    def test_a_pipe_is_not_waited_for(self, run):
        (run / "metrics.csv").unlink()
        os.mkfifo(run / "metrics.csv")
        assert_refused(run, "metrics.csv", "not a regular file")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_line_may_be_as_long_as_the_limit_and_no_longer(run, ending):
    line = '{"kind":"a","time":1,"step":1}'.ljust(MOST_LINE_BYTES)
    (run / "events.jsonl").write_bytes(f"{line}{ending}".encode() * 3)
    assert len(sm.read_run(run).events) == 3
    (run / "events.jsonl").write_bytes(f"{line} {ending}".encode())
    with pytest.raises(ValueError, match="longer than 16 MB"):
        sm.read_run(run)


@given(st.text('[]{}"\\a'), st.integers(MOST_DEPTH - 2, MOST_DEPTH + 2))
def test_depth_counts_no_bracket_in_a_text(text, depth):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    assert is_too_deep(f"{json.dumps(value)}\n".encode() * 2) == (depth > MOST_DEPTH)


def test_a_summary_beyond_the_limit_is_cut_and_reads_back(run):
    state = written_state(run)
    state.time, state.cause, state.detail = 1.0, "stopped", "x" * MOST_LINE_BYTES
    (run / "summary.json").write_bytes(summary_file(state))
    assert sm.read_run(run).summary["ended"]["detail"].endswith("x<cut>")


def test_a_launch_is_found_behind_lines_beyond_the_limits(run):
    start = '{"kind":"start","time":1,"step":0,"x":%s}\n'
    lines = ["x" * (MOST_LINE_BYTES + 9) + "\n", start % ("[" * 5000), start % 7]
    (run / "events.jsonl").write_text("".join(lines))
    assert [launch["x"] for launch in launches(run)] == [7]
