"""A kill at each point of the commit sequence leaves a run that resumes."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

import stepmeter as sm
from stepmeter.store import commit
from support.processes import Child
from support.resuming import again, record_of, steps_in
from support.toy import same_weights

pytestmark = pytest.mark.slow


def die_at(point, is_armed=lambda: True):
    """SIGKILL before the `point`th call that syncs, renames or removes something."""
    calls = itertools.count(1)

    def deadly(original):
        def call(*args, **kwargs):
            if is_armed() and next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        return call

    for owner, name in ((os, "fsync"), (os, "rename"), (os, "replace"), (shutil, "rmtree")):
        setattr(owner, name, deadly(getattr(owner, name)))


def test_a_kill_at_each_point_of_a_save(adapter, tmp_path):
    def attempt(folder):
        return again(adapter, tmp_path / folder, sm.Checkpoint(2, keep_last=1), steps=5)

    def doomed(point):
        run_dir = tmp_path / str(point) / "run"
        die_at(
            point,
            lambda: any(run_dir.glob("*checkpoint-4*")) and not any(run_dir.glob("*checkpoint-5*")),
        )
        attempt(str(point))

    whole, resumed_from = attempt("whole"), set()
    for point in itertools.count(1):
        if Child(doomed, point).wait() == 0:
            break
        resumed = attempt(str(point))
        resumed_from.add(5 - len(resumed.truth))
        assert record_of(resumed.run_dir) == record_of(whole.run_dir), point
        assert same_weights(resumed.model, whole.model), point
        assert (steps_in(resumed.run_dir), list(resumed.run_dir.glob(".checkpoint*"))) == ([5], [])
    assert resumed_from == {2, 4}


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_kill_while_a_checkpoint_is_replaced_leaves_one_of_the_two(is_folder, tmp_path):
    def save(run_dir, value):
        with commit.staging(target := run_dir / "checkpoint-1") as staged:
            if is_folder:
                staged.mkdir()
            (staged / "value" if is_folder else staged).write_text(value)
            commit.seal(staged)
            commit.publish(staged, target)

    found = []
    for point in itertools.count(1):
        save(run_dir := tmp_path / str(point), "old")
        status = Child(lambda: (die_at(point), save(run_dir, "new"))).wait()  # noqa: B023
        latest = Path(sm.latest_checkpoint(run_dir))
        found.append((latest / "value" if is_folder else latest).read_text())
        if status == 0:
            break
    assert found == sorted(found, reverse=True)
    assert {*found} == {"old", "new"}
