"""DeepSpeed on two gloo ranks. Each test runs all its cases in one pair of processes."""

import functools
import itertools
import math
import os
import runpy
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stepmeter as sm
from stepmeter.checkpoint.finite_check import FiniteCheck
from stepmeter.checkpoint.sharded.writing import Part
from stepmeter.records.spikes import Limits, SpikeRule
from support.processes import on_ranks, start_ranks
from support.resuming import At, path_of, record_of, warnings_of
from support.simulated_device import SimulatedQueue
from support.toy import same_weights, scripted_validation, sentences
from support.zero import (
    OWN_OPTIMIZER,
    OWN_SCHEDULER,
    Witness,
    allow_cpu,
    deepspeed,
    job,
    whole_weights,
)

pytestmark = pytest.mark.slow

ALL_SETUPS = list(itertools.product(range(4), (None, "bf16", "fp16")))
HAS_TINY_UPDATES = deepspeed.__version__.startswith("0.18.")
"""There, in bf16 without ZeRO's optimizer, DeepSpeed divides by a scale that it never applied."""
if HAS_TINY_UPDATES:
    ALL_SETUPS.remove((0, "bf16"))
SETUPS = [(0, None), (1, "fp16"), (2, "bf16"), (3, "bf16")]
"""The ZeRO stage and the precision."""
SLOW_SETUPS = [(1, "fp16"), (3, "bf16")]
if os.environ.get("STEPMETER_ALL_SETUPS"):
    SETUPS = SLOW_SETUPS = ALL_SETUPS
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
OFFLOAD = {
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 1000,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
    },
    "zero_force_ds_cpu_optimizer": False,
}


def for_each(cases, check, directory):
    """Call `check(folder, *case)` on both ranks."""

    def on_rank(rank):
        allow_cpu()
        for number, case in enumerate(cases):
            try:
                check(directory / str(number), *case)
            except BaseException as error:
                raise AssertionError(f"rank {rank}, case {case}") from error

    on_ranks(on_rank, seconds=300)


def assert_rows_are_true(run):
    for row, truth in zip(run.rows, run.true_rows(), strict=True):
        assert {name: row[name] for name in truth} == approx(truth, rel=1e-4)


def poisoned(batch, what):
    """A model whose loss, or only its gradient, is NaN in one batch of rank 1."""
    model, bad = Witness(), []

    def is_bad(module, args):
        if (dist.get_rank(), model.batches) == (1, batch):
            bad.append(args[0].clone())
        model.is_bad = bool(bad) and torch.equal(args[0], bad[0])

    def poison(module, args, output):
        if not model.is_bad:
            return output
        # The square root's slope at 0 is infinite.
        return output * math.nan if what == "loss" else output + (output * 0).abs().sqrt()

    model.embedding.register_forward_pre_hook(is_bad)
    model.hidden.register_forward_hook(poison)
    return model


def test_rows_are_true_and_the_weights_are_those_of_a_plain_run(trainer, tmp_path):
    def check(folder, stage, precision, config=None):
        settings = {"stage": stage, "precision": precision, "config": config, "accumulate": 2}
        run = job(trainer, folder, **settings).run()
        assert len(run.rows) == 3
        assert_rows_are_true(run)
        assert not warnings_of(run)
        assert run.events("options")[0]["parameters"] == 616
        assert run.events("memory")[0]["gradients_bytes"] is None
        if (stage, precision) in SETUPS:
            plain = job(trainer, folder / "plain", monitored=False, **settings).run()
            assert same_weights(whole_weights(run.model), whole_weights(plain.model))

    for_each([*ALL_SETUPS, (1, "bf16", FP32_SUMS), (2, "bf16", OFFLOAD)], check, tmp_path)


def test_rows_are_true_on_a_device_that_runs_behind(trainer, tmp_path, monkeypatch):
    def check(folder, stage, precision):
        SimulatedQueue(seed=dist.get_rank()).install(monkeypatch)
        assert_rows_are_true(job(trainer, folder, stage=stage, precision=precision).run())

    for_each([(0, None), (2, "fp16")], check, tmp_path)


