"""A script's own `metrics.csv` in the run directory, and its own names in `steps.csv`."""

import pytest

import stepmeter as sm
from support.resuming import At
from support.trainers import train

# As long as our header, so that the file's length does not tell the two apart.
MINE = "epoch,train,val\n"


class Recording(sm.Callback):
    def on_step_begin(self, run):
        run.record("number", run.step + 1)


def attempt(kind, directory, *callbacks, **settings):
    """Gives the values that a reader finds."""
    run = train(kind, directory, *callbacks, Recording(), sm.Checkpoint(1), **settings)
    return list(sm.read_run(run.run_dir).metrics["value"])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run" / "metrics.csv"


@pytest.mark.parametrize(
    ("adapter", "step"), [("loop", 1), ("lightning", 3), ("transformers", None)]
)
def test_one_written_over_ours_stays_through_a_resume_and_a_fresh_start(adapter, step, path):
    directory = path.parents[1]
    assert attempt(adapter, directory, At(step, lambda run: path.write_text(MINE))) == [
        *range(1, 6)
    ]
    if step is None:
        path.write_text(MINE)
    resume = sm.latest_checkpoint(path.parent)
    assert attempt(adapter, directory, epochs=2, resume=resume) == [*range(1, 11)]
    assert attempt(adapter, directory) == [*range(1, 6)]
    assert path.read_text() == MINE


def test_one_that_is_open_before_the_run_gets_all_the_scripts_rows(path, capsys):
    with path.open("w") as file:
        file.write(MINE)
        writing = At(3, lambda run: file.write("1,2,3\n"))
        assert attempt("loop", path.parents[1], writing) == [*range(1, 6)]
    assert path.read_text() == MINE + "1,2,3\n"
    assert capsys.readouterr().err.count("is not stepmeter's") == 1


@pytest.mark.parametrize("name", ["metrics.csv", ".stepmeter.metrics.csv"])
def test_a_resume_makes_a_deleted_file_again_from_the_other(name, path):
    attempt("loop", path.parents[1], At(3, lambda run: (run.dir / name).unlink()))
    resume = sm.latest_checkpoint(path.parent)
    assert attempt("loop", path.parents[1], epochs=2, resume=resume) == [*range(1, 11)]
    assert path.read_bytes() == (path.parent / ".stepmeter.metrics.csv").read_bytes()


def test_the_names_of_units_are_written_as_they_are(tmp_path):
    options = {"unit": "non-null cell", "source_unit": "100%b, raw"}
    row = train("loop", tmp_path, options=options).rows[0]
    assert (row["sequence_unit"], row["source_unit"]) == tuple(options.values())
    assert row["gpu_ms"] is None
