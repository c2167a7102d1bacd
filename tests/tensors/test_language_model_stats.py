import pickle
from functools import partial

import pytest
import torch
import transformers
from pytest import approx
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import stepmeter as sm
from stepmeter.engine.logits import logit_sums
from stepmeter.loop import Loop
from support.processes import on_ranks
from support.simulated_device import SimulatedQueue
from support.toy import VOCABULARY, Toy, same_weights, sentences
from support.trainers import Job, train


class RecordingToy(Toy):
    """Keeps each token's loss and log-sum-exp, by step and for the validation."""

    def __init__(self):
        super().__init__()
        self.tokens = {}
        self.hooked = set()

    def forward(self, input_ids, attention_mask=None, labels=None):
        when = self.step if self.training else "val"
        if self.head._forward_hooks:
            self.hooked.add(when)
        outputs = super().forward(input_ids, attention_mask, labels)
        logits = outputs["logits"].detach().double()
        early = functional.cross_entropy(logits[:, :3].mT, labels[:, :3], reduction="none")
        losses, normalizers = self.tokens.setdefault(when, ([], []))
        losses += early[labels[:, :3] >= 0].tolist()
        normalizers += logits.logsumexp(2)[attention_mask == 1].tolist()
        return outputs


def expected(*tokens, prefix=""):
    losses, normalizers = ([x for pair in tokens for x in pair[place]] for place in (0, 1))
    figures = {
        "loss_first_3": sum(losses) / len(losses),
        "logsumexp_max": max(normalizers),
        "logsumexp_mean": sum(normalizers) / len(normalizers),
    }
    return approx({prefix + name: value for name, value in figures.items()}, rel=1e-5)


def recorded(job, step, prefix=""):
    starts = (f"{prefix}loss_first", f"{prefix}logsumexp")
    return {name: v for at, name, v in job.metrics if at == step and name.startswith(starts)}


