"""A rollback ends where a script ends that restores and skips by hand, whatever interrupts it."""

import copy
import math
import os
import signal

import pytest
import torch

import stepmeter as sm
from stepmeter.analysis.reading import read_run
from stepmeter.checkpoint import in_place
from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.cli.report.charts import Charts
from stepmeter.store import commit
from support.endpoint import Endpoint
from support.mirrors import Bucket, wipe
from support.poison import (
    BURST,
    ROLLBACK,
    STEPS,
    TARGET,
    Poisonable,
    Sees,
    by_hand,
    guard,
    guarded,
    poisoned_data,
    poisoned_job,
    rollbacks_of,
)
from support.processes import Child, on_ranks, start_ranks, wait_until
from support.resuming import At, record_of, steps_in, warnings_of
from support.simulated_device import SimulatedQueue
from support.skips import with_scaler
from support.toy import same_weights
from support.trainers import Job


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def tensors_of(run):
    states = run.plan.optimizers[0].state.values()
    return [*run.model.state_dict().values(), *(t for state in states for t in state.values())]


def test_a_poisoned_run_ends_as_one_that_restores_and_skips_by_hand(adapter, tmp_path):
    addresses = Sees(lambda run: [each.data_ptr() for each in tensors_of(run)])
    run = guarded(adapter, tmp_path, addresses)
    assert same_weights(run.model, by_hand(adapter, tmp_path / "by-hand").model)
    [event] = run.events("rollback")
    assert (event["step"], event["to_step"]) == (ROLLBACK, TARGET)
    assert addresses.seen[ROLLBACK] == addresses.seen[ROLLBACK - 1]
    assert run.column("step") == list(range(1, STEPS + 1))
    assert run.column("lr") == pytest.approx([0.01 * 0.99**step for step in range(STEPS)])
    assert steps_in(run.run_dir) == [40, 48, 52]
    assert not warnings_of(run)

    seconds, rows = run.summary["seconds"], run.rows
    undone, kept = rows[TARGET:ROLLBACK], rows[:TARGET] + rows[ROLLBACK:]
    assert seconds["lost"] == pytest.approx(sum(r["step_ms"] for r in undone) / 1e3, abs=1e-4)
    assert seconds["forward"] == pytest.approx(sum(r["forward_ms"] for r in kept) / 1e3, abs=1e-4)
    assert min(seconds.values()) >= 0
    assert sum(seconds.values()) == pytest.approx(run.summary["wall_seconds"])


@pytest.mark.slow
def test_a_kill_before_during_or_after_the_rollback_changes_nothing(adapter, tmp_path):
    def doomed(moment):
        callbacks = [At(moment, die)] if isinstance(moment, int) else []
        if moment == "load":
            in_place._load = die
        elif moment == "save":
            publish = commit.publish
            commit.publish = lambda new, to: die() if "-39" in to.name else publish(new, to)
        guarded(adapter, tmp_path / str(moment), *callbacks, saving={"asynchronous": False})

    whole, expected = guarded(adapter, tmp_path), by_hand(adapter, tmp_path / "by-hand").model
    for moment in (30, ROLLBACK, "load", "save", ROLLBACK + 1):
        assert Child(doomed, moment).wait() == -signal.SIGKILL
        run = guarded(adapter, tmp_path / str(moment))
        assert same_weights(run.model, expected), moment
        assert rollbacks_of(run) == [(ROLLBACK, TARGET)]
        assert record_of(run.run_dir) == record_of(whole.run_dir)
        assert min(run.summary["seconds"].values()) >= 0
        assert not any("differ" in text for text in warnings_of(run))


@pytest.mark.parametrize("step", [ROLLBACK - 2, ROLLBACK - 1, ROLLBACK])
def test_a_pause_while_the_rollback_is_pending_changes_nothing(step, tmp_path):
    with pytest.raises(SystemExit):
        guarded("loop", tmp_path, At(step, lambda run: run.request_pause()))
    run = guarded("loop", tmp_path)
    assert [event["step"] for event in run.events("rollback")] == [ROLLBACK]
    assert same_weights(run.model, by_hand("loop", tmp_path / "by-hand").model)


