import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from stepmeter.mfu.formula import transformer_flops

SAMPLES, LENGTH = 2, 48
SMALL = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 160, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}


def build(class_name, **settings):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**(SMALL | settings))
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    return model_class(config)


def llama(**settings):
    return build("LlamaForCausalLM", **(GROUPED | settings))


def formula(model, length=LENGTH):
    return transformer_flops(model)(SAMPLES, SAMPLES * length, None)


def torchs_count(model, causal):
    """Eager attention multiplies the whole square with `bmm`; the convention is to count half."""
    ids = torch.randint(1, 300, (SAMPLES, LENGTH))
    with FlopCounterMode(display=False) as counter:
        output = model(input_ids=ids)
        sum(each.sum() for each in output.values() if torch.is_tensor(each)).backward()
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    return counter.get_total_flops() - (attention / 2 if causal else 0)


@pytest.mark.parametrize(
    ("class_name", "settings", "causal"),
    [
        ("GPT2LMHeadModel", {}, True),
        ("LlamaForCausalLM", GROUPED | {"head_dim": 32}, True),
        ("LlamaForCausalLM", GROUPED | {"tie_word_embeddings": True}, True),
        ("LlamaForSequenceClassification", GROUPED, True),
        ("BertForMaskedLM", {"intermediate_size": 256}, False),
        ("BertForSequenceClassification", {"intermediate_size": 256}, False),
        ("BertModel", {"intermediate_size": 256}, False),
        ("RobertaForSequenceClassification", {"intermediate_size": 256}, False),
        ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 8}, True),
        (
            "Qwen2MoeForCausalLM",
            EXPERTS
            | {
                "num_experts": 6,
                "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": 96,
            },
            True,
        ),
    ],
)
def test_formula_agrees_with_torchs_operator_count(class_name, settings, causal):
    model = build(class_name, **settings)
    if not causal and transformers.__version__ < "5":
        pytest.skip("its attention does not say whether it is causal, so operators are counted")
    assert formula(model) == pytest.approx(torchs_count(model, causal), rel=0.002)


def test_description_has_the_three_terms_of_the_formula():
    description = transformer_flops(build("GPT2LMHeadModel")).describe(2, 2 * LENGTH, None)
    assert (description.method, description.per) == ("formula", "token")
    assert description.parts == {
        "blocks": 6 * 3 * 12 * 64**2,
        "head": 6 * 300 * 64,
        "attention": 6 * 3 * 64 * LENGTH,
    }


def test_lora_costs_fewer_flops_and_agrees_with_the_operator_count():
    model = llama(num_hidden_layers=8)
    full = formula(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    assert formula(model) < 0.75 * full
    assert formula(model) == pytest.approx(torchs_count(model, causal=True), rel=0.02)


def test_refresh_follows_frozen_lower_layers():
    model = llama()
    flops = transformer_flops(model)
    for part in (model.model.embed_tokens, model.model.layers[:2], model.lm_head):
        part.requires_grad_(False)
    flops.refresh()
    expected = torchs_count(model, causal=True)
    assert flops(SAMPLES, SAMPLES * LENGTH, None) == pytest.approx(expected, rel=0.002)


def test_sliding_window_counts_the_positions_it_sees():
    model = build("MistralForCausalLM", **GROUPED, sliding_window=256)
    pairs = torch.ones(1024, 1024).tril().triu(-255).sum().item()
    attention = transformer_flops(model).describe(1, 1024, None).parts["attention"]
    assert attention * 1024 == pytest.approx(12 * 3 * 64 * pairs, rel=0.002)


def test_model_is_found_inside_wrappers():
    model = llama()
    holder = nn.ModuleDict({"net": torch.compile(model), "probe": nn.Linear(64, 2)})
    assert formula(nn.DataParallel(holder)) == formula(model)


def test_subclass_keeps_its_vocabulary_head():
    class Mine(transformers.LlamaForCausalLM):
        pass

    model = llama()
    assert formula(Mine(model.config)) == formula(model)


def test_sharded_weights_count_by_their_whole_shape():
    model = build("MixtralForCausalLM", **EXPERTS, num_local_experts=8)
    whole = formula(model)
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        assert formula(model) == whole
    finally:
        dist.destroy_process_group()


def test_packed_four_bit_weights_count_by_their_declared_shape():
    model = llama()
    layer = model.model.layers[1].mlp.up_proj.requires_grad_(False)
    frozen = formula(model)
    packed = torch.zeros(layer.weight.numel() // 2, 1, dtype=torch.uint8)
    layer.weight = nn.Parameter(packed, requires_grad=False)
    assert formula(model) == frozen


@pytest.mark.parametrize(
    "make",
    [
        lambda: build("T5ForConditionalGeneration", d_ff=32),
        lambda: build("ViTModel", intermediate_size=32),
        lambda: build("AlbertModel", intermediate_size=32),
        lambda: build("LongformerModel", intermediate_size=32),
        lambda: build("DiffLlamaModel", **GROUPED),
        lambda: build("GPT2Model", add_cross_attention=True),
        lambda: nn.ModuleList([llama(), llama()]),
        lambda: nn.ModuleList([llama(), nn.Conv2d(64, 64, 3)]),
        lambda: nn.Linear(4, 4),
    ],
    ids=["t5", "vit", "shared", "sparse", "differential", "cross", "two", "extra", "none"],
)
def test_no_formula_where_it_would_be_wrong(make):
    assert transformer_flops(make()) is None


def test_no_figure_without_the_lengths():
    assert transformer_flops(llama())(4, 0, None) is None


@pytest.mark.parametrize("window", [None, 8])
def test_packed_samples_cost_what_they_would_apart_if_the_kernel_skips_across_them(window):
    model = build("MistralForCausalLM", sliding_window=window, **GROUPED)
    lengths = [3, 20, 9]
    batch = {"position_ids": torch.cat([torch.arange(n) for n in lengths]).view(1, -1)}
    plain = transformer_flops(model)
    assert plain(1, 32, batch) == plain(1, 32, None)
    model.config._attn_implementation = "flex_attention"
    flops, apart = transformer_flops(model), sum(plain(1, n, None) for n in lengths)
    assert flops(1, 32, batch).item() == pytest.approx(apart, rel=1e-12)
    assert sum(flops.describe(1, 32, batch).parts.values()) == pytest.approx(apart / 32, rel=1e-12)
    assert flops(1, 32, {"position_ids": batch["position_ids"].to("meta")}).is_meta
