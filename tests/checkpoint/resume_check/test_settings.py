"""After a clean stop no step repeats, so a resume is compared with what its checkpoint holds."""

import itertools

import lightning.pytorch as pl
import pytest
import torch
import transformers
from pytest import approx
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from typer.testing import CliRunner

import stepmeter as sm
from stepmeter.analysis.options import options_of
from stepmeter.cli import app
from stepmeter.loop import Loop
from stepmeter.transformers import Monitor
from support.hidden_state import launch, optimizer
from support.resuming import At, path_of, warnings_of
from support.toy import VOCABULARY, Stream, Toy, same_weights, sentences
from support.trainers import ADAPTERS, Job


def stream(**settings):
    return {"data": Stream(sentences(64)), "shuffle": False} | settings


def extended(kind, directory, before, after):
    launch(kind, directory, dict, **{"steps": 3} | before).run()
    return launch(kind, directory, dict, **{"steps": 6} | after).run()


def doubts(run):
    return " ".join(text for text in warnings_of(run) if "may differ" in text)


CHANGES = {
    "batch size": (stream(), stream(batch_size=2), "batch size was 4 and is now 2, so samples may"),
    "accumulation": (stream(), stream(accumulate=2), " was 1 and is now 2, so samples may"),
    "length": ({}, {"data": sentences(15)}, "the dataset's length was 16 and is now 15"),
    "precision": ({}, {"precision": "bf16"}, "which is used from here on"),
    "weight decay": (
        {},
        optimizer(torch.optim.AdamW, 0.05, weight_decay=0.2),
        "weight_decay is given as 0.2, but the checkpoint's 0.01 is used instead",
    ),
    "scheduler": (
        {"scheduler": lambda made: CosineAnnealingLR(made, 3)},
        {"scheduler": lambda made: CosineAnnealingLR(made, 6)},
        "T_max is given as 6, but the checkpoint's 3 is used instead",
    ),
}


@pytest.mark.parametrize(
    ("adapter", "change"),
    [
        *itertools.product(ADAPTERS, ["batch size", "accumulation"]),
        ("transformers", "length"),
        ("lightning", "precision"),
        ("loop", "weight decay"),
        ("lightning", "scheduler"),
    ],
)
def test_a_changed_setting_is_named(adapter, change, tmp_path):
    before, after, words = CHANGES[change]
    run = extended(adapter, tmp_path, before, after)
    if change == "batch size" and run.rows[-1]["batch_size"] == 4:
        # Older Trainers take the batch size from the checkpoint.
        words = "is given as 2, but the checkpoint's 4 is used instead"
    assert words in doubts(run)
    assert (run.summary["resume"]["result"], run.events("resume_check")) == ("may differ", [])


def test_clipping_and_the_seed_are_named(tmp_path):
    run = extended("transformers", tmp_path, {}, {"clip": 0.5, "trainer_options": {"seed": 1}})
    assert "seed was 42 and is now 1" in doubts(run)
    assert "max_grad_norm was 0.0 and is now 0.5, which is used" in doubts(run)


def test_an_unchanged_resume_says_what_was_checked_and_no_more(adapter, tmp_path):
    run = extended(adapter, tmp_path, {}, {})
    assert [event["text"] for event in run.events("resume_check")] == [
        "the resume from step 3 has the checkpoint's settings, optimizer state and trained "
        "parameters; no step repeats"
    ]
    assert warnings_of(run) == []


def with_lr(kind, directory, lr, steps, *callbacks):
    settings = {"scheduler": None, "trainer_options": {}} | optimizer(torch.optim.AdamW, lr)
    if kind == "transformers":
        settings["trainer_options"] = {"learning_rate": lr}
    run = launch(kind, directory, dict, *callbacks, steps=steps, **settings).build()
    if kind == "lightning":
        run.module.hparams["lr"] = lr
    return run.run()


def recorded_lr(run):
    options = options_of(sm.read_run(run.run_dir))
    return float(options["model.lr" if run.kind == "lightning" else "learning_rate"])


def test_a_learning_rate_that_the_checkpoint_overrides_is_not_recorded(trainer, tmp_path):
    other = with_lr(trainer, tmp_path / "other", 0.03125, 9)
    with_lr(trainer, tmp_path, 0.03125, 3)
    for steps in (6, 9):
        run = with_lr(trainer, tmp_path, 0.0625, steps)
        assert "given as 0.0625, but the checkpoint's" in run.summary["resume"]["text"]
        assert set(run.column("lr")) == {recorded_lr(run)} == {0.03125}
    assert "0.0625" not in str(run.events("options"))
    shown = CliRunner().invoke(app, ["compare", str(other.run_dir), str(run.run_dir)])
    assert (shown.exit_code, "0.0625" in shown.output) == (0, False)


def test_a_learning_rate_that_the_script_sets_again_is_recorded(trainer, tmp_path):
    with_lr(trainer, tmp_path, 0.03, 3)
    setting = At(4, lambda run: run.plan.optimizers[0].param_groups[0].update(lr=0.07))
    run = with_lr(trainer, tmp_path, 0.07, 4, setting)
    assert "the learning rate was 0.03 and is now 0.07, which is used" in doubts(run)
    assert run.column("lr")[-1] == recorded_lr(run) == 0.07


