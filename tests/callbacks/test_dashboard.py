import lightning.pytorch
import pytest
import transformers
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers.integrations import TensorBoardCallback

import stepmeter as sm
from stepmeter.callbacks.dashboard import Dashboard
from stepmeter.lightning import Monitor
from support.processes import on_ranks
from support.simulated_device import SimulatedQueue
from support.toy import same_weights, sentences
from support.trainers import Job, Module, lightning_trainer, read_csv

TIMES = ("step_ms", "data_ms", "forward_ms", "backward_ms", "optimizer_ms")


def logging_job(kind, directory, *callbacks, every=3, **settings):
    if kind == "transformers":
        options = {"logging_strategy": "steps", "logging_steps": every, "report_to": "tensorboard"}
    else:
        logger = lightning.pytorch.loggers.TensorBoardLogger(directory / "board")
        options = {"logger": logger, "log_every_n_steps": every}
    settings = {"data": sentences(40), "trainer_options": options, **settings}
    return Job(kind, directory, (Dashboard(), *callbacks), **settings)


def curves(directory, ours=True):
    """Each name's (step, value) pairs in the TensorBoard files."""
    found = {}
    for path in sorted(directory.rglob("events.out.tfevents.*")):
        events = EventAccumulator(str(path)).Reload()
        for tag in events.Tags()["scalars"]:
            if ("stepmeter/" in tag) == ours:
                points = [(point.step, point.value) for point in events.Scalars(tag)]
                found.setdefault(tag.rpartition("stepmeter/")[2], []).extend(points)
    return found


def assert_figures_cover_their_intervals(job, ends):
    """Lightning files step n under n - 1."""
    figures, rows, shift = curves(job.directory), job.rows, job.kind == "lightning"
    expected = {}
    for start, end in zip([0, *ends], ends, strict=False):
        part = rows[start:end]
        seconds = sum(row["step_ms"] for row in part) / 1e3
        values = {name: sum(row[name] for row in part) / len(part) for name in TIMES}
        values["samples_per_second"] = sum(row["batch_size"] for row in part) / seconds
        values["tokens_per_second"] = sum(row["units"] for row in part) / seconds
        if part[0]["mfu"] is not None:
            values["mfu"] = sum(row["mfu"] * row["step_ms"] for row in part) / 1e3 / seconds
        for name, value in values.items():
            expected.setdefault(name, []).append((end - shift, approx(value, rel=2e-3, abs=1e-3)))
    assert figures == expected


@pytest.mark.parametrize("late", [False, True])
def test_tensorboard_gets_each_interval_s_figures_under_its_last_step(
    trainer, tmp_path, monkeypatch, late
):
    if late:
        SimulatedQueue(eagerness=0).install(monkeypatch)
    mfu = sm.Mfu(1e6, per="sample", peak=1e10)
    job = logging_job(trainer, tmp_path, mfu, accumulate=2, epochs=2).run()
    assert "mfu" in curves(tmp_path)
    assert_figures_cover_their_intervals(job, [3, 6, 9])
    assert job.metrics == []


def test_the_figures_share_their_steps_with_the_trainer_s_own_curves(trainer, tmp_path):
    job = logging_job(trainer, tmp_path).build()
    if trainer == "lightning":
        job.module.on_train_batch_end = lambda out, *_: job.module.log("train/loss", out["loss"])
    job.run()
    own, ours = curves(tmp_path, ours=False)["train/loss"], curves(tmp_path)["step_ms"]
    assert [step for step, _ in ours] == [step for step, _ in own]
    assert "mfu" not in curves(tmp_path)