def one_step(tmp_path, model, batch, loss_of, **options):
    """The figures of one step of a hand-written loop, and its loss."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Loop(model, optimizer, sm.LanguageModelStats(**options), run_dir=tmp_path / "run") as loop:
        for _ in loop.batches([batch]):
            loop.backward(loss := loss_of())
            optimizer.step()
    return recorded(Job("loop", tmp_path), 1), loss.item()


def check_against_the_model(adapter, tmp_path, **settings):
    settings |= {"data": sentences(32), "val_data": sentences(10, seed=1), "accumulate": 2}
    job = train(
        adapter, tmp_path, sm.LanguageModelStats(3, positions=3), model=RecordingToy(), **settings
    )
    tokens = job.model.tokens
    assert [recorded(job, step) for step in (1, 2, 3, 4)] == [
        expected(tokens[1]),
        {},
        expected(tokens[3]),
        {},
    ]
    assert recorded(job, 4, "val_") == expected(tokens["val"], prefix="val_")
    assert job.model.hooked == {1, 3, "val"}
    assert not any(module._forward_hooks for module in job.model.modules())
    plain = train(adapter, tmp_path / "plain", monitored=False, **settings)
    assert same_weights(job.model, plain.model)


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_figures_weigh_every_token_alike(adapter, late, tmp_path, monkeypatch):
    if late:
        SimulatedQueue().install(monkeypatch)
    check_against_the_model(adapter, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_figures_on_a_gpu(adapter, precision, tmp_path):
    check_against_the_model(adapter, tmp_path, device="cuda", precision=precision)


def test_figures_cover_both_ranks(trainer, tmp_path):
    def on_rank(rank):
        stats = sm.LanguageModelStats(2, positions=3)
        settings = {"data": sentences(16), "val_data": sentences(16, seed=1)}
        return train(trainer, tmp_path, stats, model=RecordingToy(), **settings).model.tokens

    first, second = on_ranks(on_rank)
    job = Job(trainer, tmp_path)
    assert recorded(job, 2) == expected(first[2], second[2])
    assert recorded(job, 2, "val_") == expected(first["val"], second["val"], prefix="val_")


def test_a_validation_of_the_users_own_is_covered_and_can_be_monitored(tmp_path):
    def evaluate(model):
        return sum(model(**batch)["loss"] for batch in Job("", tmp_path).loader(sentences(10)))

    callbacks = (sm.Validation(evaluate), sm.EarlyStopping("val_loss_first_3"))
    job = train(
        "loop", tmp_path, sm.LanguageModelStats(positions=3), *callbacks, model=RecordingToy()
    )
    assert recorded(job, 5, "val_") == expected(job.model.tokens["val"], prefix="val_")


@pytest.mark.parametrize("kind", ["causal", "masked", "encoder-decoder"])
def test_the_loss_is_that_of_a_transformers_model(kind, tmp_path):
    batch = torch.utils.data.default_collate(sentences(4))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"vocab_size": VOCABULARY, "initializer_range": 1.0}
    if kind == "causal":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    elif kind == "masked":
        model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
        batch["input_ids"][:, 1] = 0
    else:
        config = transformers.T5Config(decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
    figures, loss = one_step(tmp_path, model, batch, lambda: model(**batch).loss)
    assert figures["loss_first_1024"] == approx(loss, rel=1e-5)


def test_generated_text_is_left_out(tmp_path):
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=1)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.arange(8).view(2, 4)

    def loss_of(new_tokens):
        if new_tokens:
            model.generate(ids + 9, max_new_tokens=new_tokens, pad_token_id=0)
        return model(input_ids=ids, labels=ids).loss

    figures, _ = one_step(tmp_path, model, ids, lambda: loss_of(0))
    assert len(figures) == 3
    assert one_step(tmp_path, model, ids, lambda: loss_of(3))[0] == figures


def test_a_plain_model_with_pairs_of_inputs_and_targets(tmp_path):
    model = nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY))
    text = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))

    def loss_of():
        return functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])

    figures, loss = one_step(tmp_path, model, (text[:, :-1], text[:, 1:]), loss_of)
    assert figures["loss_first_1024"] == approx(loss, rel=1e-5)
    figures, _ = one_step(tmp_path, model, text, loss_of, targets=lambda batch: batch[:, 1:])
    assert figures["loss_first_1024"] == approx(loss, rel=1e-5)
    figures, _ = one_step(tmp_path, model, text, loss_of)
    assert list(figures) == ["logsumexp_max", "logsumexp_mean"]
    assert one_step(tmp_path, model, text, loss_of, targets=lambda batch: batch)[0] == {}
    assert any(
        "ValueError at language_model_stats.py" in e["text"]
        for e in Job("loop", tmp_path).events("warning")
    )


def test_a_recomputed_pass_is_not_counted_again(tmp_path):
    model = nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY))
    ids = torch.arange(8).view(2, 4)

    def figures(call):
        return one_step(tmp_path, model, ids, lambda: model(ids).sum() + call(ids + 9).sum())[0]

    with set_checkpoint_early_stop(False):
        assert figures(partial(checkpoint, model, use_reentrant=False)) == figures(model)


def test_a_model_without_logits_trains_on_with_a_warning(tmp_path):
    model, batch = nn.Linear(3, 3), torch.ones(2, 2, 3)
    assert one_step(tmp_path, model, batch, lambda: model(batch).sum())[0] == {}
    assert any("saw no logits" in e["text"] for e in Job("loop", tmp_path).events("warning"))
    assert (
        "logsumexp_max"
        in one_step(tmp_path, model, batch, lambda: model(batch).sum(), module="")[0]
    )


@pytest.mark.parametrize(
    ("real", "places", "early"),
    [
        ([0, 0, 1, 1, 1, 1], None, [2, 3]),
        (None, [0, 1, 2, 0, 1, 2], [0, 1, 3, 4]),
        (None, None, [0, 1]),
    ],
    ids=["padded on the left", "packed", "plain"],
)
def test_positions_count_from_each_sequences_start(real, places, early):
    logits = torch.randn(1, 6, 5, generator=torch.Generator().manual_seed(0))
    targets = torch.arange(6).remainder(5)[None]
    real, places = (values and torch.tensor([values]) for values in (real, places))
    loss, count, *_ = logit_sums(logits, targets, real, places, 2).tolist()
    truth = functional.cross_entropy(logits[0, early], targets[0, early], reduction="sum")
    assert (loss, count) == (approx(truth.item()), len(early))


@pytest.mark.parametrize("shape", [(2, 512, 4096), (256, 4, 4096)])
def test_the_logits_are_never_copied_whole(shape):
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    made_bytes = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not func.is_view:
                made_bytes.append(result.nbytes)
            return result

    with Allocations():
        sums = logit_sums(logits, None, None, None, 1024)
    truth = logits.float().logsumexp(2)
    assert sums[2:].tolist() == approx([truth.sum().item(), 1024, truth.max().item()])
    assert max(made_bytes) <= logits.nbytes / 8


@pytest.mark.gpu
def test_the_logits_of_gpt2_cost_little_memory_on_a_gpu():
    logits = torch.randn(8, 1024, 50257, device="cuda", dtype=torch.bfloat16)
    targets = torch.randint(50257, (8, 1024), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss, count, *_ = logit_sums(logits, targets, None, None, 1024).tolist()
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 8
    truth = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
    assert loss / count == approx(truth.item(), rel=1e-5)


def test_it_pickles_and_checks_its_arguments():
    assert pickle.loads(pickle.dumps(sm.LanguageModelStats(positions=5))).positions == 5
    for name, value in {"every_steps": 0, "positions": 1.5, "module": 3, "targets": "y"}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            sm.LanguageModelStats(**{name: value})
