"""Each recipe runs from its own page, and does what the page promises. `-s` shows the output."""

import json
import os
import re
import shutil
import signal
import sqlite3
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stepmeter as sm
from stepmeter.callbacks.watchdog import limits
from support import fsdp, rl, s3, slurm
from support.endpoint import Endpoint
from support.hangs import events_in, needs_flight_recorder
from support.manual import RECIPES, ROOT, Recipe, in_step, signal_in_step
from support.resuming import record_of
from support.toy import same_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the recipes are typed into bash"),
]


@pytest.fixture(autouse=True, scope="module")
def _imported_once():
    """Accelerate would import it anew in each forked process."""
    if find_spec("deepspeed"):
        import_module("deepspeed")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Gives a `Recipe` in an empty folder. The test must run all of its commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    recipes = []

    def follow(name, swaps=()):
        recipes.append(Recipe(name, swaps))
        return recipes[-1]

    yield follow
    assert [command for recipe in recipes for command in recipe.commands] == []


@pytest.fixture
def tiny_model(tmp_path):
    """The swap of the pretrained model for a new one with a few words."""
    pytest.importorskip("trl.trainer.sft_trainer")
    words = ["<pad>", "<eos>", "a", "the", "is", "of", "and", "1", "2", "3"]
    rl.tokenizer(words).save_pretrained(tmp_path / "tiny")
    rl.llama(vocab_size=len(words)).save_pretrained(tmp_path / "tiny")
    return {"distilbert/distilgpt2": "./tiny"}


def steps_of(run_dir):
    return sm.read_run(run_dir).steps.reset_index()


def checkpoints_in(run_dir):
    return sorted(int(re.search(r"\d+", path.name)[0]) for path in run_dir.glob("checkpoint-*"))


def test_each_recipe_has_a_test():
    tested = re.findall(r'follow\(\s*"([\w-]+)"', Path(__file__).read_text())
    assert sorted(tested) == sorted(page.stem for page in RECIPES.glob("*.md"))


def test_lora_ends_with_the_best_adapter_also_after_a_kill(follow, tiny_model):
    recipe, run = follow("lora-trl", tiny_model), Path("runs/lora")
    recipe.shows(recipe.run(), r"restored the weights of step \d+ \(eval_loss")
    state = json.loads((run / "checkpoint-40/trainer_state.json").read_text())
    _, best = min(
        (log["eval_loss"], log["step"]) for log in state["log_history"] if "eval_loss" in log
    )
    adapter = load_file("adapter/adapter_model.safetensors")
    assert same_weights(adapter, load_file(run / f"checkpoint-{best}/adapter_model.safetensors"))
    assert steps_of(run).batch_size.mean() > 4  # Each of the four rows packs several sentences.

    shutil.rmtree("runs")
    Path("adapter").rename("unbroken")
    recipe.again(status=-signal.SIGKILL, prepare=signal_in_step(25, signal.SIGKILL))
    assert re.search("Resuming after step [12]0", recipe.again())
    assert same_weights(adapter, load_file("adapter/adapter_model.safetensors"))


def test_grpo_counts_completions_and_keeps_the_best_reward(follow, tiny_model):
    recipe, run = follow("grpo", tiny_model), Path("runs/grpo")
    recipe.shows(recipe.run(), r"reward first \S+ · last \S+ · best", "batch 8 samples")
    assert (steps_of(run).generation_ms > 0).all()
    state = json.loads(Path(sm.latest_checkpoint(run), "trainer_state.json").read_text())
    _, best = max((log["reward"], log["step"]) for log in state["log_history"] if "reward" in log)
    assert best in checkpoints_in(run)


