"""What only the Hugging Face Trainer does."""

import copy
import pickle
import re
import subprocess
import time
import types

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from pytest import approx

import stepmeter as sm
from stepmeter.engine.patches import UnsupportedTrainerError
from stepmeter.transformers import Monitor
from support.processes import Child, on_ranks
from support.toy import VOCABULARY, Toy, same_weights, sentences
from support.trainers import Job, train

EVERY_STEP = {"logging_strategy": "steps", "logging_steps": 1}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def logged(job, name):
    return [log[name] for log in job.trainer.state.log_history if "loss" in log]


def subclassed(job, **methods):
    trainer = job.build().trainer
    trainer.__class__ = type("Custom", (type(trainer),), methods)
    return job


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}])
def test_the_loss_is_weighted_by_tokens_as_the_trainer_weighs_it(options, tmp_path):
    settings = {"accumulate": 2, "clip": 1.0, "trainer_options": EVERY_STEP | options}
    job = train("transformers", tmp_path, model=llama(), **settings)
    assert job.column("loss") == approx(logged(job, "loss"), abs=1e-4)
    assert job.column("grad_norm") == approx(logged(job, "grad_norm"))


def test_two_ranks_with_unequal_tokens_give_the_trainers_loss(tmp_path):
    def on_rank(rank):
        settings = {"accumulate": 2, "data": sentences(32), "trainer_options": EVERY_STEP}
        return logged(train("transformers", tmp_path, model=llama(), **settings), "loss")

    expected = on_ranks(on_rank)[0]
    assert Job("transformers", tmp_path).column("loss") == approx(expected, abs=1e-4)


def test_a_custom_compute_loss_with_two_forward_passes(tmp_path):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"] + 2 * model(**inputs)["loss"]

    job = subclassed(Job("transformers", tmp_path), compute_loss=compute_loss).run()
    assert job.column("loss") == approx([step.losses[0] + 2 * step.losses[1] for step in job.truth])
    assert job.column("batch_size") == [4] * 5


def test_a_step_that_calls_backward_itself_leaves_the_split_blank(tmp_path):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs)["loss"]
        loss.backward()
        return loss.detach()

    job = subclassed(Job("transformers", tmp_path), training_step=training_step).run()
    assert job.column("loss") == [step.loss for step in job.truth]
    assert job.column("forward_ms") == job.column("backward_ms") == [None] * 5


def test_the_users_own_logs_go_to_metrics(tmp_path):
    def log(self, logs, *args):
        transformers.Trainer.log(self, logs | ({"mine": 2.0} if "loss" in logs else {}), *args)

    options = {"logging_strategy": "steps", "logging_steps": 2}
    job = subclassed(Job("transformers", tmp_path, trainer_options=options), log=log).run()
    assert job.metrics == [(2, "mine", 2), (4, "mine", 2)]


def test_evaluate_alone_leaves_the_log_alone(tmp_path):
    job = Job("transformers", tmp_path, val_data=sentences(4)).build()
    job.trainer.evaluate()
    assert not (job.run_dir / "steps.csv").exists()
    before = job.run().metrics
    job.trainer.evaluate()
    assert job.metrics == before


def test_a_second_train_starts_a_new_log_and_keeps_the_first(tmp_path):
    job = train("transformers", tmp_path).run()
    assert job.column("loss") == [step.loss for step in job.truth[5:]]
    assert len(list(job.run_dir.glob("abandoned/*/steps.csv"))) == 1


def test_the_default_directory_is_the_output_directory(tmp_path):
    assert len(train("transformers", tmp_path, options={"run_dir": None}).rows) == 5


@pytest.mark.parametrize("way", ["add_callback", "attach"])
def test_a_monitor_added_later(way, tmp_path, capsys):
    job = Job("transformers", tmp_path, monitored=False).build()
    monitor = Monitor()
    job.trainer.add_callback(monitor) if way == "add_callback" else monitor.attach(job.trainer)
    assert job.run().column("loss") == [step.loss for step in job.truth]
    assert "5/5 [" not in capsys.readouterr().err


