"""A resume finds its place in any loader, loads little to get there, and checks where it is."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from transformers import Trainer, TrainerCallback

import stepmeter as sm
from stepmeter.checkpoint.batch_fingerprint import fingerprint
from support.processes import on_ranks
from support.resuming import assert_resumes_from_every_step, job, masking, path_of, warnings_of
from support.toy import Stream, Toy, same_weights, sentences
from support.trainers import Job


def use_loader(monkeypatch, make):
    """`make(data)` gives the training loader of every adapter."""
    monkeypatch.setattr(Job, "loader", lambda job, data, shuffle=False: make(data))
    monkeypatch.setattr(
        Trainer, "get_train_dataloader", lambda t: t.accelerator.prepare(make(t.train_dataset))
    )


def resume(kind, directory, step, make, changed=None):
    """An unbroken run, and one resumed from `step`. `make` gives the settings of each."""
    whole = job(kind, directory / "whole", sm.Checkpoint(step, keep_last=None), **make()).run()
    settings = make() | (changed or {}) | {"resume": str(path_of(whole, step))}
    return whole, job(kind, directory / "resumed", sm.Checkpoint(), **settings).run()


def doubts_of(run):
    """Without the later report of the step at which a known cause came to show."""
    doubts = [text for text in warnings_of(run) if "may differ" in text]
    return doubts[:1] + [text for text in doubts[1:] if "differs at step" not in text]


class Miscounted:
    """Gives `real` shuffled batches, and says that it has `claimed`."""

    def __init__(self, real, claimed):
        self.real, self.claimed = real, claimed

    def __len__(self):
        return self.claimed

    def __iter__(self):
        yield from torch.randperm(20).view(5, 4)[: self.real].tolist()


@pytest.mark.parametrize(("real", "claimed", "accumulate"), [(2, 3, 1), (3, 2, 1), (4, 6, 2)])
def test_a_sampler_may_be_shorter_or_longer_than_its_length(
    adapter, real, claimed, accumulate, tmp_path, monkeypatch
):
    use_loader(monkeypatch, lambda data: DataLoader(data, batch_sampler=Miscounted(real, claimed)))
    settings = {"data": sentences(20), "accumulate": accumulate}
    whole = assert_resumes_from_every_step(adapter, tmp_path, lambda: (settings, []))
    if accumulate == 1:
        assert len(whole.truth) == 2 * (real if adapter == "loop" else min(real, claimed))


def test_a_callback_may_end_the_trainers_epochs_early(tmp_path):
    class Short(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step % 2 == 0

    settings = {"epochs": 3, "trainer_callbacks": (Short(),)}
    whole = assert_resumes_from_every_step("transformers", tmp_path, lambda: (settings, []))
    assert whole.column("epoch") == [1, 1, 2, 2, 3, 3]


def test_a_resumed_run_can_be_resumed_again(adapter, tmp_path, monkeypatch):
    use_loader(
        monkeypatch,
        lambda data: DataLoader(data, batch_sampler=Miscounted(4, 5), collate_fn=masking),
    )

    def attempt(name, earlier=None, step=None):
        start = earlier and str(path_of(earlier, step))
        saving = sm.Checkpoint(1, keep_last=None)
        return job(adapter, tmp_path / name, saving, data=sentences(20), resume=start).run()

    whole = run = attempt("whole")
    for step in (2, 3, 5, 7):
        run = attempt(f"from-{step}", run, step)
        assert (same_weights(run.model, whole.model), doubts_of(run)) == (True, [])


class Counted(Dataset):
    """Counts, over all processes, how often each sample is loaded."""

    def __init__(self, count, change=lambda index, sample: sample):
        self.samples, self.change = sentences(count), change
        self.loads = multiprocessing.RawArray("i", count)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.loads[index] += 1
        return self.change(index, self.samples[index])


def rolled(sample, shift):
    return sample | {"input_ids": sample["input_ids"].roll(shift)}


def resume_late(kind, directory, make_data, **settings):
    """Resumes 110 of 113 steps, and also gives how many of the used samples it loaded again."""
    settings |= {"batch_size": 1, "epochs": 1, "shuffle": False}
    whole, resumed = resume(kind, directory, 110, lambda: settings | {"data": make_data()})
    assert (same_weights(resumed.model, whole.model), doubts_of(resumed)) == (True, [])
    return resumed, sum(resumed.data.loads[:110])


@pytest.mark.parametrize(("workers", "collate"), [(0, masking), (2, default_collate)])
def test_used_batches_are_skipped_without_loading(adapter, workers, collate, tmp_path):
    def by_worker(index, sample):
        return rolled(sample, torch.utils.data.get_worker_info().id if workers else 0)

    resumed, loaded = resume_late(
        adapter, tmp_path, lambda: Counted(113, by_worker), workers=workers, collate=collate
    )
    assert loaded <= 4
    assert not resumed.events("message")


def test_workers_that_drew_once_load_every_batch_and_show_progress(adapter, tmp_path, capsys):
    def rarely(index, sample):
        return rolled(sample, random.randrange(1000)) if index in (7, 111) else sample

    settings = {"workers": 1, "options": {}}
    resumed, loaded = resume_late(adapter, tmp_path, lambda: Counted(113, rarely), **settings)
    assert loaded == 110
    assert "workers may draw" in resumed.events("message")[0]["text"]
    assert "loaded 110/110 used batches" in capsys.readouterr().out


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return default_collate([rolled(sample, self.calls) for sample in samples])


class Closure:
    """Keeps its count where nobody would look."""

    def __init__(self):
        self.hidden = [Counting()]

    def __call__(self, samples):
        return self.hidden[0](samples)


@pytest.mark.parametrize(("workers", "collate"), [(0, Counting), (1, Closure)])
def test_a_wrong_fingerprint_makes_it_load_the_batches_after_all(
    adapter, workers, collate, tmp_path
):
    settings = {"data": sentences(28), "epochs": 1, "workers": workers}
    whole, resumed = resume(adapter, tmp_path, 5, lambda: settings | {"collate": collate()})
    assert (same_weights(resumed.model, whole.model), doubts_of(resumed)) == (True, [])


@pytest.mark.parametrize("kind_of_data", [list, Stream])
def test_other_data_of_the_same_length_is_said_once(adapter, kind_of_data, tmp_path):
    settings = {"data": kind_of_data(sentences(20)), "steps": 5, "shuffle": False}
    other = {"data": kind_of_data(sentences(20, seed=1))}
    _, resumed = resume(adapter, tmp_path, 3, lambda: settings, other)
    assert ["is not the one that the checkpoint" in text for text in doubts_of(resumed)] == [True]


def test_a_sampler_that_counts_its_own_epochs_goes_on(adapter, tmp_path, monkeypatch):
    class Counts(Miscounted):
        def __iter__(self):
            self.epoch += 1
            yield from np.random.default_rng(self.epoch).permutation(12).reshape(2, 6).tolist()

    def loader(data):
        (sampler := Counts(2, 2)).epoch = 0
        return DataLoader(data, batch_sampler=sampler)

    use_loader(monkeypatch, loader)
    assert_resumes_from_every_step(adapter, tmp_path, lambda: ({"epochs": 3}, []))


def test_a_sampler_with_state_that_nobody_saves_is_noticed(adapter, tmp_path, monkeypatch):
    class Counts(Miscounted):
        def __init__(self):
            super().__init__(3, 3)
            self.rng = [random.Random(0)]

        def __iter__(self):
            yield from np.reshape(self.rng[0].sample(range(12), 12), (3, 4)).tolist()

    use_loader(monkeypatch, lambda data: DataLoader(data, batch_sampler=Counts()))
    whole, resumed = resume(adapter, tmp_path, 7, lambda: {"epochs": 3})
    assert not same_weights(resumed.model, whole.model)
    assert len(doubts_of(resumed)) == 1


def test_a_step_that_changes_its_batch_raises_no_alarm(adapter, tmp_path):
    class Spoiling(Toy):
        def forward(self, input_ids, attention_mask=None, labels=None):
            outputs = super().forward(input_ids.clone(), attention_mask, labels)
            input_ids.zero_()
            return outputs

    whole, resumed = resume(adapter, tmp_path, 2, lambda: {"model": Spoiling()})
    assert (same_weights(resumed.model, whole.model), doubts_of(resumed)) == (True, [])


class Chunked(Miscounted):
    """Shuffles each chunk of `size` batches only when it gets there."""

    def __init__(self, size):
        super().__init__(12, 12)
        self.size = size

    def __iter__(self):
        for _ in range(0, 12, self.size):
            yield from np.reshape(random.sample(range(20), 4 * self.size), (-1, 4)).tolist()


@pytest.mark.parametrize(
    ("size", "model_draws", "exact"), [(1, True, True), (4, False, True), (4, True, False)]
)
def test_a_sampler_that_draws_as_it_goes_is_exact_or_says_so(
    adapter, size, model_draws, exact, tmp_path, monkeypatch
):
    use_loader(monkeypatch, lambda data: DataLoader(data, batch_sampler=Chunked(size)))

    def make():
        return {"data": sentences(20), "epochs": 1} | ({} if model_draws else {"model": Toy()})

    whole, resumed = resume(adapter, tmp_path, 10, make)
    assert same_weights(resumed.model, whole.model) == exact
    assert ["the sampler draws" in text for text in doubts_of(resumed)] == [True] * (not exact)


def test_a_stream_may_draw_from_a_generator_that_training_leaves_alone(adapter, tmp_path):
    class Shuffling(Stream):
        def __iter__(self):
            left = list(self.samples)
            while left:
                yield left.pop(random.randrange(len(left)))

    settings = {"data": Shuffling(sentences(28)), "shuffle": False, "steps": 7}
    whole, resumed = resume(adapter, tmp_path, 4, lambda: settings | {"model": Toy()})
    assert (same_weights(resumed.model, whole.model), doubts_of(resumed)) == (True, [])


def test_a_mismatch_on_any_rank_is_said(adapter, tmp_path):
    def attempt(rank, step=None):
        data = sentences(40, seed=int(bool(step and rank)))
        run = job(adapter, tmp_path, sm.Checkpoint(3), data=data, epochs=1)
        run.resume = step and str(path_of(run, step))
        run.run()

    on_ranks(attempt)
    on_ranks(lambda rank: attempt(rank, 3))
    assert len(doubts_of(Job(adapter, tmp_path))) == 1


def test_a_fingerprint_reads_no_device_and_ignores_what_differs_between_nodes():
    ids, weights = torch.arange(12).view(3, 4), torch.ones(2, dtype=torch.bfloat16)
    first = {"ids": ids, "weights": weights, "path": "/node-1/a", "far": ids.to("meta")}
    second = {"path": "/node-2/a", "weights": weights, "ids": ids.T.contiguous().T}
    assert fingerprint(first) == fingerprint(second) != fingerprint(second | {"ids": ids + 1})
    assert fingerprint([{"prompt": "a"}]) != fingerprint([{"prompt": "b"}])
    assert fingerprint(np.arange(10**5)) != fingerprint(np.arange(10**5)[::-1])
    assert fingerprint([ids.to("meta"), object()]) is None
