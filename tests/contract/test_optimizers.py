"""With any optimizer, the logged learning rate is the one that moved the weights."""

import pytest
import torch
import transformers
from pytest import approx

import stepmeter as sm
from stepmeter.transformers import Monitor
from support import trainers
from support.simulated_device import SimulatedQueue
from support.toy import VOCABULARY, Toy, same_weights, scripted_validation, sentences
from support.trainers import Job, train

RATES = [0.4, 0.3, 0.2, 0.1]
VALIDATED = {"val_data": sentences(4), "val_every_steps": 1}


def falling():
    return sm.LearningRateScheduler(sm.schedules.Linear(0.4, 0, total_steps=4))


def halving():
    return sm.LearningRateScheduler(
        sm.schedules.ReduceOnPlateau("val_loss", factor=0.5, patience=0)
    )


class Moves:
    """Plain SGD's true rate in each step: how far a parameter went for the size of its gradient."""

    def __init__(self, parameter):
        self.parameter, self._seen = parameter, []
        parameter.register_hook(lambda grad: self._seen.append((parameter.clone(), grad.norm())))

    @property
    def rates(self):
        after = [*(weight for weight, _ in self._seen[1:]), self.parameter]
        pairs = zip(self._seen, after, strict=True)
        return [float((new - old).detach().norm() / size) for (old, size), new in pairs]


def in_backward(parameters, rate=0.5, decay=None, set_to_none=True):
    def step(optimizer, scheduler):
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        if scheduler:
            scheduler.step()

    optimizers = [torch.optim.SGD([parameter], rate) for parameter in parameters]
    for optimizer in optimizers:
        scheduler = decay and torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
        optimizer.param_groups[0]["params"][0].register_post_accumulate_grad_hook(
            lambda _, o=optimizer, s=scheduler: step(o, s)
        )
    return optimizers


def hidden_job(kind, directory, *callbacks, hooks=None, tamper=None, **settings):
    """The trainer gets a stand-in, whose learning rate means nothing."""

    def stand_in(model):
        in_backward(model.parameters(), **hooks or {})
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 7.0)

    job = Job(kind, directory, callbacks, Toy(tamper), steps=4, optimizer=stand_in, **settings)
    return job, Moves(job.model.head.weight)


