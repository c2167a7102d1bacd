"""A best checkpoint holds the weights that were scored, and a restored model keeps them."""

import functools
import re
import signal

import lightning.pytorch as pl
import pytest
import schedulefree
import torch
import transformers
from torch import nn

import stepmeter as sm
from stepmeter.checkpoint import snapshot
from stepmeter.checkpoint.weights import digest
from support import trainers
from support.processes import Child, on_ranks
from support.resuming import again, job, record_of, warnings_of, weights_in
from support.toy import Toy, same_weights, sentences

VALIDATED = {"val_data": sentences(4, seed=1), "epochs": 4}
HAS_EMA = hasattr(pl.callbacks, "EMAWeightAveraging")


def copy_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


class Scored(Toy):
    """Its second validation is its best, and it notes the weights that each one saw."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.scored = []

    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = super().forward(input_ids, attention_mask, labels)
        self.norm(outputs["logits"].detach().reshape(-1, 1))
        if not self.training:
            self.scored.append(copy_of(self))
            outputs["loss"] = outputs["loss"] * 0 + abs(len(self.scored) - 2) + 1
        return outputs


class Average:
    def __init__(self, model):
        self.model, self.other = model, copy_of(model)

    def update(self):
        for name, value in self.model.state_dict().items():
            if value.is_floating_point():
                self.other[name].lerp_(value, 0.3)

    def swap(self):
        held = copy_of(self.model)
        self.model.load_state_dict(self.other)
        self.other = held


def averaging(first, second):
    """A Lightning callback that swaps an average in at one hook, and out at another."""

    class Averaging(pl.Callback):
        def on_fit_start(self, trainer, module):
            self.average = Average(module.model)

        def on_train_batch_end(self, *_):
            self.average.update()

    for hook in filter(None, (first, second)):
        setattr(Averaging, hook, lambda self, *_, **__: self.average.swap())
    return Averaging()


def messages_of(run):
    return [event["text"] for event in run.events("message")]


def best_run(kind, directory, *callbacks, restore_best=True, **settings):
    saving = sm.Checkpoint(monitor="val_loss", restore_best=restore_best)
    run = job(kind, directory, saving, *callbacks, **{"model": Scored(), **VALIDATED} | settings)
    return run.run(), saving


def assert_best_is_the_scored(run, saving):
    assert same_weights(weights_in(saving.kept.best), run.model.scored[1])
    assert same_weights(run.model, run.model.scored[1])
    assert messages_of(run)[0].startswith("restored the weights of step 6")


@pytest.mark.parametrize(
    "hooks",
    [
        ("on_validation_start", "on_validation_end"),
        ("on_validation_epoch_start", "on_validation_epoch_end"),
        ("on_validation_batch_start", "on_validation_batch_end"),
        ("on_validation_start", "on_train_epoch_end"),
        ("on_train_epoch_end", None),
        ("on_train_end", None),
        ("on_fit_end", None),
        ("teardown", None),
    ],
    ids=str,
)
def test_wherever_lightning_swaps_the_weights(hooks, tmp_path):
    run, saving = best_run("lightning", tmp_path, trainer_callbacks=(averaging(*hooks),))
    assert_best_is_the_scored(run, saving)


def test_a_swap_for_the_validation_leaves_training_and_its_resume_as_they_were(tmp_path):
    def attempt(folder, *callbacks, **settings):
        swap = (averaging("on_validation_start", "on_validation_end"),)
        settings |= {"model": Scored(), "trainer_callbacks": swap}
        return again("lightning", tmp_path / folder, *callbacks, **VALIDATED | settings)

    plain = attempt("plain", monitored=False)
    attempt("ours", sm.Checkpoint(monitor="val_loss"), epochs=2)
    assert same_weights(attempt("ours", sm.Checkpoint(monitor="val_loss")).model, plain.model)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_swap_inside_the_validation_step(ranks, tmp_path, monkeypatch):
    class Swapping(trainers.Module):
        def on_fit_start(self):
            self.average = Average(self.model)

        def validation_step(self, *args):
            self.average.update()
            self.average.swap()
            super().validation_step(*args)
            self.average.swap()

    def main(rank=0):
        data = {"data": sentences(12 * ranks), "val_data": sentences(4 * ranks)}
        run, saving = best_run("lightning", tmp_path, **data)
        return rank or assert_best_is_the_scored(run, saving)

    monkeypatch.setattr(trainers, "Module", Swapping)
    on_ranks(main) if ranks > 1 else main()


def test_wherever_hugging_face_swaps_the_weights(tmp_path):
    class Averaging(transformers.TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            self.average = Average(model)

        def on_step_end(self, *args, **kwargs):
            self.average.update()

        def on_epoch_end(self, *args, **kwargs):
            self.average.swap()

        on_evaluate = on_train_end = on_epoch_end

    assert_best_is_the_scored(*best_run("transformers", tmp_path, trainer_callbacks=(Averaging(),)))


def stock_averaging(name):
    if name == "swa":
        return pl.callbacks.StochasticWeightAveraging(0.02, 2)
    if not HAS_EMA:
        pytest.skip("this Lightning has no EMAWeightAveraging")
    return pl.callbacks.EMAWeightAveraging(decay=0.8)


@pytest.mark.parametrize("name", ["ema", "swa"])
def test_lightnings_own_averaging(name, tmp_path, monkeypatch):
    model = Scored()
    model.norm = nn.Identity()
    settings = {"model": model, "scheduler": None, "trainer_callbacks": (stock_averaging(name),)}
    run, saving = best_run("lightning", tmp_path, **settings)
    # In older releases of torch, the state of SWA's scheduler holds a method.
    monkeypatch.setattr(torch, "load", functools.partial(torch.load, weights_only=name == "ema"))
    assert_best_is_the_scored(run, saving)


def test_an_optimizer_with_an_evaluation_mode(adapter, tmp_path, monkeypatch):
    class Module(trainers.Module):
        def on_validation_start(self):
            optimizers[0].eval()

        def on_validation_end(self):
            optimizers[0].train()

        on_fit_end = on_validation_start

    def make(model):
        optimizers.append(schedulefree.AdamWScheduleFree(model.parameters(), 0.05))
        optimizers[0].train()
        return optimizers[0]

    optimizers = []
    monkeypatch.setattr(trainers, "Module", Module)
    run, saving = best_run(adapter, tmp_path, optimizer=make, scheduler=None, steps=11)
    optimizers[0].eval()
    assert_best_is_the_scored(run, saving)


def test_restored_is_not_said_of_a_model_that_did_not_take_the_weights(adapter, tmp_path):
    class Deaf(Scored):
        def state_dict(self, *args, **kwargs):
            state = super().state_dict(*args, **kwargs)
            state.update({name: value.clone() for name, value in state.items()})
            return state

    (model := Deaf()).head._load_from_state_dict = lambda *args, **kwargs: None
    run, _ = best_run(adapter, tmp_path, model=model)
    assert not messages_of(run)
    assert "could not restore the weights of step 6" in warnings_of(run)[-1]
    assert re.search(r"head\.(weight|bias) differs", warnings_of(run)[-1])


def test_without_room_for_the_scored_weights_no_others_get_their_score(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "free_host_bytes", lambda: 10)
    swap = averaging("on_validation_start", "on_validation_end")
    run, saving = best_run("lightning", tmp_path, trainer_callbacks=(swap,))
    assert saving.kept.best is None
    assert any("a best checkpoint was not saved" in text for text in warnings_of(run))


@pytest.mark.parametrize("name", ["ema", "swa", "swa with BatchNorm", "own"])
def test_a_finished_run_gives_the_same_model_when_it_is_launched_again(name, tmp_path):
    def attempt():
        callback = averaging("on_train_end", None) if name == "own" else stock_averaging(name[:3])
        model = Scored() if "Norm" in name else Toy()
        settings = {"model": model, "scheduler": None, "trainer_callbacks": (callback,)}
        return again("lightning", tmp_path, sm.Checkpoint(), epochs=4, **settings)

    first, second, third = attempt(), attempt(), attempt()
    assert (second.truth, third.truth) == ([], [])
    assert same_weights(second.model, first.model)
    assert same_weights(third.model, first.model)


def test_a_finished_hugging_face_run_gives_the_same_model_too(tmp_path):
    class Halving(transformers.TrainerCallback):
        steps = 0

        def on_step_end(self, *args, **kwargs):
            self.steps += 1

        def on_train_end(self, *args, model, **kwargs):
            model.head.bias.data *= self.steps

    first, second = (
        again("transformers", tmp_path, sm.Checkpoint(), trainer_callbacks=(Halving(),))
        for _ in range(2)
    )
    assert same_weights(second.model, first.model)


def test_a_kill_before_the_average_takes_the_weights_place(tmp_path):
    class Killer(pl.Callback):
        def on_train_end(self, *_):
            signal.raise_signal(signal.SIGKILL)

    def attempt(folder, *callbacks):
        settings = {"scheduler": None, "trainer_callbacks": (*callbacks, stock_averaging("swa"))}
        return again("lightning", tmp_path / folder, sm.Checkpoint(), epochs=4, **settings)

    assert Child(attempt, "killed", Killer()).wait() == -signal.SIGKILL
    resumed, whole = attempt("killed"), attempt("whole")
    assert same_weights(resumed.model, whole.model)
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)


@pytest.mark.gpu
def test_the_scored_weights_are_kept_and_put_back_on_a_gpu(tmp_path):
    swap = averaging("on_validation_start", "on_validation_end")
    run, saving = best_run("lightning", tmp_path, device="cuda", trainer_callbacks=(swap,))
    scored = {name: value.cpu() for name, value in run.model.scored[1].items()}
    assert same_weights(run.model, scored)
    assert all(torch.equal(v.cpu(), scored[k]) for k, v in weights_in(saving.kept.best).items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(512, 64), (4096, 64), (129, 257), (2, 2)])
def test_a_digest_tells_values_apart_however_they_lie_in_memory(dtype, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    last_changed = weight.clone()
    last_changed[-1, -1] += 1
    others = [weight / 2, -weight, weight.flip(0), weight.flip(1), last_changed]
    assert len(set(digest(dict(enumerate([weight, *others]))).values())) == 6
    unaligned = torch.cat([weight[0, :1], weight.flatten()])[1:].view(shape)
    alike = {"plain": weight, "unaligned": unaligned, "transposed": weight.T.contiguous().T}
    assert len(set(digest(alike).values())) == 1
