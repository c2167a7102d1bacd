"""Holding a batch, reading its samples' losses, and choosing ranks and files."""

import collections
import dataclasses
import io
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stepmeter.callbacks.spike_guard.batches.choosing import (
    SavedFile,
    ranks_standing_out,
    within_cap,
)
from stepmeter.callbacks.spike_guard.batches.holding import HeldBatches, Holder
from stepmeter.callbacks.spike_guard.batches.losses import (
    possible_losses,
    read_terms,
    sample_losses,
    terms_from_logits,
)
from stepmeter.callbacks.spike_guard.batches.samples import columns_of, describe_samples

_GENERATOR = torch.Generator().manual_seed(0)
IDS = torch.randint(0, 7, (3, 6), generator=_GENERATOR)
LOGITS = torch.randn(3, 6, 7, generator=_GENERATOR, requires_grad=True)
MASKED = IDS.masked_fill(torch.arange(6) > torch.tensor([[5], [2], [3]]), -100)
WEIGHTS = torch.rand(7, generator=_GENERATOR)


def flat(logits, targets, **options):
    return functional.cross_entropy(logits.reshape(-1, 7), targets.reshape(-1), **options)


LOSSES = {
    "as given": (MASKED, flat),
    "sliced": (MASKED, lambda x, y: flat(x[:, :-1], y[:, 1:])),
    "padded": (MASKED, lambda x, y: flat(x, functional.pad(y[:, 1:], (0, 1), value=-100))),
    "soft prompt": (MASKED[:, 2:], lambda x, y: flat(x, functional.pad(y, (2, 0), value=-100))),
    "time first": (MASKED, lambda x, y: flat(x.transpose(0, 1), y.T)),
    "classes second": (MASKED, lambda x, y: functional.cross_entropy(x.transpose(1, 2), y)),
    "ignored class": (MASKED.where(MASKED >= 0, 255), lambda x, y: flat(x, y, ignore_index=255)),
    "class weights": (MASKED, lambda x, y: flat(x, y, weight=WEIGHTS)),
    "one label": (IDS[:, 0], lambda x, y: functional.cross_entropy(x[:, 0], y)),
    "several labels": (
        IDS % 2,
        lambda x, y: functional.binary_cross_entropy_with_logits(x[..., 0], y.float()),
    ),
    "probabilities": (
        IDS % 2,
        lambda x, y: functional.binary_cross_entropy(x[..., 0].sigmoid(), y.float()),
    ),
    "regression": (IDS / 2, lambda x, y: functional.mse_loss(x[..., 0], y)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_samples_loss_is_that_of_a_batch_with_only_that_sample(name):
    labels, loss_of = LOSSES[name]
    loss = loss_of(LOGITS, labels)
    found = sample_losses(read_terms(loss / 4 + 0 * LOGITS.sum()), [labels], 3)
    alone = [loss_of(LOGITS[row : row + 1], labels[row : row + 1]).item() for row in range(3)]
    assert found.means == approx(alone, rel=1e-5)
    assert possible_losses([[found]])[0] == approx(loss.item(), rel=1e-5)
    untouched = loss_of(LOGITS, labels)
    assert torch.equal(*(torch.autograd.grad(each, LOGITS)[0] for each in (loss, untouched)))


@pytest.mark.parametrize(
    ("batch", "logits", "name"),
    [
        ({"input_ids": IDS, "labels": MASKED}, LOGITS, "sliced"),
        ({"input_ids": IDS.roll(1, 1), "labels": MASKED}, LOGITS, "as given"),
        ((torch.rand(3, 2), IDS[:, 0]), LOGITS[:, 0], "one label"),
    ],
)
def test_the_logits_give_the_same_losses_as_autograd(batch, logits, name):
    labels, loss_of = LOSSES[name]
    expected = sample_losses(read_terms(loss_of(LOGITS, labels)), [labels], 3).means
    terms = terms_from_logits(batch, {"logits": logits})
    assert sample_losses(terms, [labels], 3).means == approx(expected, rel=1e-5)


def test_rows_that_the_model_has_reordered_get_no_loss():
    assert sample_losses(read_terms(flat(LOGITS.flip(0), IDS.flip(0))), [IDS], 3) is None


def test_two_loss_functions_give_no_loss():
    assert read_terms(flat(LOGITS, IDS) + flat(2 * LOGITS, IDS)) is None


def test_a_checkpointed_loss_is_not_computed_again():
    calls = []
    loss = checkpoint(lambda x: calls.append(1) or flat(x, IDS), LOGITS, use_reentrant=False)
    assert (read_terms(loss), calls) == (None, [1])


def test_the_log_probabilities_are_freed_by_the_backward_pass_as_ever():
    log_probabilities = LOGITS.flatten(0, 1).log_softmax(1)
    storage = weakref.ref(log_probabilities.untyped_storage())
    terms = read_terms(loss := functional.nll_loss(log_probabilities, IDS.flatten()))
    del log_probabilities
    assert storage() is not None
    torch.autograd.grad(loss, LOGITS)
    assert storage() is None
    assert terms.values.numel() == IDS.numel()


def test_batches_that_nothing_writes_to_are_copied_only_in_the_first_steps():
    holder, copied = Holder(2**20), []
    for _ in range(12):
        (held := holder.begin_step()).add({"ids": IDS})
        copied.append(held.batches[0]["ids"].data_ptr() != IDS.data_ptr())
        holder.release(held)
    assert copied == [True] * 8 + [False] * 4


def test_the_tensors_of_a_loaders_workers_keep_no_files_open():
    held, before = HeldBatches(False, 2**20), psutil.Process().num_fds()
    for _ in range(50):
        held.add(IDS.clone().share_memory_())
    assert psutil.Process().num_fds() < before + 25


def test_a_tensor_beyond_the_room_is_left_out_and_its_ids_stay():
    (held := HeldBatches(False, 1000)).add({"video": torch.zeros(3, 2**18), "id": IDS})
    (batch,) = held.on_host()
    assert "too large" in batch["video"]
    assert torch.equal(batch["id"], IDS)


@dataclasses.dataclass
class Record:
    ids: object


class Custom:
    def __init__(self, ids):
        self.ids, self.itself, self.file = ids, self, io.StringIO()


@pytest.mark.parametrize(
    "wrap",
    [
        Record,
        Custom,
        collections.namedtuple("Batch", "ids"),
        lambda ids: transformers.BatchEncoding({"ids": ids}),
        lambda ids: {"ids": ids.numpy(), "more": [np.str_("a"), np.array(["b"]), Path("c"), len]},
        lambda ids: {"ids": ids, "sparse": ids.to_sparse(), "n": np.float32(1), (1, 2): None},
        lambda ids: {"ids": ids, "rows": torch.nested.nested_tensor([*ids], layout=torch.jagged)},
        lambda ids: {"ids": torch.cat([ids, torch.zeros(10**5, 6, dtype=torch.long)])[:3]},
    ],
)
def test_any_batch_becomes_a_small_file_that_loads_safely(wrap):
    (held := HeldBatches(True, 2**20)).add(wrap(IDS))
    assert not held.was_written_to()
    torch.save(held.on_host(), file := io.BytesIO())
    assert file.tell() < 20_000
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True)[0]["ids"], IDS)