def test_the_norm_is_from_before_clipping(trainer, tmp_path):
    def check(folder, stage, precision):
        settings = {"stage": stage, "precision": precision, "steps": 1}
        free = job(trainer, folder / "free", **settings).run().true_rows()
        run = job(trainer, folder / "clipped", clip=0.01, **settings).run()
        assert run.true_rows()[0]["grad_norm"] == approx(0.01, rel=1e-2)
        assert run.column("grad_norm") == approx([free[0]["grad_norm"]], rel=1e-4)

    for_each([(0, None), (2, "fp16")], check, tmp_path)


def test_the_update_is_timed_as_the_optimizer(trainer, tmp_path, monkeypatch):
    def check(folder, stage):
        now = [0.0]

        def take_a_second(*_):
            now[0] += 1

        monkeypatch.setattr("stepmeter.engine.clock.perf_counter", lambda: now[0])
        with register_optimizer_step_pre_hook(take_a_second):
            run = job(trainer, folder, stage=stage, accumulate=2).run()
        # ZeRO-3 steps once for each parameter group.
        assert run.column("optimizer_ms") == run.column("step_ms") == [now[0] * 1000 / 3] * 3
        assert now[0] >= 3

    for_each([(0,), (3,)], check, tmp_path)


def test_the_learning_rate_is_the_one_that_moved_the_weights(trainer, tmp_path):
    def ours():
        return [sm.LearningRateScheduler(sm.schedules.WarmupCosine(0.03, warmup_steps=2))]

    def phases():
        stages = [sm.Phase(str(lr), 3, schedule=sm.schedules.Constant(lr)) for lr in (0.02, 0.01)]
        return [sm.Phases(*stages)]

    cosine = sm.schedules.WarmupCosine(0.03, warmup_steps=2).resolve(6)

    def check(folder, stage, config, callbacks, expected):
        run = job(trainer, folder, *callbacks(), stage=stage, config=config).run()
        assert_rows_are_true(run)
        assert len(set(run.column("lr"))) > 1
        assert expected is None or run.column("lr") == approx(expected)

    cases = [
        (2, OWN_OPTIMIZER | OWN_SCHEDULER, list, None),
        (3, OWN_SCHEDULER, list, None),
        (1, None, ours, [cosine(step) for step in range(6)]),
        (3, OWN_OPTIMIZER, ours, [cosine(step) for step in range(6)]),
        (2, OWN_OPTIMIZER, phases, [0.02] * 3 + [0.01] * 3),
    ]
    for_each(cases, check, tmp_path)


def test_a_rollback_is_refused_before_step_one(trainer, tmp_path):
    def check(folder, callback):
        run = job(trainer, folder, callback, sm.Checkpoint())
        with pytest.raises(ValueError, match="cannot roll back, because DeepSpeed"):
            run.run()
        assert not run.model.batches

    for_each([(sm.SpikeGuard("rollback"),)], check, tmp_path)


def test_what_cannot_be_done_is_refused_before_step_one(trainer, tmp_path):
    def check(folder, callback, config, words):
        run = job(trainer, folder, callback, config=config)
        with pytest.raises(ValueError, match=words):
            run.run()
        assert not run.model.batches

    schedule = sm.LearningRateScheduler(sm.schedules.Constant(0.1))
    cases = [(schedule, OWN_OPTIMIZER | OWN_SCHEDULER, "the trainer's WarmupLR")]
    if hasattr(deepspeed.runtime.engine.DeepSpeedEngine, "zero_compute_grad_norm"):
        without_norm = {"zero_optimization": {"stage": 2, "compute_grad_norm": False}}
        cases.append((sm.NanGuard(), without_norm, "NanGuard .* compute_grad_norm is off"))
        cases.append((sm.SpikeGuard(), without_norm, "SpikeGuard .* compute_grad_norm is off"))
    for_each(cases, check, tmp_path)


