"""One exact row for each step, whichever adapter drives the run."""

import math

import pytest
import torch
from pytest import approx

import stepmeter as sm
from stepmeter.analysis.notes import is_notable
from stepmeter.store.layout import STEP_COLUMNS
from support.simulated_device import SimulatedQueue
from support.toy import Stream, Toy, same_weights, sentences
from support.trainers import ADAPTERS, Job, train


def assert_rows_are_true(job):
    truth = job.truth
    assert job.column("step") == list(range(1, len(truth) + 1))
    assert job.column("loss") == approx([step.loss for step in truth], rel=1e-6)
    assert job.column("lr") == [step.lr for step in truth]
    assert job.column("batch_size") == [step.samples for step in truth]
    assert job.column("units") == [step.units for step in truth]
    assert job.column("padded_units") == [step.padded_units for step in truth]
    assert job.column("grad_norm") == approx([step.grad_norm for step in truth], rel=1e-5)


@pytest.mark.parametrize("kind", [*ADAPTERS, "pytorch_lightning"])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_rows_equal_the_models_own_record(kind, accumulate, late, tmp_path, monkeypatch):
    if late:
        SimulatedQueue().install(monkeypatch)
    job = train(kind, tmp_path, data=sentences(26), accumulate=accumulate, epochs=2)
    assert_rows_are_true(job)
    per_epoch = math.ceil(7 / accumulate)
    assert job.column("epoch") == [1] * per_epoch + [2] * per_epoch
    assert all((row["gpu_ms"] is not None) == late for row in job.rows)
    assert tuple(job.rows[0]) == STEP_COLUMNS


def test_the_loss_reads_back_exactly(adapter, tmp_path):
    job = train(adapter, tmp_path)
    assert job.column("loss") == [step.loss for step in job.truth]


def test_rates_divide_the_sums_so_far(adapter, tmp_path, monkeypatch):
    SimulatedQueue().install(monkeypatch)
    rows = train(adapter, tmp_path, data=sentences(18), options={"source_units": 30}).rows
    for count in (1, 3, 5):
        row, so_far = rows[count - 1], rows[:count]
        wall, gpu = (sum(r[name] for r in so_far) / 1e3 for name in ("step_ms", "gpu_ms"))
        samples, units = (sum(r[name] for r in so_far) for name in ("batch_size", "units"))
        assert row["wall_ms_per_step"] == approx(wall * 1e3 / count, rel=1e-5)
        for name, amount in (
            ("samples", samples),
            ("units", units),
            ("source_units", samples * 30),
        ):
            assert row[f"wall_{name}_per_second"] == approx(amount / wall, rel=1e-5)
            assert row[f"gpu_{name}_per_second"] == approx(amount / gpu, rel=1e-5)
        parts = [row[f"{part}_ms"] for part in ("data", "forward", "backward", "optimizer")]
        assert min(parts) > 0
        assert sum(parts[1:]) <= row["gpu_ms"] * 1.00001
        assert sum(parts) <= row["step_ms"]


def test_padding_is_counted_apart(adapter, tmp_path):
    job = train(adapter, tmp_path, data=sentences(8, length=8, real=4))
    assert (job.column("units"), job.column("padded_units")) == ([16, 16], [32, 32])
    assert job.column("sequence_length") == [8, 8]
    assert (job.summary["units"], job.summary["padded_units"]) == (32, 64)


def test_a_short_window_keeps_its_loss(adapter, tmp_path):
    constant = Toy(lambda model, loss: loss * 0 + 1.5)
    assert train(adapter, tmp_path, model=constant, accumulate=2).column("loss") == [1.5] * 3


def test_a_nan_loss_is_written_reported_and_summarized(adapter, tmp_path, capsys):
    model = Toy(lambda model, loss: loss + (math.nan if model.step == 3 else 0))
    job = train(adapter, tmp_path, model=model)
    assert [math.isnan(loss) for loss in job.column("loss")] == [False, False, True, False, False]
    assert job.summary["first_non_finite_step"] == 3
    printed = capsys.readouterr()
    assert "the loss is nan at step 3" in printed.err
    assert "first at step 3" in printed.out


