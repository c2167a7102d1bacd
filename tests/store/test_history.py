import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmeter.store import layout
from stepmeter.store.history import History, Origin
from stepmeter.store.index import Index
from stepmeter.store.marks import Mark

HEADER = layout.header("steps.csv")


def rows(first, last, attempt=0):
    return b"".join(b"%d,%d\n" % (attempt, step) for step in range(first, last + 1))


def make_run(folder, steps, tail=b""):
    folder.mkdir(exist_ok=True)
    (folder / "steps.csv").write_bytes(HEADER + rows(1, steps) + tail)
    (folder / "events.jsonl").write_bytes(b'{"kind":"start"}\n' + tail)
    index = Index()
    for step in range(1, steps + 1):
        (path := folder / f"checkpoint-{step}.ckpt").write_bytes(b"\x80\x02%d" % step)
        index.add(path.name, path, for_trainer=False)
    index.write(folder)
    return folder


def origin(folder, step, content=None):
    marks = {"steps.csv": Mark().after(content or HEADER + rows(1, step))}
    return Origin(step, folder / f"checkpoint-{step}.ckpt", marks, folder)


def applied(folder, start):
    history = History(folder, start)
    history.take_checkpoints()
    history.apply(folder)
    return history


def files_in(folder, pattern="*"):
    paths = (path for path in folder.glob(pattern) if not path.name.startswith("."))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


@settings(max_examples=40)
@given(st.integers(1, 12), st.integers(0, 3), st.sampled_from([b"", b"1", b"\0\0"]))
def test_a_resume_keeps_the_rows_up_to_its_step_and_loses_none(tmp_path_factory, step, later, torn):
    folder = make_run(tmp_path_factory.mktemp("run"), step + later, torn)
    for _ in range(2):
        assert applied(folder, origin(folder, step)).continued
        kept, aside = files_in(folder), files_in(folder, "abandoned/*/*")
        assert kept.pop("steps.csv") == HEADER + rows(1, step)
        assert kept.pop("events.jsonl") == b'{"kind":"start"}\n'
        assert aside.pop("steps.csv", HEADER) == HEADER + rows(step + 1, step + later) + torn
        assert (len(kept), len(aside)) == (step, later)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 3)), max_size=6))
def test_the_log_of_any_earlier_moment_can_be_put_together_again(tmp_path_factory, attempts):
    folder = make_run(tmp_path_factory.mktemp("run"), 2)
    moments = [(step, HEADER + rows(1, step)) for step in (1, 2)]
    for attempt, (choice, steps) in enumerate(attempts, 1):
        step, content = moments[choice % len(moments)]
        applied(folder, Origin(step, None, {"steps.csv": Mark().after(content)}, folder))
        assert (folder / "steps.csv").read_bytes() == content
        for later in range(step + 1, step + steps + 1):
            moments.append((later, content := content + rows(later, later, attempt)))
        (folder / "steps.csv").write_bytes(content)


def test_a_fresh_start_sets_the_earlier_run_aside_and_leaves_other_files(tmp_path):
    before = files_in(make_run(tmp_path, 2))
    mine = dict.fromkeys(("notes.txt", "checkpoint-9.ckpt", "summary.json", "tensors.log"), b"mine")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    history = applied(tmp_path, Origin())
    assert (files_in(tmp_path, "abandoned/*/*"), files_in(tmp_path)) == (before, mine)
    size = sum(map(len, before.values()))
    assert "an earlier run" in history.notices[0]
    assert f"abandoned/ now holds {size} B" in history.notices[0]


def test_a_resume_into_another_runs_directory_copies_the_history(tmp_path):
    source, target = make_run(tmp_path / "source", 4), tmp_path / "target"
    target.mkdir()
    (target / "steps.csv").write_bytes(other := HEADER + b"another run\n")
    before = files_in(source)
    assert not applied(target, origin(source, 2)).continued
    assert files_in(target) == {"steps.csv": HEADER + rows(1, 2)}
    assert files_in(target, "abandoned/*/*") == {"steps.csv": other}
    assert files_in(source) == before


@pytest.mark.parametrize("content", [HEADER + rows(1, 1), HEADER + rows(7, 9)])
def test_a_log_that_was_cut_or_edited_is_set_aside_whole(content, tmp_path):
    (make_run(tmp_path, 3) / "steps.csv").write_bytes(content)
    history = applied(tmp_path, origin(tmp_path, 3))
    assert files_in(tmp_path, "abandoned/*/*") == {"steps.csv": content}
    assert "no log of steps 1 to 3" in history.notices[0]


def test_a_checkpoint_cannot_name_a_log_outside_the_directory(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"mine")
    folder = make_run(tmp_path / "run", 1)
    start = origin(folder, 1)
    start.marks["../notes.txt"] = Mark().after(b"m")
    applied(folder, start)
    assert (tmp_path / "notes.txt").read_bytes() == b"mine"


def test_a_log_that_is_put_together_for_an_early_mark_misses_no_step(tmp_path):
    folder = make_run(tmp_path / "run", 90)
    applied(folder, origin(folder, 10))
    marks = {"steps.csv": Mark().after(HEADER + rows(1, 79))}
    history = applied(folder, Origin(80, None, marks, folder, marks_are_early=True))
    assert (folder / "steps.csv").read_bytes() == HEADER + rows(1, 80)
    assert not [text for text in history.notices if "found no log" in text]
