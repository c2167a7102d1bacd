"""The shield of loaders' workers. A job-wide signal goes to the test's own process group."""

import itertools
import math
import multiprocessing
import os
import select
import signal
from multiprocessing import (
    context,
    forkserver,
    popen_forkserver,
    popen_spawn_posix,
    resource_tracker,
)

import pytest
from torch.utils.data import DataLoader, default_collate

import stepmeter as sm
from stepmeter.checkpoint import progress, signals
from support.processes import Child, wait_until
from support.resuming import At, job, steps_in
from support.toy import sentences


@pytest.mark.parametrize(
    ("kind", "method", "number"),
    [("lightning", "spawn", signal.SIGTERM), ("transformers", "forkserver", signal.SIGUSR1)],
)
@pytest.mark.slow
def test_a_signal_to_the_whole_job_spares_new_interpreters(kind, method, number, tmp_path):
    def load(run):
        start = multiprocessing.Process.start

        def start_and_send(process):
            start(process)
            os.killpg(os.getpid(), number)

        # Once while the worker is still importing, and once more when it is at work.
        multiprocessing.Process.start = start_and_send
        batches = iter(DataLoader(range(9), num_workers=1))
        next(batches)
        os.killpg(os.getpid(), number)
        assert sum(batches) == 36

    def main():
        os.setpgid(0, 0)
        multiprocessing.set_start_method(method, force=True)
        signals._GRACE_SECONDS = progress._LEAST_SECONDS = math.inf
        job(kind, tmp_path, sm.Checkpoint(100, signal="USR1"), At(1, load)).run()

    assert Child(main).wait() == 128 + number
    assert steps_in(tmp_path / "run") == [1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_whole_job_saves_a_step_that_still_needs_batches(adapter, number, tmp_path):
    def collate(samples):
        if next(batches) == 6:
            wait_until((tmp_path / "step 2").exists)
            # A sender other than the workers' parent, as a job scheduler is.
            os.killpg(os.getpgid(0), number)
        return default_collate(samples)

    class Note(sm.Callback):
        def checkpoint_due(self, boundary):
            (tmp_path / f"step {self.run.step}").touch()

    def main():
        os.setpgid(0, 0)
        progress._LEAST_SECONDS = math.inf
        settings = {"data": sentences(40), "collate": collate, "accumulate": 2, "workers": 1}
        job(adapter, tmp_path, sm.Checkpoint(100, signal="USR1"), Note(), **settings).run()

    batches = itertools.count(1)
    assert Child(main).wait() == 128 + number
    assert steps_in(tmp_path / "run") == [3]


def test_nothing_of_the_standard_library_is_replaced(adapter, tmp_path):
    def contents():
        modules = (popen_spawn_posix, popen_forkserver, forkserver, resource_tracker, context)
        classes = [v for module in modules for v in vars(module).values() if isinstance(v, type)]
        return [dict(vars(owner)) for owner in (*modules, *classes)]

    def look(run):
        type("Subclass", (popen_spawn_posix.Popen,), {})
        seen.append((contents() == before, DataLoader([0]).multiprocessing_context))

    seen, before, stock = [], contents(), DataLoader.multiprocessing_context
    job(adapter, tmp_path, sm.Checkpoint(), At(1, look), steps=1).run()
    assert seen == [(True, None)]
    assert DataLoader.multiprocessing_context is stock


def test_a_worker_that_starts_as_the_run_is_killed_ends_by_itself(tmp_path):
    def main():
        os.setpgid(0, 0)
        start = multiprocessing.Process.start

        def wait_for_the_kill():
            while os.getppid() == run_id:
                os.sched_yield()

        def start_and_die(process):
            start(process)
            os.kill(run_id, signal.SIGKILL)

        # A forked worker that is held back stands in for one that is still importing torch.
        run_id, multiprocessing.Process.start = os.getpid(), start_and_die
        os.register_at_fork(after_in_child=wait_for_the_kill)
        job("loop", tmp_path, sm.Checkpoint(), workers=1).run()

    ended, held = os.pipe()
    child = Child(main)
    os.close(held)
    # The pipe ends with the last process that holds it.
    if not (all_ended := select.select([ended], [], [], 60)[0]):
        os.killpg(child.process.pid, signal.SIGKILL)
    os.close(ended)
    assert all_ended
    assert child.wait() == -signal.SIGKILL


def test_a_process_that_the_script_forks_can_end_its_own_workers(tmp_path):
    def evaluate(run):
        loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
        results.append(Child(lambda: int(sum(loader))).result(60))

    results = []
    job("loop", tmp_path, sm.Checkpoint(), At(1, evaluate)).run()
    assert results == [1]
