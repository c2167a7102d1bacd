import dataclasses
import math
from collections import namedtuple

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stepmeter.engine.counting import count_batch
from stepmeter.engine.scalars import is_number

IDS = torch.tensor([[5, 6, 7, 0], [8, 0, 0, 0], [9, 9, 9, 9]])
MASK = (IDS != 0).long()
LABELS = torch.tensor([0, 1, 0])
IMAGES = torch.zeros(8, 3, 4, 4)
Pair = namedtuple("Pair", "input_ids attention_mask")


@dataclasses.dataclass
class Encoded:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


def counted(batch, pad_id=None):
    return tuple(None if math.isnan(n) else int(n) for n in count_batch(batch, pad_id)[:3])


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": IDS, "attention_mask": MASK},
        {"input_ids": IDS.flip(1), "attention_mask": MASK.flip(1).bool()},
        {
            "input_ids": IDS,
            "attention_mask": MASK.float(),
            "position_ids": torch.arange(4).repeat(3, 1),
        },
        transformers.BatchEncoding({"input_ids": IDS, "attention_mask": MASK}),
        (transformers.BatchEncoding({"input_ids": IDS, "attention_mask": MASK}), LABELS),
        {"text": {"input_ids": IDS, "attention_mask": MASK}, "label": LABELS},
        {"tokens": IDS, "mask": MASK},
        {"inputs_embeds": torch.zeros(3, 4, 16), "attention_mask": MASK},
        Pair(IDS, MASK),
        Encoded(IDS, MASK),
        [IDS, MASK, LABELS],
        (IDS, MASK.bool()),
    ],
)
def test_padded_text(batch):
    assert counted(batch) == (3, 8, 12)


@pytest.mark.parametrize("batch", [IDS, (IDS, IDS), (IDS, IDS, LABELS), {"input_ids": IDS}])
def test_text_without_a_mask_is_all_real(batch):
    assert counted(batch) == (3, 12, 12)


def test_the_embeddings_padding_id_stands_in_for_a_mask():
    assert counted((IDS, LABELS), pad_id=0) == (3, 8, 12)


@pytest.mark.parametrize(
    "batch",
    [
        IMAGES,
        (IMAGES, torch.zeros(8).long()),
        {"pixel_values": IMAGES, "labels": torch.zeros(8, 5).long()},
        (torch.ones(3), IMAGES, torch.zeros(8)),
        (torch.ones(3), IMAGES),
        [[torch.zeros(3, n + 1, 5) for n in range(8)], [{"boxes": torch.zeros(2, 4)}] * 8],
        ["some text"] * 8,
        {"prompt": ["some text"] * 8},
        (IMAGES.numpy(), list(range(8))),
        [{"image": torch.zeros(3, 5 + n, 5)} for n in range(8)],
        [{"features": torch.zeros(50, 2)}] * 8,
        [(torch.zeros(50, 2), 1)] * 8,
        [torch.zeros(50 + n, 3) for n in range(8)],
        [torch.zeros(3, 5 + n, 5) for n in range(8)],
        ([torch.zeros(50, 3)] * 8, torch.zeros(8)),
        ([IMAGES] * 10, torch.zeros(8)),
        ({"image": IMAGES}, {"label": torch.zeros(8)}),
    ],
)
def test_samples_without_units(batch):
    assert counted(batch) == (8, None, None)


@pytest.mark.parametrize("sample", [{"image": IMAGES[0]}, {"input_ids": IDS[0]}, (IMAGES[0], 1)])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_short_list_of_samples(sample, count):
    assert counted([sample] * count)[0] == count


@pytest.mark.parametrize(("rows", "expected"), [(2, (None, 12, 20)), (3, (None, 16, 24))])
def test_batches_side_by_side_add_their_units_and_leave_the_samples_blank(rows, expected):
    first, second = (Pair(IDS[:n], MASK[:n])._asdict() for n in (3, rows))
    assert counted({"a": first, "b": second}) == counted([first, second]) == expected


def test_two_texts_with_one_label_count_both():
    text = Pair(IDS, MASK)._asdict()
    assert counted((text, text, LABELS)) == (3, 16, 24)


@pytest.mark.parametrize(
    "batch",
    [
        {"a": IMAGES, "b": IMAGES[:6]},
        {"a": [IMAGES, torch.zeros(8)], "b": [IMAGES, torch.zeros(8)]},
        [torch.zeros(50, 3)] * 8,
        [torch.zeros(50, 3), torch.zeros(51, 3)],
        [("question", "answer")] * 8,
    ],
)
def test_what_could_be_read_in_two_ways_is_blank(batch):
    assert counted(batch) == (None, None, None)


def test_only_real_values_with_a_shape_are_numbers():
    assert all(map(is_number, [np.float32(1), np.bool_(True), np.ones((1, 1)), torch.ones(1)]))
    assert not any(map(is_number, [np.str_("a"), np.array(["a"]), torch.tensor(1j)]))


def test_pairs_count_both_sides():
    batch = {
        f"{side}_{k}": v
        for side in ("chosen", "rejected")
        for k, v in Pair(IDS, MASK)._asdict().items()
    }
    assert counted(batch) == (3, 16, 24)


def test_multiple_choice_counts_every_choice():
    assert counted({"input_ids": IDS.repeat(2, 1, 1), "attention_mask": MASK.repeat(2, 1, 1)}) == (
        2,
        16,
        24,
    )


def test_a_mask_that_hides_the_padding_leaves_the_units_blank():
    assert counted({"input_ids": IDS, "attention_mask": torch.zeros(3, 1, 4, 4)}) == (3, None, 12)


@pytest.mark.parametrize("batch", [None, object(), {}, (), 3, torch.tensor(1.0)])
def test_what_cannot_be_counted(batch):
    assert counted(batch) == (None, None, None)


@given(st.lists(st.integers(1, 6), max_size=6), st.integers(2, 6), st.integers(0, 4), st.booleans())
def test_packed_text(lengths, last, padding, with_bounds):
    lengths = [*lengths, last]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_bounds)
    batch = collator([{"input_ids": [1] * length} for length in lengths])
    for name in ("input_ids", "position_ids"):
        batch[name] = torch.nn.functional.pad(batch[name], (0, padding))
    assert counted(batch) == (len(lengths), sum(lengths), sum(lengths) + padding)


@given(
    st.lists(st.lists(st.integers(2, 6), min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from([None, 8]),
    st.booleans(),
)
def test_trl_s_padding_and_empty_sequences_are_not_samples(rows, multiple, flat):
    collator = pytest.importorskip("trl.trainer.sft_trainer").DataCollatorForLanguageModeling(
        pad_token_id=0, padding_free=flat, pad_to_multiple_of=multiple
    )
    # Each sequence ends with the padding id, as where that is also the end mark.
    ids = [[n for length in row for n in reversed(range(length))] for row in rows]
    batch = collator([{"input_ids": a, "seq_lengths": b} for a, b in zip(ids, rows, strict=True)])
    lengths = [length for row in rows for length in row]
    assert counted(batch) == (len(lengths), sum(lengths), batch["input_ids"].numel())


@pytest.mark.gpu
def test_packed_text_is_counted_without_waiting_for_the_device():
    ids = torch.tensor([[5, 6, 7, 5, 6, 0, 0, 0]], device="cuda")
    bounds = torch.tensor([0, 3, 5, 8, 8], dtype=torch.int32, device="cuda")
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100), "cu_seq_lens_q": bounds}
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples, units, *_ = count_batch(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (samples.item(), units.item()) == (2, 5)
