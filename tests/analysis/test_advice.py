"""Each piece of advice is read from its real text and applied to that trainer."""

import ast
import gc
import importlib
import inspect
import re
import subprocess
import tempfile
import types
from pathlib import Path

import pytest
import torch
import transformers

from stepmeter.analysis.advice import _ADVICE, advice, stall_advice
from stepmeter.analysis.verdict import verdict
from stepmeter.records.totals import Totals
from stepmeter.transformers.advice import advice_for
from support import rl
from support.following import choices, follow_to_the_end, followed, settings_in
from support.launch_queue import SimulatedGpu
from support.planted_costs import BATCH, CASES, GPU_CASES, LONG, Plant, run
from support.stalls import SimulatedClock
from support.trainers import ADAPTERS, IS_LIGHTNING_2_4, skip_if_it_resumes_badly

CORES = 3
LIGHTNING, HF = ["lightning"], ["transformers"]
SIMULATED = {
    "host: small batches": {"lengths": [LONG] * 32 * BATCH, "launches": (200, 15)},
    "sync: a read of each value": {
        "lengths": [LONG] * 24 * BATCH,
        "launches": (160, 50),
        "batch_size": BATCH,
    },
}
"""What the `GPU_CASES` change to be short."""
PLANTED = [(name, kind) for name, kinds in CASES.items() for kind in kinds]
PLANTED += [(name, kind) for name in SIMULATED for kind in ADAPTERS]

_FUSED_AND_CLIPPED = {"fused": True, "clip": 1.0}
BY_TOPIC = [
    (topic, kind, settings)
    for topic, kinds, settings in [
        ("precision", ADAPTERS, {}),
        ("precision", LIGHTNING, _FUSED_AND_CLIPPED),
        ("precision without bf16", ADAPTERS, {}),
        ("precision without bf16", LIGHTNING, _FUSED_AND_CLIPPED),
        ("fused optimizer", HF, {"options": {"optim": "adamw_torch"}}),
        ("sync in logging_nan_inf_filter", HF, {}),
        ("sync in logging_steps", HF, {}),
        ("sync in non_blocking", HF, {}),
        ("sync in include_num_input_tokens_seen", HF, {}),
        ("sync in GradScaler", ADAPTERS, {"precision": "fp16"}),
        ("sync in GradScaler", LIGHTNING, {"precision": "fp16", "clip": 1.0}),
        ("sync in prog_bar", LIGHTNING, {}),
        ("sync in log_every_n_steps", LIGHTNING, {}),
    ]
    for kind in kinds
]
"""Advice against what only a GPU shows, with the job whose trainer chooses its text."""
STALLS = {
    stall_advice(cause, where, "forward")
    for cause in ("gc", "compile", "storage", "contention", "allocator", "code", "unknown")
    for where in (None, "a.py:1")
}
THROTTLING = ("thermal throttling", "power throttling", "other throttling")
MASK = "sync in attention_mask"


@pytest.fixture(autouse=True)
def _same_machine(monkeypatch):
    # Accelerate would read a package's metadata in each step, which is half of its time.
    monkeypatch.setattr("accelerate.optimizer.is_lomo_available", lambda: False)
    # TRL is imported after the module has begun, and each Trainer collects garbage.
    gc.freeze()
    monkeypatch.setattr("stepmeter.callbacks.summary_setup.cores_for_each_rank", lambda _: CORES)