@pytest.mark.slow
def test_two_ranks_roll_back_together_also_after_a_kill(adapter, tmp_path):
    def doomed(rank):
        guarded(adapter, tmp_path / "killed", At(ROLLBACK, die), saving={"asynchronous": False})

    def main(rank):
        runs = []
        for name in ("whole", "killed"):
            runs.append(guarded(adapter, tmp_path / name))
            # Lightning removes it after a fit.
            os.environ["WORLD_SIZE"] = "2"
        expected = by_hand(adapter, tmp_path / "by-hand").model
        return [(same_weights(run.model, expected), rollbacks_of(run)) for run in runs]

    assert all(child.wait() for child in start_ranks(doomed, tmp_path / "store"))
    assert on_ranks(main) == [[(True, [(ROLLBACK, TARGET)])] * 2] * 2


def test_steps_that_arrive_late_roll_back_at_the_same_step(adapter, tmp_path, monkeypatch):
    SimulatedQueue().install(monkeypatch)
    run = guarded(adapter, tmp_path)
    assert rollbacks_of(run) == [(ROLLBACK, TARGET)]
    assert same_weights(run.model, by_hand(adapter, tmp_path / "by-hand").model)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_fused_optimizer_on_a_gpu_gets_its_state_back(adapter, precision, tmp_path):
    def look(run):
        scale = precision and run.plan.scaler.state_dict()
        return [each.tolist() for each in tensors_of(run)], scale

    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), 0.01, fused=True)

    states = Sees(look)
    run = guarded(
        adapter, tmp_path, states, device="cuda", precision=precision, optimizer=optimizer
    )
    [(step, to_step)] = rollbacks_of(run)
    assert states.seen[step] == states.seen[to_step]


def test_timed_saves_leave_the_step_of_the_rollback_as_it_is(tmp_path):
    weights = Sees(lambda run: copy.deepcopy(run.model.state_dict()))
    saving = {"every_steps": None, "every_seconds": 1e-6, "asynchronous": False}
    run = guarded("loop", tmp_path, weights, saving=saving)
    [(step, to_step)] = rollbacks_of(run)
    assert (step, to_step) == (ROLLBACK, 26)
    assert same_weights(weights.seen[step], weights.seen[to_step])


def test_a_new_level_of_the_gradient_norm_alone_is_not_rolled_back(tmp_path):
    def steepen(run):
        run.model.head.weight.register_hook(lambda gradient: gradient * 1000)

    run = guarded("loop", tmp_path, At(32, steepen), data=poisoned_data(STEPS, (), ()))
    assert [event["step"] for event in run.events("new_level")] == [37]
    assert not rollbacks_of(run)


def test_the_scaler_goes_back(adapter, tmp_path):
    scalers = Sees(lambda run: run.plan.scaler.state_dict())
    run = with_scaler(poisoned_job(adapter, tmp_path, guard(), sm.Checkpoint(8), scalers)).run()
    [(step, to_step)] = rollbacks_of(run)
    assert scalers.seen[step - 1] != scalers.seen[to_step] == scalers.seen[step]


def test_a_rollback_at_an_epochs_end_and_beside_a_best_checkpoint(adapter, tmp_path):
    def damage(run):
        next(run.model.buffers()).add_(100)

    weights = Sees(lambda run: copy.deepcopy(run.model.state_dict()))
    saving = {"every_steps": None, "monitor": "val_loss"}
    data = poisoned_data(13, (), ())
    settings = {"data": data, "val_data": data[:4], "epochs": 4, "saving": saving}
    run = guarded(adapter, tmp_path, weights, At(32, damage), **settings)
    assert rollbacks_of(run) == [(39, 26)]
    assert same_weights(weights.seen[39], weights.seen[26])
    assert same_weights(run.model, guarded(adapter, tmp_path, **settings).model)


