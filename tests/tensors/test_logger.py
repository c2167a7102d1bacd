import pickle
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional

import stepmeter as sm
from support.processes import on_ranks
from support.simulated_device import SimulatedQueue
from support.toy import Toy, same_weights, sentences
from support.trainers import Job, train


def numbered(count, first=0):
    return [sample | {"index": first + n} for n, sample in enumerate(sentences(count, seed=first))]


class RecordingToy(Toy):
    """Returns each example's loss, and keeps its own list of them."""

    def __init__(self):
        super().__init__(dropout=0.0)
        self.examples = []

    def forward(self, input_ids, attention_mask=None, labels=None, index=None):
        context, step = ("train", self.step) if self.training else ("val", self.step - 1)
        outputs = super().forward(input_ids, attention_mask, labels)
        losses = functional.cross_entropy(outputs["logits"].float().mT, labels, reduction="none")
        losses = losses.sum(1)
        pairs = zip(index.tolist(), losses.tolist(), strict=True)
        self.examples += [(context, step, *pair) for pair in pairs]
        return outputs | {"losses": losses}


def logger(*args, **options):
    return sm.TensorLogger(["index", "losses"], *args, **options)


def job_of(kind, directory, *callbacks, **settings):
    settings = {
        "model": RecordingToy(),
        "data": numbered(10),
        "val_data": numbered(5, 100),
    } | settings
    return Job(kind, directory, callbacks, **settings)


def logged(directory, name="tensors.log"):
    return [
        (o.context, *(o.features[feature].item() for feature in ("step", "index", "losses")))
        for o in sm.tensorlog.read(directory / "run" / name)
    ]


def saving(kind, directory):
    """Settings under which the trainer saves at each epoch's end."""
    if kind == "transformers":
        return {"trainer_options": {"save_strategy": "epoch"}}
    callback = ModelCheckpoint(directory / "saved", "{step}", save_top_k=-1)
    return {"trainer_options": {"enable_checkpointing": True}, "trainer_callbacks": (callback,)}


def saved(kind, directory, step):
    name = f"run/checkpoint-{step}" if kind == "transformers" else f"saved/step={step}.ckpt"
    return str(directory / name)


def warnings_of(job):
    return " ".join(event["text"] for event in job.events("warning"))


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_every_example_is_logged_although_last_batches_are_smaller(
    adapter, late, tmp_path, monkeypatch
):
    if late:
        SimulatedQueue().install(monkeypatch)
    job = job_of(adapter, tmp_path, logger(), epochs=2, accumulate=2).run()
    assert len(job.model.examples) == 30
    assert logged(tmp_path) == job.model.examples


@pytest.mark.gpu
@pytest.mark.parametrize("budget_bytes", [2**20, 128], ids=["ample", "tight"])
def test_every_example_is_logged_on_a_gpu(adapter, budget_bytes, tmp_path):
    settings = {"epochs": 2, "device": "cuda", "precision": "bf16"}
    job = job_of(adapter, tmp_path, logger(budget_bytes=budget_bytes), **settings).run()
    assert logged(tmp_path) == job.model.examples


def test_a_function_chooses_the_tensors_at_an_interval(adapter, tmp_path):
    def choose(batch, outputs):
        if len(batch["index"]) == 4:
            return {"index": batch["index"].tolist(), "losses": outputs["losses"].double()}
        return None

    callback = sm.TensorLogger(choose, every_steps=2, validation=False)
    job = job_of(adapter, tmp_path, callback, epochs=2).run()
    wanted = [row for row in job.model.examples if row[:2] in (("train", 2), ("train", 4))]
    assert logged(tmp_path) == wanted
    plain = job_of(adapter, tmp_path / "plain", epochs=2, monitored=False).run()
    assert same_weights(job.model, plain.model)


def test_a_modules_output_and_a_weight_can_be_named(adapter, tmp_path):
    module = "model.embedding" if adapter == "lightning" else "embedding"
    callback = sm.TensorLogger([module, f"{module}.weight", "input_ids"])
    job = train(adapter, tmp_path, callback, val_data=sentences(4))
    observations = list(sm.tensorlog.read(job.run_dir / "tensors.log"))
    assert [o.context for o in observations] == ["train"] * 5 + ["val"]
    for observation in observations:
        _, output, weight, ids = observation.features.values()
        assert np.array_equal(output, weight[ids])
    assert np.array_equal(weight, job.model.embedding.weight.detach())
    assert not job.model.embedding._forward_hooks


def test_a_tight_budget_loses_nothing_and_says_that_it_waited(tmp_path, monkeypatch):
    SimulatedQueue(eagerness=0).install(monkeypatch)
    job = job_of("loop", tmp_path, logger(budget_bytes=64)).run()
    assert logged(tmp_path) == job.model.examples
    assert warnings_of(job).count("had to wait") == 1


def test_a_resume_gives_the_log_of_an_unbroken_run(trainer, tmp_path, monkeypatch):
    SimulatedQueue().install(monkeypatch)
    first = job_of(trainer, tmp_path, logger(), epochs=2, **saving(trainer, tmp_path)).run()
    path = first.run_dir / "tensors.log"
    whole = path.read_bytes()
    resume = {"epochs": 2, "resume": saved(trainer, tmp_path, 3)}

    job_of(trainer, tmp_path / "other", logger(), **resume).run()
    assert (tmp_path / "other/run/tensors.log").read_bytes() == whole

    job_of(trainer, tmp_path, logger(), **resume).run()
    assert path.read_bytes() == whole
    (tail,) = first.run_dir.glob("abandoned/*/tensors.log")
    assert whole.endswith(tail.read_bytes())
    assert tail.read_bytes().count(b'{"observation"') == 15

    path.unlink()
    job = job_of(trainer, tmp_path, logger(), **resume).run()
    assert logged(tmp_path) == first.model.examples[15:]
    assert "found no tensors.log with steps 1 to 3" in warnings_of(job)


