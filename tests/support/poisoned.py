"""Numbered samples of which some are poisoned, and a model that notes each one's true loss."""

import json

import torch
from torch import nn
from torch.nn import functional

from support.stored_runs import command
from support.toy import VOCABULARY

POISON = VOCABULARY - 1
"""The model all but rules this token out."""


def numbered(count, poisoned=(), length=8):
    generator = torch.Generator().manual_seed(0)
    samples = []
    for index in range(count):
        ids = torch.randint(1, POISON, (length,), generator=generator)
        mask = (torch.arange(length) < length - index % 3).long()
        labels = torch.full_like(ids, POISON) if index in poisoned else ids.roll(-1)
        sample = {"input_ids": ids * mask, "labels": labels.masked_fill(mask == 0, -100)}
        samples.append(sample | {"attention_mask": mask, "index": index})
    return samples


class Judge(nn.Module):
    """`losses` holds each sample's loss by its index, as the last pass over it gave it."""

    accepts_loss_kwargs = False

    def __init__(self, change=lambda loss, input_ids: loss):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.norm = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(8, VOCABULARY)
        with torch.no_grad():
            self.head.weight.mul_(0.3)
            self.head.bias[POISON] = -60
        self.change = change
        self.losses = {}

    def forward(self, input_ids, attention_mask, labels, index):
        hidden = self.norm(self.embedding(input_ids).flatten(0, 1)).unflatten(0, input_ids.shape)
        logits = self.head(self.dropout(hidden))
        self.note(index, logits.detach(), labels)
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return {"loss": self.change(loss, input_ids), "logits": logits}

    @torch.compiler.disable
    def note(self, index, logits, labels):
        for each, row, targets in zip(index.tolist(), logits, labels, strict=True):
            self.losses[each] = functional.cross_entropy(row.float(), targets).item()


def slow_optimizer(model):
    """So that the steps after the poison are ordinary ones again."""
    return torch.optim.SGD(model.parameters(), 1e-3)


class Letters:
    """A tokenizer."""

    def decode(self, ids):
        return "".join(chr(ord("A") + each) for each in ids)


def saved_spikes(run_dir, *options):
    result = command("spikes", run_dir, "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def named_samples(run_dir):
    """The samples above their step's limit, by their index."""
    samples = (sample for spike in saved_spikes(run_dir) for sample in spike["samples"])
    return {sample["fields"]["index"]: sample for sample in samples if sample["above_limit"]}