def test_a_creep_under_the_limit_is_undone_too(tmp_path):
    def creep(run):
        if run.step >= 40:
            next(run.model.buffers()).add_(0.03 if run.step < 55 else 100 * (run.step == 55))

    creeping = Sees(lambda run: None if run.totals.rollbacks else creep(run))
    options = {"saving": {"every_steps": 2}, "guarding": {"max_skips": 20}}
    run = guarded("loop", tmp_path, creeping, data=poisoned_data(90, (), ()), **options)
    [(_, to_step)] = rollbacks_of(run)
    assert to_step <= 44 < run.events("spike")[0]["step"] - 5


def test_weights_that_are_not_finite_are_rolled_back(tmp_path):
    run = guarded("loop", tmp_path, data=poisoned_data(damage=(31,), amount=math.nan))
    assert rollbacks_of(run) == [(ROLLBACK, TARGET)]
    assert same_weights(run.model, by_hand("loop", tmp_path / "by-hand").model)


def test_a_burst_that_ends_by_itself_is_only_skipped(tmp_path):
    data = poisoned_data(damage=())
    run = guarded("loop", tmp_path, data=data)
    expected = by_hand("loop", tmp_path / "by-hand", {BURST[-1]: BURST[0] - 1}, data=data)
    assert not rollbacks_of(run)
    assert same_weights(run.model, expected.model)


def test_few_checkpoints_are_held_however_many_are_saved_during_the_rise(tmp_path):
    on_disk = Sees(lambda run: len(steps_in(run.dir)))
    saving, data = {"every_steps": 2, "asynchronous": False}, poisoned_data(66, ())
    run = guarded("loop", tmp_path, on_disk, saving=saving, guarding={"max_skips": 30}, data=data)
    assert rollbacks_of(run) == [(63, 26)]
    assert max(on_disk.seen.values()) <= 7


def test_an_undone_checkpoint_is_never_a_target_and_the_cap_holds(tmp_path):
    data = poisoned_data(95, (), (31, 56, 82))
    guarding = {"max_rollbacks": 2, "rollback_margin_steps": 20}
    run = guarded("loop", tmp_path, saving={"keep_last": None}, guarding=guarding, data=data)
    # By the margin alone the second would go to step 32, whose weights are damaged.
    assert rollbacks_of(run) == [(39, 8), (64, 39)]
    [refusal] = run.events("no_rollback")
    assert refusal["step"] == 88
    assert "reached max_rollbacks=2" in refusal["reason"]
    assert run.events("skip")[-1]["step"] <= 90


def test_a_rise_that_remains_is_the_new_level(tmp_path):
    run = guarded("loop", tmp_path, data=poisoned_data(70, range(32, 71), ()))
    assert rollbacks_of(run) == [(ROLLBACK, TARGET)]
    [warning] = warnings_of(run)
    assert "after the rollback at step 39, so the rise may come from the data" in warning
    assert run.events("skip")[-1]["step"] <= ROLLBACK


@pytest.mark.parametrize(
    ("every_steps", "reason"), [(32, "no checkpoint is old enough"), (8, "cannot read")]
)
def test_without_a_checkpoint_from_before_the_rise_training_goes_on(every_steps, reason, tmp_path):
    def damage_target(run):
        for path in run.dir.glob(f"checkpoint-{TARGET}.ckpt"):
            path.write_bytes(path.read_bytes()[:100])

    run = guarded("loop", tmp_path, At(36, damage_target), saving={"every_steps": every_steps})
    [refusal] = run.events("no_rollback")
    assert refusal["step"] == ROLLBACK
    assert reason in refusal["reason"]
    assert not rollbacks_of(run)
    assert not run.events("rollback")
    assert run.summary["ended"]["cause"] == "finished"


