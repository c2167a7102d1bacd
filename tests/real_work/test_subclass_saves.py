"""TRL and sentence-transformers override save methods, and still save in the background."""

import math
import threading

import pytest
import torch
from real_work.test_transformers import SENTENCES, SETTINGS, AfterStep, datasets, tiny
from safetensors.torch import load_file

import stepmeter as sm
from stepmeter.store import commit
from stepmeter.transformers import Monitor
from support.processes import on_ranks
from support.toy import same_weights

pytestmark = pytest.mark.slow

ARGUMENTS = SETTINGS | {"max_steps": 4, "eval_strategy": "no", "gradient_accumulation_steps": 1}
ARGUMENTS |= {"save_steps": 2, "learning_rate": 0.05}


def rows(*names):
    return datasets.Dataset.from_dict({name: SENTENCES[n : n + 12] for n, name in enumerate(names)})


def sft(root, run_dir, trainer=None, model=None, **settings):
    trl = pytest.importorskip("trl")
    arguments = trl.SFTConfig(run_dir, **ARGUMENTS | settings)
    model = model or tiny("llama", root)
    return (trainer or trl.SFTTrainer)(model, arguments, train_dataset=rows("text"))


def dpo(root, run_dir):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    return trl.DPOTrainer(
        tiny("llama", root),
        args=trl.DPOConfig(run_dir, **ARGUMENTS),
        train_dataset=rows("prompt", "chosen", "rejected"),
        peft_config=peft.LoraConfig(r=2),
    )


def grpo(root, run_dir):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    trl = pytest.importorskip("trl")
    # The entropy controller adds a file to each checkpoint.
    settings = {"num_generations": 2, "max_completion_length": 3, "use_adaptive_entropy": True}
    arguments = trl.GRPOConfig(run_dir, **ARGUMENTS, **settings)
    return trl.GRPOTrainer(tiny("llama", root), length, arguments, rows("prompt"))


def embedder(root, run_dir, static=False, **settings):
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses, modules

    encoder = modules.Transformer(tiny("distilbert", root))
    layers = [encoder, modules.Pooling(16), modules.Dense(16, 4)]
    if static:
        layers = [modules.StaticEmbedding(encoder.tokenizer, embedding_dim=4)]
    model, data = st.SentenceTransformer(modules=layers), rows("anchor", "positive")
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(run_dir, **ARGUMENTS | settings),
        train_dataset=data,
        eval_dataset=data,
        loss=losses.MultipleNegativesRankingLoss(model),
    )


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def events(run_dir, kind):
    return [event for event in sm.read_run(run_dir).events if event["kind"] == kind]


@pytest.mark.parametrize("make", [sft, dpo, grpo, embedder])
def test_a_slow_write_gives_the_trainers_own_files(make, tmp_path, monkeypatch):
    def late(target):
        assert target.name != "checkpoint-2" or moved_on.wait(60)
        return staging(target)

    plain, ours = tmp_path / "plain/run", tmp_path / "ours/run"
    (unmonitored := make(tmp_path, str(plain))).train()
    moved_on, staging = threading.Event(), commit.staging
    monkeypatch.setattr(commit, "staging", late)
    trainer = make(tmp_path, str(ours))
    trainer.add_callback(Monitor(sm.Checkpoint()))
    trainer.add_callback(AfterStep(lambda step, _: step == 3 and moved_on.set()))
    trainer.train()

    assert [event["asynchronous"] for event in events(ours, "checkpoint")] == [True, False]
    assert not events(ours, "message")
    assert same_weights(trainer.model, unmonitored.model)
    assert files_in(ours) >= files_in(plain)
    for name in files_in(plain):
        if name.endswith(".safetensors"):
            assert same_weights(load_file(ours / name), load_file(plain / name))
        elif name.endswith("optimizer.pt"):
            states = (torch.load(folder / name)["state"] for folder in (ours, plain))
            torch.testing.assert_close(*states, rtol=0, atol=0)
        elif name.endswith(".json") and "trainer_state" not in name:
            assert (ours / name).read_bytes() == (plain / name).read_bytes()
    if (plain / "README.md").exists():
        assert "model_name: run\n" in (ours / "README.md").read_text()
    arguments = torch.load(ours / "checkpoint-2/training_args.bin", weights_only=False)
    assert arguments.output_dir == str(ours)

    resumed = make(tmp_path, str(tmp_path / "resumed"))
    resumed.add_callback(Monitor(sm.Checkpoint()))
    resumed.train(str(ours / "checkpoint-2"))
    assert same_weights(resumed.model, unmonitored.model)


def test_two_ranks_save_in_the_background(tmp_path):
    def rank_main(rank):
        trainer = sft(tmp_path, str(tmp_path / "run"), model=model, ddp_backend="gloo")
        trainer.add_callback(Monitor(sm.Checkpoint()))
        trainer.train()

    pytest.importorskip("trl.trainer.sft_trainer")
    model = tiny("llama", tmp_path)
    on_ranks(rank_main)
    assert events(tmp_path / "run", "checkpoint")[0]["asynchronous"]
    assert {"README.md", "checkpoint-2/rng_state_1.pth"} <= files_in(tmp_path / "run")


@pytest.mark.parametrize("below_trl", [False, True])
def test_a_users_override_finds_its_files_and_the_wait_is_explained_once(below_trl, tmp_path):
    trl, found = pytest.importorskip("trl"), []

    class Uploading(trl.SFTTrainer.__base__):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
            found.append(bool(load_file(f"{folder}/model.safetensors")))

    bases = (trl.SFTTrainer, Uploading) if below_trl else (Uploading, trl.SFTTrainer)
    trainer = sft(tmp_path, str(tmp_path / "run"), type("Mine", bases, {}), save_steps=1)
    trainer.add_callback(Monitor(sm.Checkpoint()))
    trainer.train()
    assert found == [True] * 4
    assert [event["text"] for event in events(tmp_path / "run", "message")] == [
        "training waits while checkpoints are written, because Mine overrides _save_checkpoint"
    ]


def test_an_embedders_best_weights_are_compared_and_restored(tmp_path):
    def note(run):
        scored[run.step] = {name: value.clone() for name, value in run.model.state_dict().items()}
        return abs(run.step - 2)

    scored = {}
    trainer = embedder(tmp_path, str(tmp_path / "run"), eval_strategy="steps", eval_steps=1)
    trainer.add_callback(Monitor(sm.Checkpoint(monitor=note, mode="min", restore_best=True)))
    trainer.train()
    assert same_weights(trainer.model, scored[2])
    assert not same_weights(scored[4], scored[2])
    assert events(tmp_path / "run", "message")[-1]["text"].startswith("restored")


def test_weights_that_a_module_writes_by_itself_are_checked_for_nan(tmp_path):
    def poison(step, control):
        if step == 3:
            next(trainer.model.parameters()).data.fill_(math.nan)

    trainer = embedder(tmp_path, str(tmp_path / "run"), static=True)
    trainer.add_callback(Monitor(sm.Checkpoint()))
    trainer.add_callback(AfterStep(poison))
    trainer.train()
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-2"]