@pytest.mark.parametrize(
    ("batch", "fields"),
    [
        ((torch.zeros(2, 9), torch.tensor([4, 5])), {"batch[1]": 5}),
        ([{"id": "a", "n": 1}, {"id": "b", "n": 2}], {"id": "b", "n": 2}),
        ({"x": torch.zeros(2, 9), "meta": {"url": ("a", "b")}}, {"meta.url": "b"}),
        ({"span": torch.tensor([[0, 8], [8, 16]]), "size": 2}, {"span": "[8, 16]"}),
    ],
)
def test_what_a_batch_has_for_each_row_describes_its_sample(batch, fields):
    assert list(describe_samples(columns_of(batch, 2), [None] * 2, 0, None, 99))[1].fields == fields


def test_ids_that_the_tokenizer_refuses_are_given_as_they_are():
    class Strict:
        def decode(self, ids):
            raise KeyError(ids[0])

    first, *_ = describe_samples({"input_ids": IDS}, [None] * 3, 0, Strict(), 99)
    assert (first.text, first.tokens) == (None, IDS[0].tolist())


@pytest.mark.parametrize(
    ("losses", "ranks"),
    [
        ([3.0, 9.0], [1]),
        ([5.0, 9.0], [0, 1]),
        ([3.0, 3.1, 6.0, 9.0], [2, 3]),
        ([3.0, None], [0, 1]),
        ([3.0, 3.0], [0, 1]),
        ([2.0, 2.5, 3.0, 3.5, 4.5, 3.0, 2.5, 30.0], [7]),
    ],
)
def test_the_ranks_whose_loss_stands_out(losses, ranks):
    assert ranks_standing_out(losses, limit=4.0) == ranks


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(0, 4), st.floats(1, 9)), min_size=1),
    st.integers(1, 8),
    st.integers(50, 400),
)
def test_the_cap_holds_and_keeps_the_largest_spike_and_every_burst(drawn, max_files, max_bytes):
    files = [SavedFile(step, 0, *each) for step, each in enumerate(drawn)]
    kept = within_cap(files, max_files, max_bytes)
    assert len(kept) <= max_files
    assert sum(file.size_bytes for file in kept) <= max_bytes
    assert max(file.ratio for file in kept) == max(file.ratio for file in files)
    if len(bursts := {file.burst for file in files}) <= min(max_files, max_bytes // 50):
        assert {file.burst for file in kept} == bursts
