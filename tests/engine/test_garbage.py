import gc

import stepmeter as sm
from support.toy import Toy, sentences
from support.trainers import train


def test_fast_steps_do_not_start_the_garbage_collector(tmp_path, monkeypatch):
    # As if every step were far shorter than the interval at which they are delivered.
    monkeypatch.setattr("stepmeter.engine.recorder._REFRESH_SECONDS", 1e9)
    collections = {}

    class Count(sm.Callback):
        def on_step_begin(self, run):
            if run.step in (100, 700):
                collections[run.step] = sum(each["collections"] for each in gc.get_stats())

    settings = {"model": Toy(keeps_truth=False), "data": sentences(800), "batch_size": 1}
    assert len(train("loop", tmp_path, Count(), **settings).rows) == 800
    # Holding all 600 steps would start it about nine times.
    assert collections[700] - collections[100] <= 3