def test_hugging_face_s_history_calls_and_weights_are_unchanged(tmp_path):
    class Strict(TensorBoardCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            self.steps = [*getattr(self, "steps", []), state.global_step]

    def run(name, monitored):
        job = logging_job("transformers", tmp_path / name, monitored=monitored, val_every_steps=4)
        job.val_data, job.trainer_callbacks = sentences(4), (strict := Strict(),)
        history = [
            {key: None if key.endswith(("runtime", "second")) else v for key, v in entry.items()}
            for entry in job.run().trainer.state.log_history
        ]
        assert "on_log" not in vars(strict)
        return job.model, history, strict.steps

    ours, plain = run("ours", True), run("plain", False)
    assert ours[1:] == plain[1:]
    assert same_weights(ours[0], plain[0])


def test_logging_adds_no_wait_for_the_device(trainer, tmp_path, monkeypatch):
    def unfinished_waits(name, logs):
        queue, waits = SimulatedQueue(eagerness=0).install(monkeypatch), []
        queue.on_wait = lambda event: event.done or waits.append(queue.recorded - event.order)

        class Trainer(transformers.TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                log = job.trainer.log
                job.trainer.log = lambda *args: (read_loss(), log(*args))

        def read_loss():
            for _ in range(1000):
                queue.advance()

        job = logging_job(trainer, tmp_path / name)
        job.trainer_callbacks = (Trainer(),) if trainer == "transformers" else ()
        if not logs:
            job.callbacks, job.options = (), {"defaults": False}
        job.run()
        return waits

    assert unfinished_waits("on", True) == unfinished_waits("off", False)
    assert len(curves(tmp_path / "on")["step_ms"]) == 3


def test_without_a_logger_no_hook_runs_in_a_step(adapter, tmp_path):
    class Spy(sm.Callback):
        def on_epoch_end(self, epoch):
            hooks = job.monitor.engine.hooks
            self.hooks = hooks.passive_step_end + hooks.after_update

    job = Job(adapter, tmp_path, (Dashboard(), spy := Spy()), options={"defaults": False})
    job.run()
    assert spy.hooks == []


def test_batches_that_update_nothing_count_as_lightning_counts_them(tmp_path):
    class Manual(Module):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.model(**batch)["loss"])
            if batch_idx % 2:
                self.optimizers().step()

    job = logging_job("lightning", tmp_path, every=4)
    module = Manual(job)
    module.automatic_optimization = False
    monitor = Monitor(Dashboard(), run_dir=job.run_dir)
    lightning_trainer(tmp_path, [monitor], max_epochs=1, **job.trainer_options).fit(
        module, job.loader(job.data)
    )
    rows = job.rows
    assert curves(tmp_path)["step_ms"] == [
        (3, approx((rows[0]["step_ms"] + rows[1]["step_ms"]) / 2, rel=2e-3)),
        (7, approx((rows[2]["step_ms"] + rows[3]["step_ms"]) / 2, rel=2e-3)),
    ]


def test_a_failing_logger_warns_once_and_the_others_go_on(tmp_path):
    class Failing(lightning.pytorch.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            raise OSError("offline")

    job = logging_job("lightning", tmp_path)
    table = lightning.pytorch.loggers.CSVLogger(tmp_path)
    job.trainer_options["logger"] = [Failing(), table]
    job.run()
    assert [row["step"] for row in read_csv(table.experiment.metrics_file_path)] == [2, 5, 8]
    assert len([event for event in job.events("warning") if "OSError at" in event["text"]]) == 1


def test_ranks_stop_together_when_only_the_first_reports(tmp_path):
    class StopOnSecond(sm.Callback):
        def on_step_begin(self, run):
            if run.rank == 1 and run.step == 5:
                run.request_stop()

    def on_rank(rank):
        job = logging_job("transformers", tmp_path, StopOnSecond(), data=sentences(96))
        job.trainer_options["report_to"] = "none" if rank else "tensorboard"
        return len(job.run().truth)

    first, second = on_ranks(on_rank)
    assert first == second < 12
    assert_figures_cover_their_intervals(Job("transformers", tmp_path), [3, 6])


@pytest.mark.gpu
def test_figures_arrive_under_the_right_step_on_a_gpu(trainer, tmp_path):
    job = logging_job(trainer, tmp_path, sm.Mfu(1e6, per="sample", peak=1e10), device="cuda").run()
    assert_figures_cover_their_intervals(job, [3, 6, 9])