@pytest.fixture
def uncompiled():
    """The trainer still takes the settings and wraps the model. Inductor would need a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


_first_runs = {}


def first_run(plant, key):
    """Its summary and seconds. They are kept, since the check for untested advice needs them."""
    if key not in _first_runs:
        with tempfile.TemporaryDirectory() as directory:
            _first_runs[key] = run(plant, Path(directory))
    return _first_runs[key]


def planted(name, kind, monkeypatch):
    if name in CASES:
        return Plant(kind, clock=SimulatedClock().install(monkeypatch), **CASES[name][kind])
    gpu = SimulatedGpu().install(monkeypatch)
    return Plant(kind, gpu=gpu, **GPU_CASES[name][kind] | SIMULATED[name])


def by_topic(topic, kind, settings, device="cpu"):
    plant = Plant(kind, device, SimulatedClock(), [LONG] * 2 * BATCH, compute=0, **settings)
    summary, _ = first_run(plant, (kind, device, repr(settings)))
    return plant, advice(topic, kind, summary["state"]["totals"]["advice"])


def assert_trained_alike(after, before):
    assert after["ended"]["cause"] == "finished"
    assert bool(after["validations"]) == bool(before["validations"])
    assert after["saves"] or not before["saves"]


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(("name", "kind"), PLANTED)
def test_the_advice_trains_and_saves_about_what_was_promised(name, kind, tmp_path, monkeypatch):
    if name.startswith("lost"):
        skip_if_it_resumes_badly(kind)
    plant = planted(name, kind, monkeypatch)
    before, seconds = first_run(plant, (name, kind))
    found = before["verdict"]
    assert found["cause"] == name.partition(":")[0]
    after, seconds_after = follow_to_the_end(plant, found, tmp_path)
    assert_trained_alike(after, before)
    assert 0.5 < (seconds - seconds_after) / found["seconds"] < 2
    if found["cause"] in ("data", "host"):
        assert after["samples"] == before["samples"]
    for place, choice in enumerate(choices(found["advice"])[1:]):
        changed = followed(plant, choice)
        # Less of a planted sleep cannot make a trainer fail.
        if re.search("[=(]", choice):
            assert_trained_alike(run(changed, tmp_path / str(place))[0], before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("topic", "kind", "settings"), BY_TOPIC)
def test_the_advice_against_a_gpus_costs_trains(topic, kind, settings, device, tmp_path):
    plant, text = by_topic(topic, kind, settings, device)
    for place, choice in enumerate(choices(text)):
        changed = followed(plant, choice)
        if device == "cuda" or "tf32" not in changed.options:
            assert run(changed, tmp_path / str(place))[0]["steps"] == 2


@pytest.mark.usefixtures("uncompiled")
def test_the_advice_against_slow_steps_trains(adapter, tmp_path):
    plant = Plant(adapter, clock=SimulatedClock(), lengths=[LONG] * 2 * BATCH, compute=0)
    texts = {choice for each in STALLS for choice in choices(each)}
    for place, choice in enumerate(texts):
        changed = followed(plant, choice)
        if re.search(r"=|gc\.freeze|sm\.", choice):
            assert run(changed, tmp_path / str(place))[0]["steps"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("topic", "accumulate"), [("CUDA graphs", 1), ("compile", 2)])
def test_the_advice_to_compile_trains_on_a_gpu(adapter, topic, accumulate, tmp_path):
    plant = Plant(adapter, "cuda", compute=0, accumulate=accumulate)
    assert run(followed(plant, advice(topic, adapter)), tmp_path)[0]["steps"] == 18 // accumulate


def test_no_fused_optimizer_is_advised_where_lightning_would_refuse_it(tmp_path):
    settings = {"precision": "bf16", "clip": 1.0}
    plant, text = by_topic("fused optimizer", "lightning", settings)
    assert text == ""
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        run(followed(plant, advice("fused optimizer", "lightning", optimizer="AdamW")), tmp_path)


@pytest.mark.parametrize(("free_gib", "factor"), [(70, 4), (20, 2), (5, None)])
def test_a_larger_batch_is_advised_only_as_far_as_it_fits(free_gib, factor, monkeypatch):
    key = ("host: small batches", "loop")
    summary, _ = first_run(planted(*key, monkeypatch), key)
    totals = Totals.from_state(summary["state"]["totals"])
    totals.memory = {"activations_bytes": 10 * 2**30, "free_bytes": free_gib * 2**30}
    first, *_ = choices(verdict(totals, "loop")["advice"])
    assert first.startswith(f"{factor} times the batch" if factor else "CUDA graphs")


def test_cuda_graphs_are_not_advised_with_gradient_accumulation(monkeypatch):
    key = ("host: small batches", "loop")
    totals = Totals.from_state(first_run(planted(*key, monkeypatch), key)[0]["state"]["totals"])
    totals.pace.micro_batches = 2
    text = verdict(totals, "loop")["advice"]
    assert ("torch.compile(model)" in text, "CUDA graphs" in text) == (True, False)


def test_a_4d_attention_mask_trains(tmp_path):
    dimensions = int(re.search(r"(\d)-D attention_mask", advice(MASK, "transformers"))[1])
    ids, mask = torch.full((4, 6), 3), torch.ones(4, 1, 6, 6).tril().bool()
    assert mask.ndim == dimensions
    job = rl.trainer_job(
        (transformers.Trainer, transformers.TrainingArguments),
        tmp_path,
        train_dataset=range(8),
        data_collator=lambda _: {"input_ids": ids, "labels": ids, "attention_mask": mask},
    )
    assert job.run().summary["samples"] == 20


def vllm_advice(directory):
    """As if the trainer had a GPU."""
    trainer = rl.grpo(directory).trainer
    args = types.SimpleNamespace(**vars(trainer.args), device=torch.device("cuda"))
    trainer.args = args
    return next(
        each for each in choices(advice_for(trainer, False)["generation"]) if "vllm" in each
    )


def test_the_advice_on_vllm_needs_no_server_and_says_what_to_install(tmp_path):
    text = vllm_advice(tmp_path)
    config = rl.trl_classes("GRPO")[1](str(tmp_path), use_cpu=True, bf16=False, **settings_in(text))
    assert (config.use_vllm, config.vllm_mode) == (True, "colocate")
    assert text.startswith("installing vllm") == (importlib.util.find_spec("vllm") is None)


@pytest.mark.gpu
@pytest.mark.parametrize("topic", THROTTLING)
def test_the_advice_on_throttling_names_a_command_that_runs(topic):
    command = advice(topic, "loop").partition("; see ")[2]
    assert subprocess.check_output(command.split())


def pieces_of_advice():
    """Every text in the modules that hold advice, cut where a value is filled in."""
    packages = ("analysis", "lightning", "transformers")
    modules = [importlib.import_module(f"stepmeter.{package}.advice") for package in packages]
    for tree in map(ast.parse, map(inspect.getsource, modules)):
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in set(ast.walk(tree)) - docstrings:
            text = getattr(node, "value", None)
            if isinstance(text, str) and text not in _ADVICE and re.search("[ =]", text):
                yield from re.split(r"\{\w*\}", text.replace("{{", "{").replace("}}", "}"))


def test_no_advice_is_left_untested(tmp_path):
    texts = [by_topic(*each)[1] for each in BY_TOPIC]
    texts += [advice(topic, "loop") for topic in (MASK, *THROTTLING)] + [vllm_advice(tmp_path)]
    texts += STALLS
    for name, kind in PLANTED:
        if not (IS_LIGHTNING_2_4 and (name[:4], kind) == ("lost", "lightning")):
            with pytest.MonkeyPatch.context() as monkeypatch:
                summary, _ = first_run(planted(name, kind, monkeypatch), (name, kind))
                texts.append(summary["verdict"]["advice"])
    untested = {piece for piece in pieces_of_advice() if not any(piece in text for text in texts)}
    # A release of transformers has only one of the two names for grouping by length.
    is_new = hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    other_release = "group_by_length=True" if is_new else "train_sampling_strategy"
    assert {piece for piece in untested if other_release not in piece} == set()
