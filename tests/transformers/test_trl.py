"""RL and preference training, in TRL's trainers and in ones written by hand."""

import copy
import json
import re
from dataclasses import astuple, dataclass

import pytest
import torch
import transformers
from pytest import approx

import stepmeter as sm
from stepmeter.analysis.summary_text import render_summary
from stepmeter.cli.report.page import write_report
from support.processes import on_ranks
from support.resuming import warnings_of
from support.rl import (
    counts,
    dataset,
    grpo,
    llama,
    prompts,
    share_of_a,
    texts,
    trainer_job,
    trl_classes,
)
from support.simulated_device import SimulatedQueue
from support.stalls import SimulatedClock, Stall
from support.toy import same_weights

PARTS = ("data_ms", "generation_ms", "forward_ms", "backward_ms", "optimizer_ms")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return SimulatedClock().install(monkeypatch)


def slow(stall):
    def reward(completions, **_):
        stall()
        return share_of_a(completions)

    return reward


def settings_in(advice):
    return {name: eval(value) for name, value in re.findall(r'(\w+)=("\w+"|\w+)', advice)}


def logged(job, name):
    return {entry["step"]: entry[name] for entry in job.trainer.state.log_history if name in entry}


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_slow_reward_function_is_booked_and_blamed_as_generation(name, tmp_path):
    stall, settings = Stall(0.5), {"gradient_accumulation_steps": 8, "max_steps": 5}
    job = grpo(
        tmp_path, name=name, reward=slow(stall), settings=settings, train_dataset=prompts(80)
    )
    job.run()
    assert counts(job) == job.witness.steps
    assert job.column("batch_size") == [32] * 5
    assert job.column("loss") == approx(list(logged(job, "loss").values()), abs=1e-4)
    assert sum(job.column("units")) == logged(job, "num_tokens")[5]
    steps, summary = sm.read_run(job.run_dir).steps, job.summary
    assert list(steps["generation_ms"]) == approx([500] * 5, abs=5)
    assert list(steps[list(PARTS)].sum(axis=1)) == approx(list(steps["step_ms"]), abs=5)
    assert summary["seconds"]["generation"] == approx(stall.taken, abs=0.02)
    assert sum(summary["seconds"].values()) == approx(summary["wall_seconds"])
    assert summary["wall_rates"]["samples"] == approx(64, rel=0.02)
    assert summary["verdict"]["cause"] == "generation"
    assert "100% of that in the reward functions" in summary["verdict"]["evidence"]
    assert summary["verdict"]["advice"].startswith("faster reward functions")
    assert not warnings_of(job)


def test_the_advice_on_generation_halves_it(tmp_path):
    def run(folder, **settings):
        model, stall = llama(), Stall(0.1)
        model.register_forward_pre_hook(lambda *_: None if torch.is_grad_enabled() else stall())
        return grpo(tmp_path / folder, model=model, settings={"max_steps": 6, **settings}).run()

    before = run("before").summary
    advised = settings_in(before["verdict"]["advice"])
    assert advised == {"max_completion_length": 3, "num_iterations": 2}
    for name, value in advised.items():
        after = run(name, **{name: value}).summary
        assert after["seconds"]["generation"] < 0.7 * before["seconds"]["generation"]


@pytest.mark.parametrize(
    "settings",
    [
        {"steps_per_generation": 4, "max_steps": 9},
        {"steps_per_generation": 1, "gradient_accumulation_steps": 2},
        {"num_iterations": 3, "gradient_accumulation_steps": 2, "max_steps": 7},
    ],
)
def test_completions_count_in_each_step_that_trains_on_them(settings, tmp_path):
    stall = Stall(1)
    job = grpo(tmp_path, reward=slow(stall), settings=settings).run()
    assert counts(job) == job.witness.steps
    assert job.summary["seconds"]["generation"] == approx(stall.taken, abs=0.02)
    assert job.summary["warmup"]["steps"] == 1
    assert job.summary["verdict"]["cause"] == "generation"


