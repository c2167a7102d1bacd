from pathlib import Path

import pytest

import stepmeter
from support.resuming import job, path_of, record_of, weights_in
from support.toy import same_weights
from support.trainers import read_csv

pytestmark = pytest.mark.slow

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

FOLDERS = [str(Path(stepmeter.__file__).parents[1]), str(Path(__file__).parents[1])]
SET_UP = f"""
import sys
from pathlib import Path

sys.path[:0] = {FOLDERS!r}
sys.modules["ipywidgets"] = None

import stepmeter as sm
from support.toy import sentences
from support.trainers import train

def fit(kind):
    steering = sm.EarlyStopping(patience=2, min_delta=1e3), sm.Checkpoint()
    bar = {{"enable_progress_bar": True}} if kind == "lightning" else {{"disable_tqdm": False}}
    options = {{"verbosity": "default", "unit": "<b>word"}}
    train(kind, Path(kind), *steering, val_data=sentences(), epochs=9, options=options,
          trainer_options=bar)
"""
RESUMABLE = """
import os, signal
from support.processes import wait_until
from support.resuming import At, again

def resumable(kind, *kinds):
    def die(run):
        if not Path("killed").exists():
            wait_until(lambda: any(run.dir.glob("checkpoint-4*")))
            if kinds:
                # So that one death finds both trainers in mid-training.
                resumable(*kinds)
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    again(kind, Path("resumed", kind), sm.Checkpoint(2), At(6, die))

resumable("lightning", "transformers")
resumable("transformers")
"""
KINDS = ["lightning", "transformers"]


@pytest.fixture(scope="module")
def second_run(tmp_path_factory):
    """A notebook's folder and cells, after its kernel was killed and it was run again."""
    folder = tmp_path_factory.mktemp("notebook")
    sources = [SET_UP, RESUMABLE, *[f"fit({kind!r})" for kind in KINDS]]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    with pytest.raises(nbclient.exceptions.DeadKernelError):
        nbclient.execute(notebook, cwd=str(folder))
    return folder, nbclient.execute(notebook, cwd=str(folder)).cells


@pytest.mark.parametrize("kind", KINDS)
def test_a_notebook_whose_kernel_was_killed_resumes(kind, second_run, tmp_path):
    whole = job(kind, tmp_path).run()
    resumed = job(kind, second_run[0] / "resumed" / kind)
    assert [event["step"] for event in resumed.events("resume")] == [4]
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    assert same_weights(weights_in(path_of(resumed, 6)), whole.model)


def test_a_notebook_keeps_one_finished_bar_for_a_run(second_run):
    folder, cells = second_run
    for kind, cell in zip(KINDS, cells[2:], strict=True):
        [bar] = [output.data for output in cell.outputs if "data" in output]
        last = read_csv(folder / kind / "run/steps.csv")[-1]
        assert bar["text/plain"].startswith("epoch 3/9 · step 15/45 · ")
        assert f"loss {last['loss']:.4f}" in bar["text/plain"]
        assert "ETA" not in bar["text/plain"]
        assert bar["text/html"].startswith('<progress value="0.3333">')
        assert "&lt;b&gt;word" in bar["text/html"]
        printed = "".join(each.text for each in cell.outputs if each.get("name") == "stdout")
        lines = [line.split(" at ")[0] for line in printed.split("Run stopped")[0].splitlines()]
        assert lines[1:-1] == ["validation"] * 3
        assert all(line.endswith(str(folder / kind / "run")) for line in (lines[0], lines[-1]))