def test_a_plateau_and_an_early_stop_act_on_deepspeeds_own_schedule(trainer, tmp_path):
    def check(folder):
        config = OWN_OPTIMIZER | OWN_SCHEDULER
        plain = job(trainer, folder / "plain", config=config).run().column("lr")
        callbacks = (
            sm.EarlyStopping(patience=3),
            sm.LearningRateScheduler(sm.schedules.ReduceOnPlateau(patience=1, factor=0.5)),
        )
        model = Witness(scripted_validation([5, 4, 6, 8, 10, 12]))
        settings = {"val_data": sentences(4), "val_every_steps": 1, "model": model}
        run = job(trainer, folder, *callbacks, config=config, **settings).run()
        assert_rows_are_true(run)
        assert run.column("lr") == approx([*plain[:4], plain[4] / 2])
        assert run.summary["ended"]["cause"] == "stopped"

    for_each([()], check, tmp_path)


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_the_guard_keeps_the_weights_healthy(trainer, action, tmp_path):
    def check(folder, stage, precision, what, config=None):
        model, before = poisoned(4, what), {}
        note = At(2, lambda run: before.update(whole_weights(model)))
        settings = {"stage": stage, "precision": precision, "config": config, "accumulate": 2}
        run = job(trainer, folder, sm.NanGuard(action), note, model=model, **settings)
        after = {}
        if action == "raise":
            with pytest.raises(sm.NonFiniteError, match=f"{what} is not finite at step 2") as error:
                run.run()
            assert what != "loss" or "rank 1: the output of" in str(error.value), error.value
            after = whole_weights(model)
        else:
            run.callbacks += (At(3, lambda run: after.update(whole_weights(model))),)
            run.run()
            assert [event["step"] for event in run.events("skip")] == [2]
            assert [math.isfinite(norm) for norm in run.column("grad_norm")] == [True, False, True]
            last = whole_weights(model)
            assert all(weight.isfinite().all() for weight in last.values())
            assert not same_weights(last, before)
        assert same_weights(after, before)

    cases = [(*setup, "loss") for setup in SETUPS]
    cases += [(*setup, "gradient") for setup in SETUPS if setup[1] != "fp16"]
    cases += [(2, "bf16", "gradient", OFFLOAD)]
    cases += [] if HAS_TINY_UPDATES else [(1, "bf16", "gradient", FP32_SUMS)]
    for_each(cases, check, tmp_path)


@pytest.mark.slow
def test_a_spikes_update_is_left_out(trainer, tmp_path, monkeypatch):
    def check(folder, stage):
        model, weights = Witness(), []
        notes = [At(step, lambda run: weights.append(whole_weights(model))) for step in (1, 2, 3)]
        run = job(trainer, folder, sm.SpikeGuard(), *notes, model=model, stage=stage).run()
        assert [event["step"] for event in run.events("skip")] == [2]
        assert not same_weights(*weights[:2])
        assert same_weights(*weights[1:])

    monkeypatch.setattr(
        SpikeRule, "limits", lambda rule, step, epoch: Limits(0.0 if step == 2 else math.inf)
    )
    for_each([(0,), (2,)], check, tmp_path)


def test_an_ordinary_overflow_is_a_row_and_no_fault(trainer, tmp_path):
    def check(folder, stage):
        config = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
        run = job(trainer, folder, sm.NanGuard(), stage=stage, precision="fp16", config=config)
        applied = [math.isfinite(norm) for norm in run.run().column("grad_norm")]
        assert len(applied) == 6
        assert 0 < sum(applied) == len(run.truth) < 6
        assert not run.events("skip")

    for_each([(2,), (3,)], check, tmp_path)


