import stepmeter as sm
from stepmeter.checkpoint.saver import Saver
from stepmeter.engine.ranks import Ranks
from support.processes import on_ranks
from support.resuming import job


def test_a_save_on_several_ranks_runs_few_collectives(adapter, tmp_path, monkeypatch):
    calls, counts, on_checkpoint = [], [], Saver.on_checkpoint

    def counting(original):
        return lambda *args: calls.append(original) or original(*args)

    def count(self, decision):
        calls.clear()
        on_checkpoint(self, decision)
        counts.append(len(calls))

    for name in ("gather", "on_first", "sum"):
        monkeypatch.setattr(Ranks, name, counting(getattr(Ranks, name)))
    monkeypatch.setattr(Saver, "on_checkpoint", count)

    def rank_main(rank):
        job(adapter, tmp_path, sm.Checkpoint(1), steps=3).run()
        # The last write's outcome with the signals, the place with the disk's room, and the data.
        # Lightning's epoch sums and the Trainer's RNG files take one more.
        assert counts[:2] == [3 + (adapter != "loop")] * 2

    on_ranks(rank_main)
