import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepmeter.store.files import replace_file
from support.stored_runs import command, write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", [10.0] * 3)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["report"], "stepmeter-report.html"),
        (["export"], "export/steps.parquet"),
        (["export"], "export/events.out.tfevents.stepmeter"),
    ],
)
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_replaced_and_its_target_kept(run, tmp_path, words, name, link):
    (target := tmp_path / "thesis").write_text("mine")
    (run / name).parent.mkdir(exist_ok=True)
    link(target, run / name)
    assert command(*words, run).exit_code == 0
    assert target.read_text() == "mine"
    assert not (run / name).is_symlink()


def test_a_link_in_place_of_the_export_folder_is_replaced(run, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (run / "export").symlink_to(elsewhere)
    assert command("export", run).exit_code == 0
    assert (list(elsewhere.iterdir()), (run / "export/steps.parquet").is_file()) == ([], True)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(TypeError), replace_file(path) as file:
        file.writelines([b"new", None])
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_permissions_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        with replace_file(tmp_path / "a"):
            pass
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o640


def test_a_report_can_go_to_a_named_pipe(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        page = pool.submit(pipe.read_bytes)
        assert command("report", run, "-o", pipe).exit_code == 0
    assert page.result().rstrip().endswith(b"</html>")


def test_a_report_can_go_to_standard_output(run):
    words = [sys.executable, "-m", "stepmeter", "report", run, "-o", "/dev/stdout"]
    assert subprocess.check_output(words).rstrip().endswith(b"</html>")