def test_a_load_that_does_not_take_is_an_error_and_saves_nothing(adapter, tmp_path):
    model = Poisonable()
    model.register_load_state_dict_post_hook(lambda model, keys: model.gain.fill_(2) and None)
    model.register_state_dict_post_hook(
        lambda _, state, prefix, meta: _copy(state, prefix + "gain")
    )
    with pytest.raises(CheckpointError, match=r"Could not roll back.*gain differs"):
        guarded(adapter, tmp_path, model=model)
    run = Job(adapter, tmp_path)
    assert not run.events("rollback")
    assert steps_in(run.run_dir) == [TARGET, 32]


def _copy(state, name):
    state[name] = state[name].clone()


def test_the_mirror_keeps_the_target_for_a_new_machine(tmp_path, monkeypatch):
    bucket = Bucket(tmp_path / "bucket", monkeypatch)
    options = {"saving": {"every_steps": 6, "mirror": bucket.url}, "mirror": bucket.url}
    with pytest.raises(SystemExit):
        guarded("loop", tmp_path, At(37, lambda run: run.request_pause()), **options)
    assert TARGET in bucket.steps
    wipe(tmp_path)
    run = guarded("loop", tmp_path, **options)
    assert same_weights(run.model, by_hand("loop", tmp_path / "by-hand").model)
    assert bucket.steps == steps_in(run.run_dir)
    assert TARGET not in bucket.steps


@pytest.mark.slow
def test_a_kill_and_a_wiped_disk_leave_the_target_in_the_mirror(adapter, tmp_path, monkeypatch):
    def die_once_uploaded(run):
        wait_until(lambda: 36 in bucket.steps)
        die()

    bucket = Bucket(tmp_path / "bucket", monkeypatch)
    saving = {"every_steps": 6, "keep_last": 1, "mirror": bucket.url}
    options = {"saving": saving, "mirror": bucket.url}
    Child(lambda: guarded(adapter, tmp_path, At(38, die_once_uploaded), **options)).wait()
    wipe(tmp_path)
    run = guarded(adapter, tmp_path, resumed := Sees(lambda run: run.first_step), **options)
    assert (resumed.seen[ROLLBACK], run.events("rollback")[-1]["to_step"]) == (36, TARGET)
    assert same_weights(run.model, by_hand(adapter, tmp_path / "by-hand").model)


def test_the_rollback_is_printed_sent_and_marked(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Endpoint() as endpoint:
        run = guarded("loop", tmp_path, sm.Notify(endpoint.url, on="rollback"), options={})
        wait_until(lambda: endpoint.titles)
    assert endpoint.titles == [f"{tmp_path.name}/run rolled back from step 39 to 24"]
    printed = "".join(capsys.readouterr())
    assert "new normal" not in printed
    assert "rolled back to step 24 after step 39" in printed
    assert "rollback    at step 39, to step 24 · 15 steps undone" in printed
    [shown] = Charts({"run": read_run(run.run_dir)}).data()["runs"]
    [mark] = [each for each in shown["marks"] if each["name"] == "rollback"]
    assert (mark["x"], mark["text"]) == ([39], ["rolled back to step 24"])
    [mark] = [each for each in shown["marks"] if each["name"] == "skipped"]
    assert mark["x"] == [event["step"] for event in run.events("skip")] != []


def test_it_needs_a_checkpoint(adapter, tmp_path):
    run = poisoned_job(adapter, tmp_path, guard())
    with pytest.raises(ValueError, match=r"Add sm\.Checkpoint"):
        run.run()
    assert same_weights(run.model, Poisonable())


def test_checkpoints_without_optimizer_state_are_refused(tmp_path):
    model = Poisonable()
    with pytest.raises(ValueError, match="cannot roll back, because save_only_model is set"):
        guarded("transformers", tmp_path, model=model, trainer_options={"save_only_model": True})
    assert same_weights(model, Poisonable())


def test_a_sharded_optimizer_is_refused(tmp_path):
    def zero(model):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)

    def main(rank):
        with pytest.raises(ValueError, match="cannot roll back, because ZeroRedundancyOptimizer"):
            guarded("loop", tmp_path, optimizer=zero)

    on_ranks(main, count=1)
