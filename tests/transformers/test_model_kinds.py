"""Every kind of model is saved as it was at its step, and can be restored."""

import copy
import threading
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import stepmeter as sm
from stepmeter.store import commit
from support.poison import RollsBack, Sees
from support.processes import on_ranks
from support.resuming import At, job, path_of
from support.toy import VOCABULARY, same_weights, sentences

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "tied": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    ),
    "experts": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_local_experts=2)
    ),
    "encoder": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "encoder-decoder": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=VOCABULARY, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
        )
    ),
}
PROMPT = {"num_virtual_tokens": 3}
ARGUMENTS = {
    "PROMPT_TUNING": PROMPT,
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "P_TUNING by LSTM": PROMPT
    | {"encoder_hidden_size": 8, "encoder_reparameterization_type": "LSTM", "encoder_dropout": 0.3},
    "PREFIX_TUNING": PROMPT,
    "PREFIX_TUNING projected": PROMPT | {"prefix_projection": True, "encoder_hidden_size": 8},
    "CARTRIDGE": PROMPT,
    "LORA with DoRA": {"use_dora": True, "modules_to_save": ["lm_head"]},
    "LORA with tokens": {"trainable_token_indices": [1, 2]},
    "ADALORA": {"total_step": 6},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "OFT": {"oft_block_size": 4},
    "MISS": {"r": 4},
    "FOURIERFT": {"n_frequency": 8},
    "WAVEFT": {"n_frequency": 8},
    "VBLORA": {"vector_length": 4},
    "VBLORA top-k": {"vector_length": 4, "save_only_topk_weights": True},
    "RANDLORA": {"r": 4},
    "ROAD": {"group_size": 4},
    "TRAINABLE_TOKENS": {"token_indices": [1, 2]},
    "SHIRA": {"r": 2},
    "C3A": {"block_size": 4},
    "GRALORA": {"r": 4},
    "PSOFT": {"r": 4},
    "MULTITASK_PROMPT_TUNING": PROMPT | {"num_tasks": 2},
    "POLY": {"r": 2, "n_tasks": 2, "n_skills": 2, "target_modules": ["q_proj"]},
    "CPT": {"cpt_token_ids": [1, 2], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 2]},
}
TASK = {"task_ids": torch.tensor(1)}
INPUTS = {"MULTITASK_PROMPT_TUNING": TASK, "POLY": TASK}
# X-LoRA needs adapters that were trained before.
METHODS = [kind.value for kind in peft.PeftType if kind.value != "XLORA"]
KINDS = list(dict.fromkeys([*MODELS, *METHODS, *(n for n in ARGUMENTS if n.split()[0] in METHODS)]))


def build(kind):
    transformers.set_seed(0)
    if kind in MODELS:
        return MODELS[kind]()
    if kind == "ADAMSS":
        pytest.importorskip("sklearn")
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind.split()[0]]
    with warnings.catch_warnings(action="ignore"):
        config = config_class(task_type="CAUSAL_LM", **ARGUMENTS.get(kind, {}))
        return peft.get_peft_model(base, config)


def trained(kind, directory, *callbacks, **settings):
    def optimizer(model):
        return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.05)

    usual = {"model": build(kind), "steps": 4, "optimizer": optimizer}
    usual |= {"data": sentences(12), **settings}
    for name in {"data", "val_data"} & usual.keys():
        usual[name] = [sample | INPUTS.get(kind, {}) for sample in usual[name]]
    return job("transformers", directory, *callbacks, **usual).run()


def model_files(folder):
    names = ("*.safetensors", "*config.json", "stepmeter_weights.pt", "optimizer.pt")
    return {path.name: path.read_bytes() for name in names for path in folder.glob(name)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_write_gives_the_files_of_a_blocking_one(kind, tmp_path, monkeypatch):
    def late(target):
        assert target.name != "checkpoint-2" or moved_on.wait(60)
        return staging(target)

    stock = {"monitored": False, "trainer_options": {"save_strategy": "steps", "save_steps": 2}}
    plain = trained(kind, tmp_path / "plain", **stock)
    blocking = trained(kind, tmp_path / "blocking", sm.Checkpoint(2, asynchronous=False))
    moved_on, staging = threading.Event(), commit.staging
    monkeypatch.setattr(commit, "staging", late)
    slow = trained(kind, tmp_path, sm.Checkpoint(2), At(4, lambda run: moved_on.set()))
    assert slow.events("checkpoint")[0]["asynchronous"]
    files, expected = (model_files(path_of(run, 2)) for run in (slow, blocking))
    # The same tensors give other bytes as views of one buffer, or as torch draws the file's id.
    for name in [name for name in expected if name.endswith(".pt")]:
        loaded = (torch.load(path_of(run, 2) / name) for run in (slow, blocking))
        states = [each.get("state", each) for each in loaded]
        torch.testing.assert_close(*states, rtol=0, atol=0)
        del files[name], expected[name]
    assert files == expected
    for path in path_of(plain, 2).glob("*.safetensors"):
        assert same_weights(load_file(path), load_file(path_of(slow, 2) / path.name))


@pytest.mark.parametrize("kind", KINDS)
def test_the_restored_model_is_the_one_that_was_scored(kind, tmp_path):
    def note(run):
        scored[run.step] = copy.deepcopy(run.model.state_dict())
        return abs(run.step - 2)

    scored, saving = {}, sm.Checkpoint(monitor=note, mode="min", restore_best=True)
    run = trained(kind, tmp_path, saving, val_data=sentences(4), val_every_steps=1)
    assert not same_weights(scored[2], scored[4])
    assert same_weights(run.model, scored[2])
    assert run.events("message")[-1]["text"].startswith("restored the weights of step 2")


@pytest.mark.parametrize("kind", ["P_TUNING", "PREFIX_TUNING projected"])
def test_a_prompt_encoder_resumes_exactly(kind, tmp_path):
    whole = trained(kind, tmp_path, sm.Checkpoint(2))
    resumed = trained(kind, tmp_path / "b", sm.Checkpoint(2), resume=str(path_of(whole, 2)))
    assert same_weights(resumed.model, whole.model)


def assert_rolls_back_in_place(kind, directory):
    def look(run):
        weights = run.model.state_dict()
        return copy.deepcopy(weights), [(p.data_ptr(), p.requires_grad) for p in weights.values()]

    states = Sees(look)
    trained(kind, directory, sm.Checkpoint(1), RollsBack(3, 1), states)
    assert not same_weights(states.seen[2][0], states.seen[1][0])
    assert same_weights(states.seen[3][0], states.seen[1][0])
    assert states.seen[3][1] == states.seen[2][1]


@pytest.mark.parametrize(
    "kind", ["tied", "experts", "LORA with DoRA", "P_TUNING", "PREFIX_TUNING projected"]
)
def test_a_rollback_puts_the_weights_back_in_place(kind, tmp_path):
    assert_rolls_back_in_place(kind, tmp_path)


@pytest.mark.slow
def test_a_rollback_reaches_the_ranks_that_save_nothing(tmp_path):
    kinds = ("tied", "LORA with DoRA")
    on_ranks(lambda rank: [assert_rolls_back_in_place(kind, tmp_path / kind) for kind in kinds])