def test_a_slurm_job_requeues_itself_and_ends_as_one_long_job(follow, tmp_path, monkeypatch):
    recipe = follow("slurm")
    monkeypatch.setenv("PATH", str(slurm.install(tmp_path, port=0)), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("SIMULATED_STEP_SECONDS", "200")
    assert recipe.run().split() == ["REQUEUED", "COMPLETED"], Path("slurm-7.out").read_text()
    print(log := Path("slurm-7.out").read_text())
    recipe.shows(
        log, r"Run paused after \d+ steps", "Resuming after step", "Run finished after 96 steps"
    )
    assert "finished after 96 steps" in recipe.run()

    source = Path("train.py").read_text()
    exec(source.replace("runs/long", "whole").replace("model.pt", "whole.pt"), {})
    assert same_weights(torch.load("model.pt"), torch.load("whole.pt"))
    assert record_of(Path("runs/long")) == record_of(Path("whole"))


def test_a_preempted_run_resumes_on_an_empty_disk(follow):
    pytest.importorskip("moto.server")
    pytest.importorskip("s3fs")
    recipe, server = follow("spot-machines", {"my-bucket": "bucket"}), s3.Moto()
    try:
        s3.use_only(server.port)
        first = recipe.run(status=143, prepare=signal_in_step(40, signal.SIGTERM))
        shutil.rmtree("runs")
        resumed = "Resuming after step 40 .* checkpoint-40 was downloaded"
        recipe.shows(first + recipe.again(), "SIGTERM", resumed, "finished after 100")
        assert "finished after 100 steps" in recipe.run()
    finally:
        server.stop()

    source = re.sub(r', mirror=".*?"', "", Path("train.py").read_text())
    exec(source.replace("runs/gpt", "whole"), {})
    weights = [
        load_file(f"{run}/checkpoint-100/model.safetensors") for run in ("runs/gpt", "whole")
    ]
    assert same_weights(*weights)


def test_ddp_and_fsdp_record_the_global_batch_and_the_same_losses(follow):
    pytest.importorskip("transformers", minversion="5")
    recipe = follow("multi-gpu")
    recipe.shows(output := recipe.run(), "finished after 20 steps", "batch 16 samples")
    assert output.count("Run finished") == 1
    recipe.run(prepare=fsdp.trainer_arguments)
    whole, sharded = steps_of("runs/ddp"), steps_of("runs/fsdp")
    assert list(whole.batch_size) == list(sharded.batch_size) == [16] * 20
    assert list(sharded.loss) == pytest.approx(list(whole.loss), rel=1e-4)
    assert len(list(Path("runs/fsdp/checkpoint-20/pytorch_model_fsdp_0").glob("*.distcp"))) == 2


def test_a_sweep_is_ranked_by_its_best_validation_loss(follow):
    recipe = follow("sweep")
    for _ in range(3):
        recipe.run()
    before = record_of(Path("runs/sweep/lr-1.0"))
    recipe.again()
    assert record_of(Path("runs/sweep/lr-1.0")) == before
    recipe.shows(recipe.run(), "lr-0.01 finished .* lr-0.001 finished .* lr-1.0 stopped", "--lr")
    assert "by throughput" in recipe.run()
    assert Path(json.loads(recipe.run())[0]["run"]).name == "lr-0.01"
    recipe.run()
    assert all(f"lr-{lr}" in Path("sweep.html").read_text() for lr in (0.001, 0.01, 1.0))


def test_a_crash_sends_an_alert(follow):
    with Endpoint() as slack:
        recipe = follow("alerts", {"https://hooks.slack.com/services/T000/B000/XXXX": slack.url})
        recipe.run(status=1)
    (alert,) = slack.messages
    print(message := f"{alert['title']}\n{alert['message']}")
    recipe.shows(message, "runs/alerts", "failed", "RuntimeError at .*, called from train.py:14")
    assert "cannot be multiplied" not in message


def test_a_slow_loader_is_named_and_the_advice_is_compared(follow):
    recipe = follow("slow-run")
    recipe.shows(recipe.run(), r"data: \S+ ms of each \S+ ms step", "num_workers=")
    recipe.run()
    recipe.shows(recipe.run(), r"train_data\.workers: 0 → 2")
    # Without workers every step waits for its eight reads. With them, some batches are ready.
    assert steps_of("runs/workers-0").data_ms.min() >= 80 > steps_of("runs/workers-2").data_ms.min()


@needs_flight_recorder
def test_the_stuck_rank_is_named_and_the_job_restarts(follow):
    recipe, run = follow("hung-run"), Path("runs/hang")
    # The timeout is cut only just before the hang, so that a busy machine causes none earlier.
    output = recipe.run(prepare=in_step(24, lambda: setattr(limits, "LEAST_SECONDS", 4.0)))
    recipe.shows(output, r"at step 25 .* rank 1 .*train.py:21", "finished after 40 steps")
    assert [1] in [hang["suspects"] for hang in events_in(run, "hang")]
    assert "train.py" in (run / "hang-rank-1.txt").read_text()
    assert list(steps_of(run).step) == list(range(1, 41))


def test_corrupt_rows_are_skipped_and_shown(follow):
    recipe = follow("loss-spike")
    recipe.shows(recipe.run(), r"skipped the update of step \d+: it is a spike")
    recipe.shows(listed := recipe.run(), "ERROR 404")
    worst = re.findall(r"(?m)^step (\d+).*\n.*\n +text: (.*)", listed)
    skipped = [skip["step"] for skip in events_in(Path("runs/spike"), "skip")]
    assert [int(step) for step, _ in worst] == skipped
    assert ["ERROR 404" in text for _, text in worst] == [True] * len(skipped)


@pytest.mark.skipif(not (find_spec("wandb") and find_spec("mlflow")), reason="needs the trackers")
def test_both_trackers_get_stepmeters_metrics_from_both_trainers(follow, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        del os.environ[name]
    # The trackers' telemetry and probes are off, and W&B's addresses lead to a server of our own.
    os.environ.update(
        WANDB_ERROR_REPORTING="false",
        WANDB_X_DISABLE_STATS="true",
        WANDB_X_DISABLE_META="true",
        WANDB_X_DISABLE_MACHINE_INFO="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="true",
        HOME=str(tmp_path),
    )
    recipe = follow("wandb-mlflow")
    with Endpoint() as server:
        os.environ["WANDB_BASE_URL"] = address = server.url.rpartition("/")[0]
        os.environ["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = address
        recipe.run()
        recipe.run()
    assert not server.paths
    logs = list(Path().glob("wandb/offline-run-*/*.wandb"))
    names = [re.search(rb"(train/)?stepmeter/step_ms", log.read_bytes())[0] for log in logs]
    assert sorted(names) == [b"stepmeter/step_ms", b"train/stepmeter/step_ms"]
    database = sqlite3.connect("mlflow.db")
    rows = database.execute("select key, step, value from metrics order by timestamp").fetchall()
    database.close()
    print(*rows, sep="\n")
    step_ms = {step: value for key, step, value in rows if key == "stepmeter/step_ms"}
    assert sorted(step_ms) == [9, 10, 19, 20, 29, 30]  # Lightning counts from 0.
    assert step_ms[30] == pytest.approx(steps_of("runs/gpt").step_ms[20:].mean(), rel=0.01)
    assert step_ms[29] == pytest.approx(steps_of("runs/linear").step_ms[20:].mean(), rel=0.01)
    recipe.shows(
        " ".join(key for key, _, _ in rows), "stepmeter/tokens_per_second", "stepmeter/data_ms"
    )