def test_a_spike_is_reported_and_summarized(adapter, tmp_path, capsys):
    model = Toy(lambda model, loss: loss + (50 if model.step == 33 else 0))
    job = train(adapter, tmp_path, model=model, steps=40)
    assert [(e["step"], e["name"]) for e in job.events("spike")] == [(33, "loss")]
    assert job.summary["first_spike_step"] == 33
    assert "at step 33" in capsys.readouterr().err


def test_a_burst_is_reported_once_and_the_summary_has_the_largest_first(adapter, tmp_path, capsys):
    rises = {14: 20, **dict.fromkeys(range(31, 61), 50), 45: 70}
    model = Toy(lambda model, loss: loss + rises.get(model.step, 0))
    job = train(adapter, tmp_path, model=model, data=sentences(280))
    events = job.events("spike")
    assert [event["step"] for event in events] == sorted(rises)
    assert [event["step"] for event in events if is_notable(event)] == [14, 31]
    burst, single = job.summary["largest_spikes"]
    assert (job.summary["spikes"], burst["steps"], burst["step"], single["step"]) == (2, 30, 45, 14)
    assert burst["value"] == approx(job.truth[44].loss)
    printed = capsys.readouterr()
    assert printed.err.count("spiked") == 2
    assert f"to {burst['value']:.4f} at steps 31 to 60 · loss " in printed.out


def test_spikes_that_keep_coming_become_usual_with_one_warning(tmp_path):
    model = Toy(lambda model, loss: loss + 50 * (model.step > 20 and model.step % 2))
    job = train("loop", tmp_path, model=model, steps=280, data=sentences(400))
    assert job.events("spike")[-1]["step"] < 250
    assert sum("count as normal" in event["text"] for event in job.events("warning")) == 1


def test_scalars_beside_the_loss_are_averaged_over_the_window(adapter, tmp_path):
    values = iter(range(5))
    model = Toy(lambda model, loss: {"aux_loss": torch.tensor(float(next(values)))})
    job = train(adapter, tmp_path, model=model, accumulate=2)
    assert job.metrics == [(1, "aux_loss", 0.5), (2, "aux_loss", 2.5), (3, "aux_loss", 4)]


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_recorded_values_land_on_their_own_step(adapter, late, tmp_path, monkeypatch):
    def record(model, loss):
        value = torch.tensor(float(model.step))
        job.monitor.record("early", value)
        value.zero_()
        if model.step == 4:
            job.monitor.record("late", 7)
        return loss

    class Doubler(sm.Callback):
        def on_step_end(self, step):
            self.run.record("double", torch.tensor(2 * step.scalars["early"]))

    if late:
        SimulatedQueue().install(monkeypatch)
    job = Job(adapter, tmp_path, (Doubler(),), model=Toy(record))
    expected = [(n, name, n * k) for n in range(1, 6) for name, k in (("early", 1), ("double", 2))]
    assert sorted(job.run().metrics) == sorted([*expected, (4, "late", 7)])


def test_a_new_name_appends_one_line(adapter, tmp_path):
    before = []

    class Late(sm.Callback):
        def on_epoch_begin(self, run):
            if run.epoch == 2:
                before.append((run.dir / "metrics.csv").read_text())
                run.record("new", 1.0)

    job = train(adapter, tmp_path, Late(), epochs=2, model=Toy(lambda m, loss: {"old": 2.0}))
    text = (job.run_dir / "metrics.csv").read_text()
    assert before[0].count("\n") == 6
    assert text.startswith(before[0] + "5,new,1.0\n")


def test_the_norm_is_from_before_clipping(adapter, tmp_path):
    free = train(adapter, tmp_path / "free", steps=1)
    clipped = train(adapter, tmp_path / "clipped", steps=1, clip=0.01)
    assert clipped.truth[0].grad_norm == approx(0.01, rel=1e-3)
    assert clipped.column("grad_norm") == approx([free.truth[0].grad_norm], rel=1e-5)


def test_the_rate_is_the_one_that_the_step_used(adapter, tmp_path):
    job = train(adapter, tmp_path, scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1, 0.5))
    assert job.column("lr") == [0.1, 0.05, 0.025, 0.0125, 0.00625]


def test_bf16_rows_are_true(adapter, tmp_path):
    assert_rows_are_true(train(adapter, tmp_path, precision="bf16", accumulate=2))


