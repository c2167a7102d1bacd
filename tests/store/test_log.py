import tempfile
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmeter.store import log as log_module
from stepmeter.store.backlog import Backlog
from stepmeter.store.log import LogWriter
from stepmeter.store.marks import Mark
from support.disk import Disk
from support.processes import wait_until

NAME = "events.jsonl"


def open_log(folder, monkeypatch):
    disk, warnings = Disk(monkeypatch, folder / "tmp", [NAME]), []
    writer = LogWriter(folder.joinpath, warnings.append)
    return writer, writer.log(NAME, Mark()), disk, warnings


@settings(max_examples=60)
@given(st.lists(st.tuples(st.binary(max_size=40), st.integers(0, 30))), st.integers(0, 60))
def test_every_mark_starts_the_file_however_the_disk_fails(tmp_path_factory, writes, most_bytes):
    folder = tmp_path_factory.mktemp("log")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(log_module, "MOST_MEMORY_BYTES", most_bytes)
        writer, log, disk, _ = open_log(folder, monkeypatch)
        content, marks = b"", []
        for data, disk.room in [(b'{"kind":', 8), *writes]:
            log.write(data)
            writer.flush()
            content += data
            marks.append(log.mark())
            assert marks[-1] == (len(content), zlib.crc32(content))
        disk.room = None
        writer.close()
    assert (folder / NAME).read_bytes() == content
    assert all(mark.starts(folder / NAME) for mark in marks)
    assert list(disk.temporary_folder.iterdir()) == []


def test_rows_wait_in_the_buffer_until_it_is_full(tmp_path, monkeypatch):
    writer, log, *_ = open_log(tmp_path, monkeypatch)
    log.write(b"x" * (log_module.FLUSH_BYTES - 1))
    writer.wait()
    assert ((tmp_path / NAME).exists(), log.is_empty) == (False, False)
    log.write(b"x")
    writer.wait()
    assert (tmp_path / NAME).stat().st_size == log_module.FLUSH_BYTES


def test_a_frozen_disk_costs_no_more_memory_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "MOST_MEMORY_BYTES", 100)
    monkeypatch.setattr(log_module, "FLUSH_WAIT_SECONDS", 0)
    writer, log, disk, _ = open_log(tmp_path, monkeypatch)
    disk.thawed.clear()
    rows = [b'{"kind":%d}\n' % number for number in range(200)]
    for row in rows:
        log.write(row)
        writer.flush()
        wait_until(lambda: disk.is_stuck)
        assert log.backlog.memory_bytes <= 100
    disk.thawed.set()
    writer.close()
    assert ((tmp_path / NAME).read_bytes(), disk.rescued()) == (b"".join(rows), [])


def test_with_no_room_anywhere_the_warning_holds_the_rows(tmp_path, monkeypatch):
    writer, log, disk, warnings = open_log(tmp_path, monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    disk.room = 0
    log.write(b"the last row\n")
    writer.close()
    assert warnings[-1].endswith("here:\nthe last row\n")


def test_a_rescued_csv_has_one_header(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for first in (b"step,name,value\n1,a,1\n", b"1,a,1\n"):
        backlog = Backlog(".stepmeter.metrics.csv")
        backlog.chunks.append(first)
        assert backlog.spill().read_bytes() == b"step,name,value\n1,a,1\n"
        assert backlog.first() == first


def test_a_mark_does_not_start_a_shorter_changed_or_missing_file(tmp_path):
    mark = Mark(3, zlib.crc32(b"abc"))
    path = tmp_path / "steps.csv"
    assert not mark.starts(path)
    for content, starts in [(b"ab", False), (b"abd", False), (b"abc", True), (b"abcd", True)]:
        path.write_bytes(content)
        assert mark.starts(path) == starts