def test_a_resume_is_exact(trainer, tmp_path):
    def check(folder, stage, precision, config):
        def make(name, **more):
            settings = {"stage": stage, "precision": precision, "config": config, "epochs": 2}
            settings |= {"shuffle": True, "accumulate": 2, "val_data": sentences(4)}
            return job(trainer, folder / name, sm.Checkpoint(every_steps=1), **settings, **more)

        def fail(run):
            raise ZeroDivisionError

        whole = make("whole").run()
        for step in (3, 4):
            broken = make("broken", resume=sm.latest_checkpoint(folder / "broken" / "run"))
            broken.callbacks += (At(step, fail),)
            with pytest.raises(ZeroDivisionError):
                broken.run()
            dist.barrier()
        resumed = make("broken", resume=sm.latest_checkpoint(broken.run_dir)).run()
        assert len(resumed.truth) == 3
        assert record_of(resumed.run_dir) == record_of(whole.run_dir)
        assert same_weights(whole_weights(resumed.model), whole_weights(whole.model))
        assert not warnings_of(resumed)

    configs = itertools.cycle(
        [OWN_OPTIMIZER | OWN_SCHEDULER, None, OWN_OPTIMIZER, None, OWN_SCHEDULER]
    )
    for_each([(*setup, next(configs)) for setup in SLOW_SETUPS], check, tmp_path)


def test_a_save_is_written_while_training_goes_on_and_loads_without_stepmeter(trainer, tmp_path):
    went_on, first_non_finite = threading.Event(), FiniteCheck.first_non_finite

    def after_the_next_step(*args):
        assert threading.current_thread() is threading.main_thread() or went_on.wait(60)
        return first_non_finite(*args)

    def check(folder, stage):
        went_on.clear()
        FiniteCheck.first_non_finite = after_the_next_step
        callbacks = sm.Checkpoint(every_steps=3), At(5, lambda run: went_on.set())
        settings = {"stage": stage, "epochs": 2}
        ours = job(trainer, folder / "ours", *callbacks, **settings, data=sentences(12))
        ours.model.dropout.p = 0
        assert [event["asynchronous"] for event in ours.run().events("checkpoint")] == [True, False]
        resume = str(path_of(ours, 3))
        plain = job(trainer, folder / "plain", **settings, data=ours.data, resume=resume)
        plain.monitored, plain.model.dropout.p = False, 0
        assert same_weights(whole_weights(plain.run().model), whole_weights(ours.model))
        assert len(plain.truth) == 3

    for_each([(0,), (2,), (3,)], check, tmp_path)


def test_deepspeeds_converter_gives_the_weights(trainer, tmp_path):
    def check(folder, stage):
        run = job(trainer, folder, sm.Checkpoint(), stage=stage).run()
        script = runpy.run_path(str(path_of(run, 6) / "zero_to_fp32.py"))
        saved = script["get_fp32_state_dict_from_zero_checkpoint"](str(path_of(run, 6)))
        weights = {name.removeprefix("model."): each for name, each in saved.items()}
        assert same_weights(weights, whole_weights(run.model))

    for_each([(2,), (3,)], check, tmp_path)


def test_a_run_that_is_killed_while_it_saves_goes_on_from_the_save_before(trainer, tmp_path):
    def make(name):
        resume = sm.latest_checkpoint(tmp_path / name / "run")
        saving = sm.Checkpoint(every_steps=2)
        return job(trainer, tmp_path / name, saving, stage=3, shuffle=True, resume=resume)

    def die_in_the_second_save(rank):
        allow_cpu()
        run, write = make("killed"), Part.write

        def write_and_die(part, staged, plans):
            written = write(part, staged, plans)
            if staged.name.startswith("checkpoint-4"):
                os.kill(os.getpid(), signal.SIGKILL)
            return written

        Part.write = functools.wraps(write)(write_and_die)
        run.run()

    ranks = start_ranks(die_in_the_second_save, tmp_path / "store")
    assert -signal.SIGKILL in [rank.wait() for rank in ranks]

    def check(folder):
        whole, resumed = make("whole").run(), make("killed").run()
        assert len(resumed.truth) == 4
        assert record_of(resumed.run_dir) == record_of(whole.run_dir)
        assert same_weights(whole_weights(resumed.model), whole_weights(whole.model))

    for_each([()], check, tmp_path)


