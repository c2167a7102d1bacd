"""Tasks run beside training, and a request from any thread reaches all ranks at one step."""

import threading

import stepmeter as sm
from stepmeter.engine.helper_thread import HelperThread
from support.processes import on_ranks
from support.resuming import At
from support.toy import sentences
from support.trainers import train


def test_a_task_is_called_until_it_is_done_and_outlives_one_that_fails():
    def count():
        calls.append(threading.current_thread().name)
        return 0.001 if len(calls) < 3 else done.set()

    calls, errors, done = [], [], threading.Event()
    thread = HelperThread(errors.append)
    thread.add(lambda: 1 / 0)
    thread.add(count)
    assert done.wait(60)
    thread.stop()
    assert calls == ["stepmeter-helper"] * 3
    assert [type(error) for error in errors] == [ZeroDivisionError]


def test_a_task_that_is_added_again_is_brought_forward():
    def task():
        called.release()
        return 3600

    called, thread = threading.Semaphore(0), HelperThread(print)
    for _ in range(3):
        thread.add(task)
        assert called.acquire(timeout=60)
    thread.stop()


def test_the_thread_ends_with_the_run(tmp_path):
    def start(run):
        run.poll(lambda: threads.append(threading.current_thread()) or started.set() or 3600)
        assert started.wait(60)

    threads, started = [], threading.Event()
    train("loop", tmp_path, At(2, start))
    threads[0].join(60)
    assert not threads[0].is_alive()


class Asking(sm.Callback):
    def __init__(self, rank):
        self.rank, self.heard = rank, []

    def on_step_begin(self, run):
        if run.rank == self.rank and run.step == 2:
            run.request({"from": run.rank})

    def on_request(self, request):
        self.heard.append((self.run.step, request))
        self.run.request_stop()


def test_a_request_is_heard_after_its_step(adapter, tmp_path):
    job = train(adapter, tmp_path, asking := Asking(0), data=sentences(40))
    assert (asking.heard, len(job.rows)) == ([(3, {"from": 0})], 3)


def test_all_ranks_hear_a_request_once_and_act_on_it_at_once(adapter, tmp_path):
    def on_rank(rank):
        job = train(adapter, tmp_path, asking := Asking(1), data=sentences(160))
        return asking.heard, len(job.truth)

    assert on_ranks(on_rank) == [([(5, {"from": 1})], 5)] * 2