@pytest.mark.parametrize("late", [False, True], ids=["cpu", "simulated device"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_hidden_optimizers_give_their_rate_and_no_norm(
    adapter, set_to_none, late, tmp_path, monkeypatch
):
    hooks = {"decay": 0.5, "set_to_none": set_to_none}
    if late:
        SimulatedQueue().install(monkeypatch)
    job, moves = hidden_job(adapter, tmp_path, hooks=hooks, clip=1.0)
    job.run()
    assert job.column("lr") == [0.5, 0.25, 0.125, 0.0625] == approx(moves.rates, rel=1e-3)
    assert job.column("grad_norm") == job.column("optimizer_ms") == [None] * 4
    assert all(job.column("backward_ms"))


def test_a_schedule_reaches_hidden_optimizers(adapter, tmp_path):
    job, moves = hidden_job(adapter, tmp_path, falling())
    assert job.run().column("lr") == approx(RATES)
    assert moves.rates == approx(RATES, rel=1e-3)


def test_a_plateau_reaches_hidden_optimizers_and_does_not_compound(adapter, tmp_path):
    settings = {"hooks": {"decay": 0.9}, "tamper": scripted_validation([1]), **VALIDATED}
    job, moves = hidden_job(adapter, tmp_path, halving(), **settings)
    expected = [0.5, 0.5 * 0.9, 0.25 * 0.9**2, 0.125 * 0.9**3]
    assert job.run().column("lr") == approx(expected)
    assert moves.rates == approx(expected, rel=1e-3)


def test_hidden_optimizers_keep_their_ratio_to_a_real_one(adapter, tmp_path):
    def optimizer(model):
        in_backward(model.head.parameters(), rate=0.25)
        return torch.optim.SGD(model.embedding.parameters(), 0.5)

    job = Job(adapter, tmp_path, (falling(),), steps=4, optimizer=optimizer)
    moves = Moves(job.model.head.weight)
    assert job.run().column("lr") == approx(RATES)
    assert moves.rates == approx([rate / 2 for rate in RATES], rel=1e-3)
    assert job.column("grad_norm") == [None] * 4


def test_a_loop_that_is_given_the_optimizers_of_its_hooks(tmp_path):
    model = Toy()
    moves, optimizers = Moves(model.head.weight), in_backward(model.parameters())
    with trainers.Loop(model, optimizers, falling(), run_dir=tmp_path) as loop:
        for batch in loop.batches(torch.utils.data.DataLoader(sentences(), 4), steps=4):
            loop.backward(model(**batch)["loss"])
    rows = trainers.read_csv(tmp_path / "steps.csv")
    assert [row["lr"] for row in rows] == approx(RATES)
    assert moves.rates == approx(RATES, rel=1e-3)
    assert {(row["grad_norm"], row["optimizer_ms"]) for row in rows} == {(None, None)}


@pytest.mark.parametrize("hooked", [True, False])
def test_a_lightning_module_without_an_optimizer(hooked, tmp_path, monkeypatch):
    def configure(module):
        in_backward(module.parameters() if hooked else ())

    monkeypatch.setattr(trainers.Module, "configure_optimizers", configure)
    with pytest.warns(UserWarning, match="no optimizer"):
        job = train("lightning", tmp_path, *[falling()] * hooked, steps=4)
    assert job.column("lr") == (approx(RATES) if hooked else [None] * 4)


@pytest.mark.parametrize("guard", [sm.NanGuard, sm.SpikeGuard])
def test_a_guard_refuses_updates_in_backward_before_a_weight_moves(adapter, guard, tmp_path):
    job, _ = hidden_job(adapter, tmp_path, guard())
    with pytest.raises(ValueError, match=f"{guard.__name__} cannot hold back"):
        job.run()
    assert job.rows == []
    assert all(map(torch.equal, job.model.parameters(), Toy().parameters()))


def test_a_hook_that_only_looks_changes_nothing(adapter, tmp_path):
    job = Job(adapter, tmp_path, (sm.NanGuard(),))
    for parameter in job.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: None)
    assert job.run().column("grad_norm") == approx([step.grad_norm for step in job.truth])
    assert all(job.column("optimizer_ms"))


def fine_tune(directory, optim, *monitors):
    """Gives the weights, and the rate that the real optimizer held in each backward pass."""

    def note_rate(_):
        real = trainer.optimizer.optimizer
        layers = getattr(real, "optimizer_dict", None)
        rates.append(layers[weight].param_groups[0]["lr"] if layers else real.lr)

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    options = {"optim": optim, "optim_target_modules": ["q_proj"], "optim_args": "rank=2"}
    options |= {"learning_rate": 0.5, "max_steps": 4, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(directory, use_cpu=True, **options)
    model, rates = transformers.LlamaForCausalLM(config), []
    trainer = transformers.Trainer(model, arguments, None, sentences(), callbacks=[*monitors])
    weight = model.model.embed_tokens.weight
    trainer.create_optimizer()
    if layers := getattr(trainer.optimizer, "optimizer_dict", None):
        layers[weight].register_step_post_hook(lambda *_: note_rate(None))
    else:
        weight.register_hook(note_rate)
    trainer.train()
    return model, rates


@pytest.mark.parametrize(
    ("optim", "package"), [("galore_adamw_layerwise", "galore_torch"), ("lomo", "lomo_optim")]
)
def test_the_trainers_optimizers_that_step_in_backward(optim, package, tmp_path):
    pytest.importorskip(package)
    plain, rates = fine_tune(tmp_path / "plain", optim)
    assert same_weights(fine_tune(tmp_path / "watched", optim, Monitor())[0], plain)
    assert fine_tune(tmp_path / "scheduled", optim, Monitor(falling()))[1] == approx(RATES)
    for name, expected in {"watched": rates, "scheduled": RATES}.items():
        rows = trainers.read_csv(tmp_path / name / "steps.csv")
        assert [row["lr"] for row in rows] == approx(expected)
        assert [row["grad_norm"] for row in rows] == [None] * 4


def test_a_schedule_free_optimizer_gives_the_rate_after_its_warm_up(adapter, tmp_path):
    def optimizer(model):
        made = schedulefree.SGDScheduleFree(model.parameters(), lr=0.3, warmup_steps=3)
        made.train()
        return made

    schedulefree = pytest.importorskip("schedulefree")
    job = Job(adapter, tmp_path, steps=4, optimizer=optimizer)
    moves = Moves(job.model.head.weight)
    assert job.run().column("lr") == approx([0.1, 0.2, 0.3, 0.3])
    # Later steps move an average.
    assert moves.rates[0] == approx(0.1, rel=1e-3)


def test_an_8_bit_optimizer_follows_a_schedule(adapter, tmp_path):
    def optimizer(model):
        return bitsandbytes.optim.AdamW8bit(model.parameters(), 0.4, min_8bit_size=1)

    def linear(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 4)

    bitsandbytes = pytest.importorskip("bitsandbytes")
    ours = train(adapter, tmp_path, falling(), steps=4, optimizer=optimizer)
    theirs = train(adapter, tmp_path / "b", steps=4, optimizer=optimizer, scheduler=linear)
    assert ours.column("lr") == approx(RATES) == theirs.column("lr")
    assert ours.column("grad_norm") == approx([step.grad_norm for step in ours.truth])
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


@pytest.mark.parametrize("schedule", [None, falling, halving])
@pytest.mark.parametrize("kind", ["lightning", "loop"])
def test_an_optimizer_without_a_learning_rate(kind, schedule, tmp_path):
    def optimizer(model):
        model.note_update = lambda *_: None
        return transformers.Adafactor(model.parameters())

    callbacks = (schedule(),) if schedule else ()
    job = Job(kind, tmp_path, callbacks, steps=2, optimizer=optimizer, **VALIDATED)
    if schedule is None:
        assert job.run().column("lr") == [None, None]
    else:
        with pytest.raises(ValueError, match="Adafactor has no learning rate"):
            job.run()
        assert not job.model.window.losses