def test_an_evaluations_generation_is_validation_and_callbacks_see_the_completions(tmp_path):
    class Batches(sm.Callback):
        def on_batch_outputs(self, batch, outputs):
            seen.append((self.run.validating, len(batch["completion_ids"])))

    seen, settings = [], {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
    job = grpo(
        tmp_path, Batches(), reward=slow(Stall(1)), settings=settings, eval_dataset=prompts(2)
    )
    summary = job.run().summary
    assert counts(job) == job.witness.steps
    assert seen == [(False, 4), (False, 4), (True, 4)] * 2
    assert (summary["seconds"]["generation"], summary["seconds"]["validation"]) == approx(
        (4, 2), abs=0.05
    )
    assert summary["validation"]["eval_reward"]["best"] == max(logged(job, "eval_reward").values())


def test_two_ranks_add_up_their_completions_and_stop_together(tmp_path):
    def rank(_):
        stopping = sm.EarlyStopping("reward", patience=2, min_delta=9)
        settings = {"gradient_accumulation_steps": 2, "max_steps": 8}
        job = grpo(tmp_path, stopping, settings=settings).run()
        return job.witness.steps, counts(job) if job.trainer.is_world_process_zero() else None

    trl_classes("GRPO")
    (first, rows), (second, _) = on_ranks(rank)
    both = torch.tensor([[astuple(step) for step in steps] for steps in (first, second)])
    assert [list(astuple(row)) for row in rows] == both.sum(0).tolist()
    assert len(rows) == 3


def test_units_sees_the_completions_and_the_weights_are_as_without_a_monitor(tmp_path):
    options = {"units": lambda batch: batch["completion_mask"].sum()}
    job = grpo(tmp_path / "ours", sm.NanGuard(), options=options).run()
    lengths = logged(job, "completions/mean_length").values()
    assert job.column("units") == [4 * length for length in lengths]
    assert same_weights(job.model, grpo(tmp_path / "plain", options=None).run().model)


def test_mfu_is_blank_unless_the_flops_are_given(tmp_path):
    job = grpo(tmp_path / "inferred", sm.Mfu(peak=1e9)).run()
    assert job.column("mfu") == [None] * 5
    assert warnings_of(job) == [
        "MFU is blank: the FLOPs of generation are not counted. Pass sm.Mfu(flops=...)."
    ]
    job = grpo(tmp_path / "given", sm.Mfu(1000, peak=1e9), reward=slow(Stall(1))).run()
    true = [1000 * step.padded_units / 1e9 for step in job.witness.steps]
    assert job.column("mfu") == approx(true, rel=0.01)


def test_the_reward_leads_and_its_best_checkpoint_is_kept(tmp_path, capsys):
    by_step = iter([1.0, 2.0, 5.0, 3.0, 4.0, 0.0])

    def reward(completions, **_):
        middle = next(by_step)
        return [middle + side for side in (-1, 1, -1, 1)]

    saving = sm.Checkpoint(monitor="reward", mode="max", keep_last=1)
    job = grpo(tmp_path, saving, reward=reward, settings={"max_steps": 6}).run()
    assert (saving.kept.best.name, saving.kept.best_score) == ("checkpoint-3", 5)
    printed = capsys.readouterr().out
    assert "step 6/6 · reward 0 ·" in printed
    leading = "  reward      first 1.0000 · last 0 · best 5.0000 at step 3"
    assert printed.partition("Run finished")[2].splitlines()[1] == leading
    page = write_report([job.run_dir], None, pytest.fail).read_text()
    charts = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page)[1])["charts"]
    assert (charts[0]["title"], charts[0]["traces"][0]["y"]) == ("Reward", [1, 2, 5, 3, 4, 0])
    assert re.search(r"<dt>(.*?)</dt>", page)[1] == "last reward"


def test_a_run_without_its_summary_is_explained_from_its_rows(tmp_path):
    job = grpo(tmp_path, reward=slow(Stall(1))).run()
    written = job.summary
    (job.run_dir / "summary.json").unlink()
    rebuilt = sm.read_run(job.run_dir).summary
    assert rebuilt["reward"] == written["reward"]
    assert rebuilt["steady"] == approx(written["steady"], abs=1e-3)
    assert "verdict     generation: " in render_summary(rebuilt)


def test_a_resume_keeps_the_time_breakdown_and_the_best_reward(tmp_path):
    def attempt(resume=None):
        saving = sm.Checkpoint(every_steps=2, keep_last=None, monitor="reward")
        job = grpo(tmp_path, saving, reward=slow(Stall(1)))
        job.resume = resume
        return job.run()

    whole = attempt()
    summary, rows = whole.summary, counts(whole)
    resumed = attempt(str(whole.run_dir / "checkpoint-2"))
    assert (counts(resumed), resumed.summary["reward"]) == (rows, summary["reward"])
    assert resumed.summary["seconds"]["generation"] == approx(5, abs=0.02)
    assert list(sm.read_run(whole.run_dir).steps["generation_ms"]) == approx([1000] * 5, abs=5)


@pytest.mark.parametrize(("step", "is_exact"), [(2, True), (3, False)])
def test_the_trainers_own_checkpoint_between_two_generations_may_differ(step, is_exact, tmp_path):
    def attempt():
        settings = {"num_iterations": 2, "save_strategy": "steps", "save_steps": 1}
        return grpo(tmp_path, settings=settings)

    whole, resumed = attempt().run(), attempt()
    resumed.resume = str(whole.run_dir / f"checkpoint-{step}")
    assert same_weights(resumed.run().model, whole.model) == is_exact
    assert any("the completions" in text for text in warnings_of(resumed)) != is_exact