def test_a_log_goes_on_after_an_attempt_that_did_not_write_it(tmp_path):
    kind, settings = "transformers", saving("transformers", tmp_path)
    job_of(kind, tmp_path, logger(), **settings).run()
    job_of(kind, tmp_path, epochs=2, resume=saved(kind, tmp_path, 3), **settings).run()
    job_of(kind, tmp_path, logger(), epochs=3, resume=saved(kind, tmp_path, 6), **settings).run()
    assert sorted({row[1] for row in logged(tmp_path)}) == [1, 2, 3, 7, 8, 9]


def test_a_fresh_start_sets_the_old_log_aside(tmp_path):
    callback = logger()
    old = job_of("loop", tmp_path, callback, epochs=2).run().run_dir / "tensors.log"
    content = old.read_bytes()
    job = job_of("loop", tmp_path, pickle.loads(pickle.dumps(callback))).run()
    assert logged(tmp_path) == job.model.examples
    assert [path.read_bytes() for path in old.parent.glob("abandoned/*/tensors.log")] == [content]


@pytest.mark.parametrize(("kind", "shared"), [("transformers", True), ("lightning", False)])
def test_each_ranks_log_rewinds_and_nothing_is_deleted(kind, shared, tmp_path):
    homes = [tmp_path, tmp_path if shared else tmp_path / "node"]
    path = homes[1] / "run/tensors-rank1.log"

    def run(**settings):
        def on_rank(rank):
            job = job_of(kind, homes[rank], logger(all_ranks=True), epochs=2, **settings)
            job.data, job.val_data = numbered(12), numbered(8, 100)
            return job.run().model.examples

        return on_ranks(on_rank)

    def set_aside():
        return [file.read_bytes() for file in path.parent.glob(f"abandoned/*/{path.name}")]

    truths = run(**saving(kind, tmp_path))
    assert [logged(homes[0]), logged(homes[1], path.name)] == truths
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    kept = shutil.copytree if kind == "transformers" else shutil.copy
    checkpoint = str(kept(saved(kind, tmp_path, 2), tmp_path / "kept"))

    run(resume=checkpoint)
    assert path.read_bytes() == whole
    (tail,) = set_aside()
    assert whole[:-5].endswith(tail)
    assert tail.count(b'{"observation"') == len(truths[1]) // 2

    run(accumulate=2)
    assert max(row[1] for row in logged(homes[1], path.name)) == 2
    assert whole in set_aside()
    fresh = path.read_bytes()

    run(resume=checkpoint)
    assert path.read_bytes() == whole
    assert fresh in set_aside()

    for file in tmp_path.rglob("tensors.log"):
        file.unlink()
    run(resume=checkpoint)
    assert logged(homes[1], path.name) == truths[1][len(truths[1]) // 2 :]
    assert whole in set_aside()


def test_only_rank_0_writes_by_default(tmp_path):
    truths = on_ranks(lambda rank: job_of("loop", tmp_path, logger()).run().model.examples)
    assert logged(tmp_path) == truths[0]
    assert [path.name for path in tmp_path.glob("run/tensors*")] == ["tensors.log"]


def test_a_changed_shape_names_the_feature_and_leaves_whole_observations(tmp_path):
    with pytest.raises(ValueError, match=r"train step 3: 'index' has shape \(2,\)"):
        job_of("loop", tmp_path, logger(per_example=False)).run()
    observations = sm.tensorlog.read(tmp_path / "run/tensors.log")
    assert [o.features["index"].tolist() for o in observations] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ("loses", r"no \['loses'\].*'losses'"),
        (lambda batch, outputs: outputs["losses"], "must return a dict"),
        (lambda batch, outputs: {"step": 1}, "'step' itself"),
        (lambda batch, outputs: {"text": ["a"]}, "'text' must be a tensor"),
        (lambda batch, outputs: {"z": torch.ones(1) * 1j}, "'z' has type"),
        (lambda batch, outputs: {"a": [1], "b": [1, 2]}, "'a': 1, 'b': 2.*per_example=False"),
    ],
)
def test_a_wrong_choice_is_an_error_that_names_it(tensors, message, tmp_path):
    with pytest.raises((LookupError, TypeError, ValueError), match=message):
        job_of("loop", tmp_path, sm.TensorLogger(tensors)).run()


def test_a_validation_without_the_tensors_is_left_out(tmp_path):
    validation = sm.Validation(lambda model, batch: 1.0, [{"x": torch.ones(2)}] * 2)
    job = job_of("loop", tmp_path, logger(), validation, val_data=None).run()
    assert logged(tmp_path) == job.model.examples
    assert warnings_of(job).count("leaves out validation batches") == 1


def test_it_says_when_it_cannot_see_the_outputs(tmp_path):
    model = type("Direct", (Toy,), {"__call__": Toy.forward})()
    job = train("loop", tmp_path, sm.TensorLogger("logits"), model=model)
    assert not (job.run_dir / "tensors.log").read_bytes()
    assert warnings_of(job).count("saw no train outputs") == 1


def test_arguments_are_checked(tmp_path):
    for name, value in {
        "tensors": [],
        "every_steps": 0,
        "all_ranks": 1,
        "budget_bytes": -1,
    }.items():
        with pytest.raises((TypeError, ValueError), match=name):
            sm.TensorLogger(**{"tensors": "x", name: value})
    with pytest.raises(ValueError, match="one TensorLogger"):
        job_of("loop", tmp_path, logger(), logger()).run()
