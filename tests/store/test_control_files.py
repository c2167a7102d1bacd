import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepmeter.store import control_files
from stepmeter.store.control_files import Answer, Heartbeat, Request

COMMANDS = ["save", "pause", "stop", "validate", "stacks", "profile", "scale-lr"]
launches, counters = st.sampled_from(["", "0f" * 8, '"é\n']), st.integers(0, 10**9)
requests = st.builds(
    Request, launches, st.sampled_from(COMMANDS[:-1]), counter=counters
) | st.builds(Request, launches, st.just("scale-lr"), st.floats(1e-9, 1e9), counter=counters)
values = st.integers() | st.floats() | st.sampled_from([*COMMANDS, None, True, [], {}, "2"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("control") / "file"


def parsed(path, content, kind=Request):
    path.write_bytes(content)
    return control_files.read(path, kind)


@given(requests, st.data())
def test_a_request_reads_back_whole_and_never_in_part(path, request_, data):
    control_files.write(path, request_)
    content = path.read_bytes()
    assert control_files.read(path, Request) == request_
    assert parsed(path, content[: data.draw(st.integers(0, len(content) - 1))]) is None


@given(st.binary(max_size=40), st.sampled_from([Request, Answer, Heartbeat]))
def test_other_bytes_are_no_record(path, content, kind):
    assert parsed(path, content, kind) is None


@given(st.dictionaries(st.sampled_from(["command", "factor", "steps", "counter", "code"]), values))
def test_a_request_that_is_read_is_one_that_can_be_carried_out(path, fields):
    given = {"launch": "a", "command": "scale-lr", "factor": 2} | fields
    if (request := parsed(path, json.dumps(given).encode())) is not None:
        assert request.command in COMMANDS
        assert "code" not in fields
        assert 0 < request.factor < 1e10 if request.command == "scale-lr" else not request.factor
        assert request.steps is None or 1 <= request.steps <= 100


def test_a_large_or_deep_file_is_no_record(path):
    assert parsed(path, msgspec.json.encode(Request("a", "stop")) + b" " * 1024) is None
    assert parsed(path, b'{"a":' + b"[" * 100_000, Answer) is None