def test_a_misspelt_reward_fails_at_the_first_logging_step(tmp_path):
    job = grpo(tmp_path, sm.EarlyStopping("mean_score", mode="max"), settings={"logging_steps": 2})
    with pytest.raises(ValueError, match=r"'mean_score' is monitored, but .*'reward'"):
        job.run()
    assert len(job.witness.steps) == 2


def test_online_dpo_counts_both_completions_and_books_its_scoring(tmp_path):
    online = pytest.importorskip("trl.experimental.online_dpo", reason="newer TRLs lack it")
    stall = Stall(1)
    job = trainer_job(
        (online.OnlineDPOTrainer, online.OnlineDPOConfig),
        tmp_path,
        settings={"max_new_tokens": 6, "gradient_accumulation_steps": 2},
        train_dataset=prompts(),
        reward_funcs=slow(stall),
        ref_model=llama(),
    ).run()
    assert counts(job) == job.witness.steps
    assert job.column("batch_size") == [16] * 5
    assert job.summary["seconds"]["generation"] == approx(stall.taken, abs=0.02)
    assert "100% of that in the reward functions" in job.summary["verdict"]["evidence"]
    assert job.summary["reward"]["last"] == logged(job, "objective/scores")[5]


def sample(model, inputs):
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    ids = model.generate(**prompt, max_new_tokens=5, do_sample=True, num_return_sequences=2)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


class InPrepare(transformers.Trainer):
    def _prepare_inputs(self, inputs):
        batch = sample(self.model, inputs)
        self.score()
        return batch | {"labels": batch["input_ids"]}


class InLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        batch = sample(model, inputs)
        self.score()
        return model(**batch, labels=batch["input_ids"]).loss


class InStep(transformers.Trainer):
    """As online DPO: it is given text, and scores between the forward and the backward pass."""

    def training_step(self, model, inputs, *_):
        batch = sample(model, self.processing_class(inputs, return_tensors="pt", padding=True))
        loss = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.mean()
        self.score()
        self.accelerator.backward(loss)
        return loss.detach()


class ShowingSamples(transformers.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        sample(model, inputs)
        return super().compute_loss(model, inputs, **kwargs)


class AroundTheModel(InStep):
    def training_step(self, model, inputs, *_):
        loss = model.model(self.processing_class(inputs, return_tensors="pt")["input_ids"])[
            0
        ].mean()
        self.accelerator.backward(loss)
        return loss.detach()


@dataclass
class WithGenerationSettings(transformers.TrainingArguments):
    max_new_tokens: int = 8


def by_hand(kind, directory, *callbacks, config=transformers.TrainingArguments, **arguments):
    ids = torch.randint(2, 8, (32, 3), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "attention_mask": row * 0 + 1, "labels": row} for row in ids]
    if issubclass(kind, InStep):
        data, arguments["data_collator"] = texts([3] * 32), list
    settings = {"gradient_accumulation_steps": 2, "remove_unused_columns": False}
    job = trainer_job(
        (kind, config), directory, *callbacks, settings=settings, train_dataset=data, **arguments
    )
    job.trainer.score = Stall(1)
    return job


@pytest.mark.parametrize("kind", [InPrepare, InLoss, InStep])
def test_any_trainer_that_trains_on_what_it_generates_is_understood(kind, tmp_path):
    job = by_hand(kind, tmp_path, sm.Mfu(peak=1e9)).run()
    assert counts(job) == job.witness.steps
    assert job.column("batch_size") == [16] * 5
    assert job.column("mfu") == [None] * 5
    assert job.summary["seconds"]["generation"] == approx(10, abs=0.05)
    assert job.summary["verdict"]["cause"] == "generation"
    assert not job.model._forward_pre_hooks
    assert "generate" not in vars(copy.deepcopy(job.model))


def test_a_device_times_generation_too_and_leaves_it_out_of_its_own_time(
    tmp_path, monkeypatch, clock
):
    SimulatedQueue(clock=clock.read).install(monkeypatch)
    job = by_hand(InLoss, tmp_path).run()
    steps = sm.read_run(job.run_dir).steps
    assert counts(job) == job.witness.steps
    assert list(steps["generation_ms"]) == approx([2000] * 5, abs=5)
    assert 0 < steps["gpu_ms"].max() < 5


def test_generation_in_the_fetch_is_not_blamed_on_the_loader(tmp_path):
    class InFetch(transformers.Trainer):
        def get_batch_samples(self, batches, *args):
            self.score()
            return super().get_batch_samples(batches, *args)

    verdict = by_hand(InFetch, tmp_path, config=WithGenerationSettings).run().summary["verdict"]
    assert (verdict["cause"], verdict["advice"]) == ("generation", "max_new_tokens=4")