def test_a_monitor_added_later_ends_its_run_with_the_exception(tmp_path):
    model = Toy(lambda m, loss: loss + 1 // (4 - m.step))
    job = Job("transformers", tmp_path, model=model, monitored=False).build()
    job.trainer.add_callback(Monitor)
    with pytest.raises(ZeroDivisionError):
        job.run()
    assert job.column("step") == [1, 2, 3]
    assert "ZeroDivisionError" in str(job.summary["ended"])
    assert len(train("transformers", tmp_path).rows) == 5


def test_a_monitor_put_straight_into_the_list_keeps_its_rows_after_an_exception(tmp_path):
    def fail():
        import atexit

        job = Job(
            "transformers",
            tmp_path,
            model=Toy(lambda m, loss: loss + 1 // (4 - m.step)),
            monitored=False,
        )
        atexit._clear()
        job.build().trainer.callback_handler.callbacks.append(Monitor())
        with pytest.raises(ZeroDivisionError):
            job.run()
        # A forked child skips what an interpreter does at exit.
        atexit._run_exitfuncs()

    Child(fail).result()
    assert Job("transformers", tmp_path).column("step") == [1, 2, 3]


def test_starting_over_with_a_smaller_batch_starts_a_new_log(tmp_path):
    def tamper(model, loss):
        if model.step == 2 and not failed:
            failed.append(True)
            raise RuntimeError("CUDA out of memory.")
        return loss

    failed = []
    job = train(
        "transformers", tmp_path, model=Toy(tamper), trainer_options={"auto_find_batch_size": True}
    )
    assert job.column("loss") == [step.loss for step in job.truth[1:]]
    assert job.rows[0]["batch_size"] < 4


def test_the_model_can_be_copied_in_mid_run(tmp_path):
    class Copier(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            copies.append(pickle.dumps(copy.deepcopy(model)))

    copies = []
    train("transformers", tmp_path, model=llama(), trainer_callbacks=(Copier(),), steps=1)
    assert b"stepmeter" not in copies[0]


def test_a_missing_private_name_is_a_clear_error_before_step_one(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_maybe_log_save_evaluate")
    job = Job("transformers", tmp_path)
    with pytest.raises(UnsupportedTrainerError, match="_maybe_log_save_evaluate"):
        job.run()
    assert not job.truth


@pytest.mark.parametrize("kind", ["transformers", "loop"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_gets_one_graph_and_the_same_weights(kind, in_place, tmp_path):
    def run(monitored):
        graphs = []
        torch.compiler.reset()
        model = Toy(keeps_truth=False)
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        compiled = (
            model.compile(**options) or model if in_place else torch.compile(model, **options)
        )
        job = train(kind, tmp_path, model=compiled, monitored=monitored)
        assert len(graphs) == 1
        return job

    watched = run(True)
    assert len(watched.rows) == 5
    assert same_weights(watched.model, run(False).model)


def calling(directory, *callbacks, hook="on_step_end", action, **settings):
    """A job in which the Trainer's `hook` calls `action(trainer)` at step 2."""

    def call(self, args, state, control, **kwargs):
        if state.global_step == 2:
            action(job.trainer)

    caller = type("Caller", (transformers.TrainerCallback,), {hook: call})()
    job = Job("transformers", directory, callbacks, trainer_callbacks=(caller,), **settings)
    return job.run()


def test_a_custom_step_can_copy_the_model_and_call_it_without_gradients(tmp_path):
    def compute_loss(self, model, inputs, **kwargs):
        assert b"stepmeter" not in pickle.dumps(copy.deepcopy(model)._forward_hooks)
        with torch.no_grad():
            model(**inputs)
        return model(**inputs)["loss"]

    model = Toy(lambda model, loss: {"aux": torch.tensor(float(torch.is_grad_enabled()))})
    job = Job("transformers", tmp_path, model=model, steps=1)
    assert subclassed(job, compute_loss=compute_loss).run().metrics == [(1, "aux", 1)]


def test_a_users_key_may_look_like_the_trainers(tmp_path):
    values = {"tokens_per_second": 5.0, "train_loss": 2.0, "gen_runtime": 1.0}
    job = calling(
        tmp_path,
        action=lambda trainer: trainer.log(values | {"text": np.str_("a")}),
        trainer_options=EVERY_STEP | {"include_num_input_tokens_seen": "all"},
    )
    assert job.metrics == [(2, *item) for item in values.items()]


def test_what_is_logged_during_an_evaluation_joins_it(tmp_path):
    job = calling(
        tmp_path,
        hook="on_evaluate",
        action=lambda trainer: trainer.log({"eval_bleu": 5.0}),
        data=sentences(8),
        val_data=sentences(4),
    )
    assert [name for _, name, _ in job.metrics] == ["eval_loss", "eval_bleu"]


def test_an_evaluation_with_another_prefix_is_not_the_trainers(tmp_path):
    class Listener(sm.Callback):
        def on_validation(self, evaluation):
            heard.append((evaluation.source, *evaluation.metrics))

    heard = []
    calling(
        tmp_path,
        Listener(),
        action=lambda trainer: trainer.evaluate(sentences(4), metric_key_prefix="train"),
        val_data=sentences(4),
    )
    assert heard == [("evaluate", "train_loss"), ("trainer", "eval_loss")]


def test_training_goes_on_after_an_error_in_evaluate_is_caught(tmp_path):
    def action(trainer):
        with pytest.raises(ValueError, match="eval_dataset"):
            trainer.evaluate()
        trainer.log({"mine": 1.0})

    assert calling(tmp_path, action=action).metrics == [(2, "mine", 1)]


def test_predict_is_not_charged_to_a_step(tmp_path):
    model = Toy(lambda model, loss: loss if model.training else time.sleep(0.5) or loss)
    job = calling(tmp_path, action=lambda trainer: trainer.predict(sentences(4)), model=model)
    assert max(job.column("step_ms")[1:]) < 500


def test_an_epoch_that_is_ended_early_skips_no_due_work(tmp_path):
    job = calling(
        tmp_path,
        sm.Validation(lambda model: 1.0, every_steps=1),
        action=lambda trainer: setattr(trainer.control, "should_epoch_stop", True),
        epochs=2,
    )
    assert [step for step, *_ in job.metrics] == job.column("step") == [*range(1, 8)]


def test_each_trial_of_a_search_has_its_own_log(tmp_path, monkeypatch):
    def set_up(self, trial):
        self._trial, self.hp_search_backend = trial, "optuna"

    monkeypatch.setattr(transformers.Trainer, "_hp_search_setup", set_up)
    monkeypatch.setattr("transformers.integrations.hp_params", vars)
    job = Job("transformers", tmp_path, steps=1).build()
    for number in range(2):
        job.trainer.train(trial=types.SimpleNamespace(number=number))
    logs = sorted(path.relative_to(job.run_dir).parts for path in job.run_dir.rglob("steps.csv"))
    assert logs == [("run-0", "steps.csv"), ("run-1", "steps.csv")]


@pytest.mark.parametrize("folder", [".", "runs/[a]"])
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_push_to_the_hub_leaves_our_files_out(folder, from_checkpoint, tmp_path, monkeypatch):
    def upload_folder(folder_path, ignore_patterns, **kwargs):
        files = [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
        uploaded.extend(filter_repo_objects(files, ignore_patterns=ignore_patterns))

    if hasattr(transformers.trainer, "upload_folder"):
        monkeypatch.setattr(transformers.trainer, "upload_folder", upload_folder)
    else:
        api = types.SimpleNamespace(upload_folder=upload_folder)
        monkeypatch.setattr(transformers.trainer, "hf_api", lambda: api)
    root, uploaded = tmp_path / "output", []
    settings = {"options": {"run_dir": root / folder}, "steps": 1}
    trainer = (
        Job("transformers", tmp_path, (sm.Checkpoint(), sm.Profiler(1, 1)), **settings)
        .build()
        .trainer
    )
    trainer.args.output_dir = str(root)
    trainer.train()
    trainer.train()
    for name in ("non-finite-step-1-rank-0.pt", "tensors.log", ".checkpoint-2.tmp"):
        (root / folder / name).touch()
    (root / folder / "stepmeter-spikes").mkdir()
    (root / folder / "stepmeter-spikes/step-1-rank-0.json").touch()
    (root / "mine").mkdir()
    (root / "mine/metrics.csv").touch()
    own = [f"{folder}/metrics.csv"] * (folder != ".")
    for name in own:
        (root / name).write_text("epoch,accuracy\n")
    trainer.hub_model_id, trainer.push_in_progress = "mock/mock", None
    trainer.create_model_card = lambda **kwargs: None
    if from_checkpoint:
        trainer._push_from_checkpoint(str(root / folder / "checkpoint-1"))
    else:
        trainer.push_to_hub()
    assert sorted(uploaded) == ["mine/metrics.csv", "model.safetensors", *own, "training_args.bin"]


def not_ignored(folder, tmp_path):
    """What the Hub takes of an upload, with git standing in for its reading of `.gitignore`."""
    git = ["git", f"--git-dir={tmp_path / 'git'}", f"--work-tree={folder}"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    listing = [*git, "ls-files", "-z", "--others", "--exclude-from=.gitignore"]
    return subprocess.check_output(listing, cwd=folder, text=True).split("\0")


@pytest.mark.parametrize(("folder", "own"), [(".", b""), ("runs/[a] b", b"caf\xe9\r\n*.secret")])
def test_private_files_stay_out_of_the_pushes_of_a_trainer_without_a_monitor(folder, own, tmp_path):
    def attempt(*callbacks):
        settings = {"options": {"run_dir": root / folder}, "steps": 1}
        settings["trainer_options"] = {"output_dir": str(root)}
        train("transformers", tmp_path, sm.Checkpoint(), *callbacks, **settings)
        return gitignore.read_bytes() if gitignore.exists() else b""

    root = tmp_path / "output"
    gitignore = root / ".gitignore"
    (root / "mine/abandoned").mkdir(parents=True)
    if own:
        gitignore.write_bytes(own)
    assert attempt() == own
    written = attempt()
    assert written.startswith(own)
    assert attempt(sm.TensorLogger(["loss"])) == written
    for name in (f"{folder}/non-finite-step-1-rank-0.pt", "mine/abandoned/x", "a.secret"):
        (root / name).touch()
    files = not_ignored(root, tmp_path)
    private = [name for name in files if re.search("abandoned|non-finite|tensors.log", name)]
    assert private == ["mine/abandoned/x"]
    assert any(name.endswith("steps.csv") for name in files)
    assert ("a.secret" in files) != bool(own)