def linear(steps):
    return {"scheduler": lambda made: LambdaLR(made, lambda step: 1 - step / steps)}


def test_a_longer_run_takes_no_step_at_a_rate_of_zero(adapter, tmp_path):
    run = extended(adapter, tmp_path, linear(3), linear(6))
    assert run.column("lr")[3:] == approx([0.05 * (1 - step / 6) for step in (3, 4, 5)])
    assert "was 3 steps and is now 6, and step 4 has a learning rate of 0.025" in doubts(run)


def test_a_monitor_alone_leaves_that_rate_and_says_so(tmp_path):
    def train(steps, resume=None):
        options = {"lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 3}
        return Job(
            "transformers", tmp_path, steps=steps, resume=resume, trainer_options=options
        ).run()

    run = train(6, str(path_of(train(3), 3)))
    assert run.column("lr")[3] == 0
    assert "step 4 keeps the saved learning rate of 0, where the schedule now gives" in doubts(run)


def test_a_stepmeter_schedule_that_is_stretched_is_named(tmp_path):
    def scheduled(steps):
        cosine = sm.LearningRateScheduler(sm.schedules.Cosine(0.1))
        return launch("loop", tmp_path, dict, cosine, scheduler=None, steps=steps).run()

    scheduled(3)
    run = scheduled(6)
    assert f"step 4 has a learning rate of {run.column('lr')[3]:.4g} in place of" in doubts(run)


def test_a_loops_scheduler_that_is_not_kept_is_named(tmp_path):
    for steps in (2, 4):
        model = Toy()
        adam = torch.optim.Adam(model.parameters())
        scheduler, run_dir = LambdaLR(adam, lambda step: 0.5**step), tmp_path / "run"
        resume = sm.latest_checkpoint(run_dir)
        with Loop(model, adam, sm.Checkpoint(), run_dir=run_dir, resume=resume) as loop:
            for batch in loop.batches(torch.utils.data.DataLoader(sentences(), 4), steps=steps):
                loop.backward(model(**batch)["loss"])
                adam.step()
                scheduler.step()
    assert "its scheduler was not saved" in doubts(Job("loop", tmp_path))


def test_a_backbone_that_is_frozen_again_is_named(tmp_path):
    def finetune(epochs):
        def trained(model):
            return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

        settings = {"trainer_callbacks": [pl.callbacks.BackboneFinetuning(1)], "scheduler": None}
        run = launch(
            "lightning", tmp_path, dict, steps=None, epochs=epochs, optimizer=trained, **settings
        ).build()
        run.module.backbone = run.model.hidden
        return run.run()

    finetune(2)
    assert "model.hidden.weight and 1 more went from trained to frozen" in doubts(finetune(3))


@pytest.mark.parametrize("step", [6, 8])
def test_stochastic_weight_averaging_resumes_exactly(step, tmp_path):
    def averaged(folder, resume=None):
        swa = pl.callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=3)
        settings = {"steps": None, "epochs": 4, "scheduler": None, "trainer_callbacks": [swa]}
        run = launch("lightning", tmp_path / folder, dict, every_steps=2, resume=resume, **settings)
        return run.run()

    whole = averaged("whole")
    resumed = averaged("resumed", str(path_of(whole, step)))
    assert resumed.column("lr") == whole.column("lr")
    assert same_weights(resumed.model, whole.model)


def train_pretrained(kind, directory, resume=None, **options):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config)
    arguments = transformers.TrainingArguments(
        str(directory / "run"), use_cpu=True, report_to=[], max_steps=4, **options
    )
    monitor = Monitor(sm.Checkpoint(every_steps=2), verbosity="silent")
    trainer = transformers.Trainer(model, arguments, train_dataset=sentences(), callbacks=[monitor])
    trainer.train(resume and str(directory / "run" / resume))
    return model


def test_experts_that_are_saved_in_another_layout_resume_exactly(tmp_path):
    whole = train_pretrained("mixtral", tmp_path)
    assert same_weights(train_pretrained("mixtral", tmp_path, "checkpoint-2"), whole)


@pytest.mark.parametrize("optim", ["galore_adamw", "galore_adamw_layerwise"])
def test_galore_resumes_exactly_or_says_that_its_state_is_lost(optim, tmp_path):
    pytest.importorskip("galore_torch")
    options = {"optim": optim, "optim_target_modules": ["q_proj"], "optim_args": "rank=2"}
    whole = train_pretrained("llama", tmp_path, **options)
    resumed = train_pretrained("llama", tmp_path, "checkpoint-2", **options)
    said = doubts(run := Job("transformers", tmp_path))
    assert ("will start its optimizer over" in warnings_of(run)[0]) == bool(said)
    assert same_weights(resumed, whole) == (optim == "galore_adamw") == (not said)
    assert not said or "none of them got it back" in said
    assert "Projector" not in str(torch.serialization.get_safe_globals())
