"""A log that goes on from an earlier launch."""

from stepmeter.store import layout
from stepmeter.store.log_file import LogFile
from stepmeter.store.marks import Mark


def test_a_log_that_was_removed_before_it_was_opened_begins_anew(tmp_path):
    header, path, warnings = layout.header(layout.METRICS), tmp_path / layout.METRICS, []
    log = LogFile(Mark().after(header + b"1,early,7\n"), warnings.append)
    log.append(path, b"2,late,8\n")
    log.close()
    assert path.read_bytes() == header + b"2,late,8\n"
    assert warnings == [
        f"{path} was removed. The log continues in {path}, without its earlier rows."
    ]
