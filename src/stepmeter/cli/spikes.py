"""Shows the samples behind a run's spikes. It reads only their JSON, and never unpickles."""

import itertools
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from stepmeter.store import layout, spike_files
from stepmeter.store.finding import find_run
from stepmeter.store.mirror.url import is_url
from stepmeter.store.spike_files import Sample, SpikeRecord
from stepmeter.text import counted, join, number, printable

_SAMPLES_IN_OVERVIEW = 3
_CHARS_IN_OVERVIEW = 90
_STEPS_IN_ERROR = 20

_Saved = dict[str, Any]


def read_spikes(run: str, step: int | None, note: Callable[[str], None]) -> list[_Saved]:
    """One entry for each step, in order, with the samples of all its ranks, worst first."""
    if is_url(run):
        raise ValueError("a mirror never holds a spike's batches. Pass the run's own directory.")
    run_dir = find_run(run)
    saved = spike_files.saved_in(run_dir)
    if step is not None and step not in (steps := dict.fromkeys(each for each, _ in saved)):
        nearest = sorted(sorted(steps, key=lambda each: abs(each - step))[:_STEPS_IN_ERROR])
        others = ", ".join(map(str, nearest))
        raise ValueError(
            f"no batches of step {step} are saved. "
            + (f"Try one of these steps: {others}." if others else _why_none(run_dir))
        )
    records = []
    for each, rank in saved:
        try:
            if step in (None, each):
                record = spike_files.read(run_dir, each, rank)
                records.append(msgspec.structs.replace(record, step=each, rank=rank))
        except (OSError, ValueError) as error:
            note(printable(f"left out step {each} of rank {rank}: {error}"))
    by_step = itertools.groupby(records, lambda record: record.step)
    return [_joined(run_dir, list(group)) for _, group in by_step]


def render_spikes(spikes: list[_Saved], run: str, in_full: bool) -> str:
    if not spikes:
        return printable(f"No batches are saved. {_why_none(find_run(run))}")
    blocks = ["\n".join(map(printable, _lines(spike, in_full))) for spike in spikes]
    if any(sample["loss"] is None for spike in spikes for sample in spike["samples"]):
        blocks.append("A - in place of a loss means that the sample's own loss could not be read.")
    if not in_full:
        worst = max(spikes, key=lambda spike: spike["ratio"])["step"]
        command = f"stepmeter spikes {shlex.quote(run)} --step {worst}"
        blocks.append(printable(f"See all samples of the largest spike with: {command}"))
    return "\n\n".join(blocks)


def _why_none(run_dir: Path) -> str:
    return f"sm.SpikeGuard() writes them to {run_dir / layout.SPIKES} when a step spikes."


def _joined(run_dir: Path, records: list[SpikeRecord]) -> _Saved:
    first = records[0]
    samples = [(record.rank, sample) for record in records for sample in record.samples]
    samples.sort(key=lambda pair: pair[1].worst_first())
    figures = ("step", "loss", "loss_limit", "grad_norm", "grad_norm_limit", "ratio")
    return {name: getattr(first, name) for name in figures} | {
        "ranks": [record.rank for record in records],
        "files": [str(spike_files.paths(run_dir, each.step, each.rank)[0]) for each in records],
        "was_overwritten": any(record.was_overwritten for record in records),
        "sample_count": sum(record.sample_count for record in records),
        "samples": [
            {"rank": rank, "above_limit": _is_above(sample, first.loss_limit)}
            | msgspec.structs.asdict(sample)
            for rank, sample in samples
        ],
    }


def _is_above(sample: Sample, limit: float | None) -> bool | None:
    return None if sample.loss is None or limit is None else not sample.loss <= limit


def _lines(spike: _Saved, in_full: bool) -> Iterator[str]:
    samples = spike["samples"]
    above = sum(bool(sample["above_limit"]) for sample in samples)
    figures = [
        f"{name} {number(spike[name])} (limit {number(limit)})"
        for name in ("loss", "grad_norm")
        if spike[name] is not None and (limit := spike[f"{name}_limit"]) is not None
    ]
    count = counted(spike["sample_count"], "sample")
    count += f", {above:,} above the limit" if above else ""
    yield join([f"step {spike['step']}", *figures, count if samples else None])
    if spike["was_overwritten"]:
        yield "  The batch was changed in place before it was saved, so this may be other data."
    shown = samples if in_full else samples[:_SAMPLES_IN_OVERVIEW]
    for sample in shown:
        yield from _sample_lines(sample, in_full)
    if not samples:
        yield "  The samples of this batch cannot be told apart. Load the file to look at it."
    elif more := spike["sample_count"] - len(shown):
        yield f"  and {more:,} more"
    if in_full or not samples:
        yield from (f"  file {path}" for path in spike["files"])


def _sample_lines(sample: dict[str, Any], in_full: bool) -> Iterator[str]:
    def shown(value: Any) -> str:
        text = printable(number(value) if isinstance(value, float) else str(value))
        return (
            text
            if in_full or len(text) <= _CHARS_IN_OVERVIEW
            else f"{text[:_CHARS_IN_OVERVIEW]}..."
        )

    loss = "-" if sample["loss"] is None else number(sample["loss"])
    fields = [f"{shown(name)} {shown(value)}" for name, value in sample["fields"].items()]
    place = f"rank {sample['rank']}, micro-batch {sample['micro_batch']}, row {sample['row']}"
    length = sample["token_count"]
    yield "  " + join([f"loss {loss}", *fields, place, length and counted(length, "token")])
    tokens = sample["tokens"]
    if tokens is not None:
        tokens = " ".join(map(str, tokens)) + " ..." * (len(tokens) < (length or 0))
    texts = {"text": sample["text"], "labels": sample["label_text"], "tokens": tokens}
    yield from (f"    {name}: {shown(text)}" for name, text in texts.items() if text is not None)