@pytest.mark.parametrize("config", [transformers.TrainingArguments, WithGenerationSettings])
def test_generating_only_to_show_samples_is_no_rl(config, tmp_path):
    job = by_hand(ShowingSamples, tmp_path, config=config).run()
    assert [astuple(row) for row in counts(job)] == [(8, 24, 24)] * 5
    assert "generation" not in job.summary["seconds"]


def test_a_batch_that_cannot_be_seen_is_blank(tmp_path):
    job = by_hand(AroundTheModel, tmp_path, config=WithGenerationSettings)
    job.model.model._forward_pre_hooks.clear()
    job.run()
    assert job.column("batch_size") == job.column("forward_ms") == [None] * 5
    assert ["counts stay blank" in text for text in warnings_of(job)] == [True]


@pytest.mark.parametrize("kind", [InPrepare, InStep])
def test_nan_guard_replays_the_completions_without_generating_again(kind, tmp_path):
    def poison(module, args, output):
        return output * torch.nan if torch.is_grad_enabled() else output

    job = by_hand(kind, tmp_path, sm.NanGuard())
    job.model.model.norm.register_forward_hook(poison)
    with pytest.raises(sm.NonFiniteError, match=r"the output of model\.norm"):
        job.run()
    assert job.trainer.score.taken == approx(2, abs=0.01)


def offline(name, directory, *callbacks, **settings):
    """Every fourth sample is long, so most of a batch is padding."""
    answers = texts([30, 2, 2, 2] * 8)
    model, arguments = llama(), {}
    if name == "SFT":
        data = dataset(text=answers)
    elif name == "KTO":
        data = dataset(prompt=["a b"] * 32, completion=answers, label=[True, False] * 16)
    else:
        data = dataset(prompt=["a b"] * 32, chosen=answers, rejected=[a + " b" for a in answers])
    if name == "Reward":
        model = llama(transformers.LlamaForSequenceClassification, num_labels=1)
    elif name != "SFT":
        arguments["ref_model"] = llama()
    if settings.get("train_sampling_strategy") == "sequential":
        data = data.select(sorted(range(32), key=lambda place: len(answers[place])))
    stall = Stall(0.5)
    model.model.register_forward_pre_hook(lambda *_: stall())
    arguments |= {"model": model, "settings": {"max_steps": 8, **settings}, "train_dataset": data}
    return trainer_job(trl_classes(name), directory, *callbacks, **arguments).run()


def padding(job):
    return 1 - job.summary["units"] / job.summary["padded_units"]


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward", "SFT"])
def test_rows_are_true_and_the_advice_on_padding_works(name, tmp_path):
    job = offline(name, tmp_path / "before")
    assert counts(job) == job.witness.steps
    assert "generation" not in job.summary["seconds"]
    assert job.summary["verdict"]["cause"] == "padding"
    choices = [settings_in(each) for each in job.summary["verdict"]["advice"].split(", or ")]
    assert choices[0]
    for place, settings in enumerate(filter(None, choices)):
        assert padding(offline(name, tmp_path / str(place), **settings)) < padding(job) - 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": True, "max_length": 40},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 16},
        {"padding_free": True, "max_length": None},
    ],
)
def test_packed_sft_counts_its_sequences(settings, tmp_path):
    job = offline("SFT", tmp_path, max_steps=3, **settings)
    assert counts(job) == job.witness.steps


def test_prompts_that_the_batch_holds_apart_are_not_counted_again(tmp_path):
    orpo = pytest.importorskip("trl.experimental.orpo")
    answers = texts([5, 2, 3, 2] * 5)
    data = dataset(prompt=["a b"] * 20, chosen=answers, rejected=answers[::-1])
    job = trainer_job((orpo.ORPOTrainer, orpo.ORPOConfig), tmp_path, train_dataset=data).run()
    assert counts(job) == job.witness.steps
    assert "generation" not in job.summary["seconds"]


def test_peft_settings_are_among_the_options(tmp_path):
    lora = pytest.importorskip("peft").LoraConfig(
        r=2, lora_alpha=6, target_modules=["v_proj", "q_proj"], task_type="CAUSAL_LM"
    )
    job = grpo(tmp_path, peft_config=lora, settings={"max_steps": 2}).run()
    recorded = job.events("options")[0]["options"]["peft"]["default"]
    names = ("peft_type", "r", "lora_alpha", "target_modules")
    assert [recorded[name] for name in names] == ["LORA", 2, 6, ["q_proj", "v_proj"]]
    assert counts(job) == job.witness.steps