def test_a_dataset_without_a_length(adapter, tmp_path):
    job = train(adapter, tmp_path, data=Stream(sentences(24)), accumulate=2, steps=7)
    assert_rows_are_true(job)
    assert job.column("epoch") == [1, 1, 1, 2, 2, 2, 3]


def test_batches_of_varying_length(adapter, tmp_path):
    def trimmed(samples):
        batch = torch.utils.data.default_collate(samples)
        longest = int(batch["attention_mask"].sum(1).max())
        return {name: value[:, :longest] for name, value in batch.items()}

    job = train(adapter, tmp_path, collate=trimmed, batch_size=2, data=sentences(21, length=12))
    assert_rows_are_true(job)
    assert len(set(job.column("sequence_length"))) > 2


def test_validation_in_mid_epoch(adapter, tmp_path):
    job = train(adapter, tmp_path, val_data=sentences(8, seed=1), val_every_steps=2, steps=6)
    assert_rows_are_true(job)
    assert [step for step, _, _ in job.metrics] == [2, 4, 6]
    job.model.eval()
    losses = [job.model(**batch)["loss"].item() for batch in job.loader(job.val_data)]
    assert job.metrics[-1][2] == approx(sum(losses) / 2, rel=1e-6)


def test_several_evaluation_sets_make_one_validation(trainer, tmp_path):
    sets = {"a": sentences(4, seed=1), "b": sentences(8, seed=2)}
    job = train(trainer, tmp_path, val_data=sets)
    job.model.eval()
    expected = [
        sum(job.model(**batch)["loss"].item() for batch in job.loader(data)) / (len(data) / 4)
        for data in sets.values()
    ]
    assert [value for _, _, value in job.metrics] == approx(expected, rel=1e-6)
    assert len({name for _, name, _ in job.metrics}) == 2


@pytest.mark.parametrize("clip", [None, 0.1])
def test_the_weights_are_the_same_without_the_monitor(adapter, clip, tmp_path):
    settings = {"shuffle": True, "epochs": 2, "accumulate": 2, "clip": clip}
    watched = train(adapter, tmp_path / "a", **settings)
    plain = train(adapter, tmp_path / "b", monitored=False, **settings)
    assert same_weights(watched.model, plain.model)
    assert not same_weights(watched.model, Toy())


def test_the_users_counts_and_names_are_used(adapter, tmp_path):
    options = {
        "samples": lambda batch: 2 * len(batch["labels"]),
        "units": lambda batch: (batch["labels"] > 5).sum(),
        "source_units": lambda batch: 100,
        "unit": '=cmd,"x"',
        "source_unit": "sécond",
    }
    job = train(adapter, tmp_path, data=sentences(4), options=options)
    (row,) = job.rows
    assert row["batch_size"] == 8
    assert row["units"] == sum(int((sample["labels"] > 5).sum()) for sample in job.data)
    assert row["wall_source_units_per_second"] == approx(100e3 / row["step_ms"], rel=1e-5)
    assert (row["sequence_unit"], row["source_unit"]) == ('\'=cmd,"x"', "sécond")


def test_a_users_callback_hears_the_same_story_everywhere(adapter, tmp_path):
    heard = []

    class Listener(sm.Callback):
        def on_train_begin(self, run):
            heard.append(f"begin {run.total_steps}")

        def on_epoch_begin(self, run):
            heard.append(f"epoch {run.epoch}")

        def on_step_begin(self, run):
            heard.append(f"({run.step + 1}")

        def on_step_end(self, step):
            heard.append(f"{step.step})")

        def on_validation(self, evaluation):
            heard.append(f"validated {evaluation.step}")

        def on_epoch_end(self, epoch):
            heard.append(f"/epoch {epoch.epoch}")

        def on_train_end(self, ending):
            heard.append(ending.cause)

    train(
        adapter,
        tmp_path,
        Listener(),
        data=sentences(12),
        accumulate=2,
        epochs=2,
        val_data=sentences(4),
    )
    assert " ".join(heard) == (
        "begin 4 epoch 1 (1 1) (2 2) validated 2 /epoch 1 "
        "epoch 2 (3 3) (4 4) validated 4 /epoch 2 finished"
    )