def test_the_best_weights_are_restored(trainer, tmp_path):
    def check(folder, stage, precision):
        model, best = Witness(scripted_validation([5, 2, 3, 4])), {}
        note = At(3, lambda run: best.update(whole_weights(model)))
        settings = {"val_data": sentences(4), "val_every_steps": 1, "steps": 4, "model": model}
        saving = sm.Checkpoint(monitor="val_loss", restore_best=True)
        run = job(trainer, folder, saving, note, stage=stage, precision=precision, **settings).run()
        assert same_weights(whole_weights(model), best)
        assert not warnings_of(run)

    for_each(SLOW_SETUPS, check, tmp_path)


def test_tensors_are_measured_or_said_to_be_left_out(trainer, tmp_path):
    def measure(folder, stage, precision):
        data = [torch.utils.data.default_collate(sentences(2, seed=1))]
        callbacks = (
            sm.TensorStats(modules="*hidden"),
            sm.LanguageModelStats(),
            sm.Validation(lambda model, batch: getattr(model, "model", model)(**batch), data, 1),
            sm.Mfu(peak=1e9),
        )
        run = job(trainer, folder, *callbacks, stage=stage, precision=precision, steps=4).run()
        [sizes] = run.events("abs_max")[0]["modules"].values()
        values = {name: value for step, name, value in run.metrics if step == 1}
        return sizes | values | {"flops": run.summary["speed_of_light"]["flops"]}, warnings_of(run)

    def check(folder):
        truth, said = measure(folder / "whole", 0, None)
        assert not said
        assert {"weight_grad_norm", "val_loss", "logsumexp_max"} < truth.keys()
        cases = [(0, "fp16", "_grad"), (2, "fp16", "weight_grad"), (3, None, "weight")]
        for stage, precision, left_out in cases:
            found, [text] = measure(folder / str(stage), stage, precision)
            assert text.startswith("TensorStats leaves out the")
            expected = {k: v for k, v in truth.items() if left_out not in k}
            if not stage:
                # DeepSpeed's update is 16 times too small there.
                del expected["val_loss"], found["val_loss"]
            assert found == approx(expected, rel=1e-2)

    for_each([()], check, tmp_path)


def test_lightnings_rows_follow_deepspeed_across_an_epochs_end(tmp_path):
    """Five batches an epoch, two a step: Lightning counts six steps, and DeepSpeed takes five."""

    def check(folder, every_steps, step, is_exact):
        def make(**more):
            schedule = sm.LearningRateScheduler(sm.schedules.WarmupCosine(0.03, warmup_steps=1))
            saving = sm.Checkpoint(every_steps, keep_last=None)
            settings = {"data": sentences(20), "accumulate": 2, "epochs": 2}
            return job("lightning", folder, schedule, saving, **settings, **more)

        run = make().run()
        assert_rows_are_true(run)
        cosine = sm.schedules.WarmupCosine(0.03, warmup_steps=1).resolve(5)
        assert run.column("lr") == approx([cosine(step) for step in range(5)])
        assert run.summary["ended"]["cause"] == "finished"
        weights = whole_weights(run.model)
        again = make(resume=str(run.run_dir / f"checkpoint-{step}.ckpt")).run()
        is_said = any("may differ" in text for text in warnings_of(again))
        assert same_weights(whole_weights(again.model), weights) == is_exact != is_said

    for_each([(3, 3, True), (None, 2, False)], check, tmp_path)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="it needs Linux's /proc")
def test_the_best_weights_are_restored_without_a_shared_disk(trainer, tmp_path):
    def check(folder):
        (node := folder / str(dist.get_rank())).mkdir(parents=True)
        os.chdir(node)
        model, best = Witness(scripted_validation([5, 2, 3, 4])), {}
        note = At(3, lambda run: best.update(whole_weights(model)))
        settings = {"val_data": sentences(4), "val_every_steps": 1, "steps": 4, "model": model}
        saving = sm.Checkpoint(monitor="val_loss", restore_best=True)
        job(trainer, Path("/proc/self/cwd"), saving, note, stage=3, **settings).run()
        assert same_weights(whole_weights(model), best)

    for_each([()], check, tmp_path)
